"""Angles."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.scipy.special import i0e, i1e

from jhmm import control
from jhmm.data.containers import Steps
from jhmm.emissions import spread
from jhmm.emissions.density import Density, parameter
from jhmm.emissions.spread import Moments
from jhmm.numerics import einsum, limits, safe_divide
from jhmm.parameters.constraints import Constraint, Real
from jhmm.parameters.newton import ascend
from jhmm.parameters.part import Rules
from jhmm.parameters.tables import visited


def _versine(angles: Array) -> Array:
    """Return 1 - cos, without its cancellation."""
    return 2 * jnp.sin(angles / 2) ** 2


def _wrapped(angles: Array) -> Array:
    return angles - 2 * math.pi * jnp.round(angles / (2 * math.pi))


def _log_normalizer(concentrations: Array) -> Array:
    """Return log(2 pi i0e). The derivative of i0e cancels for large arguments, where its series is exact."""
    large = concentrations > (30 if limits().bits == 32 else 3000)
    inverse = 1 / jnp.where(large, concentrations, 1)
    series = inverse * (1 / 8 + inverse * (1 / 16 + inverse * (25 / 384 + inverse * 13 / 128)))
    return jnp.where(large, 0.5 * jnp.log(2 * math.pi * inverse) + series, jnp.log(2 * math.pi * i0e(concentrations)))


class VonMises(Density):
    """Angles in radians, about the directions `means`, with `concentrations`, each [K] or [K, D].

    Observations may lie from -2 pi to 2 pi. Fitted means and draws lie from -pi to pi.
    """

    means: Array = parameter("real")
    concentrations: Array = parameter("positive", start=1)
    support = "angle"

    def logpdf(self, x: Array) -> Array:
        return -self.concentrations * _versine(x - self.means) - _log_normalizer(self.concentrations)

    def constraints(self) -> dict[str, Constraint]:
        return super().constraints() | {"means": Real(self.means, lax.rsqrt(1 + self.concentrations))}

    def statistics(self, x: Array, weights: Array) -> Moments:
        """Return the sums of 1, and of the sine and the versine of the angle from the mean."""
        x, seen = self.filled(x)
        angles = x[None] - self.by_feature().means[..., None]
        terms = (jnp.ones_like(angles), jnp.sin(angles), _versine(angles))
        return Moments(*(einsum("kdn,nk->kd", jnp.where(seen[None], term, 0), weights) for term in terms))

    def restate(self, statistics: Moments, other: Self) -> Moments:
        turn = other.by_feature().means - self.by_feature().means
        sines, cosines = statistics.first, statistics.count - statistics.second
        versines = statistics.second + cosines * _versine(turn) - sines * jnp.sin(turn)
        versines = jnp.maximum(versines, 8 * limits().eps * statistics.second)
        return Moments(statistics.count, sines * jnp.cos(turn) - cosines * jnp.sin(turn), versines)

    def update(self, statistics: Moments, rules: Rules) -> Self:
        before, count = self.by_feature(), statistics.count
        turn = jnp.arctan2(statistics.first, count - statistics.second)
        means = jnp.where(visited(count) & ("means" not in rules.frozen), _wrapped(before.means + turn), before.means)
        versines = safe_divide(self.restate(statistics, self.with_columns(means=means)).second, count)

        def best(concentration: Array, versine: Array, count: Array) -> Array:
            def objective(free: Array) -> Array:
                moved = guess * jnp.exp(free)
                return -moved * versine - _log_normalizer(moved)

            # The objective is flat in the logarithm of a tiny value, so begin at Banerjee's approximation.
            versine, length = jnp.maximum(versine, limits().eps ** 2), jnp.maximum(1 - versine, 1e-8)
            guess = length * (2 - length**2) / (versine * (1 + length))
            return jnp.where(visited(count), guess * jnp.exp(ascend(objective, count, jnp.zeros(()))), concentration)

        concentrations = jax.vmap(jax.vmap(best))(before.concentrations, versines, count)
        return self.with_columns(means=means, concentrations=concentrations)

    def collapsed(self, statistics: Moments, rules: Rules, x: Any) -> Array:
        one = self.by_feature()
        scales = lax.rsqrt(1 + one.concentrations)
        flat = jnp.any((statistics.count > 0) & (scales < 8 * limits().eps))
        spike = spread.on_one_value(None if x is None else _wrapped(x), one.means, scales)
        return (flat | spike) & ("concentrations" not in rules.frozen)

    def coordinates(self, key: Array, x: Array) -> Array:
        return jnp.stack([jnp.cos(x), jnp.sin(x)], -1).reshape(len(x), -1)

    def start(self, key: Array, x: Array, weights: Array) -> Self:
        moments = self.statistics(x, weights)
        sines, cosines = moments.first, moments.count - moments.second
        length = safe_divide(jnp.hypot(sines, cosines), moments.count).clip(0.05, 0.9)
        means = _wrapped(self.by_feature().means + jnp.arctan2(sines, cosines))
        return self.with_columns(means=means, concentrations=length * (2 - length**2) / (1 - length**2))

    def draw(self, key: Array) -> Array:
        """Draw by rejection from a wrapped Cauchy, as Best and Fisher do. JAX has no sampler for this family."""
        concentrations = jnp.maximum(self.concentrations, 1e-6)
        root = jnp.hypot(1, 2 * concentrations)
        gap = (1 + 1 / (root + 2 * concentrations)) / 2  # their kappa (r - 1)
        width = jnp.sqrt(gap / (gap + 2 * concentrations))

        def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            count, angles, accepted = state
            position, chance = jax.random.uniform(jax.random.fold_in(key, count), (2, *angles.shape))
            proposed = 2 * jnp.arctan(width * jnp.tan(math.pi * (position - 0.5)))
            height = gap + concentrations * _versine(proposed)
            return count + 1, jnp.where(accepted, angles, proposed), accepted | ~(chance > height * jnp.exp(1 - height))

        first = (jnp.array(0), jnp.zeros_like(self.means), jnp.zeros(self.means.shape, bool))
        return _wrapped(self.means + control.while_loop(lambda state: ~state[2].all(), attempt, first)[1])

    def mean(self) -> Array:
        """Return the mean direction."""
        return self.means

    def expected(self, weights: Array, steps: Steps) -> Array:
        lengths = i1e(self.concentrations) / i0e(self.concentrations)
        return lax.complex(*(einsum("nk,k...->n...", weights, lengths * f(self.means)) for f in (jnp.cos, jnp.sin)))
