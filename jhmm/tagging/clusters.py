"""Classes of words, from the company that they keep."""

import jax
import numpy as np
from jax import Array

from jhmm.clustering import cluster
from jhmm.engine import compiled
from jhmm.numerics import float_dtype, positions_in
from jhmm.tagging.padding import padded_rows

NUM_NEIGHBOURS, RANK, ROUNDS = 500, 40, 20


def _unit_rows(points: np.ndarray) -> np.ndarray:
    return points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-12)


def _positions(words: np.ndarray, neighbours: np.ndarray, num_words: int) -> np.ndarray:
    """Return each word's direction among the leading singular vectors of its counts of neighbours, [V, rank]."""
    from scipy.sparse import csr_array  # slow to import

    counts = csr_array((np.ones(len(words)), (words, neighbours)), (num_words, NUM_NEIGHBOURS + 2)).sqrt()
    vectors = np.linalg.eigh((counts.T @ counts).toarray())[1]
    return _unit_rows(counts @ vectors[:, -RANK:])


_cluster = compiled(cluster, runs=1)


def cluster_words(key: Array, words: np.ndarray, lengths: np.ndarray, num_clusters: int) -> np.ndarray:
    """Return each word's cluster, [V], by k-means on its left and right neighbours in sentences of words [R]."""
    counts = np.bincount(words)
    ranks = np.minimum(np.argsort(np.argsort(-counts, kind="stable")), NUM_NEIGHBOURS)[words]
    positions, edge = positions_in(lengths), NUM_NEIGHBOURS + 1
    before = np.where(positions == 0, edge, np.roll(ranks, 1))
    after = np.where(np.roll(positions, -1) == 0, edge, np.roll(ranks, -1))
    points = np.concatenate([_positions(words, side, len(counts)) for side in (before, after)], 1)
    draws = jax.random.uniform(key, (num_clusters, 4))
    points, weights = (padded_rows(values).astype(float_dtype()) for values in (points, counts))
    return np.asarray(_cluster(draws, points, weights, None, ROUNDS))[: len(counts)]
