"""The backward recursion, beta. Smoothing does not need it; it is here for those who ask for it."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from jhmm.chain.blocks import Block, block_length, block_scores, over_lanes, scan_blocks, shifted
from jhmm.chain.definition import Chain
from jhmm.chain.rings import LOG
from jhmm.data.lanes import Lanes


def run_beta(chain: Chain, lanes: Lanes) -> tuple[Array, Array]:
    """Run beta_{t-1} = A (b_t * beta_t). Return its logarithm normalised, [S, K, L], and the normalisers, [S, L]."""
    log_final = jnp.zeros(chain.num_states) if chain.log_final is None else chain.log_final

    def block_step(carry: tuple[Array, Array], block: Block, _: None) -> tuple[Any, tuple[Array, Array]]:
        pull = chain.transition.pusher(LOG, reverse=True)

        def step(carry: tuple[Array, Array], inputs: tuple[Array, Array, Any]) -> tuple[Any, tuple[Array, Array]]:
            scores, end, given = inputs
            log_beta, later_shift = jnp.where(end, log_final, carry[0]), jnp.where(end, 0, carry[1])
            total = LOG.sum(log_beta)
            log_beta = LOG.divide(log_beta, total)
            scores, shift = shifted(scores)
            return (pull(scores + log_beta, given), shift), (log_beta, total + later_shift)

        inputs = (block_scores(chain.replace(log_final=None), block), block.ends, block.inputs)
        carry, (log_beta, log_normalizers) = lax.scan(over_lanes(step), carry, inputs, reverse=True)
        return carry, (jnp.where(block.real[:, None], log_beta, 0), jnp.where(block.real, log_normalizers, 0))

    zeros = jnp.zeros((chain.num_states, lanes.shape[1]))
    return scan_blocks(block_step, (zeros, zeros[0]), lanes, block_length(LOG, chain, lanes), reverse=True)[1]
