"""A linear regression of several correlated responses, which `Autoregression` and `Regression` stand on."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm.emissions.base import split_missing
from jhmm.emissions.gaussian import Gaussian
from jhmm.emissions.glm import Given
from jhmm.emissions.least_squares import Residuals, Scatter
from jhmm.emissions.linear_gaussian import LinearGaussian
from jhmm.numerics import diagonal, einsum
from jhmm.parameters.fields import parameter
from jhmm.summaries import Frame


class VectorRegression(LinearGaussian):
    """D responses are Gaussian about `intercepts` [K, D] plus `weights` [K, D, P] times the inputs."""

    weights: Array = parameter("real", 0, axes="K D P")
    intercepts: Array = parameter("real", 0, axes="K D")
    covariances: Array = parameter("covariance", axes="K D D")
    spread = "covariances"

    def as_slopes(self, weights: Array) -> Array:
        return weights

    def with_line(self, slopes: Array, intercepts: Array) -> Self:
        return self.replace_unchecked(weights=slopes, intercepts=intercepts)

    def line(self) -> tuple[Array, Array, Array]:
        return self.as_slopes(self.weights), self.intercepts, lax.stop_gradient(self._scales())

    def _scales(self) -> Array:
        return jnp.sqrt(diagonal(self.covariances))

    def _means(self, lags: Array) -> Array:
        """Return [K, n, D]."""
        return self.intercepts[:, None] + einsum("kdp,np->knd", self.as_slopes(self.weights), lags)

    def _residuals(self, x: Given) -> Array:
        """Return [K, n, D], with NaN at a gap."""
        y, seen = split_missing(x.y[None])
        return jnp.where(
            seen,
            (y - self.intercepts[:, None]) - einsum("kdp,np->knd", self.as_slopes(self.weights), x.inputs),
            jnp.nan,
        )

    def noise(self, means: Array) -> Gaussian:
        return Gaussian.unchecked(means=means, covariances=self.covariances)

    def log_density(self, x: Given) -> Array:
        alone = jax.tree.map(lambda values: values[:, None], self.noise(jnp.zeros_like(self.intercepts)))
        return jax.vmap(Gaussian.log_density, out_axes=1)(alone, self._residuals(x))[..., 0]

    def statistics(self, x: Given, weights: Array) -> Residuals:
        weights, size = weights.T * self.observed(x)[None], x.inputs.shape[1]
        alone = jax.tree.map(lambda values: values[:, None], self.noise(jnp.zeros_like(self.intercepts)))
        z, unseen = jax.vmap(Gaussian.completed)(alone, self._residuals(x), weights[..., None])
        lags = jnp.broadcast_to(x.inputs.T, (self.num_states, *x.inputs.T.shape))
        scatter = Scatter.of(jnp.concatenate([lags, z[:, 0]], 1), weights)
        squares = scatter.squares + jnp.pad(unseen[None, :, 0], [(0, 0)] * 2 + [(size, 0)] * 2)
        return Residuals(Frame.at(*self.line()), scatter.replace_unchecked(squares=squares))

    def invalid(self, x: Given) -> Array:
        return super().invalid(x.y)

    def observed(self, x: Given) -> Array:
        return super().observed(x.y)
