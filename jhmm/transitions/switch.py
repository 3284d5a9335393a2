"""Transitions with one parameter: the chance of a change."""

import math
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.chain.operators import Operator, Step
from jhmm.chain.semirings import Semiring
from jhmm.data.containers import Steps
from jhmm.memory import require_room
from jhmm.numerics import safe_log
from jhmm.parameters.checks import read_chances, read_count, require, stored
from jhmm.parameters.fields import parameter
from jhmm.parameters.tables import ChanceTable
from jhmm.struct import Tree, static
from jhmm.transitions.table import Table


def _sum_of_others(semiring: Semiring, values: Array) -> Array:
    """Return, for each entry, the sum of all others in O(K). The total less the entry would cancel."""
    size = len(values)
    if size == 1:
        return jnp.full_like(values, semiring.zero)
    left, right = jnp.split(jnp.pad(values, ((0, size % 2), (0, 0)), constant_values=semiring.zero), 2)
    beyond_pair = _sum_of_others(semiring, semiring.add(left, right))
    return jnp.concatenate([semiring.add(beyond_pair, right), semiring.add(beyond_pair, left)])[:size]


class _StayOrChange(Operator):
    size: int = static()

    @property
    def num_states(self) -> int:
        return self.size

    def step(self, semiring: Semiring, reverse: bool = False) -> Step:
        stay, move = semiring.from_log(self.log_weights[0] - jnp.array([0, math.log(max(self.size - 1, 1))]))
        return lambda values, inputs: semiring.add(
            semiring.times(values, stay), semiring.times(_sum_of_others(semiring, values), move)
        )


class Switch(ChanceTable, Table):
    """Transitions with one parameter: the probability of a change, after which all other states are equally likely.

    A step costs O(K). As its prior, give one pseudo-count, or a pair for staying and changing.

    Args:
        num_states: The number of states, K.
        rate: The probability of a change at each step.
    """

    rate: Array = parameter("probability", axes="")
    num_states: int = static(default=1)
    noise_size = 2
    exchangeable = True

    def __init__(self, num_states: int, rate: Any) -> None:
        num_states, rate = read_count(num_states, "num_states"), read_chances(rate, "rate", "")
        most = min(num_states - 1, 1)
        rate = require(rate, rate <= most, "rate", f"but with {num_states} states it is at most {most}")
        self._assign(rate=stored(rate), num_states=num_states)

    @classmethod
    def template(cls, steps: Steps, num_states: int, **options: Any) -> Self:
        return cls(num_states, 1 - 1 / num_states)

    @property
    def matrix(self) -> Array:
        """The dense form, [K, K]."""
        require_room((self.num_states, self.num_states), "The dense matrix")
        rate = self.rate[..., None, None]
        stays = jnp.eye(self.num_states, dtype=bool).reshape((1,) * self.rate.ndim + (self.num_states,) * 2)
        return jnp.where(stays, 1 - rate, rate / max(self.num_states - 1, 1))

    def table(self) -> Array:
        return jnp.stack([1 - self.rate, self.rate])[None]

    def with_table(self, table: Array) -> Self:
        return self.replace_unchecked(rate=jnp.where(table[0, 0] == 0, 1, table[0, 1]))  # not just nearly 1

    def operator(self) -> Operator:
        return _StayOrChange(safe_log(self.table()), self.num_states)

    def moves(self) -> Array:
        return jnp.array([[0, -1]])  # a change may lead back

    def stationary(self, covariates: Tree = None) -> Array:
        unique = (self.rate > 0) | (self.num_states == 1)
        return jnp.where(unique, jnp.full(self.num_states, 1 / self.num_states), jnp.nan)

    def fixed_entries(self) -> dict[str, np.ndarray]:
        return {"rate": np.array(self.num_states == 1)}
