"""Angles."""

import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array, lax
from jax.scipy.special import i0e, i1e

from jhmm import control
from jhmm.emissions import spread
from jhmm.emissions.density import Density
from jhmm.emissions.tails import Tails, exact, on_circle
from jhmm.numerics import einsum, limits, safe_divide
from jhmm.parameters.constraints import Constraint, Real
from jhmm.parameters.fields import parameter
from jhmm.parameters.maximizing import numerically
from jhmm.parameters.part import Terms
from jhmm.parameters.rules import Rules, frozen_entries
from jhmm.parameters.tables import visited
from jhmm.summaries import Centred, Frame


def versine_of(angles: Array) -> Array:
    """Return 1 - cos, without its cancellation."""
    return 2 * jnp.sin(angles / 2) ** 2


def wrapped(angles: Array) -> Array:
    """Return the same angles, from -pi to pi."""
    return angles - 2 * math.pi * jnp.round(angles / (2 * math.pi))


def _log_normalizer(concentrations: Array) -> Array:
    """Return log(2 pi i0e). The derivative of i0e cancels for large arguments, where its series is exact."""
    large = concentrations > (30 if limits().bits == 32 else 3000)
    inverse = 1 / jnp.where(large, concentrations, 1)
    series = inverse * (1 / 8 + inverse * (1 / 16 + inverse * (25 / 384 + inverse * 13 / 128)))
    return jnp.where(large, 0.5 * jnp.log(2 * math.pi * inverse) + series, jnp.log(2 * math.pi * i0e(concentrations)))


class Turns(Centred):
    """The sums, [K, D], of 1, and of the sine and the versine of the angle from the mean."""

    count: Array
    sines: Array
    versines: Array

    @classmethod
    def of(cls, family: Density, x: Array, weights: Array, means: Array) -> Self:
        """Return the sums for a family's rows, with weights [n, K], about means [K, D]."""
        x, seen = family.filled(x)
        angles = x[None] - means[..., None]
        terms = (jnp.ones_like(angles), jnp.sin(angles), versine_of(angles))
        return cls(Frame.at(means), *(einsum("kdn,nk->kd", jnp.where(seen[None], term, 0), weights) for term in terms))

    def about(self, *values: Array) -> Self:
        turn, cosines = values[0] - self.frame.values[0], self.count - self.versines
        versines = self.versines + cosines * versine_of(turn) - self.sines * jnp.sin(turn)
        versines = jnp.maximum(versines, 8 * limits().eps * self.versines)
        return type(self)(Frame.at(*values), self.count, self.sines * jnp.cos(turn) - cosines * jnp.sin(turn), versines)

    def direction(self) -> Array:
        """Return the mean direction."""
        cosines = jnp.where(visited(self.count), self.count - self.versines, 1)
        return wrapped(self.frame.values[0] + jnp.arctan2(self.sines, cosines))

    def length(self) -> Array:
        """Return the length of the mean vector."""
        return safe_divide(jnp.hypot(self.sines, self.count - self.versines), self.count)


class VonMises(Density):
    """The von Mises distribution, for angles in radians.

    The mean directions `means` and the `concentrations` are each [K], or [K, D] for D independent features.
    Observations may lie from -2 pi to 2 pi. Fitted means and draws lie from -pi to pi.
    """

    means: Array = parameter("real")
    concentrations: Array = parameter("positive", start=1)
    support = "angle"
    closed_form = {"means": frozen_entries, "concentrations": frozen_entries}

    def logpdf(self, x: Array) -> Array:
        return -self.concentrations * versine_of(x - self.means) - _log_normalizer(self.concentrations)

    def own_constraints(self, rules: Rules) -> dict[str, Constraint]:
        return super().own_constraints(rules) | {"means": Real(self.means, lax.rsqrt(1 + self.concentrations))}

    def statistics(self, x: Array, weights: Array) -> Turns:
        return Turns.of(self, x, weights, self.by_feature().means)

    def _mean_versines(self, statistics: Turns) -> Array:
        versines = safe_divide(statistics.about(self.by_feature().means).versines, statistics.count)
        return jnp.maximum(versines, limits().eps ** 2)

    def objective(self, statistics: Turns) -> Terms:
        return self._given_means((statistics.count, self._mean_versines(statistics)))

    def _given_means(self, statistics: tuple[Array, Array]) -> Terms:
        (count, versines), concentrations = statistics, self.by_feature().concentrations
        return self.by_entry(count, -concentrations * versines - _log_normalizer(concentrations))

    def update(self, statistics: Turns, rules: Rules) -> Self:
        before, seen = self.by_feature(), visited(statistics.count)
        moves = seen & rules.movable("means", before.means)
        turned = self.with_columns(means=jnp.where(moves, statistics.direction(), before.means))
        # The objective is flat in the logarithm of a tiny value, so begin at Banerjee's approximation.
        versines = turned._mean_versines(statistics)
        length = jnp.maximum(1 - versines, 1e-8)
        guess = length * (2 - length**2) / (versines * (1 + length))
        guessed = turned.with_columns(concentrations=jnp.where(seen, guess, before.concentrations))
        return numerically(guessed, (statistics.count, versines), rules.holding(["means"]), VonMises._given_means)

    def collapsed(self, statistics: Turns, rules: Rules, x: Array | None) -> Array:
        one = self.by_feature()
        scales = lax.rsqrt(1 + one.concentrations)
        flat = jnp.any((statistics.count > 0) & (scales < 8 * limits().eps))
        spike = spread.on_one_value(
            None if x is None or rules.holds_apart("concentrations") else wrapped(x), one.means, scales
        )
        return (flat | spike) & rules.trains("concentrations")

    def widened(self, least: Array) -> Self:
        one = self.by_feature()
        return self.with_columns(concentrations=jnp.minimum(one.concentrations, least**-2))

    def coordinates(self, key: Array, x: Array) -> Array:
        return jnp.stack([jnp.cos(x), jnp.sin(x)], -1).reshape(len(x), -1)

    def start(self, key: Array, x: Array, weights: Array) -> Self:
        turns = self.statistics(x, weights)
        length = turns.length().clip(0.05, 0.9)
        return self.with_columns(means=turns.direction(), concentrations=length * (2 - length**2) / (1 - length**2))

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
            height = gap + concentrations * versine_of(proposed)
            return count + 1, jnp.where(accepted, angles, proposed), accepted | ~(chance > height * jnp.exp(1 - height))

        first = (jnp.array(0), jnp.zeros_like(self.means), jnp.zeros(self.means.shape, bool))
        return wrapped(self.means + control.while_loop(lambda state: ~state[2].all(), attempt, first)[1])

    def mean(self) -> Array:
        """Return the mean direction."""
        return self.means

    def resultant(self) -> tuple[Array, Array]:
        """Return the expected cosine and sine in each state."""
        lengths = i1e(self.concentrations) / i0e(self.concentrations)
        return lengths * jnp.cos(self.means), lengths * jnp.sin(self.means)

    def tails(self, x: np.ndarray) -> Tails:
        return on_circle(scipy.stats.vonmises(*exact((self.concentrations, self.means))).cdf, x)
