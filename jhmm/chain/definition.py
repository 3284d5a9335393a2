"""The chain: all that the recursions know of a model."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jhmm.chain.operators import Operator, Varying
from jhmm.chain.rings import Ring
from jhmm.chain.views import View
from jhmm.struct import Struct, static


class Chain(Struct):
    """A path's log weight is its initial weight, plus its transitions and scores, plus its final weight.

    Its functions are `jax.tree_util.Partial`s. Its K states are the inner ones, which `view` turns into results.
    """

    log_initial: Array  # [K], or [K, L] where lanes differ; at most 0
    transition: Operator
    scorer: Any  # from the inputs of n steps to scores [n, K]
    view: View
    log_final: Array | None = None  # [K]
    opening: Callable[[Any], Array] | None = None  # from a first step's inputs [..., L], added to `log_initial`
    best_scorer: Callable[[Any], Array] | None = None  # where `scorer` sums over something that Viterbi must choose
    conditional: bool = static(default=False)  # a path's probability is its share of the weight of all paths

    @property
    def num_states(self) -> int:
        return self.view.size

    @property
    def reads_inputs(self) -> bool:
        """Whether anything but its scorer does."""
        return self.opening is not None or isinstance(self.transition, Varying) or self.best_scorer is not None

    def chain(self, inputs: Any) -> "Chain":
        """Return itself, so that a bare chain can go wherever a model does."""
        return self

    def log_start(self, inputs: Any) -> Array:
        """Return the log weights of a first state, [K, L], or [K, 1] where they are the same for all lanes."""
        constant = self.log_initial.reshape(self.num_states, -1)
        return constant if self.opening is None else constant + self.opening(inputs)

    def predictor(self, ring: Ring) -> Callable[[Array, Array, Any], Array]:
        """Return the step, [K, L], to the next state from the one before, or from a fresh start."""
        constant, push = ring.from_log(self.log_initial).reshape(self.num_states, -1), self.transition.pusher(ring)

        def predict(previous: Array, start: Array, inputs: Any) -> Array:
            initial = constant if self.opening is None else ring.from_log(self.log_start(inputs))
            return jnp.where(start[None], initial, push(previous, inputs))

        return predict
