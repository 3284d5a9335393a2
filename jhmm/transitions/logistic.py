"""Probabilities that depend on covariates: of a move, and of a first state."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jhmm.chain.expectations import Expected
from jhmm.chain.operators import Varying
from jhmm.chain.semirings import LOG
from jhmm.data.arrays import Place, to_array, to_float
from jhmm.data.channels import is_one_row, one_row, to_covariates
from jhmm.data.containers import Steps
from jhmm.data.factors import GivenFactors, encode_covariates
from jhmm.numerics import namespace, safe_log
from jhmm.parameters.checks import read_real, require
from jhmm.parameters.constraints import Constraint
from jhmm.parameters.linear import Linear, ascend_predictors
from jhmm.parameters.part import Part, Rules
from jhmm.summaries import Rows
from jhmm.transitions.base import Transition


def _log_softmax(logits: Array) -> Array:
    """Normalise over the first axis."""
    return LOG.divide(logits, LOG.sum(logits)[None])


class Softmax(Linear):
    """Probabilities of K states, as the softmax of `intercepts` [K] plus `weights` [K, P] times the covariates.

    It can be a model's `initial`, which reads the first step's covariates, or the `weights` of a `jhmm.Mixture`.
    Training holds the logit of state 0 at zero. `columns` names the covariates to take from a dict or a table, and
    `factors` gives the levels of text or categorical ones by name.
    """

    def __init__(self, weights: Any, intercepts: Any, columns: Any = None, factors: GivenFactors = None) -> None:
        self.assign_coefficients(
            read_real(weights, "weights", "K, P"), read_real(intercepts, "intercepts", "K"), columns, factors
        )

    @classmethod
    def template(cls, steps: Steps, num_states: int, columns: Any = None) -> Self:
        design, size = cls.choose_columns(steps, columns)
        return cls(np.zeros((num_states, size)), np.zeros(num_states), *design)

    @property
    def num_states(self) -> int:
        return self.intercepts.shape[-1]

    def check(self, steps: Steps, place: Place) -> None:
        self.check_covariates(steps, place)

    def _at(self, covariates: Any) -> Array:
        """Return the probabilities, [T, ...], at a user's covariates, or without the first axis at one row of them."""
        single = is_one_row(covariates, self.weights.shape[-1])

        def place(index: tuple[int, ...]) -> str:
            return f"step {index[0]}"

        given = to_covariates(one_row(covariates, "covariates") if single else covariates, "covariates")
        given = encode_covariates(given, [self.design], place)
        self.check_covariates(Steps(None, None, given), place)
        probs = jax.nn.softmax(jnp.moveaxis(self.predictors(to_float(self.select(given))), -1, 0))
        return probs[0] if single else probs

    def probs_at(self, covariates: Any) -> Array:
        """Return the probabilities at covariates [T, P], as [T, K], or at one row [P], as [K]."""
        return self._at(covariates)

    def log_probs(self, inputs: Steps) -> Array:
        """Return the log-probabilities, [..., K, L], for the inputs [..., L] of a step."""
        covariates = self.select(jax.tree.map(lambda values: jnp.moveaxis(values, -1, 0), inputs.covariates))
        return _log_softmax(self.predictors(covariates).swapaxes(0, -2)).swapaxes(0, -2)

    def _reference(self) -> np.ndarray:
        """Return which logit is held at zero, in the shape of `intercepts`."""
        return np.arange(self.num_states) == 0

    def _anchored(self) -> Self:
        held = self._reference()
        weights = self.weights - jnp.where(held[..., None], self.weights, 0).sum(-2, keepdims=True)
        intercepts = self.intercepts - jnp.where(held, self.intercepts, 0).sum(-1, keepdims=True)
        return self.replace_unchecked(weights=weights, intercepts=intercepts)

    def constraints(self) -> dict[str, Constraint]:
        return self._anchored().coefficient_constraints(jnp.ones_like(self.intercepts), ~self._reference())

    def update(self, statistics: Any, rules: Rules) -> Self:
        before, shape = self._anchored(), (-1, self.num_states, len(statistics.x))
        counts, predictors = (
            jnp.moveaxis(statistics.weights, 0, -1).reshape(shape),
            before.predictors(statistics.x).reshape(shape),
        )
        improve = functools.partial(ascend_predictors, _log_softmax, rules=rules)
        movable = ~self._reference().reshape(shape[:2])
        slopes, shifts = jax.vmap(improve, (0, 0, None, 0))(counts, predictors, statistics.x, movable)
        return self.replace_unchecked(
            weights=before.weights + slopes.reshape(self.weights.shape),
            intercepts=before.intercepts + shifts.reshape(self.intercepts.shape),
        )

    def permute(self, order: Array) -> Self:
        return self.replace_unchecked(weights=self.weights[order], intercepts=self.intercepts[order])._anchored()


class Logistic(Softmax, Transition):
    """Row i is the softmax of `intercepts[i]`, [K, K], plus `weights[i]`, [K, K, P], times the covariates.

    The covariates are those of the step entered, and `columns` names the ones to take from a dict or a table.
    Training holds the diagonal logits at zero, and keeps the rows. An intercept of -inf forbids its move.
    """

    is_simple = False
    takes_pseudo_counts = False
    read_prior = Part.read_prior
    log_prior = Part.log_prior

    def __init__(self, weights: Any, intercepts: Any, columns: Any = None, factors: GivenFactors = None) -> None:
        given = to_array(intercepts, "intercepts")
        xp, forbidden = namespace(given), given == -np.inf
        intercepts = read_real(xp.where(forbidden, 0, given), "intercepts", "K, K")
        if intercepts.shape[0] != intercepts.shape[1]:
            raise ValueError(f"intercepts has shape {intercepts.shape}, but must be square, [K, K].")
        intercepts = xp.where(forbidden, -np.inf, intercepts)
        intercepts = require(
            intercepts, ~(forbidden & np.eye(len(given), dtype=bool)), "intercepts", "but staying is the reference"
        )
        self.assign_coefficients(read_real(weights, "weights", "K, K, P"), intercepts, columns, factors)

    @classmethod
    def template(cls, steps: Steps, num_states: int, columns: Any = None) -> Self:
        design, size = cls.choose_columns(steps, columns)
        return cls(np.zeros((num_states, num_states, size)), np.zeros((num_states, num_states)), *design)

    def matrix_at(self, covariates: Any) -> Array:
        """Return the matrices at covariates [T, P], as [T, K, K], or at one row [P], as [K, K].

        >>> import jhmm, numpy as np
        >>> jhmm.transitions.Logistic(np.ones((2, 2, 1)), np.zeros((2, 2))).matrix_at([3.0]).tolist()
        [[0.5, 0.5], [0.5, 0.5]]
        """
        return self._at(covariates)

    def _reference(self) -> np.ndarray:
        return np.eye(self.num_states, dtype=bool)

    def table(self) -> Array:
        """Return the matrix where all covariates are 0."""
        return jax.nn.softmax(self.intercepts)

    def with_table(self, table: Array) -> Self:
        return self.replace_unchecked(weights=jnp.zeros_like(self.weights), intercepts=safe_log(table))._anchored()

    def operator(self) -> Varying:
        return Varying(jnp.zeros_like(self.intercepts), Partial(Logistic.log_probs, self))

    def stationary(self) -> Array:
        raise ValueError("Logistic transitions change with the covariates, so there is no stationary distribution.")

    def statistics(self, expected: Expected) -> Rows:
        assert expected.pairs is not None
        return Rows(self.select(expected.inputs.covariates), expected.pairs())

    def permute(self, order: Array) -> Self:
        return jax.tree.map(lambda values: values[order][:, order], self)
