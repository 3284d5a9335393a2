"""The k best paths.

Viterbi's forward pass gives the best way into every state, so it tells exactly how far a path's ending falls
behind the best path. A beam of the k best endings, grown backwards, therefore misses none.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm.chain.blocks import Block, block_length, scan_steps, walk
from jhmm.chain.definition import Chain
from jhmm.chain.filtering import run_filter
from jhmm.chain.rings import MAX
from jhmm.data.lanes import Lanes, to_slots
from jhmm.numerics import finite_max


def ranked_paths(chain: Chain, lanes: Lanes, count: int) -> tuple[Array, Array]:
    """Return paths in slot order, [number of slots, count], best first, and their log weights, [N, count]."""
    lanes = lanes.unjoined()
    filter_ = run_filter(MAX, chain, lanes, "previous")
    ranks = jnp.broadcast_to(jnp.arange(count, dtype=jnp.int32)[:, None], (count, lanes.shape[1]))
    fresh = jnp.where(ranks == 0, 0.0, -jnp.inf)

    def extend(behind: Array, entering: Array) -> tuple[tuple[Array, Array], Array]:
        """Keep the best of each ending, [k, L], with each state before it, [k, K, L]."""
        candidates = behind[:, None] + (entering - finite_max(entering, 1))
        behind, index = lax.top_k(lax.collapse(candidates, 0, 2).T, count)
        parents, states = jnp.divmod(index.T, chain.num_states)
        return (states, behind.T), parents

    def step(beam: tuple[Array, Array], inputs: Any) -> tuple[tuple[Array, Array], Any]:
        previous, start, given = inputs
        columns = jax.vmap(chain.transition.columns, (0, None))(beam[0], given)
        earlier, parents = extend(
            jnp.where(start[None], fresh, beam[1]), previous[None] + jnp.where(start[None, None], 0, columns)
        )
        return earlier, (*beam, parents)

    def body(beam: Any, block: Block, stored: Any) -> tuple[Any, None, Any]:
        inputs = (filter_.previous(chain, block, stored), block.marks.starts, block.inputs)
        beam, outputs = scan_steps(step, beam, inputs, reverse=True)
        return beam, None, outputs

    last, stored = extend(fresh, filter_.last[None])[0], (filter_.checkpoints, filter_.kept)
    outputs = walk(body, last, lanes, block_length(MAX, chain, lanes), stored, reverse=True).outputs
    states, behind, parents = (lax.collapse(values.swapaxes(1, 2), 0, 2) for values in outputs)

    def follow(places: Array, inputs: Any) -> tuple[Array, Array]:
        start, states, parents = inputs
        places = jnp.where(start[None], ranks, jnp.take_along_axis(parents, places, 0))
        return places, jnp.take_along_axis(states, places, 0)

    marks = lanes.marks()
    paths = lax.scan(follow, ranks, (marks.starts, states, parents))[1]
    behind = jnp.where(lanes.lengths[:, None] > 0, to_slots(behind)[lanes.offsets], fresh[None, :, 0])
    log_weights = filter_.log_partitions[:, None] + behind
    exists = to_slots(marks.real)[:, None] & (log_weights > -jnp.inf)[to_slots(marks.owners)]
    return jnp.where(exists, to_slots(paths), -1), log_weights
