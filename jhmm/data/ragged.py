"""Per-step results for many sequences."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.memory import require_room
from jhmm.numerics import Values, is_traced, ranges
from jhmm.struct import Struct, static


def take(values: Any, index: Any) -> Array:
    """Index on the host where values are concrete: on the device, each new length would compile."""
    return values[index] if is_traced(values, index) else jax.device_put(np.asarray(values)[index])


def padded_width(width: int, is_bound: bool, lengths: Array) -> int:
    """Return the number of steps that results are padded to. A mere bound serves only while the lengths are traced."""
    return int(np.max(np.asarray(lengths))) if is_bound and not is_traced(lengths) else width


class Ragged(Struct):
    """A result with a value for each step of N sequences, which may differ in length.

    `ragged[i]` is the array of sequence i. `padded()`, `mask` and `lengths` also work under `jit` and `vmap`. Indexing,
    iteration, `to_list()` and `to_rows()` do not, as their shapes depend on the lengths.

    >>> import jhmm, numpy as np
    >>> model = jhmm.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], jhmm.emissions.Normal([0, 5], [1, 1]))
    >>> states = jhmm.viterbi(model, [np.array([0.0, 5.0, 5.0]), np.array([0.0])]).states
    >>> states[0].tolist(), states.padded().tolist()
    ([0, 1, 1], [[0, 1, 1], [0, -1, -1]])
    """

    rows: Array  # [R, ...]; sequence i starts at offsets[i]
    offsets: Array  # [N]
    lengths: Array  # [N]
    table_rows: Array | np.ndarray | None  # [R], the row of the split table that each step came from
    width: int = static()
    is_bound: bool = static(default=False)  # whether `width` is rounded up, so that other lengths share a trace

    @property
    def longest(self) -> int:
        """The number of steps in `padded()`."""
        return padded_width(self.width, self.is_bound, self.lengths)

    @property
    def mask(self) -> Array:
        """Which entries of `padded()` are real, [N, longest]."""
        return jnp.vectorize(lambda length: jnp.arange(self.longest) < length, signature="()->(t)")(self.lengths)

    def padded(self) -> Array:
        """Return one array, [N, longest, ...], padded with 0, or with -1 for states."""
        if self.lengths.ndim > 1:  # the result of a vmap
            return jax.vmap(Ragged.padded)(self.replace_unchecked(width=self.longest, is_bound=False))
        require_room((len(self), self.longest, *self.rows.shape[1:]), "The padded array")
        index = self.offsets[:, None] + jnp.arange(self.longest)[None]
        blank = -1 if jnp.issubdtype(self.rows.dtype, jnp.signedinteger) else 0
        return self.rows.at[jnp.where(self.mask, index, len(self.rows))].get(mode="fill", fill_value=blank)

    def to_rows(self) -> Array:
        """Return all steps, [R, ...], in the order of the table that was split, or else sequence by sequence."""
        rows = ranges(*self._extents())
        return take(self.rows, rows if self.table_rows is None else rows[np.argsort(self.table_rows)])

    def to_list(self) -> list[np.ndarray]:
        """Return a NumPy array for each sequence. For many, that is far quicker than iterating, which gives JAX's."""
        return self._slices(np.array(self.rows))

    def _slices(self, rows: Values) -> list[Values]:
        offsets, lengths = self._extents()
        return [rows[first:end] for first, end in zip(offsets.tolist(), (offsets + lengths).tolist(), strict=True)]

    def _extents(self) -> tuple[np.ndarray, np.ndarray]:
        if is_traced(self.lengths) or self.lengths.ndim > 1:
            raise ValueError("A Ragged under a transform, or from a vmap, has no one shape; use .padded() and .mask.")
        return np.asarray(self.offsets), np.asarray(self.lengths)

    def __len__(self) -> int:
        return self.lengths.shape[-1]

    def __getitem__(self, sequence: int) -> Array:
        offsets, lengths = self._extents()
        return take(self.rows, slice(offsets[sequence], offsets[sequence] + lengths[sequence]))

    def __iter__(self) -> Iterator[Array]:
        return iter(self._slices(self.rows) if is_traced(self) else jax.device_put(self._slices(np.asarray(self.rows))))

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise ValueError("A Ragged is not one array; use .padded(), .to_rows() or an index.")

    def __repr__(self) -> str:
        return f"Ragged(lengths={self.lengths})"
