"""Factorial and coupled chains and networks, beyond the suite over every model."""

import functools

import chex
import jax
import numpy as np
import pytest

import jhmm
from jhmm import emissions
from tests import reference
from tests.models import KEY, STICKY, assert_log_close, assert_probs_close, gaussian_pair, random_table, unit
from tests.zoo import CASES, draw


def binary_chains(count, features=4, seed=0, spread=2.0):
    rng = np.random.default_rng(seed)
    weights = [[np.zeros(features), spread * rng.normal(size=features)] for _ in range(count)]
    return jhmm.FactorialHMM(
        [[0.5, 0.5]] * count, [STICKY] * count, emissions.AdditiveGaussian(weights, np.eye(features))
    )


def test_seven_chains_agree_with_their_flattened_hmm():
    model = binary_chains(7)
    x = np.asarray(jhmm.sample(KEY, model, 30).observations)
    flat = (functools.reduce(np.kron, map(reference.f64, parts)) for parts in (model.initials, model.transitions))
    solved = reference.solve(*map(reference.log, flat), reference.scores(model.emission, x))
    smoothed = jhmm.smooth(model, x)
    assert_log_close([smoothed.log_likelihood, jhmm.viterbi(model, x).log_prob], [solved.log_likelihood, solved.best])
    assert_probs_close(smoothed.marginals[5], solved.marginals.reshape(30, 32, 2, 2).sum((1, 3)))
    assert_probs_close(smoothed.transition_counts[6], solved.counts.reshape(64, 2, 64, 2).sum((0, 2)))
    in_blocks = jhmm.smooth(model, jhmm.batch([x] * 48))
    assert_log_close(in_blocks.log_likelihood, [solved.log_likelihood] * 48)
    for m in (0, 6):
        assert_probs_close(in_blocks.transition_counts[m] / 48, smoothed.transition_counts[m])


def test_sixteen_chains_need_little_memory_and_forty_are_refused_at_once():
    memory = jax.jit(jhmm.em_step).lower(binary_chains(16), np.zeros((1000, 4))).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 1e9
    with pytest.raises(ValueError, match=r"1,099,511,627,776 joint states.*mean_field"):
        jhmm.smooth(binary_chains(40), np.zeros((5, 4)))


@pytest.mark.exhaustive
def test_fit_recovers_additive_and_noisy_or_chains():
    causes = emissions.NoisyOr(0.9 * np.array([[1, 1, 1, 0, 0, 0], [0, 0, 1, 1, 1, 0]]), np.full(6, 0.05))
    for truth in (binary_chains(2), binary_chains(2).replace(emission=causes)):
        x = jhmm.sample(KEY, truth, 1000).observations
        fit = jhmm.fit(KEY, type(truth.emission), x, (2, 2), num_restarts=4, tol=1e-5)
        assert fit.log_likelihood > jhmm.log_likelihood(truth, x)
        distances = abs(fit.model.emission.mean()[:, None] - truth.emission.mean()[None]).max(2)
        assert distances.min(0).max() < 0.25


def test_noisy_or_on_observed_causes():
    rng, chances = np.random.default_rng(0), np.array([0.8, 0.3, 0])
    causes = rng.random((5000, 3)) < 0.4
    fit = jhmm.fit_noisy_or(causes, (causes & (rng.random((5000, 3)) < chances)).any(1) | (rng.random(5000) < 0.1))
    assert_probs_close(np.append(fit.model.emission.weights, fit.model.emission.leak), [*chances, 0.1], atol=0.03)


def test_mean_field_gives_a_bound_which_is_tight_when_the_posterior_factors():
    model = CASES["factorial"].model
    x, _, _ = draw(model, 64, gaps=0.1)
    data = jhmm.batch([x[:40], x[40:]])
    result = jhmm.mean_field(model, data)
    assert result.converged
    assert np.all(np.diff(result.history[: result.num_steps + 1]) > -1e-3)
    assert np.all(result.lower_bound < jhmm.log_likelihood(model, data))
    dense = model.replace(transitions=[each.matrix for each in model.transitions])
    history = np.asarray(jhmm.fit_mean_field(dense, data, max_steps=20, tol=-np.inf).history)
    assert np.all(np.diff(history) > -1e-3)
    apart = model.replace(
        emission=emissions.AdditiveGaussian([[[0, 0], [3, 0]], [[0, 1], [0, 5], [0, 2]]], np.diag([1, 2]))
    )
    result, exact = jhmm.mean_field(apart, data), jhmm.smooth(apart, data)
    assert_log_close(result.lower_bound, exact.log_likelihood)
    chex.assert_trees_all_close(result.marginals, exact.marginals, atol=1e-4)


@pytest.mark.exhaustive
def test_variational_em_learns_more_chains_than_exact_inference_holds():
    truth = binary_chains(25, features=30, spread=1.5)
    drawn, rng = jhmm.sample(KEY, truth, 1000), np.random.default_rng(1)
    x = drawn.observations
    noisy = [each + 0.5 * rng.normal(size=each.shape) * [[0], [1]] for each in truth.emission.weights]
    result = jhmm.fit_mean_field(truth.replace(emission=truth.emission.replace(weights=noisy)), x, max_steps=12)
    history = np.asarray(result.history[: result.num_steps + 1])
    assert np.all(np.diff(history) > 1e-5 * history[1:])
    effects = [np.diff(np.stack(model.emission.weights), axis=1) for model in (truth, result.model)]
    assert np.std(effects[0] - effects[1]) < 0.15  # from 0.5; known states would give 0.07
    assert np.mean(np.argmax(result.marginals, 2) == np.stack(drawn.states)) > 0.99


def test_networks_agree_with_the_models_that_they_describe():
    hmm, coupled = gaussian_pair(), CASES["coupled"].model
    factorial = binary_chains(2, features=1).replace(emission=unit(0, 2, 5, 9))
    x, pair = [0.1, 2.5, np.nan, 8, 4], jax.tree.map(lambda values: values[:9], draw(coupled, 64)[0])

    def network(model, leaves, parents, previous):
        tables, initials = (dict(zip("ab", parts, strict=False)) for parts in model)
        return jhmm.DBN(jax.tree.map(np.asarray, tables), leaves, parents, previous, initials)

    for model, data, described, named in (
        (hmm, x, network(([STICKY], [hmm.initial]), {"x": hmm.emission}, {"x": "a"}, {"a": "a"}), {"x": x}),
        (
            factorial,
            x,
            network(
                ([STICKY] * 2, factorial.initials), {"x": factorial.emission}, {"x": ["a", "b"]}, {"a": "a", "b": "b"}
            ),
            {"x": x},
        ),
        (
            coupled,
            pair,
            network(
                (coupled.transitions, coupled.initials),
                dict(zip("xy", coupled.emissions, strict=True)),
                {"x": "a", "y": "b"},
                {"a": ["b", "a"], "b": "a"},
            ),
            dict(zip("xy", pair, strict=True)),
        ),
    ):
        expected, found = jhmm.smooth(model, data), jhmm.smooth(described, named)
        chex.assert_trees_all_close(
            jax.tree.leaves((found.marginals, found.log_likelihood)),
            jax.tree.leaves((expected.marginals, expected.log_likelihood)),
            atol=1e-4,
        )


def test_the_children_of_a_mother_are_those_of_its_network():
    rng, names = np.random.default_rng(2), [f"child {i}" for i in range(6)]
    tables, leaves = (
        {name: random_table(rng, (2, 3), False) for name in names},
        dict.fromkeys(names, emissions.Poisson([1, 4, 9])),
    )
    model, x = jhmm.mother_model([0.6, 0.4], STICKY, tables, leaves), {name: rng.poisson(4, 6) for name in names}
    network = jhmm.DBN(
        {"mother": STICKY} | {f"hidden {name}": table for name, table in tables.items()},
        leaves,
        {f"hidden {name}": "mother" for name in names} | {name: f"hidden {name}" for name in names},
        {"mother": "mother"},
        {"mother": [0.6, 0.4]},
    )
    assert jhmm.num_parameters(model) == jhmm.num_parameters(network) == 3 + 6 * 7
    assert network.num_states == 2
    expected, children = jhmm.smooth(network, x), jhmm.component_marginals(model, x)
    assert_probs_close([children[name] for name in names], [expected.marginals[f"hidden {name}"] for name in names])


def test_refit_finds_a_network_from_random_starts():
    truth = CASES["network"].model
    x, _, _ = draw(truth, 640)
    fit = jhmm.refit(KEY, truth, x, num_restarts=3, tol=1e-4, freeze="emissions")
    chex.assert_trees_all_equal(fit.model.emissions, truth.emissions)
    assert fit.log_likelihood > jhmm.log_likelihood(truth, x) - 5


def changed(**fields):
    return lambda: CASES["network"].model.replace(
        **{name: dict(getattr(CASES["network"].model, name)) | new for name, new in fields.items()}
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (changed(parents={"b": ["c"]}), "cycle.*'a'"),
        (changed(parents={"c": ["z"]}), "'c' has the unknown parent 'z'"),
        (changed(previous={"x": ["a"]}), "entry for 'x'"),
        (changed(previous={"b": ["b"]}), "'b' needs a table in initials"),
        (changed(tables={"d": STICKY}), r"tables\['d'\] has shape \(2, 2\)"),
        (changed(tables={"c": [[0.5, 0.5], [0.5, 0.6]]}), r"row 1 of tables\['c'\]"),
        (changed(emissions={"y": unit(0, 1)}), r"emissions\['y'\] has 2 states"),
        (
            lambda: jhmm.DBN(
                dict.fromkeys(names := [f"v{i}" for i in range(30)], STICKY),
                {"x": unit(0)},
                {},
                dict(zip(names, names, strict=True)),
                dict.fromkeys(names, (1, 0)),
            ),
            "1,073,741,824 joint states.*mean_field",
        ),
        (lambda: CASES["coupled"].model.replace(parents=None), r"transitions\[0\] has shape \(3, 2, 2\)"),
        (lambda: jhmm.smooth(CASES["coupled"].model, [1, 2]), "must be a tuple"),
        (
            lambda: jhmm.smooth(binary_chains(2, 1), jhmm.sequence([1, 2], labels=[0, 1])),
            "a tuple with an array a chain",
        ),
        (lambda: binary_chains(2).replace(emission=unit(0, 1, 2)), "joint state has 4, emission has 3"),
        (lambda: jhmm.permute(binary_chains(2), [1, 0, 2, 3]), "no one order"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ValueError, match=message):
        build()
