"""The forward recursion, scaled at every step (Rabiner 1989, sections III.A and V.A).

    predicted_t(j) = sum_i alpha_{t-1}(i) a_ij        or pi_j at a first step
    alpha_t(j)     = predicted_t(j) b_j(x_t) / c_t    where c_t makes alpha_t sum to 1

Then alpha_t is p(z_t | x up to t), and the likelihood is the product of the normalisers c_t.
"""

import jax.numpy as jnp
from jax import Array

from jhmm.chain.semirings import Move, Semiring


def step(
    semiring: Semiring, move: Move, alpha: Array, emission: Array, initial: Array, is_first: Array
) -> tuple[Array, Array, Array]:
    """Return alpha_t and predicted_t, [K, n], and c_t, [1, n], for n chains side by side."""
    predicted = jnp.where(is_first[None], initial, move(alpha))
    alpha, normalizer = semiring.normalize(semiring.times(predicted, emission))
    return alpha, predicted, normalizer
