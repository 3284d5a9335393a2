"""Give each step the observations before it in its own sequence."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jhmm.data.lanes import Lanes, from_slots, to_slots


def with_lags(lanes: Lanes, recalled: Any, earlier: Any = None) -> Lanes:
    """Return lanes whose inputs have `lags`, [p, D] a step, the latest first.

    Args:
        recalled: A pytree of each slot's own observation, repeated p times, [number of slots, p, D].
        earlier: The lags of a first step, [p, D]. They are missing by default.
    """
    marks = jax.tree.map(to_slots, lanes.marks())
    positions = jnp.where(marks.real, jnp.arange(lanes.num_slots) - lanes.offsets[marks.owners], -1)

    def shift(values: Array, before: Array) -> Array:
        def lag(back: int) -> Array:
            inside = jnp.roll(values[:, 0], back, 0)
            return jnp.where((positions >= back)[:, None], inside, before[(back - 1 - positions).clip(0, back - 1)])

        return from_slots(jnp.stack([lag(back + 1) for back in range(len(before))], 1), lanes.shape)

    if earlier is None:
        earlier = jax.tree.map(lambda values: jnp.full(values.shape[1:], jnp.nan), recalled)
    return lanes.replace(inputs=lanes.inputs.replace(lags=jax.tree.map(shift, recalled, earlier)))


def following_lags(lags: Any, recalled: Any) -> Any:
    """Return the lags of the steps after some, [n, p, D], from those steps' lags and own observations."""
    return jax.tree.map(lambda old, own: jnp.concatenate([own[:, :1], old[:, :-1]], 1), lags, recalled)
