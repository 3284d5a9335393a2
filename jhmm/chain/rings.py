"""The three kinds of arithmetic in which the same recursions run."""

import abc
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm.numerics import einsum, logsumexp, safe_log, with_derivatives_of


class Ring(abc.ABC):
    """How weights are held, multiplied along a path, and added over paths. Sums run over the first axis."""

    zero: float

    @abc.abstractmethod
    def from_log(self, log_values: Array) -> Array: ...

    @abc.abstractmethod
    def to_log(self, values: Array) -> Array: ...

    @abc.abstractmethod
    def times(self, left: Array, right: Array) -> Array: ...

    @abc.abstractmethod
    def divide(self, values: Array, total: Array) -> Array: ...

    @abc.abstractmethod
    def sum(self, values: Array) -> Array: ...

    @abc.abstractmethod
    def matvec(self, matrix: Array, values: Array) -> Array:
        """Return the product of a matrix [K, K] and values [K, L]."""

    @abc.abstractmethod
    def segment_sum(self, values: Array, segments: Array, size: int) -> Array:
        """Return, for each of `size` segments, the sum of the values that belong to it."""

    def add(self, *terms: Array) -> Array:
        """Return the elementwise sum of a few arrays."""
        return self.sum(jnp.stack(terms))

    def _written_out(self, columns: Array, values: Array) -> Array:
        """Return `matvec` term by term. A CPU fuses that into one loop, and a reduction it does not."""
        return self.add(*(self.times(columns[j, :, None], values[j, None]) for j in range(len(values))))


class Linear(Ring):
    """Plain probabilities: matrix products make it fast, and it can underflow."""

    zero = 0.0

    def from_log(self, log_values: Array) -> Array:
        return jnp.exp(log_values)

    def to_log(self, values: Array) -> Array:
        return safe_log(values)

    def times(self, left: Array, right: Array) -> Array:
        return left * right

    def divide(self, values: Array, total: Array) -> Array:
        return values * (1 / total)

    def sum(self, values: Array) -> Array:
        return values.sum(0)

    def add(self, *terms: Array) -> Array:
        return functools.reduce(jnp.add, terms)

    def matvec(self, matrix: Array, values: Array) -> Array:
        product: Callable[[Array, Array], Array] = functools.partial(einsum, "ij,jl->il")
        if len(values) <= 4 and values.size <= 4096:  # so small a product costs less than a call to a library
            product = with_derivatives_of(product, lambda matrix, values: self._written_out(matrix.T, values))
        return product(matrix, values)

    def segment_sum(self, values: Array, segments: Array, size: int) -> Array:
        return jax.ops.segment_sum(values, segments, size)


class Log(Ring):
    """Log-probabilities: nothing underflows, and a step costs an `exp` for each transition."""

    zero = -jnp.inf

    def from_log(self, log_values: Array) -> Array:
        return log_values

    def to_log(self, values: Array) -> Array:
        return values

    def times(self, left: Array, right: Array) -> Array:
        return left + right

    def divide(self, values: Array, total: Array) -> Array:
        return values - jnp.where(total == -jnp.inf, 0, total)

    def sum(self, values: Array) -> Array:
        return logsumexp(values)

    def matvec(self, matrix: Array, values: Array) -> Array:
        return self._in_groups(lambda columns, part: self.sum(columns[..., None] + part[:, None]), matrix, values)

    def segment_sum(self, values: Array, segments: Array, size: int) -> Array:
        shift = jax.ops.segment_max(lax.stop_gradient(values), segments, size)
        shift = jnp.where(shift == -jnp.inf, 0, shift)
        return safe_log(jax.ops.segment_sum(jnp.exp(values - shift[segments]), segments, size)) + shift

    def _in_groups(self, product: Callable[[Array, Array], Array], matrix: Array, values: Array) -> Array:
        """Add up a product over 32 columns at a time, so that no [K, K] array is formed for each lane."""
        size, columns = 32, matrix.T
        if len(values) <= size:
            return product(columns, values)
        padding = -len(values) % size
        columns = jnp.pad(columns, ((0, padding), (0, 0)), constant_values=self.zero).reshape(-1, size, len(matrix))
        parts = jnp.pad(values, ((0, padding), (0, 0)), constant_values=self.zero).reshape(len(columns), size, -1)
        step = jax.checkpoint(lambda total, group: (self.add(total, product(*group)), None), prevent_cse=False)
        return lax.scan(step, jnp.full_like(values, self.zero), (columns, parts))[0]


class Max(Log):
    """Log-probabilities of the best path only."""

    def sum(self, values: Array) -> Array:
        return values.max(0)

    def add(self, *terms: Array) -> Array:
        return functools.reduce(jnp.maximum, terms)

    def matvec(self, matrix: Array, values: Array) -> Array:
        return self._in_groups(self._written_out, matrix, values)

    def segment_sum(self, values: Array, segments: Array, size: int) -> Array:
        return jax.ops.segment_max(values, segments, size)


LINEAR, LOG, MAX = Linear(), Log(), Max()
