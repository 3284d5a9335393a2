"""What all parts that are linear in covariates share."""

import abc
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jhmm.data.arrays import Place, name_step, to_float
from jhmm.data.channels import is_one_row, one_row, to_covariates
from jhmm.data.containers import Steps
from jhmm.data.covariates import names_of, read_names, refuse_missing, select_covariates
from jhmm.data.factors import Design, Indicators, choose_design, encode_covariates, expand, read_factors
from jhmm.data.levels import has_levels
from jhmm.numerics import Mask, cholesky, einsum, limits, safe_divide
from jhmm.parameters.constraints import Constraint, Pairing, Real, Scaling, Slopes
from jhmm.parameters.part import Part
from jhmm.parameters.rules import Rules
from jhmm.struct import Tree


class ReadsCovariates(Part):
    """A part that reads some covariates."""

    @property
    @abc.abstractmethod
    def design(self) -> Design | None:
        """What it reads, or None if this instance reads none."""

    @abc.abstractmethod
    def select(self, covariates: Any) -> Any:
        """Return its own covariates, [n, P]."""

    def check_covariates(self, steps: Steps, place: Place) -> None:
        """Refuse covariates that are absent, of the wrong shape, or have a gap."""
        names = self.design and self.design.columns
        refuse_missing(self.select(steps.covariates), names or names_of(steps.covariates), place)


class OnCovariates(ReadsCovariates):
    """A part with `weights` [..., P] on the covariates named in `columns`, or else on all, by position.

    `factors` holds the levels of each text or categorical covariate, whose indicators are columns such as `site[b]`.
    """

    if TYPE_CHECKING:  # each subclass declares them, in the order of its own constructor
        weights: Array
        columns: Any
        factors: Any
    options: ClassVar[tuple[str, ...]] = ("columns",)

    def __post_init__(self) -> None:
        """A factor's name stands for its indicators."""
        super().__post_init__()
        known, names = read_factors(self.factors), read_names(self.columns, None, "columns")
        if known is not None:
            names = expand(names or dict(known), known)
            if unused := [name for name, _ in known if not set(expand([name], known)) & set(names)]:
                raise ValueError(f"factors has {unused[0]!r}, but columns lacks it, or it has only one level.")
        self._assign(columns=read_names(names, self.weights.shape[-1], "columns"), factors=known)

    @classmethod
    def title(cls) -> str:
        """Return what errors call it."""
        return cls.__name__

    @classmethod
    def template(cls, steps: Steps, num_states: int, columns: Any = None, **options: Any) -> Self:
        design, size = cls.choose_columns(steps, columns)
        return cls.of_sizes({"K": num_states, "P": size}, **design._asdict(), **options)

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
        return design, select_covariates(covariates, design.columns, None, cls.title()).shape[1]

    @property
    def design(self) -> Design:
        """What it reads."""
        return Design(self.columns, self.factors)

    def select(self, covariates: Any) -> Any:
        """Return its own covariates, [n, P]."""
        return select_covariates(covariates, self.columns, self.weights.shape[-1], self.title())

    def read_rows(self, covariates: Tree) -> tuple[Array, bool]:
        """Check a user's covariates, and return its own, [T, P], with whether they were given as one row."""
        single = is_one_row(covariates, self.weights.shape[-1])
        given = to_covariates(one_row(covariates, "covariates") if single else covariates, "covariates")
        given = encode_covariates(given, [self.design], name_step)
        self.check_covariates(Steps(None, None, given), name_step)
        return to_float(self.select(given)), single

    def named_after(self, steps: Steps) -> Self:
        names, part = names_of(steps.covariates), self
        if self.columns is None and names is not None and len(names) == self.weights.shape[-1]:
            part = self.replace_unchecked(columns=names)
        if part.factors is not None or not isinstance(steps.covariates, Indicators):
            return part
        seen = steps.covariates.factors
        own = tuple(factor for factor in seen if set(expand(factor[:1], seen)) & set(part.columns or ()))
        return part.replace_unchecked(factors=own or None)


def covariate_readers(part: Part) -> list[ReadsCovariates]:
    """Return the parts, of a model or of any other part, that read covariates."""
    return [each for _, each in part.walk() if isinstance(each, ReadsCovariates) and each.design is not None]


class Sloped(OnCovariates):
    """A part whose weights are slopes: times the covariates, they add to some intercepts."""

    @property
    def pairing(self) -> Pairing:
        """Where those intercepts are."""
        return Pairing()

    def require_held(self, covariates: np.ndarray) -> None:
        """Refuse covariates [n, P] so far from 0 that the intercepts could overflow. Real intercepts never do."""


class Linear(Sloped):
    """A part with the linear predictors `intercepts` [...] plus `weights` [..., P] times the covariates."""

    if TYPE_CHECKING:
        intercepts: Array

    def predictors(self, covariates: Array) -> Array:
        """Return the linear predictors, [..., n], at its own covariates [n, P]."""
        return einsum("...p,np->...n", self.weights, covariates) + self.intercepts[..., None]

    def changes(self, covariates: Array, scaling: Scaling) -> tuple[Array, Array]:
        """Return zeros, [..., P + 1], and a design, [n, P + 1], whose product has the predictors' derivatives.

        The design is centred, so that sums of its squares do not cancel.
        """
        centres, covariates = jax.lax.stop_gradient((scaling.centres, covariates))
        weights, intercepts = (
            jnp.where(jnp.isinf(each), 0, each - jax.lax.stop_gradient(each))
            for each in (self.weights, self.intercepts)
        )
        changes = jnp.concatenate([weights, (intercepts + einsum("...p,p->...", weights, centres))[..., None]], -1)
        return changes, jnp.pad(covariates - centres[None], ((0, 0), (0, 1)), constant_values=1)

    def own_constraints(self, rules: Rules) -> dict[str, Constraint]:
        found = super().own_constraints(rules)
        unit = jnp.broadcast_to(cast(Real, found["intercepts"]).unit, self.intercepts.shape)
        return found | {"weights": Slopes(self.weights, unit[..., None], Partial(type(self).select, self))}


def sum_of_changes(changes: Array, design: Array, factors: Array) -> Array:
    """Return the sum of `Linear.changes` over all predictors and rows, times factors [..., n] that are constant."""
    return jnp.sum(changes * einsum("...n,np->...p", jax.lax.stop_gradient(factors), design))


def sum_of_squared_changes(changes: Array, design: Array, factors: Array) -> Array:
    """As `sum_of_changes`, for their squares. One matrix product goes over the rows, whatever derivatives are taken."""
    squares = _weighted_squares(design, jax.lax.stop_gradient(factors).reshape(-1, len(design)))
    changes = changes.reshape(-1, design.shape[1])
    return jnp.sum(changes[..., None] * squares * changes[:, None])


def _weighted_squares(design: Array, factors: Array) -> Array:
    """Return the sums, [M, Q, Q], of the outer products of rows [n, Q] times factors [M, n]."""
    (count, width), size = design.shape, len(factors)
    if size < width:
        return einsum("mpn,nq->mpq", factors[:, None] * design.T[None], design)
    products = (design[..., None] * design[:, None]).reshape(count, width * width)
    return einsum("mn,np->mp", factors, products).reshape(size, width, width)


def runs_to_infinity(coefficients: Array, free: Mask, covariates: Array, information: Array, mass: Array) -> Array:
    """Return which of M predictors have large weights about which the data say nothing, as under separation.

    Args:
        coefficients: The weights on `covariates` [n, P] and then the intercept, [M, P + 1].
        free: The weights that are neither frozen nor under a prior, [M, P].
        information: Each row's Fisher information about each predictor, [M, n].
        mass: The weight of each row, [n].
    """
    seen = mass[:, None] > 0
    low, high = covariates.min(0, where=seen, initial=jnp.inf), covariates.max(0, where=seen, initial=-jnp.inf)
    centres, halves, weights = (low + high) / 2, (high - low) / 2, coefficients[:, :-1]
    design = jnp.pad(safe_divide(covariates - centres[None], halves[None]), ((0, 0), (0, 1)), constant_values=1)
    at_centre = coefficients[:, -1] + einsum("mp,p->m", weights, centres)
    scaled = jnp.concatenate([jnp.where(free, weights * halves[None], 0), at_centre[:, None]], 1)
    held = jnp.pad(~jnp.broadcast_to(free, weights.shape), ((0, 0), (0, 1)))
    curvatures = _weighted_squares(design, information)

    # A very weak prior takes off the coefficients just what the data do not support.
    rounding = 16 * limits().eps * mass.sum()
    weak = jnp.maximum(1e-3, rounding)
    factors = cholesky(curvatures + jnp.where(held, mass.sum(), weak)[..., None] * jnp.eye(design.shape[1])[None])
    loose = jax.scipy.linalg.cho_solve((factors, True), weak * scaled[..., None])[..., 0]
    # An outlier can make a sound weight look large, so the data must also fail to tell that part from 0.
    along = loose * safe_divide((loose * scaled).sum(1), (loose * loose).sum(1))[:, None]
    evidence = jnp.sum(information * einsum("mp,np->mn", along, design) ** 2, 1)
    return (abs(loose[:, :-1]).max(1) > 2.5) & (evidence < jnp.maximum(1, 20 * rounding))
