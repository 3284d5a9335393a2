"""Maps from unconstrained numbers onto each kind of parameter.

Each is built around a current value, which zeros map to, and a unit of change means about as much for
every parameter, whatever the scale of the data.
"""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.numerics import cholesky, einsum, safe_log
from jhmm.struct import Struct, static


class Constraint(Struct, abc.ABC):
    """The values that one field may take, near `current`."""

    current: Array

    @abc.abstractmethod
    def value(self, free: Array) -> Array:
        """Return the field's value."""

    def shape(self) -> tuple[int, ...]:
        """Return the shape of the unconstrained numbers."""
        return self.current.shape

    def count(self) -> int:
        """Return the degrees of freedom."""
        return int(np.prod(self.shape()))

    def for_covariates(self, covariates: Any) -> "Constraint":
        """Return the constraint with units that suit some rows of the data's covariates."""
        return self


class Real(Constraint):
    """Any number, moving in steps of `unit`."""

    unit: Array
    movable: Any = None  # the entries that are parameters, if not all

    def value(self, free: Array) -> Array:
        return self.current + self.unit * (free if self.movable is None else self.movable * free)

    def count(self) -> int:
        return self.current.size if self.movable is None else np.broadcast_to(self.movable, self.shape()).sum()


class Slopes(Real):
    """Weights [..., P] on covariates, whose scale only the data show."""

    select: Any = None  # a `jax.tree_util.Partial` from all covariates to these, [n, P]

    def for_covariates(self, covariates: Any) -> Constraint:
        sizes = jnp.sqrt(jnp.mean(self.select(covariates) ** 2, 0))
        return self.replace(
            unit=self.unit / jnp.where(sizes > 0, sizes, 1).reshape((1,) * (self.unit.ndim - 1) + (-1,))
        )


class Positive(Constraint):
    """Positive numbers, the same for all states if `tied`. A zero stays zero."""

    tied: bool = static(default=False)

    def shape(self) -> tuple[int, ...]:
        return (1, *self.current.shape[1:]) if self.tied else self.current.shape

    def value(self, free: Array) -> Array:
        return self.current * jnp.exp(free)


class Simplex(Constraint):
    """Distributions along the last axis. A zero stays zero."""

    allowed: Any = None  # the entries that the structure has room for, if not all

    def value(self, free: Array) -> Array:
        return jax.nn.softmax(safe_log(self.current) + free, axis=-1)

    def count(self) -> int:
        cells = self.current.size if self.allowed is None else self.allowed.sum()
        return cells - self.current.size // self.current.shape[-1]


class Probability(Constraint):
    """Numbers from 0 to 1. One at either end stays there."""

    def value(self, free: Array) -> Array:
        return jax.nn.sigmoid(safe_log(self.current) - safe_log(1 - self.current) + free)


class Covariance(Constraint):
    """Symmetric positive definite matrices [K, D, D], the same for all states if `tied`, or one [D, D]."""

    tied: bool = static(default=False)

    def shape(self) -> tuple[int, ...]:
        size = self.current.shape[-1]
        return (1 if self.tied else self.current.size // size**2, size * (size + 1) // 2)

    def value(self, free: Array) -> Array:
        rows, columns = np.tril_indices(self.current.shape[-1])
        entries = jnp.where((rows == columns)[None], jnp.exp(free), free)
        current = self.current.reshape(-1, *self.current.shape[-2:])
        change = jnp.zeros_like(current).at[:, rows, columns].set(entries)
        factor = einsum("kij,kjl->kil", cholesky(current), change)
        return einsum("kij,klj->kil", factor, factor).reshape(self.current.shape)
