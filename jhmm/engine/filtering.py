"""Run the forward step over all lanes."""

from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array

from jhmm.chain.definition import Chain
from jhmm.chain.forward import step as forward_step
from jhmm.chain.semirings import LOG, MAX, Semiring
from jhmm.engine import proof, strategy
from jhmm.engine.arithmetic import MOST_WRITTEN_OUT
from jhmm.engine.associative import LogWeights
from jhmm.engine.blocks import Block, block_moves, block_scores, walk
from jhmm.engine.packing import Packed, block_totals
from jhmm.engine.proof import Carry
from jhmm.engine.strategy import Strategy, from_columns, to_columns
from jhmm.memory import require_room
from jhmm.numerics import finite_max, nan_unless, snapped
from jhmm.struct import Struct, Tree, static

Keep = Literal["nothing", "normalizers", "previous", "logs"]
"""What to store of a step: its log normaliser, the distribution before it, or log (predicted, filtered, that)."""


class Filter(Struct):
    """The result of a forward pass. Arrays of steps have the axes [number of blocks, ..., B, L]."""

    log_partitions: Array  # [N]
    checkpoints: Tree  # the distribution before each block, [number of blocks, K, L]
    kept: Tree
    last: Array  # [K, L]
    proved: Array  # whether neither underflow nor the joins did any harm
    strategy: Strategy = static()

    def after(self, num_blocks: int) -> Array:
        """Return the distribution after so many blocks, [K, L]."""
        return self.checkpoints[num_blocks] if num_blocks < len(self.checkpoints) else self.last

    def previous(self, chain: Chain, block: Block, stored: tuple[Array, Array | None]) -> Array:
        """Return the distribution before each step of a block, [K, B, L], from its (checkpoint, kept)."""
        checkpoint, kept = stored
        if kept is None:
            kept = _filter_block(self.strategy, chain, Carry(checkpoint, None), block, "previous")[2]
        return kept


def _filter_block(
    how: Strategy, chain: Chain, carry: Carry, block: Block, keep: Keep, margin: float = 1
) -> tuple[Carry, Array, Tree]:
    """Return the carry after a block, its log normalisers, and what is kept."""
    semiring, starts = how.semiring, block.marks.starts
    scores, (chain, inputs) = block_scores(how, chain, block), block_moves(how, chain, block)
    initial, transition = chain.initial(semiring), chain.transition.step(semiring)

    def step(carry: Carry, values: tuple[Array, Array, Tree]) -> tuple[Carry, Tree]:
        is_first, emission, inputs = values

        def move(values: Array) -> Array:
            return transition(values, inputs)

        alpha, predicted, normalizer = forward_step(semiring, move, carry.filtered, emission, initial(inputs), is_first)
        lost = carry.lost
        if lost is not None:
            moved = jnp.where(is_first[None], 0, move(lost))
            gain = jnp.maximum(predicted, 1) if chain.transition.reads_inputs else 1
            in_logs = predicted if keep == "logs" else None
            lost = proof.next_lost(lost, moved, emission, normalizer, in_logs, margin, gain)
        return Carry(alpha, lost), (normalizer[0], {"previous": carry.filtered, "logs": predicted}.get(keep))

    is_short = len(scores) <= MOST_WRITTEN_OUT and not how.is_plain
    shift = how.apart(lambda scores: finite_max(MAX.add(*jnp.unstack(scores))[None] if is_short else scores, 0))(scores)
    emission = how.apart(lambda scores, shift: semiring.from_log(scores - shift))(scores, shift)
    scores, shift, emission = from_columns((scores, shift, emission), starts.shape)
    values = (starts, emission, inputs)
    carry, (normalizers, kept) = how.scan(LogWeights(len(scores), semiring), step, carry, values)
    log_shifted = semiring.to_log(normalizers)
    log_normalizers = snapped(log_shifted + shift[0])
    if keep == "logs":
        log_start = jnp.broadcast_to(chain.log_start(to_columns(inputs)), (len(scores), starts.size))
        log_predicted = jnp.where(starts[None], from_columns(log_start, starts.shape), semiring.to_log(kept))
        kept = log_predicted, LOG.divide(log_predicted + (scores - shift), log_shifted[None])
    if keep in ("normalizers", "logs"):
        kept = (*(kept or ()), jnp.where(block.marks.real, log_normalizers, 0))
    return carry, log_normalizers, kept


def run_filter(semiring: Semiring, chain: Chain, data: Packed, keep: Keep, margin: float = 1) -> Filter:
    """Filter all lanes. The proof must hold by a factor `margin`, and is left out of a pass that is differentiated."""
    how = strategy.choose(semiring, chain, data)
    if semiring is MAX:  # whose fast product may drop a NaN
        weights = jax.tree.leaves((chain.transition.log_weights, chain.log_initial))
        is_valid = ~jnp.array([jnp.isnan(each).any() for each in weights]).any()
        chain = chain.replace(log_initial=nan_unless(is_valid, chain.log_initial))
    too_long = keep == "previous" and chain.num_states * data.num_rows > strategy.MAX_KEPT
    kept_steps = 4 * how.block_steps + (data.shape[0] // how.block_steps if keep == "previous" else 0)
    require_room((kept_steps, chain.num_states, data.shape[1]), "The filter")

    def visit(carry: Carry, block: Block, _: None) -> tuple[Carry, Array, Tree]:
        after, log_normalizers, kept = _filter_block(how, chain, carry, block, "nothing" if too_long else keep, margin)
        checkpoint = carry.filtered if keep == "previous" else None
        return after, block_totals(data, log_normalizers, block.marks), (checkpoint, kept)

    zeros = jnp.zeros((chain.num_states, data.shape[1]))
    first = Carry(semiring.from_log(zeros), zeros if how.can_underflow and not data.is_differentiated else None)
    last, totals, (checkpoints, kept), agreed = walk(visit, first, data, how.block_steps, join=proof.join(first, data))
    return Filter(totals, checkpoints, kept, last.filtered, agreed & proof.holds(last, margin), how)
