"""Run the backward step over all lanes. Smoothing does not need beta; it is here for those who ask for it."""

import jax
import jax.numpy as jnp
from jax import Array

from jhmm.chain.backward import step as backward_step
from jhmm.chain.definition import Chain
from jhmm.chain.semirings import LOG
from jhmm.engine import strategy
from jhmm.engine.associative import LogWeights
from jhmm.engine.blocks import Block, block_scores, blocks_to_rows, walk
from jhmm.engine.packing import Packed, unjoined
from jhmm.engine.strategy import from_columns
from jhmm.memory import require_room
from jhmm.numerics import finite_max
from jhmm.struct import Tree


def log_beta(chain: Chain, data: Packed) -> tuple[Array, Array]:
    """Return log beta, normalised, [R, K], and the log normalisers, [R]."""
    require_room((data.num_rows, chain.num_states), "Beta")
    data = unjoined(data)
    how = strategy.choose(LOG, chain, data)
    move_back = chain.transition.step(how.semiring, reverse=True)
    final = (jnp.zeros(chain.num_states) if chain.log_final is None else chain.log_final)[:, None]

    def step(beta: Array, values: tuple[Array, Array, Tree]) -> tuple[Array, Tree]:
        is_last, later_scores, later_inputs = values
        shift = jnp.where(is_last[None], 0, finite_max(later_scores, 0))
        beta, normalizer = backward_step(
            how.semiring, lambda values: move_back(values, later_inputs), beta, later_scores - shift, final, is_last
        )
        return beta, (normalizer[0], shift[0], beta)

    def read(inputs: Tree) -> Tree:
        return inputs if chain.moves_read_inputs else None

    def one_step_later(own: Array, following: Array) -> Array:
        return jnp.concatenate([own[..., 1:, :], following[..., None, :]], -2)

    def visit(later: tuple[Array, Tree], block: Block, _: None) -> tuple[Tree, None, tuple[Array, Array]]:
        scores = from_columns(block_scores(how, chain.replace(log_final=None), block), block.marks.real.shape)
        own = (scores, read(block.inputs))
        values = (block.marks.ends, *jax.tree.map(one_step_later, own, later[1]))
        algebra = LogWeights(chain.num_states, how.semiring)
        first, (normalizers, shifts, beta) = how.scan(algebra, step, later[0], values, reverse=True)
        later, normalizers = (first, jax.tree.map(lambda each: each[..., 0, :], own)), normalizers + shifts
        return later, None, (jnp.where(block.marks.real[None], beta, 0), jnp.where(block.marks.real, normalizers, 0))

    zeros = jnp.zeros((chain.num_states, data.shape[1]))
    after_the_end = (zeros, (zeros, jax.tree.map(lambda values: values[-1], read(data.inputs))))
    return blocks_to_rows(walk(visit, after_the_end, data, how.block_steps, reverse=True).outputs)
