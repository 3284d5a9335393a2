"""A rough assignment of steps to states, for EM to start from."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm import control
from jhmm.numerics import at_largest, einsum, safe_divide


def scrambled(seed: Array, *shape: int) -> Array:
    """Return many uniform numbers from one. They suffice for starts, and compile far sooner than `jax.random`."""
    bits = lax.iota(np.uint32, math.prod(shape)) + (seed * 2.0**31).astype(np.uint32)
    for factor in (0x9E3779B1, 0x85EBCA6B, 0xC2B2AE35):
        bits = (bits ^ (bits >> 15)) * np.uint32(factor)
    return (((bits >> 9).astype(seed.dtype) + 0.5) * 2.0**-23).reshape(shape)


def standardize(points: Array, weights: Array) -> Array:
    """Centre and scale points [n, F], with 0 for a missing value and for a feature that never varies."""
    weights = jnp.where(jnp.isnan(points), 0, weights[:, None])
    shares = safe_divide(weights, weights.sum(0, keepdims=True))
    points = jnp.where(shares > 0, points - at_largest(points, shares, 0), 0)
    points = safe_divide(points, abs(points).max(0, keepdims=True))  # keeps the squares in range
    points = jnp.where(shares > 0, points - (shares * points).sum(0, keepdims=True), 0)
    return safe_divide(points, jnp.sqrt((shares * points**2).sum(0, keepdims=True)))


def on_three_scales(points: Array, weights: Array) -> Array:
    """Return points [n, F] as values, logarithms and ranks, each standardised, [3, n, F]."""
    points = jnp.where(weights[:, None] > 0, points, jnp.nan)
    sizes = jnp.where(abs(points) > 0, abs(points), jnp.nan)
    knee = jnp.exp(jnp.nanmean(jnp.log(sizes), 0, keepdims=True) - 3)  # below which the logarithm turns linear
    logarithms = jnp.sign(points) * jnp.log1p(abs(points) / knee)
    pivots = points[:: 1 + len(points) // 48]
    ranks = jnp.sum(points[None] > pivots[:, None], 0, points.dtype) + jnp.where(jnp.isnan(points), jnp.nan, 0)
    together = standardize(jnp.concatenate([points, logarithms, ranks], 1), weights)
    return together.reshape(len(points), 3, -1).swapaxes(0, 1)


def moving_average(points: Array, weights: Array, reach: Array | int) -> Array:
    """Average points [n, F] over the `reach` steps on either side."""
    steps, real = jnp.arange(len(points)), (weights > 0)[:, None].astype(points.dtype)
    running = jnp.pad(jnp.cumsum(jnp.concatenate([real, real * points], 1), 0), ((1, 0), (0, 0)))
    sums = running[jnp.minimum(steps + reach + 1, len(points))] - running[jnp.maximum(steps - reach, 0)]
    return safe_divide(sums[:, 1:], sums[:, :1])


def memberships(clusters: Array, num_clusters: int, weights: Array) -> Array:
    """Return the weight of each row in each cluster, [n, K]. An empty cluster takes all rows."""
    members = jax.nn.one_hot(clusters, num_clusters) * weights[:, None]
    return jnp.where(members.any(0, keepdims=True), members, weights[:, None])


def cluster(draws: Array, points: Array, weights: Array, known: Array | None, rounds: Array | int) -> Array:
    """Return each point's cluster, [n], by k-means++ and `rounds` of Lloyd's update. A labelled point keeps its own.

    `draws` holds a few uniform numbers for each cluster, [K, tries].
    """
    num_clusters, labels = len(draws), jnp.full(len(points), -1, jnp.int32) if known is None else known
    squares = (points * points).sum(1)

    def centres_of(assignment: Array, fallback: Array) -> tuple[Array, Array]:
        members = jax.nn.one_hot(assignment, num_clusters) * weights[:, None]
        sizes = members.sum(0)[:, None]
        return jnp.where(sizes > 0, safe_divide(einsum("nk,nf->kf", members, points), sizes), fallback), sizes[:, 0]

    def excess(centres: Array) -> Array:
        """Return squared distances, [C, n], less the points' own squares."""
        return (centres * centres).sum(1, keepdims=True) - einsum("cf,nf->cn", 2 * centres, points)

    def seed(nearest: Array, given: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        uniforms, centre, size = given
        # Of a few draws by squared distance, keep the one that serves all points best.
        chances = jnp.cumsum(weights * jnp.where(jnp.isinf(nearest), 1, nearest + 1e-30))
        drawn = points[jnp.sum(chances[None] < chances[-1] * (1 - uniforms[:, None]), 1)]
        drawn = drawn if known is None else jnp.where(size > 0, centre[None], drawn)
        nearer = jnp.minimum(nearest[None], jnp.maximum(excess(drawn) + squares[None], 0))
        best = einsum("cn,n->c", nearer, weights).argmin()
        return nearer[best], drawn[best]

    def lloyd(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        nearest = excess(state[0]).argmin(0).astype(labels.dtype)
        assignment = nearest if known is None else jnp.where(labels >= 0, labels, nearest)
        return centres_of(assignment, state[0])[0], assignment

    far = jnp.full(len(points), jnp.inf)
    if known is None:
        seeds = control.scan(seed, far, (draws, None, None))[1]
    else:
        centres, sizes = centres_of(labels, jnp.zeros(()))
        order = jnp.argsort(sizes == 0)  # labelled clusters first, so that the other seeds keep away from them
        seeds = control.scan(seed, far, (draws, centres[order], sizes[order]))[1][jnp.argsort(order)]
    return control.fori_loop(0, rounds + 1, lloyd, (seeds, labels))[1]
