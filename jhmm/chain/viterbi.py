"""The Viterbi algorithm (Rabiner 1989, section III.B).

    delta_t(j) = max_i delta_{t-1}(i) a_ij b_j(x_t)        which is `forward.step` in the semiring `MAX`
    z_t        = argmax_i delta_t(i) a_{i, z_{t+1}}        or argmax_i delta_t(i) at a last step

The second line is the step here. With alpha in place of delta, and a draw in place of the argmax, the same pass
samples paths from the posterior.
"""

import jax.numpy as jnp
from jax import Array

from jhmm.chain.semirings import MAX, Semiring


def step(log_delta: Array, log_entering: Array, is_last: Array, semiring: Semiring = MAX) -> Array:
    """Return z_t, [n], from log delta_t and the log weights of the moves into z_{t+1}, [K, n]."""
    return argmax(log_delta + jnp.where(is_last[None], 0, log_entering), semiring)


def argmax(values: Array, semiring: Semiring = MAX) -> Array:
    """Return the first state with the largest value, [K, n] -> [n]. It is faster than `jnp.argmax`."""
    states = jnp.arange(len(values), dtype=values.dtype)[:, None]
    return -semiring.sum(-jnp.where(values < semiring.sum(values)[None], len(values), states)).astype(jnp.int32)
