"""Transitions to a few listed successors."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm.chain.operators import Operator, Step, scatter_rows
from jhmm.chain.semirings import Semiring
from jhmm.numerics import is_traced, namespace
from jhmm.parameters.checks import read_probabilities, read_real, require, same_shape, stored
from jhmm.parameters.constraints import Constraint, Simplex
from jhmm.parameters.fields import parameter
from jhmm.parameters.rules import Rules
from jhmm.parameters.tables import ProbabilityTable, log_probabilities
from jhmm.transitions.dense import read_matrix
from jhmm.transitions.table import Table


class _Edges(Operator):
    successors: Array

    @property
    def num_states(self) -> int:
        return len(self.successors)

    def step(self, semiring: Semiring, reverse: bool = False) -> Step:
        weights, successors = semiring.from_log(self.log_weights).T[..., None], self.successors.T
        if reverse:
            return lambda values, inputs: semiring.sum(semiring.times(weights, values[successors]))
        return lambda values, inputs: semiring.segment_sum(
            lax.collapse(semiring.times(weights, values[None]), 0, 2), successors.ravel(), self.num_states
        )

    def expand(self, counts: Array) -> Array:
        return scatter_rows(self.successors, counts)


class Sparse(ProbabilityTable, Table):
    """Transitions from each state to at most M listed successors. A step costs O(K M).

    `successors` is an integer leaf of the pytree. So differentiate through `jhmm.unconstrain`, or pass `allow_int=True`
    to `jax.grad`.

    Args:
        successors: The states that each state can move to, [K, M]. A state with fewer than M fills its row with repeats
            of one of them, at probability 0.
        probs: `probs[i, c]` is the probability of moving from state i to `successors[i, c]`, [K, M].
    """

    successors: Array
    probs: Array = parameter("distribution", axes="K K'")

    def __init__(self, successors: Any, probs: Any) -> None:
        successors, probs = read_real(successors, "successors", "K, K'"), read_probabilities(probs, "probs", "K, K'")
        same_shape(successors=successors, probs=probs)
        xp, size = namespace(successors, probs), len(probs)
        valid = (successors >= 0) & (successors < size) & (successors == xp.floor(successors))
        successors = require(successors, valid, "successors", f"but must be a state from 0 to {size - 1}")
        used = xp.sort(xp.where(probs > 0, successors, -1 - xp.arange(probs.shape[1])[None]), axis=1)
        repeats = (used[:, 1:] == used[:, :-1]).sum(1)
        repeats = require(
            repeats, repeats == 0, "The number of repeated successors", "but a repeat must have probability 0"
        )
        self._assign(
            successors=stored(successors, np.int32),
            probs=stored(require(probs, xp.isfinite(successors + repeats[:, None]), "probs", "")),
        )

    @classmethod
    def from_matrix(cls, matrix: Any) -> Self:
        """Keep the entries of a concrete matrix [K, K] that are not zero.

        >>> import jhmm
        >>> jhmm.transitions.Sparse.from_matrix([[0, 1, 0], [0, 0, 1], [1, 0, 0]]).successors.tolist()
        [[1], [2], [0]]
        """
        if is_traced(matrix):
            raise ValueError("from_matrix needs a concrete matrix, since its zeros set the shapes.")
        matrix = read_matrix(matrix)
        successors = np.argsort(matrix == 0, axis=1, kind="stable")[:, : (matrix > 0).sum(1).max()]
        probs = np.take_along_axis(matrix, successors, 1)
        return cls(np.where(probs > 0, successors, successors[:, :1]), probs)

    @property
    def matrix(self) -> Array:
        """The dense form, [K, K]."""
        return jnp.vectorize(scatter_rows, signature="(k,c),(k,c)->(k,k)")(self.successors, self.probs)

    def operator(self) -> Operator:
        return _Edges(log_probabilities(self.probs), self.successors)

    def moves(self) -> Array:
        return self.successors - jnp.arange(self.num_states)[:, None]

    def own_constraints(self, rules: Rules) -> dict[str, Constraint]:
        order = jnp.lexsort((self.probs == 0, self.successors), axis=1)  # of repeats, the one in use comes first
        first = jnp.diff(jnp.take_along_axis(self.successors, order, 1), axis=1, prepend=-1) > 0
        return {"probs": Simplex(self.probs, idle=~jnp.take_along_axis(first, jnp.argsort(order, 1), 1))}

    def permute(self, order: Array) -> Self:
        successors = jnp.argsort(order).astype(jnp.int32)[self.successors[order]]
        return self.replace_unchecked(successors=successors, probs=self.probs[order])
