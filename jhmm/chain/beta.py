"""The backward recursion, beta. Smoothing does not need it; it is here for those who ask for it."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jhmm.chain.blocks import Block, block_length, block_scores, blocks_to_slots, scan_steps, walk
from jhmm.chain.definition import Chain
from jhmm.chain.rings import LOG
from jhmm.data.lanes import Lanes
from jhmm.memory import require_room
from jhmm.numerics import finite_max


def run_beta(chain: Chain, lanes: Lanes) -> tuple[Array, Array]:
    """Run beta_{t-1} = A (b_t * beta_t). Return its logarithm, normalised, and the normalisers, in slot order."""
    require_room((lanes.num_slots, chain.num_states), "Beta")
    lanes, pull = lanes.unjoined(), chain.transition.pusher(LOG, reverse=True)
    log_final = jnp.zeros(chain.num_states) if chain.log_final is None else chain.log_final

    def step(carry: tuple[Array, Array], inputs: Any) -> tuple[Any, Any]:
        scores, end, given = inputs
        log_beta, later_shift = jnp.where(end[None], log_final[:, None], carry[0]), jnp.where(end, 0, carry[1])
        total = LOG.sum(log_beta)
        log_beta, shift = LOG.divide(log_beta, total[None]), finite_max(scores, 0)
        return (pull(scores - shift + log_beta, given), shift[0]), (log_beta, total + later_shift)

    def body(carry: tuple[Array, Array], block: Block, _: None) -> tuple[Any, None, tuple[Array, Array]]:
        inputs = (block_scores(chain.replace(log_final=None), block), block.marks.ends, block.inputs)
        carry, (log_beta, log_normalizers) = scan_steps(step, carry, inputs, reverse=True)
        real = block.marks.real
        return carry, None, (jnp.where(real[None], log_beta, 0), jnp.where(real, log_normalizers, 0))

    zeros = jnp.zeros((chain.num_states, lanes.shape[1]))
    return blocks_to_slots(walk(body, (zeros, zeros[0]), lanes, block_length(LOG, chain, lanes), reverse=True).outputs)
