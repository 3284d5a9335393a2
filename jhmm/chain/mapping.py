"""Under `vmap`, run many small problems of one lane each as the lanes of one problem.

JAX puts a mapped axis first, where a CPU's vector units would see only one problem's few states.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jhmm.chain.blocks import scan_steps
from jhmm.chain.definition import Chain
from jhmm.chain.operators import Matrix, Operator, Push, select_columns
from jhmm.chain.rings import LINEAR, Ring
from jhmm.data.lanes import Lanes

MOST_STATES = 6  # beyond which a batch of matrix products is faster
FEWEST_MEMBERS = 8


class ByLane(Operator):
    """Log weights [K, K, L]: each lane has a matrix of its own."""

    @property
    def num_states(self) -> int:
        return len(self.log_weights)

    def pusher(self, ring: Ring, reverse: bool = False) -> Push:
        rows = ring.from_log(self.log_weights.swapaxes(0, 1) if reverse else self.log_weights)

        def push(values: Array, inputs: Any) -> Array:
            """Also takes a block, [K, B, L]."""
            spread = jnp.expand_dims(rows, tuple(range(2, values.ndim)))
            return ring.add(*(ring.times(row, value[None]) for row, value in zip(spread, values, strict=True)))

        return push

    def columns(self, states: Array, inputs: Any) -> Array:
        return select_columns(self.log_weights, states)

    def moves(self, ring: Ring, previous: Array, pull: Array) -> Array:
        """As `Posterior.moves`, for a block [K, B, L] that cannot pass as one wide step, as its lanes differ."""
        if ring is not LINEAR:
            return jnp.sum(self.pusher(ring)(previous, None) * pull)

        def add(total: Array, step: tuple[Array, Array]) -> tuple[Array, None]:
            return total + step[0][:, None] * step[1][None], None

        return jnp.sum(
            jnp.exp(self.log_weights)
            * scan_steps(add, jnp.zeros_like(self.log_weights), (previous, pull), in_place=True)[0]
        )


def by_member(rows: Any, count: int) -> Any:
    """Split a block's rows, [B * M, ...] -> [B, M, ...]."""
    return jax.tree.map(lambda values: values.reshape(len(values) // count, count, *values.shape[1:]), rows)


def _scores(scorers: Any, members: Array, rows: Any) -> Array:
    scores = jax.vmap(lambda scorer, own: scorer(own), (0, 1), 1)(scorers, by_member(rows, len(members)))
    return lax.collapse(scores, 0, 2)


def _merged(chains: Chain, lanes: Lanes) -> tuple[Chain, Lanes]:
    """Return the one problem for M that lie along a leading axis."""
    members, num_steps = jnp.arange(len(lanes.lengths), dtype=jnp.int32), lanes.shape[0]
    operator = ByLane(jnp.moveaxis(chains.transition.log_weights, 0, -1))
    chain = Chain(chains.log_initial.T, operator, Partial(_scores, chains.scorer, members), chains.view)
    inputs = jax.tree.map(lambda values: jnp.moveaxis(values[..., 0], 0, -1), lanes.inputs)
    weights = None if lanes.weights is None else lanes.weights[:, 0]
    return chain, Lanes(
        inputs, members * num_steps, lanes.lengths[:, 0], None, (num_steps, len(members)), False, weights
    )


def as_lanes_if_mapped(run: Callable[..., Any], run_merged: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """Return `run(chain, lanes, ...)`, which may then not be differentiated in reverse.

    Its results must be by slot or by sequence. Otherwise give `run_merged`, which takes the one problem and the
    mapped further arguments, and returns mapped results.
    """

    def split(chain: Chain, lanes: Lanes) -> Any:
        return jax.tree.map(lambda values: values.reshape(lanes.shape[1], -1, *values.shape[1:]), run(chain, lanes))

    mappable = jax.custom_batching.custom_vmap(run)

    @mappable.def_vmap
    def rule(size: int, mapped: Any, *arguments: Any) -> tuple[Any, Any]:
        if size < FEWEST_MEMBERS:
            results = jax.vmap(run, tuple(jax.tree.map(lambda is_mapped: 0 if is_mapped else None, mapped)))(*arguments)
        else:
            chains, lanes, *rest = jax.tree.map(
                lambda leaf, is_mapped: leaf if is_mapped else jnp.broadcast_to(leaf, (size, *leaf.shape)),
                list(arguments),
                list(mapped),
            )
            results = (run_merged or split)(*_merged(chains, lanes), *rest)
        return results, jax.tree.map(lambda _: True, results)

    @functools.wraps(run)
    def choose(chain: Chain, lanes: Lanes, *rest: Any) -> Any:
        simple = type(chain.transition) is Matrix and chain.opening is None and chain.log_final is None
        small = simple and chain.num_states <= MOST_STATES and lanes.shape[1] == len(lanes.lengths) == 1
        return (mappable if small else run)(chain, lanes, *rest)

    return choose
