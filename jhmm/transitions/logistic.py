"""Moves whose probabilities depend on covariates."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jhmm.chain.expectations import Expected
from jhmm.chain.operators import Varying
from jhmm.data.factors import GivenFactors
from jhmm.numerics import namespace, safe_log
from jhmm.parameters.checks import require, stored
from jhmm.parameters.fields import parameter
from jhmm.parameters.logits import Logits
from jhmm.parameters.tables import rough_table
from jhmm.struct import Tree, static
from jhmm.summaries import Rows
from jhmm.transitions.base import Transition, flows_of, require_covariates


class Logistic(Logits, Transition):
    """Row i is the softmax of `intercepts[i]`, [K, K], plus `weights[i]`, [K, K, P], times the covariates.

    The covariates are those of the step entered, and `columns` names the ones to take from a dict or a table. An
    intercept of -inf forbids its move. Training holds the logit of staying at zero, or where that is forbidden the
    row's first, and keeps the rows.
    """

    weights: Array = parameter("real", 0, axes="K K P")
    intercepts: Array = parameter("log weight", axes="K K")
    columns: tuple[str, ...] | None = static(default=None)
    factors: GivenFactors = static(default=None)
    reads_covariates = True
    exchangeable = True

    def __post_init__(self) -> None:
        super().__post_init__()
        intercepts = namespace(self.intercepts).asarray(self.intercepts)
        allowed = (intercepts > -np.inf).any(1, keepdims=True)
        self._assign(intercepts=stored(require(intercepts, allowed, "intercepts", "but its row must allow some move")))

    def matrix_at(self, covariates: Any) -> Array:
        """Return the matrices at covariates [T, P], as [T, K, K], or at one row [P], as [K, K].

        >>> import jhmm, numpy as np
        >>> jhmm.transitions.Logistic(np.ones((2, 2, 1)), np.zeros((2, 2))).matrix_at([3.0]).tolist()
        [[0.5, 0.5], [0.5, 0.5]]
        """
        return self.at(covariates)

    def as_matrix(self, covariates: Tree = None) -> Array:
        return self.at(require_covariates(covariates))

    def usual_reference(self) -> np.ndarray:
        return np.eye(self.num_states, dtype=bool)

    def operator(self) -> Varying:
        return Varying(jnp.zeros_like(self.intercepts), Partial(Logistic.log_probs, self))

    def statistics(self, expected: Expected) -> Rows:
        assert expected.by_step is not None
        return Rows(self.select(expected.inputs.covariates), expected.by_step())

    def flows(self) -> tuple[Array, Array, Array]:
        return flows_of(jax.nn.softmax(self.intercepts.clip(-30, 30), where=self.intercepts > -jnp.inf))

    def without_stays(self) -> Self:
        """Return the moves given that the state changes. One that never does stays."""
        xp, stays = namespace(self.intercepts), self.usual_reference()
        intercepts = xp.asarray(self.intercepts)
        leaves = ((intercepts > -np.inf) & ~stays).any(1, keepdims=True)
        return self.replace_unchecked(intercepts=stored(xp.where(stays & leaves, -np.inf, intercepts)))

    @property
    def noise_size(self) -> int:
        return self.intercepts.size

    def start(self, stay: Array, noise: Array) -> Self:
        table = rough_table(jax.nn.softmax(self.intercepts), noise, stay, self.usual_reference())
        return self.replace_unchecked(weights=jnp.zeros_like(self.weights), intercepts=safe_log(table)).anchored()
