"""Transitions as a full matrix."""

from typing import Any, Self

import numpy as np
from jax import Array

from jhmm.chain.operators import Matrix
from jhmm.data.containers import Steps
from jhmm.parameters.checks import read_probabilities, read_real, stored
from jhmm.parameters.constraints import Constraint, Simplex
from jhmm.parameters.tables import log_probabilities
from jhmm.transitions.base import Transition


def read_matrix(matrix: Any) -> Any:
    """Check a transition matrix."""
    shape = read_real(matrix, "transition matrix", "K, K").shape
    if shape[0] != shape[1]:
        raise ValueError(f"transition matrix has shape {shape}, but must be square, [K, K].")
    return read_probabilities(matrix, "transition matrix", "K, K")


class Dense(Transition):
    """Any move is possible: `matrix[i, j]`, [K, K], is the probability of going from i to j."""

    matrix: Array

    def __init__(self, matrix: Any) -> None:
        self._assign(matrix=stored(read_matrix(matrix)))

    @classmethod
    def template(cls, steps: Steps, num_states: int) -> Self:
        return cls(np.full((num_states, num_states), 1 / num_states))

    @property
    def num_states(self) -> int:
        return self.matrix.shape[-1]

    def table(self) -> Array:
        return self.matrix

    def with_table(self, table: Array) -> Self:
        return self.replace_unchecked(matrix=table)

    def operator(self) -> Matrix:
        return Matrix(log_probabilities(self.matrix))

    def constraints(self) -> dict[str, Constraint]:
        return {"matrix": Simplex(self.matrix)}

    def permute(self, order: Array) -> Self:
        return self.replace_unchecked(matrix=self.matrix[order][:, order])


def as_transition(value: Any) -> Transition:
    """Return a structure, where a bare matrix stands for `Dense`."""
    return value if isinstance(value, Transition) else Dense(value)
