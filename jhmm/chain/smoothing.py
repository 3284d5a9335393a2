"""The posterior recursion, gamma, and the expectations that are summed along it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm.chain import proof
from jhmm.chain.blocks import (
    Block,
    Join,
    block_length,
    blocks_to_slots,
    from_next_lane,
    to_columns,
    to_rows,
    walk,
)
from jhmm.chain.definition import Chain
from jhmm.chain.exact import exactly
from jhmm.chain.filtering import Filter, run_filter
from jhmm.chain.rings import LINEAR, LOG, Ring
from jhmm.data.lanes import Lanes
from jhmm.memory import require_room
from jhmm.numerics import any_mapped, logsumexp, safe_divide


class Posterior(NamedTuple):
    """The posterior over one block, [B, K, L]."""

    ring: Ring
    block: Block
    previous: Array  # the filter before each step
    marginals: Array
    pull: Array  # the derivative of the log-partition by each predicted value
    weights: Array  # [B, 1, L], each sequence's weight, and 0 on padding

    def rows(self, inputs: Any) -> tuple[Any, Array]:
        """Return the block's inputs, [n, ...], and its weighted marginals, [n, K]."""
        return to_rows((inputs, self.marginals * self.weights))

    def moves(self, chain: Chain, inputs: Any) -> Array:
        """Return a number whose derivatives by log initial and transition weights are their expected counts."""
        predicted = chain.predictor(self.ring)(*to_columns((self.previous, self.block.marks.starts, inputs)))
        return jnp.sum(predicted * to_columns(self.pull * self.weights))


Visit = Callable[[Posterior], tuple[Any, Any]]
"""Gives, for one block, a pytree to be summed and a pytree of per-step arrays [B, ..., L]."""


def sweep(filter_: Filter, chain: Chain, lanes: Lanes, weights: Array | None, visit: Visit) -> tuple[Any, Any]:
    """Run gamma_{t-1} = alpha_{t-1} * (A (gamma_t / predicted_t)) backwards, and visit each block.

    Return the sums, and the per-step arrays in slot order.
    """
    ring = filter_.ring
    predict = chain.predictor(ring)
    push, push_back = chain.transition.pusher(ring), chain.transition.pusher(ring, reverse=True)

    def probabilities(filtered: Array) -> Array:
        return filtered if ring is LINEAR else jnp.exp(filtered)

    def step(marginals: Array, inputs: Any) -> tuple[Array, Any]:
        filtered, start, given = inputs
        if ring is LINEAR:
            pull = safe_divide(marginals, predict(filtered, start, given))
            earlier = filtered * push_back(pull, given)
        else:  # the same step is the derivative of the forward one, in which no ratio can overflow
            pull, earlier = marginals, jax.vjp(lambda values: push(values, given), filtered)[1](marginals)[0]
        return jnp.where(start[None], probabilities(filtered), earlier), (marginals, pull)

    def body(later: Array, block: Block, stored: Any) -> tuple[Array, Any, Any]:
        previous = filter_.previous(chain, block, stored)
        later = safe_divide(later, later.sum(0, keepdims=True))
        inputs = (previous, block.marks.starts, block.inputs)
        later, (marginals, pull) = lax.scan(step, later, inputs, reverse=True)
        return later, *visit(Posterior(ring, block, previous, marginals, pull, block.marks.spread(weights)[:, None]))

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


class Expectations(NamedTuple):
    """What one forward and one backward pass give. Sums count each sequence by its weight."""

    log_partitions: Array  # [N]
    initial: Array  # [K], expected starts
    transition: Any  # expected moves, shaped like the operator's `log_weights`
    summary: Any  # the sum of what `summarize` gave
    marginals: Any  # [number of slots, K], where there is no `summarize`


def _expectations(filter_: Filter, chain: Chain, lanes: Lanes, summarize: Any) -> Expectations:
    def visit(posterior: Posterior) -> tuple[Any, Any]:
        def moves(log_initial: Array, log_weights: Any) -> Array:
            transition = chain.transition.replace(log_weights=log_weights)
            return posterior.moves(chain.replace(log_initial=log_initial, transition=transition), block.inputs)

        block = posterior.block
        counts = jax.grad(moves, (0, 1))(chain.log_initial, chain.transition.log_weights)
        if summarize is None:
            return (*counts, None), jnp.where(block.marks.real[:, None], posterior.marginals, 0)
        return (*counts, summarize(*posterior.rows(block.inputs))), None

    (initial, transition, summary), marginals = sweep(filter_, chain, lanes, lanes.weights, visit)
    return Expectations(filter_.log_partitions, initial, transition, summary, marginals)


def expectations(chain: Chain, lanes: Lanes, summarize: jax.tree_util.Partial | None = None) -> Expectations:
    """Return expected counts, with the marginals or else the sum of `summarize(inputs [n, ...], marginals [n, K])`."""
    return exactly(_expectations, "previous", chain, lanes, summarize)


def attempt_expectations(chain: Chain, lanes: Lanes, summarize: jax.tree_util.Partial) -> Expectations:
    """As `expectations`, without log space: where that is needed, in any mapped member, the log-partitions are NaN."""
    attempt = run_filter(LINEAR, chain, lanes, "previous")
    totals = jnp.where(any_mapped(~attempt.proved), jnp.nan, attempt.log_partitions)
    return _expectations(attempt, chain, lanes, summarize)._replace(log_partitions=totals)


def _pairs(filter_: Filter, chain: Chain, lanes: Lanes) -> Array:
    def step(previous: Array, marginals: Array, start: Array, inputs: Any) -> Array:
        joint = filter_.ring.to_log(previous)[:, None] + chain.transition.log_matrices(inputs)
        return jnp.where(start[None, None], 0, jnp.exp(LOG.divide(joint, logsumexp(joint)[None])) * marginals[None])

    def visit(posterior: Posterior) -> tuple[None, Array]:
        block = posterior.block
        return None, jax.vmap(step)(posterior.previous, posterior.marginals, block.marks.starts, block.inputs)

    return sweep(filter_, chain, lanes, None, visit)[1]


def pairs(chain: Chain, lanes: Lanes) -> Array:
    """Return xi, the joint posterior of the state before each step and the state at it, [number of slots, K, K]."""
    require_room((lanes.num_slots, chain.num_states, chain.num_states), "The pair marginals, which smooth sums,")
    return exactly(_pairs, "previous", chain, lanes)
