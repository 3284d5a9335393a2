"""The two recursions that run backwards in time. Arrays are [K, n], for n chains side by side."""

import jax.numpy as jnp
from jax import Array

from jhmm.chain.semirings import Move, Semiring
from jhmm.numerics import safe_ratio


def step(
    semiring: Semiring, move_back: Move, beta: Array, emission: Array, final: Array, is_last: Array
) -> tuple[Array, Array]:
    """Return beta_t, scaled to sum to 1, and its normaliser, [1, n] (Rabiner 1989, section III.A).

    beta_t(i) = sum_j a_ij b_j(x_{t+1}) beta_{t+1}(j)        or the final weights at a last step
    """
    return semiring.normalize(jnp.where(is_last[None], final, move_back(semiring.times(emission, beta))))


def smoothing_step(
    semiring: Semiring, move_back: Move, gamma: Array, alpha: Array, predicted: Array, is_last: Array
) -> Array:
    """Return the posterior gamma_t = p(z_t | x) from gamma_{t+1}, alpha_t and predicted_{t+1}.

        gamma_t(i) = alpha_t(i) sum_j a_ij gamma_{t+1}(j) / predicted_{t+1}(j)        or alpha_t at a last step

    This is alpha_t beta_t, but needs neither beta nor the observations. It is also the chain rule for the forward
    step, as gamma_t is the derivative of the log-likelihood by log alpha_t. So it holds in any semiring with
    `semiring.slope` around alpha and predicted, and `semiring.adjoint` as `move_back`.
    """
    gamma = semiring.slope(alpha) * move_back(safe_ratio(gamma, semiring.slope(predicted)))
    return jnp.where(is_last[None], semiring.probabilities(alpha), gamma)
