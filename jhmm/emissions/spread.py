"""How small a Gaussian's spread may get. Every limit is relative to the data, so units never show through."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jhmm import control
from jhmm.data.levels import Numbers
from jhmm.numerics import any_mapped, at_largest, diagonal, is_traced, limits, safe_divide
from jhmm.parameters.checks import require
from jhmm.parameters.tables import visited
from jhmm.summaries import Centred, Frame

MOST_ROUNDING = 0.05  # by which the working precision may move a value, as a share of its scale
FEW_ROWS = 7


class Moments(Centred):
    """Weighted sums of z = (x - mean) / scale. The frame holds each state's own means and scales, [K, D]."""

    count: Array  # [K, D], or [K, 1] where it is the same for every feature
    first: Array  # [K, D]
    second: Array  # [K, D], or [K, D, D] for a full covariance

    def squares_about(self, shift: Array) -> Array:
        """Return the summed squares about a mean moved by `shift`, no smaller than their own rounding."""
        is_full = self.second.ndim > 2
        second = diagonal(self.second) if is_full else self.second
        variances = jnp.maximum(second - shift * (2 * self.first - self.count * shift), 8 * limits().eps * second)
        if not is_full:
            return variances
        squares = self.second - outer(shift, self.first) - outer(self.first - self.count * shift, shift)
        return jnp.where(np.eye(shift.shape[1], dtype=bool)[None], variances[..., None], squares)

    def about(self, *values: Array) -> Self:
        (means, scales), (new_means, new_scales) = self.frame.values, values
        shift, ratio = (new_means - means) / scales, scales / new_scales
        second = self.squares_about(shift)
        second = second * outer(ratio, ratio) if second.ndim > 2 else second * ratio * ratio
        return type(self)(Frame.at(*values), self.count, (self.first - self.count * shift) * ratio, second)

    def with_row(self, x: Array, count: Array) -> Self:
        """Return the moments with one more row for each state, as a prior on the mean amounts to."""
        means, scales = self.frame.values
        z = (x - means) / scales
        square = outer(count * z, z) if self.second.ndim > 2 else count * z * z
        return type(self)(self.frame, self.count + count, self.first + count * z, self.second + square)

    def best_means(self, means: Array, movable: np.ndarray | bool) -> tuple[Array, Array]:
        """Return the best means, or these where they are frozen or have no rows, and the squares about them."""
        (centres, scales), moves = self.frame.values, visited(self.count) & movable
        shift = jnp.where(moves, safe_divide(self.first, self.count), (means - centres) / scales)
        return jnp.where(moves, centres + shift * scales, means), self.squares_about(shift)


def outer(left: Array, right: Array) -> Array:
    """Return the outer products of vectors along the last axis."""
    return left[..., :, None] * right[..., None, :]


class Widths(NamedTuple):
    """Where each state lies and how wide it is, [K, D] in NumPy, to judge rounding by."""

    centres: np.ndarray  # or a regression's intercepts
    scales: np.ndarray
    is_regression: bool = False


def overall_scale(count: Array, means: Array, scales: Array) -> Array:
    """Return the standard deviation of all states together, [1, D]."""
    shares = safe_divide(count, count.sum(0, keepdims=True))
    offsets = means - at_largest(means, count, 0)
    distances = jnp.where(shares > 0, abs(offsets - (shares * offsets).sum(0, keepdims=True)), 0)
    scales = jnp.where(shares > 0, scales, 0)
    unit = jnp.maximum(distances, scales).max(0, keepdims=True)  # keeps the squares in range
    squares = safe_divide(distances, unit) ** 2 + safe_divide(scales, unit) ** 2
    return unit * jnp.sqrt((shares * squares).sum(0, keepdims=True))


def _least_scale(means: Array, overall: Array) -> Array:
    """Return the floor, [K, D]: the spacing of floats at the mean, or near 0 a sliver of the data's spread."""
    return limits().eps * jnp.maximum(abs(means), 0.01 * overall)


def floored(count: Array, means: Array, scales: Array, before: Array) -> Array:
    """Raise scales to the floor, though never above `before`, as that could lower the likelihood."""
    overall = overall_scale(count, means, scales)
    floor = jnp.where((overall == 0) & (means == 0), before, jnp.minimum(_least_scale(means, overall), before))
    return jnp.maximum(scales, floor)


def on_floor(count: Array, means: Array, scales: Array) -> Array:
    """Return whether a visited state has no spread in a feature that does vary over the data."""
    overall = overall_scale(count, means, scales)
    floor = 1.01 * _least_scale(means, overall)
    return jnp.any((count > 0) & (scales <= floor) & (overall > floor))


def _is_spike(x: Array, means: Array, scales: Array, is_wider: Array) -> Array:
    """Judge each state, [K, D], by rows x [1, D, n]. `is_wider` [K, K, D] marks the far wider states around it."""
    z = (x - means[..., None]) / scales[..., None]
    near = abs(z) < 3
    low, high = jnp.where(near, z, 3).min(-1, keepdims=True), jnp.where(near, z, -3).max(-1, keepdims=True)
    masks = near, (abs(z) > 6) & (abs(z) < 60), near[..., 1:] & near[..., :-1]
    inside, around, successive = (mask.sum(-1, dtype=z.dtype) for mask in masks)
    is_covered = jnp.any(is_wider & (inside[None] >= 25), 1)

    # Rounded readings of a steady level repeat too, but have no crowd of other rows around them.
    on_two_values = ~jnp.any(near & (z > low + 0.05) & (z < high - 0.05), -1)
    is_alone = ((high - low)[..., 0] < 0.05) & (around == 0) & (scales.max(0, keepdims=True) > 1e3 * scales)
    repeats = (inside > FEW_ROWS) & (is_alone | on_two_values & is_covered & (10 * around > inside))

    # In one feature, a few rows lie close together somewhere by chance, though not one after another.
    most = FEW_ROWS + jnp.where(3 * successive < inside, jnp.minimum(around / 4, 3 * FEW_ROWS), 0)
    return repeats | (inside > 0) & (inside <= most) & is_covered & (means.shape[1] == 1)


def on_one_value(x: Array | None, means: Array, scales: Array) -> Array:
    """Return whether some state is a spike on one value of x [n, D], or on a chance cluster, though others occur.

    Stray neighbours can hold such a spike just above the floor.
    """
    if x is None:
        return jnp.array(False)
    ratios = scales[None] / scales[:, None]
    is_wider = (ratios > 5) & (abs(means[None] - means[:, None]) < 3 * scales[None])

    def look() -> Array:
        rows = x.reshape(len(x), -1)[: max(256, (1 << 21) // means.size)].T[None]
        return jnp.any(_is_spike(rows, means, scales, is_wider) & (jnp.nanmax(rows, -1) > jnp.nanmin(rows, -1)))

    return control.cond(any_mapped(jnp.any(is_wider | (ratios > 1e3))), look, lambda: jnp.array(False))


def deviations(covariances: ArrayLike) -> np.ndarray:
    """Return the standard deviations, [..., D], of concrete covariances."""
    return np.sqrt(np.asarray(covariances).diagonal(0, -2, -1))


def held_means(means: Numbers, scales: Numbers) -> Numbers:
    """Refuse concrete means that the working precision would move by a good part of their scale."""
    if is_traced(means, scales):
        return means
    ok = np.abs(means.astype(limits().dtype) - means) <= MOST_ROUNDING * scales
    cause = "which float32 cannot hold to within its scale; centre the data, or enable float64 with jax_enable_x64"
    return require(means, ok, "means", cause)
