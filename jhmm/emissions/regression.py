"""Regressions on the covariates of a step."""

import abc
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.clustering import standardize
from jhmm.data.arrays import Place
from jhmm.data.containers import Steps
from jhmm.data.factors import GivenFactors
from jhmm.emissions import spread
from jhmm.emissions.base import Emission, any_by_row, not_whole, split_missing
from jhmm.emissions.binomial import not_binary
from jhmm.emissions.diagonal import Normal
from jhmm.emissions.least_squares import Scatter, magnitudes, regress, too_few_rows
from jhmm.emissions.special import draw_poisson, log_fall, log_peak_of_count
from jhmm.emissions.spread import Moments, Widths
from jhmm.numerics import einsum, safe_divide
from jhmm.parameters.checks import read_positive, read_real, same_shape, stored
from jhmm.parameters.constraints import Constraint, Positive
from jhmm.parameters.linear import Linear, OnCovariates, ascend_predictors
from jhmm.parameters.part import Rules
from jhmm.struct import static
from jhmm.summaries import Rows


class Given(NamedTuple):
    """Responses with what they are regressed on."""

    y: Array  # [n, ...]
    inputs: Array  # [n, P]


def regression_coordinates(key: Array, y: Array, inputs: Array) -> Array:
    """Return positions for responses [n, D], each draw of which tells rows apart in another way.

    Regimes may differ in level, in slope or in noise, so it blends the inputs, and the residuals of one pooled
    line with their size, at random.
    """
    seen = ~any_by_row(jnp.isnan(y), jnp.isnan(inputs))
    y, inputs = standardize(y, 1.0 * seen), standardize(inputs, 1.0 * seen)
    slopes = regress(
        Scatter.of(jnp.concatenate([inputs, y], 1).T[None], 1.0 * seen[None]), inputs.shape[1], Rules()
    ).slopes
    residuals = standardize(y - einsum("np,dp->nd", inputs, slopes[0]), 1.0 * seen)
    features = jnp.concatenate([residuals, abs(residuals), inputs / np.sqrt(inputs.shape[1])], 1)
    blend = einsum("nf,fd->nd", features, jax.random.normal(key, (features.shape[1], y.shape[1])))
    return jnp.where(seen[:, None], blend, jnp.nan)


class Regression(OnCovariates, Emission):
    """One response a step, given covariates."""

    @abc.abstractmethod
    def means(self, covariates: Array) -> Array:
        """Return the expected response, [K, n], at its own covariates [n, P]."""

    @property
    def num_states(self) -> int:
        return self.weights.shape[-2]

    def read(self, steps: Steps) -> Given:
        return Given(super().read(steps), self.select(steps.covariates))

    def check(self, steps: Steps, place: Place) -> None:
        super().check(steps, place)
        self.check_covariates(steps, place)

    def invalid(self, x: Given) -> Array:
        return super().invalid(x.y) | any_by_row(~jnp.isfinite(x.inputs))

    def observed(self, x: Given) -> Array:
        return ~jnp.isnan(x.y)

    def expected(self, weights: Array, steps: Steps) -> Array:
        return (weights * self.means(self.select(steps.covariates)).T).sum(1)

    def levels(self, x: Given) -> Array:
        seen = self.observed(x)[None]
        return safe_divide(jnp.where(seen, self.means(x.inputs), 0).sum(1, keepdims=True), seen.sum())

    def coordinates(self, key: Array, x: Given) -> Array:
        return regression_coordinates(key, x.y[:, None], x.inputs)


class LinearRegression(Linear, Regression):
    """A normal response about `intercepts` [K] plus `weights` [K, P] times the covariates, with `scales` [K].

    With `tied=True`, here or in `fit`, all states share one scale. `columns` names the covariates to take from a
    dict or a table, and `factors` gives the levels of text or categorical ones by name; trainers fill both in.
    """

    scales: Array
    tied: bool = static(default=False)

    def __init__(
        self,
        weights: Any,
        intercepts: Any,
        scales: Any,
        tied: bool = False,
        columns: Any = None,
        factors: GivenFactors = None,
    ) -> None:
        intercepts, scales = read_real(intercepts, "intercepts", "K"), read_positive(scales, "scales", "K")
        same_shape(intercepts=intercepts, scales=scales)
        self.assign_coefficients(read_real(weights, "weights", "K, P"), intercepts, columns, factors)
        self._assign(scales=stored(spread.check_tied(scales, "scales", tied)), tied=bool(tied))

    @classmethod
    def template(cls, steps: Steps, num_states: int, tied: bool = False, columns: Any = None) -> Self:
        design, size = cls.choose_columns(steps, columns)
        return cls(np.zeros((num_states, size)), np.zeros(num_states), np.ones(num_states), tied, *design)

    def means(self, covariates: Array) -> Array:
        return self.predictors(covariates)

    def state_widths(self) -> Widths:
        return Widths(np.asarray(self.intercepts)[:, None], np.asarray(self.scales)[:, None], is_regression=True)

    def _standardized(self, x: Given) -> Array:
        """Return the residuals in units of the scales, [K, n], which are 0 at a gap."""
        y, seen = split_missing(x.y[None])
        residuals = (y - self.intercepts[:, None]) - einsum("kp,np->kn", self.weights, x.inputs)
        return jnp.where(seen, residuals, 0) / self.scales[:, None]

    def log_density(self, x: Given) -> Array:
        scores = jax.scipy.stats.norm.logpdf(self._standardized(x)) - jnp.log(self.scales)[:, None]
        return jnp.where(self.observed(x)[None], scores, 0).T

    def statistics(self, x: Given, weights: Array) -> Scatter:
        inputs = jnp.broadcast_to(x.inputs.T, (self.num_states, *x.inputs.T.shape))
        return Scatter.of(
            jnp.concatenate([inputs, self._standardized(x)[:, None]], 1), weights.T * self.observed(x)[None]
        )

    def _estimate(self, statistics: Scatter, rules: Rules) -> tuple[Self, Normal, Moments]:
        """Return the best lines, and the noise about them as a family with its statistics."""
        slopes, shifts, squares = regress(statistics, self.weights.shape[1], rules)
        weights, intercepts = (
            self.weights + slopes[:, 0] * self.scales[:, None],
            self.intercepts + shifts[:, 0] * self.scales,
        )
        sizes = magnitudes(statistics, weights[:, None], intercepts[:, None])[:, 0]
        noise = Normal.unchecked(means=sizes, scales=self.scales, tied=self.tied)
        return (
            self.replace_unchecked(weights=weights, intercepts=intercepts),
            noise,
            Moments(statistics.count.T, jnp.zeros_like(shifts), squares[:, 0]),
        )

    def update(self, statistics: Scatter, rules: Rules) -> Self:
        lines, noise, moments = self._estimate(statistics, rules)
        return lines.replace_unchecked(scales=noise.update(moments, Rules()).scales)

    def collapsed(self, statistics: Scatter, rules: Rules, x: Given | None) -> Array:
        _, noise, moments = self._estimate(statistics, rules)
        few = too_few_rows(statistics, self.weights.shape[1]) & (not self.tied)
        return (noise.collapsed(moments, Rules(), None) | few) & ("scales" not in rules.frozen)

    def restate(self, statistics: Scatter, other: Self) -> Scatter:
        scales = self.scales[:, None]
        slopes, shifts = (other.weights - self.weights) / scales, (other.intercepts - self.intercepts)[:, None] / scales
        return statistics.moved(slopes[:, None], shifts, scales / other.scales[:, None])

    def constraints(self) -> dict[str, Constraint]:
        return self.coefficient_constraints(self.scales) | {"scales": Positive(self.scales, self.tied)}

    def start(self, key: Array, x: Given, weights: Array) -> Self:
        flat = Normal.unchecked(means=self.intercepts, scales=self.scales, tied=self.tied).start(key, x.y, weights)
        rough = self.replace_unchecked(weights=jnp.zeros_like(self.weights), intercepts=flat.means, scales=flat.scales)
        # Every row counts a little, so that a small cluster does not give a line through its points.
        weights += 0.01 / self.num_states * weights.sum(1, keepdims=True)
        return rough.update(rough.statistics(x, weights), Rules())

    def sample(self, key: Array, states: Array, covariates: Any = None) -> Array:
        means = self.intercepts[states] + (self.weights[states] * self.select(covariates)).sum(1)
        return means + self.scales[states] * jax.random.normal(key, states.shape)


class _Generalized(Linear, Regression):
    """A response whose density is a function of the linear predictor alone. Its statistics keep the rows."""

    is_discrete = True

    def _assign_checked(self, weights: Any, intercepts: Any, columns: Any, factors: GivenFactors) -> None:
        self.assign_coefficients(
            read_real(weights, "weights", "K, P"), read_real(intercepts, "intercepts", "K"), columns, factors
        )

    @staticmethod
    @abc.abstractmethod
    def _log_density(y: Array, predictors: Array) -> Array: ...

    @staticmethod
    @abc.abstractmethod
    def _draw(key: Array, predictors: Array) -> Array: ...

    @classmethod
    def template(cls, steps: Steps, num_states: int, columns: Any = None) -> Self:
        design, size = cls.choose_columns(steps, columns)
        return cls(jnp.zeros((num_states, size)), jnp.zeros(num_states), columns=design.columns, factors=design.factors)

    def log_density(self, x: Given) -> Array:
        y, seen = split_missing(x.y[None])
        return jnp.where(seen, self._log_density(y, jnp.where(seen, self.predictors(x.inputs), 0)), 0).T

    def statistics(self, x: Given, weights: Array) -> Rows:
        return Rows(x, weights)

    def update(self, statistics: Rows, rules: Rules) -> Self:
        (y, seen), inputs = split_missing(statistics.x.y[None]), statistics.x.inputs

        def improve(predictors: Array, weights: Array) -> tuple[Array, Array]:
            counts = weights[None] * seen

            def terms(predictors: Array) -> Array:
                return self._log_density(y, jnp.where(counts > 0, predictors, 0))

            return ascend_predictors(terms, counts, predictors[None], inputs, np.ones(1), rules)

        slopes, shifts = jax.vmap(improve)(self.predictors(inputs), statistics.weights.T)
        return self.replace_unchecked(weights=self.weights + slopes[:, 0], intercepts=self.intercepts + shifts[:, 0])

    def constraints(self) -> dict[str, Constraint]:
        return self.coefficient_constraints(jnp.ones_like(self.intercepts))

    def start(self, key: Array, x: Given, weights: Array) -> Self:
        # Every row counts a little, so that no cluster is separable.
        flat = self.replace_unchecked(weights=jnp.zeros_like(self.weights), intercepts=jnp.zeros_like(self.intercepts))
        return flat.update(Rows(x, weights + 0.1 / self.num_states * weights.sum(1, keepdims=True)), Rules())

    def sample(self, key: Array, states: Array, covariates: Any = None) -> Array:
        return self._draw(key, self.intercepts[states] + (self.weights[states] * self.select(covariates)).sum(1))


class LogisticRegression(_Generalized):
    """0 or 1, with the log-odds `intercepts` [K] plus `weights` [K, P] times the covariates named in `columns`."""

    def __init__(self, weights: Any, intercepts: Any, columns: Any = None, factors: GivenFactors = None) -> None:
        self._assign_checked(weights, intercepts, columns, factors)

    def violations(self, x: Any) -> dict[str, Any]:
        return not_binary(x)

    def means(self, covariates: Array) -> Array:
        return jax.nn.sigmoid(self.predictors(covariates))

    @staticmethod
    def _log_density(y: Array, predictors: Array) -> Array:
        return jax.nn.log_sigmoid((2 * y - 1) * predictors)

    @staticmethod
    def _draw(key: Array, predictors: Array) -> Array:
        return jax.random.bernoulli(key, jax.nn.sigmoid(predictors)).astype(jnp.int32)


class PoissonRegression(_Generalized):
    """Counts, with the log rate `intercepts` [K] plus `weights` [K, P] times the covariates named in `columns`."""

    def __init__(self, weights: Any, intercepts: Any, columns: Any = None, factors: GivenFactors = None) -> None:
        self._assign_checked(weights, intercepts, columns, factors)

    def violations(self, x: Any) -> dict[str, Any]:
        return not_whole(x, "count")

    def means(self, covariates: Array) -> Array:
        return jnp.exp(self.predictors(covariates))

    @staticmethod
    def _log_density(y: Array, predictors: Array) -> Array:
        bounded = predictors.clip(-60, 60)  # beyond which the rate would underflow or overflow
        return log_peak_of_count(y) + log_fall(y, jnp.exp(bounded)) + y * jnp.minimum(predictors - bounded, 0)

    @staticmethod
    def _draw(key: Array, predictors: Array) -> Array:
        return draw_poisson(key, jnp.exp(predictors))
