"""The interface of a transition structure."""

import abc
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.chain.expectations import Expected
from jhmm.chain.operators import Operator
from jhmm.chain.views import View
from jhmm.data.containers import Steps
from jhmm.numerics import safe_log
from jhmm.parameters.part import Part, Rules
from jhmm.parameters.tables import estimate_probabilities, read_pseudo_counts, weighted_log
from jhmm.struct import Tree
from jhmm.transitions.stationary import stationary_distribution


class Transition(Part):
    """How the state moves, held as a table whose rows are distributions over the allowed moves.

    Its operator's weights, and so its statistics, have the table's shape. Every structure can give its
    `.matrix`, [K, K].
    """

    exchangeable: ClassVar[bool] = False  # whether it has no values that tell one state from another
    takes_pseudo_counts = True
    is_simple: ClassVar[bool] = True  # whether it is one constant matrix [K, K]
    emission_order = 1  # how many recent states the emission depends on

    @abc.abstractmethod
    def table(self) -> Array:
        """Return the probabilities."""

    @abc.abstractmethod
    def with_table(self, table: Array) -> Self:
        """Return the same structure with other probabilities."""

    @abc.abstractmethod
    def operator(self) -> Operator:
        """Return the form that the recursions apply."""

    def moves(self) -> Array:
        """Return by how many states each entry of the table moves."""
        return jnp.arange(self.num_states)[None] - jnp.arange(self.num_states)[:, None]

    def recent(self, count: int) -> View:
        """Return how the operator's inner states show the last `count` states, as one number."""
        return View((self.num_states,))

    def entry(self) -> np.ndarray | None:
        """Return the inner state in which each state begins a sequence, [K], if those differ."""
        return None

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.matrix, dtype)  # type: ignore[attr-defined]

    def log_weights(self) -> Array:
        """Return the logarithm of the matrix, [K, K], which is what `jhmm.chain` and `CRF` take it for."""
        if not self.is_simple:
            raise ValueError(
                f"This {type(self).__name__} is not one constant matrix over K states, so it cannot stand for log "
                "weights; pass those as an array."
            )
        return safe_log(self.matrix)  # type: ignore[attr-defined]

    def statistics(self, expected: Expected) -> Any:
        """Return what `update` needs of some steps."""
        return expected.transition

    @abc.abstractmethod
    def permute(self, order: Array) -> "Transition": ...

    @classmethod
    def template(cls, steps: Steps, num_states: int) -> Self:
        """Return the structure that the bare class stands for in `fit`."""
        raise ValueError(f"transition={cls.__name__} does not say which moves are allowed; pass an instance.")

    @property
    def starts_at_first_state(self) -> bool:
        """Whether `fit` should begin every path in state 0, unless told otherwise."""
        return False

    def is_left_to_right(self) -> Array:
        """Return whether states can only be left, and only for later ones."""
        possible = self.table() > 0
        return jnp.all(~possible | (self.moves() >= 0)) & jnp.any(possible & (self.moves() > 0))

    def stationary(self) -> Array:
        """Return the distribution that a step leaves unchanged, [K], or NaN if there is more than one."""
        return stationary_distribution(self.operator())

    def start(self, stay: Array, noise: Array) -> Self:
        """Return values for EM to start from: a share of staying put, and a spread roughened by noise in [0, 1)."""
        spread = self.table() * (1 + noise.reshape(self.table().shape))
        table = (1 - stay) * spread / spread.sum(-1, keepdims=True) + jnp.where(
            (self.moves() == 0) & (spread > 0), stay, 0
        )
        return self.with_table(table / table.sum(-1, keepdims=True))

    def update(self, statistics: Array, rules: Rules) -> Self:
        return self.with_table(estimate_probabilities(statistics, self.table(), rules.prior))

    def read_prior(self, prior: Any, name: str) -> Array:
        return read_pseudo_counts(prior, self.table().shape, name)

    def log_prior(self, prior: Array | None) -> Array:
        return weighted_log(prior, self.table())


def as_log_weights(value: Tree) -> Tree:
    """Return the logarithm of a structure, or of each in a list of them. As an array it would give probabilities."""
    if isinstance(value, list | tuple):
        return [each.log_weights() if isinstance(each, Transition) else each for each in value]
    return value.log_weights() if isinstance(value, Transition) else value
