"""Small cases that other libraries get wrong, with answers from float64 log space, and worked examples."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jhmm
from jhmm import emissions
from tests import reference
from tests.models import assert_log_close, assert_probs_close, categorical_pair, gaussian_pair, left_to_right, unit

NAN = np.nan


def eagerly(query, model, x):
    return query(model, x)


def under_jit(query, model, x):
    return jax.jit(query)(model, jnp.asarray(x, float))


def under_vmap(query, model, x):
    """Beside an easy member, which must not decide the method for both."""
    models = jax.tree.map(lambda *leaves: jnp.stack(leaves), gaussian_pair(), model)
    return jax.tree.map(lambda leaf: leaf[1], jax.vmap(query)(models, jnp.array([np.zeros(len(x)), x])))


@pytest.fixture(params=[eagerly, under_jit, under_vmap])
def run(request):
    return request.param


@pytest.mark.parametrize(("mean", "expected"), [(10, -53.449963), (21, -223.949963), (40, -803.449963)])
def test_left_to_right_must_begin_in_a_state_that_fits_badly(run, mean, expected):
    model, x = left_to_right(mean), [mean] * 3
    assert_log_close(run(jhmm.log_likelihood, model, x), expected)
    assert run(jhmm.viterbi, model, x).states.tolist() == [0, 1, 1]


@pytest.mark.parametrize(("mean", "expected"), [(7, -30.255196), (16, -133.755196), (40, -805.755196)])
def test_a_state_far_behind_comes_back(run, mean, expected):
    model, x = left_to_right(mean), [0, mean, 0, 0]
    smoothed, filtered = run(jhmm.smooth, model, x), run(jhmm.forward, model, x)
    for value in (run(jhmm.log_likelihood, model, x), smoothed.log_likelihood, filtered.log_likelihood):
        assert_log_close(value, expected)
    assert_probs_close(smoothed.marginals[:, 0], 1)
    assert_probs_close(filtered.filtered[:, 0], [1, 0, 1 / 3, 1])


@pytest.mark.parametrize(
    ("zeros", "fours", "expected", "first"), [(6, 5, -50.801136, 0.999665), (20, 21, -198.369292, 0.000335)]
)
def test_a_chain_that_never_moves(run, zeros, fours, expected, first):
    smoothed = run(jhmm.smooth, jhmm.HMM([0.5, 0.5], np.eye(2), unit(0, 4)), [0] * zeros + [4] * fours)
    assert_log_close(smoothed.log_likelihood, expected)
    assert_probs_close(smoothed.marginals[:, 0], first)


@pytest.mark.parametrize(
    ("initial", "x", "expected", "first"),
    [
        ((0.5, 0.5), [0, 100, 0], -4711.733366, [0.918382, 0, 0.957455]),
        ((0.6, 0.4), [0, NAN, 3], -4.040781, [0.973303, 0.538520, 0.050226]),
        ((0.6, 0.4), [1], -1.791087, [0.870509]),
    ],
)
def test_outliers_gaps_and_a_single_step(run, initial, x, expected, first):
    smoothed = run(jhmm.smooth, gaussian_pair(initial), x)
    assert_log_close(smoothed.log_likelihood, expected)
    assert_probs_close(smoothed.marginals[:, 0], first)
    assert_probs_close(smoothed.transition_counts.sum(), len(x) - 1, atol=1e-6)


def test_filtering_is_not_smoothing(run):
    x = [0, 1.5, 3, 3]
    filtered = run(jhmm.forward, gaussian_pair(), x)
    assert_probs_close(filtered.filtered[:, 0], [0.992648, 0.894854, 0.050226, 0.003404])
    assert_probs_close(filtered.predicted[0], [0.6, 0.4])
    assert_probs_close(run(jhmm.smooth, gaussian_pair(), x).marginals[:, 0], [0.972230, 0.518767, 0.007199, 0.003404])


def test_a_million_symbols():
    model, x = categorical_pair(), np.random.default_rng(1).integers(0, 3, 10**6)
    best = jhmm.viterbi(model, x)
    assert abs(float(jhmm.log_likelihood(model, x)) + 1169887.94) < 1
    assert abs(float(best.log_prob) + 1314322.38) < 1
    exact = reference.log([0.6, 0.4]), reference.log([[0.9, 0.1], [0.2, 0.8]])
    scores = reference.log([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]]).T[x]
    assert abs(reference.path_weight(*exact, scores, best.states) + 1314322.38) < 0.1
    assert_probs_close(jhmm.smooth(model, x).marginals.sum(1), 1, atol=1e-5)


@pytest.mark.parametrize("padding", [0, 2, -7, 99, NAN, np.inf])
def test_padding_is_ignored_and_no_move_is_counted_between_sequences(padding):
    model, padded, lengths = categorical_pair(), np.array([[0, 2, 1], [2, padding, padding]]), np.array([3, 1])
    for smoothed in (jhmm.smooth(model, jhmm.batch(padded, lengths)), smooth_padded(model, padded, lengths)):
        assert_log_close(smoothed.log_likelihood, [-3.885478, -1.203973])
        assert_probs_close(smoothed.transition_counts.sum(), 2)
        assert not smoothed.marginals.padded()[1, 1:].any()


@jax.jit
def smooth_padded(model, padded, lengths):
    return jhmm.smooth(model, jhmm.batch(padded, lengths))


@pytest.mark.parametrize("x", [[], [NAN] * 20])
def test_no_observations_have_log_likelihood_zero(x):
    assert jhmm.log_likelihood(gaussian_pair(), x) == 0
    assert jhmm.smooth(gaussian_pair(), x).marginals.shape == (len(x), 2)
    assert jhmm.viterbi(gaussian_pair(), x).states.shape == (len(x),)
    assert jhmm.pair_marginals(gaussian_pair(), x).shape == (max(len(x) - 1, 0), 2, 2)


@pytest.mark.parametrize("others", [1, 400], ids=["a lane each", "shared lanes"])
def test_an_impossible_sequence_leaves_the_others_alone(others):
    model = jhmm.HMM([1, 0], [[0.5, 0.5], [0, 1]], emissions.Categorical([[1, 0, 0], [0, 0.5, 0.5]]))
    good = [np.array([0] * (1 + i % 9) + [1]) for i in range(others)]
    data = [np.array([0, 1, 0, 1]), *good]
    smoothed, best = jhmm.smooth(model, data), jhmm.viterbi(model, data)
    assert smoothed.log_likelihood[0] == best.log_prob[0] == -np.inf
    assert best.states[0].tolist() == [-1] * 4
    assert not smoothed.marginals[0].any()
    assert_log_close(smoothed.log_likelihood[1:], [len(x) * np.log(0.5) for x in good])
    assert best.states.to_rows()[4:].tolist() == np.concatenate(good).tolist()
    assert_log_close(smoothed.transition_counts[0, 1], others)


@pytest.mark.parametrize(
    ("initial", "matrix", "probs", "x", "path", "probability"),
    [
        ([0.5, 0.5], [[0.7, 0.3], [0.3, 0.7]], [[0.9, 0.1], [0.2, 0.8]], "00100", "00100", np.exp(-4.4590)),
        ([0.6, 0.4], [[0.7, 0.3], [0.4, 0.6]], [[0.1, 0.4, 0.5], [0.6, 0.3, 0.1]], "012", "100", 0.01344),
        ([0.6, 0.4], [[0.7, 0.3], [0.4, 0.6]], [[0.5, 0.4, 0.1], [0.1, 0.3, 0.6]], "012", "001", 0.01512),
        (
            [0.5, 0.5],
            [[0.5, 0.5], [0.4, 0.6]],
            [[0.2, 0.3, 0.3, 0.2], [0.3, 0.2, 0.2, 0.3]],
            "221013200",
            "000111111",
            4.25e-8,
        ),
    ],
    ids=["umbrella", "rain and sun", "fever", "GC content"],
)
def test_worked_examples(initial, matrix, probs, x, path, probability):
    model, x = jhmm.HMM(initial, matrix, emissions.Categorical(probs)), list(map(int, x))
    best = jhmm.viterbi(model, x)
    assert best.states.tolist() == list(map(int, path))
    assert np.exp(best.log_prob) == pytest.approx(probability, rel=1e-3)
    if len(x) == 5:
        assert_probs_close(jhmm.log_likelihood(model, x), -3.3725)
        assert_probs_close(jhmm.smooth(model, x).marginals[:, 0], [0.8673, 0.8204, 0.3075, 0.8204, 0.8673])
    if len(x) == 9:
        assert np.exp(jhmm.log_likelihood(model, x[:4])) == pytest.approx(0.0038432, rel=1e-4)
