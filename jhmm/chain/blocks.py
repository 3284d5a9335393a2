"""Walk through lanes a block of steps at a time.

Only the recursion itself must go step by step. Scores and statistics are computed for a block at once,
which is wide enough to be fast and small enough to stay in cache, so no [T, K] array of scores is formed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm.chain.definition import Chain
from jhmm.chain.rings import LOG, Ring
from jhmm.data.lanes import Lanes
from jhmm.numerics import finite_max

BLOCK_ELEMENTS = 1 << 17
MAX_BLOCK_STEPS = 256  # bounds the drift of the posterior's sum, which is corrected once a block


class Block(NamedTuple):
    """B steps of all L lanes."""

    inputs: Any  # [B, ..., L]
    starts: Array  # [B, L]
    ends: Array  # [B, L]
    real: Array  # [B, L], false on padding


def over_lanes(step: Callable[..., Any]) -> Callable[..., Any]:
    """Map a function of one lane over the last axis."""
    return jax.vmap(step, in_axes=-1, out_axes=-1)


def to_rows(tree: Any) -> Any:
    """View a block as independent rows, [B, ..., L] -> [B * L, ...]."""
    return jax.tree.map(lambda values: lax.collapse(jnp.moveaxis(values, -1, 1), 0, 2), tree)


def block_scores(chain: Chain, block: Block) -> Array:
    """Return a block's scores, [B, K, L], with final weights added and 0 on padding."""
    scores = jnp.moveaxis(chain.scorer(to_rows(block.inputs)).reshape(*block.real.shape, -1), 1, -1)
    if chain.log_final is not None:
        scores += jnp.where(block.ends[:, None], chain.log_final[None, :, None], 0)
    return jnp.where(block.real[:, None], scores, 0)


def shifted(scores: Array) -> tuple[Array, Array]:
    """Split one step's scores [K] into a part that is at most 0 and a common shift."""
    shift = finite_max(scores)
    return scores - shift, shift[0]


def block_length(ring: Ring, chain: Chain, lanes: Lanes) -> int:
    """Return the number of steps in a block, a divisor of S."""
    num_steps, num_lanes = lanes.shape

    def size(tree: Any) -> int:
        return sum(leaf.size for leaf in jax.tree.leaves(tree))

    features = size(lanes.inputs) // (num_steps * num_lanes)
    per_row = chain.num_states * max(1, features // 16)
    if ring is LOG:  # its derivatives hold a number for each transition
        per_row = max(per_row, size(chain.transition) // 8)
    # Each block also does work in proportion to the parameters, such as clearing a table of counts.
    most = min(MAX_BLOCK_STEPS, max(BLOCK_ELEMENTS, 2 * size(chain)) // (per_row * num_lanes))
    return max(length for length in range(1, max(most, 1) + 1) if num_steps % length == 0)


def scan_blocks(
    body: Callable[[Any, Block, Any], tuple[Any, Any]],
    carry: Any,
    lanes: Lanes,
    length: int,
    extra: Any = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Scan `body(carry, block, extra)` over blocks. `extra` and the outputs have a leading axis of steps.

    Reverse-mode derivatives recompute each block, so their memory is that of the outputs and one block.
    """
    steps = (Block(lanes.inputs, *lanes.edges(), lanes.owners() >= 0), extra)
    count = lanes.shape[0] // length
    blocks = jax.tree.map(lambda values: values.reshape(count, length, *values.shape[1:]), steps)
    step = jax.checkpoint(lambda carry, block: body(carry, *block), prevent_cse=False)
    carry, outputs = lax.scan(step, carry, blocks, reverse=reverse)
    return carry, jax.tree.map(lambda values: lax.collapse(values, 0, 2), outputs)
