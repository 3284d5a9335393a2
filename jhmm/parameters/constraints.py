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

from jhmm.numerics import einsum, safe_log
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


class Real(Constraint):
    """Any number, moving in steps of `unit`."""

    unit: Array

    def value(self, free: Array) -> Array:
        return self.current + self.unit * free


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
    """Symmetric positive definite matrices [K, D, D], the same for all states if `tied`."""

    tied: bool = static(default=False)

    def shape(self) -> tuple[int, ...]:
        num_states, size, _ = self.current.shape
        return (1 if self.tied else num_states, size * (size + 1) // 2)

    def value(self, free: Array) -> Array:
        rows, columns = np.tril_indices(self.current.shape[-1])
        entries = jnp.where((rows == columns)[None], jnp.exp(free), free)
        change = jnp.zeros_like(self.current).at[:, rows, columns].set(entries)
        factor = einsum("kij,kjl->kil", jnp.linalg.cholesky(self.current), change)
        return einsum("kij,klj->kil", factor, factor)
