"""The three kinds of arithmetic in which the same recursions run."""

import abc
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm.numerics import einsum, logaddexp, logsumexp, reciprocal, safe_log

Move = Callable[[Array], Array]
"""Carries values [K, n] across one transition."""


class Semiring(abc.ABC):
    """How weights are held, multiplied along a path, and added over paths. Sums run over the first axis."""

    zero: float

    @abc.abstractmethod
    def from_log(self, log_values: Array) -> Array: ...

    @abc.abstractmethod
    def from_probabilities(self, probs: Array) -> Array: ...

    @abc.abstractmethod
    def to_log(self, values: Array) -> Array: ...

    @abc.abstractmethod
    def probabilities(self, values: Array) -> Array: ...

    @abc.abstractmethod
    def times(self, left: Array, right: Array) -> Array: ...

    @abc.abstractmethod
    def divide(self, values: Array, total: Array) -> Array: ...

    @abc.abstractmethod
    def sum(self, values: Array) -> Array: ...

    @abc.abstractmethod
    def segment_sum(self, values: Array, segments: Array, size: int) -> Array:
        """Return, for each of `size` segments, the sum of the values that belong to it."""

    @abc.abstractmethod
    def einsum(self, subscripts: str, *tables: Array) -> Array:
        """Return a sum of products, as `np.einsum` does. The subscripts name the result's axes too."""

    @abc.abstractmethod
    def slope(self, values: Array) -> Array:
        """Return the derivative of values by the logarithms of the weights that they stand for."""

    @abc.abstractmethod
    def adjoint(self, move: Move, move_back: Move, values: Array) -> Move:
        """Return the transposed derivative of `move` at `values`. `move_back` is the same move in reverse."""

    @abc.abstractmethod
    def add(self, *terms: Array) -> Array:
        """Return the elementwise sum of a few arrays."""

    def normalize(self, values: Array) -> tuple[Array, Array]:
        """Return values [K, n] over their sum, and that sum, [1, n]."""
        total = self.sum(values)[None]
        return self.divide(values, total), total

    def matvec(self, matrix: Array, values: Array) -> Array:
        """Return the product of a matrix [K, K] and values [K, n]."""
        return self.sum(self.times(matrix.T[..., None], values[:, None]))


class Linear(Semiring):
    """Plain probabilities: matrix products make it fast, and it can underflow."""

    zero = 0.0

    def from_log(self, log_values: Array) -> Array:
        return jnp.exp(log_values)

    def from_probabilities(self, probs: Array) -> Array:
        return probs

    def to_log(self, values: Array) -> Array:
        return safe_log(values)

    def probabilities(self, values: Array) -> Array:
        return values

    def times(self, left: Array, right: Array) -> Array:
        return left * right

    def divide(self, values: Array, total: Array) -> Array:
        return values * reciprocal(total)

    def sum(self, values: Array) -> Array:
        return values.sum(0)

    def add(self, *terms: Array) -> Array:
        return functools.reduce(jnp.add, terms)

    def segment_sum(self, values: Array, segments: Array, size: int) -> Array:
        return jax.ops.segment_sum(values, segments, size)

    def einsum(self, subscripts: str, *tables: Array) -> Array:
        return einsum(subscripts, *tables)

    def matvec(self, matrix: Array, values: Array) -> Array:
        return einsum("ij,jn->in", matrix, values)

    def slope(self, values: Array) -> Array:
        return values

    def adjoint(self, move: Move, move_back: Move, values: Array) -> Move:
        return move_back


class Log(Semiring):
    """Log-probabilities: nothing underflows, and a step costs an `exp` for each transition."""

    zero = -jnp.inf

    def from_log(self, log_values: Array) -> Array:
        return log_values

    def from_probabilities(self, probs: Array) -> Array:
        return safe_log(probs)

    def to_log(self, values: Array) -> Array:
        return values

    def probabilities(self, values: Array) -> Array:
        return jnp.exp(values)

    def times(self, left: Array, right: Array) -> Array:
        return left + right

    def divide(self, values: Array, total: Array) -> Array:
        return values - jnp.where(total == -jnp.inf, 0, total)

    def sum(self, values: Array) -> Array:
        return logsumexp(values)

    def add(self, *terms: Array) -> Array:
        return logaddexp(*terms)

    def segment_sum(self, values: Array, segments: Array, size: int) -> Array:
        shift = jax.ops.segment_max(lax.stop_gradient(values), segments, size)
        shift = jnp.where(shift == -jnp.inf, 0, shift)
        return safe_log(jax.ops.segment_sum(jnp.exp(values - shift[segments]), segments, size)) + shift

    def einsum(self, subscripts: str, *tables: Array) -> Array:
        operands, kept = subscripts.split("->")
        summed = tuple(letter for letter in dict.fromkeys(operands) if letter not in f"{kept},")
        pairs = zip(tables, operands.split(","), strict=True)
        product = functools.reduce(self.times, (aligned(table, tuple(own), (*summed, *kept)) for table, own in pairs))
        shape = product.shape[len(summed) :]  # summed as two axes, as some versions of JAX crash on seven
        return self.sum(product.reshape(-1, math.prod(shape))).reshape(shape) if summed else product

    def slope(self, values: Array) -> Array:
        return jnp.ones((), values.dtype)

    def adjoint(self, move: Move, move_back: Move, values: Array) -> Move:
        return lambda change: jax.vjp(move, values)[1](jnp.broadcast_to(change, values.shape))[0]


class Max(Log):
    """Log-probabilities of the best path only."""

    def sum(self, values: Array) -> Array:
        return values.max(0)

    def add(self, *terms: Array) -> Array:
        return functools.reduce(jnp.maximum, terms)

    def segment_sum(self, values: Array, segments: Array, size: int) -> Array:
        return jax.ops.segment_max(values, segments, size)


def aligned(table: Array, axes: tuple[object, ...], wider: tuple[object, ...]) -> Array:
    """Return a table with its named axes in the order of `wider`, and of size 1 for the names that it lacks."""
    table = table.transpose([axes.index(name) for name in wider if name in axes])
    return jnp.expand_dims(table, [axis for axis, name in enumerate(wider) if name not in axes])


LINEAR, LOG, MAX = Linear(), Log(), Max()
