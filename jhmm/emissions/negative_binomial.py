"""Counts that vary more than Poisson's."""

import math
from typing import Self

import jax
import jax.numpy as jnp
import scipy
from jax import Array

from jhmm.emissions.density import Density
from jhmm.emissions.special import draw_poisson, log_fall, log_peak_of_count, stirling_error
from jhmm.emissions.tails import Distribution
from jhmm.numerics import safe_divide
from jhmm.parameters.constraints import Positive
from jhmm.parameters.fields import parameter
from jhmm.parameters.rules import Rules, frozen_entries
from jhmm.parameters.tables import visited
from jhmm.summaries import Rows


def negative_binomial_log_density(x: Array, mean: Array, dispersion: Array) -> Array:
    """Return log p(x), as that of two Poisson counts, x and `dispersion`, given their sum."""
    stretch = (dispersion + x) / (dispersion + mean)
    excess = (mean - x) * (dispersion / (dispersion + mean))
    falls = log_fall(x, mean * stretch, excess) + log_fall(dispersion, dispersion * stretch, -excess)
    peaks = log_peak_of_count(x) - 0.5 * jnp.log1p(x / dispersion)
    return falls + peaks + stirling_error(dispersion + x) - stirling_error(dispersion)


class NegativeBinomial(Density):
    """Counts that vary more than a Poisson's: with the mean m and the dispersion r, the variance is m + m² / r.

    `means` and `dispersions` are each [K], or [K, D] for D independent features. Its M-step needs all rows of the data.
    """

    means: Array = parameter("positive")
    dispersions: Array = parameter("positive", start=5)
    support = "count"
    closed_form = {"means": frozen_entries}

    def logpdf(self, x: Array) -> Array:
        return negative_binomial_log_density(x, self.means, self.dispersions)

    def update(self, statistics: Rows, rules: Rules) -> Self:
        """Whatever the dispersion, the best mean is that of the rows."""
        (x, seen), means = self.filled(statistics.x), self.by_feature().means
        weights = statistics.weights.T[:, None] * seen[None]
        count, excess = weights.sum(2), (weights * (x[None] - means[..., None])).sum(2)
        best = jnp.maximum(means + safe_divide(excess, count), means * math.exp(Positive.least_change))
        return self.with_columns(means=jnp.where(visited(count), best, means))

    def coordinates(self, key: Array, x: Array) -> Array:
        return jnp.sqrt(x).reshape(len(x), -1)

    def start(self, key: Array, x: Array, weights: Array) -> Self:
        means = self.moments(key, x, weights)[0]
        return self.with_columns(means=jnp.maximum(means, 0.1 * means.mean(0, keepdims=True).clip(1e-3, 1)))

    def draw(self, key: Array) -> Array:
        rate_key, count_key = jax.random.split(key)
        return draw_poisson(count_key, self.means * jax.random.gamma(rate_key, self.dispersions) / self.dispersions)

    def mean(self) -> Array:
        return self.means

    def variance(self) -> Array:
        return self.means * (1 + self.means / self.dispersions)

    def to_scipy(self) -> Distribution:
        return scipy.stats.nbinom(self.dispersions, self.dispersions / (self.dispersions + self.means))
