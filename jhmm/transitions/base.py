"""The interface of a transition structure."""

import abc
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.chain.expectations import Expected
from jhmm.chain.operators import Operator
from jhmm.chain.views import View
from jhmm.data.containers import Steps
from jhmm.numerics import safe_log
from jhmm.parameters.part import Part, Terms
from jhmm.parameters.space import jittered
from jhmm.struct import Tree
from jhmm.summaries import Rows
from jhmm.transitions.long_run import stationary_distribution, stationary_of_each, stays_in_view, stays_of


class InnerStates(NamedTuple):
    """How the states that an operator moves relate to the K states of a model."""

    shown: View  # in results and labels
    emitting: View
    entry: np.ndarray | None = None  # the inner state in which each state begins a sequence, if those differ


def by_column(steps: Steps) -> Steps:
    """Return n rows as an operator takes them, with the rows last."""
    return jax.tree.map(lambda values: jnp.moveaxis(values, 0, -1), steps)


def move_statistics(operator: Operator, expected: Expected) -> Tree:
    """Return the expected moves: summed, or by row where they depend on covariates."""
    if not operator.reads_inputs:
        return expected.transition
    assert expected.by_step is not None
    return Rows(expected.inputs.given(), expected.by_step())


def move_terms(operator: Operator, statistics: Tree) -> Terms:
    """Return the expected log-probability of the moves that `move_statistics` counted."""
    if isinstance(statistics, Rows):
        return Terms(jnp.moveaxis(statistics.weights, 0, -1), operator.log_matrices(by_column(statistics.x))).flat()
    pairs = zip(jax.tree.leaves(statistics), jax.tree.leaves(operator.log_weights), strict=True)
    return Terms.together(Terms(*pair) for pair in pairs)


def flows_of(matrix: Array) -> tuple[Array, Array, Array]:
    """Return each row's sum to the left of the diagonal, on it, and to its right, [K] each."""
    return jnp.tril(matrix, -1).sum(1), jnp.diagonal(matrix), jnp.triu(matrix, 1).sum(1)


class Transition(Part):
    """The base class of transition structures.

    To write your own, declare its parameters with `jhmm.parameter`, and define `operator`. Every query and trainer then
    works with it.

    >>> import jax, jax.numpy as jnp, jhmm
    >>> class Cycle(jhmm.transitions.Transition):
    ...     chances: jax.Array = jhmm.parameter("probability", axes="K")
    ...     def operator(self):
    ...         stay = jnp.eye(self.num_states)
    ...         return jhmm.chain.Matrix.of(stay + self.chances[:, None] * (jnp.roll(stay, 1, 1) - stay))
    >>> Cycle([0.25, 0.5]).as_matrix().tolist()
    [[0.75, 0.25], [0.5, 0.5]]
    """

    exchangeable: ClassVar[bool] = False  # whether renumbering the states only reorders the axes K of its fields

    @abc.abstractmethod
    def operator(self) -> Operator:
        """Return the form that the recursions apply, such as `jhmm.chain.Matrix.of(matrix)`."""

    @property
    def inner(self) -> InnerStates:
        """The states that its operator moves."""
        return InnerStates(View((self.num_states,)), View((self.num_states,)))

    @property
    def reads_covariates(self) -> bool:
        """Whether its operator depends on the step entered."""
        return jax.eval_shape(type(self).operator, self).reads_inputs

    @property
    def is_simple(self) -> bool:
        """Whether it is one constant matrix [K, K]."""
        return self.inner.shown.is_plain and not self.reads_covariates

    def as_matrix(self, covariates: Tree = None) -> Array:
        """Return the probabilities of all moves between its inner states, at some covariates if it reads any."""
        return jnp.exp(self.operator().log_matrices(None)[..., 0])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.as_matrix(), dtype)

    def log_weights(self) -> Array:
        """Return the logarithm of the matrix, [K, K], which is what `jhmm.chain` and `CRF` take it for."""
        if not self.is_simple:
            raise ValueError(
                f"This {type(self).__name__} is not one constant matrix over K states, so it cannot stand for log "
                "weights; pass those as an array."
            )
        return safe_log(self.as_matrix())

    def statistics(self, expected: Expected) -> Tree:
        """Return what the M-step needs of some steps."""
        return move_statistics(self.operator(), expected)

    def objective(self, statistics: Tree) -> Terms:
        return move_terms(self.operator(), statistics)

    def permute(self, order: Array) -> "Transition":
        """Return the structure whose state k is this one's `order[k]`. Only one that is `exchangeable` knows how."""
        if not self.exchangeable:
            raise ValueError(f"The states of a {type(self).__name__} have an order of their own, which cannot change.")
        return super().permute(order)

    def flows(self) -> tuple[Array, Array, Array]:
        """Return each state's probabilities, [K], of moving back, staying and moving on, where covariates are 0."""
        return flows_of(self.as_matrix())

    def stationary(self, covariates: Tree = None) -> Array:
        """Return the long-run share of each state, or NaN if there is more than one stationary distribution.

        Where moves depend on covariates, pass one row to hold them at, or rows [T, P] for [T, K].
        """
        if self.reads_covariates:
            return stationary_of_each(self.as_matrix(covariates))
        return stationary_distribution(self.operator())

    def dwell_times(self, covariates: Tree) -> Array:
        """Return the expected length of a stay in each state, [K], at some covariates if it reads any."""
        if self.reads_covariates:
            return stays_of(self.as_matrix(covariates))
        if not self.inner.shown.is_plain:
            return stays_in_view(self.operator(), self.inner.shown)
        back, _, on = self.flows()
        return 1 / (back + on)

    @property
    def noise_size(self) -> int:
        """How many uniform numbers `start` takes."""
        return sum(field.value.size for _, field in self.fields())

    def start(self, stay: Array, noise: Array) -> Self:
        """Return random values for EM to start from, given the probability `stay` and `noise_size` uniform numbers."""
        return jittered(self, noise)


def as_log_weights(value: Tree) -> Tree:
    """Return the logarithm of a structure, or of each in a list of them. As an array it would give probabilities."""
    if isinstance(value, list | tuple):
        return [each.log_weights() if isinstance(each, Transition) else each for each in value]
    return value.log_weights() if isinstance(value, Transition) else value


def require_covariates(covariates: Tree) -> Tree:
    """Return covariates, for moves that cannot be told without."""
    if covariates is None:
        raise ValueError("This model's moves depend on covariates, so pass the values to hold them at as covariates=.")
    return covariates
