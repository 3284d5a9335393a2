"""The stationary distribution, and how long stays last."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm import control
from jhmm.chain.exponential import reachable
from jhmm.chain.operators import Operator
from jhmm.chain.views import View
from jhmm.engine import compiled
from jhmm.numerics import einsum, safe_divide
from jhmm.struct import Tree

MAX_STATES = 512  # the elimination's derivative holds K**3 numbers


def _require_few(size: int) -> None:
    if size > MAX_STATES:
        raise ValueError(f"A stationary distribution is limited to {MAX_STATES} states, not {size}; give initial.")


def stationary_distribution(operator: Operator) -> Array:
    """As `stationary_of`, for a constant operator."""
    _require_few(operator.num_states)
    return stationary_of(jnp.exp(operator.log_matrices(None)[..., 0]))


def stationary_of(matrix: Array) -> Array:
    """Return the one distribution with pi A = pi, or NaN if there are several.

    Grassmann, Taksar and Heyman's elimination never subtracts, so the smallest entry is as accurate as the largest.
    """
    _require_few(size := len(matrix))
    states = np.arange(size, dtype=np.int32)

    # It is unique if some state can be reached from all. The elimination must end on that one.
    is_root = reachable(matrix > 0).all(0)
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


@functools.partial(compiled, runs=1)
def stationary_of_each(matrices: Array) -> Array:
    """As `stationary_of`, for [..., K, K]. The diagonal is not read, so generators will do."""
    return jnp.vectorize(stationary_of, signature="(k,k)->(k)")(matrices)


def stays_of(matrices: Array) -> Array:
    """Return 1 / (1 - diagonal), for [..., K, K]. Summing the moves away keeps a long stay accurate."""
    stays = jnp.broadcast_to(jnp.eye(matrices.shape[-1], dtype=bool), matrices.shape)
    return 1 / jnp.where(stays, 0, matrices).sum(-1)


@compiled
def long_run_stays(operator: Operator, shown: Tree) -> Tree:
    """Return each state's share of the time over its rate of being left, given what inner states show, [S, K]."""
    if operator.num_states > MAX_STATES:
        raise ValueError(
            f"These dwell times come from the stationary distribution, which is limited to {MAX_STATES} joint states, "
            f"not {operator.num_states}. Measure the runs of a long jhmm.sample with jhmm.to_segments."
        )
    shares = stationary_distribution(operator)
    flows = shares[:, None] * jnp.exp(operator.log_matrices(None)[..., 0])
    return jax.tree.map(lambda own: einsum("s,sk->k", shares, own) / einsum("sk,st,tk->k", own, flows, 1 - own), shown)


def stays_in_view(operator: Operator, view: View) -> Tree:
    """Return `long_run_stays` for each variable that a view shows."""
    shown = view.each(lambda axis: jax.nn.one_hot(view.digit(jnp.arange(view.size), axis), view.shape[axis]))
    return long_run_stays(operator, shown)
