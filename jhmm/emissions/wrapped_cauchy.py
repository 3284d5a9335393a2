"""Angles with heavy tails."""

import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.emissions import spread
from jhmm.emissions.density import Density
from jhmm.emissions.tails import Tails, exact, on_circle
from jhmm.emissions.von_mises import Turns, versine_of, wrapped
from jhmm.numerics import limits, namespace
from jhmm.parameters.checks import require, stored
from jhmm.parameters.constraints import Constraint, Real
from jhmm.parameters.fields import parameter
from jhmm.parameters.rules import Rules, by_newton
from jhmm.summaries import Rows


class WrappedCauchy(Density):
    """The wrapped Cauchy distribution, for angles in radians. Its tails are heavier than those of `VonMises`.

        p(x) = (1 - r²) / (2 pi (1 + r² - 2 r cos(x - mean)))

    The mean directions `means` and the `concentrations` r, from 0 to below 1, are each [K], or [K, D] for D
    independent features.
    """

    means: Array = parameter("real")
    concentrations: Array = parameter("probability")
    support = "angle"
    closed_form = {"means": by_newton, "concentrations": by_newton}

    def __post_init__(self) -> None:
        super().__post_init__()
        own = namespace(self.concentrations).asarray(self.concentrations)
        self._assign(concentrations=stored(require(own, own < 1, "concentrations", "but must be below 1")))

    def logpdf(self, x: Array) -> Array:
        r = self.concentrations
        return jnp.log((1 - r) * (1 + r) / (2 * math.pi * ((1 - r) ** 2 + 2 * r * versine_of(x - self.means))))

    def own_constraints(self, rules: Rules) -> dict[str, Constraint]:
        return super().own_constraints(rules) | {"means": Real(self.means, 1 - self.concentrations)}

    def update(self, statistics: Rows, rules: Rules) -> Self:
        best = super().update(statistics, rules)
        return best if "means" in rules.priors else best.replace_unchecked(means=wrapped(best.means))

    def collapsed(self, statistics: Rows, rules: Rules, x: Array | None) -> Array:
        one = self.by_feature()
        widths, spiky = 1 - one.concentrations, x is not None and not rules.holds_apart("concentrations")
        spike = spread.on_one_value(wrapped(x) if spiky else None, one.means, widths)  # type: ignore[arg-type]
        return (jnp.any(widths < 64 * limits().eps) | spike) & rules.trains("concentrations")

    def widened(self, least: Array) -> Self:
        one = self.by_feature()
        return self.with_columns(concentrations=jnp.minimum(one.concentrations, jnp.exp(-least)))

    def coordinates(self, key: Array, x: Array) -> Array:
        return jnp.stack([jnp.cos(x), jnp.sin(x)], -1).reshape(len(x), -1)

    def start(self, key: Array, x: Array, weights: Array) -> Self:
        turns = Turns.of(self, x, weights, self.by_feature().means)
        return self.with_columns(means=turns.direction(), concentrations=turns.length().clip(0.05, 0.9))

    def draw(self, key: Array) -> Array:
        widths = (1 - self.concentrations) / (1 + self.concentrations)
        return wrapped(self.means + 2 * jnp.arctan(widths * jax.random.cauchy(key, widths.shape)))

    def mean(self) -> Array:
        """Return the mean direction."""
        return self.means

    def resultant(self) -> tuple[Array, Array]:
        """Return the expected cosine and sine in each state."""
        return self.concentrations * jnp.cos(self.means), self.concentrations * jnp.sin(self.means)

    def tails(self, x: np.ndarray) -> Tails:
        means, r = exact((self.means, self.concentrations))

        def turns(x: np.ndarray) -> np.ndarray:
            return (x - means + 2 * np.arctan2(r * np.sin(x - means), 1 - r * np.cos(x - means))) / (2 * np.pi)

        return on_circle(turns, x)
