"""A whole model under conjugate priors: which part has which, and the prior that is meant."""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple, Self, TypeVar

import jax.numpy as jnp

from jhmm.emissions.autoregression import Autoregression
from jhmm.emissions.base import split_missing
from jhmm.emissions.diagonal import DiagonalGaussian, Normal
from jhmm.emissions.gaussian import Gaussian
from jhmm.emissions.glm import LinearRegression
from jhmm.emissions.least_squares import Scatter
from jhmm.emissions.log_normal import LogNormal
from jhmm.emissions.multinomial import Multinomial
from jhmm.emissions.poisson import Poisson
from jhmm.emissions.walking import rows_by_path
from jhmm.engine import Packed, Shards, summed
from jhmm.learning.conjugate.base import Conjugacy
from jhmm.learning.conjugate.counts import Chances, Multinomials, Rates, Tables
from jhmm.learning.conjugate.gaussians import Gaussians, LogNormals
from jhmm.learning.conjugate.regressions import Regressions
from jhmm.models.base import Generative, Statistics
from jhmm.parameters.part import Part
from jhmm.parameters.prior_reading import place_priors
from jhmm.parameters.priors import Prior
from jhmm.parameters.rules import Rules, joined
from jhmm.parameters.tables import ChanceTable, ProbabilityTable
from jhmm.struct import Tree

M = TypeVar("M", bound=Generative)
Priors = dict[str, Prior]
"""A prior, or a posterior, by the path of each part."""

CONJUGACIES: dict[type[Part], Callable[[Tree, Rules], Conjugacy]] = {
    ProbabilityTable: Tables,
    ChanceTable: Chances,
    Multinomial: Multinomials,
    Poisson: Rates,
    Normal: Gaussians,
    DiagonalGaussian: Gaussians,
    Gaussian: Gaussians,
    LogNormal: LogNormals,
    LinearRegression: Regressions,
    Autoregression: Regressions,
}
ELSEWHERE = "sample the posterior with BlackJAX, as examples/bayesian.py does"


def read_proper_priors(model: Generative, prior: object) -> Priors:
    """Return the priors that were given, by the path of each field."""
    placed = place_priors(model, prior, model.observed) if prior is not None else {}
    return {path: each.for_posterior(f"the prior on {path!r}") for path, each in placed.items()}


def conjugacy_of(part: Part, rules: Rules, path: str = "") -> Conjugacy:
    """Return what serves a part under its own rules, or refuse it by its path."""
    kind = next((CONJUGACIES[each] for each in type(part).__mro__ if each in CONJUGACIES), None)
    if kind is None:
        fields = [joined(path, name) for name in part.own_fields().values()]
        raise ValueError(f"{type(part).__name__} has no conjugate prior for {fields}. Freeze those, or {ELSEWHERE}.")
    found = kind(part, rules)
    for name in part.own_fields().values():
        if (pattern := rules.pattern(name)) is not None and not found.allows(name, pattern):
            raise ValueError(
                f"{joined(path, name)!r} has no conjugate prior with its entries tied or frozen in this way. Only "
                "scales and covariances can be tied, and a state's covariance, or its correlated means, frozen only "
                f"whole. Otherwise, {ELSEWHERE}."
            )
    return found


def _moments(path: str, packed: Packed, model: Generative, rules: Rules) -> Scatter:
    """Return the moments of each column that a family's default prior is scaled to."""
    x = rows_by_path(model.observer, model.observer.read(packed.rows()), model.observed)[path]
    values, seen = split_missing(Conjugates.of(model, rules).parts[path].columns(x).T)
    return Scatter.of(values[:, None], jnp.where(seen, packed.marks().spread(packed.weights)[None], 0))


class Conjugates(NamedTuple):
    """The parts of a model that are not frozen, by their paths."""

    model: Generative
    rules: Rules
    parts: dict[str, Conjugacy]

    @classmethod
    def of(cls, model: Generative, rules: Rules) -> Self:
        """Refuse a model with any parameter that is neither frozen nor has a conjugate prior."""
        if type(model).summarize is not Generative.summarize:
            raise ValueError(f"A {type(model).__name__} sums over more than its chain's states, so {ELSEWHERE}.")
        if linked := rules.linked_fields():
            raise ValueError(f"tie joins {sorted(linked[0])}, which then have no conjugate prior; {ELSEWHERE}.")
        parts = {
            path: conjugacy_of(part, rules.of(path), path)
            for path, part in model.walk()
            if any(rules.trains(joined(path, name)) for name in part.own_fields().values())
        }
        return cls(model, rules, parts)

    def prior(self, given: Priors, data: Packed | Shards) -> Priors:
        """Return the priors that `read_proper_priors` gave, and defaults for the other parts."""
        found = {}
        for path, each in self.parts.items():
            moments = functools.partial(summed, functools.partial(_moments, path), data, self.model, self.rules)
            last = joined(path, list(each.part.own_fields().values())[-1])
            found[path] = each.written_out(given[last] if last in given else each.default(moments))
        return found

    def posterior(self, prior: Priors, statistics: Statistics) -> Priors:
        """Return the distributions after the steps that some statistics stand for."""
        problems = self.model.problems(statistics)
        for path, each in self.parts.items():
            if path not in problems or problems[path].objective is not None:
                raise ValueError(
                    f"The {type(each.part).__name__} at {path!r} has no conjugate prior in this model, as another "
                    "part depends on it, such as a Stationary initial or a Regression. Freeze it, change that part, "
                    f"or {ELSEWHERE}."
                )
        return {path: each.posterior(prior[path], problems[path].statistics) for path, each in self.parts.items()}


def with_parts(model: M, parts: Mapping[str, Part]) -> M:
    """Return the model with the values of some parts, by their paths."""
    values = {joined(path, name): field.value for path, part in parts.items() for name, field in part.fields()}
    return model.with_fields(values)
