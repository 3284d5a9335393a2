"""Draw the next state of a chain, by inverting its distribution function."""

import functools
import itertools

import jax.numpy as jnp
from jax import Array

from jhmm.chain.viterbi import argmax

MOST_TERM_BY_TERM = 16  # states, whose running sums a CPU then fuses into one loop


def draw_state(weights: Array, uniform: Array) -> Array:
    """Return states, [n], in proportion to their weights, [K, n], from numbers in [0, 1), [n]."""
    if len(weights) <= MOST_TERM_BY_TERM:
        running = list(itertools.accumulate(jnp.unstack(weights)))
        target = uniform * running[-1]
        passed = (((each <= target) & (each < running[-1])).astype(jnp.int32) for each in running[:-1])
        return functools.reduce(jnp.add, passed, jnp.zeros(target.shape, jnp.int32))
    cumulative = jnp.where(weights > 0, jnp.cumsum(weights, 0), 0)  # so that rounding gives a zero no chance
    return argmax(1.0 * (cumulative > uniform[None] * cumulative.max(0, keepdims=True)))


def step(log_probs: Array, uniform: Array) -> Array:
    """Return z_t, [n], from log p(z_t | z_{t-1}), [K, n], and uniform numbers, [n]."""
    return draw_state(jnp.exp(log_probs), uniform)
