"""The posterior recursion, gamma, and the expectations that are summed along it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jhmm.chain import proof
from jhmm.chain.blocks import (
    Block,
    Join,
    block_length,
    blocks_to_slots,
    from_columns,
    from_next_lane,
    scan_steps,
    to_columns,
    to_rows,
    walk,
)
from jhmm.chain.definition import Chain
from jhmm.chain.exact import exactly, in_logs, settle
from jhmm.chain.filtering import Filter, run_filter
from jhmm.chain.mapping import ByLane, as_lanes_if_mapped, by_member
from jhmm.chain.operators import Operator
from jhmm.chain.rings import LINEAR, LOG, Ring
from jhmm.data.lanes import Lanes
from jhmm.memory import require_room
from jhmm.numerics import any_mapped, logsumexp, materialized, safe_divide, sum_where, with_derivatives_of
from jhmm.summaries import swap_pieces


class Posterior(NamedTuple):
    """The posterior over one block, [K, B, L]."""

    ring: Ring
    block: Block
    previous: Array  # the filter before each step
    marginals: Array
    pull: Array  # the derivative of the log-partition by each predicted value
    weights: Array  # [1, B, L], each sequence's weight, and 0 on padding

    def rows(self, inputs: Any) -> tuple[Any, Array]:
        """Return the block's inputs, [n, ...], and its weighted marginals, [n, K]."""
        return to_rows((inputs, self.marginals * self.weights))

    def moves(self, operator: Operator, inputs: Any) -> Array:
        """Return a number whose derivatives by the operator's log weights are their expected counts."""
        pull = jnp.where(materialized(self.block.marks.starts)[None], 0, self.pull * self.weights)
        if isinstance(operator, ByLane):
            return operator.moves(self.ring, self.previous, pull)
        return jnp.sum(operator.pusher(self.ring)(*to_columns((self.previous, inputs))) * to_columns(pull))

    def counts(self, operator: Operator) -> Any:
        """Return the expected moves, shaped like the operator's `log_weights`."""

        def moves(log_weights: Any) -> Array:
            return self.moves(operator.replace(log_weights=log_weights), self.block.inputs)

        return jax.grad(moves)(operator.log_weights)

    def pairs(self, chain: Chain) -> Any:
        """Return xi for the shown states, [K, K, B, L], which is 0 at a first step."""
        view, starts = chain.view, self.block.marks.starts
        before, after, inputs = to_columns(
            (self.ring.to_log(self.previous), jnp.where(starts[None], 0, self.marginals), self.block.inputs)
        )
        if view.is_plain:
            joint = before[:, None] + chain.transition.log_matrices(inputs)
            return from_columns(jnp.exp(LOG.divide(joint, logsumexp(joint)[None])) * after[None], starts.shape)
        push = chain.transition.pusher(LOG)
        predicted = push(before, inputs)

        def of_digit(axis: int) -> Array:
            digits = view.digit(jnp.arange(view.size), axis)

            def leaving(state: Array) -> Array:
                moved = push(jnp.where(digits[:, None] == state, before, -jnp.inf), inputs)
                return jax.ops.segment_sum(jnp.exp(LOG.divide(moved, predicted)) * after, digits, view.shape[axis])

            return from_columns(lax.map(leaving, jnp.arange(view.shape[axis])), starts.shape)

        return view.each(of_digit)


Visit = Callable[[Posterior], tuple[Any, Any]]
"""Gives, for one block, a pytree to be summed and a pytree of per-step arrays [..., B, L]."""


def sweep(filter_: Filter, chain: Chain, lanes: Lanes, weights: Array | None, visit: Visit) -> tuple[Any, Any]:
    """Run gamma_{t-1} = alpha_{t-1} * (A (gamma_t / predicted_t)) backwards, and visit each block.

    Return the sums, and the per-step arrays in slot order.
    """
    ring = filter_.ring
    push, push_back = chain.transition.pusher(ring), chain.transition.pusher(ring, reverse=True)

    def probabilities(filtered: Array) -> Array:
        return filtered if ring is LINEAR else jnp.exp(filtered)

    def predict(previous: Array, inputs: Any) -> Array:
        """Push a whole block, [K, B, L], since no step waits for another here."""
        if isinstance(chain.transition, ByLane):
            return push(previous, inputs)
        return from_columns(push(*to_columns((previous, inputs))), previous.shape[1:])

    def step(marginals: Array, inputs: Any) -> tuple[Array, Any]:
        filtered, predicted, start, given = inputs
        if ring is LINEAR:
            earlier = filtered * push_back(safe_divide(marginals, predicted), given)
        else:  # the same step is the derivative of the forward one, in which no ratio can overflow
            earlier = jax.vjp(lambda values: push(values, given), filtered)[1](marginals)[0]
        return jnp.where(start[None], probabilities(filtered), earlier), marginals

    def body(later: Array, block: Block, stored: Any) -> tuple[Array, Any, Any]:
        previous = filter_.previous(chain, block, stored)
        later = safe_divide(later, later.sum(0, keepdims=True))
        predicted = predict(previous, block.inputs) if ring is LINEAR else None
        inputs = (previous, predicted, block.marks.starts, block.inputs)
        later, marginals = scan_steps(step, later, inputs, reverse=True, in_place=ring is LINEAR)
        pull = marginals if predicted is None else safe_divide(marginals, predicted)
        spread = materialized(block.marks.spread(weights))[None]
        return later, *visit(Posterior(ring, block, previous, marginals, pull, spread))

    # This recursion never amplifies an error, and each pass settles at least one more lane.
    last, stored = probabilities(filter_.last), (filter_.checkpoints, filter_.kept)
    join = Join(
        filter_.after,
        lambda earliest: from_next_lane(lanes, earliest, last),
        lambda first, earliest: ~(abs(from_next_lane(lanes, earliest, last) - first) > proof.rounding()).any(0),
        jnp.where(filter_.proved, lanes.shape[1], 0),
    )
    _, sums, per_step, _ = walk(body, last, lanes, block_length(ring, chain, lanes), stored, True, join)
    return sums, blocks_to_slots(per_step)


class Expected(NamedTuple):
    """What the posterior expects of n steps, with each counted by its sequence's weight."""

    inputs: Any  # [n, ...]
    marginals: Array  # [n, K]
    starts: Array  # [n], whether a step is the first of its sequence
    transition: Any  # expected moves, shaped like the operator's `log_weights`
    pairs: Any  # gives xi, [n, K, K], for the move into each step

    @property
    def initial(self) -> Array:
        """The expected starts, [K]."""
        return sum_where(self.starts, self.marginals)


Summarize = Callable[[Expected], Any]
"""A `jax.tree_util.Partial` that gives statistics, to be combined over all steps."""


def _summaries(filter_: Filter, chain: Chain, lanes: Lanes, summarize: Summarize) -> tuple[Array, Any]:
    def visit(posterior: Posterior) -> tuple[Any, None]:
        def pairs() -> Array:
            return to_rows(posterior.pairs(chain) * posterior.weights[None])

        block = posterior.block
        rows = *posterior.rows(block.inputs), to_columns(block.marks.starts)
        return summarize(Expected(*rows, posterior.counts(chain.transition), pairs)), None

    return filter_.log_partitions, sweep(filter_, chain, lanes, lanes.weights, visit)[0]


def _summarize_each(summarizers: Summarize, expected: Expected) -> Any:
    """Summarise lanes that are problems of their own. The statistics gain a leading axis, and pieces a second one."""
    rows = by_member((expected.inputs, expected.marginals, expected.starts), expected.transition.shape[-1])

    def one(summarize: Summarize, rows: Any, counts: Any) -> Any:
        return summarize(Expected._make((*rows, counts, None)))

    return swap_pieces(jax.vmap(one, (0, 1, -1))(summarizers, rows, expected.transition))


def expectations(chain: Chain, lanes: Lanes, summarize: Summarize, hopeful: bool = False) -> tuple[Array, Any]:
    """Return the log-partitions, [N], and the statistics of all steps.

    If `hopeful`, log space is left out. Where it is needed, in any mapped member, the log-partitions are NaN.
    """

    def run(chain: Chain, lanes: Lanes, summarize: Summarize) -> tuple[Array, Any]:
        attempt = run_filter(LINEAR, chain, lanes, "previous")
        if not hopeful:
            return settle(attempt, _summaries, "previous", chain, lanes, summarize)
        totals, statistics = _summaries(attempt, chain, lanes, summarize)
        return jnp.where(any_mapped(~attempt.proved), jnp.nan, totals), statistics

    def run_merged(chain: Chain, lanes: Lanes, summarizers: Summarize) -> tuple[Array, Any]:
        totals, statistics = run(chain, lanes, Partial(_summarize_each, summarizers))
        return totals[:, None], swap_pieces(statistics)

    plain = functools.partial(in_logs, _summaries, "previous")
    return with_derivatives_of(plain, as_lanes_if_mapped(run, run_merged))(chain, lanes, summarize)


def _marginals(filter_: Filter, chain: Chain, lanes: Lanes) -> tuple[Array, Any, Any]:
    def visit(posterior: Posterior) -> tuple[Any, Any]:
        real = posterior.block.marks.real
        values = jnp.where(real[None], posterior.marginals, 0)
        if not chain.view.is_plain:
            values = from_columns(
                jax.tree.map(jnp.transpose, chain.view.marginals(*to_rows((values, posterior.block.inputs)))),
                real.shape,
            )
        return posterior.counts(chain.transition), values

    return filter_.log_partitions, *sweep(filter_, chain, lanes, lanes.weights, visit)


def marginals(chain: Chain, lanes: Lanes) -> tuple[Array, Any, Any]:
    """Return the log-partitions, the operator's expected counts, and gamma for the shown states in slot order."""
    return exactly(_marginals, "previous", chain, lanes)


def pairs(chain: Chain, lanes: Lanes, summed: bool = False) -> Any:
    """Return xi for the shown states before and at each step, [number of slots, K, K], or its weighted sum."""

    def finish(filter_: Filter, chain: Chain, lanes: Lanes) -> Any:
        def visit(posterior: Posterior) -> tuple[Any, Any]:
            values = posterior.pairs(chain)
            if summed:
                return jax.tree.map(lambda xi: jnp.sum(xi * posterior.weights[None], (2, 3)), values), None
            return None, values

        return sweep(filter_, chain, lanes, lanes.weights, visit)[0 if summed else 1]

    for size in () if summed else jax.tree.leaves(chain.view.sizes()):
        require_room((lanes.num_slots, size, size), "The pair marginals, which smooth sums,")
    return exactly(finish, "previous", chain, lanes)
