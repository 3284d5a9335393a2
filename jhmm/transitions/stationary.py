"""The stationary distribution, and the M-step of a chain that starts in it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm.chain.operators import Operator
from jhmm.numerics import einsum, limits, safe_divide, safe_log
from jhmm.parameters.tables import estimate_probabilities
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

    def initial_of(table: Array) -> Array:
        return stationary(table / table.sum(-1, keepdims=True))

    def direction(table: Array) -> Array:
        """Return a Gauss-Newton step in log(table). Where moves are rare, the starts couple them tightly."""
        initial, slope = jax.linearize(lambda change: initial_of(table * (1 + change)), jnp.zeros_like(table))
        transposed = jax.linear_transpose(slope, table)
        (pull,) = transposed(safe_divide(starts, initial))
        diagonal = (counts + totals * table) / 2 + 1e-3 * (abs(pull) + 1e-3 * starts.sum() * table)

        def curvature(step: Array) -> Array:
            return diagonal * step + transposed(starts.sum() * safe_divide(slope(step), initial))[0]

        def conjugate_gradient(_: int, state: tuple[Array, ...]) -> tuple[Array, ...]:
            step, residual, search, size = state
            scaled = safe_divide(residual, diagonal)
            new_size = jnp.sum(residual * scaled)
            search = scaled + safe_divide(new_size, size) * search
            bent = curvature(search)
            length = safe_divide(new_size, jnp.sum(search * bent))
            return step + length * search, residual - length * bent, search, new_size

        zeros = jnp.zeros_like(table)
        first = (zeros, counts - totals * table + pull, zeros, jnp.zeros(()))
        return lax.fori_loop(0, min(len(starts), 10), conjugate_gradient, first)[0].clip(-4, 4)

    def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        table, _, count = state

        def gain(other: Array) -> Array:
            change = other - table  # exact when small, where a difference of two objectives is only rounding
            relative, initial = safe_divide(change, table), initial_of(other)
            log_ratio = jnp.where(abs(relative) < 0.5, jnp.log1p(relative), safe_log(safe_divide(other, table)))
            # An entry on its way to zero must be free to underflow.
            value = jnp.sum(jnp.where(counts > limits().eps ** 2, counts * log_ratio, 0) - totals * change)
            value += jnp.sum(jnp.where(starts > limits().eps ** 2, starts * safe_log(initial), 0)) + 0 * initial.sum()
            return jnp.where(jnp.isnan(value), -jnp.inf, value)

        steps = table[None] * jnp.exp(jnp.array([2, 1, 0.3, 0.03])[:, None, None] * direction(table)[None])
        proposals = estimate_probabilities(jnp.concatenate([steps, counts[None]]), table[None])
        candidates = jnp.concatenate([proposals, table[None]])
        best = candidates[jax.vmap(gain)(candidates).argmax()]
        return best, abs(best - table).max() > 1e-5, count + 1

    first = (table, jnp.array(True), jnp.array(0))
    return lax.while_loop(lambda state: state[1] & (state[2] < 40), improve, first)[0] + 0 * totals
