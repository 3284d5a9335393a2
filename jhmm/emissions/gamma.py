"""Positive numbers, such as the lengths of steps."""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from jhmm.emissions import spread
from jhmm.emissions.density import Density
from jhmm.emissions.special import log_fall, log_peak
from jhmm.emissions.spread import Widths
from jhmm.emissions.tails import Distribution
from jhmm.numerics import einsum, limits, safe_divide
from jhmm.parameters.fields import parameter
from jhmm.parameters.maximizing import numerically
from jhmm.parameters.part import Terms
from jhmm.parameters.rules import Rules, by_newton, frozen_entries
from jhmm.parameters.tables import visited
from jhmm.summaries import Centred, Frame


def _deviance(x: Array, means: Array) -> Array:
    """Return r - 1 - log(r), for r = x / means."""
    return -log_fall(jnp.ones(()), x / means, (x - means) / means)


class Ratios(Centred):
    """The sums, [K, D], of 1, of r - 1 and of the deviance, for r = x / mean."""

    count: Array
    excess: Array
    deviance: Array

    def about(self, *values: Array) -> Self:
        (old,), (new,) = self.frame.values, values
        change = (old - new) / new
        deviance = self.deviance + change * self.excess + self.count * _deviance(old, new)
        deviance = jnp.maximum(deviance, 8 * limits().eps * self.deviance)
        return type(self)(Frame.at(new), self.count, self.excess + change * (self.excess + self.count), deviance)


class Gamma(Density):
    """The gamma distribution, for positive numbers.

    `means` and `shapes` are each [K], or [K, D] for D independent features. The rate is shape / mean, and the variance
    is mean² / shape.
    """

    means: Array = parameter("positive")
    shapes: Array = parameter("positive")
    support = "positive"
    closed_form = {"means": frozen_entries, "shapes": by_newton}

    def logpdf(self, x: Array) -> Array:
        return log_peak(self.shapes) + jnp.log(self.shapes) - jnp.log(x) - self.shapes * _deviance(x, self.means)

    def statistics(self, x: Array, weights: Array) -> Ratios:
        (x, seen), means = self.filled(x), self.by_feature().means[..., None]
        terms = jnp.broadcast_arrays(jnp.ones(()), (x[None] - means) / means, _deviance(x[None], means))
        sums = (einsum("kdn,nk->kd", jnp.where(seen[None], term, 0), weights) for term in terms)
        return Ratios(Frame.at(means[..., 0]), *sums)

    def _mean_deviances(self, statistics: Ratios) -> tuple[Array, Array]:
        deviances = safe_divide(statistics.about(self.by_feature().means).deviance, statistics.count)
        return statistics.count, jnp.maximum(deviances, limits().eps ** 2 / 8)

    def objective(self, statistics: Ratios) -> Terms:
        return self._given_means(self._mean_deviances(statistics))

    def _given_means(self, statistics: tuple[Array, Array]) -> Terms:
        (count, deviances), shapes = statistics, self.by_feature().shapes
        return self.by_entry(count, log_peak(shapes) + jnp.log(shapes) - shapes * deviances)

    def update(self, statistics: Ratios, rules: Rules) -> Self:
        (centres,), count = statistics.frame.values, statistics.count
        means = centres * jnp.maximum(1 + safe_divide(statistics.excess, count), 8 * limits().eps)
        moves = visited(count) & rules.movable("means", means)
        moved = self.with_columns(means=jnp.where(moves, means, self.by_feature().means))
        return numerically(moved, moved._mean_deviances(statistics), rules.holding(["means"]), Gamma._given_means)

    def collapsed(self, statistics: Ratios, rules: Rules, x: Array | None) -> Array:
        one = self.by_feature()
        scales = one.means / jnp.sqrt(one.shapes)
        flat = spread.on_floor(statistics.count, one.means, scales / 2) | spread.on_one_value(
            None if rules.holds_apart("shapes") else x, one.means, scales
        )
        return flat & rules.trains("shapes")

    def widened(self, least: Array) -> Self:
        one = self.by_feature()
        return self.with_columns(shapes=jnp.minimum(one.shapes, (one.means / least) ** 2))

    def state_widths(self) -> Widths:
        return Widths(self._on_host("means"), self._on_host("means") / np.sqrt(self._on_host("shapes")))

    def coordinates(self, key: Array, x: Array) -> Array:
        return jnp.cbrt(x).reshape(len(x), -1)  # nearly normal, whatever the shape

    def start(self, key: Array, x: Array, weights: Array) -> Self:
        means, scales = self.moments(key, x, weights)
        means = jnp.where(means > 0, means, 1)  # a feature that is never observed
        return self.with_columns(means=means, shapes=((means / scales) ** 2).clip(0.3, limits().eps ** -2))

    def draw(self, key: Array) -> Array:
        return jnp.maximum(self.means * jax.random.gamma(key, self.shapes) / self.shapes, limits().tiny)

    def mean(self) -> Array:
        return self.means

    def variance(self) -> Array:
        return self.means**2 / self.shapes

    def to_scipy(self) -> Distribution:
        return scipy.stats.gamma(self.shapes, scale=self.means / self.shapes)
