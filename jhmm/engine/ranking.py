"""The k best paths.

Viterbi's forward pass gives the best way into every state, so it tells exactly how far a path's ending falls
behind the best path. A beam of the k best endings, grown backwards, therefore misses none.
"""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm import control
from jhmm.chain.definition import Chain
from jhmm.chain.semirings import MAX
from jhmm.engine.blocks import Block, walk
from jhmm.engine.filtering import run_filter
from jhmm.engine.packing import Packed, block_marks, unjoined
from jhmm.engine.program import own_program
from jhmm.numerics import finite_max
from jhmm.struct import Tree


def ranked_paths(chain: Chain, data: Packed, count: int) -> tuple[Array, Array]:
    """Return paths by row, [R, count], best first, and their log weights, [N, count]."""
    data = unjoined(data).replace_unchecked(is_differentiated=own_program() is None)
    filter_ = run_filter(MAX, chain, data, "previous")
    ranks = jnp.broadcast_to(jnp.arange(count, dtype=jnp.int32)[:, None], (count, data.shape[1]))
    fresh = jnp.where(ranks == 0, 0.0, -jnp.inf)

    def extend(behind: Array, entering: Array) -> tuple[tuple[Array, Array], Array]:
        """Keep the best of each ending, [k, L], with each state before it, [k, K, L]."""
        candidates = behind[:, None] + (entering - finite_max(entering, 1))
        behind, index = lax.top_k(lax.collapse(candidates, 0, 2).T, count)
        parents, states = jnp.divmod(index.T, chain.num_states)
        return (states, behind.T), parents

    def step(beam: tuple[Array, Array], inputs: Tree) -> tuple[tuple[Array, Array], Tree]:
        previous, start, given = inputs
        columns = jax.vmap(chain.transition.columns, (0, None))(beam[0], given)
        earlier, parents = extend(
            jnp.where(start[None], fresh, beam[1]), previous[None] + jnp.where(start[None, None], 0, columns)
        )
        return earlier, (*beam, parents)

    def visit(beam: Tree, block: Block, stored: Tree) -> tuple[Tree, None, Tree]:
        inputs = (filter_.previous(chain, block, stored), block.marks.starts, block.inputs)
        beam, outputs = filter_.strategy.scan(None, step, beam, inputs, reverse=True)
        return beam, None, outputs

    last, stored = extend(fresh, filter_.last[None])[0], (filter_.checkpoints, filter_.kept)
    outputs = walk(visit, last, data, filter_.strategy.block_steps, stored, reverse=True).outputs
    states, behind, parents = (lax.collapse(values.swapaxes(1, 2), 0, 2) for values in outputs)

    def follow(places: Array, inputs: Tree) -> tuple[Array, Array]:
        start, states, parents = inputs
        places = jnp.where(start[None], ranks, jnp.take_along_axis(parents, places, 0))
        return places, jnp.take_along_axis(states, places, 0)

    marks = data.marks()
    paths = control.scan(follow, ranks, (block_marks(data).starts, states, parents))[1]
    paths, behind = data.replace_unchecked(inputs=(paths, behind)).rows()
    behind = jnp.where(data.lengths[:, None] > 0, behind[data.offsets], fresh[None, :, 0])
    log_weights = filter_.log_partitions[:, None] + behind
    exists = marks.real[:, None] & (log_weights > -jnp.inf)[marks.owners]
    return jnp.where(exists, paths, -1), log_weights
