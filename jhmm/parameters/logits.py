"""Probabilities of K outcomes that depend on covariates, as those of a move and of a first state do."""

import abc
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jhmm.chain.semirings import LOG
from jhmm.data.arrays import Place
from jhmm.data.containers import Steps
from jhmm.numerics import Mask, einsum, logsumexp
from jhmm.parameters.constraints import Constraint, Real, Scaling, Slopes
from jhmm.parameters.linear import Linear, runs_to_infinity, sum_of_changes, sum_of_squared_changes
from jhmm.parameters.part import Terms
from jhmm.parameters.rules import Rules
from jhmm.summaries import Rows


class Logits(Linear):
    """A softmax over the last axis of the predictors. Its statistics are its covariates, and the outcomes by row."""

    @abc.abstractmethod
    def usual_reference(self) -> np.ndarray:
        """Return which logit of each softmax is held at zero, unless its outcome is forbidden."""

    def _reference(self) -> Mask:
        allowed, usual = self.intercepts > -jnp.inf, np.broadcast_to(self.usual_reference(), self.intercepts.shape)
        first = allowed & (jnp.cumsum(allowed, -1) == 1)
        return jnp.where((allowed & usual).any(-1, keepdims=True), usual, first)

    def anchored(self) -> Self:
        """Return the same probabilities, with the reference's logit at zero."""
        held = self._reference()
        weights = self.weights - jnp.where(held[..., None], self.weights, 0).sum(-2, keepdims=True)
        intercepts = self.intercepts - jnp.where(held, self.intercepts, 0).sum(-1, keepdims=True)
        return self.replace_unchecked(weights=weights, intercepts=intercepts)

    def check(self, steps: Steps, place: Place) -> None:
        self.check_covariates(steps, place)

    def at(self, covariates: Any) -> Array:
        """Return the probabilities, [T, ...], at a user's covariates, or without the first axis at one row of them."""
        inputs, single = self.read_rows(covariates)
        probs = jax.nn.softmax(jnp.moveaxis(self.predictors(inputs), -1, 0))
        return probs[0] if single else probs

    def log_probs_at(self, covariates: Array) -> Array:
        """Return the log-probabilities, [..., K, n], at its own covariates [n, P]."""
        logits = self.predictors(covariates)
        return LOG.divide(logits, logsumexp(logits, logits.ndim - 2)[..., None, :])

    def response(self, covariates: Array) -> tuple[str, Array]:
        """Return what its weights act on, for `plot.effects`."""
        return "probability", jnp.exp(self.log_probs_at(covariates))

    def log_probs(self, inputs: Steps) -> Array:
        """As `log_probs_at`, for the inputs [..., n] of steps."""
        return self.log_probs_at(
            self.select(jax.tree.map(lambda values: jnp.moveaxis(values, -1, 0), inputs.covariates))
        )

    def fixed_entries(self) -> dict[str, np.ndarray]:
        held = self.usual_reference()
        return {"intercepts": held, "weights": np.broadcast_to(held[..., None], self.weights.shape)}

    def own_constraints(self, rules: Rules) -> dict[str, Constraint]:
        held, anchored = self._reference(), self.anchored()
        unit, idle = jnp.where(held, 0.0, 1.0), held | (self.intercepts == -jnp.inf)
        select = Partial(type(self).select, self)
        return {
            "weights": Slopes(anchored.weights, unit[..., None], select, idle=idle[..., None]),
            "intercepts": Real(anchored.intercepts, unit, idle=idle),
        }

    def objective(self, statistics: Rows) -> Terms:
        counts, shape = jnp.moveaxis(statistics.weights, 0, -1), (*self.intercepts.shape[:-1], -1)
        by_outcome = counts.reshape(-1, len(statistics.x))  # as a plain sum, XLA would merge it with the next, slowly
        scaling = Scaling.of(statistics.x, einsum("m,mn->n", jnp.ones(len(by_outcome)), by_outcome))
        log_probs = self.log_probs_at(statistics.x)

        def expansion() -> Array:
            # The curvature is the variance of the logits' changes. As a sum over pairs of outcomes, nothing cancels.
            changes, design = self.changes(statistics.x, scaling)
            probs, (first, second) = jnp.exp(jax.lax.stop_gradient(log_probs)), np.triu_indices(counts.shape[-2], 1)
            expected = counts.sum(-2, keepdims=True) * probs
            apart = changes[..., first, :] - changes[..., second, :]
            together = expected[..., first, :] * probs[..., second, :]
            slope = sum_of_changes(changes, design, counts - expected)
            return slope - sum_of_squared_changes(apart, design, together) / 2

        return Terms(counts.reshape(shape), log_probs.reshape(shape), {"weights": scaling}, expansion)

    def unbounded(self, statistics: Rows, free: Array) -> Array:
        """Return the softmaxes in which an outcome's `free` weights run to infinity. Only outcomes that occur count."""
        counts, probs = jnp.moveaxis(statistics.weights, 0, -1), jnp.exp(self.log_probs_at(statistics.x))
        occurs, (size, width) = counts.sum(-1, keepdims=True) > 0.5, statistics.x.shape
        own = jnp.where(occurs, jnp.concatenate([self.weights, self.intercepts[..., None]], -1), 0)
        others = occurs.sum(-2, keepdims=True) - 1
        contrasts = own - (own.sum(-2, keepdims=True) - own) / jnp.maximum(others, 1)
        information = counts.sum(-2, keepdims=True) * probs * (1 - probs)
        # The reference's own weights are no parameters, so it is as free as any other outcome is.
        held = self._reference()[..., None]
        free = jnp.where(held, (free & ~held).any(-2, keepdims=True), free)
        found = runs_to_infinity(
            contrasts.reshape(-1, width + 1),
            free.reshape(-1, width),
            statistics.x,
            information.reshape(-1, size),
            counts.reshape(-1, size).sum(0),
        )
        return (found.reshape(occurs.shape) & occurs & (others > 0)).any((-2, -1))

    def permute(self, order: Array) -> Self:
        return super().permute(order).anchored()
