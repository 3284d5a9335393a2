"""Transitions as a full matrix."""

from typing import Any, Self

import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jhmm.chain.operators import Matrix
from jhmm.data.containers import Steps
from jhmm.parameters.checks import read_probabilities, read_real, stored
from jhmm.parameters.fields import parameter
from jhmm.parameters.tables import ProbabilityTable, log_probabilities
from jhmm.transitions.base import Transition
from jhmm.transitions.table import Table


def read_matrix(matrix: ArrayLike) -> Any:
    """Check a transition matrix."""
    shape = read_real(matrix, "transition matrix", "K, K").shape
    if shape[0] != shape[1]:
        raise ValueError(f"transition matrix has shape {shape}, but must be square, [K, K].")
    return read_probabilities(matrix, "transition matrix", "K, K")


class Dense(ProbabilityTable, Table):
    """A full transition matrix. Wherever a transition is taken, a bare matrix stands for this.

    Args:
        matrix: `matrix[i, j]` is the probability of moving from state i to j, [K, K]. Each row sums to 1.
    """

    matrix: Array = parameter("distribution", axes="K K")
    exchangeable = True

    def __init__(self, matrix: ArrayLike) -> None:
        self._assign(matrix=stored(read_matrix(matrix)))

    @classmethod
    def template(cls, steps: Steps, num_states: int, **options: Any) -> Self:
        return cls(np.full((num_states, num_states), 1 / num_states))

    @property
    def num_states(self) -> int:
        return self.matrix.shape[-1]

    def operator(self) -> Matrix:
        return Matrix(log_probabilities(self.matrix))


def as_transition(value: ArrayLike | Transition) -> Transition:
    """Return a structure, where a bare matrix stands for `Dense`."""
    return value if isinstance(value, Transition) else Dense(value)
