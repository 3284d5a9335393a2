"""The forward recursion, alpha, in any ring, with the proof that plain probabilities lost nothing.

Underflow only ever drops weight, and at most a few times `tiny` (the smallest normal number) for each
state and step. So beside the filter runs a second vector, `lost`, that gains one unit for every state at
every step and otherwise moves as the filter does. It bounds, in those units, what the dropped paths
would weigh by now. Where it stays small they never mattered, and the result is the log-space result.
"""

from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jhmm.chain.blocks import Block, block_length, block_scores, over_lanes, scan_blocks, shifted
from jhmm.chain.definition import Chain
from jhmm.chain.rings import LINEAR, LOG, Ring
from jhmm.data.lanes import Lanes
from jhmm.numerics import limits
from jhmm.struct import Struct, static

Keep = Literal["nothing", "previous", "logs"]
"""What to store for each step: nothing, the distribution before it, or (log predicted, log filtered)."""


class Carry(NamedTuple):
    """All that one step hands to the next, [K, L]."""

    filtered: Array
    lost: Array | None  # in the linear ring only


class Filter(Struct):
    """The result of a forward pass."""

    log_normalizers: Array  # [S, L]
    kept: Any  # [S, K, L]
    last: Carry
    proved: Array  # whether underflow did no harm
    ring: Ring = static()


def _tolerable_loss(num_states: int) -> float:
    """Return the most units of `lost` that a state may hold, if all together are to weigh under one rounding."""
    unit = 8 * num_states * float(limits().tiny)
    return float(limits().eps) / (unit * num_states)


def run_filter(ring: Ring, chain: Chain, lanes: Lanes, keep: Keep) -> Filter:
    """Run alpha_t = (alpha_{t-1} A) * b_t, normalised at each step."""
    tolerable = _tolerable_loss(chain.num_states)

    def block_step(carry: Carry, block: Block, _: None) -> tuple[Carry, Any]:
        predict, push = chain.predictor(ring), chain.transition.pusher(ring)

        def step(carry: Carry, inputs: tuple[Array, Array, Any]) -> tuple[Carry, Any]:
            scores, start, given = inputs
            scores, shift = shifted(scores)
            evidence = ring.from_log(scores)
            predicted = predict(carry.filtered, start, given)
            joint = ring.times(predicted, evidence)
            total = ring.sum(joint)

            lost = carry.lost
            if lost is not None:
                moved = jnp.where(start, 0, push(lost, given))
                harmless = lost <= tolerable
                if keep == "logs":  # a logarithm shows even the smallest entry's relative error
                    harmless &= moved <= tolerable * predicted
                lost = jnp.where(harmless, ring.divide(moved * evidence + 1, total), jnp.nan)

            kept: Any = carry.filtered if keep == "previous" else None
            if keep == "logs":
                log_predicted = jnp.where(start, chain.log_initial, ring.to_log(predicted))
                kept = log_predicted, LOG.divide(log_predicted + scores, ring.to_log(total))
            return Carry(ring.divide(joint, total), lost), (ring.to_log(total) + shift, kept)

        inputs = (block_scores(chain, block), block.starts, block.inputs)
        carry, (log_normalizers, kept) = lax.scan(over_lanes(step), carry, inputs)
        # A step with nothing observed adds exactly 0, not the rounding of a row's sum.
        rounding = lax.stop_gradient(jnp.where(abs(log_normalizers) < 4 * limits().eps, log_normalizers, 0))
        return carry, (jnp.where(block.real, log_normalizers - rounding, 0), kept)

    zeros = jnp.zeros((chain.num_states, lanes.shape[1]))
    first = Carry(ring.from_log(zeros), zeros if ring is LINEAR else None)
    last, (log_normalizers, kept) = scan_blocks(block_step, first, lanes, block_length(ring, chain, lanes))
    proved = jnp.array(True) if last.lost is None else jnp.all(last.lost <= tolerable)
    return Filter(log_normalizers, kept, last, proved, ring)
