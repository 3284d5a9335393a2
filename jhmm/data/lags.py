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
from jhmm.data.table import unpack
from jhmm.engine import Packed
from jhmm.numerics import is_traced

GAP = -np.inf


def with_lags(packed: Packed, as_lags: Any, earlier: Any) -> Packed:
    """Return data whose inputs have `lags`, [p, D] a step, the latest first.

    Args:
        as_lags: A pytree of each row's own observation, repeated p times, [R, p, D].
        earlier: The lags of a first step, [p, D]. If they are NaN, a gap before any observation is a later start.
    """
    positions, rows = packed.positions(), jnp.arange(packed.num_rows)

    def shift(values: Array, before: Array) -> Array:
        last_seen = lax.cummax(jnp.where((values[:, 0] == GAP).all(1), -1, rows))
        own = jnp.where(((last_seen < rows - positions) & jnp.isnan(before).all())[:, None], jnp.nan, values[:, 0])

        def lag(back: int) -> Array:
            inside = jnp.roll(own, back, 0)
            return jnp.where((positions >= back)[:, None], inside, before[(back - 1 - positions).clip(0, back - 1)])

        return packed.as_inputs(jnp.stack([lag(back + 1) for back in range(len(before))], 1))

    return packed.replace(inputs=packed.inputs.replace(lags=jax.tree.map(shift, as_lags, earlier)))


def following_lags(lags: Any, as_lags: Any) -> Any:
    """Return the lags of the steps after some, [n, p, D], from those steps' lags and own observations."""

    def shift(old: Array, own: Array) -> Array:
        not_begun = (jnp.isnan(old) & (own == GAP)).all((1, 2), keepdims=True)
        return jnp.concatenate([jnp.where(not_begun, jnp.nan, own[:, :1]), old[:, :-1]], 1)

    return jax.tree.map(shift, lags, as_lags)


def require_lags(batch: Batch, symbols: bool) -> Batch:
    """Return checked data, unless they are concrete and an observation depends on one that is missing."""
    scored = batch.packed.inputs.scored
    if scored is None or is_traced(scored) or not np.isnan(scored).any():
        return batch
    table = unpack(batch.replace(packed=batch.packed.replace(inputs=Steps(scored), weights=None)))
    fix = (
        "To sum over what is missing, use the model's .to_hmm()."
        if symbols
        else "An autoregression has no exact sum over a gap. To leave the steps just after each gap unscored, as "
        "training does, use jhmm.condition_after_gaps(model), or fit with condition_after_gaps=True."
    )
    place = table.place((int(np.isnan(table.steps.observations).argmax()),))
    raise ValueError(f"The observation at {place} follows a gap, and depends on the missing value. {fix}")
