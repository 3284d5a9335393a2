"""Every query, over structures and families, against enumeration and the float64 recursions."""

import jax
import numpy as np
import pytest

import jhmm
from tests import reference
from tests.models import (
    FAMILIES,
    KEY,
    STRUCTURES,
    assert_log_close,
    assert_probs_close,
    gaussian_pair,
    misfit,
    random_model,
    simulate,
)

# The chain sees a family only through its scores, so each structure and each family once covers the queries.
PAIRS = [("Dense", family) for family in FAMILIES] + list(zip(STRUCTURES[1:], FAMILIES[:3], strict=True))


def harsh_cases(structure, family, count, length):
    """Yield a model with zeros and tiny probabilities, data with outliers, gaps and labels, and their chain."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        model = random_model(rng, family, structure, harsh=True).replace(final=rng.choice([1, 1, 0.01, 3], 3))
        x = misfit(rng, model, length)
        labels = np.where(rng.random(length) < 0.08, rng.integers(0, 3, length), -1)
        yield model, jhmm.sequence(x, labels=labels), reference.chain_of(model, x, labels)


@pytest.mark.parametrize(("structure", "family"), PAIRS)
def test_queries_agree_with_enumeration(structure, family):
    possible = 0
    for model, data, chain in harsh_cases(structure, family, 40, 5):
        expected = reference.enumerate_paths(*chain)
        smoothed, best = jhmm.smooth(model, data), jhmm.viterbi(model, data)
        assert_log_close(jhmm.log_likelihood(model, data), expected.log_likelihood)
        assert_log_close(best.log_prob, expected.best)
        if expected.log_likelihood == -np.inf:
            assert best.states.tolist() == [-1] * 5
            continue
        possible += 1
        assert_probs_close(smoothed.marginals, expected.marginals)
        assert_probs_close(smoothed.transition_counts, expected.counts)
        assert_log_close(reference.path_weight(*chain, best.states), expected.best)
    assert possible >= 20


@pytest.mark.parametrize("structure", STRUCTURES)
def test_pairs_and_ranked_paths_agree_with_enumeration(structure):
    for model, data, chain in harsh_cases(structure, "Normal", 25, 5):
        expected, ranked = reference.enumerate_paths(*chain), jhmm.best_paths(model, data, 12)
        assert_log_close(ranked.log_prob, np.sort(expected.weights)[::-1][:12])
        found = [tuple(path) for path in ranked.states.T.tolist() if path[0] >= 0]
        assert len(set(found)) == np.isfinite(ranked.log_prob).sum()
        for path, log_prob in zip(found, ranked.log_prob, strict=False):
            assert_log_close(log_prob, reference.path_weight(*chain, path))
        for i in (0, 100, expected.weights.argmax()):
            assert_log_close(jhmm.path_log_prob(model, data, expected.paths[i]), expected.weights[i])
        if found:
            assert_probs_close(jhmm.pair_marginals(model, data), expected.pairs)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_forward_and_backward_agree_with_log_space(structure):
    rng = np.random.default_rng(1)
    for harsh in [False, True] * 10:
        model = random_model(rng, "Normal", structure, harsh=harsh).replace(final=[1, 0.1, 2])
        x = misfit(rng, model, 30)
        expected, result = reference.solve(*reference.chain_of(model, x, final=False)), jhmm.forward(model, x)
        rounding = 2e-7 * np.abs(expected.log_filtered[np.isfinite(expected.log_filtered)]).max() * 10
        assert_log_close(result.log_filtered, expected.log_filtered, atol=1e-5 + rounding)
        assert_probs_close(result.filtered, np.exp(expected.log_filtered))
        assert_probs_close(result.predicted, expected.predicted)
        assert_log_close(result.log_likelihood, expected.log_likelihood)
        assert_log_close(-jhmm.surprise(model, x), expected.log_normalizers, atol=1e-5 + rounding)

        beta, expected = jhmm.backward(model, x), reference.solve(*reference.chain_of(model, x)).log_beta
        expected[-1] = np.log([1, 0.1, 2])
        assert_probs_close(np.exp(beta.log_beta).sum(1), 1)
        assert_log_close(beta.log_beta + np.cumsum(reference.f64(beta.log_normalizers)[::-1])[::-1, None], expected)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_many_states(structure):
    """Past 32 states, log space and Viterbi take the matrix in groups of columns."""
    rng = np.random.default_rng(2)
    for harsh in (False, True, True):
        model = random_model(rng, "DiagonalGaussian", structure, size=37, harsh=harsh)
        x = misfit(rng, model, 20)
        expected, smoothed = reference.solve(*reference.chain_of(model, x)), jhmm.smooth(model, x)
        assert_log_close(smoothed.log_likelihood, expected.log_likelihood)
        assert_probs_close(smoothed.marginals, expected.marginals)
        assert_log_close(jhmm.viterbi(model, x).log_prob, expected.best)


@pytest.mark.parametrize("harsh", [False, True])
def test_sequences_that_share_lanes_get_their_own_answers(harsh):
    rng = np.random.default_rng(3)
    model = random_model(rng, harsh=harsh).replace(final=[1, 0.5, 2])
    xs = [misfit(rng, model, length) for length in np.random.default_rng(0).integers(0, 30, 80)]
    data = jhmm.batch(xs)
    assert data.packed.packing is not None
    smoothed, best, filtered = jhmm.smooth(model, data), jhmm.viterbi(model, data), jhmm.forward(model, data)
    pairs, beta, ranked = jhmm.pair_marginals(model, data), jhmm.backward(model, data), jhmm.best_paths(model, data, 2)
    counts = 0
    for i, x in enumerate(xs):
        if len(x) == 0:
            assert smoothed.log_likelihood[i] == 0
            assert smoothed.marginals[i].shape == (0, 3)
            continue
        chain = reference.chain_of(model, x)
        expected = reference.solve(*chain)
        counts += expected.counts
        assert_log_close(smoothed.log_likelihood[i], expected.log_likelihood)
        assert_probs_close(smoothed.marginals[i], expected.marginals)
        assert_probs_close(pairs[i], expected.pairs)
        assert_probs_close(filtered.filtered[i][:-1], np.exp(expected.log_filtered[:-1]))
        assert_log_close(reference.path_weight(*chain, best.states[i]), expected.best)
        assert_log_close([reference.path_weight(*chain, path) for path in ranked.states[i].T], ranked.log_prob[i])
        if len(x) > 1:
            assert_log_close(beta.log_beta[i][0] + beta.log_normalizers[i].sum(), expected.log_beta[0])
    assert_log_close(smoothed.transition_counts, counts, atol=1e-4)
    assert_log_close(jhmm.path_log_prob(model, data, best.states), best.log_prob)
    assert_log_close(jhmm.path_log_prob(model, data, list(best.states)), best.log_prob)


@pytest.mark.parametrize("structure", STRUCTURES)
def test_posterior_draws_have_the_frequencies_of_enumeration(structure):
    rng = np.random.default_rng(4)
    for harsh in (False, True):
        model = random_model(rng, "Normal", structure, harsh=harsh)
        x = misfit(rng, model, 4, gaps=0.5)
        expected = reference.enumerate_paths(*reference.chain_of(model, x))
        draws = np.asarray(jhmm.sample_posterior(KEY, model, x, 10_000))
        frequencies = np.bincount(3 ** np.arange(3, -1, -1) @ draws, minlength=81) / 10_000
        assert_probs_close(frequencies, np.exp(expected.weights - expected.log_likelihood), atol=0.02)
        assert not frequencies[expected.weights == -np.inf].any()


@pytest.mark.parametrize("structure", STRUCTURES)
def test_samples_follow_the_transitions(structure):
    model = random_model(np.random.default_rng(5), "Poisson", structure)
    drawn, counts = jhmm.sample(KEY, model, 30_000), np.zeros((3, 3))
    states, matrix = np.asarray(drawn.states), reference.dense(model.transition)
    np.add.at(counts, (states[:-1], states[1:]), 1)
    assert_probs_close(counts / counts.sum(1, keepdims=True), matrix, atol=0.025)
    assert not counts[matrix == 0].any()
    assert_probs_close(model.transition.matrix, matrix, atol=1e-7)
    assert_log_close([drawn.observations[states == k].mean() for k in range(3)], model.emission.rates, rtol=0.05)


def test_samples_end_where_final_weights_allow():
    model = gaussian_pair().replace(final=[0, 1])
    states = jax.vmap(lambda key: jhmm.sample(key, model, 3).states)(jax.random.split(KEY, 10_000))
    expected = reference.enumerate_paths(*reference.chain_of(model, np.full(3, np.nan)))
    assert_probs_close(states.mean(0), expected.marginals[:, 1], atol=0.02)
    assert states[:, -1].all()


@pytest.mark.parametrize("structure", STRUCTURES)
def test_a_forecast_is_the_posterior_of_missing_steps(structure):
    rng = np.random.default_rng(6)
    model = random_model(rng, "Normal", structure)
    xs = [simulate(rng, model, length)[0] for length in (3, 0)]
    ahead = jhmm.forecast(model, xs, 2)
    for i, x in enumerate(xs):
        marginals = reference.enumerate_paths(*reference.chain_of(model, [*x, np.nan, np.nan])).marginals[-2:]
        assert_probs_close(ahead.marginals[i], marginals)
        assert_probs_close(ahead.mean[i], marginals @ reference.f64(model.emission.means))
        densities = marginals @ np.exp(reference.scores(model.emission, [0.5, -2.0])).T
        assert_log_close(ahead.log_prob([0.5, -2.0])[i], np.log(densities))
