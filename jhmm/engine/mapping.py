"""Under `vmap`, run many small problems of one lane each as the lanes of one problem.

JAX puts a mapped axis first, where a CPU's vector units would see only one problem's few states.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jhmm.chain.definition import Chain
from jhmm.chain.operators import Matrix, Operator, Step, select_columns
from jhmm.chain.semirings import Semiring
from jhmm.engine import layout
from jhmm.engine.packing import Packed
from jhmm.engine.strategy import scan_in_place
from jhmm.struct import Tree

MOST_STATES = 6  # beyond which a batch of matrix products is faster
FEWEST_MEMBERS = 8


class ByLane(Operator):
    """Log weights [K, K, L]: each lane has a matrix of its own."""

    @property
    def num_states(self) -> int:
        return len(self.log_weights)

    def step(self, semiring: Semiring, reverse: bool = False) -> Step:
        rows = semiring.from_log(self.log_weights.swapaxes(0, 1) if reverse else self.log_weights)

        def move(values: Array, inputs: Tree) -> Array:
            """Also takes a block as one wide step, [K, B * L]."""
            is_block = values.shape[1] > rows.shape[2]
            own = values.reshape(len(values), -1, rows.shape[2]) if is_block else values
            pairs = zip(rows[:, :, None] if is_block else rows, own, strict=True)
            return semiring.add(*(semiring.times(row, value[None]) for row, value in pairs)).reshape(values.shape)

        return move

    def columns(self, states: Array, inputs: Tree) -> Array:
        return select_columns(self.log_weights, states)

    def moves(self, previous: Array, ratios: Array) -> Array:
        """As `Posterior.moves` in plain probabilities, but without an array [K, K, B, L]."""

        def add(total: Array, step: tuple[Array, Array]) -> tuple[Array, None]:
            return total + step[0][:, None] * step[1][None], None

        products = scan_in_place(add, jnp.zeros_like(self.log_weights), (previous, ratios))[0]
        return jnp.sum(jnp.exp(self.log_weights) * products)


def by_member(rows: Tree, count: int) -> Tree:
    """Split a block's rows, [B * M, ...] -> [B, M, ...]."""
    return jax.tree.map(lambda values: values.reshape(len(values) // count, count, *values.shape[1:]), rows)


def _scores(scorers: Tree, members: Array, rows: Tree) -> Array:
    scores = jax.vmap(lambda scorer, own: scorer(own), (0, 1), 1)(scorers, by_member(rows, len(members)))
    return lax.collapse(scores, 0, 2)


def _merged(chains: Chain, data: Packed) -> tuple[Chain, Packed]:
    """Return the one problem for M that lie along a leading axis."""
    members, num_steps = jnp.arange(len(data.lengths), dtype=jnp.int32), data.shape[0]
    operator = ByLane(jnp.moveaxis(chains.transition.log_weights, 0, -1))
    chain = Chain(chains.log_initial.T, operator, Partial(_scores, chains.scorer, members), chains.view)
    inputs = jax.tree.map(lambda values: jnp.moveaxis(values[..., 0], 0, -1), data.inputs)
    weights = None if data.weights is None else data.weights[:, 0]
    return chain, Packed(
        inputs, members * num_steps, data.lengths[:, 0], None, (num_steps, len(members)), False, weights
    )


def as_lanes_if_mapped(run: Callable[..., Tree], run_merged: Callable[..., Tree] | None = None) -> Callable[..., Tree]:
    """Return `run(chain, data, ...)`, which may then not be differentiated in reverse.

    Its results must be by row or by sequence. Otherwise give `run_merged`, which takes the one problem and the
    mapped further arguments, and returns mapped results.
    """

    def split(chain: Chain, data: Packed) -> Tree:
        return jax.tree.map(lambda values: values.reshape(data.shape[1], -1, *values.shape[1:]), run(chain, data))

    mappable = jax.custom_batching.custom_vmap(run)

    @mappable.def_vmap
    def rule(size: int, mapped: Tree, *arguments: Tree) -> tuple[Tree, Tree]:
        if size < FEWEST_MEMBERS:
            results = jax.vmap(run, tuple(jax.tree.map(lambda is_mapped: 0 if is_mapped else None, mapped)))(*arguments)
        else:
            chains, data, *rest = jax.tree.map(
                lambda leaf, is_mapped: leaf if is_mapped else jnp.broadcast_to(leaf, (size, *leaf.shape)),
                list(arguments),
                list(mapped),
            )
            results = (run_merged or split)(*_merged(chains, data), *rest)
        return results, jax.tree.map(lambda _: True, results)

    @functools.wraps(run)
    def choose(chain: Chain, data: Packed, *rest: Tree) -> Tree:
        simple = type(chain.transition) is Matrix and chain.opening is None and chain.log_final is None
        small = (
            simple and layout.on_cpu() and chain.num_states <= MOST_STATES and data.shape[1] == len(data.lengths) == 1
        )
        return (mappable if small else run)(chain, data, *rest)

    return choose
