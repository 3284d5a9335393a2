"""Regressions on the covariates of a step."""

import abc
import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from jhmm.clustering import standardize
from jhmm.data.arrays import Place
from jhmm.data.containers import Steps
from jhmm.data.factors import GivenFactors
from jhmm.emissions.base import Emission, any_by_row, blurred, split_missing
from jhmm.emissions.diagonal import DiagonalGaussian, Normal
from jhmm.emissions.least_squares import Residuals, Scatter, regress
from jhmm.emissions.linear_gaussian import LinearGaussian
from jhmm.emissions.special import draw_poisson, log_fall, log_peak_of_count
from jhmm.emissions.spread import Widths
from jhmm.emissions.tails import Counts, Norm, Tails, exact, under
from jhmm.numerics import einsum, safe_divide
from jhmm.parameters.constraints import Scaling
from jhmm.parameters.fields import parameter
from jhmm.parameters.linear import Linear, OnCovariates, runs_to_infinity, sum_of_changes, sum_of_squared_changes
from jhmm.parameters.maximizing import numerically
from jhmm.parameters.part import Terms
from jhmm.parameters.priors import NormalInverseGamma
from jhmm.parameters.rules import Rules, whole_field, whole_states
from jhmm.parameters.tables import significant
from jhmm.struct import static
from jhmm.summaries import Frame, Rows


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
    slopes = regress(Scatter.of(jnp.concatenate([inputs, y], 1).T[None], 1.0 * seen[None]), inputs.shape[1]).slopes
    residuals = standardize(y - einsum("np,dp->nd", inputs, slopes[0]), 1.0 * seen)
    features = jnp.concatenate([residuals, abs(residuals), inputs / np.sqrt(inputs.shape[1])], 1)
    blend = einsum("nf,fd->nd", features, jax.random.normal(key, (features.shape[1], y.shape[1])))
    return jnp.where(seen[:, None], blend, jnp.nan)


class Regression(OnCovariates, Emission):
    """One response a step, given covariates."""

    @abc.abstractmethod
    def means(self, covariates: Array) -> Array:
        """Return the expected response, [K, n], at its own covariates [n, P]."""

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


class LinearRegression(Linear, Regression, LinearGaussian):
    """A normal response about `intercepts` [K] plus `weights` [K, P] times the covariates, with `scales` [K].

    With `tied=True`, here or in `fit`, all states share one scale. `columns` names the covariates to take from a
    dict or a table, and `factors` gives the levels of text or categorical ones by name; trainers fill both in.
    """

    weights: Array = parameter("real", 0, axes="K P", prior=NormalInverseGamma)
    intercepts: Array = parameter("location", axes="K")
    scales: Array = parameter("scale", axes="K", tied=True)
    tied: bool = static(default=False)
    columns: tuple[str, ...] | None = static(default=None)
    factors: GivenFactors = static(default=None)
    options = ("tied", "columns")
    closed_form = {"weights": whole_field, "intercepts": whole_field, "scales": whole_states}
    spread = "scales"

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

    def statistics(self, x: Given, weights: Array) -> Residuals:
        inputs = jnp.broadcast_to(x.inputs.T, (self.num_states, *x.inputs.T.shape))
        values = jnp.concatenate([inputs, self._standardized(x)[:, None]], 1)
        return Residuals(Frame.at(*self.line()), Scatter.of(values, weights.T * self.observed(x)[None]))

    def as_slopes(self, weights: Array) -> Array:
        return weights[:, None]

    def line(self) -> tuple[Array, Array, Array]:
        return self.weights[:, None], self.intercepts[:, None], self.scales[:, None]

    def with_line(self, slopes: Array, intercepts: Array) -> Self:
        return self.replace_unchecked(weights=slopes[:, 0], intercepts=intercepts[:, 0])

    def noise(self, means: Array) -> DiagonalGaussian:
        return DiagonalGaussian.unchecked(means=means, scales=self.scales[:, None])

    def tails(self, x: Given) -> Tails:
        own = exact(self)
        return under(Norm(own.intercepts + x.inputs @ own.weights.T, own.scales), x.y, False)

    def start(self, key: Array, x: Given, weights: Array) -> Self:
        flat = Normal.unchecked(means=self.intercepts, scales=self.scales).start(key, x.y, weights)
        rough = self.replace_unchecked(weights=jnp.zeros_like(self.weights), intercepts=flat.means, scales=flat.scales)
        return rough.update(rough.statistics(x, blurred(weights, 0.01)), Rules())

    def sample(self, key: Array, states: Array, covariates: Any = None) -> Array:
        means = self.intercepts[states] + (self.weights[states] * self.select(covariates)).sum(1)
        return means + self.scales[states] * jax.random.normal(key, states.shape)


class _Generalized(Linear, Regression):
    """A response whose density is a function of the linear predictor alone. Its statistics keep the rows."""

    weights: Array = parameter("real", 0, axes="K P")
    intercepts: Array = parameter("real", 0, axes="K")
    columns: tuple[str, ...] | None = static(default=None)
    factors: GivenFactors = static(default=None)

    @staticmethod
    @abc.abstractmethod
    def _log_density(y: Array, predictors: Array) -> Array: ...

    @staticmethod
    @abc.abstractmethod
    def _draw(key: Array, predictors: Array) -> Array: ...

    def log_density(self, x: Given) -> Array:
        y, seen = split_missing(x.y[None])
        return jnp.where(seen, self._log_density(y, jnp.where(seen, self.predictors(x.inputs), 0)), 0).T

    def objective(self, statistics: Rows) -> Terms:
        (y, seen), inputs = split_missing(statistics.x.y[None]), statistics.x.inputs
        counts = statistics.weights.T * seen
        scaling, predictors = Scaling.of(inputs, counts.sum(0)), jnp.where(counts > 0, self.predictors(inputs), 0)

        def expansion() -> Array:
            changes, design = self.changes(inputs, scaling)
            fixed = jax.lax.stop_gradient(jnp.where(significant(counts), predictors, 0))
            slopes = jax.jvp(functools.partial(self._log_density, y), (fixed,), (counts,))[1]
            bends = counts * self._variances(fixed)  # as the links are canonical
            return sum_of_changes(changes, design, slopes) - sum_of_squared_changes(changes, design, bends) / 2

        return Terms(counts, self._log_density(y, predictors), {"weights": scaling}, expansion)

    def unbounded(self, statistics: Rows, free: Array) -> Array:
        inputs, counts = statistics.x.inputs, statistics.weights.T * self.observed(statistics.x)[None]
        information = jnp.where(counts > 0, counts * self._variances(self.predictors(inputs)), 0)
        coefficients = jnp.concatenate([self.weights, self.intercepts[:, None]], 1)
        return runs_to_infinity(coefficients, free, inputs, information, counts.sum(0)) & (counts.sum(1) > 0.5)

    @staticmethod
    @abc.abstractmethod
    def _variances(predictors: Array) -> Array: ...

    def start(self, key: Array, x: Given, weights: Array) -> Self:
        flat = self.replace_unchecked(weights=jnp.zeros_like(self.weights), intercepts=jnp.zeros_like(self.intercepts))
        return numerically(flat, Rows(x, blurred(weights, 0.1)), Rules())

    def sample(self, key: Array, states: Array, covariates: Any = None) -> Array:
        return self._draw(key, self.intercepts[states] + (self.weights[states] * self.select(covariates)).sum(1))


class LogisticRegression(_Generalized):
    """0 or 1, with the log-odds `intercepts` [K] plus `weights` [K, P] times the covariates named in `columns`."""

    support = "binary"

    def means(self, covariates: Array) -> Array:
        return jax.nn.sigmoid(self.predictors(covariates))

    @staticmethod
    def _log_density(y: Array, predictors: Array) -> Array:
        return jax.nn.log_sigmoid((2 * y - 1) * predictors)

    @staticmethod
    def _draw(key: Array, predictors: Array) -> Array:
        return jax.random.bernoulli(key, jax.nn.sigmoid(predictors)).astype(jnp.int32)

    @staticmethod
    def _variances(predictors: Array) -> Array:
        return jax.nn.sigmoid(predictors) * jax.nn.sigmoid(-predictors)

    def tails(self, x: Given) -> Tails:
        y, predictors = x.y[:, None], exact(self.intercepts) + x.inputs @ exact(self.weights).T
        log_no, log_yes = scipy.special.log_expit(-predictors), scipy.special.log_expit(predictors)
        return Tails(log_no + np.log(y), np.where(y == 1, log_yes, log_no), log_yes + np.log(1 - y))


class PoissonRegression(_Generalized):
    """Counts, with the log rate `intercepts` [K] plus `weights` [K, P] times the covariates named in `columns`."""

    support = "count"

    def means(self, covariates: Array) -> Array:
        return jnp.exp(self.predictors(covariates))

    @staticmethod
    def _log_density(y: Array, predictors: Array) -> Array:
        bounded = predictors.clip(-60, 60)  # beyond which the rate would underflow or overflow
        return log_peak_of_count(y) + log_fall(y, jnp.exp(bounded)) + y * jnp.minimum(predictors - bounded, 0)

    @staticmethod
    def _draw(key: Array, predictors: Array) -> Array:
        return draw_poisson(key, jnp.exp(predictors))

    @staticmethod
    def _variances(predictors: Array) -> Array:
        return jnp.exp(predictors.clip(max=60))

    def tails(self, x: Given) -> Tails:
        return under(Counts(np.exp(exact(self.intercepts) + x.inputs @ exact(self.weights).T)), x.y, True)
