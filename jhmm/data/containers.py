"""The pytrees that hold users' data."""

import functools
import operator
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.data.ragged import Ragged, padded_width, take
from jhmm.data.times import Intervals
from jhmm.engine import Packed, compiled
from jhmm.numerics import float_dtype, is_traced
from jhmm.struct import Struct, Tree, static


def _filled(tree: Tree, value: np.generic) -> Tree:
    return None if tree is None else jax.tree.map(lambda _: value, tree)


class Steps(Struct):
    """What is known at each step. Every leaf has one row a step."""

    observations: Any  # NaN where missing
    labels: Any = None  # known states, -1 where unknown
    covariates: Any = None
    lags: Any = None  # for a model that asks for them, the observations before, [n, p, D]
    scored: Any = None  # beside those, 1 where anything is scored, not only conditioned on; NaN where a lag is a gap
    path: Any = None  # in hard EM, the inner state that each step is held to
    allowed: Any = None  # beside any of the labels, the states that each step allows, [n, K]
    times: Any = None  # [n, 3], as `to_times` gives them
    intervals: Intervals | None = None  # for a model in continuous time

    def blanks(self) -> "Steps":
        """Return, for each leaf, the value that says nothing."""
        nan, zero = float_dtype().type(np.nan), float_dtype().type(0)
        return Steps(
            _filled(self.observations, nan),
            _filled(self.labels, np.int32(-1)),
            _filled(self.covariates, zero),
            _filled(self.lags, nan),
            _filled(self.scored, zero),
            allowed=_filled(self.allowed, np.True_),
            times=_filled(self.times, zero),
            intervals=self.intervals and _filled(self.intervals, zero).replace(elapsed=zero + 1),
        )

    def unlabelled(self) -> "Steps":
        """Return the steps with nothing said of their states."""
        return self.replace(labels=None, allowed=None)

    def unobserved(self) -> "Steps":
        """Return the steps as they are before anything is seen at them."""
        unseen = jax.tree.map(lambda x: jnp.full_like(x, jnp.nan), self.observations)
        return self.unlabelled().replace(observations=unseen)

    def given(self) -> "Steps":
        """Return only what a model conditions on: the covariates and the times."""
        return Steps(None, None, self.covariates, times=self.times, intervals=self.intervals)

    @property
    def num_rows(self) -> int:
        """The size of the leading axis."""
        return len(jax.tree.leaves(self.observations)[0])


class Sequence(Struct):
    """One sequence, from `jhmm.sequence`, or several along a leading axis, from `jhmm.stack`."""

    steps: Steps
    length: Any = None  # the number of real steps, where the rest is padding


class Batch(Struct):
    """N sequences, packed for one model, from `jhmm.batch` or `jhmm.split`.

    `len(batch)` is N. `batch[i]` is one sequence, and a slice, a mask or a list of numbers gives a smaller batch.

    Attributes:
        ids: The id of each sequence, if the batch came from `split(by=)`.
    """

    packed: Packed
    table_rows: Array | np.ndarray | None  # [R], the row of the split table that each step came from
    use_jhmm_stack_for_vmap: Array | np.bool_  # a scalar, so that mapping over a batch fails, and with this name
    width: int = static()  # of padded results
    ids: tuple[Hashable, ...] | None = static(default=None)
    single: bool = static(default=False)  # holds what was given as one sequence
    is_bound: bool = static(default=False)  # whether `width` is rounded up, so that other lengths share a trace

    @property
    def longest(self) -> int:
        """The number of steps that results are padded to."""
        return padded_width(self.width, self.is_bound, self.lengths)

    @property
    def lengths(self) -> Array:
        """The length of each sequence, [N]."""
        return self.packed.lengths

    @property
    def weights(self) -> Array | None:
        """The weight of each sequence in training, [N], if any were given."""
        return self.packed.weights

    def on_device(self) -> "Batch":
        """Return the batch for use in many calls."""
        return self.replace_unchecked(packed=self.packed.on_device())

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, chosen: Any) -> "Sequence | Batch":
        """Return one sequence by its number, or for a slice, a mask or a list of numbers a batch of those."""
        from jhmm.data.subsets import subset  # which builds on this file

        return subset(self, chosen)

    def per_sequence(self, values: Array) -> Array:
        """Shape a result [N, ...] as the caller gave the data."""
        return take(values, 0) if self.single else values

    def per_step(self, results: Any, skip: int = 0) -> Any:
        """Shape a pytree of results by row as the caller gave the data, without the first `skip` steps."""
        return jax.tree.map(lambda rows: self._shaped(rows, skip), results)

    def _shaped(self, rows: Array, skip: int) -> Any:
        if self.single:
            return take(rows, slice(skip, self.longest))
        width, is_bound = self.longest, self.is_bound and is_traced(self.lengths)
        if skip == 0:
            return Ragged(rows, self.packed.offsets, self.lengths, self.table_rows, width, is_bound)
        lengths = (self.lengths - skip).clip(0)
        return Ragged(rows, self.packed.offsets + skip, lengths, None, max(width - skip, 0), is_bound)

    def __repr__(self) -> str:
        return f"Batch(lengths={self.lengths})"


def observed_rows(rows: Steps) -> Array:
    """Return where anything was observed, [R]."""
    if rows.scored is not None:
        return rows.scored > 0
    channels = jax.tree.leaves(rows.observations)
    return functools.reduce(operator.or_, ((x == x).any(tuple(range(1, x.ndim))) for x in channels))


def is_small(packed: Packed) -> bool:
    """Return whether data are concrete, and so few that NumPy is done with them before a program has compiled."""
    return packed.num_rows <= 1 << 16 and not is_traced(packed)


def _count_observed(packed: Packed) -> Array:
    return packed.totals(observed_rows(packed.rows()).astype(np.int32)).astype(float_dtype())


_compiled_count = compiled(_count_observed, runs=1)


def observations_per_sequence(packed: Packed) -> Array:
    """Return the number of steps at which anything was observed, [N]."""
    return _count_observed(packed.on_host()) if is_small(packed) else _compiled_count(packed)
