"""Chains whose states are drawn afresh at every step. They need no recursion, so all rows go at once."""

import jax.numpy as jnp
from jax import Array

from jhmm.chain.definition import Chain
from jhmm.chain.expectations import Expected, Summarize
from jhmm.chain.semirings import LINEAR, LOG
from jhmm.engine import strategy
from jhmm.engine.blocks import Block, block_scores, walk
from jhmm.engine.packing import Packed, block_totals
from jhmm.engine.strategy import to_columns, to_rows
from jhmm.numerics import snapped
from jhmm.struct import Tree


def independent_expectations(chain: Chain, data: Packed, summarize: Summarize | None) -> tuple[Array, Tree]:
    """As `smoothing.expectations`, for a chain that moves by `Redraw`. Every step counts as a start."""
    data = data.replace_unchecked(joined=False)
    how = strategy.choose(LINEAR, chain, data)

    def visit(_: None, block: Block, __: None) -> tuple[None, Tree, None]:
        marks = block.marks
        joint = block_scores(how, chain, block) + chain.log_start(to_columns(block.inputs))
        log_marginals, log_totals = how.apart(LOG.normalize)(joint)  # or XLA puts the few states on the last axis
        totals = block_totals(data, snapped(log_totals).reshape(marks.real.shape), marks)
        if summarize is None:
            return None, (totals, None), None
        marginals = jnp.exp(log_marginals) * marks.spread(data.weights).reshape(1, -1)
        rows = to_rows(how.apart(to_columns)(block.inputs)), marginals.T, marks.real.ravel()
        return None, (totals, summarize(Expected(*rows, None, None))), None

    return walk(visit, None, data, how.block_steps).sums
