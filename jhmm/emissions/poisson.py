"""Counts of events."""

import functools
from typing import Self

import jax.numpy as jnp
from jax import Array, lax

from jhmm import control
from jhmm.emissions.base import Emission, split_missing
from jhmm.emissions.special import draw_poisson, log_factorial, log_fall, poisson_log_density
from jhmm.emissions.tails import Counts
from jhmm.numerics import any_mapped, einsum, limits, safe_divide, safe_log
from jhmm.parameters.fields import parameter
from jhmm.parameters.part import Terms
from jhmm.parameters.priors import Gamma
from jhmm.parameters.rules import Rules, any_entries
from jhmm.parameters.tables import visited
from jhmm.struct import Tree, static

FEWEST_FOR_PRODUCTS = 1 << 13  # terms, below which a second way to score them is not worth compiling
MOST_FOR_PRODUCTS = 32  # the largest count, beyond which the products would round worse than the terms


def _by_term(x: Array, seen: Array, rates: Array) -> Array:
    """Return the log densities, [K, n], of counts [D, n] at rates [K, D]."""
    return jnp.where(seen[None], poisson_log_density(x[None], rates[..., None]), 0).sum(1)


def _by_products(x: Array, seen: Array, rates: Array) -> Array:
    """As `_by_term`, from the density at a typical rate and each state's ratio to that, which is linear in x."""
    typical = lax.stop_gradient(rates.mean(0, keepdims=True).clip(1e-3, MOST_FOR_PRODUCTS))
    at_typical = jnp.where(x > MOST_FOR_PRODUCTS, -jnp.inf, x * jnp.log(typical.T) - log_factorial(x) - typical.T)
    shared = jnp.where(seen, at_typical, 0).sum(0, keepdims=True)

    def with_ratios() -> Array:
        never = -(limits().max ** 0.5)  # stands for the logarithm of 0, which a count of 0 would turn into NaN
        product = jnp.multiply if len(x) == 1 else functools.partial(einsum, "kd,dn->kn")
        events = product(jnp.maximum(safe_log(rates), never) - jnp.log(typical), x)
        return jnp.where(events < never / 2, -jnp.inf, events + product(typical - rates, 1.0 * seen) + shared)

    return control.cond(any_mapped((shared == -jnp.inf).any()), lambda: _by_term(x, seen, rates), with_ratios)


class Poisson(Emission):
    """The Poisson distribution, for counts.

    The means `rates` are [K], or [K, D] for D independent features. A rate of 0 gives only zeros. Draws at rates above
    2e9 need `jax_enable_x64`, and are otherwise -1.
    """

    rates: Array = parameter("nonnegative", prior=Gamma)
    features: tuple[str, ...] | None = static(default=None)
    support = "count"
    closed_form = {"rates": any_entries}

    def log_density(self, x: Array) -> Array:
        rates = self.rates.reshape(self.num_states, -1)
        x, seen = split_missing(x.reshape(len(x), rates.shape[1]).T)
        scores = (_by_term if x.size * len(rates) < FEWEST_FOR_PRODUCTS else _by_products)(x, seen, rates)
        return (scores + jnp.where(rates < 0, jnp.nan, 0).sum(1, keepdims=True)).T

    def sample(self, key: Array, states: Array, covariates: Tree = None) -> Array:
        return draw_poisson(key, self.rates[states])

    def statistics(self, x: Array, weights: Array) -> Array:
        """Return the steps and the events, [2, *rates.shape]."""
        x, seen = split_missing(x.T)
        sums = [einsum("...n,kn->...k", each, weights.T).T for each in (seen.astype(float), x)]
        return jnp.stack(sums)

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

    def variance(self) -> Array:
        return self.rates

    def to_scipy(self) -> Counts:
        return Counts(self.rates)
