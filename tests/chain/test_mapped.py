"""Bands, chains under `vmap`, and derivatives in plain probabilities."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jhmm
from examples.alignment import ctc_loss
from jhmm import chain
from tests import reference
from tests.models import assert_log_close, assert_probs_close


def as_matrix(band, offset):
    matrix = np.full((len(band), len(band)), -np.inf)
    for (state, column), weight in np.ndenumerate(band):
        if 0 <= state + offset + column < len(band):
            matrix[state, state + offset + column] = weight
    return matrix


def test_bands_of_their_own_under_vmap():
    rng = np.random.default_rng(0)
    initial, bands, scores = (np.float32(rng.normal(size=shape)) for shape in (5, (9, 5, 3), (9, 6, 5)))
    bands[:, 0, 0], scores[4] = 1e9, 60 * scores[4]  # a move out of the states, and a failed proof

    def queries(band, scores):
        weights = initial, chain.Band(band, -1), scores
        smoothed, slopes = chain.smooth(*weights), jax.grad(chain.log_partition, (1, 2))(*weights)
        return smoothed.marginals, slopes[0].log_weights, slopes[1], chain.viterbi(*weights).log_prob

    for band, own, marginals, by_band, by_scores, best in zip(
        bands, scores, *jax.jit(jax.vmap(queries))(bands, scores), strict=True
    ):
        expected = reference.solve(reference.f64(initial), as_matrix(band, -1), reference.f64(own))
        assert_probs_close(marginals, expected.marginals)
        assert_probs_close(by_scores, expected.marginals)
        assert_probs_close(np.maximum(as_matrix(np.asarray(by_band), -1), 0), expected.counts)
        assert_log_close(best, expected.best)


def test_a_band_of_the_wrong_shape_is_refused():
    with pytest.raises(ValueError, match=r"log_transition has shape \(2, 2\).*need \(3, 2\)"):
        chain.log_partition(np.zeros(3), chain.Band(np.zeros((2, 2))), np.zeros((4, 3)))
    with pytest.raises(ValueError, match=r"offset is 0\.5"):
        chain.log_partition(np.zeros(3), chain.Band(np.zeros((3, 2)), 0.5), np.zeros((4, 3)))


def test_the_ctc_loss_is_that_of_optax():
    rng = np.random.default_rng(0)
    logits, labels = np.float32(5 * rng.normal(size=(8, 30, 4))), rng.integers(1, 4, (8, 6))
    num_frames, num_labels = 30 - 2 * np.arange(8), np.arange(8) % 7
    frame_gaps, label_gaps = np.arange(30) >= num_frames[:, None], np.arange(6) >= num_labels[:, None]

    def with_gradient(losses):
        return jax.jit(lambda logits: (losses(logits), jax.grad(lambda each: losses(each).sum())(logits)))(logits)

    ours = with_gradient(lambda logits: jax.vmap(ctc_loss)(logits, num_frames, labels, num_labels))
    with jax.numpy_rank_promotion("allow"):
        theirs = with_gradient(lambda logits: optax.ctc_loss(logits, 1.0 * frame_gaps, labels, 1.0 * label_gaps))
    assert_log_close(ours[0], theirs[0])
    assert_probs_close(ours[1], theirs[1])


def test_neural_emissions_of_one_model_under_vmap():
    rng = np.random.default_rng(0)
    model = jhmm.HMM(np.full(7, 1 / 7), rng.dirichlet(np.ones(7), 7), jhmm.GivenScores(7))
    scores = np.float32(rng.normal(size=(9, 6, 7)))
    totals, slopes = jax.jit(jax.vmap(jax.value_and_grad(jhmm.log_likelihood, 1), (None, 0)))(model, scores)
    for own, total, slope in zip(scores, totals, slopes, strict=True):
        weights = np.log(reference.f64(model.initial_probs)), np.log(reference.dense(model.transition))
        expected = reference.solve(*weights, reference.f64(own))
        assert_log_close(total, expected.log_likelihood)
        assert_probs_close(slope, expected.marginals)


@jax.jit
def slopes_of_marginals(weights, costs):
    def cost(weights):
        return jnp.sum(costs * chain.smooth(*weights).marginals)

    along_costs = jax.jvp(lambda scores: jax.grad(chain.log_partition, 2)(*weights[:2], scores), weights[2:], (costs,))
    return jax.grad(cost)(weights)[2], along_costs[1]


@pytest.mark.parametrize(("scale", "units"), [(1, 1), (8, 1e-12), (8, 1e12), (60, 1)])
def test_derivatives_of_marginals_whether_or_not_the_proof_holds(scale, units):
    rng = np.random.default_rng(0)
    initial, moves, scores, costs = (np.float32(rng.normal(size=shape)) for shape in (12, (12, 12), (64, 12), (64, 12)))
    moves[rng.random((12, 12)) < 0.5] = -np.inf
    weights = initial, moves, scale * scores
    ends = [
        reference.solve(*map(reference.f64, weights[:2]), reference.f64(weights[2]) + step * reference.f64(costs))
        for step in (1e-5, -1e-5)
    ]
    for slope in slopes_of_marginals(weights, np.float32(units) * costs):
        assert_probs_close(slope / units, (ends[0].marginals - ends[1].marginals) / 2e-5, atol=2e-4)
