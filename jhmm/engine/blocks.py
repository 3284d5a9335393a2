"""Walk through lanes a block of steps at a time.

Only the recursion itself must go step by step. Scores and statistics are computed for a block at once,
which is wide enough to be fast and small enough to stay in cache, so no [T, K] array of scores is formed.
"""

import math
from collections.abc import Callable
from operator import itemgetter
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jhmm import control
from jhmm.chain.definition import Chain
from jhmm.chain.operators import Varying
from jhmm.chain.semirings import Semiring
from jhmm.engine.packing import Marks, Packed, block_marks
from jhmm.engine.strategy import WARM_UP_STEPS, Strategy, by_state, from_columns, to_columns, to_rows
from jhmm.numerics import add_compensated, any_mapped, safe_log
from jhmm.struct import Tree
from jhmm.summaries import rejoin, separate


class Block(NamedTuple):
    """B steps of all L lanes."""

    inputs: Tree  # [..., B, L]
    marks: Marks
    number: Array | int


Visit = Callable[[Tree, Block, Tree], tuple[Tree, Tree, Tree]]
"""Maps (carry, block, the block's part of `extra`) to (carry, statistics to be combined, outputs to be stacked)."""


class Walk(NamedTuple):
    """The result of a walk through all blocks."""

    carry: Tree
    sums: Tree
    outputs: Tree  # [number of blocks, ...]
    agreed: Array | np.bool_  # whether every lane began as its neighbour ended


class Join(NamedTuple):
    """How lanes that continue a neighbour get their first carry."""

    guess: Callable[[int], Tree]  # from a number of blocks, any carry that could lie after them
    adopt: Callable[[Tree], Tree]  # from the carries that lanes ended on, those to begin with
    agree: Callable[[Tree, Tree], Array]  # whether lanes began, [L], as the carries that they ended on require
    max_passes: Callable[[], int | Array]


def blocks_to_rows(tree: Tree) -> Tree:
    """Return a walk's outputs by row, [number of blocks, ..., B, L] -> [L * S, ...]."""
    return jax.tree.map(lambda values: lax.collapse(jnp.moveaxis(values, (-1, -2), (0, 2)), 0, 3), tree)


def block_scores(how: Strategy, chain: Chain, block: Block) -> Array:
    """Return a block's scores, [K, B * L], with final weights added and 0 on padding."""
    ends = None if chain.log_final is None else block.marks.ends
    inputs, real, ends = how.apart(to_columns)((block.inputs, block.marks.real, ends))
    scores = chain.scorer(to_rows(inputs)).T
    if chain.log_final is not None:
        final = jnp.broadcast_to(chain.log_final.reshape(len(scores), 1, -1), (len(scores), *block.marks.real.shape))
        scores += jnp.where(ends[None], to_columns(final), 0)
    return jnp.where(real[None], scores, 0)


class _Probabilities(Varying):
    """Matrices that the inputs hold as plain probabilities."""

    def log_matrices(self, inputs: Tree) -> Array:
        return safe_log(self.change(inputs))

    def matrices(self, semiring: Semiring, inputs: Tree) -> Array:
        return semiring.from_probabilities(self.change(inputs))


def precomputed(chain: Chain, inputs: Tree, count: int, can_underflow: bool) -> tuple[Chain, Tree]:
    """Return a chain with `Varying` moves as one that only looks them up, and what it looks up for `count` steps."""
    moves = cast(Varying, chain.transition)
    found = (
        moves.probabilities(inputs) if can_underflow else moves.change(inputs),
        chain.opening and chain.opening(inputs),
    )
    first, second = (Partial(itemgetter(place)) for place in (0, 1))
    moves = (_Probabilities if can_underflow else Varying)(moves.log_weights, first)
    found = jax.tree.map(lambda each: jnp.broadcast_to(each, (*each.shape[:-1], count)), found)
    return chain.replace(transition=moves, opening=chain.opening and second), found


def block_moves(how: Strategy, chain: Chain, block: Block) -> tuple[Chain, Tree]:
    """Return the chain for a block's steps, and the inputs that its moves read, if any.

    Matrices that vary are worked out for the whole block, which leaves the steps little to do.
    """
    if not isinstance(chain.transition, Varying):
        return chain, block.inputs if chain.moves_read_inputs else None
    inputs, shape = how.apart(to_columns)(block.inputs), block.marks.real.shape
    chain, found = precomputed(chain, inputs, math.prod(shape), how.can_underflow)
    return chain, from_columns(found, shape)


def walk(
    visit: Visit,
    carry: Tree,
    data: Packed,
    length: int,
    extra: Tree = None,
    reverse: bool = False,
    join: Join | None = None,
) -> Walk:
    """Visit blocks of `length` steps in turn. `extra` has a leading axis of blocks.

    Joined lanes need a `join`, and cannot be differentiated. Otherwise reverse-mode derivatives recompute
    each block, so their memory is that of the outputs and one block.
    """
    count = data.shape[0] // length
    if count == 1 and not data.joined:
        block = Block(by_state(data.inputs), block_marks(data), 0)
        carry, statistics, outputs = visit(carry, block, jax.tree.map(lambda values: values[0], extra))
        return Walk(carry, statistics, jax.tree.map(lambda values: values[None], outputs), np.True_)

    inputs = jax.tree.map(lambda values: values.reshape(count, length, *values.shape[1:]), data.inputs)
    blocks = (jnp.arange(count, dtype=jnp.int32), inputs, extra)

    @control.subroutine  # traced once, though called again for its shapes
    def visit_block(carry: Tree, number: Array, inputs: Tree, extra: Tree) -> tuple[Tree, Tree, Tree]:
        block = Block(by_state(inputs), block_marks(data, number * length, length), number)
        carry, statistics, outputs = visit(carry, block, extra)
        terms, pieces = separate(statistics, number == 0)
        return carry, terms, (outputs, pieces)

    def step(state: tuple[Tree, Tree, Tree], block: Tree) -> tuple[tuple[Tree, Tree, Tree], Tree]:
        carry, terms, outputs = visit_block(state[0], *block)
        if count <= 32:
            return (carry, jax.tree.map(jnp.add, state[1], terms), state[2]), outputs
        pairs = jax.tree.map(add_compensated, state[1], state[2], terms)
        return (carry, *(jax.tree.map(lambda _, pair, i=i: pair[i], terms, pairs) for i in (0, 1))), outputs

    one_block = jax.tree.map(lambda values: jax.ShapeDtypeStruct(values.shape[1:], values.dtype), blocks)
    _, terms, outputs = jax.eval_shape(visit_block, carry, *one_block)
    zeros = jax.tree.map(jnp.zeros_like, terms)
    agreed: Array | np.bool_ = np.True_
    if data.joined:
        assert join is not None
        outputs = jax.tree.map(lambda shape: jnp.zeros((count, *shape.shape), shape.dtype), outputs)
        warm_up = min(count, -(-WARM_UP_STEPS // length))
        carry, sums, outputs, agreed = _walk_joined(step, zeros, outputs, blocks, warm_up, reverse, join)
    else:
        step = jax.checkpoint(step, prevent_cse=False)
        (carry, sums, _), outputs = control.scan(step, (carry, zeros, zeros), blocks, reverse=reverse)
    return Walk(carry, rejoin(sums, outputs[1]), outputs[0], agreed)


def _walk_joined(
    step: Callable[..., Tree], zeros: Tree, outputs: Tree, blocks: Tree, warm_up: int, reverse: bool, join: Join
) -> Walk:
    """Run all pieces of a long sequence side by side, each from what its neighbour ended on the time before.

    Pass 0 covers only the last few blocks. Most chains forget their past within those, so that pass 1 agrees.
    """
    count, max_passes = len(blocks[0]), join.max_passes()

    def one_block(turn: Array, state: tuple[Tree, Tree]) -> tuple[Tree, Tree]:
        number = count - 1 - turn if reverse else turn
        carry, new = step(state[0], jax.tree.map(lambda values: values[number], blocks))
        return carry, jax.tree.map(lambda old, new: lax.dynamic_update_index_in_dim(old, new, number, 0), state[1], new)

    def one_pass(state: tuple[Array, Tree, Walk]) -> tuple[Array, Tree, Walk]:
        number, first, before = state
        turns = jnp.where(number == 0, count - warm_up, 0)
        (last, sums, _), outputs = control.fori_loop(turns, count, one_block, ((first, zeros, zeros), before.outputs))
        return number + 1, join.adopt(last), Walk(last, sums, outputs, (number > 0) & join.agree(first, last).all())

    def disagree(state: tuple[Array, Tree, Walk]) -> Array:
        return any_mapped(~state[2].agreed & (state[0] <= max_passes))

    guess = join.guess(warm_up if reverse else count - warm_up)
    unfinished = Walk(guess, zeros, outputs, jnp.array(False))
    return control.while_loop(disagree, one_pass, (jnp.int32(0), guess, unfinished))[2]


def from_next_lane(data: Packed, handed_back: Array, own: Array) -> Array:
    """Return, [..., L], what the next lane hands back where it continues this one, and elsewhere `own`."""
    ends = block_marks(data, data.shape[0] - 1, 1).ends[0]
    return jnp.where(jnp.broadcast_to(ends, own.shape), own, jnp.roll(handed_back, -1, -1))
