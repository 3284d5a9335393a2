"""Walk through lanes a block of steps at a time.

Only the recursion itself must go step by step. Scores and statistics are computed for a block at once,
which is wide enough to be fast and small enough to stay in cache, so no [T, K] array of scores is formed.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm.chain.definition import Chain
from jhmm.chain.rings import LOG, Ring
from jhmm.data.lanes import Lanes, Marks
from jhmm.data.layout import wanted_lanes
from jhmm.numerics import add_compensated, any_mapped, materialized
from jhmm.summaries import rejoin, separate

MAX_BLOCK_STEPS = 128  # bounds the drift of the posterior's sum, which is corrected once a block
WARM_UP_STEPS = 96
MAX_KEPT = 1 << 25  # numbers; a longer filter is recomputed from its checkpoints


class Block(NamedTuple):
    """B steps of all L lanes."""

    inputs: Any  # [..., B, L]
    marks: Marks
    number: Array


Body = Callable[[Any, Block, Any], tuple[Any, Any, Any]]
"""Maps (carry, block, the block's part of `extra`) to (carry, statistics to be combined, outputs to be stacked)."""


class Walk(NamedTuple):
    """The result of a walk through all blocks."""

    carry: Any
    sums: Any
    outputs: Any  # [number of blocks, ...]
    agreed: Array  # whether every lane began as its neighbour ended


class Join(NamedTuple):
    """How lanes that continue a neighbour get their first carry."""

    guess: Callable[[int], Any]  # from a number of blocks, any carry that could lie after them
    adopt: Callable[[Any], Any]  # from the carries that lanes ended on, those to begin with
    agree: Callable[[Any, Any], Array]  # whether lanes began, [L], as the carries that they ended on require
    max_passes: int | Array


def by_state(tree: Any) -> Any:
    """Put a block's inputs in the order of its values, [B, ..., L] -> [..., B, L]."""
    return jax.tree.map(lambda values: jnp.moveaxis(values, 0, -2), tree)


def to_columns(tree: Any) -> Any:
    """View a block's values as one wide step, [..., B, L] -> [..., B * L]."""
    return jax.tree.map(lambda values: lax.collapse(values, values.ndim - 2), tree)


def from_columns(tree: Any, shape: tuple[int, ...]) -> Any:
    """Undo `to_columns`, for a block of the shape (B, L)."""
    return jax.tree.map(lambda values: values.reshape(*values.shape[:-1], *shape), tree)


def to_rows(tree: Any) -> Any:
    """View a block's values as independent rows, [..., B, L] -> [B * L, ...], which in memory are the last axis."""
    return jax.tree.map(lambda values: jnp.moveaxis(values, -1, 0), materialized(to_columns(tree)))


def blocks_to_slots(tree: Any) -> Any:
    """Put a walk's outputs in slot order, [number of blocks, ..., B, L] -> [L * S, ...]."""
    return jax.tree.map(lambda values: lax.collapse(jnp.moveaxis(values, (-1, -2), (0, 2)), 0, 3), tree)


def block_scores(chain: Chain, block: Block) -> Array:
    """Return a block's scores, [K, B, L], with final weights added and 0 on padding."""
    marks = block.marks
    scores = from_columns(chain.scorer(to_rows(block.inputs)).T, marks.real.shape)
    if chain.log_final is not None:
        scores += jnp.where(marks.ends[None], chain.log_final[:, None, None], 0)
    return jnp.where(marks.real[None], scores, 0)


def scan_steps(step: Callable[..., Any], carry: Any, values: Any, reverse: bool = False, in_place: bool = False) -> Any:
    """As `lax.scan`, over the axis B of values and outputs [..., B, L].

    `in_place` spares their transposition, but makes reverse derivatives slow.
    """
    if not in_place:
        carry, outputs = lax.scan(
            step, carry, jax.tree.map(lambda each: jnp.moveaxis(each, -2, 0), values), reverse=reverse
        )
        return carry, by_state(outputs)
    count, step = jax.tree.leaves(values)[0].shape[-2], jax.jit(step)

    def at(index: Any) -> Any:
        return jax.tree.map(lambda each: lax.dynamic_index_in_dim(each, index, each.ndim - 2, keepdims=False), values)

    def turn(state: tuple[Any, Any], index: Array) -> tuple[tuple[Any, Any], None]:
        carry, new = step(state[0], at(index))
        return (
            carry,
            jax.tree.map(
                lambda old, new: lax.dynamic_update_index_in_dim(old, new, index, old.ndim - 2), state[1], new
            ),
        ), None

    shapes = step.eval_shape(carry, jax.eval_shape(at, 0))[1]
    outputs = jax.tree.map(lambda one: jnp.zeros((*one.shape[:-1], count, one.shape[-1]), one.dtype), shapes)
    return lax.scan(turn, (carry, outputs), jnp.arange(count, dtype=jnp.uint32), reverse=reverse)[0]


def block_length(ring: Ring, chain: Chain, lanes: Lanes) -> int:
    """Return the number of steps in a block, a divisor of S."""
    num_steps, num_lanes = lanes.shape

    def size(tree: Any) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(tree))

    features = size(lanes.inputs) // (num_steps * num_lanes)
    per_row = max(chain.num_states * max(1, features // 16), chain.transition.width)
    if ring is LOG:  # its derivatives hold a number for each transition
        per_row = max(per_row, size(chain.transition) // 8)
    # Each block also does some work for each parameter and sequence, such as adding to a table of counts.
    elements = max(256 * wanted_lanes(), 2 * size(chain), size(lanes.lengths))
    most = elements // (per_row * num_lanes)
    if chain.num_states * lanes.num_slots > MAX_KEPT:  # balance the checkpoints against one block's arrays
        most = max(most, math.isqrt(num_steps * chain.num_states // (64 * per_row)))
    most = min(most, WARM_UP_STEPS if lanes.joined else MAX_BLOCK_STEPS)
    return max(length for length in range(1, max(most, 1) + 1) if num_steps % length == 0)


def walk(
    body: Body,
    carry: Any,
    lanes: Lanes,
    length: int,
    extra: Any = None,
    reverse: bool = False,
    join: Join | None = None,
) -> Walk:
    """Run `body` over blocks of `length` steps. `extra` has a leading axis of blocks.

    Joined lanes need a `join`, and cannot be differentiated. Otherwise reverse-mode derivatives recompute
    each block, so their memory is that of the outputs and one block.
    """
    count = lanes.shape[0] // length
    inputs = jax.tree.map(lambda values: values.reshape(count, length, *values.shape[1:]), lanes.inputs)
    blocks = (jnp.arange(count, dtype=jnp.int32), inputs, extra)

    @jax.jit  # traced once, though called again for its shapes
    def visit(carry: Any, number: Array, inputs: Any, extra: Any) -> tuple[Any, Any, Any]:
        carry, statistics, outputs = body(
            carry, Block(by_state(inputs), lanes.marks(number * length, length), number), extra
        )
        terms, pieces = separate(statistics)
        return carry, terms, (outputs, pieces)

    def step(state: tuple[Any, Any, Any], block: Any) -> tuple[tuple[Any, Any, Any], Any]:
        carry, terms, outputs = visit(state[0], *block)
        if count <= 32:
            return (carry, jax.tree.map(jnp.add, state[1], terms), state[2]), outputs
        pairs = jax.tree.map(add_compensated, state[1], state[2], terms)
        return (carry, *(jax.tree.map(lambda _, pair, i=i: pair[i], terms, pairs) for i in (0, 1))), outputs

    one_block = jax.tree.map(lambda values: jax.ShapeDtypeStruct(values.shape[1:], values.dtype), blocks)
    _, terms, outputs = visit.eval_shape(carry, *one_block)
    zeros = jax.tree.map(jnp.zeros_like, terms)
    if lanes.joined:
        assert join is not None
        outputs = jax.tree.map(lambda shape: jnp.zeros((count, *shape.shape), shape.dtype), outputs)
        warm_up = min(count, -(-WARM_UP_STEPS // length))
        carry, sums, outputs, agreed = _walk_joined(step, zeros, outputs, blocks, warm_up, reverse, join)
    else:
        step, agreed = jax.checkpoint(step, prevent_cse=False), jnp.array(True)
        (carry, sums, _), outputs = lax.scan(step, (carry, zeros, zeros), blocks, reverse=reverse)
    return Walk(carry, rejoin(sums, outputs[1]), outputs[0], agreed)


def _walk_joined(
    step: Callable[..., Any], zeros: Any, outputs: Any, blocks: Any, warm_up: int, reverse: bool, join: Join
) -> Walk:
    """Run all pieces of a long sequence side by side, each from what its neighbour ended on the time before.

    Pass 0 covers only the last few blocks. Most chains forget their past within those, so that pass 1 agrees.
    """
    count = len(blocks[0])

    def one_block(turn: Array, state: tuple[Any, Any]) -> tuple[Any, Any]:
        number = count - 1 - turn if reverse else turn
        carry, new = step(state[0], jax.tree.map(lambda values: values[number], blocks))
        return carry, jax.tree.map(lambda old, new: lax.dynamic_update_index_in_dim(old, new, number, 0), state[1], new)

    def one_pass(state: tuple[Array, Any, Walk]) -> tuple[Array, Any, Walk]:
        number, first, before = state
        turns = jnp.where(number == 0, count - warm_up, 0)
        (last, sums, _), outputs = lax.fori_loop(turns, count, one_block, ((first, zeros, zeros), before.outputs))
        return number + 1, join.adopt(last), Walk(last, sums, outputs, (number > 0) & join.agree(first, last).all())

    def unsettled(state: tuple[Array, Any, Walk]) -> Array:
        return any_mapped(~state[2].agreed & (state[0] <= join.max_passes))

    guess = join.guess(warm_up if reverse else count - warm_up)
    return lax.while_loop(unsettled, one_pass, (jnp.int32(0), guess, Walk(guess, zeros, outputs, jnp.array(False))))[2]


def from_next_lane(lanes: Lanes, handed_back: Array, own: Array) -> Array:
    """Return, [..., L], what the next lane hands back where it continues this one, and elsewhere `own`."""
    ends = lanes.marks(lanes.shape[0] - 1, 1).ends[0]
    return jnp.where(jnp.broadcast_to(ends, own.shape), own, jnp.roll(handed_back, -1, -1))
