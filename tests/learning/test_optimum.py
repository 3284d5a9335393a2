"""The default fit finds the best optimum, and stops only there."""

import itertools
import subprocess
import sys

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import log_expit, log_softmax, logsumexp

import jhmm
from benchmarks import problems
from examples.earthquakes import COUNTS
from jhmm import Status, emissions
from jhmm.learning.standings import Budget, Standings
from jhmm.learning.starts import read_blueprint
from tests.compilations import compilations
from tests.models import BASE, BASE_NOISE, BASE_STATES, KEY, STICKY, assert_log_close, gaussian_pair, unit


@pytest.mark.parametrize("make", [problems.power_levels, problems.idle_features, problems.mixed_scales])
def test_the_optimum_that_em_finds_from_the_truth_is_reached(make):
    problem = make(np.random.default_rng(100))
    fit = jhmm.fit(KEY, type(problem.truth.emission), problem.x, problem.truth.num_states)
    assert fit.converged
    assert fit.log_likelihood > jhmm.fit_em(problem.truth, problem.x).log_likelihood - 2
    assert fit.restarts.max() == fit.log_likelihood


def test_moves_mend_what_two_starts_miss_and_compile_nothing_more():
    first, second = (problems.idle_features(np.random.default_rng(seed)) for seed in (101, 102))
    jhmm.fit(KEY, emissions.DiagonalGaussian, first.x, 12)
    with compilations() as names:
        fit = jhmm.fit(KEY, emissions.DiagonalGaussian, second.x, 12)
    assert not names
    assert np.mean(fit.restarts > fit.log_likelihood - 50) < 0.5  # so starts alone are a poor way there
    assert fit.log_likelihood > jhmm.fit_em(second.truth, second.x).log_likelihood - 2


def test_a_rare_optimum_of_a_short_series_is_found_with_every_key():
    fits = [jhmm.fit(jax.random.key(seed), emissions.Poisson, COUNTS, 4) for seed in range(4)]
    # One start in thirty finds it; the book has 326.67, and hmmlearn 326.46.
    assert [float(each.log_likelihood) for each in fits] == pytest.approx([-326.285] * 4, abs=0.01)
    assert len(fits[0].restarts) > 50


def test_each_search_under_vmap_goes_its_own_way():
    def fit(x):
        return jhmm.fit(KEY, emissions.Normal, x, 4, num_restarts=3)

    stairs = np.repeat([0, 1, 2, 3, 1, 0, 3, 2], 25)
    xs = np.stack(
        [6 * stairs + BASE_NOISE, 8.0**stairs * (1 + 0.1 * BASE_NOISE), np.where(stairs, 6 * stairs + BASE_NOISE, 0)]
    )
    fits = jax.vmap(fit)(xs)
    assert fits.status.tolist() == [Status.CONVERGED, Status.CONVERGED, Status.COLLAPSED]
    assert_log_close(
        fits.model.emission.means, [[x[stairs == state].mean() for state in range(4)] for x in xs], atol=0.01
    )
    assert np.array_equal(fits.restarts.max(1), fits.log_likelihood)


def test_a_search_stops_when_starts_agree_and_says_so():
    fit = jhmm.fit(KEY, emissions.Normal, BASE, 2)
    agreeing = int(np.sum(fit.restarts > fit.log_likelihood - 0.1))
    assert len(fit.restarts) <= 2 * agreeing <= 32
    assert f"{agreeing} of {len(fit.restarts)} starts reached this optimum" in jhmm.summary(fit)
    assert jhmm.fit(KEY, emissions.Normal, BASE, 2, num_restarts=35).restarts.shape == (35,)
    assert_log_close(jhmm.fit_em(gaussian_pair(), BASE).restarts, [-290.6804])


def test_a_maximum_on_a_boundary_with_spare_classes(data_dir):
    answers = pd.read_csv(data_dir / "latent_class" / "values.csv").to_numpy() - 1

    def loss(free):
        shares, logits = log_softmax(free[:4]), free[4:].reshape(4, 4)
        return -logsumexp(shares + answers @ log_expit(logits).T + (1 - answers) @ log_expit(-logits).T, 1).sum()

    best = min(minimize(loss, np.random.default_rng(seed).normal(size=20), method="BFGS").fun for seed in range(3))
    fit = jhmm.fit_mixture(KEY, emissions.Bernoulli, answers, 4)
    assert fit.converged
    assert fit.log_likelihood > -best - 0.01


def test_acceleration_never_falls_and_can_be_left_out():
    start, x = jhmm.Mixture([0.5, 0.5], unit(-0.1, 0.2)), BASE_NOISE + BASE_STATES
    fast, plain = (jhmm.fit_em(start, x, accelerate=flag, max_steps=3000) for flag in (True, False))
    assert fast.converged
    assert 2 * fast.num_steps < plain.num_steps
    assert fast.log_likelihood > plain.log_likelihood - 1e-3
    assert np.nanmin(np.diff(fast.history)) > -1e-4
    steps = itertools.accumulate(range(40), lambda last, _: jhmm.em_step(last[0], x), initial=(start, None))
    assert_log_close(plain.history[:40], [total for _, total in steps][1:], rtol=1e-6)
    assert_log_close(fast.history[:21], plain.history[:21], rtol=1e-6)


def test_a_probability_that_is_leaving_zero_has_not_converged():
    faint = jhmm.Mixture([1 - 1e-25, 1e-25], unit(0, 1.5))
    x = BASE_NOISE + 1.5 * (np.arange(200) % 5 == 0)
    fit = jhmm.fit_em(faint, x, freeze="emission")
    shares = np.linspace(0, 1, 10001)[:, None]
    best = np.log((1 - shares) * np.exp(-(x**2) / 2) + shares * np.exp(-((x - 1.5) ** 2) / 2)).sum(1).argmax()
    assert fit.converged
    assert fit.model.weights[1] == pytest.approx(shares[best, 0], abs=2e-3)


def test_a_fall_is_a_failure():
    class Drifting(emissions.Normal):
        def update(self, statistics, rules):
            return self.replace_unchecked(means=self.means + 0.05)

    fit = jhmm.fit_em(jhmm.HMM([0.5, 0.5], STICKY, Drifting([0, 5], [1, 1])), BASE)
    assert fit.status is Status.FAILED
    assert fit.log_likelihood > np.nanmax(fit.history) - 1


def test_rounded_readings_are_no_collapse():
    x = np.round(3 * BASE_STATES + 0.3 * BASE_NOISE)
    fit = jhmm.fit(KEY, emissions.Normal, x, 2)
    assert fit.converged
    assert_log_close(fit.model.emission.scales, [x[state == BASE_STATES].std() for state in (0, 1)], rtol=1e-3)
    assert jhmm.select(KEY, emissions.Normal, x, [1, 2, 3]).num_states == 2


def test_exact_zeros_give_a_state_that_can_be_used():
    x = np.where(BASE_STATES, BASE, 0)
    fit = jhmm.fit(KEY, emissions.Normal, x, 2)
    assert fit.status is Status.COLLAPSED
    assert jhmm.viterbi(fit.model, x + 0.01).states.tolist() == BASE_STATES.tolist()
    assert_log_close(fit.model.emission.scales[1], BASE[BASE_STATES == 1].std(), rtol=1e-3)
    assert_log_close(fit.log_likelihood, jhmm.log_likelihood(fit.model, x))


@pytest.mark.parametrize("family", [emissions.Normal, emissions.Gamma, emissions.LogNormal])
def test_rounded_noise_gets_no_state_for_each_level(family):
    x = np.round(np.random.default_rng(0).normal(20, 0.6, 200))
    assert jhmm.select(KEY, family, x, [1, 2], num_restarts=4).num_states == 1


def test_a_floor_leaves_wider_states_alone_and_holds_for_all_classes():
    rng, classes = np.random.default_rng(0), np.arange(20) % 2
    xs = np.round(rng.normal(10, 1, (20, 20, 4)) + 10 * (np.arange(20) >= 10)[:, None])
    xs[classes == 1, :, 0] += 2
    xs[classes == 0, :10, 3] = 10
    classifier = jhmm.fit_classifier(KEY, emissions.DiagonalGaussian, jhmm.batch(xs), classes, 2, num_restarts=2)
    assert classifier.fits.status.tolist() == [Status.COLLAPSED, Status.CONVERGED]
    assert np.array_equal(jhmm.classify(classifier, jhmm.batch(xs)).classes, classes)
    expected = np.maximum(xs[classes == 0, :10].std((0, 1)), 0.5)
    assert_log_close(classifier.model_of(0).emission.scales[0], expected, rtol=1e-3)


def test_a_regression_with_too_few_frames_leaves_the_other_states_alone():
    rng, size = np.random.default_rng(0), 10
    x = np.cumsum(rng.normal(size=(400, size)), 0)
    x[200:212] += 1000 + 30 * rng.normal(size=(12, size))
    family = emissions.Autoregression(
        np.tile(np.eye(size), (2, 3, 1, 1)) * np.array([1, 0, 0])[:, None, None],
        np.zeros((2, size)),
        [np.eye(size), 1e5 * np.eye(size)],
    )
    model = jhmm.HMM([0.5, 0.5], STICKY, family)
    for _ in range(8):
        model = jhmm.em_step(model, x)[0]
        chex.assert_tree_all_finite(model)
        assert np.linalg.eigvalsh(np.asarray(model.emission.covariances, float)).min() > 0
    assert np.diag(model.emission.covariances[0]).tolist() == pytest.approx([1] * size, abs=0.3)


def test_a_start_for_many_regressions_is_balanced():
    problem = problems.many_regimes(np.random.default_rng(0))
    start = jhmm.initialize(KEY, emissions.Autoregression, problem.x, 50, order=3)
    assert jnp.bincount(jhmm.viterbi(start, problem.x).states).max() < 0.15 * len(problem.x)


MANY_DECOMPOSITIONS = """
import os
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2]) if hasattr(os, "sched_setaffinity") else None
import jax, numpy as np
from jhmm.numerics import eigh
factors = np.random.default_rng(0).normal(size=(4, 10, 50, 12, 12))
all_four = jax.jit(lambda each: [jax.vmap(eigh)(matrices)[0] for matrices in each])
for _ in range(20):
    values = np.array(all_four(list(factors @ factors.swapaxes(-1, -2))))
np.testing.assert_allclose(values, np.linalg.svd(factors)[1][..., ::-1] ** 2, atol=1e-3)
"""


def test_batches_of_decompositions_in_one_program_do_not_hang():
    subprocess.run([sys.executable, "-c", MANY_DECOMPOSITIONS], check=True, timeout=120)


@pytest.mark.parametrize("status", Status)
def test_later_rounds_must_beat_any_best_run_whose_likelihood_means_something(status):
    blueprint, batch = read_blueprint(emissions.Poisson, COUNTS, 2, {})
    first = Standings.first(blueprint, 10, Budget.of(blueprint, batch.packed, None))
    best = first.best._replace(status=np.int32(status), evaluation=first.best.evaluation._replace(objective=-3.0))
    assert first._replace(best=best).rival() == (-np.inf if status in (Status.COLLAPSED, Status.FAILED) else -3)
