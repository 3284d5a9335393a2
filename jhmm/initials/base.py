"""The interface of an initial distribution, and its plain kind."""

import abc
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jhmm.chain.expectations import Expected
from jhmm.chain.views import View
from jhmm.parameters.checks import read_probabilities, stored
from jhmm.parameters.composite import Probabilities
from jhmm.parameters.part import Part, Problem
from jhmm.parameters.tables import log_probabilities
from jhmm.struct import Tree
from jhmm.transitions.base import InnerStates, Transition


class Opening(NamedTuple):
    """The log weights of a first inner state, as a `Chain` holds them."""

    constant: Array
    varying: Callable[[Tree], Array] | None = None


class Initial(Part):
    """How a sequence begins."""

    @abc.abstractmethod
    def opening(self, inner: InnerStates, transition: Tree) -> Opening:
        """Return the log weights of the first inner state."""

    @abc.abstractmethod
    def statistics(self, expected: Expected, view: View, transition: Tree) -> Tree:
        """Return what the M-step needs of some steps."""

    def problems_of_moves(self, transition: Transition, starts: Tree, moves: Tree) -> dict[str, Problem]:
        """Return the M-step of the transition that follows it, given the statistics of both."""
        return transition.problems(moves)

    def sizes(self, name: str, transition: Transition | None) -> dict[str, int]:
        """Return its number of states under a name, if it has its own. Refuse a transition that it cannot go with."""
        return {name: self.num_states}


def entering(log_probs: Array, inner: InnerStates) -> Array:
    """Return log-probabilities of K states as those of the inner states that they begin in."""
    return log_probs if inner.entry is None else jnp.full(inner.shown.size, -jnp.inf).at[inner.entry].set(log_probs)


class Given(Probabilities, Initial):
    """A field that is a bare array, [K]."""

    @property
    def is_stacked(self) -> bool:
        return self.probs.ndim > 1

    def opening(self, inner: InnerStates, transition: Tree) -> Opening:
        return Opening(entering(log_probabilities(self.probs), inner))

    def statistics(self, expected: Expected, view: View, transition: Tree) -> Array:
        return view.marginals(expected.initial[None], None)[0]


def as_initial(field: Array | Initial) -> Initial:
    """Return a model's field as a part."""
    return field if isinstance(field, Initial) else Given.unchecked(probs=field)


def read_initial(value: Tree, name: str = "initial") -> Initial:
    """Check a user's initial distribution. A class without fields stands for its instance."""
    value = value() if isinstance(value, type) and issubclass(value, Initial) and not value.declared else value
    return value if isinstance(value, Initial) else as_initial(stored(read_probabilities(value, name, "K")))
