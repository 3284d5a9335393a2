"""Successes in one trial, or in a fixed number of them."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission, not_whole, parameter_shape, split_missing
from jhmm.emissions.special import log_peak_of_count, poisson_log_density
from jhmm.emissions.spread import read_features
from jhmm.numerics import einsum, safe_divide, safe_log
from jhmm.parameters.checks import read_chances, read_count, stored
from jhmm.parameters.composite import Chances
from jhmm.parameters.constraints import Constraint, Probability
from jhmm.parameters.part import Rules
from jhmm.parameters.tables import estimate_chances
from jhmm.struct import static


def outcomes(x: Array, num_trials: int = 1) -> Array:
    """Return the failures and the successes in x [n, D], as [2, n, D], with neither at a gap."""
    x, seen = split_missing(x)
    return jnp.stack([seen * (num_trials - x), x])


def binary_log_density(x: Array, log_probs: Array) -> Array:
    """Return [n, K] for binary x [n, D], from the log-probabilities of 0 and 1, [2, K, D], by matrix products."""
    counts, never = outcomes(x), log_probs == -jnp.inf
    scores = einsum("ond,okd->kn", counts, jnp.where(never, 0, log_probs))
    return jnp.where(einsum("ond,okd->kn", counts, never.astype(counts.dtype)) > 0, -jnp.inf, scores).T


def not_binary(x: Any) -> dict[str, Any]:
    """Return the violations of a support of 0 and 1."""
    return {"but must be 0 or 1; use NaN for a missing value": (x != 0) & (x != 1) & (x == x)}


class Binomial(Emission):
    """Successes in `num_trials`, with the probability `probs`: [K], or [K, D] for independent features.

    `fit` needs `num_trials=`. Where that varies by step, use `Multinomial` on successes and failures. Its
    pseudo-counts are one number, or an array [..., 2] for failures and successes.
    """

    probs: Array
    num_trials: int = static(default=1)
    features: tuple[str, ...] | None = static(default=None)
    is_discrete = True
    takes_pseudo_counts = True

    def __init__(self, probs: Any, num_trials: int, features: Any = None) -> None:
        probs = read_chances(probs, "probs", None)
        if probs.ndim not in (1, 2) or not probs.size:
            raise ValueError(f"probs has shape {probs.shape}, but must be [K] or [K, D].")
        features = read_features(features, probs[0].size)
        self._assign(probs=stored(probs), num_trials=read_count(num_trials, "num_trials"), features=features)

    @classmethod
    def template(cls, steps: Steps, num_states: int, num_trials: Any = None) -> Self:
        return cls(np.full(parameter_shape(steps, num_states, cls), 0.5), num_trials)

    @property
    def num_states(self) -> int:
        return len(self.probs)

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.probs.shape[1:]

    def named_after(self, steps: Steps) -> Self:
        return super().named_after(steps) if self.event_shape else self

    def violations(self, x: Any) -> dict[str, Any]:
        return not_whole(x, "count") | {f"but there are only {self.num_trials} trials": x > np.int32(self.num_trials)}

    def _features(self, x: Array) -> Array:
        return x.reshape(len(x), self.probs[0].size)

    def _table(self) -> Array:
        """Return the probabilities of failure and success, [2, K, D]."""
        return jnp.stack([1 - self.probs, self.probs]).reshape(2, self.num_states, -1)

    def log_density(self, x: Array) -> Array:
        x, trials = self._features(x), jnp.array(self.num_trials, float)
        terms = poisson_log_density(outcomes(x, self.num_trials).mT[:, None], trials * self._table()[..., None])
        return jnp.where(jnp.isnan(x).T[None], 0, terms[0] + terms[1] - log_peak_of_count(trials)).sum(1).T

    def statistics(self, x: Array, weights: Array) -> Array:
        """Return the failures and the successes, [*probs.shape, 2]."""
        return einsum("ond,nk->kdo", outcomes(self._features(x), self.num_trials), weights).reshape(
            *self.probs.shape, 2
        )

    def update(self, statistics: Array, rules: Rules) -> Self:
        return self.replace_unchecked(probs=estimate_chances(statistics, self.probs, rules.prior))

    def read_prior(self, prior: Any, name: str) -> Array:
        return Chances(self.probs).read_prior(prior, name)

    def log_prior(self, prior: Array | None) -> Array:
        return Chances(self.probs).log_prior(prior)

    def constraints(self) -> dict[str, Constraint]:
        return {"probs": Probability(self.probs)}

    def start(self, key: Array, x: Array, weights: Array) -> Self:
        counts = self.statistics(x, weights)
        overall = counts.sum(0, keepdims=True) + 0.5
        own, overall = (safe_divide(each, each.sum(-1, keepdims=True)) for each in (counts, overall))
        return self.replace_unchecked(probs=estimate_chances(own + 0.3 * overall, self.probs))

    def sample(self, key: Array, states: Array, covariates: Any = None) -> Array:
        return jax.random.binomial(key, self.num_trials, self.probs[states]).astype(jnp.int32)

    def mean(self) -> Array:
        return self.num_trials * self.probs


class Bernoulli(Binomial):
    """0 or 1, with `probs` of a 1: [K], or [K, D] for independent features. Pseudo-counts as for `Binomial`."""

    def __init__(self, probs: Any, num_trials: int = 1, features: Any = None) -> None:
        if num_trials != 1:
            raise ValueError(f"num_trials is {num_trials!r}, but Bernoulli has one trial; use Binomial.")
        super().__init__(probs, 1, features)

    @classmethod
    def template(cls, steps: Steps, num_states: int) -> Self:  # type: ignore[override]
        return super().template(steps, num_states, 1)

    def violations(self, x: Any) -> dict[str, Any]:
        return not_binary(x)

    def log_density(self, x: Array) -> Array:
        return binary_log_density(self._features(x), safe_log(self._table()))

    def sample(self, key: Array, states: Array, covariates: Any = None) -> Array:
        return jax.random.bernoulli(key, self.probs[states]).astype(jnp.int32)
