"""What the families that are built around one other family share."""

from collections.abc import Iterator
from typing import ClassVar

from jax import Array

from jhmm.data.arrays import Place
from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission
from jhmm.emissions.predictive import Components, components_of, map_components
from jhmm.parameters.part import Field
from jhmm.struct import Tree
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

    def encode(self, x: Tree, place: Place | None) -> Tree:
        return self.inner.encode(x, place)

    def decode(self, draws: Tree) -> Tree:
        return self.inner.decode(draws)

    def read(self, steps: Steps) -> Tree:
        return self.inner.read(steps)

    def inner_rows(self, x: Tree) -> Tree:
        """Return what the wrapped emission reads, given what this one does."""
        return x

    def check(self, steps: Steps, place: Place) -> None:
        self.inner.check(steps, place)

    def invalid(self, x: Tree) -> Array:
        return self.inner.invalid(x)

    def observed(self, x: Tree) -> Array:
        return self.inner.observed(x)

    def coordinates(self, key: Array, x: Tree) -> Array:
        return self.inner.coordinates(key, x)

    def at_step(self, covariates: Tree) -> Tree:
        return components_of(self.inner, covariates)

    def mean(self) -> Tree:
        return map_components(Components.mean, self.at_step(None))


class StandIn(Wrapper):
    """What takes a family's place in an E-step, and does as it does unless a subclass says otherwise."""

    family: Emission
    wrapped = "family"

    @property
    def num_states(self) -> int:
        return self.family.num_states

    def fields(self) -> Iterator[tuple[str, Field]]:
        return self.family.fields()

    def log_density(self, x: Tree) -> Array:
        return self.family.log_density(x)

    def statistics(self, x: Tree, weights: Array) -> Tree:
        return self.family.statistics(x, weights)


class KeepingRows(StandIn):
    """For where Newton's method needs the rows and not the family's own sums."""

    def statistics(self, x: Tree, weights: Array) -> KeptRows:
        return KeptRows(x, weights)
