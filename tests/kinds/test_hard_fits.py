"""Data on which a numerical M-step, a floor or a start can go wrong without a sign."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jhmm
from jhmm import emissions
from tests.models import BASE, BASE_STATES, KEY, STICKY


def never_falls(fit):
    history = np.asarray(fit.history[: fit.num_steps + 1])
    return np.all(np.diff(history) > -1e-3 * abs(history[1:]).max())


def test_newton_steps_reach_counts_in_the_millions():
    rng = np.random.default_rng(0)
    covariates, start = rng.normal(size=200), jhmm.Mixture([1], emissions.PoissonRegression([[0]], [0]))
    for level in (1e4, 1e6):
        line = jhmm.em_step(start, jhmm.sequence(rng.poisson(level * np.exp(0.4 * covariates)), covariates=covariates))[
            0
        ].emission
        assert [line.intercepts[0], line.weights[0, 0]] == pytest.approx([np.log(level), 0.4], abs=3e-3)


def test_a_density_that_overflows_far_from_its_state():
    class Gumbel(emissions.Density):
        modes: jax.Array = emissions.parameter("location")

        def logpdf(self, x):
            return self.modes - x - jnp.exp(self.modes - x)

    noise, model = np.random.default_rng(0).gumbel(size=200), jhmm.Mixture([0.5, 0.5], Gumbel([0, 198]))
    best = -np.log(np.mean(np.exp(-noise[BASE_STATES == 1]))) + 200
    x = noise + 200 * BASE_STATES
    assert jhmm.em_step(model, x)[0].emission.modes[1] == pytest.approx(best, abs=1e-3)
    assert jax.grad(jhmm.log_likelihood)(model, x).emission.modes[1] == pytest.approx(
        100 - 100 * np.exp(198 - best), rel=1e-3
    )


def test_outliers_get_no_state_of_their_own_under_student_s_t():
    rng = np.random.default_rng(4)
    for noise in (rng.standard_cauchy(200), np.where(np.arange(200) == 7, 1e6, rng.standard_t(3, 200))):
        fit = jhmm.fit(KEY, emissions.StudentT, noise + 10 * BASE_STATES, 2, num_restarts=4)
        assert fit.converged
        assert fit.model.emission.means.tolist() == pytest.approx([0, 10], abs=0.5)


def test_a_copied_column_changes_nothing_in_a_regression():
    start = emissions.Autoregression(np.zeros((2, 1, 2, 2)), [[0, 0], [4, 4]], [np.eye(2)] * 2)
    sums = emissions.AdditiveGaussian([[[0, 0], [4, 4]]], np.eye(2))
    for emission in (start, sums):
        fit = jhmm.fit_em(jhmm.HMM([0.5, 0.5], STICKY, emission), np.c_[BASE, BASE])
        assert never_falls(fit)
        assert np.mean(jhmm.viterbi(fit.model, np.c_[BASE, BASE]).states == BASE_STATES) > 0.98


def test_additive_chains_of_like_size_far_from_zero():
    sums = emissions.AdditiveGaussian([[[1e6], [1e6 + 9.5]], [[0], [5.6]], [[0], [9.8]]], [[0.09]])
    truth = jhmm.FactorialHMM([[0.5, 0.5]] * 3, [[[0.95, 0.05], [0.05, 0.95]]] * 3, sums)
    x = jhmm.sample(jax.random.key(4), truth, 600).observations
    assert (
        jhmm.fit(KEY, emissions.AdditiveGaussian, x, (2, 2, 2), tol=1e-5).log_likelihood
        > jhmm.log_likelihood(truth, x) - 10
    )


def test_gaps_that_would_hide_most_steps_from_an_autoregression_are_refused():
    with pytest.raises(ValueError, match=r"leaves 50 of 199.*channel of its own"):
        jhmm.fit(KEY, emissions.Autoregression, np.c_[BASE, np.where(np.arange(200) % 4, np.nan, 1)], 2)


def test_arguments_as_users_give_them():
    table = pd.DataFrame({"id": list("aabb"), "a": [0, 1, 2, 3], "b": [9, 8, 7, 6]})
    family = {"a": emissions.Binomial.spec(num_trials=3), "b": emissions.Binomial}
    for by in ("id", table.id):
        parts = jhmm.initialize(KEY, family, jhmm.split(table, by=by), 2, num_trials=10).emission.parts
        assert (parts["a"].num_trials, parts["b"].num_trials) == (3, 10)
    assert jhmm.initialize(KEY, emissions.Multinomial, np.ones((5, 9)), 2).emission.probs.shape == (2, 9)
