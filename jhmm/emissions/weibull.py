"""Positive numbers, such as waiting times."""

import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from jhmm.emissions import spread
from jhmm.emissions.density import Density
from jhmm.emissions.spread import Widths
from jhmm.emissions.tails import Distribution
from jhmm.numerics import limits
from jhmm.parameters.fields import parameter
from jhmm.parameters.rules import Rules
from jhmm.summaries import Rows


class Weibull(Density):
    """The Weibull distribution, for positive numbers such as waiting times: P(X > x) = exp(-(x / scale) ** shape).

    `shapes` and `scales` are each [K], or [K, D] for D independent features.
    """

    shapes: Array = parameter("positive")
    scales: Array = parameter("positive")
    support = "positive"

    def logpdf(self, x: Array) -> Array:
        z = self.shapes * jnp.log(x / self.scales)
        return jnp.log(self.shapes) - jnp.log(x) + z - jnp.exp(z)

    def coordinates(self, key: Array, x: Array) -> Array:
        return jnp.cbrt(x).reshape(len(x), -1)

    def start(self, key: Array, x: Array, weights: Array) -> Self:
        means, deviations = self.moments(key, jnp.log(x), weights)  # those of a Gumbel distribution
        shapes = (math.pi / math.sqrt(6) / deviations).clip(0.2, 1 / limits().eps)
        return self.with_columns(shapes=shapes, scales=jnp.exp(means + np.euler_gamma / shapes))

    def collapsed(self, statistics: Rows, rules: Rules, x: Array | None) -> Array:
        one = self.by_feature()
        widths = one.scales / one.shapes
        spike = spread.on_one_value(None if rules.holds_apart("shapes") else x, one.scales, widths)
        return (
            spread.on_floor(self._counts(statistics), 1 + abs(jnp.log(one.scales)), 1 / (64 * one.shapes)) | spike
        ) & rules.trains("shapes")

    def widened(self, least: Array) -> Self:
        one = self.by_feature()
        return self.with_columns(shapes=jnp.minimum(one.shapes, one.scales / least))

    def state_widths(self) -> Widths:
        return Widths(self._on_host("scales"), self._on_host("scales") / self._on_host("shapes"))

    def draw(self, key: Array) -> Array:
        powers = jax.random.exponential(key, self.shapes.shape) ** (1 / self.shapes)
        return jnp.maximum(self.scales * powers, limits().tiny)

    def mean(self) -> Array:
        return self.scales * jnp.exp(jax.lax.lgamma(1 + 1 / self.shapes))

    def variance(self) -> Array:
        # The log of Gamma(1 + 2t) / Gamma(1 + t)² cancels for a small t, where its series in zeta(n) takes over.
        t = 1 / self.shapes
        zetas = {2: 1.6449340668, 3: 1.2020569032, 4: 1.0823232337, 5: 1.0369277551, 6: 1.0173430620, 7: 1.0083492774}
        series = sum(zeta * (2**n - 2) / n * (-jnp.minimum(t, 1)) ** n for n, zeta in zetas.items())
        direct = jax.lax.lgamma(1 + 2 * t) - 2 * jax.lax.lgamma(1 + t)
        return self.mean() ** 2 * jnp.expm1(jnp.where(t < (0.125 if limits().bits == 32 else 0.01), series, direct))

    def to_scipy(self) -> Distribution:
        return scipy.stats.weibull_min(self.shapes, scale=self.scales)
