"""Find paths: the best or a random one, back through a forward pass, and one drawn without data."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm import control
from jhmm.chain.definition import Chain
from jhmm.chain.operators import Operator, Varying
from jhmm.chain.semirings import MAX
from jhmm.chain.simulation import draw_state
from jhmm.chain.simulation import step as simulation_step
from jhmm.chain.viterbi import argmax
from jhmm.chain.viterbi import step as viterbi_step
from jhmm.engine import proof, strategy
from jhmm.engine.associative import States
from jhmm.engine.blocks import Block, Join, block_moves, blocks_to_rows, from_next_lane, precomputed, walk
from jhmm.engine.exact import exactly_at_once, guarded
from jhmm.engine.filtering import Filter, run_filter
from jhmm.engine.mapping import as_lanes_if_mapped
from jhmm.engine.packing import Packed, block_marks, unjoined
from jhmm.engine.program import own_program
from jhmm.engine.tiles import Results, by_tile
from jhmm.numerics import any_mapped, finite_max, with_derivatives_of
from jhmm.struct import Tree


def trace_back(filter_: Filter, chain: Chain, data: Packed, key: Array | None) -> tuple[Array, Array, Tree]:
    """Return the path by block, the state before each lane, and whether the lanes' paths meet. With a key, draw it."""
    how, semiring = filter_.strategy, filter_.strategy.semiring

    def uniforms(number: Array | int, shape: tuple[int, ...]) -> Array | None:
        return None if key is None else jax.random.uniform(jax.random.fold_in(key, number), shape)

    def choose(alpha: Array, log_entering: Array, is_last: Array, uniform: Array | None) -> Array:
        if uniform is None:
            return viterbi_step(alpha, log_entering, is_last, semiring)
        weights = semiring.times(alpha, semiring.from_log(jnp.where(is_last[None], 0, log_entering)))
        return draw_state(weights if how.can_underflow else jnp.exp(weights - finite_max(weights, 0)), uniform)

    def step(moves: Operator, states: Array, values: tuple[Array, Array, Array | None, Tree]) -> tuple[Array, Array]:
        is_last, alpha, uniform, inputs = values
        return choose(alpha, moves.columns(states, inputs), is_last, uniform), states

    def visit(states: Array, block: Block, stored: Tree) -> tuple[Array, None, Array]:
        previous, marks = filter_.previous(chain, block, stored), block.marks
        own, inputs = block_moves(how, chain, block)
        values = (marks.starts, previous, uniforms(block.number, marks.starts.shape), inputs)
        states, path = how.scan(States(len(previous)), functools.partial(step, own.transition), states, values, True)
        return states, None, jnp.where(marks.spread(filter_.log_partitions > -jnp.inf) > 0, path, -1)

    last = choose(filter_.last, jnp.zeros((1, 1)), jnp.ones(1, bool), uniforms(data.shape[0], data.shape[1:]))
    join = Join(
        lambda blocks: argmax(filter_.after(blocks)),
        lambda earliest: from_next_lane(data, earliest, last),
        lambda first, earliest: first == from_next_lane(data, earliest, last),
        lambda: proof.MAX_PASSES if key is None else data.shape[1],
    )
    stored = (filter_.checkpoints, filter_.kept)
    earliest, _, path, agreed = walk(visit, last, data, how.block_steps, stored, True, join)
    return path, earliest, agreed


def _best_path(chain: Chain, data: Packed) -> tuple[Array, Array]:
    program, data = own_program(), strategy.arranged(chain, data)
    if program is not None and not program.optimistic:
        data = unjoined(data)
    filter_ = run_filter(MAX, chain, data, "previous")
    path, earliest, agreed = trace_back(filter_, chain, data, None)
    path = blocks_to_rows(path)
    if not data.joined:
        return path, filter_.log_partitions
    # The guessed boundary scores are upper bounds, so the path is optimal if the ones that it uses are exact.
    overrated = jnp.take_along_axis(proof.overrated(filter_.after(0), filter_.last), earliest[None], 0)
    proved = filter_.proved & agreed & ~jnp.any(overrated & ~block_marks(data, 0, 1).starts)
    if program is not None:
        program.proofs.append(proved)
        return path, filter_.log_partitions
    return control.cond(
        any_mapped(~proved), lambda: _best_path(chain, unjoined(data)), lambda: (path, filter_.log_partitions)
    )


def best_path(chain: Chain, data: Packed) -> tuple[Array, Array]:
    """Return the Viterbi path, [R], which is -1 where there is none, and its log weight, [N]."""
    log_weights, path, _ = by_tile(_best_of_tile, chain, data)
    return path, log_weights


def _best_of_tile(chain: Chain, data: Packed) -> Results:
    program, run = own_program(), _best_path
    if program is None or (program.copies > 1 and not strategy.choose(MAX, chain, data).is_plain):
        run = with_derivatives_of(
            lambda chain, data: _best_path(chain, unjoined(data).replace_unchecked(is_differentiated=True)),
            as_lanes_if_mapped(_best_path),
        )
    return Results(*run(chain, data)[::-1])


def draw_paths(chain: Chain, data: Packed, keys: Array) -> Array:
    """Return one path from the posterior for each key, [R, number of keys]."""

    def draw(filter_: Filter, chain: Chain, data: Packed) -> Array:
        return jax.vmap(lambda key: blocks_to_rows(trace_back(filter_, chain, data, key)[0]), out_axes=1)(keys)

    return (exactly_at_once if own_program() else guarded)(draw, "previous", *lax.stop_gradient((chain, data)))


def simulate_path(key: Array, chain: Chain, inputs: Tree, num_steps: int) -> Array:
    """Draw a path, [T], from a chain of probabilities that scores nothing. Weights that are not valid give -1."""

    def step(states: Array, values: tuple[Array, Array, Tree]) -> tuple[Array, Array]:
        is_first, uniform, inputs = values
        log_probs = jnp.where(is_first[None], chain.log_start(inputs), chain.transition.rows(states, inputs))
        states = simulation_step(log_probs, uniform)
        return states, jnp.where(jnp.isnan(log_probs).any(0), -1, states)

    if isinstance(chain.transition, Varying) and chain.transition.width * num_steps <= strategy.MAX_KEPT // 8:
        chain, found = precomputed(
            chain, jax.tree.map(lambda each: jnp.moveaxis(each, 0, -1), inputs), num_steps, False
        )
        inputs = strategy.to_rows(found)
    by_step = (jnp.arange(num_steps) == 0, jax.random.uniform(key, (num_steps,)), inputs)
    values = jax.tree.map(lambda each: jnp.moveaxis(each, 0, -1)[..., None], by_step)
    how = strategy.for_one_path(chain, num_steps)
    return how.scan(States(chain.num_states), step, jnp.zeros(1, jnp.int32), values)[1][:, 0]
