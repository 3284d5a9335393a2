"""The M-step in continuous time: a Poisson regression of the jumps, with the time in the state left as the exposure."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.numerics import limits, safe_divide, safe_log
from jhmm.parameters.constraints import Scaling
from jhmm.parameters.linear import runs_to_infinity
from jhmm.parameters.part import Terms
from jhmm.parameters.priors import Gamma
from jhmm.parameters.rules import Rules
from jhmm.parameters.tables import visited
from jhmm.summaries import Rows


class Jumps(NamedTuple):
    """What is expected to have happened in each of n intervals. Without covariates, all intervals count as one."""

    counts: Array  # [K, K, n]
    exposure: Array  # [K, 1, n], the time spent in each state
    covariates: Array | None  # [n, P]

    @classmethod
    def of(cls, statistics: Array | Rows) -> Self:
        """Read the statistics of a `Continuous`, which hold the exposure on the diagonal of the counts."""
        if isinstance(statistics, Rows):
            covariates, both = statistics.x, jnp.moveaxis(statistics.weights, 0, -1)
        else:
            covariates, both = None, statistics[..., None]
        stays = np.eye(len(both), dtype=bool)[..., None]
        return cls(jnp.where(stays, 0, both), jnp.where(stays, both, 0).sum(1, keepdims=True), covariates)

    def _mean_stays(self) -> Array:
        """Return a unit of time for each state, [K, 1, 1], so that nothing depends on the unit of the data."""
        return self.exposure.sum(-1, keepdims=True) / (1 + self.counts.sum((1, 2), keepdims=True))

    def objective(self, rates: Array) -> Terms:
        """Return the sum of counts * log(rates) - exposure * rates, for rates [K, K, n]."""
        stays, size = self._mean_stays(), len(rates)
        weights = jnp.concatenate([self.counts, safe_divide(self.exposure, stays)], 1)
        logs = jnp.where(self.counts > 0, safe_log(rates * stays), 0)
        values = jnp.concatenate([logs, -stays * rates.sum(1, keepdims=True)], 1)
        scalings = {} if self.covariates is None else {"weights": Scaling.of(self.covariates, weights.sum((0, 1)))}
        return Terms(weights.reshape(size, -1), values.reshape(size, -1), scalings)

    def best_rates(self, rates: Array, rules: Rules) -> Array:
        """Return counts over exposure, [K, K], where there are no covariates. The zeros of `rates` stay."""
        counts, exposure = self.counts[..., 0], jnp.broadcast_to(self.exposure[..., 0], rates.shape)
        if isinstance(prior := rules.prior("rates"), Gamma):
            counts, exposure = counts + prior.shape - 1, exposure + prior.rate
        counts, exposure = (rules.pooled("rates", jnp.where(rates > 0, each, 0)) for each in (counts, exposure))
        best = jnp.maximum(safe_divide(counts, exposure), limits().tiny / limits().eps)  # as 0 would forbid the move
        return jnp.where(visited(exposure), best, rates)

    def unbounded(self, at_zero: Array, weights: Array, rates: Array, free: Array) -> Array:
        """Return the states, [K], with a move that occurs, and whose `free` weights run to infinity.

        Args:
            at_zero: The rates where the covariates are 0, [K, K].
            weights: The effects on their logarithms, [K, K, P].
            rates: The rates in each interval, [K, K, n].
        """
        assert self.covariates is not None
        totals, (size, width) = self.counts.sum(-1), self.covariates.shape
        # Each rate is taken relative to its own mean, so that a rare move does not look like a large effect.
        occurs, means = totals > 0.5, safe_divide(totals, self.exposure.sum(-1))
        coefficients = jnp.concatenate([weights, (safe_log(at_zero) - safe_log(means))[..., None]], -1)
        found = runs_to_infinity(
            jnp.where(occurs[..., None], coefficients, 0).reshape(-1, width + 1),
            free.reshape(-1, width),
            self.covariates,
            (rates * self.exposure).reshape(-1, size),
            safe_divide(self.exposure, self._mean_stays()).sum((0, 1)),
        )
        return (found.reshape(occurs.shape) & occurs).any(1)
