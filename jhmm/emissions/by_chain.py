"""What the emissions share that are built from one effect for each chain of a `FactorialHMM`."""

import abc
import math
from typing import Self

import jax.numpy as jnp
from jax import Array

from jhmm.chain.views import View
from jhmm.emissions.base import Emission
from jhmm.memory import require_states
from jhmm.struct import Tree

TOO_MANY_CHAINS = "With an AdditiveGaussian emission, use jhmm.mean_field and jhmm.fit_mean_field."


class JointSize(int):
    """The number of joint states, which also tells a family in `fit` the size of each chain."""

    chains: tuple[int, ...]

    def __new__(cls, chains: tuple[int, ...]) -> Self:
        size = super().__new__(cls, math.prod(chains))
        size.chains = chains
        return size

    @classmethod
    def of_runs(cls, num_states: int, num_runs: int) -> int:
        """Return the number of runs of recent states, which is K itself for runs of one."""
        return num_states if num_runs == num_states else cls((num_states,) * round(math.log(num_runs, num_states)))


class ByChain(Emission):
    """An emission over joint states, which are numbered with the first chain's state as the leading digit."""

    @property
    @abc.abstractmethod
    def chain_sizes(self) -> tuple[int, ...]:
        """The number of states of each chain."""

    @abc.abstractmethod
    def sample_given(self, key: Array, states: tuple[Array, ...]) -> Array:
        """As `sample`, from each chain's own states."""

    @abc.abstractmethod
    def start_given(self, key: Array, x: Array, weights: Array, labels: tuple[Array, ...] | None) -> Self:
        """As `start`, from the rows' weights, [n], and each chain's labels, if any."""

    @property
    def num_states(self) -> int:
        return math.prod(self.chain_sizes)

    def chain_states(self, states: Array | None = None) -> tuple[Array, ...]:
        """Return each chain's state in some joint states, or in all."""
        require_states(self.num_states, TOO_MANY_CHAINS)
        view = View(self.chain_sizes, tuple(range(len(self.chain_sizes))))
        return view.states(jnp.arange(self.num_states) if states is None else states, None)

    def sample(self, key: Array, states: Array, covariates: Tree = None) -> Array:
        return self.sample_given(key, self.chain_states(states))

    def start(self, key: Array, x: Array, weights: Array) -> Self:
        return self.start_given(key, x, weights.sum(1), None)

    def permute(self, order: Array) -> Self:
        raise ValueError(f"The joint states of {type(self).__name__} follow its chains, and cannot be reordered.")
