"""The moments and the distribution function of a `Density` that has no formulas for them, by the midpoint rule.

The cells lie evenly in u, where the value, or its logarithm or logit, is median + width sinh(u). So they are narrow
near the median, and reach 80,000 widths into each tail. A few passes find the median and the width.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm import control
from jhmm.numerics import limits, safe_log
from jhmm.struct import Struct, Tree, static

NUM_CELLS = 2048
REACH = 12.0  # in u
NUM_PASSES = 6


class Tabulated(Struct):
    """A distribution for each state and feature, as G cells along the last axis."""

    edges: Array  # [K, ..., G + 1]
    points: Array  # [K, ..., G], that stand for the cells
    masses: Array  # [K, ..., G], and NaN if they did not add up to 1
    support: str = static()

    def _total(self, values: Array, if_divergent: float) -> Array:
        """Return the expectation of values by cell, unless the far tails still add much to it."""
        terms, places = self.masses * values, lax.broadcasted_iota(np.int32, values.shape, values.ndim - 1)
        is_far = (jnp.minimum(places, NUM_CELLS - 1 - places) < NUM_CELLS / (2 * REACH)) | (self.masses < 1e-25)
        diverges = jnp.where(is_far, abs(terms), 0).sum(-1) > 0.02 * abs(terms).sum(-1)
        return jnp.where(diverges, if_divergent, terms.sum(-1))

    def mean(self) -> Array:
        centres = self.points[..., NUM_CELLS // 2]
        return centres + self._total(self.points - centres[..., None], np.nan)

    def variance(self) -> Array:
        return self._total((self.points - self.mean()[..., None]) ** 2, np.inf)

    def resultant(self) -> tuple[Array, Array]:
        return (self.masses * jnp.cos(self.points)).sum(-1), (self.masses * jnp.sin(self.points)).sum(-1)

    def distribution_function(self, x: np.ndarray) -> np.ndarray:
        x = np.floor(x) + 0.5 if self.support in ("count", "binary") else x
        lower, upper = self.edges[..., :-1], self.edges[..., 1:]
        shares = np.where(x[..., None] >= upper, 1, ((x[..., None] - lower) / (upper - lower)).clip(0))
        return (shares * np.asarray(self.masses)).sum(-1)


def _edges(support: str, line: Array) -> Array:
    """Map numbers on the whole line into a support. Between counts, an edge lies halfway."""
    if support == "positive":
        return jnp.exp(line.clip(-80, 80))
    if support == "unit":
        return jax.nn.sigmoid(line).clip(limits().tiny, 1 - limits().eps)
    if support in ("count", "binary"):
        return jnp.round(line.clip(0, 2 if support == "binary" else None)) - 0.5
    return line


def _cells(one: Tree, edges: Array) -> tuple[Array, Array]:
    """Return the point and the log mass of each cell, under one state's density of one feature."""
    points = edges[:-1] + jnp.diff(edges) / 2
    points = jnp.round(points).clip(0) if one.is_discrete else points
    log_masses = one.logpdf(points) + safe_log(jnp.diff(edges))
    return points, jnp.where(jnp.isfinite(log_masses), log_masses, -jnp.inf)


def _place_cells(one: Tree) -> Array:
    """Return the edges for one state's density of one feature."""
    if one.support == "angle":
        return jnp.linspace(-math.pi, math.pi, NUM_CELLS + 1)
    offsets = jnp.sinh(jnp.linspace(-REACH, REACH, NUM_CELLS + 1))

    def refine(_: Array, line: Array) -> Array:
        shares = jnp.cumsum(jax.nn.softmax(_cells(one, _edges(one.support, line))[1]))
        lower, middle, upper = (shares[None] < jnp.array([[0.25], [0.5], [0.75]])).sum(1)
        return line[middle] + jnp.maximum((line[upper + 1] - line[lower]) / 2, 1.0 * one.is_discrete) * offsets

    declared = {each.name: getattr(one, name) for name, each in one.declared.items() if one.support == "real"}
    first = declared.get("location", 0) + declared.get("scale", 1) * offsets
    return _edges(one.support, control.fori_loop(0, NUM_PASSES, refine, first))


def _tabulate_one(one: Tree) -> Tabulated:
    fixed = lax.stop_gradient(one)
    edges = _place_cells(fixed)
    points, log_masses = _cells(fixed, edges)
    # Where the density underflows, its derivatives may overflow, so the likeliest point stands in.
    counts = jnp.exp(log_masses) > 0
    points = jnp.where(counts, points, points[log_masses.argmax()])
    masses = jnp.where(counts, jnp.exp(one.logpdf(points) + safe_log(jnp.diff(edges))), 0)
    return Tabulated(edges, points, masses / jnp.where(abs(masses.sum() - 1) < 0.02, masses.sum(), np.nan), one.support)


def tabulate(family: Tree) -> Tabulated:
    """Return the table of a `Density`."""
    by_feature = jax.vmap(jax.vmap(_tabulate_one))(family.by_feature())
    return jax.tree.map(lambda cells: cells.reshape(len(cells), *family.event_shape, -1), by_feature)
