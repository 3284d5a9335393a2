"""Moves that depend on several recent states."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.chain.network import ROWS, contract
from jhmm.chain.operators import Operator, Step
from jhmm.chain.semirings import Semiring
from jhmm.chain.views import View
from jhmm.data.containers import Steps
from jhmm.memory import require_states
from jhmm.parameters.checks import read_count, read_probabilities, stored
from jhmm.parameters.fields import parameter
from jhmm.parameters.tables import ProbabilityTable, log_probabilities
from jhmm.struct import Tree, static
from jhmm.transitions.base import InnerStates
from jhmm.transitions.long_run import stationary_distribution
from jhmm.transitions.table import Table


class _Shift(Operator):
    """An inner state is the recent states, oldest first. A step drops the oldest, and adds one by weights [K^k, K]."""

    size: int = static()

    @property
    def num_states(self) -> int:
        return self.size

    @property
    def width(self) -> int:
        return self.size * self.log_weights.shape[1]

    def step(self, semiring: Semiring, reverse: bool = False) -> Step:
        contexts, base = self.log_weights.shape
        sizes = {"oldest": base, "older": max(self.size // (base * contexts), 1), "next": base}
        sizes["recent"] = self.size // (base * sizes["older"])
        read = ("oldest", "recent", "next") if contexts == self.size else ("recent", "next")
        weights = semiring.from_log(self.log_weights).reshape([sizes[name] for name in read])
        before, after = ("oldest", "older", "recent", ROWS), ("older", "recent", "next", ROWS)
        source, target = (after, before) if reverse else (before, after)

        def move(values: Array, inputs: Tree) -> Array:
            split = values.reshape(*(sizes[name] for name in source[:-1]), -1)
            return contract(semiring, [split, weights], [source, read], target, sizes).reshape(values.shape)

        return move

    def columns(self, states: Array, inputs: Tree) -> Array:
        """Only K runs lead to each, so their weights are looked up."""
        contexts, base = self.log_weights.shape
        kept, count = states[None] // base, self.size // base
        weights = self.log_weights[(jnp.arange(base)[:, None] * count + kept) % contexts, states[None] % base]
        return jnp.where((jnp.arange(count)[:, None] == kept)[None], weights[:, None], -jnp.inf).reshape(self.size, -1)


class _Run(View):
    """Shows the last state of a run of at least two, which so knows the state before it too."""

    def pairs(self, gamma: Array) -> Array:
        return gamma.reshape(-1, self.shape[1], self.shape[1], gamma.shape[1]).sum(0)


class HigherOrder(ProbabilityTable, Table):
    """Transitions of order k, in which the next state depends on the last k states.

    To learn them in `fit`, pass `transition=HigherOrder.spec(order=2)`. A step costs O(K^(k+1)), or O(K^m) for an
    `emission_order` m if that is more.

    Before a sequence begins, the chain is taken to have stayed in its first state. With a `Stationary()` start it has
    been running instead, and Viterbi then also maximises over the states before the start.

    Args:
        probs: A table with k + 1 axes of size K: the last k states, oldest first, and then the next state.
        order: k. It follows from `probs`, and is only checked.
        emission_order: The number m of recent states that an observation depends on. The emission then has K^m states,
            one for each run of m states, with the latest state varying fastest.
    """

    probs: Array = parameter("distribution", axes=None)
    order: int = static(default=1)
    emission_order: int = static(default=1)
    options = ("order", "emission_order")
    exchangeable = True

    def __init__(self, probs: Any, order: int | None = None, emission_order: int = 1) -> None:
        probs = read_probabilities(probs, "probs", None)
        if len(set(probs.shape)) != 1 or probs.ndim < 2 or order not in (None, probs.ndim - 1):
            raise ValueError(f"probs has shape {probs.shape}, but a chain of order k needs k + 1 axes of K.")
        self._assign(
            probs=stored(probs), order=probs.ndim - 1, emission_order=read_count(emission_order, "emission_order")
        )

    @classmethod
    def template(cls, steps: Steps, num_states: int, order: int = 2, emission_order: int = 1, **_: Any) -> Self:
        require_states(num_states ** (read_count(order, "order") + 1), "Lower the order.")
        return cls(np.full((num_states,) * (order + 1), 1 / num_states), order, emission_order)

    @property
    def num_states(self) -> int:
        return self.probs.shape[-1]

    @property
    def matrix(self) -> Array:
        """The dense form, [K^k, K^k], from one run of k states to the next."""
        table = self.table()
        return jnp.exp(_Shift(log_probabilities(table), len(table)).log_matrices(None)[..., 0])

    def _window(self) -> int:
        return max(self.order, self.emission_order)

    def _recent(self, count: int) -> View:
        """Return how the inner states show the last `count` states, as one number."""
        return View((self.num_states ** (self._window() - count), self.num_states**count), 1)

    @property
    def inner(self) -> InnerStates:
        entry = np.arange(self.num_states) * sum(self.num_states**back for back in range(self._window()))
        shown = _Run(self._recent(1).shape, 1) if self._window() > 1 else self._recent(1)
        return InnerStates(shown, self._recent(self.emission_order), entry)

    @property
    def is_stacked(self) -> bool:
        return self.probs.ndim > self.order + 1

    def table(self) -> Array:
        return self.probs.reshape(*self.probs.shape[: -self.order - 1], -1, self.num_states)

    def operator(self) -> Operator:
        require_states(self._recent(1).size, "Lower the order.")
        return _Shift(log_probabilities(self.table()), self._recent(1).size)

    def moves(self) -> Array:
        return jnp.tile(super().moves(), (self.num_states ** (self.order - 1), 1))

    def stationary(self, covariates: Tree = None) -> Array:
        table = self.table()
        probs = stationary_distribution(_Shift(log_probabilities(table), len(table)))
        for _ in range(self.order, self._window()):
            probs = (probs.reshape(-1, len(table), 1) * table[None]).ravel()
        return probs

    def permute(self, order: Array) -> Self:
        return self.replace_unchecked(probs=self.probs[jnp.ix_(*[order] * (self.order + 1))])
