"""The layout that the recursions run on: sequences laid end to end in lanes that advance together."""

import heapq
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm.numerics import add_compensated, is_traced, namespace
from jhmm.struct import Struct, static

MAX_LANES = 1024  # wider steps fall out of a CPU's cache


class Lanes(Struct):
    """N sequences in L lanes of S steps. A *slot* numbers a place as `lane * S + step`.

    Lanes are the last axis of every input, [S, ..., L], so that one step fills the vector units.
    """

    inputs: Any
    offsets: Any  # [N], the slot of each sequence's first step
    lengths: Any  # [N]
    packing: Array | None  # [S, L], the sequence in each slot; None where lane i holds sequence i alone
    shape: tuple[int, int] = static()  # S, L
    weights: Array | None = None  # [N]

    def owners(self) -> Array:
        """Return the sequence that each slot belongs to, [S, L], with -1 for padding."""
        if self.packing is not None:
            return self.packing
        num_steps, num_lanes = self.shape
        return jnp.where(jnp.arange(num_steps)[:, None] < self.lengths[None], jnp.arange(num_lanes)[None], -1)

    def edges(self) -> tuple[Array, Array]:
        """Return where sequences start and where they end, [S, L]. A slot of padding does both."""
        owners = self.owners()
        changes = jnp.pad(owners[1:] != owners[:-1], ((1, 1), (0, 0)), constant_values=True)
        return changes[:-1] | (owners < 0), changes[1:] | (owners < 0)

    def spread(self, values: Array | None) -> Array:
        """Give each step its sequence's value (1 if None), [N] -> [S, L], and padding 0."""
        owners = self.owners()
        return jnp.where(owners < 0, 0.0, 1.0 if values is None else values[owners])

    def totals(self, values: Array) -> Array:
        """Sum over each sequence, [S, L] -> [N], for values that are 0 on padding."""
        if self.packing is None:
            return values.sum(0)

        def add(carry: tuple[Array, Array], step: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
            value, start = step
            total, error = add_compensated(jnp.where(start, 0, carry[0]), jnp.where(start, 0, carry[1]), value)
            return (total, error), total

        zeros = jnp.zeros_like(values[0])
        _, running = lax.scan(add, (zeros, zeros), (values, self.edges()[0]))
        lane, step = jnp.divmod(self.offsets + self.lengths - 1, self.shape[0])
        return jnp.where(self.lengths > 0, running[step, lane], 0)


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


def round_up(size: int, sizes_per_octave: int) -> int:
    """Round up to one of a few sizes, each with many small divisors."""
    unit = max(1, (1 << max(size, 1).bit_length()) // (2 * sizes_per_octave))
    return -(-max(size, 1) // unit) * unit


def _plan(sizes: np.ndarray, traced: bool) -> tuple[np.ndarray, tuple[int, int], bool]:
    """Return each sequence's first slot, the shape (S, L), and whether lanes are shared."""
    longest, total = int(sizes.max()), int(sizes.sum())

    def lane_length(needed: int) -> int:
        # Coarse sizes let a new length reuse compiled code. Under a trace the caller's shapes decide that.
        if traced or (len(sizes) > 1 and sizes.min() == longest):
            return round_up(needed, 16)
        return round_up(max(needed, 16), 1 if total <= 1 << 14 else 4)

    wasteful = len(sizes) * longest > max(1.15 * total, 1 << 10)
    if not wasteful and len(sizes) <= 2 * MAX_LANES:
        num_steps = lane_length(longest)
        return np.arange(len(sizes)) * num_steps, (num_steps, len(sizes)), False

    # Longest first into the emptiest lane. Lanes of twice the longest sequence come out nearly even.
    num_lanes = min(MAX_LANES, 1 << (max(total // max(2 * longest, 1), 1).bit_length() - 1))
    loads = [(0, lane) for lane in range(num_lanes)]
    places = np.empty((len(sizes), 2), int)
    for i in np.argsort(-sizes, kind="stable").tolist():
        places[i] = load, lane = loads[0]
        heapq.heapreplace(loads, (load + int(sizes[i]), lane))
    num_steps = lane_length(max(loads)[0])
    return places[:, 1] * num_steps + places[:, 0], (num_steps, num_lanes), True


def pack(rows: Any, blanks: Any, sizes: np.ndarray, lengths: Any = None, weights: Any = None) -> Lanes:
    """Lay sequences out in lanes.

    Args:
        rows: A pytree of arrays [R, ...] that holds the sequences one after another.
        blanks: The same pytree of scalars, to pad with.
        sizes: The number of rows of each sequence, [N].
        lengths: How many of those rows are real, [N], where that is traced.
        weights: A weight for each sequence, [N].
    """
    offsets, shape, shared = _plan(sizes, is_traced(rows, lengths))
    num_slots = shape[0] * shape[1]

    def place(values: Any, blank: Any) -> Any:
        xp, rest = namespace(values), values.shape[1:]
        if not shared and sizes.min() == sizes.max():
            padding = [(0, 0), (0, shape[0] - sizes[0])] + [(0, 0)] * len(rest)
            slots = xp.pad(values.reshape(len(sizes), sizes[0], *rest), padding, constant_values=blank)
        elif xp is np:
            slots = np.full((num_slots, *rest), blank, values.dtype)
            slots[slots_of(offsets, sizes)] = values
        else:
            slots = jnp.full((num_slots, *rest), blank, values.dtype).at[slots_of(offsets, sizes)].set(values)
        return from_slots(slots.reshape(num_slots, *rest), shape)

    packing = place(np.repeat(np.arange(len(sizes), dtype=np.int32), sizes), -1) if shared else None
    lanes = Lanes(
        jax.tree.map(place, rows, blanks),
        offsets.astype(np.int32),
        sizes.astype(np.int32) if lengths is None else lengths.astype(np.int32),
        packing,
        shape,
        weights,
    )
    if lengths is not None:
        if packing is not None:
            ends = (lanes.offsets + lanes.lengths)[packing]
            lanes = lanes.replace(packing=jnp.where(from_slots(np.arange(num_slots), shape) < ends, packing, -1))
        real = lanes.owners() >= 0

        def clear(values: Array, blank: Any) -> Array:
            return jnp.where(jnp.expand_dims(real, tuple(range(1, values.ndim - 1))), values, blank)

        lanes = lanes.replace(inputs=jax.tree.map(clear, lanes.inputs, blanks))
    return jax.tree.map(lambda leaf: leaf if is_traced(leaf) else jax.device_put(leaf), lanes)
