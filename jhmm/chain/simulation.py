"""Draw the next state of a chain, by inverting its distribution function."""

import jax.numpy as jnp
from jax import Array

from jhmm.chain.viterbi import argmax


def step(log_probs: Array, uniform: Array) -> Array:
    """Return z_t, [n], from log p(z_t | z_{t-1}), [K, n], and uniform numbers, [n]."""
    probs = jnp.exp(log_probs)
    cumulative = jnp.where(probs > 0, jnp.cumsum(probs, 0), 0)  # so that rounding gives a zero no chance
    return argmax(1.0 * (cumulative > uniform[None] * cumulative.max(0, keepdims=True)))
