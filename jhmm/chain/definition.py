"""The chain: all that the recursions know of a model."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.chain.operators import Operator
from jhmm.chain.rings import Ring
from jhmm.data.arrays import Place, refuse
from jhmm.numerics import is_traced
from jhmm.struct import Struct


class Chain(Struct):
    """A path's log weight is its initial weight, plus its transitions and scores, plus its final weight."""

    log_initial: Array  # [K], at most 0
    transition: Operator
    scorer: Callable[[Any], Array]  # a `jax.tree_util.Partial` from the inputs of n steps to scores [n, K]
    log_final: Array | None = None  # [K]

    @property
    def num_states(self) -> int:
        return self.log_initial.shape[-1]

    def chain(self) -> "Chain":
        """Return itself, so that a bare chain can go wherever a model does."""
        return self

    def predictor(self, ring: Ring) -> Callable[[Array, Array, Any], Array]:
        """Return the step, [K, L], to the next state from the one before, or from a fresh start."""
        initial, push = ring.from_log(self.log_initial)[:, None], self.transition.pusher(ring)
        return lambda previous, start, inputs: jnp.where(start[None], initial, push(previous, inputs))


def restrict(scores: Array, labels: Array | None) -> Array:
    """Forbid, in scores [n, K], the states that labels [n] rule out. A label that is no state gives NaN."""
    if labels is None:
        return scores
    labels, num_states = labels[:, None], scores.shape[1]
    allowed = (labels == -1) | (labels == jnp.arange(num_states)[None])
    return jnp.where((labels < -1) | (labels >= num_states), jnp.nan, jnp.where(allowed, scores, -jnp.inf))


def check_labels(labels: Any, num_states: int, place: Place) -> None:
    """Refuse a concrete label that is no state."""
    if labels is not None and not is_traced(labels):
        bad = (labels < -1) | (labels >= num_states) | (labels > np.floor(labels))
        refuse(bad, labels, "labels", f"but a label is a state from 0 to {num_states - 1}, or -1 where unknown", place)
