"""Under `vmap`, run many small problems of one lane each as the lanes of one problem.

JAX puts a mapped axis first, where a CPU's vector units would see only one problem's few states.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jhmm.chain.band import Band
from jhmm.chain.definition import Chain
from jhmm.chain.operators import Matrix, Operator, Step, select_columns
from jhmm.chain.semirings import Semiring
from jhmm.engine import layout
from jhmm.engine.packing import Packed
from jhmm.engine.strategy import scan_in_place
from jhmm.struct import Tree

MOST_STATES, FEWEST_MEMBERS = 16, 8
MOST_STATES_FOR_FEW, MANY_MEMBERS = 6, 64  # beyond these limits a batch of matrix products is faster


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


class _BandByLane(Band):
    """Log weights [K, width, L]."""

    def step(self, semiring: Semiring, reverse: bool = False) -> Step:
        own, num_lanes = Band.step(self, semiring, reverse), self.log_weights.shape[2]

        def move(values: Array, inputs: Tree) -> Array:
            """Also takes a block as one wide step, [K, B * L]."""
            if values.shape[1] == num_lanes:
                return own(values, None)
            return jax.vmap(own, (1, None), 1)(values.reshape(len(values), -1, num_lanes), None).reshape(values.shape)

        return move


def by_member(rows: Tree, count: int) -> Tree:
    """Split a block's rows, [B * M, ...] -> [B, M, ...]."""
    return jax.tree.map(lambda values: values.reshape(len(values) // count, count, *values.shape[1:]), rows)


def _scores(scorers: Tree, members: Array, rows: Tree) -> Array:
    scores = jax.vmap(lambda scorer, own: scorer(own), (0, 1), 1)(scorers, by_member(rows, len(members)))
    return lax.collapse(scores, 0, 2)


class Members(NamedTuple):
    """M problems of one lane each. The arrays of `chains` have a leading axis [M], but for the shared parts."""

    chains: Chain
    data: Packed  # merged
    shares_moves: bool
    shares_scorer: bool

    def chain(self) -> Chain:
        """Return the one chain for all."""
        chains, operator = self.chains, self.chains.transition
        if not self.shares_moves:
            weights = jnp.moveaxis(operator.log_weights, 0, -1)
            operator = _BandByLane(weights, operator.offset) if isinstance(operator, Band) else ByLane(weights)
        scorer = chains.scorer if self.shares_scorer else Partial(_scores, chains.scorer, self.data.offsets)
        initial, final = jax.tree.map(jnp.transpose, (chains.log_initial, chains.log_final))
        return Chain(initial, operator, scorer, chains.view, final)

    def split(self, results: Tree) -> Tree:
        """Return results by row or by sequence as each member's own."""
        return jax.tree.map(lambda values: values.reshape(self.data.shape[1], -1, *values.shape[1:]), results)


def _merged(data: Packed) -> Packed:
    count, num_steps = len(data.lengths), data.shape[0]
    return data.replace_unchecked(
        inputs=jax.tree.map(lambda values: jnp.moveaxis(values[..., 0], 0, -1), data.inputs),
        offsets=jnp.arange(count, dtype=jnp.int32) * num_steps,
        lengths=data.lengths[:, 0],
        weights=None if data.weights is None else data.weights[:, 0],
        packing=None,
        shape=(num_steps, count),
    )


def as_lanes_if_mapped(
    run: Callable[..., Tree],
    run_merged: Callable[..., Tree] | None = None,
    own_moves: bool = False,
    own_scorer: bool = False,
) -> Callable[..., Tree]:
    """Return `run(chain, data, ...)`, which may then not be differentiated in reverse.

    Args:
        run_merged: Maps the `Members` and the mapped further arguments to mapped results. It is needed unless those are
            all by row or by sequence.
        own_moves, own_scorer: Whether each member needs a copy even of a shared one, as for its expected counts.
    """

    def split(members: Members) -> Tree:
        return members.split(run(members.chain(), members.data))

    mappable = jax.custom_batching.custom_vmap(run)

    @mappable.def_vmap
    def rule(size: int, mapped: Tree, *arguments: Tree) -> tuple[Tree, Tree]:
        chain = arguments[0]
        shares_moves = not (own_moves or any(jax.tree.leaves(mapped[0].transition)))
        shares_scorer = not (own_scorer or any(jax.tree.leaves(mapped[0].scorer)))
        if size < FEWEST_MEMBERS or not (shares_moves or _has_form_by_lane(chain, size)):
            results = jax.vmap(run, tuple(jax.tree.map(lambda is_mapped: 0 if is_mapped else None, mapped)))(*arguments)
        else:
            chains, data, *rest = jax.tree.map(
                lambda leaf, is_mapped: leaf if is_mapped else jnp.broadcast_to(leaf, (size, *leaf.shape)),
                list(arguments),
                list(mapped),
            )
            chains = chains.replace_unchecked(
                transition=(chain if shares_moves else chains).transition,
                scorer=(chain if shares_scorer else chains).scorer,
            )
            results = (run_merged or split)(Members(chains, _merged(data), shares_moves, shares_scorer), *rest)
        return results, jax.tree.map(lambda _: True, results)

    @functools.wraps(run)
    def choose(chain: Chain, data: Packed, *rest: Tree) -> Tree:
        is_one_lane = layout.on_cpu() and data.shape[1] == len(data.lengths) == 1 and chain.opening is None
        return (mappable if is_one_lane and (_has_form_by_lane(chain) or not own_moves) else run)(chain, data, *rest)

    return choose


def _has_form_by_lane(chain: Chain, num_members: int = MANY_MEMBERS) -> bool:
    most = MOST_STATES if num_members >= MANY_MEMBERS else MOST_STATES_FOR_FEW
    return type(chain.transition) is Band or (type(chain.transition) is Matrix and chain.num_states <= most)
