"""jhmm.chain, on scores that are not normalised."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jhmm import chain
from tests import reference
from tests.models import assert_log_close, assert_probs_close


def weights(rng, varying, scale):
    shapes = (3,), (4, 3, 3) if varying else (3, 3), (5, 3)
    arrays = [scale * rng.normal(size=shape) for shape in shapes]
    arrays[1][..., 0, 2] = -np.inf
    return [reference.f64(array.astype(np.float32)) for array in arrays]


@pytest.mark.parametrize("varying", [False, True])
def test_queries_and_derivatives_agree_with_enumeration(varying):
    rng = np.random.default_rng(0)
    gradient = jax.jit(jax.grad(chain.log_partition, (0, 1, 2)))
    for scale in [1, 40, 1000] * 4:
        args = weights(rng, varying, scale)
        expected, smoothed, best = reference.enumerate_paths(*args), chain.smooth(*args), chain.viterbi(*args)
        assert_log_close(chain.log_partition(*args), expected.log_likelihood, atol=1e-6 * scale)
        assert_probs_close(smoothed.marginals, expected.marginals)
        assert_probs_close(smoothed.transition_counts, expected.counts)
        assert_probs_close(chain.pair_marginals(*args), expected.pairs)
        assert best.states.tolist() == expected.paths[expected.weights.argmax()].tolist()
        assert_log_close(best.log_prob, expected.best, atol=1e-6 * scale)
        by_initial, by_transition, by_scores = gradient(*args)
        assert_probs_close(by_initial, expected.marginals[0])
        assert_probs_close(by_transition, expected.pairs if varying else expected.counts)
        assert_probs_close(by_scores, expected.marginals)

        solved, beta = reference.solve(*args), chain.backward(*args)
        assert_probs_close(chain.forward(*args).filtered, np.exp(solved.log_filtered))
        assert_log_close(beta.log_beta[0] + beta.log_normalizers.sum(), solved.log_beta[0], atol=2e-6 * scale)


@pytest.mark.parametrize("varying", [False, True])
def test_length_labels_and_final_weights_under_vmap(varying):
    initial, moves, scores = weights(np.random.default_rng(1), varying, 2)
    lengths, labels, final = np.array([5, 3, 1]), np.array([-1, 1, -1, -1, 2]), np.array([0.5, -np.inf, 1.0])
    padded = np.where(np.arange(5)[:, None] < lengths[:, None, None], scores, np.nan)

    def total(scores, final, length):
        return chain.log_partition(initial, moves, scores, length=length, labels=labels, log_final=final)

    totals, (by_scores, by_final) = jax.vmap(jax.value_and_grad(total, (0, 1)), (0, None, 0))(padded, final, lengths)
    for i, length in enumerate(lengths):
        allowed = np.where((labels[:, None] < 0) | (labels[:, None] == np.arange(3)), scores, -np.inf)[:length]
        allowed[-1] += final
        expected = reference.enumerate_paths(initial, moves[: length - 1] if varying else moves, allowed)
        assert_log_close(totals[i], expected.log_likelihood)
        assert_probs_close(by_scores[i], np.pad(expected.marginals, ((0, 5 - length), (0, 0))))
        assert_probs_close(by_final[i], expected.marginals[-1])


@pytest.mark.parametrize("scale", [1, 60])
def test_second_derivatives_are_the_covariance_of_the_states(scale):
    initial, moves, scores = weights(np.random.default_rng(2), False, scale)
    expected = reference.enumerate_paths(initial, moves, scores)
    deviations, probs = (
        np.eye(3)[expected.paths] - expected.marginals,
        np.exp(expected.weights - expected.log_likelihood),
    )
    covariance = np.einsum("p,psi,ptj->sitj", probs, deviations, deviations)
    for result in second_derivatives(initial, moves, scores):
        assert_probs_close(result, covariance)


@jax.jit
def second_derivatives(*args):
    def marginals(*args):
        return chain.smooth(*args).marginals

    hessians = [jax.hessian(chain.log_partition, 2), jax.jacrev(jax.jacfwd(chain.log_partition, 2), 2)]
    return [function(*args) for function in (*hessians, jax.jacfwd(marginals, 2), jax.jacrev(marginals, 2))]


def test_the_best_weight_has_the_path_as_its_gradient():
    args = weights(np.random.default_rng(3), False, 1)
    gradient = jax.grad(lambda *args: chain.viterbi(*args).log_prob, 2)(*args)
    assert_probs_close(gradient, np.eye(3)[chain.viterbi(*args).states])


def test_a_nan_score_is_not_a_gap():
    initial, moves, scores = weights(np.random.default_rng(4), False, 1)
    scores[2, 1] = np.nan
    assert np.isnan(chain.log_partition(initial, moves, scores))
    assert chain.viterbi(initial, moves, scores).states.tolist() == [-1] * 5


def test_refusals():
    initial, moves, scores = jnp.zeros(3), jnp.zeros((3, 3)), jnp.zeros((5, 3))
    with pytest.raises(ValueError, match=r"log_transition has shape \(5, 3, 3\).*\(4, 3, 3\)"):
        chain.log_partition(initial, jnp.zeros((5, 3, 3)), scores)
    with pytest.raises(ValueError, match="vmap"):
        chain.log_partition(initial, moves, scores[None])
    with pytest.raises(ValueError, match="step 1 is 3"):
        chain.log_partition(initial, moves, scores, labels=[0, 3, 0, 0, 0])
    with pytest.raises(ValueError, match="is 6"):
        chain.log_partition(initial, moves, scores, length=6)
    assert np.isnan(jax.jit(lambda length: chain.log_partition(initial, moves, scores, length=length))(6))
