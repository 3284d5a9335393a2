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
    """Transitions that depend on covariates, by a multinomial logistic regression for each row.

        p(z_t = j | z_{t-1} = i) = softmax(intercepts[i] + weights[i] @ x_t)[j]

    The covariates x_t are those of the step entered. Training holds the logit of staying at zero, as the reference.
    Where staying is forbidden, the row's first allowed move is the reference. EM keeps each step's counts in memory.

    Attributes:
        weights: The effects of P covariates on each move's logit, [K, K, P].
        intercepts: The logits where the covariates are 0, [K, K]. A -inf forbids its move.
        columns: The names of those covariates in a dict or a table. By default all are read, by position.
        factors: The levels of each text or categorical covariate, by name. The first level is the reference.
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
        """Return the moves conditional on a change of state. A state that is never left still stays."""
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
