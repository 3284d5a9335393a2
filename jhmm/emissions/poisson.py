"""Counts of events."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.emissions.base import Emission, not_whole, split_missing
from jhmm.numerics import einsum, safe_divide, safe_log
from jhmm.parameters.checks import read_nonnegative, stored
from jhmm.parameters.constraints import Constraint, Positive
from jhmm.parameters.part import Rules
from jhmm.parameters.tables import visited, weighted_log
from jhmm.priors import Gamma

_SMALL_PEAKS = [0.0] + [n * math.log(n) - n - math.lgamma(n + 1) for n in range(1, 16)]


def _log_peak(x: Array) -> Array:
    """Return log p(x | rate x), from a table or from Stirling's series."""
    large = jnp.maximum(x, len(_SMALL_PEAKS))
    square = large**-2
    series = (1 / 12 - square * (1 / 360 - square * (1 / 1260 - square * (1 / 1680 - square / 1188)))) / large
    small = jnp.array(_SMALL_PEAKS)[x.astype(jnp.int32).clip(0, len(_SMALL_PEAKS) - 1)]
    return jnp.where(x < len(_SMALL_PEAKS), small, -0.5 * jnp.log(2 * jnp.pi * large) - series)


class Poisson(Emission):
    """Counts with mean `rates[k]`, [K], in state k. A state with rate 0 emits only zeros.

    Draws are integers, so at rates beyond 2e9 they need `jax_enable_x64`, and are otherwise -1.
    """

    rates: Array

    def __init__(self, rates: Any) -> None:
        self._assign(rates=stored(read_nonnegative(rates, "rates", "K")))

    @classmethod
    def template(cls, x: Any, num_states: int) -> Self:
        return cls(np.ones(num_states))

    @property
    def num_states(self) -> int:
        return self.rates.shape[-1]

    def violations(self, x: Any) -> dict[str, Any]:
        return not_whole(x, "count")

    def log_density(self, x: Array) -> Array:
        # x log(rate) - rate - log(x!) cancels to nothing for large counts, so measure down from the peak.
        x, seen = split_missing(x[:, None])
        rates, divisor = self.rates[None], jnp.maximum(x, 1)
        excess = (rates - x) / divisor
        near = abs(excess) < 0.5
        log_ratio = jnp.where(near, jnp.log1p(jnp.where(near, excess, 0)), safe_log(rates) - jnp.log(divisor))
        fall = x * jnp.where(x > 0, log_ratio, 0) - (rates - x)
        return jnp.where(seen, _log_peak(x) + fall, 0) + jnp.where(rates < 0, jnp.nan, 0)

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

    def start(self, x: Array, weights: Array) -> Self:
        steps, events = self.statistics(x, weights)
        overall = safe_divide(events.sum(), steps.sum())
        rates = jnp.where(visited(steps), safe_divide(events, steps), overall)
        return self.replace_unchecked(rates=jnp.maximum(rates, 0.1 * jnp.clip(overall, 1e-3, 1)))

    def sample(self, key: Array, states: Array) -> Array:
        # JAX's sampler rounds badly at large rates, where a normal draw corrected for skew is all but exact.
        rates, (small_key, large_key) = self.rates[states], jax.random.split(key)
        z, whole = jax.random.normal(large_key, rates.shape), jnp.floor(rates)
        large = whole.astype(int) + jnp.round(rates - whole + jnp.sqrt(rates) * z + (z * z - 1) / 6).astype(int)
        draws = jnp.where(rates < 1e4, jax.random.poisson(small_key, jnp.minimum(rates, 1e4)), large)
        return jnp.where(rates < 0.99 * jnp.iinfo(draws.dtype).max, draws, -1)

    def mean(self) -> Array:
        return self.rates
