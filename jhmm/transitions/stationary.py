"""The stationary distribution, and the M-step of a chain that starts in it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm.chain.operators import Operator
from jhmm.numerics import einsum, safe_divide, safe_log
from jhmm.parameters.tables import estimate_probabilities, weighted_log
from jhmm.struct import Struct

MAX_STATES = 512  # the elimination's derivative holds K**3 numbers


class Stationary(Struct):
    """As a model's `initial`: start in the stationary distribution of the transitions."""


def stationary_distribution(operator: Operator) -> Array:
    """Return the one distribution with pi A = pi, or NaN if there are several.

    Grassmann, Taksar and Heyman's elimination never subtracts, so the smallest entry is as accurate as the largest.
    """
    size = operator.num_states
    if size > MAX_STATES:
        raise ValueError(f"A stationary distribution is limited to {MAX_STATES} states, not {size}; give initial.")
    matrix, states = jnp.exp(operator.log_matrices(None)[..., 0]), jnp.arange(size)

    # It is unique if some state can be reached from all. The elimination must end on that one.
    reaches = (matrix > 0) | jnp.eye(size, dtype=bool)
    for _ in range(size.bit_length()):
        reaches = einsum("ij,jk->ik", *2 * [reaches.astype(matrix.dtype)]) > 0
    root = reaches.all(0).argmax()
    order = (states + root) % size

    def eliminate(matrix: Array, last: Array) -> tuple[Array, Array]:
        leaving, entering = (jnp.where(states < last, line, 0) for line in (matrix[last], matrix[:, last]))
        outflow = leaving.sum()
        return matrix + entering[:, None] * safe_divide(leaving, outflow)[None], jnp.append(entering, outflow)

    def restore(weights: Array, step: tuple[Array, Array]) -> tuple[Array, None]:
        last, line = step
        weights = jnp.where(states == last, jnp.sum(weights * line[:-1]), weights * line[-1])
        return weights / weights.sum(), None

    lines = lax.scan(eliminate, matrix[order][:, order], states[1:], reverse=True)[1]
    weights = lax.scan(restore, (states == 0).astype(matrix.dtype), (states[1:], lines))[0]
    return jnp.roll(weights, root) + jnp.where(reaches.all(0).any(), 0, jnp.nan)


def estimate_stationary(table: Array, counts: Array, starts: Array, stationary: Callable[[Array], Array]) -> Array:
    """Maximise sum(counts * log(table)) + sum(starts * log(stationary(table))) from `table`, never lowering it."""
    totals = counts.sum(-1, keepdims=True)

    def start_term(table: Array) -> Array:
        initial = stationary(table / table.sum(-1, keepdims=True))
        return weighted_log(starts, initial) + jnp.where(jnp.all((initial > 0) | (starts == 0)), 0, -jnp.inf)

    def improve(_: int, table: Array) -> Array:
        # At the optimum counts + pull = totals * table. Each side takes the positive terms, with some damping.
        pull = table * jax.grad(start_term)(table)

        def proposal(damping: Array) -> Array:
            held = damping * starts.sum() * table
            ratio = safe_divide(counts + pull.clip(0) + held, totals * table + (-pull).clip(0) + held)
            return estimate_probabilities(table * ratio, table)

        def gain(other: Array) -> Array:
            change = other - table  # exact when small, where a difference of two objectives is only rounding
            relative = safe_divide(change, table)
            log_ratio = jnp.where(abs(relative) < 0.5, jnp.log1p(relative), safe_log(safe_divide(other, table)))
            value = jnp.sum(jnp.where(counts > 0, counts * log_ratio, 0) - totals * change) + start_term(other)
            return jnp.where(jnp.isnan(value), -jnp.inf, value)

        candidates = jnp.concatenate([jax.vmap(proposal)(jnp.array([1e-3, 0.3, 3, 30])), table[None]])
        return candidates[jax.vmap(gain)(candidates).argmax()]

    return lax.fori_loop(0, 12, improve, table) + 0 * totals
