"""What the recursions need of a transition structure."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jhmm.chain.rings import MAX, Ring
from jhmm.struct import Struct

Push = Callable[[Array, Any], Array]
"""Maps one lane's values [K], and the inputs of the step entered, across a transition."""


class Operator(Struct, abc.ABC):
    """Transition weights, each at most 1, in whatever form is cheap to apply.

    A structure defines `pusher` alone. Its posterior step and its expected counts, which are shaped like
    `log_weights`, are that function's derivatives.
    """

    log_weights: Any
    is_dense: ClassVar[bool] = False  # whether expected counts come as [K, K]

    @property
    @abc.abstractmethod
    def num_states(self) -> int: ...

    @abc.abstractmethod
    def pusher(self, ring: Ring, reverse: bool = False) -> Push:
        """Return the map from v to the sum over i of v[i] A[i, j], or in reverse over j of A[i, j] v[j]."""

    def row(self, state: Array, inputs: Any) -> Array:
        """Return the log weights of leaving `state`, [K]."""
        return self.pusher(MAX)(self._only(state), inputs)

    def column(self, state: Array, inputs: Any) -> Array:
        """Return the log weights of entering `state`, [K]."""
        return self.pusher(MAX, reverse=True)(self._only(state), inputs)

    def log_matrix(self, inputs: Any) -> Array:
        """Return all log weights, [K, K]."""
        return jax.vmap(self.row, (0, None))(jnp.arange(self.num_states), inputs)

    def expand(self, counts: Any) -> Array | None:
        """Return expected counts as [K, K], or None if moves that share a weight cannot be told apart."""
        return None

    def _only(self, state: Array) -> Array:
        return jnp.where(jnp.arange(self.num_states) == state, 0.0, -jnp.inf)


class Matrix(Operator):
    """Log weights [K, K], the same at every step."""

    is_dense = True

    @property
    def num_states(self) -> int:
        return self.log_weights.shape[-1]

    def pusher(self, ring: Ring, reverse: bool = False) -> Push:
        matrix = ring.from_log(self.log_weights if reverse else self.log_weights.T)
        return lambda values, inputs: ring.matvec(matrix, values)

    def row(self, state: Array, inputs: Any) -> Array:
        return self.log_weights[state]

    def column(self, state: Array, inputs: Any) -> Array:
        return self.log_weights.T[state]


class Varying(Operator):
    """A matrix for each step, whose logarithm is `log_weights` [K, K] plus `change(inputs)`."""

    change: Callable[[Any], Array]  # a `jax.tree_util.Partial`
    is_dense = True

    @property
    def num_states(self) -> int:
        return self.log_weights.shape[-1]

    def _at(self, inputs: Any) -> Matrix:
        return Matrix(self.log_weights + self.change(inputs))

    def pusher(self, ring: Ring, reverse: bool = False) -> Push:
        return lambda values, inputs: self._at(inputs).pusher(ring, reverse)(values, None)

    def row(self, state: Array, inputs: Any) -> Array:
        return self._at(inputs).row(state, None)

    def column(self, state: Array, inputs: Any) -> Array:
        return self._at(inputs).column(state, None)
