"""Counts of trials that fall into several categories."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from jhmm.emissions.base import UndefinedError, not_whole, split_missing
from jhmm.emissions.binomial import Successes
from jhmm.emissions.categorical import Frequencies
from jhmm.emissions.special import log_peak_of_count, poisson_log_density
from jhmm.emissions.tails import Tails, exact, under
from jhmm.numerics import Values, einsum, limits, namespace, safe_divide, safe_log
from jhmm.parameters.checks import read_count
from jhmm.parameters.fields import parameter
from jhmm.struct import Tree, static


class Multinomial(Frequencies):
    """A vector of V counts at each step, of the trials that fell into each of V categories.

    Args:
        probs: The probability of each category, [K, V].
        num_trials: The total of every row. Missing counts then share the trials that are left. Without it, the
            likelihood conditions on each row's total of observed counts, and the family cannot be sampled.
        features: The names of the columns to take from a table. Trainers fill it in.
    """

    probs: Array = parameter("distribution", axes="K D")
    num_trials: int | None = static(default=None)
    features: tuple[str, ...] | None = static(default=None)

    options = ("num_trials",)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._assign(num_trials=None if self.num_trials is None else read_count(self.num_trials, "num_trials"))

    def violations(self, x: Values) -> dict[str, Values]:
        if self.num_trials is None:
            return not_whole(x, "count")
        left = self.num_trials - namespace(x).nansum(x.astype(float), 1, keepdims=True)
        wrong = (left < 0) | ((left > 0) & (x == x).all(1, keepdims=True))
        return not_whole(x, "count") | {f"but its row must add up to the {self.num_trials} trials": wrong & (x == x)}

    def _shares(self, where: Array) -> Array:
        """Return the probability of the categories that each row marks, [K, n]."""
        return einsum("kv,nv->kn", self.probs, where.astype(self.probs.dtype))

    def log_density(self, x: Array) -> Array:
        # The counts are Poisson, given their total.
        x, seen = split_missing(x)
        totals, rest = x.sum(1)[None], jnp.zeros(())
        if self.num_trials is None:
            pace = safe_divide(totals, self._shares(seen))
        else:
            pace = jnp.full_like(totals, self.num_trials)
            totals, rest = pace, poisson_log_density(pace - totals, pace * self._shares(~seen))
        # A product would turn a subnormal probability to zero, so it is raised, and the difference made up in logs.
        logs, tiny = safe_log(self.probs), limits().tiny
        subnormal = (self.probs < tiny) & (logs > -jnp.inf)
        rest += einsum("kv,nv->kn", jnp.where(subnormal, logs - np.log(tiny), 0), x)
        terms = poisson_log_density(x.T[None], pace[:, None] * jnp.where(subnormal, tiny, self.probs)[..., None])
        scores = jnp.where(seen.T[None], terms, 0).sum(1) + rest - log_peak_of_count(totals)
        return jnp.where(seen.any(1)[None], scores, 0).T

    def statistics(self, x: Array, weights: Array) -> Array:
        x, seen = split_missing(x)
        totals = x.sum(1)[None]
        if self.num_trials is None:
            pace = safe_divide(totals * weights.T, self._shares(seen))
        else:
            pace = safe_divide((self.num_trials - totals) * seen.any(1)[None] * weights.T, self._shares(~seen))
        return einsum("nk,nv->kv", weights, x) + self.probs * einsum("kn,nv->kv", pace, 1.0 - seen)

    def coordinates(self, key: Array, x: Array) -> Array:
        return jnp.sqrt(safe_divide(x, jnp.nansum(x, 1, keepdims=True)))

    def _trials(self) -> int:
        if self.num_trials is None:
            raise UndefinedError("This Multinomial does not say how many trials a step has; give it num_trials=.")
        return self.num_trials

    def sample(self, key: Array, states: Array, covariates: Tree = None) -> Array:
        return jax.random.multinomial(key, self._trials(), self.probs[states]).astype(jnp.int32)

    def mean(self) -> Array:
        """Return the expected counts, [K, V], or without `num_trials` their shares."""
        return (self.num_trials or 1) * self.probs

    def variance(self) -> Array:
        return Successes.components(self.probs, self._trials()).variance()

    def distribution_function(self, x: np.ndarray) -> np.ndarray:
        return scipy.stats.binom.cdf(x, self._trials(), self.probs)

    def tails(self, x: np.ndarray) -> Tails:
        probs = exact(self.probs)
        if self.num_trials is not None:
            return under(scipy.stats.binom(self.num_trials, probs), x, True)
        seen = np.where(np.isnan(x)[:, None], 0, probs)
        shares = np.nan_to_num(seen / seen.sum(2, keepdims=True))
        return under(scipy.stats.binom(np.nansum(x, 1)[:, None, None], shares), x, True)
