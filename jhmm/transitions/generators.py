"""The generator Q of a chain in continuous time: reading its rates, and the matrices exp(Q t) that it gives."""

from collections.abc import Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.chain.exponential import Generator, exponential
from jhmm.data.frames import Native
from jhmm.data.levels import Numbers
from jhmm.engine import compiled
from jhmm.numerics import carrying_nan, namespace
from jhmm.parameters.checks import read_count, read_nonnegative, read_real, require


def read_rates(rates: Native) -> Numbers:
    """Check intensities, and return them with a diagonal of 0."""
    rates = read_real(rates, "rates", "K, K")
    if rates.shape[0] != rates.shape[1]:
        raise ValueError(f"rates has shape {rates.shape}, but must be square, [K, K].")
    xp, stays = namespace(rates), np.eye(len(rates), dtype=bool)
    away = read_nonnegative(xp.where(stays, 0, rates), "rates", "K, K")
    leaving = away.sum(1, keepdims=True)
    is_set = ~stays | (rates == 0) | (abs(rates + leaving) <= 1e-3 * leaving)  # printed generators are rounded
    cause = "but the diagonal must be 0, or minus the rest of its row. Rates are intensities, not probabilities"
    return carrying_nan(away, require(rates, is_set, "rates", cause))


def read_exact(exact: int | Iterable[int], num_states: int) -> tuple[int, ...]:
    """Check the states whose times of entry are known exactly."""
    listed = exact if isinstance(exact, Iterable) and np.ndim(list(exact)) else [exact]
    states = sorted({read_count(state, "A state in exact", least=0) for state in listed})
    if states and states[-1] >= num_states:
        raise ValueError(f"exact holds {states[-1]}, but states count from 0 to {num_states - 1}.")
    return tuple(states)


def generators_of(rates: Array) -> Array:
    """Return rates [..., K, K] with the diagonal that makes each row sum to 0."""
    stays = np.broadcast_to(np.eye(rates.shape[-1], dtype=bool), rates.shape)
    return jnp.where(stays, 0 - rates.sum(-1, keepdims=True), rates)


@compiled
def matrices_over(generators: Array, elapsed: Array) -> Array:
    """Return exp(Q t), [..., K, K], for generators [K, K] or [T, K, K], and times that broadcast with them."""
    size, shape = generators.shape[-1], jnp.broadcast_shapes(generators.shape[:-2], elapsed.shape)
    rates = jnp.where(np.eye(size, dtype=bool)[..., None], 0, jnp.moveaxis(generators.reshape(-1, size, size), 0, -1))
    matrices = exponential(Generator(rates), jnp.broadcast_to(elapsed, shape).ravel())
    return jnp.moveaxis(matrices, -1, 0).reshape(*shape, size, size)
