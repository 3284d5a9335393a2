"""Counts of events."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission, not_whole, split_missing
from jhmm.emissions.special import draw_poisson, poisson_log_density
from jhmm.numerics import einsum, safe_divide
from jhmm.parameters.checks import read_nonnegative, stored
from jhmm.parameters.constraints import Constraint, Positive
from jhmm.parameters.part import Rules
from jhmm.parameters.tables import visited, weighted_log
from jhmm.priors import Gamma


class Poisson(Emission):
    """Counts with mean `rates[k]`, [K], in state k. A state with rate 0 emits only zeros.

    Draws are integers, so at rates beyond 2e9 they need `jax_enable_x64`, and are otherwise -1.
    """

    rates: Array
    is_discrete = True

    def __init__(self, rates: Any) -> None:
        self._assign(rates=stored(read_nonnegative(rates, "rates", "K")))

    @classmethod
    def template(cls, steps: Steps, num_states: int) -> Self:
        return cls(np.ones(num_states))

    @property
    def num_states(self) -> int:
        return self.rates.shape[-1]

    def violations(self, x: Any) -> dict[str, Any]:
        return not_whole(x, "count")

    def log_density(self, x: Array) -> Array:
        x, seen = split_missing(x[:, None])
        return (
            jnp.where(seen, poisson_log_density(x, self.rates[None]), 0) + jnp.where(self.rates < 0, jnp.nan, 0)[None]
        )

    def statistics(self, x: Array, weights: Array) -> Array:
        """Return the steps and the events in each state, [2, K]."""
        x, seen = split_missing(x)
        return einsum("mn,nk->mk", jnp.stack([seen, x]), weights)

    def update(self, statistics: Array, rules: Rules) -> Self:
        steps, events = statistics
        if rules.prior is not None:
            steps, events = steps + rules.prior.rate, events + jnp.where(self.rates > 0, rules.prior.shape - 1, 0)
        return self.replace_unchecked(rates=jnp.where(visited(steps), safe_divide(events, steps), self.rates))

    def read_prior(self, prior: Any, name: str) -> Gamma:
        return Gamma.read(prior, name, shape=self.rates.shape, rate=self.rates.shape)

    def log_prior(self, prior: Gamma | None) -> Array:
        if prior is None:
            return jnp.zeros(())
        return weighted_log(prior.shape - 1, self.rates) - jnp.sum(prior.rate * self.rates)

    def constraints(self) -> dict[str, Constraint]:
        return {"rates": Positive(self.rates)}

    def coordinates(self, key: Array, x: Array) -> Array:
        return jnp.sqrt(x)[:, None]  # gives every rate about the same spread

    def start(self, key: Array, x: Array, weights: Array) -> Self:
        steps, events = self.statistics(x, weights)
        overall = safe_divide(events.sum(), steps.sum())
        rates = jnp.where(visited(steps), safe_divide(events, steps), overall)
        return self.replace_unchecked(rates=jnp.maximum(rates, 0.1 * jnp.clip(overall, 1e-3, 1)))

    def sample(self, key: Array, states: Array, covariates: Any = None) -> Array:
        return draw_poisson(key, self.rates[states])

    def mean(self) -> Array:
        return self.rates
