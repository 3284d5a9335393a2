"""Values at the edges of float32 and of the compiler."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jhmm
from jhmm import emissions, transitions
from jhmm.numerics import safe_log
from tests import reference
from tests.models import BASE, STICKY, assert_log_close, gaussian_pair, unit

FLIP = [[0, 1], [1, 0]]
SUBNORMAL = np.float32(1e-40)
FOURIER_SERIES = """
import jax, jax.numpy as jnp, numpy as np, jhmm

J = np.array([1.0, 2.0, 3.0])

class Waves(jhmm.emissions.Density):
    r: jax.Array = jhmm.emissions.parameter("probability")

    def logpdf(self, x):
        return -jnp.log1p(self.r) + (jnp.cos(x[:, None] * J) * self.r**J).sum(-1)

r, x = np.linspace(0.1, 0.9, 16), np.random.default_rng(0).uniform(-3, 3, 100_000)
expected = -np.log1p(r) + np.cos(x[:, None] * J) @ (r[:, None] ** J).T
for log_prob in (Waves.log_prob, jax.jit(Waves.log_prob)):
    print(np.abs(log_prob(Waves(r), x) - expected).max())
"""


def test_a_density_that_sums_products_is_compiled_right():
    """jaxlib 0.10.2 fails this. A new process has the compiler's default settings, whatever the suite's are."""
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    command, root = [sys.executable, "-c", FOURIER_SERIES], Path(__file__).parents[1]
    output = subprocess.run(command, env=environment, cwd=root, capture_output=True, text=True, check=True).stdout
    np.testing.assert_allclose(np.array(output.split(), float), [0, 0], atol=1e-5)


def two_steps(transition):
    return jhmm.HMM([1, 0], transition, unit(0, 100)), [0, 100]


def one_state(emission, x):
    return jhmm.HMM([1], [[1]], emission), x


# Each builds a model, and data whose likelihood is the probability p times that of some steps at their means.
NEEDING = {
    "initial": (lambda p: (jhmm.HMM([1, p], STICKY, unit(0, 100)), [100]), 1),
    "final": (lambda p: (jhmm.HMM([1, 0], STICKY, unit(0, 100), [p, 1]), [0]), 1),
    "Dense": (lambda p: two_steps([[1, p], [0, 1]]), 2),
    "Banded": (lambda p: two_steps(transitions.Banded([[1, p], [1, 0]])), 2),
    "Sparse": (lambda p: two_steps(transitions.Sparse([[0, 1], [1, 1]], [[1, p], [1, 0]])), 2),
    "Switch": (lambda p: two_steps(transitions.Switch(2, p)), 2),
    "HigherOrder": (lambda p: two_steps(transitions.HigherOrder([[1, p], [0, 1]])), 2),
    "durations": (lambda p: (jhmm.HSMM([1, 0], FLIP, [[p, 1], [1, 0]], unit(0, 100)), [0, 100]), 2),
    "long durations": (lambda p: (jhmm.HSMM([1, 0], FLIP, [[1, p], [1, 0]], unit(0, 100)), [0, 0]), 2),
    "Mixture": (lambda p: (jhmm.Mixture([1, p], unit(0, 100)), [100]), 1),
    "factorial": (lambda p: (jhmm.FactorialHMM([[1, 0]], [[[1, p], [0, 1]]], unit(0, 100)), [0, 100]), 2),
    "components": (lambda p: one_state(emissions.Mixture([[1, p]], unit(0, 100)), [100]), 1),
    "Categorical": (lambda p: one_state(emissions.Categorical([[1, p]]), [1]), 0),
    "Multinomial": (lambda p: one_state(emissions.Multinomial([[1, p]]), np.array([[0, 1]])), 0),
    "Bernoulli": (lambda p: one_state(emissions.Bernoulli([p]), [1]), 0),
    "Binomial": (lambda p: one_state(emissions.Binomial([p], 1), [1]), 0),
    "Poisson": (lambda p: one_state(emissions.Poisson([p]), [1]), 0),
    "ZeroInflated": (lambda p: one_state(emissions.ZeroInflated([p], emissions.Gamma([1], [1])), [0]), 0),
    "MarkovChain": (lambda p: (jhmm.MarkovChain.from_matrix([1, 0], [[1, p], [0, 1]]), [0, 1]), 0),
}


@pytest.mark.parametrize("name", NEEDING)
def test_a_tiny_probability_is_refused_or_used(name):
    build, num_normals = NEEDING[name]
    for typed in (1e-40, 1e-60):
        with pytest.raises(ValueError, match=rf"is {typed}, too small for float32.*jax_enable_x64"):
            build(typed)
    expected = np.log(float(SUBNORMAL)) + num_normals * reference.stats.norm.logpdf(0)
    assert_log_close(jhmm.log_likelihood(*build(SUBNORMAL)), expected)


def test_a_tiny_probability_in_float64_and_under_jit():
    def total(p):
        return jhmm.log_likelihood(two_steps([[1, p], [0, 1]])[0], [0, 100, 100])

    assert_log_close(jax.jit(total)(1e-40), -94.8602)
    with jax.enable_x64():
        assert_log_close(total(1e-60), -94.8602 + np.log(1e-20))


def test_a_chance_is_not_rounded_to_certainty():
    for build in (lambda p: emissions.Bernoulli([p]), lambda p: transitions.Switch(2, p)):
        with pytest.raises(ValueError, match=r"0\.999999999, which float32 rounds to 1"):
            build(1 - 1e-9)


def test_normalize_makes_no_share_zero():
    assert jhmm.normalize([1e-60, 3e-60]).tolist() == [0.25, 0.75]
    with pytest.raises(ValueError, match="index 1 is 1e-60, too small"):
        jhmm.normalize([1e30, 1e-30])
    shares = jax.jit(jhmm.normalize)(np.array([1e30, 1e-30, 0]))
    np.testing.assert_array_equal(shares, [1, np.nan, 0])


def test_trained_values_of_any_size_are_saved_loaded_and_replaced(tmp_path):
    def changed(model):
        return model.replace(transition=model.transition.replace(), emission=model.emission.replace())

    path, least = tmp_path / "model.npz", np.finfo(np.float32).smallest_subnormal
    jhmm.save(path, gaussian_pair().replace_unchecked(initial=jnp.asarray(np.float32([1, SUBNORMAL]))))
    assert np.asarray(changed(jhmm.load(path)).initial)[1] == SUBNORMAL
    with jax.enable_x64():
        precise = jhmm.HMM([1, 1e-120], [[1, 1e-120], [0, 1]], emissions.Bernoulli([1e-120, 1 - 1e-12]))
    jhmm.save(path, precise)
    for model in (jhmm.load(path, allow_rounding=True), changed(precise)):
        assert np.asarray(model.initial).tolist() == [1, least]
        assert np.asarray(model.transition).tolist() == [[1, least], [0, 1]]
        assert np.asarray(model.emission.probs).tolist() == [least, 1 - 2**-24]


def test_the_logarithm_of_a_subnormal_number_has_finite_derivatives():
    """It does no arithmetic on such a number, so a device that keeps them gives what a CPU gives."""
    x = np.float32([0, 1e-45, 1e-40, 1.1e-38, 1.2e-38, 0.5])
    assert_log_close(jax.jit(safe_log)(x), reference.log(reference.f64(x)), rtol=1e-6)
    for derivative in (jax.grad, jax.jacfwd):
        assert_log_close(jax.jit(jax.vmap(derivative(safe_log)))(x), [0, 0, 0, 0, 1 / 1.2e-38, 2])
    assert jax.jit(jax.vmap(jax.hessian(safe_log)))(x)[:4].tolist() == [0] * 4
    gradient = jax.grad(jhmm.log_likelihood)(*two_steps([[1, SUBNORMAL], [0, 1]]))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))


def test_a_structure_stands_for_the_logarithm_of_its_probabilities():
    band, initial = transitions.Banded.left_to_right(3, 1), np.zeros(3)
    scores = np.log([[0.01, 0.01, 0.98], [0.98, 0.01, 0.01], [0.01, 0.01, 0.98]])
    expected = reference.enumerate_paths(initial, reference.log(reference.dense(band)), scores)
    assert expected.log_likelihood == pytest.approx(-4.630, abs=5e-4)
    for structure in (band, transitions.Dense(band), transitions.Sparse.from_matrix(band), [band, band]):
        assert_log_close(jhmm.chain.log_partition(initial, structure, scores), expected.log_likelihood)
    assert jax.jit(jhmm.chain.viterbi)(initial, band, scores).states.tolist() == [2, 2, 2]
    best = jhmm.viterbi(jhmm.CRF(initial, band, jhmm.GivenScores(3)), scores)
    assert best.states.tolist() == [2, 2, 2]
    assert_log_close(best.log_prob, expected.best - expected.log_likelihood)
    with pytest.raises(ValueError, match="HigherOrder is not one constant matrix"):
        jhmm.chain.log_partition(np.zeros(4), transitions.HigherOrder(np.full((2, 2, 2), 0.5)), np.zeros((3, 4)))


def test_the_history_is_that_of_the_points_visited_beyond_a_line_search():
    visited = []

    def record(updates, free):
        jax.debug.callback(visited.append, free, ordered=True)
        return updates

    model = gaussian_pair()
    optimizer = optax.chain(optax.lbfgs(), optax.scale(0.1), optax.stateless(record))
    fit = jhmm.fit_gradient(model, BASE, optimizer, max_steps=3)
    jax.effects_barrier()
    models = map(jax.jit(jhmm.unconstrain(model)[1]), visited)
    expected = [reference.solve(*reference.chain_of(each, BASE)).log_likelihood for each in models]
    assert_log_close(fit.history, expected)
    assert_log_close(fit.log_likelihood, expected[-1])


def _pair(emission):
    return jhmm.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], emission)


FAR = 1e7 * np.repeat([0, 1, 0, 1], 50) + 0.5 * np.random.default_rng(0).normal(size=200)
NARROW = {
    "Normal": emissions.Normal([0, 1e7], [0.5, 0.5]),
    "Gaussian": emissions.Gaussian([[0], [1e7]], np.full((2, 1, 1), 0.25)),
    "StudentT": emissions.StudentT(means=[0, 1e7], scales=[0.5, 0.5], degrees=[5, 5]),
    "Mixture": emissions.Mixture([[1], [1]], emissions.Normal([0, 1e7], [0.5, 0.5])),
    "Autoregression": emissions.Autoregression([[0], [0]], [0, 1e7], [0.25, 0.25]),
}


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize("form", [np.asarray, jhmm.sequence, lambda x: jhmm.batch([x, x[:3]])])
def test_rounding_is_judged_against_each_states_scale(name, form):
    for query in (jhmm.log_likelihood, jhmm.viterbi, jhmm.em_step):
        with pytest.raises(ValueError, match=r"is moved by 0\.\d+ in float32.*scale of only 0\.5.*float64"):
            query(_pair(NARROW[name]), form(FAR))


def test_rounding_is_judged_in_channels_and_at_any_length():
    model = _pair(emissions.Independent({"near": emissions.Normal([0, 1], [1, 1]), "far": NARROW["Normal"]}))
    with pytest.raises(ValueError, match=r"far.*state 1 has a scale"):
        jhmm.log_likelihood(model, {"near": np.zeros(200), "far": FAR})
    times = jhmm.HMM([1], [[1]], emissions.Normal([1.7e9], [20]))
    for x in ([1.7e9 + 30], 1.7e9 + np.array([3, -25, 14, 40, -8]), 1_700_000_000 + np.array([3, -25])):
        with pytest.raises(ValueError, match="scale of only 20"):
            jhmm.log_likelihood(times, x)
    rare = np.zeros(100_000)
    rare[12_345] = 1e7 + 0.3
    with pytest.raises(ValueError, match=r"10000000\.3 is moved by 0\.3"):
        jhmm.log_likelihood(_pair(NARROW["Normal"]), jhmm.batch([rare]))


def test_values_that_float32_holds_are_scored_exactly_and_float64_takes_the_rest():
    held, model = FAR.astype(np.float32).astype(float), _pair(NARROW["Normal"])
    expected = reference.solve(*reference.chain_of(model, held)).log_likelihood
    assert jhmm.log_likelihood(model, held) == pytest.approx(expected, rel=1e-5)
    expected = reference.solve(*reference.chain_of(model, FAR)).log_likelihood
    with jax.enable_x64():
        assert jhmm.log_likelihood(model, FAR) == pytest.approx(expected, rel=1e-7)


def test_a_fit_of_rounded_values_is_refused_but_a_poor_start_is_not():
    with pytest.raises(ValueError, match="in float32"):
        jhmm.fit(jax.random.key(0), emissions.Normal, FAR, 2)
    with pytest.raises(ValueError, match="in float32"):
        jhmm.fit_em(_pair(emissions.Normal([0, 1e7], [1e3, 1e3])), FAR)
    wide = 1e7 * np.repeat([0, 1], 100) + 1e4 * np.random.default_rng(0).normal(size=200)
    fit = jhmm.fit_em(_pair(NARROW["Normal"]), wide)
    np.testing.assert_allclose(fit.model.emission.scales, [wide[:100].std(), wide[100:].std()], rtol=1e-3)


def test_every_way_in_judges_rounding():
    model, mesh = _pair(NARROW["Normal"]), jax.make_mesh((2,), ("data",))
    times = list(1.7e9 + 1e6 * np.arange(4)[:, None] % 2e6 + 20 * np.random.default_rng(0).normal(size=(4, 9)))
    for call in (
        lambda: jhmm.em_step(model, jhmm.shard([FAR, FAR], mesh)),
        lambda: jhmm.forecast(model, [0.0]).log_prob([1e7 + 0.49, 1e7]),
        lambda: jhmm.fit_classifier(jax.random.key(0), emissions.Normal, times, list("abab"), 1),
    ):
        with pytest.raises(ValueError, match="in float32"):
            call()


def test_a_regression_on_unix_times_is_refused_until_they_are_centred():
    rng = np.random.default_rng(0)
    seconds = 600 * np.arange(60) + 100 * rng.random(60)
    y = seconds / 64 + 0.2 * rng.normal(size=60)

    def fit(times):
        return jhmm.fit(jax.random.key(0), emissions.LinearRegression, jhmm.sequence(y, covariates=times), 1)

    with pytest.raises(ValueError, match=r"intercept -2\.6.*Centre the covariates"):
        fit(1.7e9 + seconds)
    expected = np.std(y - np.polyval(np.polyfit(seconds, y, 1), seconds))
    assert fit(seconds).model.emission.scales[0] == pytest.approx(expected, rel=1e-3)


HALVES, NOISE = np.repeat([False, True, False, True], 15), np.random.default_rng(0).normal(size=60)


@pytest.mark.parametrize(
    ("family", "data", "status"),
    [
        (emissions.Gamma, np.where(HALVES, 4 + NOISE, 0.1), jhmm.Status.COLLAPSED),
        (emissions.LogNormal, np.where(HALVES, 4 + NOISE, 1.1), jhmm.Status.COLLAPSED),
        (emissions.Autoregression, np.stack([4 * HALVES + NOISE, np.full(60, 0.1)], 1), jhmm.Status.CONVERGED),
        (
            emissions.LinearRegression,
            jhmm.sequence(np.where(HALVES, 1.8 * NOISE + 32, 0.3 * NOISE), covariates=NOISE),
            jhmm.Status.COLLAPSED,
        ),
    ],
    ids=["Gamma", "LogNormal", "a constant column", "exact lines"],
)
def test_repeated_values_are_not_taken_for_rounding(family, data, status):
    fit = jhmm.fit(jax.random.key(0), family, data, 2)
    assert fit.status == status
    assert np.isfinite(jhmm.log_likelihood(fit.model, data))


def test_a_float64_model_does_not_lose_a_move_in_float32():
    with jax.enable_x64():
        model = jhmm.HMM([1, 0], [[1, 1e-60], [0, 1]], unit(0, 100))
    with pytest.raises(ValueError, match="holds 1e-60"):
        jhmm.log_likelihood(model, [0, 100, 100])


def test_minus_infinity_in_given_scores_rules_a_state_out():
    model, scores = jhmm.CRF.zeros(jhmm.GivenScores(3)), np.array([[-np.inf, 1, 0], [2, 0, 0]])
    for viterbi in (jhmm.viterbi, jax.jit(jhmm.viterbi)):
        assert viterbi(model, scores).states.tolist() == [1, 0]
    assert jhmm.viterbi(model, jhmm.batch([scores])).states[0].tolist() == [1, 0]
    slope = jax.grad(lambda x: jhmm.log_likelihood(model, jhmm.sequence(x, labels=[1, 0])))(scores)
    shares = np.exp(scores) / np.exp(scores).sum(1, keepdims=True)
    np.testing.assert_allclose(slope, np.eye(3)[[1, 0]] - shares, atol=1e-6)
    for other in (_pair(NARROW["Normal"]), _pair(emissions.Poisson([1, 2])), _pair(NARROW["Autoregression"])):
        for data in ([0, -np.inf], jhmm.batch([[0, -np.inf]])):
            with pytest.raises(ValueError, match=r"step 1.* is -inf, which is infinite"):
                jhmm.log_likelihood(other, data)
