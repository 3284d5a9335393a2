"""Maps from unconstrained numbers, in a field's own shape, onto each kind of parameter.

Each is built around a current value, which zeros map to, and a unit of change means about as much for
every parameter, whatever the scale of the data.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.numerics import Mask, cholesky, diagonal, einsum, limits, safe_divide, safe_log
from jhmm.parameters.rules import joined
from jhmm.struct import Struct, Tree, static


class Constraint(Struct, abc.ABC):
    """The values that one field may take, near `current`."""

    current: Array
    movable: Mask | None = dataclasses.field(default=None, kw_only=True)  # the entries that are not frozen, if not all
    idle: Mask | None = dataclasses.field(default=None, kw_only=True)  # entries that the structure makes no use of

    least_change: ClassVar[float] = -np.inf  # in one M-step

    @abc.abstractmethod
    def value(self, free: Array) -> Array:
        """Return the field's value. `free` is 0 at every entry that is not movable."""

    def linked(self, values: Array) -> Array:
        """Return each entry on the scale of its prior and its interval: as it is, its logarithm or its logit."""
        return values

    def unlinked(self, values: Array) -> Array:
        """Undo `linked`."""
        return values

    def shifted(self, values: Array, change: Array) -> Array:
        """Return values moved on the scale of `linked`, as covariates and random effects move them."""
        return self.unlinked(self.linked(values) + change)

    def typical_shift(self) -> Array:
        """Return, for each entry, a shift that matters about as much as a change of 1 in an unconstrained number."""
        return jnp.ones(self.current.shape)

    def shiftable(self) -> Array:
        """Return the entries on which a shift has any effect."""
        return self.estimated() & ~self.pinned()

    def change_from(self, earlier: Array) -> Array:
        """Return the unconstrained numbers that go on from `current` about as far as it lies from `earlier`."""
        return self.linked(self.current) - self.linked(earlier)

    def for_small_steps(self) -> "Constraint":
        """Return the constraint that `change_from` serves."""
        return self

    def pinned(self) -> Array:
        """Return the entries that lie on a boundary, which no trainer leaves."""
        return jnp.isinf(self.linked(self.current))

    def estimated(self) -> Array:
        """Return the entries that are parameters, also where the estimate is on a boundary."""
        found = jnp.ones(self.current.shape, bool)
        found = found if self.movable is None else found & self.movable
        return found if self.idle is None else found & ~self.idle

    def count(self, shares: Array) -> Array:
        """Return the degrees of freedom, given each entry's share of a parameter: 0, 1, or less where it is tied."""
        return shares.sum()

    def independent(self) -> Array:
        """Return the entries whose unconstrained numbers are enough to reach every value."""
        return self.estimated()

    def restricted(self, movable: np.ndarray | None, is_tied: bool) -> "Constraint":
        """Return the constraint under which only some entries move, and some may be tied one by one."""
        return self.replace_unchecked(movable=movable)


class Real(Constraint):
    """Any number, moving in steps of `unit`. One that is infinite stays so, and is no parameter."""

    unit: Array | float = 1.0

    def value(self, free: Array) -> Array:
        return self.current + self.unit * free

    def typical_shift(self) -> Array:
        return jnp.broadcast_to(self.unit, self.current.shape)

    def change_from(self, earlier: Array) -> Array:
        return (self.current - earlier) / self.unit

    def estimated(self) -> Array:
        return super().estimated() & ~self.pinned()


class Scaling(NamedTuple):
    """Where P covariates lie, and how widely."""

    centres: Array
    spreads: Array

    @classmethod
    def of(cls, covariates: Array, weights: Array | None = None) -> Self:
        """Return the scaling of rows [n, P], with weights [n]."""
        weights = jnp.ones(len(covariates)) if weights is None else weights
        shares, columns = safe_divide(weights, weights.sum())[None], covariates.T
        centres = (shares * columns).sum(1)
        return cls(centres, jnp.sqrt((shares * (columns - centres[:, None]) ** 2).sum(1)))


class Pairing(NamedTuple):
    """The paths of some weights and of their intercepts, from the part that holds both."""

    weights: str = "weights"
    intercepts: str = "intercepts"

    def intercepts_of(self, path: str) -> str:
        """Return the whole path of the intercepts, given that of the weights."""
        return joined(path.removesuffix(self.weights).removesuffix("."), self.intercepts)


class Slopes(Real):
    """Weights on covariates, whose scale only the data show."""

    select: Callable[[Tree], Array] | None = None  # a `jax.tree_util.Partial` from all covariates to these, [n, P]
    centres: Array | None = None  # the covariates at which a change of slope leaves the predictor as it is
    pairing: Pairing = static(default=Pairing())
    axes: tuple[int, ...] = static(default=(-1,))  # which run over the covariates

    def scaled(self, scaling: Scaling, centred: bool) -> Self:
        """Return the constraint in units that suit the covariates."""
        centres, spreads = jax.lax.stop_gradient(scaling)
        varies = centred & (spreads > 16 * limits().eps * abs(centres))
        sizes = jnp.where(varies, spreads, jnp.hypot(centres, spreads))
        shape = [size if axis - self.current.ndim in self.axes else 1 for axis, size in enumerate(self.current.shape)]
        return self.replace_unchecked(
            unit=self.unit / jnp.where(sizes > 0, sizes, 1).reshape(shape),
            centres=jnp.where(varies, centres, 0).reshape(shape) if centred else None,
        )

    def at_centre(self, change: Array) -> Array:
        """Return by how much a change of the weights moves the predictors at `centres`."""
        assert self.centres is not None
        return (change * self.centres).sum(self.axes)


class Positive(Constraint):
    """Positive numbers. A zero stays zero."""

    least_change = -10.0  # a scale on repeated values would shrink until its derivatives overflowed

    def value(self, free: Array) -> Array:
        return self.shifted(self.current, free)

    def shifted(self, values: Array, change: Array) -> Array:
        return values * jnp.exp(change)

    def linked(self, values: Array) -> Array:
        return safe_log(values)

    def unlinked(self, values: Array) -> Array:
        return jnp.exp(values)


class Probability(Constraint):
    """Numbers from 0 to 1. One at either end stays there."""

    def value(self, free: Array) -> Array:
        moved = self.shifted(self.current, free)
        return moved if self.movable is None else jnp.where(self.movable, moved, self.current)

    def linked(self, values: Array) -> Array:
        return safe_log(values) - safe_log(1 - values)

    def unlinked(self, values: Array) -> Array:
        return jax.nn.sigmoid(values)


class Simplex(Probability):
    """Distributions along the last axis. A zero stays zero, and what is frozen leaves the rest of its row to share."""

    def totals(self, values: Array) -> Array:
        """Give each entry the sum over its distribution."""
        return values.sum(-1, keepdims=True)

    def softmax(self, logits: Array) -> Array:
        """Turn logits into distributions."""
        return jax.nn.softmax(logits, axis=-1)

    def shifted(self, values: Array, change: Array) -> Array:
        return self.softmax(safe_log(values) + change)

    def value(self, free: Array) -> Array:
        if self.movable is None:
            return self.shifted(self.current, free)
        own = jnp.where(self.movable, self.current, 0)
        left = self.totals(own)
        return jnp.where(self.movable, left * self.softmax(jnp.where(left > 0, safe_log(own) + free, 0)), self.current)

    def change_from(self, earlier: Array) -> Array:
        return jnp.log(self.current / earlier)

    def count(self, shares: Array) -> Array:
        return shares.sum() - jnp.any(shares > 0, -1).sum()

    def independent(self) -> Array:
        """A softmax has one number too many, so the largest entry of each row is held."""
        largest = jnp.where(self.estimated(), self.current, -1).argmax(-1)
        return self.estimated() & ~jax.nn.one_hot(largest, self.current.shape[-1], dtype=bool)


class Covariance(Constraint):
    """Symmetric positive definite matrices [..., D, D]. The lower triangle holds the parameters."""

    least_change = -10.0

    def _on_diagonal(self) -> np.ndarray:
        return np.broadcast_to(np.eye(self.current.shape[-1], dtype=bool), self.current.shape)

    def value(self, free: Array) -> Array:
        factor = einsum("...ij,...jl->...il", cholesky(self.current), self.unlinked(jnp.tril(free)))
        moved = einsum("...ij,...lj->...il", factor, factor)
        return moved if self.movable is None else jnp.where(self.movable, moved, self.current)

    def linked(self, values: Array) -> Array:
        return jnp.where(self._on_diagonal(), safe_log(jnp.where(self._on_diagonal(), values, 1)), values)

    def unlinked(self, values: Array) -> Array:
        return jnp.where(self._on_diagonal(), jnp.exp(jnp.where(self._on_diagonal(), values, 0)), values)

    def shifted(self, values: Array, change: Array) -> Array:
        """Return M S M^T for a triangular M, whose diagonal moves the log variances and leaves the correlations."""
        mixing = self.unlinked(jnp.where(self._on_diagonal(), change / 2, jnp.tril(change)))
        return einsum("...ij,...jl,...ml->...im", mixing, values, mixing)

    def typical_shift(self) -> Array:
        scales = jnp.sqrt(diagonal(self.current))
        return scales[..., None] / scales[..., None, :]

    def shiftable(self) -> Array:
        return self.independent()

    def count(self, shares: Array) -> Array:
        """Ties hold on both sides of the diagonal, so a group has the same share of each triangle."""
        return jnp.where(self._on_diagonal(), shares, shares / 2).sum()

    def independent(self) -> Array:
        return jnp.tril(self.estimated())

    def for_small_steps(self) -> Constraint:
        return _CovarianceNearby(self.current, movable=self.movable)

    def restricted(self, movable: np.ndarray | None, is_tied: bool) -> Constraint:
        in_part = movable is not None and np.any(movable != movable[..., :1, :1])
        return (_CovarianceByEntry if in_part or is_tied else Covariance)(self.current, movable=movable)


class _CovarianceByEntry(Covariance):
    """Each entry moves by itself. A step that leaves the definite matrices gives NaN, and is not taken."""

    def _units(self) -> Array:
        scales = jnp.sqrt(diagonal(self.current))
        return 0.3 * scales[..., None] * scales[..., None, :]

    def value(self, free: Array) -> Array:
        below = jnp.tril(free, -1)
        return jnp.where(
            self._on_diagonal(), self.current * jnp.exp(free), self.current + self._units() * (below + below.mT)
        )


class _CovarianceNearby(_CovarianceByEntry):
    """A step that would halve a variance, in any direction and any of the matrices, is not taken."""

    def value(self, free: Array) -> Array:
        moved = super().value(free)
        return jnp.where(jnp.isnan(cholesky(moved - self.current / 2)).any(), self.current, moved)

    def change_from(self, earlier: Array) -> Array:
        change = self.current - earlier
        return jnp.where(self._on_diagonal(), jnp.log1p(change / self.current), change / self._units())
