"""What the families that are built around one other family share."""

from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from jhmm.data.arrays import Place
from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission, as_observations
from jhmm.parameters.composite import Composite
from jhmm.parameters.part import Rules


class Wrapper(Composite, Emission):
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

    def check(self, steps: Steps, place: Place) -> None:
        self.inner.check(steps, place)

    def for_data(self, steps: Steps) -> Self:
        return self.replace_unchecked(**{self.wrapped: self.inner.for_data(steps)})

    def as_lags(self, steps: Steps | None) -> Any:
        return self.inner.as_lags(steps)

    def invalid(self, x: Any) -> Array:
        return self.inner.invalid(x)

    def observed(self, x: Any) -> Array:
        return self.inner.observed(x)

    def coordinates(self, key: Array, x: Any) -> Array:
        return self.inner.coordinates(key, x)

    def restate(self, statistics: Any, other: Self) -> Any:
        return statistics | {self.wrapped: self.inner.restate(statistics[self.wrapped], other.inner)}

    def collapsed(self, statistics: Any, rules: Rules, x: Any) -> Array:
        return self.inner.collapsed(statistics[self.wrapped], rules.of(self.wrapped), x)

    def mean(self) -> Any:
        return as_observations(self.expected(jnp.eye(self.num_states), Steps(None)))
