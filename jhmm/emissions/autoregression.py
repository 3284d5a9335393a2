"""Observations that depend on the ones before."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm.clustering import moving_average
from jhmm.data.containers import Steps
from jhmm.data.lags import GAP
from jhmm.data.levels import Numbers
from jhmm.emissions.base import Emission, blurred, split_missing
from jhmm.emissions.gaussian import Gaussian
from jhmm.emissions.glm import Given, regression_coordinates
from jhmm.emissions.recurrence import Restart
from jhmm.emissions.spread import Widths, deviations
from jhmm.emissions.tails import Norm, Tails, exact, under
from jhmm.emissions.vector_regression import VectorRegression
from jhmm.numerics import einsum, safe_divide
from jhmm.parameters.checks import read_count, read_real
from jhmm.parameters.constraints import Constraint, Real, Scaling, Slopes
from jhmm.parameters.fields import parameter
from jhmm.parameters.normal_priors import NormalInverseWishart
from jhmm.parameters.rules import Rules, whole_field, whole_states
from jhmm.struct import Tree, static


class _Lags(Slopes):
    """Weights on earlier values. Until the data show otherwise, those are taken to vary as the noise does."""

    scales: Array = dataclasses.field(kw_only=True)

    def scaled(self, scaling: Scaling, centred: bool) -> Self:
        return Slopes.scaled(self.replace_unchecked(unit=self.scales[:, None, :, None]), scaling, centred)


class Autoregression(VectorRegression):
    """A vector autoregression of order p, with its own coefficients and noise in each state.

        x_t = intercepts[k] + sum_j weights[k, j] @ x_{t-1-j} + Gaussian noise

    The likelihood conditions on the first p observed steps of each sequence. A new sample starts from the long-run mean
    of its first state. `fit` takes `order=`, `tied=` and `condition_after_gaps=`.

    Args:
        weights: [K, p, D, D], with the latest lag first. For one feature, it may be [K, p].
        intercepts: [K, D], or for one feature [K].
        covariances: Those of the noise, [K, D, D], or for one feature the variances, [K].
        tied: Whether all states share one covariance.
        features: The names of the columns to take from a table. Trainers fill it in.
        condition_after_gaps: Whether queries condition on the p steps after a missing value, as training always does.
            Otherwise they raise an error for such data.
    """

    weights: Array = parameter("real", 0, axes="K p D D", prior=NormalInverseWishart)
    intercepts: Array = parameter("real", 0, axes="K D", prior=NormalInverseWishart)
    covariances: Array = parameter("covariance", axes="K D D", prior=NormalInverseWishart, tied=True)
    tied: bool = static(default=False)
    features: tuple[str, ...] | None = static(default=None)
    condition_after_gaps: bool = static(default=False)

    options = ("order", "tied", "condition_after_gaps")
    closed_form = {"weights": whole_field, "intercepts": whole_field, "covariances": whole_states}

    def __post_init__(self) -> None:
        if (weights := read_real(self.weights, "weights", None)).ndim == 2:
            self._assign(
                weights=weights[..., None, None],
                intercepts=read_real(self.intercepts, "intercepts", "K")[:, None],
                covariances=read_real(self.covariances, "covariances", "K")[:, None, None],
            )
        super().__post_init__()
        self._assign(condition_after_gaps=bool(self.condition_after_gaps))

    @classmethod
    def template(cls, steps: Steps, num_states: int, order: int = 1, **options: Any) -> Self:
        (size,) = Gaussian.template(steps, num_states).event_shape
        return cls.of_sizes({"K": num_states, "p": read_count(order, "order"), "D": size}, **options)

    def as_lags(self, steps: Steps | None) -> Numbers:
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

    def as_slopes(self, weights: Array) -> Array:
        return lax.collapse(weights.swapaxes(1, 2), 2, 4)

    def with_line(self, slopes: Array, intercepts: Array) -> Self:
        num_states, order, size, _ = self.weights.shape
        weights = slopes.reshape(num_states, size, order, size).swapaxes(1, 2)
        return self.replace_unchecked(weights=weights, intercepts=intercepts)

    def state_widths(self) -> Widths:
        return Widths(np.asarray(self.intercepts), deviations(self.covariances), is_regression=True)

    def own_constraints(self, rules: Rules) -> dict[str, Constraint]:
        scales = self._scales()
        return super().own_constraints(rules) | {
            "weights": _Lags(
                self.weights, 0.3 * scales[:, None, :, None] / scales[:, None, None, :], axes=(-3, -1), scales=scales
            ),
            "intercepts": Real(self.intercepts, scales),
        }

    def tails(self, x: Given) -> Tails:
        own = exact(self)
        means = own.intercepts + np.einsum(
            "kpij,npj->nki", own.weights, x.inputs.reshape(len(x.y), *own.weights.shape[1:3])
        )
        return under(Norm(means, deviations(own.covariances)), x.y, False)

    def coordinates(self, key: Array, x: Given) -> Array:
        points, seen = split_missing(regression_coordinates(x.y, x.inputs))
        averages = moving_average(points, 1.0 * seen[:, 0], 3)  # as one step says little about its dynamics
        return jnp.where(seen, averages, jnp.nan)

    def start(self, key: Array, x: Given, weights: Array) -> Self:
        flat = self.noise(self.intercepts).start(key, x.y, weights)
        rough = self.replace_unchecked(
            weights=jnp.zeros_like(self.weights), intercepts=flat.means, covariances=flat.covariances
        )
        return rough.update(rough.statistics(x, blurred(weights, 0.01)), Rules())

    def sample(self, key: Array, states: Array, covariates: Tree = None, restart: Restart | None = None) -> Array:
        shocks, (order, size) = self.noise(self.intercepts).sample(key, states), self.weights.shape[1:3]
        if not len(states):
            return shocks
        if restart is None:
            level = jnp.linalg.solve(jnp.eye(size) - self.weights[states[0]].sum(0), self.intercepts[states[0]])
            restart = Restart(jnp.tile(jnp.where(jnp.isfinite(level), level, 0), (order, 1)), 0)

        def draw(lags: Array, given: tuple[Array, Array]) -> Array:
            return given[1] + einsum("pij,pj->i", self.weights[given[0]], lags)

        return restart.run(draw, (states, shocks))

    def mean(self) -> Array:
        raise ValueError("The mean of an Autoregression depends on the steps before; use jhmm.forecast.")

    def levels(self, x: Given) -> Array:
        seen = self.observed(x)[:, None]
        return self._means(safe_divide((seen * x.inputs).sum(0, keepdims=True), seen.sum()))[:, 0]


def condition_after_gaps(model: Tree) -> Tree:
    """Return a copy of a model, fit, classifier or family whose autoregressions accept data with gaps.

    The copy conditions on the p steps after each gap, as it does on the first p of a sequence. Those steps add nothing
    to the log-likelihood, and say nothing about their states. This is the likelihood that training maximises. Compare
    it only between models of the same order, on data with the same gaps.

    >>> import jhmm
    >>> model = jhmm.HMM([1], [[1]], jhmm.emissions.Autoregression([[1]], [0], [1]))
    >>> print(jhmm.surprise(jhmm.condition_after_gaps(model), [0, 0, float("nan"), 50, 50]) > 0)
    [False  True False False  True]
    """

    def is_autoregression(node: object) -> bool:
        return isinstance(node, Emission) and "condition_after_gaps" in vars(node)

    return jax.tree.map(
        lambda node: node.replace_unchecked(condition_after_gaps=True) if is_autoregression(node) else node,
        model,
        is_leaf=is_autoregression,
    )
