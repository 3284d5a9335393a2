"""Packed data: sequences laid end to end in lanes that advance together.

The methods of `Packed` speak of rows and sequences, and serve all of jhmm. The functions below it serve the engine.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm.engine.calls import compiled
from jhmm.engine.compiler import apart
from jhmm.engine.layout import deal, plan_layout
from jhmm.engine.transforms import ignoring_padding
from jhmm.numerics import is_traced, namespace, positions_in, ranges, to_device
from jhmm.struct import Struct, Tree, static


class Marks(NamedTuple):
    """What lies in each row, [R], or in a block of steps, [B, L]."""

    owners: Array  # the sequence; on padding, any
    real: Array  # false on padding
    starts: Array  # a row of padding both starts and ends
    ends: Array

    def spread(self, values: Array | None) -> Array:
        """Give each step its sequence's value, or 1 if None, and padding 0."""
        return jnp.where(self.real, 1.0 if values is None else values[self.owners], 0.0)


class Packed(Struct):
    """N sequences in R rows. Sequence i has the `lengths[i]` rows from `offsets[i]` on, and the rest are padding.

    The rows lie in L lanes of S steps, with row `lane * S + step` at `[step, ..., lane]`, so that one step fills the
    vector units. Short sequences share a lane, and a long one runs on into the next.
    """

    inputs: Tree  # the pytree of the rows. Outside the engine, only its structure and its order-free sums count
    offsets: Tree  # [N]
    lengths: Tree  # [N]
    packing: Tree  # [S, L], the sequence that each row is kept for; None where all have as many lanes to themselves
    shape: tuple[int, int] = static()  # S, L
    joined: bool = static()  # whether any sequence runs on into another lane
    weights: Tree = None  # [N]
    in_logs: bool = static(default=False)  # whether passes over it skip the fast arithmetic
    is_differentiated: bool = static(default=False)  # whether JAX itself differentiates the passes over it

    @property
    def num_rows(self) -> int:
        """R."""
        return self.shape[0] * self.shape[1]

    def rows(self) -> Tree:
        """Return the inputs by row, [R, ...]."""
        return jax.tree.map(_to_rows, self.inputs)

    def take(self, rows: Tree) -> Tree:
        """Return the inputs at some rows, [n, ...]."""
        lane, step = namespace(rows).divmod(rows, self.shape[0])
        return jax.tree.map(lambda values: values[step, ..., lane], self.inputs)

    def some_rows(self) -> Tree:
        """Return the inputs at a few thousand rows, from all over the data."""
        return jax.tree.map(lambda values: _to_rows(values[:: 1 + self.num_rows // 4096]), self.inputs)

    def real_rows(self) -> np.ndarray:
        """Return the row of every step, one sequence after another, for concrete lengths."""
        return ranges(np.asarray(self.offsets), np.asarray(self.lengths))

    def as_inputs(self, by_row: Tree) -> Tree:
        """Return arrays [R, ...] in the form that `inputs` holds."""
        return jax.tree.map(lambda values: _from_rows(values, self.shape), by_row)

    def with_rows(self, by_row: Tree) -> Self:
        """Return the same sequences with other inputs, [R, ...]."""
        return self.replace_unchecked(inputs=self.as_inputs(by_row))

    def row_shapes(self) -> Tree:
        """Return the shapes and types of `rows()`, without any work."""
        return jax.tree.map(
            lambda each: jax.ShapeDtypeStruct((self.num_rows, *each.shape[1:-1]), each.dtype), self.inputs
        )

    def cleared(self, blanks: Tree) -> Self:
        """Return the data with `blanks`, a pytree of scalars, on all padding."""
        real = block_marks(self).real

        def clear(values: Array, blank: Tree) -> Array:
            return jnp.where(jnp.expand_dims(real, tuple(range(1, values.ndim - 1))), values, blank)

        return self.replace_unchecked(inputs=jax.tree.map(clear, self.inputs, blanks))

    def marks(self) -> Marks:
        """Describe each row."""
        return Marks._make(map(_to_rows, block_marks(self)))

    def positions(self) -> Array:
        """Return each row's step in its own sequence, [R], or -1 on padding."""
        marks = self.marks()
        return jnp.where(
            marks.real, jnp.arange(self.num_rows) - namespace(marks).asarray(self.offsets)[marks.owners], -1
        )

    def totals(self, by_row: Array) -> Array:
        """Sum over each sequence, [R] -> [N]."""
        if not is_traced(self.lengths, by_row):
            running, offsets = np.concatenate([[0], np.cumsum(by_row)]), np.asarray(self.offsets)
            return running[offsets + np.asarray(self.lengths)] - running[offsets]
        return block_totals(self, _from_rows(by_row, self.shape), block_marks(self))

    def weighted_total(self, values: Array) -> Array:
        """Sum over sequences, [N], by their weights."""
        if self.weights is None:
            return values.sum()
        return namespace(self.weights, values).where(self.weights == 0, 0, self.weights * values).sum()

    def subset(self, blanks: Tree, chosen: Array, sizes: np.ndarray) -> "Packed":
        """Pack the sequences `chosen`, [M], anew, each in room for `sizes` steps. A -1 gives an empty one."""
        rows = self.take(jnp.repeat(self.offsets[chosen], sizes) + positions_in(sizes))
        weights = None if self.weights is None else self.weights[chosen]
        return pack(rows, blanks, sizes, jnp.where(chosen < 0, 0, self.lengths[chosen]), weights)

    def in_groups(self, blanks: Tree, groups: list[np.ndarray]) -> "Packed":
        """Pack groups of concrete sequences, given by number, along a new leading axis."""
        chosen, sizes = deal(np.asarray(self.lengths), groups)
        return stacked_subsets(self, blanks, chosen, sizes=tuple(sizes.tolist()))

    def on_host(self) -> Self:
        """Return concrete data in NumPy, where working on them compiles nothing."""
        return jax.tree.map(np.asarray, self)

    def parts(self, size: int) -> Iterator[Tree]:
        """Yield the inputs of all rows, in any order, about `size` at a time."""
        count = max(1, size // self.shape[1])
        for first in range(0, self.shape[0], count):
            yield jax.tree.map(lambda values, first=first: _to_rows(values[first : first + count]), self.inputs)

    def on_device(self) -> Self:
        """Return data that are to be used more than once, so that they are not copied for each call."""
        with ignoring_padding():
            return jax.tree.map(to_device, self)


@compiled
def stacked_subsets(data: Packed, blanks: Tree, chosen: Array, *, sizes: tuple[int, ...]) -> Packed:
    """Return `subset` for each row of `chosen`, along a leading axis."""
    return jax.vmap(lambda own: data.subset(blanks, own, np.array(sizes)))(chosen)


def _masks(places: Array, lengths: Array, last: Array) -> tuple[Array, Array, Array]:
    """Return `real`, `starts` and `ends`. The numbers are unsigned, so a place before the first is beyond the last."""
    return places < lengths, places - 1 >= last, places >= last


def block_marks(data: Packed, first: Array | int = 0, count: int | None = None) -> Marks:
    """Describe `count` steps of all lanes from `first` on, or all of them."""
    (num_steps, num_lanes), count = data.shape, count or data.shape[0]
    lanes: Tree = np.arange(num_lanes, dtype=np.int32)[None]
    steps = first + lax.broadcasted_iota(np.int32, (count, 1), 0)
    if data.packing is None:
        pieces = num_lanes // len(data.lengths)
        owners, places = lanes // pieces, steps + lanes % pieces * num_steps
        lengths = (data.lengths if pieces == 1 else jnp.repeat(data.lengths, pieces))[None]
    else:
        owners = lax.dynamic_slice_in_dim(data.packing, first, count)
        offsets, lengths = (jnp.asarray(values)[owners] for values in (data.offsets, data.lengths))
        places = lanes * num_steps + steps - offsets
    places, lengths, last = (each.astype(np.uint32) for each in (places, lengths, jnp.maximum(lengths - 1, 0)))
    bounds = jnp.broadcast_arrays(places, lengths, last)
    if 8 <= num_lanes <= 32 and count >= 16:  # LLVM would take seconds over each array of booleans in rows so short
        masks = apart(_masks)(*(each.ravel() for each in bounds))
    else:
        masks = _masks(*bounds)
    return Marks(jnp.broadcast_to(owners, places.shape), *(each.reshape(places.shape) for each in masks))


def block_totals(data: Packed, values: Array, marks: Marks) -> Array:
    """Sum a block over each sequence, [B, L] -> [N]."""
    values, num_sequences = jnp.where(marks.real, values, 0), len(data.lengths)
    if data.packing is None:
        # XLA would merge this sum with the next one, and then add a thousand terms in a row.
        by_lane = lax.optimization_barrier(values.sum(0))
        return by_lane if len(by_lane) == num_sequences else by_lane.reshape(num_sequences, -1).sum(1)
    # A scatter adds one by one, which rounds badly over many terms, so stretches within a sequence are summed first.
    owners, real = marks.owners, marks.real
    if len(values) > 128:
        stretch = math.gcd(len(values), 128)
        values, owners, real = (
            each.reshape(-1, stretch, each.shape[1]).swapaxes(0, 1).reshape(stretch, -1)
            for each in (values, owners, real)
        )
    whole = (owners[0] == owners[-1]) & real[0] & real[-1]
    scattered = jax.ops.segment_sum(jnp.where(whole[None], 0, values).ravel(), owners.ravel(), num_sequences)
    return scattered.at[owners[0]].add(jnp.where(whole, values.sum(0, values.dtype), 0))


def unjoined(data: Packed) -> Packed:
    """Return a layout with the same rows in which no sequence changes lane: if need be, a single lane."""
    if not data.joined:
        return data
    num_lanes = len(data.lengths) if data.packing is None else 1
    shape = (data.num_rows // num_lanes, num_lanes)
    inputs, packing = jax.tree.map(lambda values: _from_rows(_to_rows(values), shape), (data.inputs, data.packing))
    return data.replace_unchecked(inputs=inputs, packing=packing, shape=shape, joined=False)


def _to_rows(values: Tree) -> Tree:
    """[S, ..., L] -> [L * S, ...]."""
    values = values.transpose(values.ndim - 1, *range(values.ndim - 1))
    return values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])


def _from_rows(values: Tree, shape: tuple[int, int]) -> Tree:
    """Undo `_to_rows`."""
    return values.reshape(shape[1], shape[0], *values.shape[1:]).transpose(*range(1, values.ndim + 1), 0)


def _place(rows: np.ndarray, blank: Tree, shape: tuple[int, int], count: int, places: np.ndarray | None) -> np.ndarray:
    """Put rows at their places, or without any into `count` equal shares. Only the result is allocated."""
    (num_steps, num_lanes), rest = shape, rows.shape[1:]
    lanes = np.full((num_steps, *rest, num_lanes), blank)
    if num_lanes == 1 and places is None:
        lanes[: len(rows), ..., 0] = rows
        return lanes
    by_lane = np.moveaxis(lanes, -1, 0)
    if places is not None:
        by_lane[np.divmod(places, num_steps)] = rows
        return lanes
    pieces = by_lane.reshape(count, num_lanes // count, num_steps, *rest)  # a view, as it only splits an axis
    rows = rows.reshape(count, len(rows) // count, *rest)
    for piece, first in enumerate(range(0, rows.shape[1], num_steps)):
        part = rows[:, first : first + num_steps]
        pieces[:, piece, : part.shape[1]] = part
    return lanes


def _place_traced(rows: Array, blank: Tree, shape: tuple[int, int], count: int, places: np.ndarray | None) -> Array:
    """As `_place`."""
    rows, rest, num_rows = rows.astype(jnp.result_type(blank)), rows.shape[1:], shape[0] * shape[1]
    if places is not None:
        return _from_rows(jnp.full((num_rows, *rest), blank).at[places].set(rows), shape)
    padding = [(0, 0), (0, (num_rows - len(rows)) // count)] + [(0, 0)] * len(rest)
    rows = jnp.pad(rows.reshape(count, len(rows) // count, *rest), padding, constant_values=blank)
    return _from_rows(rows.reshape(num_rows, *rest), shape)


def pack(rows: Tree, blanks: Tree, sizes: np.ndarray, lengths: Tree = None, weights: Tree = None) -> Packed:
    """Lay sequences out. Concrete rows give NumPy arrays.

    Args:
        rows: A pytree of arrays [R, ...] that holds the sequences one after another.
        blanks: The same pytree of scalars to pad with, whose types the rows are cast to.
        sizes: The number of rows of each sequence, [N].
        lengths: How many of those rows are real, [N], where that is traced.
        weights: A weight for each sequence, [N].
    """
    offsets, shape, shared, joined = plan_layout(sizes, is_traced(rows, lengths))
    places = None if not shared and (len(sizes) == 1 or sizes.min() == sizes.max()) else ranges(offsets, sizes)

    def place(values: Tree, blank: Tree) -> Tree:
        return (_place_traced if isinstance(values, jax.core.Tracer) else _place)(
            values, blank, shape, len(sizes), places
        )

    data = Packed(
        jax.tree.map(place, rows, blanks),
        offsets.astype(np.int32),
        (sizes if lengths is None else lengths).astype(np.int32),
        place(np.repeat(np.arange(len(sizes), dtype=np.int32), sizes), np.int32(0)) if shared else None,
        shape,
        joined,
        weights,
    )
    return data if lengths is None else data.cleared(blanks)
