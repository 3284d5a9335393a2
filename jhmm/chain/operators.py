"""What the recursions need of a transition structure."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from jhmm.chain.rings import MAX, Ring
from jhmm.memory import require_room
from jhmm.struct import Struct

Push = Callable[[Array, Any], Array]
"""Maps values [K, L], given the inputs [..., L] of the step entered, across a transition."""


def select_columns(matrices: Array, states: Array) -> Array:
    """Return one column of [K, K, L or 1] for each lane. For a few states, selecting is faster than gathering."""
    chosen = jnp.broadcast_to(matrices[:, 0], (len(matrices), len(states)))
    for state in range(1, len(matrices)):
        chosen = jnp.where(states[None] == state, matrices[:, state], chosen)
    return chosen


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

    @property
    def width(self) -> int:
        """The most numbers that one step holds for one lane."""
        return self.num_states

    @abc.abstractmethod
    def pusher(self, ring: Ring, reverse: bool = False) -> Push:
        """Return the map from v to the sum over i of v[i] A[i, j], or in reverse over j of A[i, j] v[j]."""

    def rows(self, states: Array, inputs: Any) -> Array:
        """Return the log weights of leaving each lane's state, [L] -> [K, L]."""
        return self.pusher(MAX)(self._only(states), inputs)

    def columns(self, states: Array, inputs: Any) -> Array:
        """Return the log weights of entering each lane's state, [L] -> [K, L]."""
        return self.pusher(MAX, reverse=True)(self._only(states), inputs)

    def log_matrices(self, inputs: Any) -> Array:
        """Return all log weights, [K, K, L], or [K, K, 1] where they are the same for all lanes."""
        require_room((self.num_states, self.num_states), "The dense matrix")
        num_lanes = next((leaf.shape[-1] for leaf in jax.tree.leaves(inputs)), 1)
        return jax.vmap(lambda state: self.rows(jnp.full(num_lanes, state), inputs))(jnp.arange(self.num_states))

    def expand(self, counts: Any) -> Any:
        """Return expected counts as [K, K] for the shown states, or None if they do not tell those."""
        return None

    def _only(self, states: Array) -> Array:
        return jnp.where(jnp.arange(self.num_states)[:, None] == states[None], 0.0, -jnp.inf)


class Matrix(Operator):
    """Log weights [K, K], the same at every step."""

    is_dense = True

    @property
    def num_states(self) -> int:
        return self.log_weights.shape[-1]

    def pusher(self, ring: Ring, reverse: bool = False) -> Push:
        matrix = ring.from_log(self.log_weights if reverse else self.log_weights.T)
        return lambda values, inputs: ring.matvec(matrix, values)

    def log_matrices(self, inputs: Any) -> Array:
        return self.log_weights[..., None]

    def rows(self, states: Array, inputs: Any) -> Array:
        return self.log_weights[states].T

    def columns(self, states: Array, inputs: Any) -> Array:
        return (
            select_columns(self.log_weights[..., None], states) if self.num_states <= 8 else self.log_weights[:, states]
        )


class Varying(Operator):
    """A matrix for each step, whose logarithm is `log_weights` [K, K] plus `change(inputs)` [K, K, L]."""

    change: Callable[[Any], Array]  # a `jax.tree_util.Partial`
    is_dense = True

    @property
    def num_states(self) -> int:
        return self.log_weights.shape[-1]

    @property
    def width(self) -> int:
        return self.num_states**2

    def log_matrices(self, inputs: Any) -> Array:
        return self.log_weights[..., None] + self.change(inputs)

    def pusher(self, ring: Ring, reverse: bool = False) -> Push:
        def push(values: Array, inputs: Any) -> Array:
            weights = ring.from_log(self.log_matrices(inputs))
            return ring.sum(ring.times(weights.swapaxes(0, 1) if reverse else weights, values[:, None]))

        return push
