"""Choose how to run a pass, from its shapes.

A *plain* pass scores all steps at once and scans over them, which is the least to compile. A larger one goes a block
of steps at a time, with the arithmetic and the barriers that keep a CPU's vector units busy.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm import control
from jhmm.chain.definition import Chain
from jhmm.chain.operators import Matrix
from jhmm.chain.semirings import LINEAR, LOG, MAX, Linear, Log, Max, Semiring
from jhmm.engine import associative, layout
from jhmm.engine.associative import Algebra
from jhmm.engine.compiler import native
from jhmm.engine.layout import SHORTEST_CUT, wanted_lanes
from jhmm.engine.packing import Packed, unjoined
from jhmm.engine.program import own_program
from jhmm.numerics import materialized, with_derivatives_of
from jhmm.struct import Tree

T = TypeVar("T")

MAX_BLOCK_STEPS = 128
WARM_UP_STEPS = 96
MAX_KEPT = 1 << 25  # numbers; a longer filter is recomputed from its checkpoints
MOST_TRANSFERRED = 1 << 27  # numbers in the transfers of one block of an associative scan
WORK_OF_A_STEP = 1 << 23  # the terms that a GPU adds up in the time that any step in turn takes
HIDDEN_COPIES = 256  # assumed of a user's `vmap`
MOST_NATIVE_STATES = 16  # beyond which a library's matrix product is faster


def _written_out(semiring: Semiring, matrix: Array, values: Array) -> Array:
    """Return `matvec` term by term. A CPU fuses that into one loop, and a reduction it does not."""
    columns = matrix.T
    return semiring.add(*(semiring.times(columns[j, :, None], values[j, None]) for j in range(len(values))))


def _in_groups(semiring: Semiring, product: Callable[[Array, Array], Array], matrix: Array, values: Array) -> Array:
    """Add up a product over 32 columns at a time, so that no [K, K] array is formed for each lane."""
    size, zero = 32, semiring.zero
    if len(values) <= size:
        return product(matrix, values)
    padding = -len(values) % size
    columns = jnp.pad(matrix.T, ((0, padding), (0, 0)), constant_values=zero).reshape(-1, size, len(matrix))
    parts = jnp.pad(values, ((0, padding), (0, 0)), constant_values=zero).reshape(len(columns), size, -1)

    def add(total: Array, group: tuple[Array, Array]) -> tuple[Array, None]:
        return semiring.add(total, product(group[0].T, group[1])), None

    return control.scan(jax.checkpoint(add, prevent_cse=False), jnp.full_like(values, zero), (columns, parts))[0]


class _WideLinear(Linear):
    def matvec(self, matrix: Array, values: Array) -> Array:
        if len(values) > 4 or values.size > 4096:
            return super().matvec(matrix, values)
        # So small a product costs less than a call to a library.
        return with_derivatives_of(super().matvec, functools.partial(_written_out, self))(matrix, values)


class _WideLog(Log):
    def matvec(self, matrix: Array, values: Array) -> Array:
        return _in_groups(self, super().matvec, matrix, values)


class _WideMax(Max):
    def matvec(self, matrix: Array, values: Array) -> Array:
        return _in_groups(self, functools.partial(_written_out, self), matrix, values)

    def normalize(self, values: Array) -> tuple[Array, Array]:
        # Without the barrier, the maximum would take the whole step into a scalar loop.
        return super().normalize(materialized(values) if len(values) <= 8 else values)


class _NativeLinear(Linear):
    def matvec(self, matrix: Array, values: Array) -> Array:
        """A step's product is no call to a library, but a whole block's is."""
        return (Semiring if values.shape[1] <= 32 else Linear).matvec(self, matrix, values)


_WIDE: dict[Semiring, Semiring] = {LINEAR: _WideLinear(), LOG: _WideLog(), MAX: _WideMax()}
_NATIVE: dict[Semiring, Semiring] = {LINEAR: _NativeLinear(), LOG: LOG, MAX: MAX}


@dataclasses.dataclass(frozen=True)
class Strategy:
    """A way to run the steps of a recursion. Values of a block are [..., B, L]."""

    semiring: Semiring
    block_steps: int  # B, a divisor of the lanes' length
    is_plain: bool
    is_native: bool
    can_underflow: bool
    in_place: bool  # spares transposing a block, but makes reverse derivatives slow
    is_associative: bool = False

    def stored(self, tree: T) -> T:
        """Keep values that several loops read from being computed again in each."""
        return tree if self.is_plain else materialized(tree)

    def to_rows(self, tree: Tree) -> Tree:
        """View a block's values as independent rows, [..., B, L] -> [B * L, ...], which in memory are the last axis."""
        return jax.tree.map(lambda values: jnp.moveaxis(values, -1, 0), self.stored(to_columns(tree)))

    def scan(
        self, algebra: Algebra | None, step: Callable[..., Tree], carry: Tree, values: Tree, reverse: bool = False
    ) -> tuple[Tree, Tree]:
        """As `lax.scan`, over the axis B of values and outputs. With an `algebra`, see `associative.scan`."""
        if self.is_associative and algebra is not None:
            return associative.scan(algebra, step, carry, values, reverse)
        if self.is_native:
            return native(functools.partial(scan_in_place, step, reverse=reverse))(carry, values)
        if self.in_place:
            return scan_in_place(step, carry, values, reverse)
        by_step = jax.tree.map(lambda each: jnp.moveaxis(each, -2, 0), values)
        carry, outputs = control.scan(step, carry, by_step, reverse=reverse)
        return carry, by_state(outputs)


def _copies() -> int:
    program = own_program()
    return HIDDEN_COPIES if program is None else program.copies


def is_associative(chain: Chain, data: Packed) -> bool:
    """Return whether composing a K x K transfer for each row is quicker than taking the steps in turn."""
    depth = data.shape[0] + (WARM_UP_STEPS if data.joined else 0)
    work = chain.num_states**3 * max(data.num_rows * (_copies() if own_program() else 1), depth * _copies())
    return not layout.on_cpu() and depth > 8 and work <= WORK_OF_A_STEP * depth


def arranged(chain: Chain, data: Packed) -> Packed:
    """Return the data as the passes will take them. An associative scan runs in log space, and needs no joins."""
    return unjoined(data).replace_unchecked(in_logs=True) if is_associative(chain, data) else data


def for_one_path(chain: Chain, num_steps: int) -> Strategy:
    """Return the strategy for drawing a path without data."""
    numbers = chain.num_states * chain.transition.width * _copies()
    fits = numbers <= WORK_OF_A_STEP and numbers // _copies() * num_steps <= 2 * MOST_TRANSFERRED
    return Strategy(LOG, num_steps, True, False, False, False, not layout.on_cpu() and num_steps > 8 and fits)


def choose(semiring: Semiring, chain: Chain, data: Packed) -> Strategy:
    """Return the strategy for a pass in `LINEAR`, `LOG` or `MAX`."""
    (num_steps, num_lanes), program = data.shape, own_program()

    def size(tree: Tree) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(tree))

    per_row = max(chain.num_states * max(1, size(data.inputs) // data.num_rows // 16), chain.transition.width)
    if semiring is not LINEAR and not data.joined and is_associative(chain, data):
        numbers = max(per_row, chain.num_states**2) * data.num_rows * (program.copies if program else 1)
        counts = range(min(-(-numbers // MOST_TRANSFERRED), num_steps), num_steps + 1)
        block_steps = num_steps // next(count for count in counts if num_steps % count == 0)
        return Strategy(semiring, block_steps, True, False, False, False, True)
    if semiring is LOG:  # its derivatives hold a number for each transition
        per_row = max(per_row, size(chain.transition) // 8)
    # Each block also does some work for each parameter and sequence, such as adding to a table of counts.
    room = max(256 * wanted_lanes(), 2 * size(chain), size(data.lengths))

    # A user's vmap may hide any number of copies, so there only what would be one block anyway is plain.
    seen_whole = program is not None or data.in_logs or num_steps <= MAX_BLOCK_STEPS
    seen_whole &= num_steps <= SHORTEST_CUT  # longer sums need the blocks' compensation
    if seen_whole and not data.joined and per_row * data.num_rows * (program.copies if program else 1) <= room:
        is_native = program is not None and layout.on_cpu() and num_lanes <= 32
        is_native &= type(chain.transition) is Matrix and chain.opening is None
        is_native &= chain.num_states <= MOST_NATIVE_STATES
        arithmetic = _NATIVE[semiring] if is_native else semiring if chain.num_states <= 32 else _WIDE[semiring]
        return Strategy(arithmetic, num_steps, True, is_native, semiring is LINEAR, False)

    most = room // (per_row * num_lanes)
    if chain.num_states * data.num_rows > MAX_KEPT:  # balance the checkpoints against one block's arrays
        most = max(most, math.isqrt(num_steps * chain.num_states // (64 * per_row)))
    most = min(most, WARM_UP_STEPS if data.joined else MAX_BLOCK_STEPS)
    block_steps = max(length for length in range(1, max(most, 1) + 1) if num_steps % length == 0)
    return Strategy(_WIDE[semiring], block_steps, False, False, semiring is LINEAR, semiring is not LOG)


def by_state(tree: Tree) -> Tree:
    """Put a block's inputs in the order of its values, [B, ..., L] -> [..., B, L]."""
    return jax.tree.map(lambda values: jnp.moveaxis(values, 0, -2), tree)


def to_columns(tree: Tree) -> Tree:
    """View a block's values as one wide step, [..., B, L] -> [..., B * L]."""
    return jax.tree.map(lambda values: lax.collapse(values, values.ndim - 2), tree)


def from_columns(tree: Tree, shape: tuple[int, ...]) -> Tree:
    """Undo `to_columns`, for a block of the shape (B, L)."""
    return jax.tree.map(lambda values: values.reshape(*values.shape[:-1], *shape), tree)


def scan_in_place(step: Callable[..., Tree], carry: Tree, values: Tree, reverse: bool = False) -> tuple[Tree, Tree]:
    """As `lax.scan`, over the axis B of values and outputs [..., B, L], without moving that axis."""
    count, step = jax.tree.leaves(values)[0].shape[-2], control.subroutine(step)

    def at(index: Array | int) -> Tree:
        return jax.tree.map(lambda each: lax.dynamic_index_in_dim(each, index, each.ndim - 2, keepdims=False), values)

    def turn(state: tuple[Tree, Tree], index: Array) -> tuple[tuple[Tree, Tree], None]:
        def put(old: Array, new: Array) -> Array:
            return lax.dynamic_update_index_in_dim(old, new, index, old.ndim - 2)

        carry, new = step(state[0], at(index))
        return (carry, jax.tree.map(put, state[1], new)), None

    shapes = jax.eval_shape(step, carry, jax.eval_shape(at, 0))[1]
    outputs = jax.tree.map(lambda one: jnp.zeros((*one.shape[:-1], count, one.shape[-1]), one.dtype), shapes)
    return control.scan(turn, (carry, outputs), jnp.arange(count, dtype=jnp.uint32), reverse=reverse)[0]
