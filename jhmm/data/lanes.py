"""The layout that the recursions run on: sequences laid end to end in lanes that advance together."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm.data.layout import plan_layout
from jhmm.numerics import is_traced, namespace, to_device
from jhmm.struct import Struct, static


class Marks(NamedTuple):
    """What lies in some steps of all lanes, [B, L]."""

    owners: Array  # the sequence; 0 on padding
    real: Array  # false on padding
    starts: Array  # a slot of padding both starts and ends
    ends: Array

    def spread(self, values: Array | None) -> Array:
        """Give each step its sequence's value, or 1 if None, and padding 0."""
        return jnp.where(self.real, 1.0 if values is None else values[self.owners], 0.0)


class Lanes(Struct):
    """N sequences in L lanes of S steps. A *slot* numbers a place as `lane * S + step`.

    Lanes are the last axis of every input, [S, ..., L], so that one step fills the vector units. Short
    sequences share a lane. A long one runs on into the next lanes, so each is one slice of the slots.
    """

    inputs: Any
    offsets: Any  # [N], the slot of each sequence's first step
    lengths: Any  # [N]
    packing: Any  # [S, L], the sequence that each slot is kept for; None where all have an equal share
    shape: tuple[int, int] = static()  # S, L
    joined: bool = static()  # whether any sequence runs on into another lane
    weights: Any = None  # [N]

    @property
    def whole_lanes(self) -> bool:
        """Whether every lane belongs to one sequence."""
        return self.packing is None and self.shape[1] >= len(self.lengths)

    @property
    def num_slots(self) -> int:
        return self.shape[0] * self.shape[1]

    def marks(self, first: Any = 0, count: int | None = None) -> Marks:
        """Describe `count` steps from `first` on, or all of them."""
        (num_steps, num_lanes), num_sequences = self.shape, len(self.lengths)
        count = count or num_steps
        lanes = jnp.arange(num_lanes, dtype=jnp.int32)[None]
        slots = lanes * num_steps + (first + jnp.arange(count, dtype=jnp.int32)[:, None])
        if self.packing is not None:
            owners = lax.dynamic_slice_in_dim(self.packing, first, count)
        elif self.whole_lanes:
            owners = lanes // (num_lanes // num_sequences)
        else:
            owners = slots // (self.num_slots // num_sequences)
        offsets, lengths = (  # a gather would be repeated in every loop that reads the marks
            jnp.repeat(values, num_lanes // num_sequences)[None] if self.whole_lanes else values[owners]
            for values in (self.offsets, self.lengths)
        )
        last = offsets + lengths - 1
        real = (slots >= offsets) & (slots <= last)
        return Marks(jnp.broadcast_to(owners, real.shape), real, ~real | (slots == offsets), ~real | (slots == last))

    def totals(self, values: Array, marks: Marks) -> Array:
        """Sum a block over each sequence, [B, L] -> [N]."""
        values, num_sequences = jnp.where(marks.real, values, 0), len(self.lengths)
        if self.whole_lanes:
            return values.sum(0).reshape(num_sequences, -1).sum(1)
        # A scatter adds one by one, which rounds badly over many terms, so whole columns are summed first.
        whole = marks.owners[0] == marks.owners[-1]
        whole &= marks.real[0] & marks.real[-1]
        scattered = jax.ops.segment_sum(jnp.where(whole[None], 0, values).ravel(), marks.owners.ravel(), num_sequences)
        return scattered.at[marks.owners[0]].add(jnp.where(whole, values.sum(0), 0))

    def subset(self, blanks: Any, chosen: Array, sizes: np.ndarray) -> "Lanes":
        """Pack the sequences `chosen`, [M], anew, each in room for `sizes` steps. A -1 gives an empty one."""
        positions = slots_of(np.zeros_like(sizes), sizes)
        lane, step = jnp.divmod(jnp.repeat(self.offsets[chosen], sizes) + positions, self.shape[0])
        rows = jax.tree.map(lambda values: values[step, ..., lane], self.inputs)
        weights = None if self.weights is None else self.weights[chosen]
        return pack(rows, blanks, sizes, jnp.where(chosen < 0, 0, self.lengths[chosen]), weights)

    def unjoined(self) -> "Lanes":
        """Return a layout with the same slots in which no sequence changes lane: if need be, a single lane."""
        if not self.joined:
            return self
        inputs, packing = jax.tree.map(lambda values: to_slots(values)[..., None], (self.inputs, self.packing))
        return self.replace(inputs=inputs, packing=packing, shape=(self.num_slots, 1), joined=False)


def to_slots(values: Any) -> Any:
    """Put per-step values in slot order, [S, ..., L] -> [L * S, ...], where each sequence is one slice."""
    values = namespace(values).moveaxis(values, -1, 0)
    return values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])


def from_slots(values: Any, shape: tuple[int, int]) -> Any:
    """Undo `to_slots`."""
    return namespace(values).moveaxis(values.reshape(shape[1], shape[0], *values.shape[1:]), 0, -1)


def slots_of(offsets: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the slot of every step, one sequence after another."""
    return np.repeat(offsets - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def _place(rows: np.ndarray, blank: Any, shape: tuple[int, int], count: int, slots: np.ndarray | None) -> np.ndarray:
    """Put rows into their slots, or without any into `count` equal shares. Only the result is allocated."""
    (num_steps, num_lanes), rest = shape, rows.shape[1:]
    lanes = np.full((num_steps, *rest, num_lanes), blank)
    by_lane = np.moveaxis(lanes, -1, 0)
    if slots is not None:
        by_lane[np.divmod(slots, num_steps)] = rows
        return lanes
    pieces = by_lane.reshape(count, num_lanes // count, num_steps, *rest)  # a view, as it only splits an axis
    rows = rows.reshape(count, len(rows) // count, *rest)
    for piece, first in enumerate(range(0, rows.shape[1], num_steps)):
        part = rows[:, first : first + num_steps]
        pieces[:, piece, : part.shape[1]] = part
    return lanes


def _place_traced(rows: Array, blank: Any, shape: tuple[int, int], count: int, slots: np.ndarray | None) -> Array:
    """As `_place`."""
    rows, rest, num_slots = rows.astype(jnp.result_type(blank)), rows.shape[1:], shape[0] * shape[1]
    if slots is not None:
        return from_slots(jnp.full((num_slots, *rest), blank).at[slots].set(rows), shape)
    padding = [(0, 0), (0, (num_slots - len(rows)) // count)] + [(0, 0)] * len(rest)
    rows = jnp.pad(rows.reshape(count, len(rows) // count, *rest), padding, constant_values=blank)
    return from_slots(rows.reshape(num_slots, *rest), shape)


def pack(rows: Any, blanks: Any, sizes: np.ndarray, lengths: Any = None, weights: Any = None) -> Lanes:
    """Lay sequences out in lanes.

    Args:
        rows: A pytree of arrays [R, ...] that holds the sequences one after another.
        blanks: The same pytree of scalars to pad with, whose types the rows are cast to.
        sizes: The number of rows of each sequence, [N].
        lengths: How many of those rows are real, [N], where that is traced.
        weights: A weight for each sequence, [N].
    """
    offsets, shape, shared, joined = plan_layout(sizes, is_traced(rows, lengths))
    slots = None if not shared and sizes.min() == sizes.max() else slots_of(offsets, sizes)

    def place(values: Any, blank: Any) -> Any:
        return (_place_traced if is_traced(values) else _place)(values, blank, shape, len(sizes), slots)

    lanes = Lanes(
        jax.tree.map(place, rows, blanks),
        offsets.astype(np.int32),
        (sizes if lengths is None else lengths).astype(np.int32),
        place(np.repeat(np.arange(len(sizes), dtype=np.int32), sizes), np.int32(0)) if shared else None,
        shape,
        joined,
        weights,
    )
    lanes = jax.tree.map(to_device, lanes)
    return lanes if lengths is None else lanes.replace(inputs=blank_out(lanes.inputs, blanks, lanes.marks().real))


def blank_out(inputs: Any, blanks: Any, keep: Array) -> Any:
    """Replace inputs [S, ..., L] by blanks, except in the slots to keep, [S, L]."""

    def clear(values: Array, blank: Any) -> Array:
        return jnp.where(jnp.expand_dims(keep, tuple(range(1, values.ndim - 1))), values, blank)

    return jax.tree.map(clear, inputs, blanks)
