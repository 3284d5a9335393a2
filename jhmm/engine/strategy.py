"""Choose how to run a pass, from its shapes.

A *plain* pass scores all steps at once and scans over them, which is the least to compile. A larger one goes a block
of steps at a time, with the arithmetic and the barriers that keep a CPU's vector units busy.
"""

import dataclasses
import enum
import functools
import math
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm import control
from jhmm.chain.definition import Chain
from jhmm.chain.operators import Matrix, Varying
from jhmm.chain.semirings import LINEAR, LOG, Semiring
from jhmm.engine import associative, layout
from jhmm.engine.arithmetic import MOST_WRITTEN_OUT, NARROW, WIDE, WRITTEN_OUT
from jhmm.engine.associative import Algebra
from jhmm.engine.compiler import apart, native
from jhmm.engine.layout import SHORTEST_CUT, wanted_lanes
from jhmm.engine.packing import Packed, unjoined
from jhmm.engine.program import own_program
from jhmm.struct import Tree

T = TypeVar("T")

MAX_BLOCK_STEPS = 128
BLOCK_ROOM = 256  # numbers in one array of a block, for each lane that the back end wants
WARM_UP_STEPS = 96
MAX_KEPT = 1 << 25  # numbers; a longer filter is recomputed from its checkpoints
MOST_ASSOCIATIVE_STATES = 8  # with 32, a GPU's compiler takes minutes over the sums
MOST_TRANSFERRED = 1 << 27  # numbers in the transfers of one block of an associative scan
WORK_OF_A_STEP = 1 << 23  # the terms that a GPU adds up in the time that any step in turn takes
HIDDEN_COPIES = 256  # assumed of a user's `vmap`
MOST_NATIVE_STATES = 16  # beyond which a library's matrix product is faster


class Loop(enum.Enum):
    """How the steps of a block follow one another."""

    SCAN = enum.auto()
    IN_PLACE = enum.auto()  # spares transposing a block, but makes reverse derivatives slow
    NATIVE = enum.auto()  # in place, as one function
    NATIVE_WITH_REDUCTIONS = enum.auto()
    ASSOCIATIVE = enum.auto()


@dataclasses.dataclass(frozen=True)
class Strategy:
    """A way to run the steps of a recursion. Values of a block are [..., B, L]."""

    kind: Semiring  # `LINEAR`, `LOG` or `MAX`
    block_steps: int  # B, a divisor of the lanes' length
    is_plain: bool
    loop: Loop

    @property
    def can_underflow(self) -> bool:
        return self.kind is LINEAR

    @property
    def semiring(self) -> Semiring:
        """Its arithmetic for one step."""
        forms = {Loop.NATIVE: WRITTEN_OUT, Loop.NATIVE_WITH_REDUCTIONS: NARROW, Loop.IN_PLACE: WIDE}
        return forms[self.loop][self.kind] if self.loop in forms else self.wide

    @property
    def wide(self) -> Semiring:
        """Its arithmetic for a whole block at once."""
        return self.kind if self.is_plain else WIDE[self.kind]

    def apart(self, function: Callable[..., T]) -> Callable[..., T]:
        """Keep a function's arguments and results from being computed again in every loop that reads them.

        XLA does not lift work out of it that all blocks share, so a family's own code is better left outside.
        """
        return function if self.is_plain else apart(function)

    def scan(
        self, algebra: Algebra | None, step: Callable[..., Tree], carry: Tree, values: Tree, reverse: bool = False
    ) -> tuple[Tree, Tree]:
        """As `lax.scan`, over the axis B of values and outputs. With an `algebra`, see `associative.scan`."""
        if self.loop is Loop.ASSOCIATIVE and algebra is not None:
            return associative.scan(algebra, step, carry, values, reverse)
        in_place = functools.partial(scan_in_place, step, reverse=reverse)
        if self.loop in (Loop.NATIVE, Loop.NATIVE_WITH_REDUCTIONS):
            return native(in_place, self.loop is Loop.NATIVE_WITH_REDUCTIONS)(carry, values)
        if self.loop is Loop.IN_PLACE:
            return in_place(carry, values)
        by_step = jax.tree.map(lambda each: jnp.moveaxis(each, -2, 0), values)
        carry, outputs = control.scan(step, carry, by_step, reverse=reverse)
        return carry, by_state(outputs)


def _copies(if_hidden: int = 1) -> int:
    """Return the members of the mapped axes around this point, which a user's `vmap` hides."""
    program = own_program()
    return if_hidden if program is None else program.copies


def is_associative(chain: Chain, data: Packed) -> bool:
    """Return whether composing a K x K transfer for each row is quicker than taking the steps in turn."""
    depth = data.shape[0] + (WARM_UP_STEPS if data.joined else 0)
    work = chain.num_states**3 * data.num_rows * _copies()
    is_cheap = chain.num_states <= MOST_ASSOCIATIVE_STATES and work <= WORK_OF_A_STEP * depth
    return not layout.on_cpu() and depth > 8 and is_cheap


def arranged(chain: Chain, data: Packed) -> Packed:
    """Return the data as the passes will take them. An associative scan runs in log space, and needs no joins."""
    return unjoined(data).replace_unchecked(in_logs=True) if is_associative(chain, data) else data


def for_one_path(chain: Chain, num_steps: int) -> Strategy:
    """Return the strategy for drawing a path without data."""
    numbers = chain.num_states * chain.transition.width
    fits = numbers * _copies(HIDDEN_COPIES) <= WORK_OF_A_STEP and numbers * num_steps <= 2 * MOST_TRANSFERRED
    return Strategy(
        LOG, num_steps, True, Loop.ASSOCIATIVE if not layout.on_cpu() and num_steps > 8 and fits else Loop.SCAN
    )


def _plain_loop(semiring: Semiring, chain: Chain, data: Packed) -> Loop:
    """Return the loop of a pass that is one block. With few lanes, reductions are as fast and less to compile."""
    is_simple = isinstance(chain.transition, Varying) or (type(chain.transition) is Matrix and chain.opening is None)
    if own_program() is None or not layout.on_cpu() or not is_simple or chain.num_states > MOST_NATIVE_STATES:
        return Loop.SCAN
    if data.shape[1] <= 32:
        return Loop.NATIVE_WITH_REDUCTIONS
    return Loop.NATIVE if semiring is not LOG and data.shape[0] >= 64 else Loop.SCAN


def choose(semiring: Semiring, chain: Chain, data: Packed) -> Strategy:
    """Return the strategy for a pass in `LINEAR`, `LOG` or `MAX`."""
    (num_steps, num_lanes), program = data.shape, own_program()

    def size(tree: Tree) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(tree))

    per_row = max(chain.num_states * max(1, size(data.inputs) // data.num_rows // 16), chain.transition.width)
    if semiring is not LINEAR and not data.joined and is_associative(chain, data):
        numbers = max(per_row, chain.num_states**2) * data.num_rows * _copies()
        counts = range(min(-(-numbers // MOST_TRANSFERRED), num_steps), num_steps + 1)
        block_steps = num_steps // next(count for count in counts if num_steps % count == 0)
        return Strategy(semiring, block_steps, True, Loop.ASSOCIATIVE)
    if semiring is LOG:  # its derivatives hold a number for each transition
        per_row = max(per_row, size(chain.transition) // 8)
    # Each block also does some work for each parameter and sequence, such as adding to a table of counts.
    room = max(BLOCK_ROOM * wanted_lanes(), 2 * size(chain), size(data.lengths))

    # A user's vmap may hide any number of copies, so there only what would be one block anyway is plain.
    seen_whole = program is not None or (data.in_logs and data.is_differentiated) or num_steps <= MAX_BLOCK_STEPS
    seen_whole &= num_steps <= SHORTEST_CUT  # longer sums need the blocks' compensation
    if seen_whole and not data.joined and per_row * data.num_rows * _copies() <= room:
        return Strategy(semiring, num_steps, chain.num_states <= MOST_WRITTEN_OUT, _plain_loop(semiring, chain, data))

    most = room // (per_row * num_lanes)
    if chain.num_states * data.num_rows > MAX_KEPT:  # balance the checkpoints against one block's arrays
        most = max(most, math.isqrt(num_steps * chain.num_states // (64 * per_row)))
    most = min(most, WARM_UP_STEPS if data.joined else MAX_BLOCK_STEPS)
    block_steps = max(length for length in range(1, max(most, 1) + 1) if num_steps % length == 0)
    if semiring is LOG or data.is_differentiated:
        return Strategy(semiring, block_steps, False, Loop.SCAN)
    if semiring is LINEAR:
        is_native = chain.transition.largest_matrix <= MOST_NATIVE_STATES
    else:  # no library has this product
        is_native = not chain.transition.is_dense or chain.num_states <= MOST_WRITTEN_OUT
    return Strategy(semiring, block_steps, False, Loop.NATIVE if is_native and layout.on_cpu() else Loop.IN_PLACE)


def by_state(tree: Tree) -> Tree:
    """Put a block's inputs in the order of its values, [B, ..., L] -> [..., B, L]."""
    return jax.tree.map(lambda values: jnp.moveaxis(values, 0, -2), tree)


def to_columns(tree: Tree) -> Tree:
    """View a block's values as one wide step, [..., B, L] -> [..., B * L]."""
    return jax.tree.map(lambda values: lax.collapse(values, values.ndim - 2), tree)


def to_rows(columns: Tree) -> Tree:
    """View one wide step as independent rows, [..., n] -> [n, ...], which in memory stay the last axis."""
    return jax.tree.map(lambda values: jnp.moveaxis(values, -1, 0), columns)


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
