"""The posterior recursion, gamma, and the expectations that are summed along it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm.chain.blocks import Block, block_length, over_lanes, scan_blocks, to_rows
from jhmm.chain.definition import Chain
from jhmm.chain.exact import exactly
from jhmm.chain.filtering import Filter
from jhmm.chain.rings import LINEAR, LOG, Ring
from jhmm.data.lanes import Lanes
from jhmm.numerics import add_compensated, logsumexp, safe_divide


class Posterior(NamedTuple):
    """The posterior over one block, [B, K, L]."""

    ring: Ring
    block: Block
    previous: Array  # the filter before each step
    marginals: Array
    pull: Array  # the derivative of the log-partition by each predicted value
    weights: Array  # [B, 1, L], each sequence's weight, and 0 on padding

    def moves(self, chain: Chain, inputs: Any) -> Array:
        """Return a number whose derivatives by log initial and transition weights are their expected counts."""
        predicted = jax.vmap(over_lanes(chain.predictor(self.ring)))(self.previous, self.block.starts, inputs)
        return jnp.sum(predicted * (self.pull * self.weights))


Visit = Callable[[Posterior], tuple[Any, Any]]
"""Gives, for one block, a pytree to be summed and a pytree with a leading axis of steps."""


def sweep(filter_: Filter, chain: Chain, lanes: Lanes, weights: Array | None, visit: Visit) -> tuple[Any, Any]:
    """Run gamma_{t-1} = alpha_{t-1} * (A (gamma_t / predicted_t)) backwards, and visit each block."""
    ring = filter_.ring
    length = block_length(ring, chain, lanes)

    def probabilities(filtered: Array) -> Array:
        return filtered if ring is LINEAR else jnp.exp(filtered)

    def block_step(later: Array, block: Block, extra: tuple[Array, Array]) -> tuple[Array, Any]:
        previous, weight = extra
        push = chain.transition.pusher(ring)

        def step(marginals: Array, inputs: tuple[Array, Array, Any]) -> tuple[Array, tuple[Array, Array]]:
            filtered, start, given = inputs
            predicted, transpose = jax.vjp(lambda values: push(values, given), filtered)
            if ring is LINEAR:
                pull = safe_divide(marginals, jnp.where(start, jnp.exp(chain.log_initial), predicted))
                earlier = filtered * transpose(pull)[0]
            else:  # the derivative by a logarithm holds both factors already
                pull, earlier = marginals, transpose(marginals)[0]
            return jnp.where(start, probabilities(filtered), earlier), (marginals, pull)

        later = safe_divide(later, later.sum(0, keepdims=True))
        later, (marginals, pull) = lax.scan(
            over_lanes(step), later, (previous, block.starts, block.inputs), reverse=True
        )
        return later, visit(Posterior(ring, block, previous, marginals, pull, weight[:, None]))

    def accumulate(carry: tuple[Array, Any, Any], block: Block, extra: Any) -> tuple[Any, Any]:
        later, (terms, per_step) = block_step(carry[0], block, extra)
        sums = [add_compensated(*parts) for parts in zip(carry[1], carry[2], jax.tree.leaves(terms), strict=True)]
        return (later, [total for total, _ in sums], [error for _, error in sums]), per_step

    def summed_shapes() -> Any:
        values, flags = jnp.zeros((1, *last.shape)), jnp.zeros((1, last.shape[1]), bool)
        block = Block(jax.tree.map(lambda leaf: leaf[:1], lanes.inputs), flags, flags, flags)
        return visit(Posterior(ring, block, values, values, values, values[:, :1]))[0]

    last = probabilities(filter_.last.filtered)
    shapes, structure = jax.tree.flatten(jax.eval_shape(summed_shapes))
    zeros = [jnp.zeros_like(shape) for shape in shapes]
    extra = (filter_.kept, lanes.spread(weights))
    (_, sums, _), per_step = scan_blocks(accumulate, (last, zeros, zeros), lanes, length, extra, reverse=True)
    return jax.tree.unflatten(structure, sums), per_step


class Expectations(NamedTuple):
    """What one forward and one backward pass give. Sums count each sequence by its weight."""

    log_partitions: Array  # [N]
    initial: Array  # [K], expected starts
    transition: Any  # expected moves, shaped like the operator's `log_weights`
    summary: Any  # the sum of what `summarize` gave
    marginals: Array | None  # [S, K, L], where there is no `summarize`


def _expectations(filter_: Filter, chain: Chain, lanes: Lanes, summarize: Any) -> Expectations:
    def visit(posterior: Posterior) -> tuple[Any, Any]:
        def moves(log_initial: Array, log_weights: Any) -> Array:
            transition = chain.transition.replace(log_weights=log_weights)
            return posterior.moves(chain.replace(log_initial=log_initial, transition=transition), inputs)

        inputs = posterior.block.inputs
        counts = jax.grad(moves, (0, 1))(chain.log_initial, chain.transition.log_weights)
        if summarize is None:
            return (*counts, None), jnp.where(posterior.block.real[:, None], posterior.marginals, 0)
        return (*counts, summarize(to_rows(inputs), to_rows(posterior.marginals * posterior.weights))), None

    (initial, transition, summary), marginals = sweep(filter_, chain, lanes, lanes.weights, visit)
    return Expectations(lanes.totals(filter_.log_normalizers), initial, transition, summary, marginals)


def expectations(chain: Chain, lanes: Lanes, summarize: jax.tree_util.Partial | None = None) -> Expectations:
    """Return expected counts, with the marginals or else the sum of `summarize(inputs [n, ...], marginals [n, K])`."""
    return exactly(_expectations, "previous", chain, lanes, summarize)


def _pairs(filter_: Filter, chain: Chain, lanes: Lanes) -> Array:
    def step(previous: Array, marginals: Array, start: Array, inputs: Any) -> Array:
        joint = filter_.ring.to_log(previous)[:, None] + chain.transition.log_matrix(inputs)
        return jnp.where(start, 0, jnp.exp(LOG.divide(joint, logsumexp(joint)[None])) * marginals[None])

    def visit(posterior: Posterior) -> tuple[None, Array]:
        block = posterior.block
        return None, jax.vmap(over_lanes(step))(posterior.previous, posterior.marginals, block.starts, block.inputs)

    return sweep(filter_, chain, lanes, None, visit)[1]


def pairs(chain: Chain, lanes: Lanes) -> Array:
    """Return xi, the joint posterior of the state before each step and the state at it, [S, K, K, L]."""
    return exactly(_pairs, "previous", chain, lanes)
