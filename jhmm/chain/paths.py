"""Whole paths, traced backwards through a forward pass: the best one, or a random one."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm.chain import proof
from jhmm.chain.blocks import Block, Join, block_length, blocks_to_slots, from_next_lane, scan_steps, walk
from jhmm.chain.definition import Chain
from jhmm.chain.exact import settle
from jhmm.chain.filtering import Filter, run_filter
from jhmm.chain.mapping import as_lanes_if_mapped
from jhmm.chain.rings import LINEAR, MAX
from jhmm.data.lanes import Lanes
from jhmm.numerics import any_mapped, with_derivatives_of


def _first_largest(values: Array) -> Array:
    """Return the argmax over the first axis, as two plain reductions, which a CPU does much faster."""
    states = jnp.arange(len(values), dtype=values.dtype)[:, None]
    return jnp.where(values < values.max(0, keepdims=True), len(values), states).min(0).astype(jnp.int32)


def _trace_back(filter_: Filter, chain: Chain, lanes: Lanes, key: Array | None) -> tuple[Array, Array, Array]:
    """Choose each state as the most probable given the next, or with a key as a draw given the next.

    Return the path in slot order, the state before each lane, and whether the lanes' paths meet.
    """
    ring = filter_.ring

    def noise(number: Array | int, shape: tuple[int, ...]) -> Array | None:
        return None if key is None else jax.random.gumbel(jax.random.fold_in(key, number), shape)

    def choose(log_weights: Array, noise: Array | None) -> Array:
        return _first_largest(log_weights if noise is None else log_weights + noise)

    def step(states: Array, inputs: tuple[Any, ...]) -> tuple[Array, Array]:
        previous, start, given, noise = inputs
        entering = jnp.where(start[None], 0, chain.transition.columns(states, given))
        return choose(ring.to_log(previous) + entering, noise), states

    def body(states: Array, block: Block, stored: Any) -> tuple[Array, None, Array]:
        previous, marks = filter_.previous(chain, block, stored), block.marks
        inputs = (previous, marks.starts, block.inputs, noise(block.number, previous.shape))
        states, path = scan_steps(step, states, inputs, reverse=True, in_place=True)
        return states, None, jnp.where(marks.spread(filter_.log_partitions > -jnp.inf) > 0, path, -1)

    last = choose(ring.to_log(filter_.last), noise(lanes.shape[0], filter_.last.shape))
    join = Join(
        lambda blocks: _first_largest(filter_.after(blocks)),
        lambda earliest: from_next_lane(lanes, earliest, last),
        lambda first, earliest: first == from_next_lane(lanes, earliest, last),
        proof.MAX_PASSES if key is None else lanes.shape[1],
    )
    stored = (filter_.checkpoints, filter_.kept)
    earliest, _, path, agreed = walk(body, last, lanes, block_length(ring, chain, lanes), stored, True, join)
    return blocks_to_slots(path), earliest, agreed


def _best_path(chain: Chain, lanes: Lanes) -> tuple[Array, Array]:
    filter_ = run_filter(MAX, chain, lanes, "previous")
    path, earliest, agreed = _trace_back(filter_, chain, lanes, None)
    if not lanes.joined:
        return path, filter_.log_partitions
    # No guess was too low, so no path is better than this one seems. It is the best if it is as good as it seems.
    overrated = jnp.take_along_axis(proof.overrated(filter_.after(0), filter_.last), earliest[None], 0)
    proved = filter_.proved & agreed & ~jnp.any(overrated & ~lanes.marks(0, 1).starts)
    return lax.cond(
        any_mapped(~proved), lambda: _best_path(chain, lanes.unjoined()), lambda: (path, filter_.log_partitions)
    )


def best_path(chain: Chain, lanes: Lanes) -> tuple[Array, Array]:
    """Return the Viterbi path in slot order, which is -1 where there is none, and its log weight, [N]."""
    fast = as_lanes_if_mapped(_best_path)
    return with_derivatives_of(lambda chain, lanes: _best_path(chain, lanes.unjoined()), fast)(chain, lanes)


def walk_forward(key: Array, chain: Chain, inputs: Any, num_steps: int) -> Array:
    """Draw a path, [T], from a chain of probabilities that scores nothing. Weights that are not valid give -1."""

    def step(state: Array, given: tuple[Array, Array, Any]) -> tuple[Array, Array]:
        start, uniform, inputs = jax.tree.map(lambda values: values[..., None], given)
        probs = jnp.exp(
            jnp.where(start[None], chain.log_start(inputs), chain.transition.rows(state[None], inputs))[:, 0]
        )
        cumulative = jnp.where(probs > 0, jnp.cumsum(probs), 0)  # so that rounding gives a zero no chance
        state = jnp.argmax(cumulative > uniform * cumulative.max()).astype(jnp.int32)
        return state, jnp.where(jnp.isnan(probs).any(), -1, state)

    return lax.scan(step, jnp.int32(0), (jnp.arange(num_steps) == 0, jax.random.uniform(key, (num_steps,)), inputs))[1]


def draw_paths(chain: Chain, lanes: Lanes, keys: Array) -> Array:
    """Return one path from the posterior for each key, [number of slots, number of keys]."""
    chain, lanes = lax.stop_gradient((chain, lanes))

    def draw(filter_: Filter, chain: Chain, lanes: Lanes) -> Array:
        return jax.vmap(lambda key: _trace_back(filter_, chain, lanes, key)[0], out_axes=1)(keys)

    return settle(run_filter(LINEAR, chain, lanes, "previous"), draw, "previous", chain, lanes)
