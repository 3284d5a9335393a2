"""Whole paths, traced backwards through a forward pass: the best one, or a random one."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm.chain.blocks import over_lanes
from jhmm.chain.definition import Chain
from jhmm.chain.exact import settle
from jhmm.chain.filtering import Filter, run_filter
from jhmm.chain.rings import LINEAR, MAX
from jhmm.data.lanes import Lanes


def _trace_back(filter_: Filter, chain: Chain, lanes: Lanes, key: Array | None) -> Array:
    """Return a path, [S, L]: each state the most probable given the next, or with a key a draw given the next."""
    num_steps = lanes.shape[0]

    def choose(log_weights: Array, step: Array | int) -> Array:
        if key is not None:
            log_weights += jax.random.gumbel(jax.random.fold_in(key, step), log_weights.shape)
        return jnp.argmax(log_weights, 0).astype(jnp.int32)

    def entering(state: Array, previous: Array, start: Array, inputs: Any) -> Array:
        return filter_.ring.to_log(previous) + jnp.where(start, 0, chain.transition.column(state, inputs))

    def step(states: Array, inputs: tuple[Any, ...]) -> tuple[Array, Array]:
        return choose(over_lanes(entering)(states, *inputs[1:]), inputs[0]), states

    last = choose(filter_.ring.to_log(filter_.last.filtered), num_steps)
    inputs = (jnp.arange(num_steps), filter_.kept, lanes.edges()[0], lanes.inputs)
    states = lax.scan(step, last, inputs, reverse=True)[1]
    possible = lanes.totals(filter_.log_normalizers) > -jnp.inf
    return jnp.where(lanes.spread(possible) > 0, states, -1)


def best_path(chain: Chain, lanes: Lanes) -> tuple[Array, Array]:
    """Return the Viterbi path, [S, L], which is -1 where there is none, and its log weight, [N]."""
    filter_ = run_filter(MAX, chain, lanes, "previous")
    return _trace_back(filter_, chain, lanes, None), lanes.totals(filter_.log_normalizers)


def draw_paths(chain: Chain, lanes: Lanes, keys: Array) -> Array:
    """Return one path from the posterior for each key, [S, number of keys, L]."""
    chain, lanes = lax.stop_gradient((chain, lanes))

    def draw(filter_: Filter) -> Array:
        return jax.vmap(lambda key: _trace_back(filter_, chain, lanes, key), out_axes=1)(keys)

    return settle(draw, run_filter(LINEAR, chain, lanes, "previous"), chain, lanes, "previous")
