"""The interface between a part and its conjugate prior."""

import abc
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jhmm.emissions.least_squares import Scatter
from jhmm.parameters.part import Part
from jhmm.parameters.priors import Prior
from jhmm.parameters.rules import Pattern, Rules, frozen_entries
from jhmm.struct import Struct, Tree

P = TypeVar("P", bound=Part)
D = TypeVar("D", bound=Prior)


class Excess(Protocol):
    """By how much the expected log density exceeds the log density of one part, the *anchor*. It is mostly negative."""

    def by_row(self, x: Tree, statistics: Callable[[Array], Tree], weights: Array) -> Array:
        """Return it for rows x, [n, K], given the anchor's statistics as a function of weights like these."""


class PerCount(Struct):
    """An excess for each count among the statistics."""

    values: Array

    def total(self, counts: Array) -> Array:
        """Return the excess of the steps that were counted."""
        return jnp.sum(self.values * counts.reshape(self.values.shape))

    def by_row(self, x: Tree, statistics: Callable[[Array], Tree], weights: Array) -> Array:
        return jax.grad(lambda weights: self.total(statistics(weights)))(weights)


class Conjugacy(abc.ABC, Generic[P, D]):
    """A part, under its rules, with the distributions D over its fields: its prior, and so its posterior too.

    The part's own values matter only where they are frozen, or are zeros. The rest is conditional on those.
    """

    def __init__(self, part: P, rules: Rules) -> None:
        self.part, self.rules = part, rules

    def allows(self, name: str, pattern: Pattern) -> bool:
        """Return whether the prior stays conjugate with a field's entries held in this way."""
        return frozen_entries(pattern)

    def columns(self, x: Tree) -> Array:
        """Return the values, [n, F], whose means and variances scale the default prior, from what the part reads."""
        return x.reshape(len(x), -1)

    @abc.abstractmethod
    def default(self, moments: Callable[[], Scatter]) -> D:
        """Return a weak proper prior, given a function for the moments of each of the `columns` by itself."""

    @abc.abstractmethod
    def written_out(self, prior: D) -> D:
        """Return a prior in the shapes that its posterior has."""

    def completed(self, key: Array, x: Tree, weights: Array) -> Tree:
        """Return rows whose gaps are drawn, where the statistics would otherwise take their expected values.

        Each row has a weight, [n, K], in at most one state.
        """
        return x

    @abc.abstractmethod
    def posterior(self, prior: D, statistics: Tree) -> D:
        """Return the distribution after the steps that some statistics stand for."""

    @abc.abstractmethod
    def draw(self, key: Array, distribution: D) -> P:
        """Return a random part."""

    @abc.abstractmethod
    def mean(self, distribution: D) -> P:
        """Return the part with the expected values."""

    @abc.abstractmethod
    def expected_log_density(self, distribution: D) -> tuple[P, Excess]:
        """Return E log p(x | parameters), as the log density of an anchor plus an excess."""

    @abc.abstractmethod
    def divergence(self, posterior: D, prior: D) -> Array:
        """Return KL(posterior || prior)."""
