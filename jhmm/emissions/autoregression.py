"""Observations that depend on the ones before."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm import control
from jhmm.data.containers import Steps
from jhmm.data.lags import GAP
from jhmm.emissions import spread
from jhmm.emissions.base import Emission, count_features, split_missing
from jhmm.emissions.gaussian import Gaussian
from jhmm.emissions.least_squares import Scatter, magnitudes, regress, too_few_rows
from jhmm.emissions.regression import Given, regression_coordinates
from jhmm.emissions.spread import Moments, Widths
from jhmm.numerics import diagonal, einsum, safe_divide
from jhmm.parameters.checks import read_count, read_covariances, read_real, stored
from jhmm.parameters.constraints import Constraint, Covariance, Real
from jhmm.parameters.part import Rules
from jhmm.struct import Tree, static


class Autoregression(Emission):
    """Vector autoregression of order p: x_t is Gaussian about `intercepts[k] + sum_j weights[k, j] @ x_{t-1-j}`.

    `weights` is [K, p, D, D], `intercepts` [K, D] and `covariances` [K, D, D]. For one feature they may be given as
    [K, p], [K] and variances [K]. `fit` takes `order=` and `tied=`.

    The likelihood is conditional on the first p observed steps of each sequence, which score 0. Training conditions
    on the p steps after a missing value too, but queries refuse them unless `condition_after_gaps` is set, which
    `fit` also takes. A sample begins from the first state's own long-run mean.
    """

    weights: Array
    intercepts: Array
    covariances: Array
    tied: bool = static(default=False)
    features: tuple[str, ...] | None = static(default=None)
    condition_after_gaps: bool = static(default=False)

    def __init__(
        self,
        weights: Any,
        intercepts: Any,
        covariances: Any,
        tied: bool = False,
        features: Any = None,
        condition_after_gaps: bool = False,
    ) -> None:
        weights = read_real(weights, "weights", None)
        if weights.ndim == 2:
            intercepts, covariances = (
                read_real(intercepts, "intercepts", "K"),
                read_real(covariances, "covariances", "K"),
            )
            weights, intercepts, covariances = weights[..., None, None], intercepts[:, None], covariances[:, None, None]
        intercepts = read_real(intercepts, "intercepts", "K, D")
        covariances = read_covariances(covariances, "covariances", "K, D, D")
        if (
            not weights.size
            or not weights.shape[:1] + weights.shape[2:] == covariances.shape == intercepts.shape + intercepts.shape[1:]
        ):
            raise ValueError(
                f"weights has shape {weights.shape}, intercepts {intercepts.shape} and covariances "
                f"{covariances.shape}, but they must be [K, p, D, D], [K, D] and [K, D, D]."
            )
        self._assign(
            weights=stored(weights),
            intercepts=stored(intercepts),
            covariances=stored(spread.check_tied(covariances, "covariances", tied)),
            tied=bool(tied),
            features=spread.read_features(features, intercepts.shape[1]),
            condition_after_gaps=bool(condition_after_gaps),
        )

    @classmethod
    def template(
        cls, steps: Steps, num_states: int, order: int = 1, tied: bool = False, condition_after_gaps: bool = False
    ) -> Self:
        size, noise = count_features(steps, cls), Gaussian.template(steps, num_states)
        weights = np.zeros((num_states, read_count(order, "order"), size, size))
        return cls(weights, noise.means, noise.covariances, tied, condition_after_gaps=condition_after_gaps)

    @property
    def num_states(self) -> int:
        return self.intercepts.shape[-2]

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.intercepts.shape[-1:]

    def as_lags(self, steps: Steps | None) -> Any:
        if steps is None:
            return np.full((1, *self.weights.shape[-3:-1]), np.nan, self.weights.dtype)
        y = super().read(steps)
        y = y if self.condition_after_gaps else jnp.where(jnp.isnan(y), GAP, y)
        return jnp.repeat(y[:, None], self.weights.shape[1], 1)

    def read(self, steps: Steps) -> Given:
        """Return each step with its lags, [n, p D]. One that is only conditioned on reads as missing."""
        y, lags = super().read(steps), lax.collapse(steps.lags, 1, 3)
        y = jnp.where((lags == GAP).any(1, keepdims=True) & ~jnp.isnan(y), jnp.inf, y)  # which is invalid
        seen = jnp.isfinite(lags)
        return Given(jnp.where(seen.all(1, keepdims=True) | jnp.isinf(y), y, jnp.nan), jnp.where(seen, lags, 0))

    def invalid(self, x: Given) -> Array:
        return super().invalid(x.y)

    def observed(self, x: Given) -> Array:
        return super().observed(x.y)

    def _slopes(self) -> Array:
        """Return the weights as [K, D, p D]."""
        return lax.collapse(self.weights.swapaxes(1, 2), 2, 4)

    def _scales(self) -> Array:
        return jnp.sqrt(diagonal(self.covariances))

    def state_widths(self) -> Widths:
        return Widths(np.asarray(self.intercepts), spread.deviations(self.covariances), is_regression=True)

    def _means(self, lags: Array) -> Array:
        """Return [K, n, D]."""
        return self.intercepts[:, None] + einsum("kdp,np->knd", self._slopes(), lags)

    def _residuals(self, x: Given) -> Array:
        """Return [K, n, D], with NaN at a gap."""
        y, seen = split_missing(x.y[None])
        return jnp.where(
            seen, (y - self.intercepts[:, None]) - einsum("kdp,np->knd", self._slopes(), x.inputs), jnp.nan
        )

    def _noise(self, means: Array) -> Gaussian:
        return Gaussian.unchecked(means=means, covariances=self.covariances, tied=self.tied)

    def log_density(self, x: Given) -> Array:
        alone = jax.tree.map(lambda values: values[:, None], self._noise(jnp.zeros_like(self.intercepts)))
        return jax.vmap(Gaussian.log_density, out_axes=1)(alone, self._residuals(x))[..., 0]

    def statistics(self, x: Given, weights: Array) -> Scatter:
        weights, size = weights.T * self.observed(x)[None], x.inputs.shape[1]
        alone = jax.tree.map(lambda values: values[:, None], self._noise(jnp.zeros_like(self.intercepts)))
        z, unseen = jax.vmap(Gaussian.completed)(alone, self._residuals(x), weights[..., None])
        lags = jnp.broadcast_to(x.inputs.T, (self.num_states, *x.inputs.T.shape))
        scatter = Scatter.of(jnp.concatenate([lags, z[:, 0]], 1), weights)
        return scatter.replace_unchecked(
            squares=scatter.squares + jnp.pad(unseen[None, :, 0], [(0, 0)] * 2 + [(size, 0)] * 2)
        )

    def _estimate(self, statistics: Scatter, rules: Rules) -> tuple[Self, Gaussian, Moments]:
        """Return the best coefficients, and the noise about them as a family with its statistics."""
        (num_states, order, size, _), scales = self.weights.shape, self._scales()
        slopes, shifts, squares = regress(statistics, order * size, rules)
        weights = self.weights + (slopes * scales[..., None]).reshape(num_states, size, order, size).swapaxes(1, 2)
        best = self.replace_unchecked(weights=weights, intercepts=self.intercepts + shifts * scales)
        noise = self._noise(magnitudes(statistics, best._slopes(), best.intercepts))
        return best, noise, Moments(statistics.count.T, jnp.zeros_like(shifts), squares)

    def _total(self, statistics: Scatter) -> Array:
        """Return the covariance of the observations, [D, D], which is the same at every step of EM."""
        scales, size = self._scales(), self.intercepts.shape[1]
        by_state = statistics.moved(-self._slopes() / scales[..., None], -self.intercepts / scales, scales)
        pooled = jax.tree.map(lambda values: values.swapaxes(0, 1), by_state).pooled()
        return safe_divide(pooled.squares[0, 0, -size:, -size:], pooled.count)

    def update(self, statistics: Scatter, rules: Rules) -> Self:
        best, noise, moments = self._estimate(statistics, rules)
        return best.replace_unchecked(covariances=noise.update(moments, Rules(), self._total(statistics)).covariances)

    def collapsed(self, statistics: Scatter, rules: Rules, x: Given | None) -> Array:
        _, noise, moments = self._estimate(statistics, rules)
        few = too_few_rows(statistics, self._slopes().shape[2]) & (not self.tied)
        return (noise.collapsed(moments, Rules(), None, self._total(statistics)) | few) & (
            "covariances" not in rules.frozen
        )

    def restate(self, statistics: Scatter, other: Self) -> Scatter:
        scales = self._scales()
        slopes, shifts = (
            (other._slopes() - self._slopes()) / scales[..., None],
            (other.intercepts - self.intercepts) / scales,
        )
        return statistics.moved(slopes, shifts, scales / other._scales())

    def constraints(self) -> dict[str, Constraint]:
        scales = self._scales()
        return {
            "weights": Real(self.weights, 0.3 * scales[:, None, :, None] / scales[:, None, None, :]),
            "intercepts": Real(self.intercepts, scales),
            "covariances": Covariance(self.covariances, self.tied),
        }

    def coordinates(self, key: Array, x: Given) -> Array:
        return regression_coordinates(key, x.y, x.inputs)

    def start(self, key: Array, x: Given, weights: Array) -> Self:
        flat = self._noise(self.intercepts).start(key, x.y, weights)
        rough = self.replace_unchecked(
            weights=jnp.zeros_like(self.weights), intercepts=flat.means, covariances=flat.covariances
        )
        # Every row counts a little, so that a small cluster is not fitted exactly.
        weights += 0.01 / self.num_states * weights.sum(1, keepdims=True)
        return rough.update(rough.statistics(x, weights), Rules())

    def sample(self, key: Array, states: Array, covariates: Any = None) -> Array:
        shocks, (order, size) = self._noise(self.intercepts).sample(key, states), self.weights.shape[1:3]
        if not len(states):
            return shocks
        level = jnp.linalg.solve(jnp.eye(size) - self.weights[states[0]].sum(0), self.intercepts[states[0]])

        def step(lags: Array, given: tuple[Array, Array]) -> tuple[Array, Array]:
            x = given[1] + einsum("pij,pj->i", self.weights[given[0]], lags)
            return jnp.concatenate([x[None], lags[:-1]]), x

        return control.scan(step, jnp.tile(jnp.where(jnp.isfinite(level), level, 0), (order, 1)), (states, shocks))[1]

    def expected(self, weights: Array, steps: Steps) -> Array:
        if steps.lags is None:
            raise ValueError("The mean of an Autoregression depends on the steps before; use jhmm.forecast.")
        lags = lax.collapse(steps.lags, 1, 3)
        return einsum("nk,knd->nd", weights, self._means(jnp.where(lags == GAP, jnp.nan, lags)))

    def levels(self, x: Given) -> Array:
        seen = self.observed(x)[:, None]
        return self._means(safe_divide((seen * x.inputs).sum(0, keepdims=True), seen.sum()))[:, 0]


def condition_after_gaps(model: Tree) -> Tree:
    """Return a model, fit, classifier or family whose autoregressions condition on the p steps after each gap.

    Those steps then score 0, as the first p of a sequence do, and say nothing about their states. It is the
    likelihood that training maximises. It compares only between models of one order, on data with the same gaps.

    >>> import jhmm
    >>> model = jhmm.HMM([1], [[1]], jhmm.emissions.Autoregression([[1]], [0], [1]))
    >>> print(jhmm.surprise(jhmm.condition_after_gaps(model), [0, 0, float("nan"), 50, 50]) > 0)
    [False  True False False  True]
    """

    def is_autoregression(node: object) -> bool:
        return isinstance(node, Autoregression)

    return jax.tree.map(
        lambda node: node.replace_unchecked(condition_after_gaps=True) if is_autoregression(node) else node,
        model,
        is_leaf=is_autoregression,
    )
