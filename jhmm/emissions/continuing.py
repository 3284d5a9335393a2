"""Make the families that look back draw from given earlier values, in place of their own start."""

from collections.abc import Mapping
from typing import Self

from jax import Array

from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission
from jhmm.emissions.recurrence import Restart
from jhmm.emissions.walking import map_families
from jhmm.emissions.wrapper import StandIn
from jhmm.parameters.constraints import Constraint
from jhmm.parameters.rules import Rules
from jhmm.struct import Tree


class _Continuing(StandIn):
    """Its fields keep their paths, so that a `Regression` around it can still set them."""

    family: Tree  # whose `sample` takes a `Restart`
    restart: Restart

    def constraints(self, rules: Rules) -> dict[str, Constraint]:
        return self.family.constraints(rules)

    def with_fields(self, values: Mapping[str, Array]) -> Self:
        return self.replace_unchecked(family=self.family.with_fields(values))

    def sample(self, key: Array, states: Array, covariates: Tree = None) -> Array:
        return self.family.sample(key, states, covariates, self.restart)


def continuing(emission: Emission, restarts: Tree) -> Emission:
    """Return an emission to draw one sequence from, given a `Restart` for each channel that looks back."""

    def of(family: Emission, own: Steps) -> Emission:
        return family if own.observations is None else _Continuing.unchecked(family=family, restart=own.observations)

    return emission if restarts is None else map_families(of, emission, Steps(restarts))
