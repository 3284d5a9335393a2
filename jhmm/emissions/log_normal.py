"""Positive numbers whose logarithm is normal."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from jhmm.emissions.base import split_missing
from jhmm.emissions.density import Density
from jhmm.emissions.diagonal import DiagonalGaussian
from jhmm.emissions.spread import Moments, Widths
from jhmm.emissions.tails import Distribution
from jhmm.parameters.fields import parameter
from jhmm.parameters.part import Terms
from jhmm.parameters.rules import Rules, any_entries, frozen_entries


def _logs(x: Array) -> Array:
    x, seen = split_missing(x.reshape(len(x), -1), 1)
    return jnp.where(seen, jnp.log(x), jnp.nan)


def _renamed(rules: Rules) -> Rules:
    return rules.renamed({"log_means": "means", "log_scales": "scales"})


class LogNormal(Density):
    """Positive numbers whose logarithm is normal, with the mean `log_means` and the standard deviation `log_scales`.

    Each is [K], or [K, D] for D independent features. Their conjugate prior is `priors.NormalInverseGamma`.
    """

    log_means: Array = parameter("location")
    log_scales: Array = parameter("scale")
    support = "positive"
    closed_form = {"log_means": frozen_entries, "log_scales": any_entries}

    def _normal(self) -> DiagonalGaussian:
        one = self.by_feature()
        return DiagonalGaussian.unchecked(means=one.log_means, scales=one.log_scales)

    def _from(self, normal: DiagonalGaussian) -> Self:
        return self.with_columns(log_means=normal.means, log_scales=normal.scales)

    def logpdf(self, x: Array) -> Array:
        return (
            jax.scipy.stats.norm.logpdf((jnp.log(x) - self.log_means) / self.log_scales)
            - jnp.log(self.log_scales)
            - jnp.log(x)
        )

    def statistics(self, x: Array, weights: Array) -> Moments:
        return self._normal().statistics(_logs(x), weights)

    def update(self, statistics: Moments, rules: Rules) -> Self:
        return self._from(self._normal().update(statistics, _renamed(rules)))

    def objective(self, statistics: Moments) -> Terms:
        return self.by_entry(*self._normal().objective(statistics)[:2])

    def collapsed(self, statistics: Moments, rules: Rules, x: Array | None) -> Array:
        return self._normal().collapsed(statistics, _renamed(rules), None if x is None else _logs(x))

    def widened(self, least: Array) -> Self:
        one = self.by_feature()
        return self.with_columns(log_scales=jnp.fmax(one.log_scales, jnp.minimum(least / jnp.exp(one.log_means), 1)))

    def state_widths(self) -> Widths:
        medians = np.exp(self._on_host("log_means").clip(max=700))
        return Widths(medians, medians * self._on_host("log_scales"))

    def coordinates(self, key: Array, x: Array) -> Array:
        return _logs(x)

    def start(self, key: Array, x: Array, weights: Array) -> Self:
        return self._from(self._normal().start(key, _logs(x), weights))

    def draw(self, key: Array) -> Array:
        return jnp.exp(self.log_means + self.log_scales * jax.random.normal(key, self.log_means.shape))

    def mean(self) -> Array:
        return jnp.exp(self.log_means + self.log_scales**2 / 2)

    def variance(self) -> Array:
        return self.mean() ** 2 * jnp.expm1(self.log_scales**2)

    def to_scipy(self) -> Distribution:
        return scipy.stats.lognorm(self.log_scales, scale=np.exp(self.log_means))

    def levels(self, x: Array) -> Array:
        return self.mean().reshape(self.num_states, -1)
