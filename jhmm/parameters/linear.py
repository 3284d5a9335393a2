"""What all parts that are linear in covariates share."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jhmm.data.arrays import Place
from jhmm.data.containers import Steps
from jhmm.data.covariates import names_of, read_names, refuse_missing, select_covariates
from jhmm.data.factors import Design, Factors, GivenFactors, Indicators, choose_design, expand, read_factors
from jhmm.data.levels import has_levels
from jhmm.numerics import einsum, limits, safe_divide
from jhmm.parameters.checks import stored
from jhmm.parameters.constraints import Constraint, Real, Slopes
from jhmm.parameters.newton import ascend
from jhmm.parameters.part import Part, Rules
from jhmm.struct import static


class OnCovariates(Part):
    """A part with `weights` [..., P] on the covariates named in `columns`, or else on all, by position.

    `factors` holds the levels of each text or categorical covariate, whose indicators are columns such as `site[b]`.
    """

    weights: Array
    columns: tuple[str, ...] | None = static(default=None, kw_only=True)
    factors: Factors | None = static(default=None, kw_only=True)

    @classmethod
    def choose_columns(cls, steps: Steps, columns: Any) -> tuple[Design, int]:
        """Return the names, if any, and the number of the covariates to fit on."""
        design, covariates = Design(read_names(columns, None, "columns"), None), steps.covariates
        if has_levels(covariates):
            design = choose_design(covariates, design.columns, fitting=True)
            return design, len(design.columns or ())
        if design.columns is not None and covariates is not None and names_of(covariates) is None:
            raise ValueError("columns= picks covariates by name, but they have none; pass a dict or a table.")
        design = Design(design.columns or names_of(covariates), None)
        return design, select_covariates(covariates, design.columns, None, cls.__name__).shape[1]

    def assign_design(self, columns: Any, factors: GivenFactors) -> None:
        """Store the names of the covariates, after the weights. A factor's name stands for its indicators."""
        known, names = read_factors(factors), read_names(columns, None, "columns")
        if known is not None:
            names = expand(names or dict(known), known)
            if unused := [name for name, _ in known if not set(expand([name], known)) & set(names)]:
                raise ValueError(f"factors has {unused[0]!r}, but columns lacks it, or it has only one level.")
        self._assign(columns=read_names(names, self.weights.shape[-1], "columns"), factors=known)

    @property
    def design(self) -> Design:
        """What it reads."""
        return Design(self.columns, self.factors)

    def select(self, covariates: Any) -> Any:
        """Return its own covariates, [n, P]."""
        return select_covariates(covariates, self.columns, self.weights.shape[-1], type(self).__name__)

    def check_covariates(self, steps: Steps, place: Place) -> None:
        """Refuse covariates that are absent, of the wrong shape, or have a gap."""
        refuse_missing(self.select(steps.covariates), self.columns or names_of(steps.covariates), place)

    def named_after(self, steps: Steps) -> Self:
        names, part = names_of(steps.covariates), self
        if self.columns is None and names is not None and len(names) == self.weights.shape[-1]:
            part = self.replace_unchecked(columns=names)
        if part.factors is not None or not isinstance(steps.covariates, Indicators):
            return part
        seen = steps.covariates.factors
        own = tuple(factor for factor in seen if set(expand(factor[:1], seen)) & set(part.columns or ()))
        return part.replace_unchecked(factors=own or None)


def covariate_readers(part: Part) -> list[OnCovariates]:
    """Return the parts, of a model or of any other part, that read covariates."""
    nodes = jax.tree.leaves(part, lambda node: isinstance(node, OnCovariates))
    return [node for node in nodes if isinstance(node, OnCovariates)]


class Linear(OnCovariates):
    """A part with the linear predictors `intercepts` [...] plus `weights` [..., P] times the covariates."""

    intercepts: Array

    def assign_coefficients(self, weights: Any, intercepts: Any, columns: Any, factors: GivenFactors) -> None:
        """Store values that have been read, if their shapes agree."""
        if weights.shape[:-1] != intercepts.shape:
            raise ValueError(f"weights has shape {weights.shape} and intercepts {intercepts.shape}; they must agree.")
        self._assign(weights=stored(weights), intercepts=stored(intercepts))
        self.assign_design(columns, factors)

    def predictors(self, covariates: Array) -> Array:
        """Return the linear predictors, [..., n], at its own covariates [n, P]."""
        return einsum("...p,np->...n", self.weights, covariates) + self.intercepts[..., None]

    def coefficient_constraints(self, unit: Array, movable: Any = None) -> dict[str, Constraint]:
        """Return the constraints of both fields, for predictors that move in steps of `unit`, shaped as they are."""
        by_covariate = None if movable is None else movable[..., None]
        return {
            "weights": Slopes(self.weights, unit[..., None], by_covariate, Partial(type(self).select, self)),
            "intercepts": Real(self.intercepts, unit, movable),
        }


def ascend_predictors(
    terms: Callable[[Array], Array], counts: Array, predictors: Array, covariates: Array, movable: Any, rules: Rules
) -> tuple[Array, Array]:
    """Return the changes of weights [M, P] and intercepts [M] that maximise `sum(counts * terms(predictors))`.

    `predictors` and `counts` are [M, n], and only the predictors that are `movable`, [M], change. The search
    runs on standardised covariates, so their units and origins do not matter.
    """
    mass = counts.sum(0)[:, None]
    shares = safe_divide(mass, mass.sum())
    centre = (shares * covariates).sum(0, keepdims=True) * ("intercepts" not in rules.frozen)
    spread = jnp.sqrt((shares * (covariates - centre) ** 2).sum(0, keepdims=True))
    unit = jnp.where(spread > 16 * limits().eps * abs(centre), safe_divide(jnp.ones(()), spread), 0)
    unit *= "weights" not in rules.frozen
    constant = jnp.full((len(covariates), 1), float("intercepts" not in rules.frozen))
    design = jnp.concatenate([(covariates - centre) * unit, constant], 1)

    def at(change: Array) -> Array:
        return terms(predictors + einsum("mp,np->mn", change * movable[:, None], design))

    change = ascend(at, counts, jnp.zeros((len(predictors), design.shape[1]))) * movable[:, None]
    slopes = change[:, :-1] * unit
    return slopes, change[:, -1] - (slopes * centre).sum(1)
