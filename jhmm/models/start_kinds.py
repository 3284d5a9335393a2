"""The ways in which starts group some rows of the data into states. No one way suits all data."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm.clustering import cluster, moving_average, on_three_scales, scrambled
from jhmm.data.containers import Steps
from jhmm.engine import Packed
from jhmm.numerics import safe_divide

VALUES, LOGARITHMS, RANKS = range(3)
EQUAL, LASTING, SINGLE, RANDOM = range(4)
STEPS, LEVELS, SPREADS, ERAS, STRETCHES = range(5)
KINDS = np.array(
    [  # scale, weights of the features, what is clustered, rounds of k-means, whether moves are counted
        (VALUES, EQUAL, STEPS, 5, True),
        (LOGARITHMS, LASTING, STEPS, 5, False),
        (VALUES, LASTING, SPREADS, 5, True),
        (RANKS, LASTING, LEVELS, 5, True),
        (VALUES, LASTING, STEPS, 5, False),
        (RANKS, SINGLE, STEPS, 5, True),
        (VALUES, EQUAL, STRETCHES, 0, False),
        (VALUES, RANDOM, STEPS, 0, False),
        (LOGARITHMS, EQUAL, SPREADS, 5, True),
        (RANKS, EQUAL, STEPS, 0, True),
        (VALUES, SINGLE, ERAS, 1, True),
        (RANKS, EQUAL, ERAS, 5, True),
        (RANKS, RANDOM, SPREADS, 0, True),
        (VALUES, LASTING, LEVELS, 0, True),
        (LOGARITHMS, RANDOM, STEPS, 0, False),
        (VALUES, EQUAL, STRETCHES, 0, True),
    ],
    np.int32,
)


class Excerpt(NamedTuple):
    """Some rows of packed data, [n], in stretches of consecutive steps."""

    steps: Steps
    weights: Array
    owners: Array  # the sequence
    progress: Array  # how far into its sequence each row lies, from 0 to 1
    places: Array | slice  # among all rows
    longest: Array  # sequence


def excerpt(packed: Packed, num_states: int) -> Excerpt:
    """Return all rows, or of large data 32 stretches, so that a start costs less than a step of EM."""
    width = sum(leaf.size for leaf in jax.tree.leaves(packed.inputs)) // packed.num_rows
    stretch = max(
        min(num_states * min(max(width, 2), 64) // 4, 4096), 128, min(4096, (1 << 17) // (num_states * width))
    )
    steps, marks, positions = packed.rows(), packed.marks(), packed.positions()
    rows: Array | slice = slice(None)
    if 32 * stretch < packed.num_rows:
        # Stretches begin at real steps, evenly spaced among those that count.
        sizes = packed.lengths if packed.weights is None else jnp.where(packed.weights > 0, packed.lengths, 0)
        ends, (which, within) = jnp.cumsum(sizes), jnp.divmod(jnp.arange(32 * stretch), stretch)
        counted = (which * jnp.maximum(ends[-1] // 32, stretch) + within) % jnp.maximum(ends[-1], 1)
        owners = jnp.searchsorted(ends, counted, side="right")
        positions = counted - (ends - sizes)[owners]
        rows = packed.offsets[owners] + positions
        steps, marks = packed.take(rows), jax.tree.map(lambda values: values[rows], marks)
    progress = (positions + 0.5) / jnp.maximum(packed.lengths[marks.owners], 1)
    return Excerpt(steps, marks.spread(packed.weights), marks.owners, progress.clip(0, 1), rows, packed.lengths.max())


def _kind(attempt: Array) -> tuple[Array, ...]:
    return jnp.unstack(jnp.asarray(KINDS)[attempt % len(KINDS)])


def counts_moves(attempt: Array) -> Array:
    """Return whether an attempt's transitions start from the moves between its clusters, rather than at random."""
    return _kind(attempt)[-1] > 0


def _emphasis(points: Array, kind: Array, uniforms: Array, timed: bool) -> Array:
    """Return a weight for each of the standardised features [n, F]."""
    lasting = 0.5 + uniforms
    if timed:  # in units of the change from step to step, and less what noise alone would give
        likeness = safe_divide((points[1:] * points[:-1]).sum(0), (points * points).sum(0)).clip(0, 0.99)
        lasting = jnp.sqrt((likeness + 0.01) / (1 - likeness))
    single = uniforms * lasting == (uniforms * lasting).max()
    return lax.select_n(kind, jnp.ones_like(lasting), lasting, 0.02 + single, uniforms**2)


def clusters_of(
    attempt: Array, uniforms: Array, rows: Excerpt, coordinates: Array, labels: Array | None, timed: bool
) -> Array:
    """Return each row's cluster, or -1, in the way of this attempt's kind, from 2 K + 2 uniform numbers."""
    num_states, weights = len(uniforms) // 2 - 1, rows.weights
    scale, emphasis, subject, rounds, _ = _kind(attempt)
    points = on_three_scales(coordinates, weights)[scale]
    noise = scrambled(uniforms[0], points.shape[1] + num_states)
    points *= _emphasis(points, emphasis, noise[: points.shape[1]], timed)[None]
    most_reach = jnp.maximum(jnp.minimum(jnp.sum(weights > 0) / num_states, rows.longest) / 8, 2).clip(max=512)
    reach = (most_reach ** uniforms[0]).astype(jnp.int32) if timed else 1
    if timed:
        sizes = jnp.where(subject == SPREADS, abs(points), 0)
        era = jnp.where(subject == ERAS, 6 * uniforms[1] * rows.progress, 0)[:, None]
        reach_now = jnp.where(subject == STEPS, 0, reach)
        points = moving_average(jnp.concatenate([points, sizes, era], 1), weights, reach_now)
    clusters = cluster(uniforms[2:].reshape(num_states, 2), points, weights, labels, rounds)

    # Each state is fitted to one stretch alone, so that the family's own likelihood then sorts the other rows.
    counted = jnp.cumsum(weights > 0)
    distances = abs(counted[None] - (noise[-num_states:] * counted[-1])[:, None])
    seeded = jnp.where(distances.min(0) <= 2 * reach + 1, distances.argmin(0), -1)
    return jnp.where((subject == STRETCHES) & (True if labels is None else labels < 0), seeded, clusters)


def in_time_order(attempt: Array, uniform: Array, rows: Excerpt, clusters: Array, num_states: int) -> Array:
    """Put clusters in their order in time. Every third attempt cuts each sequence into parts, at first equal."""
    weights, progress = rows.weights, rows.progress
    masses = (jax.ops.segment_sum(weights * each, clusters, num_states) for each in (progress, 1))
    in_time = jnp.where(clusters < 0, -1, jnp.argsort(jnp.argsort(safe_divide(*masses)))[clusters])
    warp = jnp.where(attempt == 0, 1, 2 ** (2 * uniform - 1))
    parts = (progress**warp * num_states).astype(jnp.int32).clip(0, num_states - 1)
    return jnp.where(attempt % 3 == 0, parts, in_time)
