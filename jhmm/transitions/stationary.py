"""The stationary distribution, and the M-step of a chain that starts in it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm import control
from jhmm.chain.operators import Operator
from jhmm.numerics import carrying_nan, einsum, limits, safe_divide, safe_log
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
    matrix, states = jnp.exp(operator.log_matrices(None)[..., 0]), np.arange(size, dtype=np.int32)

    # It is unique if some state can be reached from all. The elimination must end on that one.
    reaches = (matrix > 0) | np.eye(size, dtype=bool)
    for _ in range(max(size - 2, 0).bit_length()):
        reaches = einsum("ij,jk->ik", *2 * [reaches.astype(matrix.dtype)]) > 0
    is_root = reaches.all(0)
    root = is_root.argmax()

    def rotated(values: Array, first: Array, axis: int) -> Array:
        twice = jnp.concatenate([values, values], axis)
        return lax.dynamic_slice_in_dim(twice, first, size, axis, allow_negative_indices=False)

    def eliminate(matrix: Array, last: Array) -> tuple[Array, tuple[Array, Array]]:
        lines = (lax.dynamic_index_in_dim(matrix, last, axis, False, allow_negative_indices=False) for axis in (0, 1))
        leaving, entering = (jnp.where(states < last, line, 0) for line in lines)
        outflow = leaving.sum()
        return matrix + entering[:, None] * safe_divide(leaving, outflow)[None], (entering, outflow)

    def restore(weights: Array, step: tuple[Array, Array, Array]) -> tuple[Array, None]:
        last, entering, outflow = step
        weights = jnp.where(states == last, jnp.sum(weights * entering), weights * outflow)
        return weights / weights.sum(), None

    lines = control.scan(eliminate, rotated(rotated(matrix, root, 0), root, 1), states[1:], reverse=True)[1]
    weights = control.scan(restore, (states == 0).astype(matrix.dtype), (states[1:], *lines))[0]
    return rotated(weights, size - root, 0) + jnp.where(is_root.any(), 0, jnp.nan)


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

        def conjugate_gradient(_: Array, state: tuple[Array, ...]) -> tuple[Array, ...]:
            step, residual, search, size = state
            scaled = safe_divide(residual, diagonal)
            new_size = jnp.sum(residual * scaled)
            search = scaled + safe_divide(new_size, size) * search
            bent = curvature(search)
            length = safe_divide(new_size, jnp.sum(search * bent))
            return step + length * search, residual - length * bent, search, new_size

        zeros = jnp.zeros_like(table)
        first: tuple[Array, ...] = (zeros, counts - totals * table + pull, zeros, jnp.zeros(()))
        return control.fori_loop(0, min(len(starts), 10), conjugate_gradient, first)[0].clip(-4, 4)

    def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        table, _, count = state

        def gain(other: Array) -> Array:
            change = other - table  # exact when small, where a difference of two objectives is only rounding
            relative, initial = safe_divide(change, table), initial_of(other)
            log_ratio = jnp.where(abs(relative) < 0.5, jnp.log1p(relative), safe_log(safe_divide(other, table)))
            # An entry on its way to zero must be free to underflow.
            value = jnp.sum(jnp.where(counts > limits().eps ** 2, counts * log_ratio, 0) - totals * change)
            value += jnp.sum(jnp.where(starts > limits().eps ** 2, starts * safe_log(initial), 0))
            return jnp.where(jnp.isnan(value + initial.sum()), -jnp.inf, value)

        steps = table[None] * jnp.exp(jnp.array([2, 1, 0.3, 0.03])[:, None, None] * direction(table)[None])
        proposals = estimate_probabilities(jnp.concatenate([steps, counts[None]]), table[None])
        candidates = jnp.concatenate([proposals, table[None]])
        best = candidates[jax.vmap(gain)(candidates).argmax()]
        return best, abs(best - table).max() > 1e-5, count + 1

    first = (table, jnp.array(True), jnp.array(0))
    return carrying_nan(control.while_loop(lambda state: state[1] & (state[2] < 40), improve, first)[0], totals)
