"""What the families that are built around one other family share."""

from collections.abc import Iterator
from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array

from jhmm.data.arrays import Place
from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission, as_observations
from jhmm.parameters.part import Field
from jhmm.summaries import KeptRows


class Wrapper(Emission):
    """A family that reads its data through the emission in the field `wrapped`."""

    wrapped: ClassVar[str]

    @property
    def inner(self) -> Emission:
        """The wrapped emission."""
        return getattr(self, self.wrapped)

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.inner.event_shape

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        return self.inner.feature_names

    @property
    def is_discrete(self) -> bool:  # type: ignore[override]
        return self.inner.is_discrete

    def encode(self, x: Any, place: Place | None) -> Any:
        return self.inner.encode(x, place)

    def decode(self, draws: Any) -> Any:
        return self.inner.decode(draws)

    def read(self, steps: Steps) -> Any:
        return self.inner.read(steps)

    def inner_rows(self, x: Any) -> Any:
        """Return what the wrapped emission reads, given what this one does."""
        return x

    def check(self, steps: Steps, place: Place) -> None:
        self.inner.check(steps, place)

    def invalid(self, x: Any) -> Array:
        return self.inner.invalid(x)

    def observed(self, x: Any) -> Array:
        return self.inner.observed(x)

    def coordinates(self, key: Array, x: Any) -> Array:
        return self.inner.coordinates(key, x)

    def mean(self) -> Any:
        return as_observations(self.expected(jnp.eye(self.num_states), Steps(None)))


class StandIn(Wrapper):
    """What takes a family's place in an E-step, and does as it does unless a subclass says otherwise."""

    family: Emission
    wrapped = "family"

    @property
    def num_states(self) -> int:
        return self.family.num_states

    def fields(self) -> Iterator[tuple[str, Field]]:
        return self.family.fields()

    def log_density(self, x: Any) -> Array:
        return self.family.log_density(x)

    def statistics(self, x: Any, weights: Array) -> Any:
        return self.family.statistics(x, weights)


class KeepingRows(StandIn):
    """For where Newton's method needs the rows and not the family's own sums."""

    def statistics(self, x: Any, weights: Array) -> KeptRows:
        return KeptRows(x, weights)
