"""Real numbers with heavy tails."""

import math
from typing import Self

import jax
import jax.numpy as jnp
import scipy
from jax import Array

from jhmm.emissions.density import Density
from jhmm.emissions.special import log_half_step
from jhmm.emissions.tails import Distribution
from jhmm.parameters.fields import parameter


def _without_outliers(x: Array, share: Array | float) -> Array:
    """Return rows [n, D] with that share at either end drawn in, as one outlier would get a cluster to itself."""
    x = x.reshape(len(x), -1)
    low, high = jnp.nanquantile(x, jnp.array([share, 1 - share]), 0, method="nearest", keepdims=True)
    return jnp.clip(x, low, high)


class StudentT(Density):
    """Student's t distribution, for real numbers with heavy tails.

    `means`, `scales` and the `degrees` of freedom are each [K], or [K, D] for D independent features. Its M-step needs
    all rows of the data.
    """

    means: Array = parameter("location")
    scales: Array = parameter("scale")
    degrees: Array = parameter("positive", start=4)

    def logpdf(self, x: Array) -> Array:
        half, z = self.degrees / 2, (x - self.means) * (jax.lax.rsqrt(self.degrees) / self.scales)
        log_height = log_half_step(half) - 0.5 * math.log(2 * math.pi) - jnp.log(self.scales)
        return log_height - (half + 0.5) * jnp.log1p(z * z)

    def coordinates(self, key: Array, x: Array) -> Array:
        return _without_outliers(x, 0.002 * 50 ** jax.random.uniform(key))

    def start(self, key: Array, x: Array, weights: Array) -> Self:
        means, scales = self.moments(key, _without_outliers(x, 0.03), weights)
        return self.with_columns(means=means, scales=scales)

    def draw(self, key: Array) -> Array:
        return self.means + self.scales * jax.random.t(key, self.degrees, self.degrees.shape)

    def mean(self) -> Array:
        """Return the centres, which are the means where `degrees` exceeds 1."""
        return self.means

    def variance(self) -> Array:
        """Return the variances, which are infinite unless `degrees` exceeds 2."""
        excess = jnp.where(self.degrees > 2, self.degrees - 2, 1)
        return jnp.where(self.degrees <= 2, jnp.inf, self.scales**2 * (self.degrees / excess))

    def to_scipy(self) -> Distribution:
        return scipy.stats.t(self.degrees, self.means, self.scales)
