"""Weights by which covariates move one field of another part."""

from collections.abc import Iterator

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jhmm.data.factors import GivenFactors
from jhmm.numerics import einsum, limits
from jhmm.parameters.constraints import Constraint, Covariance, Pairing, Probability, Real, Simplex, Slopes
from jhmm.parameters.fields import KINDS, Declared, parameter
from jhmm.parameters.linear import Sloped
from jhmm.parameters.part import Field
from jhmm.struct import static

STRONG_EFFECT = 4.0  # on a logarithm or a logit, from one end of a covariate to the other


class FieldWeights(Sloped):
    """`weights` [*field, P] on the field at `path` of a family. Its holder keeps them in a dict beside that `base`."""

    weights: Array = parameter("real", 0, axes=None)
    path: str = static()
    target: Declared = static()  # what the family declares of that field
    tied: bool = static(default=False)  # whether the family has one value of it for all states
    columns: tuple[str, ...] | None = static(default=None)
    factors: GivenFactors = static(default=None)

    @classmethod
    def title(cls) -> str:
        return "Regression"

    @property
    def pairing(self) -> Pairing:
        return Pairing(f"weights.{self.path}", f"base.{self.path}")

    def own_fields(self) -> dict[str, str]:
        return {"weights": ""}

    def fields(self) -> Iterator[tuple[str, Field]]:
        count = self.weights.ndim - 1
        axes = ("",) * count if self.target.axes is None else self.target.axes_of(count)
        yield "", Field(self, "weights", Declared("real", KINDS["real"], (*axes, "P"), self.tied), self.weights)

    def fixed_entries(self) -> dict[str, np.ndarray]:
        """A distribution's first outcome is the reference, and a covariance has weights only in its lower triangle."""
        fixed, constraint = np.zeros(self.weights.shape[:-1], bool), self.target.kind.constraint
        if issubclass(constraint, Simplex):
            fixed[..., 0] = True
        elif issubclass(constraint, Covariance):
            fixed = np.triu(~fixed, 1)
        return {"": np.broadcast_to(fixed[..., None], self.weights.shape)}

    def slopes(self, constraint: Constraint) -> Slopes:
        """Return the constraint of the weights, given that of the field."""
        acts = constraint.shiftable()
        if isinstance(constraint, Simplex):  # where the first outcome is impossible, the next is the reference
            acts &= jnp.cumsum(acts, -1) > 1
        unit, select = jnp.where(acts, constraint.typical_shift(), 0), Partial(type(self).select, self)
        return Slopes(self.weights, unit[..., None], select, pairing=self.pairing, idle=~acts[..., None])

    def require_held(self, covariates: np.ndarray) -> None:
        """Refuse to be fitted to covariates [n, P] so far from 0 that the field's value there may be out of range."""
        constraint = self.target.kind.constraint
        if issubclass(constraint, Real):
            return
        room = -np.log(limits().eps if constraint is Probability else limits().tiny)
        low, high = covariates.min(0), covariates.max(0)
        for column in np.flatnonzero((high > low) & (STRONG_EFFECT * np.maximum(low, -high) > room * (high - low))):
            raise ValueError(
                f"covariates, column {self.columns[column] if self.columns else int(column)!r}, runs from "
                f"{low[column]:.6g} to {high[column]:.6g}, but a Regression holds {self.path} where it is 0, which may "
                f"be beyond the range of {limits().dtype}. Subtract a typical value, such as its mean."
            )

    def shifts(self, covariates: Array) -> Array:
        """Return how far its own covariates [n, P] move the field, [*field, n]."""
        return einsum("...p,np->...n", self.weights, covariates)
