"""What the recursions need of a transition structure."""

import abc
from collections.abc import Callable, Sequence
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jhmm.chain.semirings import MAX, Semiring
from jhmm.memory import require_room
from jhmm.numerics import safe_log
from jhmm.struct import Struct, Tree

Step = Callable[[Array, Tree], Array]
"""Moves the values [K, n] of n chains across a transition, given the inputs [..., n] of the step entered."""


def select_columns(matrices: Array, states: Array) -> Array:
    """Return one column of [K, K, n or 1] for each of n states. For a small K, this is faster than a gather."""
    chosen = jnp.broadcast_to(matrices[:, 0], (len(matrices), len(states)))
    for state in range(1, len(matrices)):
        chosen = jnp.where(states[None] == state, matrices[:, state], chosen)
    return chosen


def scatter_rows(successors: Array, values: Array) -> Array:
    """Return the [K, K] matrix with `values` [K, K'] in the columns `successors`."""
    size = len(values)
    require_room((size, size), "The dense matrix")
    return jnp.zeros((size, size), values.dtype).at[jnp.arange(size)[:, None], successors].add(values)


class Operator(Struct, abc.ABC):
    """The base class of transition weights, held in whatever form is cheap to apply.

    A subclass defines `num_states` and `step`. Smoothing and the expected counts, which are shaped like `log_weights`,
    come from the derivatives of `step`. No weight may exceed 1, unless the weights depend on each step's inputs.
    """

    log_weights: Tree
    is_dense: ClassVar[bool] = False  # whether expected counts come as [K, K]

    @property
    def reads_inputs(self) -> bool:
        """Whether its weights depend on the inputs of the step entered."""
        return False

    @property
    @abc.abstractmethod
    def num_states(self) -> int: ...

    @property
    def width(self) -> int:
        """The most numbers that one step holds for one chain."""
        return self.num_states

    @property
    def largest_matrix(self) -> int:
        """The most states of a full matrix that one step multiplies by, or 0 if there is none."""
        return self.num_states if self.is_dense else 0

    @abc.abstractmethod
    def step(self, semiring: Semiring, reverse: bool = False) -> Step:
        """Return the function that moves values v, [K, n], across one transition A, given the step's inputs.

        It gives `sum_i v[i] A[i, j]`, or in `reverse` `sum_j A[i, j] v[j]`, with the semiring's sum and product.
        """

    def rows(self, states: Array, inputs: Tree) -> Array:
        """Return the log weights of leaving each state, [n] -> [K, n]."""
        return self.step(MAX)(self._only(states), inputs)

    def columns(self, states: Array, inputs: Tree) -> Array:
        """Return the log weights of entering each state, [n] -> [K, n]."""
        return self.step(MAX, reverse=True)(self._only(states), inputs)

    def log_matrices(self, inputs: Tree) -> Array:
        """Return all log weights, [K, K, n], or [K, K, 1] where they are the same for all chains."""
        require_room((self.num_states, self.num_states), "The dense matrix")
        count = next((leaf.shape[-1] for leaf in jax.tree.leaves(inputs)), 1)
        return jax.vmap(lambda state: self.rows(jnp.full(count, state), inputs))(jnp.arange(self.num_states))

    def probabilities(self, inputs: Tree) -> Array:
        """Return the exponentials of `log_matrices`, of which the smallest may underflow."""
        return jnp.exp(self.log_matrices(inputs))

    def expand(self, counts: Tree) -> Tree:
        """Return expected counts as [K, K] for the shown states, or None if they do not tell those."""
        return None

    def _only(self, states: Array) -> Array:
        return jnp.where(jnp.arange(self.num_states)[:, None] == states[None], 0.0, -jnp.inf)


class Matrix(Operator):
    """The operator of a full matrix of `log_weights`, [K, K], that is the same at every step."""

    is_dense = True

    @classmethod
    def of(cls, matrix: Array) -> Self:
        """Return the operator of a matrix of probabilities, [K, K]. Derivatives stay finite at its zeros."""
        return cls(safe_log(matrix))

    @property
    def num_states(self) -> int:
        return self.log_weights.shape[-1]

    def step(self, semiring: Semiring, reverse: bool = False) -> Step:
        matrix = semiring.from_log(self.log_weights if reverse else self.log_weights.T)
        return lambda values, inputs: semiring.matvec(matrix, values)

    def log_matrices(self, inputs: Tree) -> Array:
        return self.log_weights[..., None]

    def rows(self, states: Array, inputs: Tree) -> Array:
        return self.log_weights[states].T

    def columns(self, states: Array, inputs: Tree) -> Array:
        return (
            select_columns(self.log_weights[..., None], states) if self.num_states <= 8 else self.log_weights[:, states]
        )


class Varying(Operator):
    """A matrix for each step, whose logarithm is `log_weights` [K, K] plus `change(inputs)` [K, K, n]."""

    change: Callable[[Tree], Array]  # a `jax.tree_util.Partial`
    is_dense = True

    @property
    def reads_inputs(self) -> bool:
        return True

    @property
    def num_states(self) -> int:
        return self.log_weights.shape[-1]

    @property
    def width(self) -> int:
        return self.num_states**2

    def log_matrices(self, inputs: Tree) -> Array:
        return self.log_weights[..., None] + self.change(inputs)

    def matrices(self, semiring: Semiring, inputs: Tree) -> Array:
        """Return all weights as a semiring holds them, [K, K, n]."""
        return semiring.from_log(self.log_matrices(inputs))

    def step(self, semiring: Semiring, reverse: bool = False) -> Step:
        def move(values: Array, inputs: Tree) -> Array:
            weights = self.matrices(semiring, inputs)
            return semiring.sum(semiring.times(weights.swapaxes(0, 1) if reverse else weights, values[:, None]))

        return move


class Compound(Operator):
    """An operator made of others. `log_weights` is a tuple of theirs, so that counts come as a tuple too."""

    parts: tuple[Operator, ...]  # without their weights

    @classmethod
    def of(cls, operators: Sequence[Operator]) -> Self:
        """Return the compound of some operators."""
        weights = tuple(each.log_weights for each in operators)
        return cls(weights, tuple(each.replace(log_weights=None) for each in operators))

    @property
    def largest_matrix(self) -> int:
        return max(each.largest_matrix for each in self.operators())

    def operators(self) -> list[Operator]:
        """Undo `of`."""
        return [part.replace(log_weights=own) for part, own in zip(self.parts, self.log_weights, strict=True)]


class Redraw(Operator):
    """Move to a state by the chain's initial weights, whatever the state before."""

    opening: Callable[[Tree], Array] | None = None  # as the chain's

    @property
    def reads_inputs(self) -> bool:
        return self.opening is not None

    @property
    def num_states(self) -> int:
        return len(self.log_weights)

    def step(self, semiring: Semiring, reverse: bool = False) -> Step:
        def move(values: Array, inputs: Tree) -> Array:
            log_weights = self.log_weights[:, None] + (0 if self.opening is None else self.opening(inputs))
            weights = semiring.from_log(log_weights)
            if reverse:
                return jnp.broadcast_to(semiring.sum(semiring.times(weights, values))[None], values.shape)
            return semiring.times(weights, semiring.sum(values)[None])

        return move
