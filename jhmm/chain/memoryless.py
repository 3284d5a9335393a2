"""Chains whose states are drawn afresh at every step. They need no recursion, so all rows go at once."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jhmm.chain.blocks import Block, block_length, block_scores, to_columns, to_rows, walk
from jhmm.chain.definition import Chain
from jhmm.chain.operators import Operator, Push
from jhmm.chain.rings import LINEAR, LOG, Ring
from jhmm.chain.smoothing import Expected, Summarize
from jhmm.data.lanes import Lanes
from jhmm.numerics import snapped


class Redraw(Operator):
    """Move to a state by the chain's initial weights, whatever the state before."""

    opening: Any = None  # as the chain's

    @property
    def num_states(self) -> int:
        return len(self.log_weights)

    def pusher(self, ring: Ring, reverse: bool = False) -> Push:
        def push(values: Array, inputs: Any) -> Array:
            log_weights = self.log_weights[:, None] + (0 if self.opening is None else self.opening(inputs))
            weights = ring.from_log(log_weights)
            if reverse:
                return jnp.broadcast_to(ring.sum(ring.times(weights, values))[None], values.shape)
            return ring.times(weights, ring.sum(values)[None])

        return push


def independent_expectations(chain: Chain, lanes: Lanes, summarize: Summarize | None) -> tuple[Array, Any]:
    """As `smoothing.expectations`, for a chain that moves by `Redraw`. Every step counts as a start."""

    def body(_: None, block: Block, __: None) -> tuple[None, Any, None]:
        marks = block.marks
        joint = to_columns(block_scores(chain, block)) + chain.log_start(to_columns(block.inputs))
        log_totals = LOG.sum(joint)
        totals = lanes.totals(snapped(log_totals).reshape(marks.real.shape), marks)
        if summarize is None:
            return None, (totals, None), None
        marginals = jnp.exp(LOG.divide(joint, log_totals[None])) * marks.spread(lanes.weights).reshape(1, -1)
        rows = to_rows(block.inputs), marginals.T, marks.real.ravel()
        return None, (totals, summarize(Expected(*rows, None, None))), None

    return walk(body, None, lanes.replace(joined=False), block_length(LINEAR, chain, lanes)).sums
