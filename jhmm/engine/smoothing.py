"""Run the smoothing step back through a forward pass, and sum expectations along the way."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jhmm.chain.backward import smoothing_step
from jhmm.chain.definition import Chain
from jhmm.chain.expectations import Expected, Summarize
from jhmm.chain.operators import Operator, Redraw
from jhmm.chain.pairs import pair_posteriors
from jhmm.chain.semirings import LINEAR
from jhmm.engine import proof, strategy
from jhmm.engine.associative import Probabilities
from jhmm.engine.blocks import Block, Join, block_moves, blocks_to_rows, from_next_lane, walk
from jhmm.engine.exact import differentiable, exactly, exactly_at_once, guarded
from jhmm.engine.filtering import Filter, run_filter
from jhmm.engine.mapping import ByLane, Members, as_lanes_if_mapped, by_member
from jhmm.engine.memoryless import independent_expectations
from jhmm.engine.packing import Packed
from jhmm.engine.program import own_program
from jhmm.engine.strategy import Strategy, from_columns, to_columns, to_rows
from jhmm.engine.tiles import Results, by_tile
from jhmm.memory import require_room
from jhmm.numerics import safe_divide, safe_ratio, with_derivatives_of
from jhmm.struct import Tree
from jhmm.summaries import swap_pieces


class Posterior(NamedTuple):
    """The posterior over one block, [K, B, L]."""

    how: Strategy
    block: Block
    previous: Array  # the filter before each step
    marginals: Array
    ratios: Array  # the derivative of the log-partition by each predicted value
    weights: Array  # [1, B, L], each sequence's weight, and 0 on padding

    def rows(self, inputs: Tree) -> tuple[Tree, Array]:
        """Return the block's inputs, [n, ...], and its weighted marginals, [n, K]."""
        weighted = self.how.apart(lambda inputs, marginals, weights: to_columns((inputs, marginals * weights)))
        return to_rows(weighted(inputs, self.marginals, self.weights))

    def _entering(self) -> Array:
        return jnp.where(self.block.marks.starts[None], 0, self.ratios * self.weights)

    def moves(self, operator: Operator, inputs: Tree) -> Array:
        """Return a number whose derivatives by the operator's log weights are their expected counts."""
        ratios = self._entering()
        if isinstance(operator, ByLane) and self.how.can_underflow:
            return operator.moves(self.previous, ratios)
        return jnp.sum(operator.step(self.how.wide)(*to_columns((self.previous, inputs))) * to_columns(ratios))

    def counts(self, operator: Operator) -> Tree:
        """Return the expected moves, shaped like the operator's `log_weights`."""

        def moves(log_weights: Tree) -> Array:
            return self.moves(operator.replace(log_weights=log_weights), self.block.inputs)

        return jax.grad(moves)(operator.log_weights)

    def counts_by_row(self, chain: Chain) -> Tree:
        """As `counts`, for the move into each step, with a leading axis [n]."""
        operator = chain.transition
        if operator.is_dense and chain.view.is_plain and self.how.can_underflow:
            matrices = operator.probabilities(to_columns(self.block.inputs))
            return jnp.moveaxis(
                to_columns(self.previous)[:, None] * matrices * to_columns(self._entering())[None], -1, 0
            )
        if operator.is_dense and chain.view.is_plain:
            return to_rows(to_columns(self.pairs(chain) * self.weights[None]))

        def move(log_weights: Tree, row: Tree) -> Array:
            previous, ratios, inputs = jax.tree.map(lambda values: values[..., None], row)
            return jnp.sum(operator.replace(log_weights=log_weights).step(self.how.wide)(previous, inputs) * ratios)

        rows = to_rows(to_columns((self.previous, self._entering(), self.block.inputs)))
        return jax.vmap(jax.grad(move), (None, 0))(operator.log_weights, rows)

    def expected(self, chain: Chain) -> Expected:
        """Return what the parts of a model take their statistics from."""
        block, by_row = self.block, functools.partial(self.counts_by_row, chain)
        rows = *self.rows(block.inputs), to_columns(block.marks.starts & block.marks.real)
        return Expected(*rows, self.counts(chain.transition), by_row)

    def pairs(self, chain: Chain) -> Tree:
        """Return xi for the shown states, [K, K, B, L], which is 0 at a first step."""
        starts, log_previous = self.block.marks.starts, self.how.semiring.to_log(self.previous)
        columns = to_columns((log_previous, jnp.where(starts[None], 0, self.marginals), self.block.inputs))
        return from_columns(pair_posteriors(chain, *columns), starts.shape)


Collect = Callable[[Posterior], tuple[Tree, Tree]]
"""Gives, for one block, a pytree to be summed and a pytree of per-step arrays [..., B, L]."""


def sweep(filter_: Filter, chain: Chain, data: Packed, weights: Array | None, collect: Collect) -> tuple[Tree, Tree]:
    """Go back through all blocks. Return the sums that `collect` gives, and its per-step arrays by row."""
    how, semiring = filter_.strategy, filter_.strategy.semiring

    def step(moves: Operator) -> Callable[..., tuple[Array, Array]]:
        forwards, backwards = moves.step(semiring), moves.step(semiring, reverse=True)

        def back(gamma: Array, values: tuple[Array, Array, Array | None, Tree]) -> tuple[Array, Array]:
            is_last, alpha, predicted, inputs = values
            move_back = semiring.adjoint(lambda v: forwards(v, inputs), lambda v: backwards(v, inputs), alpha)
            predicted = alpha if predicted is None else predicted
            return smoothing_step(semiring, move_back, gamma, alpha, predicted, is_last), gamma

        return back

    def visit(later: Array, block: Block, stored: Tree) -> tuple[Array, Tree, Tree]:
        previous, (own, inputs) = filter_.previous(chain, block, stored), block_moves(how, chain, block)
        # No step waits for another here, so the whole block is predicted at once. In logs, its slope is 1 anyway.
        predicted = None
        if how.can_underflow:
            predicted = from_columns(own.transition.step(how.wide)(*to_columns((previous, inputs))), previous.shape[1:])
        # Rounding lets the sum drift from 1. The step is linear, so that can be corrected before a block or after.
        later = later if how.is_plain else _normalized(later)
        values = (block.marks.starts, previous, predicted, inputs)
        later, marginals = how.scan(Probabilities(len(later)), step(own.transition), later, values, reverse=True)
        marginals = _normalized(marginals) if how.is_plain else marginals
        ratios = marginals if predicted is None else safe_ratio(marginals, predicted)
        spread, starts = how.apart(lambda marks: (marks.spread(weights)[None], marks.starts))(block.marks)
        block = block._replace(marks=block.marks._replace(starts=starts))
        return later, *collect(Posterior(how, block, previous, marginals, ratios, spread))

    # This recursion never amplifies an error, and each pass makes at least one more lane right.
    last, stored = semiring.probabilities(filter_.last), (filter_.checkpoints, filter_.kept)
    join = Join(
        filter_.after,
        lambda earliest: from_next_lane(data, earliest, last),
        lambda first, earliest: ~(abs(from_next_lane(data, earliest, last) - first) > proof.rounding()).any(0),
        lambda: jnp.where(filter_.proved, data.shape[1], 0),
    )
    _, sums, per_step, _ = walk(visit, last, data, how.block_steps, stored, True, join)
    return sums, blocks_to_rows(per_step)


def _normalized(marginals: Array) -> Array:
    return safe_divide(marginals, marginals.sum(0, keepdims=True))


def _summaries(filter_: Filter, chain: Chain, data: Packed, summarize: Summarize) -> tuple[Array, Tree]:
    def collect(posterior: Posterior) -> tuple[Tree, None]:
        return summarize(posterior.expected(chain)), None

    return filter_.log_partitions, sweep(filter_, chain, data, data.weights, collect)[0]


def _summarize_each(summarizers: Summarize, expected: Expected) -> Tree:
    """Summarise lanes that are problems of their own. The statistics gain a leading axis, and pieces a second one."""
    rows = by_member((expected.inputs, expected.marginals, expected.starts), expected.transition.shape[-1])

    def one(summarize: Summarize, rows: Tree, counts: Tree) -> Tree:
        return summarize(Expected._make((*rows, counts, None)))

    return swap_pieces(jax.vmap(one, (0, 1, -1))(summarizers, rows, expected.transition))


def _mappable(run: Callable[..., tuple[Array, Tree]]) -> Callable[..., tuple[Array, Tree]]:
    """Let `run(chain, data, summarize)`, which gives arrays [N, ...] and statistics, take models as lanes."""

    def run_merged(members: Members, summarizers: Summarize) -> tuple[Array, Tree]:
        by_sequence, statistics = run(members.chain(), members.data, Partial(_summarize_each, summarizers))
        return members.split(by_sequence), swap_pieces(statistics)

    return as_lanes_if_mapped(run, run_merged, own_moves=True)


def _unguarded(chain: Chain, data: Packed, summarize: Summarize) -> tuple[Tree, Tree]:
    attempt = run_filter(LINEAR, chain, data, "previous")
    totals, statistics = _summaries(attempt, chain, data, summarize)
    return (totals, jnp.broadcast_to(attempt.proved, totals.shape)), statistics


def expectations(chain: Chain, data: Packed, summarize: Summarize) -> tuple[Array, Tree]:
    """Return the log-partitions, [N], and the statistics of all steps."""
    totals, _, statistics = by_tile(_expectations_of_tile, chain, data, summarize)
    return totals, statistics


def _expectations_of_tile(chain: Chain, data: Packed, summarize: Summarize) -> Results:
    totals, statistics = _expectations(chain, data, summarize)
    return Results(totals, None, statistics)


def _expectations(chain: Chain, data: Packed, summarize: Summarize) -> tuple[Array, Tree]:
    if isinstance(chain.transition, Redraw):
        return independent_expectations(chain, data, summarize)
    program, data = own_program(), strategy.arranged(chain, data)
    if program is None and not data.is_differentiated:
        fast, slow = (functools.partial(each, _summaries, "previous") for each in (guarded, differentiable))
        return with_derivatives_of(slow, _mappable(fast))(chain, data, summarize)
    is_mapped = program and program.optimistic and program.copies > 1 and not data.in_logs
    if program and is_mapped and not strategy.choose(LINEAR, chain, data).is_plain:
        (totals, proved), statistics = _mappable(_unguarded)(chain, data, summarize)
        program.proofs.append(proved.all())
        return totals, statistics
    return exactly_at_once(_summaries, "previous", chain, data, summarize)


def _marginals(filter_: Filter, chain: Chain, data: Packed) -> Results:
    def collect(posterior: Posterior) -> tuple[Tree, Tree]:
        real = posterior.block.marks.real
        values = jnp.where(real[None], posterior.marginals, 0)
        if not chain.view.is_plain:
            shown = chain.view.marginals(*to_rows(to_columns((values, posterior.block.inputs))))
            values = from_columns(jax.tree.map(jnp.transpose, shown), real.shape)
        return posterior.counts(chain.transition), values

    counts, gamma = sweep(filter_, chain, data, data.weights, collect)
    return Results(filter_.log_partitions, gamma, counts)


def marginals(chain: Chain, data: Packed) -> tuple[Array, Tree, Tree]:
    """Return the log-partitions, [N], the operator's expected counts, and gamma for the shown states, [R, K]."""
    fast, slow = (functools.partial(each, _marginals, "previous") for each in (guarded, differentiable))

    def run_merged(members: Members) -> Results:
        totals, gamma, counts = fast(members.chain(), members.data)
        return Results(members.split(totals), members.split(gamma), jnp.moveaxis(counts, -1, 0))

    if own_program() is None and chain.view.is_plain and data.shape[1] == 1 and not data.is_differentiated:
        totals, gamma, counts = with_derivatives_of(slow, as_lanes_if_mapped(fast, run_merged, True))(chain, data)
    else:
        totals, gamma, counts = exactly(_marginals, "previous", chain, data)
    return totals, counts, gamma


def pair_marginals(chain: Chain, data: Packed, summed: bool = False) -> Tree:
    """Return xi for the shown states before and at each step, [R, K, K], or its weighted sum."""

    def collect(posterior: Posterior, chain: Chain) -> tuple[Tree, Tree]:
        values = posterior.pairs(chain)
        if summed:
            return jax.tree.map(lambda xi: jnp.sum(xi * posterior.weights[None], (2, 3)), values), None
        return None, values

    def finish(filter_: Filter, chain: Chain, data: Packed) -> Results:
        sums, by_row = sweep(filter_, chain, data, data.weights, functools.partial(collect, chain=chain))
        return Results(None, by_row, sums)

    for size in () if summed else jax.tree.leaves(chain.view.sizes()):
        require_room((data.num_rows, size, size), "The pair marginals, which smooth sums,")
    results = exactly(finish, "previous", chain, data)
    return results.sums if summed else results.by_row
