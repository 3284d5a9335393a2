"""The chain: all that the recursions know of a model."""

from collections.abc import Callable
from typing import Self

from jax import Array

from jhmm.chain.operators import Operator
from jhmm.chain.semirings import Semiring
from jhmm.chain.views import View
from jhmm.struct import Struct, Tree, static


class Chain(Struct):
    """All that the recursions know of a model. To make one in a model of your own, use `Chain.of`.

    The log weight of a path is the sum of its initial weight, its transitions, its steps' scores and its final weight.
    The K states here are the inner ones, which `view` turns into those that results show. Fields that are functions
    must be `jax.tree_util.Partial`s.
    """

    log_initial: Array  # [K], or [K, n] for n chains side by side; at most 0
    transition: Operator
    scorer: Tree  # from the inputs of n steps to scores [n, K]
    view: View
    log_final: Array | None = None  # likewise
    opening: Callable[[Tree], Array] | None = None  # from a first step's inputs [..., n], added to `log_initial`
    best_scorer: Callable[[Tree], Array] | None = None  # where `scorer` sums over something that Viterbi must choose
    conditional: bool = static(default=False)  # a path's probability is its share of the weight of all paths

    @classmethod
    def of(cls, log_initial: Array, transition: Operator, log_final: Array | None = None) -> Self:
        """Return the chain for a model's `dynamics`, from log weights [K] on the first and any on the last state."""
        return cls(log_initial, transition, None, View((len(log_initial),)), log_final)

    @property
    def num_states(self) -> int:
        return self.view.size

    @property
    def moves_read_inputs(self) -> bool:
        """Whether the initial weights or the transitions depend on a step's inputs."""
        return self.opening is not None or self.transition.reads_inputs

    @property
    def reads_inputs(self) -> bool:
        """Whether anything but its scorer does."""
        return self.moves_read_inputs or self.best_scorer is not None

    def chain(self, inputs: Tree) -> "Chain":
        """Return itself, so that a bare chain can go wherever a model does."""
        return self

    def log_start(self, inputs: Tree) -> Array:
        """Return the log weights of a first state, [K, n], or [K, 1] where they are the same for all n."""
        constant = self.log_initial.reshape(self.num_states, -1)
        return constant if self.opening is None else constant + self.opening(inputs)

    def initial(self, semiring: Semiring) -> Callable[[Tree], Array]:
        """Return `log_start` for values in a semiring."""
        constant = semiring.from_log(self.log_initial).reshape(self.num_states, -1)
        return lambda inputs: constant if self.opening is None else semiring.from_log(self.log_start(inputs))
