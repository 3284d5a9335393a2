"""Distributions of the length of a stay in each state of an `HSMM`.

A stay lasts from 1 to `longest` steps. Each distribution is cut off there, and scaled to sum to 1.
"""

import abc
from typing import TYPE_CHECKING, Any, Self

import jax.numpy as jnp
from jax import Array, lax

from jhmm import control
from jhmm.chain.semirings import LOG
from jhmm.data.containers import Steps
from jhmm.emissions.negative_binomial import negative_binomial_log_density
from jhmm.emissions.special import poisson_log_density
from jhmm.numerics import safe_divide
from jhmm.parameters.checks import read_count
from jhmm.parameters.composite import Bare
from jhmm.parameters.fields import parameter
from jhmm.parameters.part import Part, Terms
from jhmm.parameters.rules import Rules, whole_states
from jhmm.parameters.tables import log_probabilities, visited, with_pseudo_counts
from jhmm.struct import static

__all__ = ["NegativeBinomial", "Poisson"]


class Durations(Part):
    """The lengths of stays. Its statistics are the expected counts of the choices in `log_hazards`."""

    options = ("longest",)

    @classmethod
    def template(cls, steps: Steps, num_states: int, longest: Any = None, **_: Any) -> Self:
        size = read_count(longest, "longest")
        return cls.of_sizes(
            {"K": num_states, "longest": size}, **{"longest": size} if "longest" in cls._defaults else {}
        )

    @abc.abstractmethod
    def log_weights(self) -> Array:
        """Return the log-probability of each length, [..., longest], up to a constant."""

    @abc.abstractmethod
    def start(self, means: Array) -> Self:
        """Return wide distributions for EM to start from, with about these mean lengths, [K]."""

    def log_hazards(self) -> Array:
        """Return the log-probabilities, [2, ..., longest], that a stay which has come so far ends, and goes on."""
        ends = jnp.moveaxis(self.log_weights(), -1, 0)
        never = jnp.full_like(ends[0], -jnp.inf)
        later = control.scan(lambda total, weight: (LOG.add(total, weight), total), never, ends, reverse=True)[1]
        choices = jnp.moveaxis(jnp.stack([ends, later]), 1, -1)
        return LOG.divide(choices, LOG.sum(choices)[None])

    def objective(self, statistics: Array) -> Terms:
        return Terms(statistics.swapaxes(0, 1), self.log_hazards().swapaxes(0, 1)).reshaped(self.num_states, -1)


class Table(Durations, Bare):
    """A field that is a bare table, [K, longest]."""

    probs: Array = parameter("distribution", axes="K longest")
    closed_form = {"probs": whole_states}

    def log_weights(self) -> Array:
        return log_probabilities(self.probs)

    def start(self, means: Array) -> Self:
        weights = (self.probs > 0) * (jnp.exp(-jnp.arange(self.probs.shape[1])[None] / means[:, None]) + 0.01)
        return self.replace_unchecked(probs=weights / weights.sum(1, keepdims=True))

    def update(self, statistics: Array, rules: Rules) -> Self:
        # Kaplan and Meier's estimate, in which a stay that the sequence's end cuts short counts as far as it went.
        extra = with_pseudo_counts(jnp.zeros_like(self.probs), self.probs, rules, "")
        pooled = rules.pooled("", statistics.transpose(1, 2, 0)).transpose(2, 0, 1)
        counts = pooled + jnp.stack([extra, jnp.pad(lax.cumsum(extra, 1, reverse=True)[:, 1:], ((0, 0), (0, 1)))])
        totals = counts.sum(0, keepdims=True)
        ends, goes_on = jnp.where(visited(totals), safe_divide(counts, totals), jnp.exp(self.log_hazards()))
        probs = ends * jnp.pad(jnp.cumprod(goes_on, 1)[:, :-1], ((0, 0), (1, 0)), constant_values=1)
        return self.replace_unchecked(probs=probs / probs.sum(1, keepdims=True))


class _Formula(Durations):
    """One more than a count whose parameters are all positive."""

    rates: Array = parameter("positive", 1, axes="K")
    if TYPE_CHECKING:  # it comes last in each constructor
        longest: int = static(kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._assign(longest=read_count(self.longest, "longest"))

    def _counts(self) -> Array:
        """Return each length less one, with as many axes as a parameter that has gained one."""
        return jnp.arange(self.longest, dtype=float).reshape((1,) * self.rates.ndim + (-1,))

    def start(self, means: Array) -> Self:
        return self.replace_unchecked(rates=means)


class Poisson(_Formula):
    """A stay lasts one step plus a Poisson count.

    Attributes:
        rates: The mean of that count in each state, [K].
        longest: The most steps that a stay can have.
    """

    longest: int = static()

    def log_weights(self) -> Array:
        return poisson_log_density(self._counts(), self.rates[..., None])


class NegativeBinomial(_Formula):
    """A stay lasts one step plus a negative binomial count, which varies more than a Poisson one.

    Attributes:
        rates: The mean m of that count in each state, [K].
        dispersions: Its dispersion r, [K], which gives it the variance m + m² / r.
        longest: The most steps that a stay can have.
    """

    dispersions: Array = parameter("positive", 2, axes="K")
    longest: int = static()

    def log_weights(self) -> Array:
        return negative_binomial_log_density(self._counts(), self.rates[..., None], self.dispersions[..., None])
