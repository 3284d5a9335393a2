"""Keep tied entries equal, within a field and across fields, and rows of probabilities summing to 1 all the while."""

import itertools
import math
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm import control
from jhmm.numerics import Values, einsum, limits, pseudo_inverse, safe_divide, safe_log
from jhmm.parameters.rules import UNTIED, Pattern

MAX_ROUNDS = 100


class Tied(NamedTuple):
    """The entries of some fields, laid end to end. Each belongs to one class, whose entries have one value."""

    shapes: dict[str, tuple[int, ...]]
    classes: np.ndarray  # numbered from 0
    leaders: np.ndarray  # for each entry, the one that stands for its class
    frozen: np.ndarray

    @classmethod
    def of(cls, patterns: Mapping[str, Pattern]) -> "Tied":
        """Return the layout of fields with these patterns."""
        groups, frozen, sources = (
            np.concatenate([getattr(each, name).ravel() for each in patterns.values()])
            for name in ("groups", "frozen", "sources")
        )
        classes = np.unique(np.where(groups == UNTIED, -1 - np.arange(len(groups)), groups), return_inverse=True)[1]
        order = np.lexsort((~sources, classes))
        leaders = order[np.searchsorted(classes[order], classes)]
        return cls({path: each.groups.shape for path, each in patterns.items()}, classes, leaders, frozen)

    @property
    def sizes(self) -> np.ndarray:
        """The size of each entry's class."""
        return np.bincount(self.classes)[self.classes]

    def flat(self, fields: Mapping[str, Array]) -> Array:
        """Lay fields end to end."""
        return jnp.concatenate([jnp.broadcast_to(fields[path], shape).ravel() for path, shape in self.shapes.items()])

    def split(self, values: Values) -> dict[str, Values]:
        """Undo `flat`."""
        ends: list[int] = list(itertools.accumulate(map(math.prod, self.shapes.values())))
        bounds = zip(self.shapes.items(), [0, *ends], ends, strict=False)
        return {path: values[start:stop].reshape(shape) for (path, shape), start, stop in bounds}

    def total(self, values: Array) -> Array:
        """Give each entry the sum over its class."""
        return jax.ops.segment_sum(values, self.classes, self.classes.max() + 1)[self.classes]

    def merged(self, values: Array, pinned: Array) -> Array:
        """Give each class one value: that of a frozen entry, or else of one on a boundary, or else the mean."""
        first = values[self.leaders]
        mean = first + self.total(jnp.where(pinned | pinned[self.leaders], 0, values - first)) / self.sizes
        at_edge = jax.ops.segment_min(jnp.where(pinned, values, jnp.inf), self.classes, self.classes.max() + 1)
        return jnp.where(self.frozen, first, jnp.where(self.total(1 * pinned) > 0, at_edge[self.classes], mean))

    def rows(self) -> np.ndarray:
        """Number the distribution that each entry of tables belongs to."""
        widths = np.concatenate([np.full(np.prod(shape[:-1], dtype=int), shape[-1]) for shape in self.shapes.values()])
        return np.repeat(np.arange(len(widths)), widths)

    def _overlaps(self, weights: Array) -> Array:
        """Return A diag(weights / sizes) A^T, [R, R], where A counts the entries of each class in each row."""
        rows = self.rows()
        shared, columns = np.unique(self.classes[self.sizes > 1], return_inverse=True)
        counts = np.zeros((rows.max() + 1, len(shared)), weights.dtype)
        np.add.at(counts, (rows[self.sizes > 1], columns), 1)
        by_class = jnp.zeros(self.classes.max() + 1).at[self.classes].set(weights / self.sizes)[shared]
        alone = jax.ops.segment_sum(jnp.where(self.sizes > 1, 0, weights), rows, len(counts))
        return einsum("rc,sc->rs", by_class[None] * counts, jnp.asarray(counts)) + jnp.diag(alone)

    def num_sums(self, counted: Array) -> Array:
        """Return how many of the conditions that rows sum to 1 are independent, on the entries that count."""
        return jnp.linalg.matrix_rank(self._overlaps(1.0 * counted), rtol=1e-5, hermitian=True)

    def balanced(self, probs: Array, free: Array, like_rows: bool) -> Array:
        """Return the tables nearest to `probs * exp(free)`, in relative entropy, that keep the ties and the row sums.

        Each row has a multiplier, and a class is scaled by the mean of those of its entries' rows. Newton's method
        finds them. Where tied rows are alike, scaling each row once is enough.
        """
        rows = self.rows()

        def by_row(values: Array) -> Array:
            return jax.ops.segment_sum(values, rows, rows.max() + 1, indices_are_sorted=True)

        logs = jnp.where(self.frozen, -jnp.inf, safe_log(probs) + free)[self.leaders]
        left = 1 - by_row(jnp.where(self.frozen, probs, 0))

        constants = lax.stop_gradient((logs, left))  # for the search, which is not differentiated

        def scaled(multipliers: Array, logs: Array) -> Array:
            return jnp.exp(logs - self.total(multipliers[rows]) / self.sizes)

        def excess(multipliers: Array, logs: Array, left: Array) -> Array:
            sums = by_row(scaled(multipliers, logs))
            return jnp.where((sums == 0) | (abs(left) < 4 * limits().eps), 0, safe_log(sums) - jnp.log(left))

        def solver(multipliers: Array) -> Array:
            weights = scaled(multipliers, constants[0])
            roots = jnp.sqrt(by_row(weights))
            units = safe_divide(1.0 * (roots > 0), roots)
            overlaps = self._overlaps(weights) * units[:, None] * units[None]
            return units[:, None] * pseudo_inverse(overlaps, 16 * limits().eps) * roots[None]

        def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            errors = excess(state[0], *constants)
            step = einsum("rs,s->r", solver(state[0]), errors)
            step *= jnp.minimum(1, (2 + abs(errors).max()) / abs(step).max())
            return state[0] + step, abs(errors).max(), state[2] + 1

        top = jax.ops.segment_max(constants[0], rows, rows.max() + 1, indices_are_sorted=True)
        multipliers = jnp.where(top > -jnp.inf, top, 0)
        if like_rows:
            multipliers += excess(multipliers, logs, left)
        else:
            first = (multipliers, jnp.ones(()), jnp.int32(0))
            multipliers = control.while_loop(
                lambda state: (state[1] > 8 * limits().eps) & (state[2] < MAX_ROUNDS), improve, first
            )[0]
            inverse = solver(multipliers)
            for _ in range(2):  # each step from the solution makes one more derivative exact
                multipliers += einsum("rs,s->r", inverse, excess(multipliers, logs, left))
        values = jnp.where(
            self.frozen, probs, jnp.where(abs(left[rows]) < 4 * limits().eps, 0, scaled(multipliers, logs))
        )
        return jnp.where(abs(by_row(values) - 1)[rows] < 1e-4, values[self.leaders], jnp.nan)
