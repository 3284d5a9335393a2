"""Weighted least squares from statistics of fixed size, which stay accurate however far the inputs lie from 0."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm.numerics import at_largest, diagonal, einsum, limits, pseudo_inverse, safe_divide, safe_sqrt
from jhmm.parameters.constraints import Scaling
from jhmm.parameters.tables import visited
from jhmm.summaries import Centred, Frame, Pieces


class Scatter(Pieces):
    """For each state, the moments about their own mean of P inputs followed by D standardised residuals."""

    count: Array  # [pieces, K]
    mean: Array  # [pieces, K, P + D]
    squares: Array  # [pieces, K, P + D, P + D]

    @classmethod
    def of(cls, values: Array, weights: Array) -> Self:
        """Return the moments of values [K, P + D, n] with weights [K, n]."""
        count, mean = weights.sum(1), _weighted_mean(values, weights)
        centred = (values - mean[..., None]) * safe_sqrt(weights)[:, None]
        return cls(count[None], mean[None], einsum("kin,kjn->kij", centred, centred)[None])

    def pooled(self) -> Self:
        between = self.of(jnp.moveaxis(self.mean, 0, -1), self.count.T)
        return between.replace_unchecked(squares=between.squares + self.squares.sum(0, keepdims=True))

    def scaled(self, factor: Array) -> Self:
        return self.replace_unchecked(count=factor * self.count, squares=factor * self.squares)

    def moved(self, slopes: Array, shifts: Array, ratios: Array) -> Self:
        """Return the moments once residuals have lost slopes [K, D, P] and shifts [K, D], and are times `ratios`."""
        size, width = slopes.shape[-1], self.mean.shape[-1]
        identity, zero = np.eye(width, dtype=slopes.dtype)[None], slopes.dtype.type(0)
        change = identity - lax.pad(slopes, zero, [(0, 0, 0), (size, 0, 0), (0, width - size, 0)])
        mean = einsum("kij,kj->ki", change, self.mean[0]) - lax.pad(shifts, zero, [(0, 0, 0), (size, 0, 0)])
        squares = einsum("kij,kjl,kml->kim", change, self.squares[0], change)
        # What is left of a square is no less than the rounding of what it was.
        before, after = (diagonal(each) for each in (self.squares[0], squares))
        squares += identity * jnp.maximum(8 * limits().eps * before - after, 0)[:, None]
        factors = lax.pad(jnp.broadcast_to(ratios, shifts.shape), zero + 1, [(0, 0, 0), (size, 0, 0)])
        return self.replace_unchecked(
            mean=(mean * factors)[None], squares=(squares * factors[:, None] * factors[..., None])[None]
        )


def _weighted_mean(values: Array, weights: Array) -> Array:
    """Return [K, F] for values [K, F, n]. It is taken from one of the values, so a constant is its own mean."""
    anchor = at_largest(values, weights[:, None], 2)
    return anchor[..., 0] + einsum("kfn,kn->kf", values - anchor, safe_divide(weights, weights.sum(1, keepdims=True)))


class Residuals(Centred):
    """A `Scatter` whose frame holds the slopes [K, D, P], the intercepts [K, D] and the scales [K, D]."""

    scatter: Scatter

    def about(self, *values: Array) -> Self:
        (slopes, intercepts, scales), (new_slopes, new_intercepts, new_scales) = self.frame.values, values
        changes = (new_slopes - slopes) / scales[..., None], (new_intercepts - intercepts) / scales
        return type(self)(Frame.at(*values), self.scatter.moved(*changes, scales / new_scales))

    def moments(self) -> tuple[Array, Array]:
        """Return the counts, [K, 1], and the summed squares of the residuals about zero, [K, D, D]."""
        size, count = self.frame.pieces[0].shape[-1], self.scatter.count.T
        mean = self.scatter.mean[0, :, size:]
        return count, self.scatter.squares[0, :, size:, size:] + count[..., None] * mean[:, None] * mean[..., None]

    def scaling(self) -> Scaling:
        """Return where the inputs of all states lie."""
        size, pooled = (
            self.frame.pieces[0].shape[-1],
            jax.tree.map(lambda each: each.swapaxes(0, 1), self.scatter).pooled(),
        )
        variances = safe_divide(diagonal(pooled.squares[0, 0]), pooled.count[0])
        return Scaling(pooled.mean[0, 0, :size], safe_sqrt(variances[:size]))


class Solution(NamedTuple):
    """The best change of the coefficients, in the units of the residuals."""

    slopes: Array  # [K, D, P]
    shifts: Array  # [K, D]
    squares: Array  # [K, D, D], of the residuals that are left


def regress(scatter: Scatter, size: int, slopes_move: bool = True, intercepts_move: bool = True) -> Solution:
    """Regress the residuals on the `size` inputs. Directions in which those do not vary keep their weights."""
    count, mean, squares = scatter.count[0], scatter.mean[0], scatter.squares[0]

    def about_zero(squares: Array, mean: Array) -> Array:
        return squares + count[:, None, None] * mean[:, None] * mean[..., None]

    if not intercepts_move:
        squares = about_zero(squares, mean)
    lengths = safe_sqrt(diagonal(squares)[:, :size])
    varies = (lengths > 4 * limits().eps * abs(mean[:, :size]) * jnp.sqrt(count)[:, None]) & visited(count)[:, None]
    units = jnp.where(varies & slopes_move, safe_divide(jnp.ones(()), lengths), 0)
    inverse = pseudo_inverse(squares[:, :size, :size] * units[:, None] * units[..., None], 4 * size * limits().eps)
    slopes = einsum("kdq,kqp->kdp", squares[:, size:, :size] * units[:, None], inverse) * units[:, None]
    shifts = mean[:, size:] - einsum("kdp,kp->kd", slopes, mean[:, :size])
    shifts = jnp.where(visited(count)[:, None] & intercepts_move, shifts, 0)
    left = scatter.moved(slopes, shifts, jnp.ones(()))
    return Solution(slopes, shifts, about_zero(left.squares[0], left.mean[0])[:, size:, size:])


def magnitudes(scatter: Scatter, weights: Array, intercepts: Array) -> Array:
    """Return twice the size of a prediction's terms, [K, D], whose rounding bounds how small a residual gets."""
    size = weights.shape[-1]
    variances = safe_divide(diagonal(scatter.squares[0]), scatter.count[0][:, None])
    inputs = jnp.hypot(scatter.mean[0], jnp.sqrt(variances))[:, :size]
    return lax.stop_gradient(2 * (abs(intercepts) + einsum("kdp,kp->kd", abs(weights), inputs)))


def too_few_rows(counts: Array, num_inputs: int) -> Array:
    """Return whether a state has so few rows, of `counts` [K], that its regression passes through them all."""
    return jnp.any((counts > 0.5) & (counts < num_inputs + 1.5))
