"""Shares between 0 and 1."""

from typing import Self

import jax
import jax.numpy as jnp
import scipy
from jax import Array

from jhmm.emissions import spread
from jhmm.emissions.density import Density
from jhmm.emissions.special import log_fall, log_peak
from jhmm.emissions.tails import Distribution
from jhmm.numerics import limits
from jhmm.parameters.fields import parameter
from jhmm.parameters.rules import Rules
from jhmm.summaries import Rows


class Beta(Density):
    """The beta distribution, for proportions strictly between 0 and 1.

    The shapes `alphas` and `betas` are each [K], or [K, D] for D independent features.
    """

    alphas: Array = parameter("positive")
    betas: Array = parameter("positive")
    support = "unit"

    def logpdf(self, x: Array) -> Array:
        # As two Poisson counts given their sum, which stays accurate for large shapes.
        a, b, total = self.alphas, self.betas, self.alphas + self.betas
        excess = b * x - a * (1 - x)
        falls = log_fall(a, total * x, excess) + log_fall(b, total * (1 - x), -excess)
        peaks = log_peak(a) + log_peak(b) - log_peak(total) + jnp.log(a * (b / total))
        return falls + peaks - jnp.log(x) - jnp.log1p(-x)

    def coordinates(self, key: Array, x: Array) -> Array:
        return jnp.arcsin(jnp.sqrt(x)).reshape(len(x), -1)  # gives every mean about the same spread

    def start(self, key: Array, x: Array, weights: Array) -> Self:
        means, scales = self.moments(key, x, weights)
        means = means.clip(limits().tiny ** 0.5, 1 - limits().eps)
        totals = (means * (1 - means) / scales**2 - 1).clip(0.5, limits().eps ** -2)
        return self.with_columns(alphas=means * totals, betas=(1 - means) * totals)

    def collapsed(self, statistics: Rows, rules: Rules, x: Array | None) -> Array:
        one = self.by_feature()
        means = one.mean()
        widths = jnp.sqrt(means * (1 - means) / (one.alphas + one.betas + 1))
        spike = spread.on_one_value(None if any(map(rules.holds_apart, self.declared)) else x, means, widths)
        logits, of_logits = jnp.log(one.alphas / one.betas), jnp.sqrt(1 / one.alphas + 1 / one.betas)
        flat = spread.on_floor(self._counts(statistics), 1 + abs(logits), of_logits / 64)
        return (flat | spike) & all(map(rules.trains, self.declared))

    def widened(self, least: Array) -> Self:
        one = self.by_feature()
        means = one.mean()
        factors = jnp.fmin(jnp.maximum(means * (1 - means) / least**2, 1) / (one.alphas + one.betas), 1)
        return self.with_columns(alphas=factors * one.alphas, betas=factors * one.betas)

    def draw(self, key: Array) -> Array:
        return jax.random.beta(key, self.alphas, self.betas).clip(limits().tiny, 1 - limits().epsneg)

    def mean(self) -> Array:
        return self.alphas / (self.alphas + self.betas)

    def variance(self) -> Array:
        totals = self.alphas + self.betas
        return (self.alphas / totals) * (self.betas / totals) / (totals + 1)

    def to_scipy(self) -> Distribution:
        return scipy.stats.beta(self.alphas, self.betas)
