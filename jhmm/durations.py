"""How long a state of an `HSMM` lasts, as a formula. A stay is from 1 to `longest` steps, and the rest is cut off."""

import abc
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm import control
from jhmm.chain.semirings import LOG
from jhmm.data.containers import Steps
from jhmm.emissions.negative_binomial import negative_binomial_log_density
from jhmm.emissions.special import poisson_log_density
from jhmm.numerics import safe_divide
from jhmm.parameters.checks import read_count, read_positive, same_shape, stored
from jhmm.parameters.composite import Probabilities
from jhmm.parameters.constraints import Constraint, Positive
from jhmm.parameters.newton import ascend
from jhmm.parameters.part import Part, Rules
from jhmm.parameters.tables import log_probabilities, visited, with_pseudo_counts
from jhmm.struct import static

__all__ = ["NegativeBinomial", "Poisson"]


class Durations(Part):
    """The lengths of stays. Its statistics are the expected counts of the choices in `log_hazards`."""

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


class Table(Probabilities, Durations):
    """A field that is a bare table, [K, longest]."""

    @classmethod
    def template(cls, steps: Steps, num_states: int, longest: Any = None) -> Self:
        size = read_count(longest, "longest")
        return cls(stored(np.full((num_states, size), 1 / size)))

    @property
    def num_states(self) -> int:
        return self.probs.shape[-2]

    def log_weights(self) -> Array:
        return log_probabilities(self.probs)

    def start(self, means: Array) -> Self:
        weights = (self.probs > 0) * (jnp.exp(-jnp.arange(self.probs.shape[1])[None] / means[:, None]) + 0.01)
        return self.replace_unchecked(probs=weights / weights.sum(1, keepdims=True))

    def update(self, statistics: Array, rules: Rules) -> Self:
        # Kaplan and Meier's estimate, in which a stay that the sequence's end cuts short counts as far as it went.
        extra = with_pseudo_counts(jnp.zeros_like(self.probs), self.probs, rules.prior)
        counts = statistics + jnp.stack([extra, jnp.pad(lax.cumsum(extra, 1, reverse=True)[:, 1:], ((0, 0), (0, 1)))])
        totals = counts.sum(0, keepdims=True)
        ends, goes_on = jnp.where(visited(totals), safe_divide(counts, totals), jnp.exp(self.log_hazards()))
        probs = ends * jnp.pad(jnp.cumprod(goes_on, 1)[:, :-1], ((0, 0), (1, 0)), constant_values=1)
        return self.replace_unchecked(probs=probs / probs.sum(1, keepdims=True))


class _Formula(Durations):
    """One more than a count whose parameters are all positive."""

    rates: Array
    longest: int = static(default=1, kw_only=True)

    @property
    def num_states(self) -> int:
        return self.rates.shape[-1]

    def _counts(self) -> Array:
        """Return each length less one, with as many axes as a parameter that has gained one."""
        return jnp.arange(self.longest, dtype=float).reshape((1,) * self.rates.ndim + (-1,))

    def constraints(self) -> dict[str, Constraint]:
        return {name: Positive(value) for name, value in vars(self).items() if name != "longest"}

    def start(self, means: Array) -> Self:
        return self.replace_unchecked(rates=means)

    def update(self, statistics: Array, rules: Rules) -> Self:
        def improve(one: Any, counts: Array) -> Any:
            names = [name for name in one.constraints() if name not in rules.frozen]

            def moved(free: dict[str, Array]) -> Any:
                return one.with_fields({name: getattr(one, name) * jnp.exp(free[name]) for name in names})

            return moved(ascend(lambda free: moved(free).log_hazards(), counts, dict.fromkeys(names, jnp.zeros(()))))

        return jax.vmap(improve, (0, 1))(self, statistics)

    def permute(self, order: Array) -> Self:
        return jax.tree.map(lambda values: values[order], self)


class Poisson(_Formula):
    """A stay is one step more than a Poisson count with the mean `rates`, [K]."""

    def __init__(self, rates: Any, longest: int) -> None:
        self._assign(rates=stored(read_positive(rates, "rates", "K")), longest=read_count(longest, "longest"))

    @classmethod
    def template(cls, steps: Steps, num_states: int, longest: Any = None) -> Self:
        return cls(np.ones(num_states), longest)

    def log_weights(self) -> Array:
        return poisson_log_density(self._counts(), self.rates[..., None])


class NegativeBinomial(_Formula):
    """A stay is one step more than a negative binomial count with the mean `rates` and `dispersions`, both [K]."""

    dispersions: Array

    def __init__(self, rates: Any, dispersions: Any, longest: int) -> None:
        rates, dispersions = read_positive(rates, "rates", "K"), read_positive(dispersions, "dispersions", "K")
        same_shape(rates=rates, dispersions=dispersions)
        self._assign(rates=stored(rates), dispersions=stored(dispersions), longest=read_count(longest, "longest"))

    @classmethod
    def template(cls, steps: Steps, num_states: int, longest: Any = None) -> Self:
        return cls(np.ones(num_states), np.full(num_states, 2), longest)

    def log_weights(self) -> Array:
        return negative_binomial_log_density(self._counts(), self.rates[..., None], self.dispersions[..., None])
