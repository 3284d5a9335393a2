"""A rough assignment of steps to states, for EM to start from."""

import jax
import jax.numpy as jnp
from jax import Array

from jhmm import control
from jhmm.numerics import at_largest, einsum, safe_divide


def standardize(points: Array, weights: Array) -> Array:
    """Centre and scale points [n, F], with 0 for a missing value and for a feature that never varies."""
    weights = jnp.where(jnp.isnan(points), 0, weights[:, None])
    shares = safe_divide(weights, weights.sum(0, keepdims=True))
    points = jnp.where(shares > 0, points - at_largest(points, shares, 0), 0)
    points = safe_divide(points, abs(points).max(0, keepdims=True))  # keeps the squares in range
    points = jnp.where(shares > 0, points - (shares * points).sum(0, keepdims=True), 0)
    return safe_divide(points, jnp.sqrt((shares * points**2).sum(0, keepdims=True)))


def moving_average(points: Array, weights: Array, reach: Array) -> Array:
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

    def centres_of(assignment: Array, fallback: Array) -> tuple[Array, Array]:
        members = jax.nn.one_hot(assignment, num_clusters) * weights[:, None]
        sizes = members.sum(0)[:, None]
        return jnp.where(sizes > 0, safe_divide(einsum("nk,nf->kf", members, points), sizes), fallback), sizes[:, 0]

    def distances(centre: Array) -> Array:
        return ((points - centre[None]) ** 2).sum(1)

    def seed(nearest: Array, given: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        uniforms, centre, size = given
        # Of a few draws by squared distance, keep the one that serves all points best.
        chances = jnp.cumsum(weights * jnp.where(jnp.isinf(nearest), 1, nearest + 1e-30))
        drawn = points[jnp.sum(chances[None] < chances[-1] * (1 - uniforms[:, None]), 1)]
        costs = jax.vmap(lambda centre: jnp.sum(weights * jnp.minimum(nearest, distances(centre))))(drawn)
        centre = jnp.where(size > 0, centre, drawn[costs.argmin()])
        return jnp.minimum(nearest, distances(centre)), centre

    def assign(centres: Array) -> Array:
        def closer(best: tuple[Array, Array], k: Array) -> tuple[tuple[Array, Array], None]:
            distance = distances(centres[k])
            return (jnp.minimum(distance, best[0]), jnp.where(distance < best[0], k, best[1])), None

        numbers = jnp.arange(num_clusters, dtype=labels.dtype)
        (_, nearest), _ = control.scan(closer, (far, jnp.zeros_like(labels)), numbers)
        return jnp.where(labels >= 0, labels, nearest)

    def lloyd(_: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        assignment = assign(state[0])
        return centres_of(assignment, state[0])[0], assignment

    far = jnp.full(len(points), jnp.inf)
    if known is None:
        seeds = control.scan(seed, far, (draws, jnp.zeros((num_clusters, points.shape[1])), jnp.zeros(num_clusters)))[1]
    else:
        centres, sizes = centres_of(labels, jnp.zeros(()))
        order = jnp.argsort(sizes == 0)  # labelled clusters first, so that the other seeds keep away from them
        seeds = control.scan(seed, far, (draws, centres[order], sizes[order]))[1][jnp.argsort(order)]
    return control.fori_loop(0, rounds + 1, lloyd, (seeds, labels))[1]
