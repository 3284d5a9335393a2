"""Generalised linear models: responses about a linear predictor, under its canonical link."""

import abc
import functools
from typing import NamedTuple, Self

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
from jhmm.emissions.binomial import Successes
from jhmm.emissions.diagonal import DiagonalGaussian, Normal
from jhmm.emissions.least_squares import Residuals, Scatter, regress
from jhmm.emissions.linear_gaussian import LinearGaussian
from jhmm.emissions.poisson import Poisson
from jhmm.emissions.predictive import Components
from jhmm.emissions.special import draw_poisson, log_fall, log_peak_of_count
from jhmm.emissions.spread import Widths
from jhmm.emissions.tails import Counts, Norm, Tails, exact, under
from jhmm.numerics import einsum, safe_divide, safe_log
from jhmm.parameters.constraints import Scaling
from jhmm.parameters.fields import parameter
from jhmm.parameters.linear import Linear, OnCovariates, runs_to_infinity, sum_of_changes, sum_of_squared_changes
from jhmm.parameters.maximizing import numerically
from jhmm.parameters.normal_priors import NormalInverseGamma
from jhmm.parameters.part import Terms
from jhmm.parameters.rules import Rules, whole_field, whole_states
from jhmm.parameters.tables import significant
from jhmm.struct import Tree, static
from jhmm.summaries import Frame, Rows

MOST_PRODUCTS = 100  # of residuals and inputs, to cluster by


class Given(NamedTuple):
    """Responses with what they are regressed on."""

    y: Array  # [n, ...]
    inputs: Array  # [n, P]
    trials: Array | None = None  # [n], that successes are out of


def regression_coordinates(y: Array, inputs: Array) -> Array:
    """Return positions for responses [n, D]. Regimes may differ in level, in noise or in slope.

    The residuals of one pooled line show the first two, and their products with the inputs show the last. Each is
    squeezed, as a long tail would take most of the clusters.
    """
    seen = ~any_by_row(jnp.isnan(y), jnp.isnan(inputs))
    y, inputs = standardize(y, 1.0 * seen), standardize(inputs, 1.0 * seen)
    slopes = regress(Scatter.of(jnp.concatenate([inputs, y], 1).T[None], 1.0 * seen[None]), inputs.shape[1]).slopes
    residuals = jnp.arcsinh(standardize(y - einsum("np,dp->nd", inputs, slopes[0]), 1.0 * seen))
    inputs = jnp.arcsinh(inputs[:, : max(MOST_PRODUCTS // y.shape[1], 1)])  # an autoregression's latest lags
    products = (residuals[:, :, None] * inputs[:, None]).reshape(len(y), -1)
    return jnp.where(seen[:, None], jnp.concatenate([residuals, products], 1), jnp.nan)


class Response(OnCovariates, Emission):
    """One response a step, given covariates."""

    @abc.abstractmethod
    def means(self, covariates: Array) -> Array:
        """Return the expected response, [K, n], at its own covariates [n, P]."""

    def response(self, covariates: Array) -> tuple[str, Array]:
        """Return what its weights act on, for `plot.effects`."""
        return "mean", self.means(covariates)

    def read(self, steps: Steps) -> Given:
        return Given(super().read(steps), self.select(steps.covariates))

    def check(self, steps: Steps, place: Place) -> None:
        super().check(steps, place)
        self.check_covariates(steps, place)

    def invalid(self, x: Given) -> Array:
        return super().invalid(x.y) | any_by_row(~jnp.isfinite(x.inputs))

    def observed(self, x: Given) -> Array:
        return ~jnp.isnan(x.y)

    def _means_at(self, covariates: Tree) -> Array:
        """Return the expected response at one row of covariates, [K]."""
        return self.means(self.select(covariates))[:, 0]

    def levels(self, x: Given) -> Array:
        seen = self.observed(x)[None]
        return safe_divide(jnp.where(seen, self.means(x.inputs), 0).sum(1, keepdims=True), seen.sum())

    def coordinates(self, key: Array, x: Given) -> Array:
        return regression_coordinates(x.y[:, None], x.inputs)


class LinearRegression(Linear, Response, LinearGaussian):
    """A normal response whose mean in state k is `intercepts[k] + weights[k] @ covariates`.

    Args:
        weights: [K, P], for P covariates.
        intercepts: [K].
        scales: The standard deviations of the noise, [K].
        tied: Whether all states share one scale. `fit` takes it too.
        columns: The names of the covariates to take from a dict or a table. Trainers fill it in.
        factors: The levels of each text or categorical covariate, by its name. Trainers fill it in.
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

    def at_step(self, covariates: Tree) -> Components:
        return Components.of(Normal.unchecked(means=self._means_at(covariates), scales=self.scales))

    def tails(self, x: Given) -> Tails:
        own = exact(self)
        return under(Norm(own.intercepts + x.inputs @ own.weights.T, own.scales), x.y, False)

    def start(self, key: Array, x: Given, weights: Array) -> Self:
        flat = Normal.unchecked(means=self.intercepts, scales=self.scales).start(key, x.y, weights)
        rough = self.replace_unchecked(weights=jnp.zeros_like(self.weights), intercepts=flat.means, scales=flat.scales)
        return rough.update(rough.statistics(x, blurred(weights, 0.01)), Rules())

    def sample(self, key: Array, states: Array, covariates: Tree = None) -> Array:
        means = self.intercepts[states] + (self.weights[states] * self.select(covariates)).sum(1)
        return means + self.scales[states] * jax.random.normal(key, states.shape)


class Canonical(Linear, Response):
    """A response whose density is a function of the linear predictor alone. Its statistics keep the rows.

    For a `Regression`, it also scores and trains D responses [n, D], with weights [K, D, P] and intercepts [K, D].
    """

    weights: Array = parameter("real", 0, axes="K P")
    intercepts: Array = parameter("real", 0, axes="K")
    columns: tuple[str, ...] | None = static(default=None)
    factors: GivenFactors = static(default=None)

    @staticmethod
    @abc.abstractmethod
    def _log_density(y: Array, trials: Array | None, predictors: Array) -> Array: ...

    @staticmethod
    @abc.abstractmethod
    def _variances(trials: Array | None, predictors: Array) -> Array: ...

    @staticmethod
    @abc.abstractmethod
    def _draw(key: Array, predictors: Array) -> Array: ...

    def _by_column(self, x: Given) -> tuple[Array, Array, Array | None]:
        """Return the responses, where they are observed, and any trials, with the axes of the predictors."""
        y, seen = split_missing(x.y.T[None])
        return y, seen, None if x.trials is None else jnp.expand_dims(x.trials, tuple(range(y.ndim - 1)))

    def _counts(self, statistics: Rows) -> tuple[Array, Array]:
        """Return the weight of each row on each predictor, [K, ..., n], and on all together, [n]."""
        seen = self._by_column(statistics.x)[1]
        counts = jnp.expand_dims(statistics.weights.T, tuple(range(1, seen.ndim - 1))) * seen
        return counts, counts.reshape(-1, counts.shape[-1]).sum(0)

    def log_density(self, x: Given) -> Array:
        y, seen, trials = self._by_column(x)
        terms = jnp.where(seen, self._log_density(y, trials, jnp.where(seen, self.predictors(x.inputs), 0)), 0)
        return terms.sum(tuple(range(1, terms.ndim - 1))).T

    def objective(self, statistics: Rows) -> Terms:
        (y, _, trials), (counts, mass) = self._by_column(statistics.x), self._counts(statistics)
        inputs, log_density = statistics.x.inputs, functools.partial(self._log_density, y, trials)
        scaling, predictors = Scaling.of(inputs, mass), jnp.where(counts > 0, self.predictors(inputs), 0)

        def expansion() -> Array:
            changes, design = self.changes(inputs, scaling)
            fixed = jax.lax.stop_gradient(jnp.where(significant(counts), predictors, 0))
            slopes = jax.jvp(log_density, (fixed,), (counts,))[1]
            bends = counts * self._variances(trials, fixed)  # as the links are canonical
            return sum_of_changes(changes, design, slopes) - sum_of_squared_changes(changes, design, bends) / 2

        return Terms(counts, log_density(predictors), {"weights": scaling}, expansion)

    def unbounded(self, statistics: Rows, free: Array) -> Array:
        inputs, (counts, mass) = statistics.x.inputs, self._counts(statistics)
        variances = self._variances(self._by_column(statistics.x)[2], self.predictors(inputs))
        by_predictor = (
            jnp.concatenate([self.weights, self.intercepts[..., None]], -1),
            free,
            jnp.where(counts > 0, counts * variances, 0),
        )
        coefficients, free, information = (each.reshape(-1, each.shape[-1]) for each in by_predictor)
        found = runs_to_infinity(coefficients, free, inputs, information, mass).reshape(self.intercepts.shape)
        return (found & (counts.sum(-1) > 0.5)).reshape(len(counts), -1).any(1)

    def start(self, key: Array, x: Given, weights: Array) -> Self:
        flat = self.replace_unchecked(weights=jnp.zeros_like(self.weights), intercepts=jnp.zeros_like(self.intercepts))
        return numerically(flat, Rows(x, blurred(weights, 0.1)), Rules())

    def sample(self, key: Array, states: Array, covariates: Tree = None) -> Array:
        return self._draw(key, self.intercepts[states] + (self.weights[states] * self.select(covariates)).sum(1))


def _poisson_by_logs(y: Array, log_rates: Array) -> Array:
    bounded = log_rates.clip(-60, 60)  # beyond which the rate would underflow or overflow
    below = jnp.where(y > 0, jnp.minimum(log_rates - bounded, 0), 0)
    return log_peak_of_count(y) + log_fall(y, jnp.exp(bounded)) + y * below


class LogisticRegression(Canonical):
    """A response of 0 or 1, whose log-odds in state k are `intercepts[k] + weights[k] @ covariates`.

    `weights` is [K, P] and `intercepts` is [K]. `columns` and `factors` are as for `LinearRegression`.
    """

    support = "binary"

    def means(self, covariates: Array) -> Array:
        return jax.nn.sigmoid(self.predictors(covariates))

    @staticmethod
    def _log_density(y: Array, trials: Array | None, predictors: Array) -> Array:
        if trials is None:
            return jax.nn.log_sigmoid((2 * y - 1) * predictors)
        # The successes and the failures are Poisson, given their total.
        both = ((y, predictors), (trials - y, -predictors))
        hits, misses = (_poisson_by_logs(count, safe_log(trials) + jax.nn.log_sigmoid(odds)) for count, odds in both)
        return hits + misses - log_peak_of_count(trials)

    @staticmethod
    def _draw(key: Array, predictors: Array) -> Array:
        return jax.random.bernoulli(key, jax.nn.sigmoid(predictors)).astype(jnp.int32)

    @staticmethod
    def _variances(trials: Array | None, predictors: Array) -> Array:
        return (1 if trials is None else trials) * jax.nn.sigmoid(predictors) * jax.nn.sigmoid(-predictors)

    def at_step(self, covariates: Tree) -> Components:
        return Successes.components(self._means_at(covariates))

    def tails(self, x: Given) -> Tails:
        y, predictors = x.y[:, None], exact(self.intercepts) + x.inputs @ exact(self.weights).T
        log_no, log_yes = scipy.special.log_expit(-predictors), scipy.special.log_expit(predictors)
        return Tails(log_no + np.log(y), np.where(y == 1, log_yes, log_no), log_yes + np.log(1 - y))


class PoissonRegression(Canonical):
    """A Poisson count whose log rate in state k is `intercepts[k] + weights[k] @ covariates`.

    `weights` is [K, P] and `intercepts` is [K]. `columns` and `factors` are as for `LinearRegression`.
    """

    support = "count"

    def means(self, covariates: Array) -> Array:
        return jnp.exp(self.predictors(covariates))

    @staticmethod
    def _log_density(y: Array, trials: Array | None, predictors: Array) -> Array:
        return _poisson_by_logs(y, predictors)

    @staticmethod
    def _draw(key: Array, predictors: Array) -> Array:
        return draw_poisson(key, jnp.exp(predictors))

    @staticmethod
    def _variances(trials: Array | None, predictors: Array) -> Array:
        return jnp.exp(predictors.clip(max=60))

    def at_step(self, covariates: Tree) -> Components:
        return Components.of(Poisson.unchecked(rates=self._means_at(covariates)))

    def tails(self, x: Given) -> Tails:
        return under(Counts(np.exp(exact(self.intercepts) + x.inputs @ exact(self.weights).T)), x.y, True)
