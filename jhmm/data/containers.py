"""The pytrees that hold users' data."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.data.lanes import Lanes
from jhmm.data.ragged import Ragged, take
from jhmm.numerics import float_dtype
from jhmm.struct import Struct, static


class Steps(Struct):
    """What is known at each step. Every leaf has one row a step."""

    observations: Any  # NaN where missing
    labels: Any = None  # known states, -1 where unknown
    covariates: Any = None
    lags: Any = None  # for a model that asks for them, the observations before, [n, p, D]
    scored: Any = None  # beside those, 1 where anything is scored, not only conditioned on; NaN where a lag is a gap
    path: Any = None  # in hard EM, the inner state that each step is held to

    def blanks(self) -> "Steps":
        """Return, for each leaf, the value that says nothing."""
        real = float_dtype().type
        return Steps(
            jax.tree.map(lambda _: real(np.nan), self.observations),
            jax.tree.map(lambda _: np.int32(-1), self.labels),
            jax.tree.map(lambda _: real(0), self.covariates),
            jax.tree.map(lambda _: real(np.nan), self.lags),
            jax.tree.map(lambda _: real(0), self.scored),
        )

    def unobserved(self) -> "Steps":
        """Return the steps as they are before anything is seen at them."""
        return self.replace(
            observations=jax.tree.map(lambda x: jnp.full_like(x, jnp.nan), self.observations), labels=None
        )

    @property
    def num_rows(self) -> int:
        """The size of the leading axis."""
        return len(jax.tree.leaves(self.observations)[0])


class Sequence(Struct):
    """One sequence, from `jhmm.sequence`, or several along a leading axis, from `jhmm.stack`."""

    steps: Steps
    length: Any = None  # the number of real steps, where the rest is padding


class Batch(Struct):
    """Many sequences packed for one model, from `jhmm.batch` or `jhmm.split`."""

    lanes: Lanes
    table_rows: Array | None  # [R], the row of the split table that each step came from
    use_jhmm_stack_for_vmap: Array  # a scalar, so that mapping over a batch fails, and with this name
    longest: int = static()
    ids: tuple[Hashable, ...] | None = static(default=None)
    single: bool = static(default=False)  # holds what was given as one sequence

    @property
    def lengths(self) -> Array:
        """The length of each sequence, [N]."""
        return self.lanes.lengths

    @property
    def weights(self) -> Array | None:
        """The weight of each sequence in training, [N], if any were given."""
        return self.lanes.weights

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, chosen: Any) -> "Sequence | Batch":
        """Return one sequence by its number, or for a slice, a mask or a list of numbers a batch of those."""
        from jhmm.data.subsets import subset  # which builds on this file

        return subset(self, chosen)

    def per_sequence(self, values: Array) -> Array:
        """Shape a result [N, ...] as the caller gave the data."""
        return values[0] if self.single else values

    def per_step(self, results: Any, skip: int = 0) -> Any:
        """Shape a pytree of results in slot order as the caller gave the data, without the first `skip` steps."""
        return jax.tree.map(lambda slots: self._shaped(slots, skip), results)

    def _shaped(self, slots: Array, skip: int) -> Any:
        if self.single:
            return take(slots, slice(skip, self.longest))
        if skip == 0:
            return Ragged(slots, self.lanes.offsets, self.lengths, self.table_rows, self.longest)
        lengths = (self.lengths - skip).clip(0)
        return Ragged(slots, self.lanes.offsets + skip, lengths, None, max(self.longest - skip, 0))

    def __repr__(self) -> str:
        return f"Batch(lengths={self.lengths})"


def observed_steps(lanes: Lanes) -> Array:
    """Return where anything was observed, [S, L]."""
    if lanes.inputs.scored is not None:
        return lanes.inputs.scored > 0
    channels = jax.tree.leaves(lanes.inputs.observations)
    return functools.reduce(jnp.logical_or, (~jnp.isnan(x).all(tuple(range(1, x.ndim - 1))) for x in channels))


def observations_per_sequence(lanes: Lanes) -> Array:
    """Return the number of steps at which anything was observed, [N]."""
    return lanes.totals(observed_steps(lanes).astype(jnp.int32), lanes.marks()).astype(float_dtype())
