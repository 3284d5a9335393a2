"""Successes in one trial, or in a given number of them."""

from typing import ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array

from jhmm.data.arrays import Place, refuse
from jhmm.data.containers import Steps
from jhmm.data.covariates import select_covariates
from jhmm.data.factors import Design
from jhmm.emissions.base import Emission, any_by_row, not_whole, split_missing
from jhmm.emissions.predictive import Components
from jhmm.emissions.special import log_peak_of_count, poisson_log_density
from jhmm.emissions.tails import Distribution, Tails, exact, under
from jhmm.numerics import Values, einsum, is_traced, safe_divide, safe_log
from jhmm.parameters.checks import read_count
from jhmm.parameters.fields import parameter
from jhmm.parameters.linear import ReadsCovariates
from jhmm.parameters.tables import ChanceTable, estimate_chances
from jhmm.struct import Struct, Tree, static


def outcomes(x: Array, num_trials: Array | int = 1) -> Array:
    """Return the failures and the successes in x [n, D], as [2, n, D], with neither at a gap."""
    x, seen = split_missing(x)
    return jnp.stack([jnp.where(seen, num_trials - x, 0), x])


def binary_log_density(x: Array, log_probs: Array) -> Array:
    """Return [n, K] for binary x [n, D], from the log-probabilities of 0 and 1, [2, K, D], by matrix products."""
    counts, never = outcomes(x), log_probs == -jnp.inf
    scores = einsum("ond,okd->kn", counts, jnp.where(never, 0, log_probs))
    return jnp.where(einsum("ond,okd->kn", counts, never.astype(counts.dtype)) > 0, -jnp.inf, scores).T


class Trials(NamedTuple):
    """Successes, [n, D], and the trials that they are out of: [n, 1], or None if those are the same at every step."""

    successes: Array
    trials: Array | None


class Successes(Struct):
    """Binomial counts at one step, whose trials may have come from a covariate. Both fields are [K, ...]."""

    probs: Array
    trials: Array
    support = "count"

    @classmethod
    def components(cls, probs: Array, trials: Array | int = 1) -> Components:
        """Return them as what a family gives at one step."""
        return Components.of(cls(probs, jnp.full(probs.shape, trials, probs.dtype)), probs.shape[1:])

    def mean(self) -> Array:
        return self.trials * self.probs

    def variance(self) -> Array:
        return self.mean() * (1 - self.probs)

    def to_scipy(self) -> Distribution:
        return scipy.stats.binom(self.trials, self.probs)


class Binomial(ChanceTable, ReadsCovariates, Emission):
    """The number of successes in `num_trials` trials.

    A prior in `fit` gives pseudo-counts: one number, or an array [..., 2] for the failures and the successes.

    Args:
        probs: The probability of a success, [K], or [K, D] for D independent features.
        num_trials: A number, or the name of a covariate that holds it for each step. `fit` needs it too.
        features: The names of the columns to take from a table. Trainers fill it in.

    >>> import jhmm
    >>> family = jhmm.emissions.Binomial([0.5], "tries")
    >>> [round(2**bits) for bits in (-family.log_prob([1, 3], {"tries": [1, 3]})[:, 0] / 0.6931).tolist()]
    [2, 8]
    """

    probs: Array = parameter("probability")
    num_trials: int | str = static(default=None)
    features: tuple[str, ...] | None = static(default=None)
    support = "count"
    options: ClassVar[tuple[str, ...]] = ("num_trials",)

    def __post_init__(self) -> None:
        super().__post_init__()
        if np.ndim(self.num_trials):
            raise ValueError(
                "num_trials is an array. For trials that vary, pass them as a covariate, and give its name."
            )
        if not isinstance(self.num_trials, str):
            self._assign(num_trials=read_count(self.num_trials, "num_trials"))

    @property
    def design(self) -> Design | None:
        return Design((self.num_trials,), None) if isinstance(self.num_trials, str) else None

    def select(self, covariates: Tree) -> Tree:
        return select_covariates(covariates, (str(self.num_trials),), 1, "Binomial with num_trials by name")

    def read(self, steps: Steps) -> Trials:
        x = super().read(steps)
        return Trials(x if self.event_shape else x[:, None], self.design and self.select(steps.covariates))

    def _trials(self, x: Trials) -> Tree:
        return np.int32(self.num_trials) if x.trials is None else x.trials

    def violations(self, x: Values) -> dict[str, Values]:
        too_many = (
            {} if self.design else {f"but there are only {self.num_trials} trials": x > np.int32(self.num_trials)}
        )
        return super().violations(x) | too_many

    def check_covariates(self, steps: Steps, place: Place) -> None:
        super().check_covariates(steps, place)
        if not is_traced(trials := self.select(steps.covariates)):
            for cause, bad in not_whole(trials, "number of trials").items():
                refuse(bad, trials, "covariates", cause, place)

    def check(self, steps: Steps, place: Place) -> None:
        super().check(steps, place)
        if self.design:
            self.check_covariates(steps, place)
            if not is_traced(x := self.read(steps)):
                cause = f"but that is more than the trials in {self.num_trials!r}"
                refuse(x.successes > self._trials(x), x.successes, "observations", cause, place)

    def invalid(self, x: Trials) -> Array:
        if x.trials is None:
            return super().invalid(x.successes)
        flaws = ~jnp.isfinite(x.trials), x.successes > x.trials, *not_whole(x.trials, "").values()
        return super().invalid(x.successes) | any_by_row(*flaws)

    def observed(self, x: Trials) -> Array:
        return super().observed(x.successes)

    def _table(self) -> Array:
        """Return the probabilities of failure and success, [2, K, D]."""
        return jnp.stack([1 - self.probs, self.probs]).reshape(2, self.num_states, -1)

    def log_density(self, x: Trials) -> Array:
        trials = jnp.reshape(1.0 * self._trials(x), (1, 1, -1))
        counts = outcomes(x.successes, self._trials(x)).mT[:, None]
        terms = poisson_log_density(counts, trials[None] * self._table()[..., None])
        return jnp.where(jnp.isnan(x.successes).T[None], 0, terms[0] + terms[1] - log_peak_of_count(trials)).sum(1).T

    def statistics(self, x: Trials, weights: Array) -> Array:
        """Return the failures and the successes, [*probs.shape, 2]."""
        return einsum("ond,nk->kdo", outcomes(x.successes, self._trials(x)), weights).reshape(*self.probs.shape, 2)

    def coordinates(self, key: Array, x: Trials) -> Array:
        return x.successes if x.trials is None else x.successes / x.trials  # without trials, a row has no position

    def start(self, key: Array, x: Trials, weights: Array) -> Self:
        counts = self.statistics(x, weights)
        overall = counts.sum(0, keepdims=True) + 0.5
        own, overall = (safe_divide(each, each.sum(-1, keepdims=True)) for each in (counts, overall))
        return self.replace_unchecked(probs=estimate_chances(own + 0.3 * overall, self.probs))

    def _trials_at(self, covariates: Tree) -> Tree:
        """Return the trials of n steps, in a shape that fits their observations."""
        return self.select(covariates).reshape(-1, *[1] * len(self.event_shape)) if self.design else self.num_trials

    def sample(self, key: Array, states: Array, covariates: Tree = None) -> Array:
        return jax.random.binomial(key, self._trials_at(covariates), self.probs[states]).astype(jnp.int32)

    def mean(self) -> Array:
        """Return the expected successes, or where the trials vary their share."""
        return self.probs if self.design else self._trials_at(None) * self.probs

    def at_step(self, covariates: Tree) -> Components:
        return Successes.components(self.probs, self._trials_at(covariates))

    def tails(self, x: Trials) -> Tails:
        trials = np.reshape(self._trials(x), (-1, *[1] * self.probs.ndim))
        return under(scipy.stats.binom(trials, exact(self.probs)), x.successes.reshape(-1, *self.event_shape), True)


class Bernoulli(Binomial):
    """An outcome of 0 or 1.

    `probs` is the probability of a 1: [K], or [K, D] for D independent features. It takes a prior as `Binomial` does.
    """

    num_trials: int | str = static(default=1)
    support = "binary"
    options = ()

    def __post_init__(self) -> None:
        if self.num_trials != 1:
            raise ValueError(f"num_trials is {self.num_trials!r}, but Bernoulli has one trial; use Binomial.")
        super().__post_init__()

    def violations(self, x: Values) -> dict[str, Values]:
        return Emission.violations(self, x)

    def log_density(self, x: Trials) -> Array:
        return binary_log_density(x.successes, safe_log(self._table()))

    def sample(self, key: Array, states: Array, covariates: Tree = None) -> Array:
        return jax.random.bernoulli(key, self.probs[states]).astype(jnp.int32)
