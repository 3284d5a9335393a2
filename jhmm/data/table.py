"""Sequences one after another, in the caller's own precision: the form in which data are checked."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jhmm.data.arrays import Place, check_representable, refuse, to_float
from jhmm.data.containers import Batch, Steps
from jhmm.data.labels import refuse_empty_sets
from jhmm.data.originals import keep_originals
from jhmm.data.times import check_times
from jhmm.engine import Packed, pack, shared_size
from jhmm.numerics import float_dtype, is_traced, namespace, positions_in


@dataclasses.dataclass(frozen=True)
class Table:
    """Rows [R, ...] of N sequences, with what it takes to name a row's place."""

    steps: Steps
    sizes: np.ndarray  # [N], the rows that each sequence has here
    longest: int  # the width of padded results
    lengths: Any = None  # [N], where traced lengths leave some of those rows as padding
    weights: Any = None
    table_rows: np.ndarray | None = None
    ids: tuple[Hashable, ...] | None = None
    single: bool = False
    numbers: np.ndarray | None = None  # what the caller knows each sequence by, if not its place here
    is_padded: bool = False  # whether the caller gave one array, whose width results keep

    def place(self, index: tuple[int, ...]) -> str:
        """Name the place of an index into the rows."""
        ends = np.cumsum(self.sizes)
        sequence = int(np.searchsorted(ends, index[0], side="right"))
        words = [f"step {index[0] - ends[sequence] + self.sizes[sequence]}"]
        if not self.single:
            number = sequence if self.numbers is None else self.numbers[sequence]
            words.insert(0, f"sequence {number}" + (f" (id {self.ids[sequence]!r})" if self.ids else ""))
        if self.table_rows is not None:
            words.insert(0, f"row {self.table_rows[index[0]]}")
        return ", ".join(words + [f"feature {feature}" for feature in index[1:]])

    def starts(self) -> np.ndarray:
        """Return which rows begin a sequence, [R]."""
        return positions_in(self.sizes) == 0

    def encoded(self, encode: Callable[[Steps, Place | None], Steps]) -> "Table":
        """Return the table with other rows. `encode` gets no place to name while traced lengths hide the padding."""
        steps = encode(self.steps, self.place if self.lengths is None else None)
        return self if steps is self.steps else dataclasses.replace(self, steps=steps)

    def check_with(self, check: Callable[[Steps, Place], None]) -> None:
        """Apply a model's check, unless traced lengths hide which rows are padding."""
        if self.lengths is None:
            check(self.steps, self.place)

    def checked(self) -> "Table":
        """Refuse values that no model could take, and return the table."""
        if self.lengths is not None:  # any row may be padding
            return self
        for name, channels in (("observations", self.steps.observations), ("covariates", self.steps.covariates)):
            for path, array in () if channels is None else jax.tree.leaves_with_path(channels):
                channel = jax.tree_util.keystr(path).removesuffix(".values")
                check_representable(array, name + channel, self.place, may_be_scores=name == "observations")
        for labels in jax.tree.leaves(self.steps.labels):
            if not is_traced(labels):
                cause = "but a label is a state, counted from 0, or -1 where unknown"
                refuse(cast_labels(labels) < -1, labels, "labels", cause, self.place)
        refuse_empty_sets(self.steps.allowed, self.place)
        if self.steps.times is not None:
            check_times(self.steps.times, self.starts(), self.place)
        return self

    def pack(self) -> Batch:
        """Cast to the working precision and pack. Concrete data stay in NumPy, which is quickest for one call."""
        steps, lengths = self.steps, self.lengths
        steps = steps if steps.labels is None else steps.replace(labels=cast_labels(steps.labels))
        if lengths is not None:
            # A traced length cannot be refused. An infinite observation makes its results NaN.
            bad = (lengths < 0) | (lengths > self.sizes) | (lengths != jnp.floor(lengths))
            rows = jnp.repeat(bad, self.sizes)

            def spoil(values: Any) -> Any:
                return jnp.where(jnp.expand_dims(rows, tuple(range(1, values.ndim))), jnp.inf, values)

            steps = steps.replace(observations=jax.tree.map(spoil, steps.observations))
            lengths = jnp.where(bad, self.sizes, lengths)
        weights = None if self.weights is None else to_float(self.weights)
        packed = pack(steps, steps.blanks(), self.sizes, lengths, weights)
        table_rows = None if self.table_rows is None else self.table_rows.astype(np.int32)
        is_bound = not (self.is_padded or self.single or is_traced(packed)) and bool(self.sizes.min() < self.longest)
        width = shared_size(self.longest, 1024) if is_bound else self.longest
        return Batch(packed, table_rows, np.False_, width, self.ids, self.single, is_bound)

    def pack_to_keep(self) -> Batch:
        """As `pack`, for a batch that a user holds, and may use in many calls."""
        batch = self.pack().on_device()
        if self.lengths is None:
            keep_originals(batch, self.steps)
        return batch


def cast_labels(labels: Any) -> Any:
    """Cast a pytree of labels to int32, with -1 for NaN and -2 for what can be no state."""
    return jax.tree.map(_cast_labels, labels)


def _cast_labels(labels: Any) -> Any:
    xp = namespace(labels)
    labels = labels.astype(float if xp is np else float_dtype())
    valid = (labels == xp.floor(labels)) & (labels >= -1) & (labels < 2.0**31)
    return xp.where(xp.isnan(labels), -1, xp.where(valid, labels, -2)).astype(np.int32)


def cast(steps: Steps) -> Steps:
    """Cast values to the working precision, and labels to int32."""
    return jax.tree.map(to_float, steps.unlabelled()).replace(labels=cast_labels(steps.labels), allowed=steps.allowed)


def unpack_part(packed: Packed, numbers: np.ndarray | None = None) -> Table:
    """Return the table of concrete packed data."""
    packed = packed.on_host()
    steps = packed.take(packed.real_rows())
    return Table(steps, packed.lengths, int(packed.lengths.max()), None, packed.weights, numbers=numbers)


def unpack(batch: Batch) -> Table:
    """Return the table of a concrete batch."""
    table_rows = None if batch.table_rows is None else np.asarray(batch.table_rows)
    return dataclasses.replace(unpack_part(batch.packed), table_rows=table_rows, ids=batch.ids, single=batch.single)
