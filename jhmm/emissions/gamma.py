"""Positive numbers, such as the lengths of steps."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.emissions import spread
from jhmm.emissions.density import Density, parameter
from jhmm.emissions.special import log_fall, log_peak
from jhmm.emissions.spread import Moments, Widths
from jhmm.numerics import einsum, limits, safe_divide
from jhmm.parameters.newton import ascend
from jhmm.parameters.part import Rules
from jhmm.parameters.tables import visited


def _deviance(x: Array, means: Array) -> Array:
    """Return r - 1 - log(r), for r = x / means."""
    return -log_fall(jnp.ones(()), x / means, (x - means) / means)


class Gamma(Density):
    """Positive numbers with `means` and `shapes`, each [K] or [K, D]. The rate is shape / mean."""

    means: Array = parameter("positive")
    shapes: Array = parameter("positive")
    support = "positive"

    def logpdf(self, x: Array) -> Array:
        return log_peak(self.shapes) + jnp.log(self.shapes) - jnp.log(x) - self.shapes * _deviance(x, self.means)

    def statistics(self, x: Array, weights: Array) -> Moments:
        """Return the sums of 1, of r - 1 and of the deviance, for r = x / mean."""
        (x, seen), means = self.filled(x), self.by_feature().means[..., None]
        terms = jnp.broadcast_arrays(jnp.ones(()), (x[None] - means) / means, _deviance(x[None], means))
        return Moments(*(einsum("kdn,nk->kd", jnp.where(seen[None], term, 0), weights) for term in terms))

    def restate(self, statistics: Moments, other: Self) -> Moments:
        old, new = self.by_feature().means, other.by_feature().means
        count, first, change = statistics.count, statistics.first, (old - new) / new
        second = statistics.second + change * first + count * _deviance(old, new)
        second = jnp.maximum(second, 8 * limits().eps * statistics.second)
        return Moments(count, first + change * (first + count), second)

    def update(self, statistics: Moments, rules: Rules) -> Self:
        before, count = self.by_feature(), statistics.count
        shift = jnp.where(visited(count) & ("means" not in rules.frozen), safe_divide(statistics.first, count), 0)
        means = before.means * jnp.maximum(1 + shift, 8 * limits().eps)
        deviances = safe_divide(self.restate(statistics, self.with_columns(means=means)).second, count)

        def best_shape(shape: Array, deviance: Array, count: Array) -> Array:
            def objective(free: Array) -> Array:
                moved = shape * jnp.exp(free)
                return log_peak(moved) + jnp.log(moved) - moved * jnp.maximum(deviance, limits().eps ** 2 / 8)

            return shape * jnp.exp(ascend(objective, count, jnp.zeros(())))

        shapes = jax.vmap(jax.vmap(best_shape))(before.shapes, deviances, count)
        return self.with_columns(means=means, shapes=shapes)

    def collapsed(self, statistics: Moments, rules: Rules, x: Any) -> Array:
        one = self.by_feature()
        scales = one.means / jnp.sqrt(one.shapes)
        flat = spread.on_floor(statistics.count, one.means, scales / 2) | spread.on_one_value(x, one.means, scales)
        return flat & ("shapes" not in rules.frozen)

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
