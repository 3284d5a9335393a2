"""Give each step the observations before it in its own sequence.

A lag is NaN where the step is only conditioned on, as at the start of an autoregression. It is `GAP` where it is
missing, so that the step cannot be scored.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm.data.containers import Batch, Steps
from jhmm.data.lanes import Lanes, from_slots, to_slots
from jhmm.data.table import unpack
from jhmm.numerics import is_traced

GAP = -np.inf


def with_lags(lanes: Lanes, recalled: Any, earlier: Any) -> Lanes:
    """Return lanes whose inputs have `lags`, [p, D] a step, the latest first.

    Args:
        recalled: A pytree of each slot's own observation, repeated p times, [number of slots, p, D].
        earlier: The lags of a first step, [p, D]. If they are NaN, a gap before any observation is a later start.
    """
    marks = jax.tree.map(to_slots, lanes.marks())
    slots, firsts = jnp.arange(lanes.num_slots), lanes.offsets[marks.owners]
    positions = jnp.where(marks.real, slots - firsts, -1)

    def shift(values: Array, before: Array) -> Array:
        last_seen = lax.cummax(jnp.where((values[:, 0] == GAP).all(1), -1, slots))
        own = jnp.where(((last_seen < firsts) & jnp.isnan(before).all())[:, None], jnp.nan, values[:, 0])

        def lag(back: int) -> Array:
            inside = jnp.roll(own, back, 0)
            return jnp.where((positions >= back)[:, None], inside, before[(back - 1 - positions).clip(0, back - 1)])

        return from_slots(jnp.stack([lag(back + 1) for back in range(len(before))], 1), lanes.shape)

    return lanes.replace(inputs=lanes.inputs.replace(lags=jax.tree.map(shift, recalled, earlier)))


def following_lags(lags: Any, recalled: Any) -> Any:
    """Return the lags of the steps after some, [n, p, D], from those steps' lags and own observations."""

    def shift(old: Array, own: Array) -> Array:
        not_begun = (jnp.isnan(old) & (own == GAP)).all((1, 2), keepdims=True)
        return jnp.concatenate([jnp.where(not_begun, jnp.nan, own[:, :1]), old[:, :-1]], 1)

    return jax.tree.map(shift, lags, recalled)


def require_lags(batch: Batch, symbols: bool) -> Batch:
    """Return checked data, unless they are concrete and an observation depends on one that is missing."""
    scored = batch.lanes.inputs.scored
    if scored is None or is_traced(scored) or not np.isnan(scored).any():
        return batch
    table = unpack(batch.replace(lanes=batch.lanes.replace(inputs=Steps(scored), weights=None)))
    fix = (
        "To sum over what is missing, use the model's .to_hmm()."
        if symbols
        else "An autoregression has no exact sum over a gap. To leave the steps just after each gap unscored, as "
        "training does, use jhmm.condition_after_gaps(model), or fit with condition_after_gaps=True."
    )
    place = table.place((int(np.isnan(table.steps.observations).argmax()),))
    raise ValueError(f"The observation at {place} follows a gap, and depends on the missing value. {fix}")
