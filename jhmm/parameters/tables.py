"""Tables of probabilities: their logarithm, their M-step and their random start."""

from typing import ClassVar, Self

import jax.numpy as jnp
from jax import Array

from jhmm.numerics import Mask, limits, safe_log
from jhmm.parameters.part import Part, Terms
from jhmm.parameters.priors import PseudoCounts
from jhmm.parameters.rules import Allows, Rules, any_entries, like_rows, whole_field


def visited(counts: Array) -> Array:
    """Return where expected counts are far enough from underflow to estimate from. Elsewhere parameters stay."""
    return ~(counts < limits().tiny / limits().eps)  # a NaN must show in the result


def significant(weights: Array) -> Array:
    """Return the weights, along the last axis, that are not far below the rounding of their sum."""
    return weights > limits().eps ** 2 * weights.sum(-1, keepdims=True)


def log_probabilities(probs: Array) -> Array:
    """Return the logarithm of distributions along the last axis, and NaN for what is plainly not one.

    Constructors check more strictly, but pytree arithmetic goes around them. The slack admits finite differences.
    """
    return safe_log(probs) + jnp.where(abs(probs.sum(-1, keepdims=True) - 1) < 0.03, 0, jnp.nan)


def with_pseudo_counts(counts: Array, probs: Array, rules: Rules, path: str) -> Array:
    """Add a prior to the counts, except where the probability is zero and must stay so, and pool tied ones."""
    if isinstance(prior := rules.prior(path), PseudoCounts):
        counts += jnp.where(safe_log(probs) > -jnp.inf, prior.counts, 0)
    return rules.pooled(path, counts)


def estimate_probabilities(counts: Array, probs: Array, movable: Mask | bool = True) -> Array:
    """Normalise counts along the last axis, to what the frozen entries leave. A row without any keeps its `probs`."""
    counts = counts if movable is True else jnp.where(movable, counts, 0)
    totals = counts.sum(-1, keepdims=True)
    shares = counts / jnp.where(visited(totals), totals, 1)
    shares = shares if movable is True else shares * jnp.where(movable, probs, 0).sum(-1, keepdims=True)
    return jnp.where(visited(totals) & movable, shares, probs)


def both_outcomes(chances: Array) -> Array:
    """Return the probabilities of failure and of success, [..., 2]."""
    return jnp.stack([1 - chances, chances], -1)


def estimate_chances(counts: Array, probs: Array) -> Array:
    """As `estimate_probabilities`, for the chances `probs` of a success, from failures and successes [..., 2]."""
    failure, success = jnp.unstack(estimate_probabilities(counts, both_outcomes(probs)), axis=-1)
    # Rounding must neither make a failure impossible, nor possible again.
    return jnp.where(failure == 0, 1, jnp.minimum(success, 1 - limits().epsneg))


def rough_table(table: Array, noise: Array, stay: Array | float, stays: Mask | bool, power: int = 1) -> Array:
    """Return a random table with the zeros of `table`.

    Args:
        noise: A uniform number for each entry. With the `power`, it scales the entry by up to 2^power.
        stay: The share of each row that goes to the entries marked in `stays`.
    """
    spread = table * (1 + noise.reshape(table.shape)) ** power
    weights = (1 - stay) * spread / spread.sum(-1, keepdims=True) + jnp.where(stays & (spread > 0), stay, 0)
    return weights / weights.sum(-1, keepdims=True)


class Counted(Part):
    """A part whose only parameter is a table, and whose statistics are its counts."""

    allows: ClassVar[Allows] = whole_field

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.closed_form = dict.fromkeys(cls.declared, cls.allows)

    def _table_field(self) -> tuple[str, str, Array]:
        ((name, path),) = self.own_fields().items()
        return name, path, getattr(self, name)


class ProbabilityTable(Counted):
    """Distributions along the last axis."""

    allows = like_rows

    def objective(self, statistics: Array) -> Terms:
        probs = self._table_field()[2]
        return Terms(statistics.reshape(probs.shape), safe_log(probs))

    def update(self, statistics: Array, rules: Rules) -> Self:
        name, path, probs = self._table_field()
        counts = with_pseudo_counts(statistics.reshape(probs.shape), probs, rules, path)
        return self.replace_unchecked(**{name: estimate_probabilities(counts, probs, rules.movable(path))})


class ChanceTable(Counted):
    """The chances of a success. Their counts are of failures and successes, [..., 2]."""

    allows = any_entries

    def objective(self, statistics: Array) -> Terms:
        both = both_outcomes(self._table_field()[2])
        return Terms(statistics.reshape(both.shape), safe_log(both))

    def update(self, statistics: Array, rules: Rules) -> Self:
        name, path, probs = self._table_field()
        counts = with_pseudo_counts(statistics.reshape(*probs.shape, 2), both_outcomes(probs), rules, path)
        return self.replace_unchecked(**{name: estimate_chances(counts, probs)})
