"""Composition with jit, vmap, derivatives and export."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jhmm
from jhmm import emissions
from tests import reference
from tests.compilations import compilations
from tests.models import (
    BASE,
    DIAGONAL,
    KEY,
    assert_log_close,
    assert_probs_close,
    categorical_pair,
    gaussian_pair,
    left_to_right,
    misfit,
    random_model,
    simulate,
    unit,
)


def test_gradient_and_counts_with_zeros():
    model = jhmm.HMM([1, 0, 0], [[0.5, 0.5, 0], [0, 0.5, 0.5], [0, 0, 1]], unit(0, 1, 2))
    value, gradient = jax.value_and_grad(jhmm.log_likelihood)(model, [0, 1, 2, 2])
    counts = np.array([[0.199627, 0.996937, 0], [0, 0.431683, 0.820229], [0, 0, 0.551524]])
    assert_log_close(value, -4.466978)
    assert_probs_close(jhmm.smooth(model, [0, 1, 2, 2]).transition_counts, counts)
    assert_probs_close(gradient.emission.means, [0.219483, 0.608391, 0])
    assert_probs_close(gradient.transition.matrix, counts * [[2], [2], [1]])


@jax.jit
def all_derivatives(model, x):
    """By the means, and whether those by every other parameter are free of NaN."""
    flat, unravel = ravel_pytree(model)

    def total(flat):
        return jhmm.log_likelihood(unravel(flat), x)

    def summaries(flat):
        model = unravel(flat)
        return jnp.stack([jhmm.smooth(model, x).marginals[1, 0], jhmm.forward(model, x).filtered[2, 0]])

    first = [jax.grad(total)(flat), jax.jacfwd(total)(flat)]
    second = [jax.hessian(total)(flat), jax.jacrev(jax.grad(total))(flat)]
    return first, second, [jax.jacfwd(summaries)(flat), jax.jacrev(summaries)(flat)]


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (gaussian_pair(), [0, 1.5, np.nan, 3]),
        (gaussian_pair(), [0, 100, 0, 1]),
        (gaussian_pair((1, 1e-30)), [0, 1, 2, 3]),
        (left_to_right(21), [21, 21, 21, 21]),
        (left_to_right(16), [0, 16, 0, 0]),
        (left_to_right(40), [0, 40, 0, 0]),
        (jhmm.HMM([0.5, 0.5], np.eye(2), unit(0, 16)), [0, 0, 16, 16]),
    ],
)
def test_derivatives_of_every_order_on_hard_cases(model, x):
    def solved(shift):
        initial, matrix, _ = reference.chain_of(model, x)
        z = np.array(x)[:, None] - reference.f64(model.emission.means) - shift
        result = reference.solve(initial, matrix, np.nan_to_num(-0.5 * z**2))
        return np.array(
            [*np.nansum(result.marginals * z, 0), result.marginals[1, 0], np.exp(result.log_filtered[2, 0])]
        )

    slopes = np.array([(solved(step) - solved(-step)) / 2e-6 for step in 1e-6 * np.eye(2)]).T
    first, second, summaries = all_derivatives(model, jnp.array(x, float))
    assert not np.isnan(ravel_pytree((first, second, summaries))[0]).any()
    means = slice(6, 8)
    for gradient in first:
        assert_log_close(gradient[means], solved(0)[:2], rtol=1e-4, atol=1e-3)
    for hessian in second:
        assert_log_close(hessian[means, means], slopes[:2], rtol=1e-3, atol=1e-2)
    for jacobian in summaries:
        assert_log_close(jacobian[:, means], slopes[2:], rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(("structure", "family"), DIAGONAL)
def test_gradients_of_ragged_gappy_data_match_finite_differences(family, structure, float64):
    rng = np.random.default_rng(0)
    model = random_model(rng, family, structure)
    xs, weights = [misfit(rng, model, length, gaps=0.2) for length in (6, 2, 9)], np.array([1.0, -2.0, 0.5])
    free, rebuild = jhmm.unconstrain(model)
    flat, unravel = ravel_pytree(free)
    gradient = jax.grad(lambda flat: weights @ jhmm.log_likelihood(rebuild(unravel(flat)), xs))(flat)

    def exact(flat):
        return weights @ [reference.solve(*reference.chain_of(rebuild(unravel(flat)), x)).log_likelihood for x in xs]

    for direction in rng.normal(size=(3, len(flat))):
        slope = (exact(1e-6 * direction) - exact(-1e-6 * direction)) / 2e-6
        assert gradient @ direction == pytest.approx(slope, rel=1e-6, abs=1e-6)


def test_gradient_by_the_observations():
    model, x = gaussian_pair(), np.array([0.0, np.nan, 2.0])
    marginals = reference.solve(*reference.chain_of(model, x)).marginals
    expected = np.nan_to_num((marginals * ([0, 3] - x[:, None])).sum(1))
    assert_probs_close(jax.grad(jhmm.log_likelihood, 1)(model, x), expected)


def test_vmap_over_models_and_ragged_series():
    rng = np.random.default_rng(1)
    models = [random_model(rng) for _ in range(3)]
    xs = [simulate(rng, model, length)[0] for model, length in zip(models, (100, 70, 128), strict=True)]
    stacked, series = jax.tree.map(lambda *leaves: jnp.stack(leaves), *models), jhmm.stack(xs)
    fits, paths = jax.vmap(jhmm.fit_em)(stacked, series), jax.vmap(jhmm.viterbi)(stacked, series).states
    for i, (model, x) in enumerate(zip(models, xs, strict=True)):
        assert_log_close(fits.log_likelihood[i], jhmm.fit_em(model, x).log_likelihood)
        assert paths[i].tolist() == jhmm.viterbi(model, x).states.tolist() + [-1] * (128 - len(x))
    assert (fits.status == jhmm.Status.CONVERGED).all()
    assert str(fits.status) == "['CONVERGED', 'CONVERGED', 'CONVERGED']"

    shared = jax.vmap(jhmm.viterbi, (0, None))(stacked, jhmm.batch(xs)).states
    assert shared.padded().shape == shared.mask.shape == (3, 3, 128)
    assert shared.padded()[1, 1].tolist() == paths[1].tolist()


def test_fit_under_jit_and_vmap():
    series = jhmm.stack([BASE, 2 * BASE[:150], [np.nan] * 9, [1.0]])
    fits = jax.jit(jax.vmap(lambda key, x: jhmm.fit(key, emissions.Normal, x, 2)))(jax.random.split(KEY, 4), series)
    means = fits.model.emission.means
    assert (fits.status == jhmm.Status.FAILED).tolist() == [False, False, True, True]
    assert_probs_close(means[0], [0.0780, 4.9525])
    assert_probs_close(means[1], [2 * BASE[np.r_[:50, 100:150]].mean(), 2 * BASE[50:100].mean()], atol=1e-3)


def test_mapping_over_a_batch_fails():
    with pytest.raises(ValueError, match="rank"):
        jax.vmap(jhmm.log_likelihood, (None, 0))(gaussian_pair(), jhmm.batch(np.zeros((4, 4))))


def test_new_values_do_not_trace_again():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def step(model, data):
        return jhmm.em_step(model, data)[0]

    model = gaussian_pair()
    for x in ([0.0, 1, 4], [np.nan, 2, 3]):
        model = step(model, jhmm.batch([np.array(x), np.array(x[1:])]))
    assert model.emission.means[1] > model.emission.means[0]


def test_plain_calls_compile_once():
    def work(seed):
        model = random_model(np.random.default_rng(seed), "Poisson", size=2)
        x = jhmm.sample(jax.random.key(seed), model, 20).observations
        return jhmm.smooth(model, x), jhmm.fit_em(model, x, tol=1e-3 * (1 + seed))

    with compilations() as first:
        work(0)
    with compilations() as second:
        work(1)
    assert first
    assert not second


def test_a_hundred_lengths_compile_a_few_times():
    model, lengths = categorical_pair(), np.geomspace(10, 50_000, 100).astype(int)
    with compilations() as compiled:
        for length in lengths:
            assert len(jhmm.viterbi(model, np.zeros(length)).states) == length
    assert len(compiled) <= 15


def test_bad_traced_values_give_nan_or_a_failed_status():
    @jax.jit
    def run(x, matrix, probs, labels, length):
        model = jhmm.HMM([0.5, 0.5], matrix, emissions.Categorical(probs))
        data = jhmm.sequence(x, labels=labels, length=length)
        return jhmm.log_likelihood(model, data), jhmm.fit_em(model, data, max_steps=1).status

    good = {"x": [0, 1], "matrix": np.full((2, 2), 0.5), "probs": np.full((2, 2), 0.5), "labels": [-1, 0], "length": 2}
    changes = [{"x": [0, value]} for value in (-1, 0.5, 2, np.inf)] + [
        {"labels": [0, 2]},
        {"length": 3},
        {"length": -1},
    ]
    changes += [{"matrix": [[0.5, 0.501], [0.5, 0.5]]}, {"probs": [[1.5, -0.5], [0.5, 0.5]]}]
    for change in [{}, *changes]:
        total, status = run(**{name: np.asarray(value, float) for name, value in (good | change).items()})
        assert np.isnan(total) == (status == jhmm.Status.FAILED) == bool(change), change
    assert np.isnan(jhmm.log_likelihood(jax.tree.map(lambda leaf: 2 * leaf, categorical_pair()), [0, 1]))


@pytest.mark.parametrize(
    ("family", "structure", "shape"),
    [
        ("Gaussian", "Dense", (8, 9, 3)),
        ("Categorical", "Sparse", (4, 9)),
        ("Normal", "Banded", (1, 20_000)),
        ("Poisson", "Switch", (4, 9)),
    ],
)
def test_lowering_for_accelerators_keeps_full_precision_and_stays_on_the_device(family, structure, shape):
    def work(model, x):
        data = jhmm.batch(x)
        each = jax.vmap(jhmm.em_step, (None, 0))(model, x) if len(x) >= 8 else None  # as the lanes of one problem
        return jhmm.em_step(model, data), jhmm.viterbi(model, data).states.padded(), each

    model = random_model(np.random.default_rng(0), family, structure)
    for platform in ("cuda", "tpu"):
        text = jax.export.export(jax.jit(work), platforms=[platform])(model, jnp.zeros(shape)).mlir_module()
        products = re.findall(r"stablehlo.dot_general.*", text)
        assert products or structure == "Banded"
        assert all("precision = [HIGHEST, HIGHEST]" in product for product in products)
        assert "callback" not in text


def test_memory_grows_with_steps_times_states():
    model, steps = random_model(np.random.default_rng(0), size=64), 10_000
    for function in (jhmm.em_step, jax.grad(jhmm.log_likelihood)):
        memory = jax.jit(function).lower(model, jnp.zeros(steps)).compile().memory_analysis()
        assert memory.temp_size_in_bytes < 8 * 4 * steps * 64


def test_a_result_too_large_is_refused_with_its_size():
    with pytest.raises(ValueError, match=r"would take \d+\.\d GB"):
        jhmm.pair_marginals(random_model(np.random.default_rng(0), size=2000), np.zeros(10**6))


def test_float64_follows_the_setting():
    model = gaussian_pair()
    with jax.enable_x64():
        assert jhmm.em_step(model, np.float32([0, 1, 3]))[0].emission.means.dtype == np.float64
        assert float(jhmm.log_likelihood(left_to_right(21), [21] * 3)) == pytest.approx(-223.94996278, abs=1e-8)


def test_many_small_models_under_vmap_agree_with_log_space():
    """Eight or more run as the lanes of one problem. Harsh ones take that through log space too."""
    rng = np.random.default_rng(2)

    @jax.jit
    @jax.vmap
    def work(model, x):
        return jhmm.log_likelihood(model, x), jhmm.viterbi(model, x), jhmm.e_step(model, x)

    for harsh in (False, True):
        models = [random_model(rng, harsh=harsh) for _ in range(9)]
        xs = [misfit(rng, model, length) for model, length in zip(models, range(16, 25), strict=True)]
        totals, best, statistics = work(jax.tree.map(lambda *leaves: np.stack(leaves), *models), jhmm.stack(xs))
        for i, (model, x) in enumerate(zip(models, xs, strict=True)):
            chain = reference.chain_of(model, x)
            solved = reference.solve(*chain)
            assert_log_close([totals[i], best.log_prob[i]], [solved.log_likelihood, solved.best])
            assert_log_close(reference.path_weight(*chain, best.states[i, : len(x)]), solved.best)
            assert_probs_close(statistics.transition[i], solved.counts, atol=1e-3)
            assert_probs_close(statistics.initial[i], solved.marginals[0])


@pytest.mark.parametrize(
    "emission",
    [
        emissions.Normal([0, 3], [1, 1]),
        emissions.LinearRegression([[0], [1]], [0, 3], [1, 1]),
        emissions.StudentT([0, 3], [1, 1], [4, 4]),
    ],
    ids=lambda emission: type(emission).__name__,
)
def test_statistics_of_a_thousand_models_join_across_blocks(emission):
    model, rng = jhmm.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], emission), np.random.default_rng(0)
    x, covariates = 3 * rng.integers(0, 2, (1000, 250)) + rng.normal(size=(1000, 250)), rng.normal(size=250)

    def step(x):
        return jhmm.em_step(model, jhmm.sequence(x, covariates=covariates))[0]

    last = jax.tree.map(lambda leaf: leaf[-1], jax.jit(jax.vmap(step))(x))
    for found, expected in zip(jax.tree.leaves(last), jax.tree.leaves(step(x[-1])), strict=True):
        np.testing.assert_allclose(found, expected, rtol=2e-3, atol=1e-4)
