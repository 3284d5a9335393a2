"""The forward recursion, alpha, in any ring."""

from typing import Any, Literal

import jax.numpy as jnp
from jax import Array

from jhmm.chain import proof
from jhmm.chain.blocks import MAX_KEPT, Block, block_length, block_scores, scan_steps, walk
from jhmm.chain.definition import Chain
from jhmm.chain.proof import Carry
from jhmm.chain.rings import LINEAR, LOG, MAX, Ring
from jhmm.data.lanes import Lanes
from jhmm.memory import require_room
from jhmm.numerics import finite_max, materialized, snapped
from jhmm.struct import Struct, static

Keep = Literal["nothing", "normalizers", "previous", "logs"]
"""What to store of a step: its log normaliser, the distribution before it, or log (predicted, filtered, that)."""


class Filter(Struct):
    """The result of a forward pass. Arrays of steps have the axes [number of blocks, ..., B, L]."""

    log_partitions: Array  # [N]
    checkpoints: Any  # the distribution before each block, [number of blocks, K, L]
    kept: Any
    last: Array  # [K, L]
    proved: Array  # whether neither underflow nor the joins did any harm
    ring: Ring = static()

    def after(self, num_blocks: int) -> Array:
        """Return the distribution after so many blocks, [K, L]."""
        return self.checkpoints[num_blocks] if num_blocks < len(self.checkpoints) else self.last

    def previous(self, chain: Chain, block: Block, stored: tuple[Array, Array | None]) -> Array:
        """Return the distribution before each step of a block, [K, B, L], from its (checkpoint, kept)."""
        checkpoint, kept = stored
        return _filter_block(self.ring, chain, Carry(checkpoint, None), block, "previous")[2] if kept is None else kept


def _filter_block(ring: Ring, chain: Chain, carry: Carry, block: Block, keep: Keep) -> tuple[Carry, Array, Any]:
    """Run alpha_t = (alpha_{t-1} A) * b_t, normalised at each step. Return the log normalisers and what is kept."""
    predict, push = chain.predictor(ring), chain.transition.pusher(ring)

    def step(carry: Carry, inputs: tuple[Any, ...]) -> tuple[Carry, Any]:
        evidence, scores, start, given = inputs
        predicted = predict(carry.filtered, start, given)
        joint = ring.times(predicted, evidence)
        if ring is MAX and len(joint) <= 8:  # or the maximum would take the whole step into a scalar loop
            joint = materialized(joint)
        total = ring.sum(joint)[None]

        lost = carry.lost
        if lost is not None:
            moved = jnp.where(start[None], 0, push(lost, given))
            lost = proof.next_lost(lost, moved, evidence, total, predicted if keep == "logs" else None)

        kept: Any = carry.filtered if keep == "previous" else None
        if keep == "logs":
            log_predicted = jnp.where(start[None], chain.log_start(given), ring.to_log(predicted))
            kept = log_predicted, LOG.divide(log_predicted + scores, ring.to_log(total))
        return Carry(ring.divide(joint, total), lost), (total[0], kept)

    scores = block_scores(chain, block)
    if ring is not LOG:  # log space is differentiated, where a further branch costs compiling
        scores = materialized(scores)
    shift = materialized(finite_max(MAX.add(*scores)[None] if len(scores) <= 4 else scores, 0))
    inputs = (
        ring.from_log(scores - shift),
        scores - shift if keep == "logs" else None,
        block.marks.starts,
        block.inputs,
    )
    carry, (totals, kept) = scan_steps(step, carry, inputs, in_place=ring is not LOG)
    log_normalizers = snapped(ring.to_log(totals) + shift[0])
    if keep in ("normalizers", "logs"):
        kept = (*(kept or ()), jnp.where(block.marks.real, log_normalizers, 0))
    return carry, log_normalizers, kept


def run_filter(ring: Ring, chain: Chain, lanes: Lanes, keep: Keep) -> Filter:
    """Filter all lanes."""
    too_long = keep == "previous" and chain.num_states * lanes.num_slots > MAX_KEPT
    length = block_length(ring, chain, lanes)
    kept_steps = 4 * length + (lanes.shape[0] // length if keep == "previous" else 0)
    require_room((kept_steps, chain.num_states, lanes.shape[1]), "The filter")

    def body(carry: Carry, block: Block, _: None) -> tuple[Carry, Array, Any]:
        after, log_normalizers, kept = _filter_block(ring, chain, carry, block, "nothing" if too_long else keep)
        checkpoint = carry.filtered if keep == "previous" else None
        return after, lanes.totals(log_normalizers, block.marks), (checkpoint, kept)

    zeros = jnp.zeros((chain.num_states, lanes.shape[1]))
    first = Carry(ring.from_log(zeros), zeros if ring is LINEAR else None)
    last, totals, outputs, agreed = walk(body, first, lanes, length, join=proof.join(first, lanes))
    checkpoints, kept = outputs
    return Filter(totals, checkpoints, kept, last.filtered, agreed & proof.holds(last), ring)
