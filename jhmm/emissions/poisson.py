"""Counts of events."""

from typing import Self

import jax.numpy as jnp
from jax import Array

from jhmm.emissions.base import Emission, split_missing
from jhmm.emissions.special import draw_poisson, log_fall, poisson_log_density
from jhmm.emissions.tails import Counts
from jhmm.numerics import einsum, safe_divide
from jhmm.parameters.fields import parameter
from jhmm.parameters.part import Terms
from jhmm.parameters.priors import Gamma
from jhmm.parameters.rules import Rules, any_entries
from jhmm.parameters.tables import visited
from jhmm.struct import Tree, static


class Poisson(Emission):
    """Counts with the means `rates`: [K], or [K, D] for independent features. A rate of 0 gives only zeros.

    Draws are integers, so at rates beyond 2e9 they need `jax_enable_x64`, and are otherwise -1.
    """

    rates: Array = parameter("nonnegative", prior=Gamma)
    features: tuple[str, ...] | None = static(default=None)
    support = "count"
    closed_form = {"rates": any_entries}

    def log_density(self, x: Array) -> Array:
        x, seen = split_missing(x[:, None])
        terms = jnp.where(seen, poisson_log_density(x, self.rates[None]), 0)
        terms += jnp.where(self.rates < 0, jnp.nan, 0)[None]
        return terms.sum(2) if self.event_shape else terms

    def sample(self, key: Array, states: Array, covariates: Tree = None) -> Array:
        return draw_poisson(key, self.rates[states])

    def statistics(self, x: Array, weights: Array) -> Array:
        """Return the steps and the events, [2, *rates.shape]."""
        x, seen = split_missing(x)
        return einsum("mn...,nk->mk...", jnp.stack([seen, x]), weights)

    def update(self, statistics: Array, rules: Rules) -> Self:
        steps, events = statistics
        if isinstance(prior := rules.prior("rates"), Gamma):
            steps, events = steps + prior.rate, events + jnp.where(self.rates > 0, prior.shape - 1, 0)
        steps, events = rules.pooled("rates", steps), rules.pooled("rates", events)
        return self.replace_unchecked(rates=jnp.where(visited(steps), safe_divide(events, steps), self.rates))

    def objective(self, statistics: Array) -> Terms:
        steps, events = statistics
        return Terms(steps[..., None], log_fall(safe_divide(events, steps), self.rates)[..., None])

    def coordinates(self, key: Array, x: Array) -> Array:
        return jnp.sqrt(x).reshape(len(x), -1)  # gives every rate about the same spread

    def start(self, key: Array, x: Array, weights: Array) -> Self:
        steps, events = self.statistics(x, weights)
        overall = safe_divide(events.sum(0, keepdims=True), steps.sum(0, keepdims=True))
        rates = jnp.where(visited(steps), safe_divide(events, steps), overall)
        return self.replace_unchecked(rates=jnp.maximum(rates, 0.1 * jnp.clip(overall, 1e-3, 1)))

    def mean(self) -> Array:
        return self.rates

    def to_scipy(self) -> Counts:
        return Counts(self.rates)
