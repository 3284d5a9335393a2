"""The layout that the recursions run on: sequences laid end to end in lanes that advance together."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm.data.layout import plan_layout
from jhmm.numerics import is_traced, namespace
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
            owners = slots // (num_steps * num_lanes // num_sequences)
        offsets = self.offsets[owners]
        last = offsets + self.lengths[owners] - 1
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

    def unjoined(self) -> "Lanes":
        """Return a layout with the same slots in which no sequence changes lane: if need be, a single lane."""
        if not self.joined:
            return self
        inputs, packing = jax.tree.map(lambda values: to_slots(values)[..., None], (self.inputs, self.packing))
        return self.replace(inputs=inputs, packing=packing, shape=(self.shape[0] * self.shape[1], 1), joined=False)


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


def pack(rows: Any, blanks: Any, sizes: np.ndarray, lengths: Any = None, weights: Any = None) -> Lanes:
    """Lay sequences out in lanes.

    Args:
        rows: A pytree of arrays [R, ...] that holds the sequences one after another.
        blanks: The same pytree of scalars, to pad with.
        sizes: The number of rows of each sequence, [N].
        lengths: How many of those rows are real, [N], where that is traced.
        weights: A weight for each sequence, [N].
    """
    offsets, shape, shared, joined = plan_layout(sizes, is_traced(rows, lengths))
    num_slots = shape[0] * shape[1]

    def place(values: Any, blank: Any) -> Any:
        xp, rest = namespace(values), values.shape[1:]
        if not shared and sizes.min() == sizes.max():
            padding = [(0, 0), (0, num_slots // len(sizes) - sizes[0])] + [(0, 0)] * len(rest)
            slots = xp.pad(values.reshape(len(sizes), sizes[0], *rest), padding, constant_values=blank)
        elif xp is np:
            slots = np.full((num_slots, *rest), blank, values.dtype)
            slots[slots_of(offsets, sizes)] = values
        else:
            slots = jnp.full((num_slots, *rest), blank, values.dtype).at[slots_of(offsets, sizes)].set(values)
        return from_slots(slots.reshape(num_slots, *rest), shape)

    lanes = Lanes(
        jax.tree.map(place, rows, blanks),
        offsets.astype(np.int32),
        (sizes if lengths is None else lengths).astype(np.int32),
        place(np.repeat(np.arange(len(sizes), dtype=np.int32), sizes), 0) if shared else None,
        shape,
        joined,
        weights,
    )
    lanes = jax.tree.map(lambda leaf: leaf if is_traced(leaf) else jax.device_put(leaf), lanes)
    if lengths is None:
        return lanes
    real = lanes.marks().real

    def clear(values: Array, blank: Any) -> Array:
        return jnp.where(jnp.expand_dims(real, tuple(range(1, values.ndim - 1))), values, blank)

    return lanes.replace(inputs=jax.tree.map(clear, lanes.inputs, blanks))
