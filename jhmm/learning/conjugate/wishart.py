"""The matrix normal inverse Wishart distribution, of which the priors of all Gaussians and regressions are cases.

There are B problems, each with D responses and P inputs. A Gaussian has P = 0, and an inverse gamma is D = 1.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.emissions.least_squares import Residuals
from jhmm.emissions.spread import outer
from jhmm.learning.conjugate.gammas import draw_log_gamma, log_shortfall, shape_divergence
from jhmm.numerics import cholesky, diagonal, einsum, inverse_of_lower, limits
from jhmm.parameters.normal_priors import MatrixNormal


class Values(NamedTuple):
    """The parameters of B regressions."""

    slopes: Array  # [B, D, P]
    intercepts: Array  # [B, D]
    covariances: Array  # [B, D, D]


class Free(NamedTuple):
    """Which parameters are not frozen, and which problems share a covariance."""

    slopes: np.ndarray  # [B, P]
    intercepts: np.ndarray  # [B]
    covariances: np.ndarray  # [B]
    leaders: np.ndarray  # [B], the first problem with the same covariance

    def shared(self, values: Array, more: Array) -> Array:
        """Return the values of each group's leader, plus the group's total of some more."""
        if np.array_equal(self.leaders, np.arange(len(self.leaders))):
            return values + more
        return (values + jax.ops.segment_sum(more, self.leaders, len(more)))[self.leaders]


def _definite(matrices: Array) -> Array:
    """Return symmetric matrices with the diagonal raised by more than rounding can take from an eigenvalue."""
    size = matrices.shape[-1]
    return (matrices + matrices.mT) / 2 * (1 + (size > 1) * (8 + 2 * size) * limits().eps * jnp.eye(size)[None])


def _whitener(matrices: Array) -> Array:
    """Return the lower triangular W for which W^T W is the inverse of each matrix."""
    return inverse_of_lower(cholesky(matrices)) if matrices.size else matrices


def _solved(rows: Array, whitener: Array) -> Array:
    return einsum("bdi,bip->bdp", einsum("bdq,biq->bdi", rows, whitener), whitener)


def _predicted(slopes: Array, inputs: Array) -> Array:
    return einsum("bdp,bp->bd", slopes, inputs)


def _between(first: Array, second: Array, share: Array) -> Array:
    """Return the point a share [B] of the way, measured from the nearer end, as the other may be far off."""
    share, gap = share[:, None], second - first
    return jnp.where(share < 0.5, first + share * gap, second - (1 - share) * gap)


class MatrixNormalWishart(NamedTuple):
    """A covariance S is InverseWishart(`degrees`, `scale`), and the coefficients follow `line` given S."""

    line: MatrixNormal
    degrees: Array  # [B]
    scale: Array  # [B, D, D]

    def after(self, statistics: Residuals, free: Free) -> Self:
        """Return the posterior. Every square is taken about the new coefficients, so that none cancel."""
        (slopes, intercepts, units), scatter, line = statistics.frame.values, statistics.scatter, self.line
        size, count, squares = slopes.shape[2], scatter.count[0], scatter.squares[0]
        inputs, residuals = scatter.mean[0, :, :size], units * scatter.mean[0, :, size:]
        share = count / (line.mean_count + count)
        # The centre of the data and that of the prior are two points, which the line is to pass near.
        weight, run = (line.mean_count * share)[:, None], inputs - line.centre
        miss = intercepts + _predicted(slopes, line.centre) - line.mean + residuals
        precision = _definite(line.precision + squares[:, :size, :size] + outer(weight * run, run))
        pull = einsum("bdq,bqp->bdp", line.slopes - slopes, line.precision) + outer(weight * miss, run)
        change = _solved(pull + units[..., None] * squares[:, size:, :size], _whitener(precision))

        left = scatter.moved(change / units[..., None], jnp.zeros_like(units), units).squares[0, :, size:, size:]
        miss, turn = miss - _predicted(change, run), slopes - line.slopes + change
        left += einsum("bip,bpq,bjq->bij", turn, line.precision, turn) + outer(weight * miss, miss)
        mean = _between(line.mean, intercepts + _predicted(slopes, inputs) + residuals, share)
        line = MatrixNormal(
            line.mean_count + count, _between(line.centre, inputs, share), mean, slopes + change, precision
        )
        return type(self)(line, free.shared(self.degrees, count), _definite(free.shared(self.scale, left)))

    def given(self, values: Values, free: Free) -> "Conditional":
        """Return the distribution of the free parameters, given the values of the others."""
        line, more, squares = self.line, jnp.zeros_like(self.degrees), jnp.zeros_like(self.scale)
        if not (free.slopes.all() and free.intercepts.all()):
            # With its intercept frozen, the prediction at the centre tells of the slopes.
            fixed = ~free.intercepts[:, None]
            known = line._replace(mean_count=jnp.where(free.intercepts, 0, line.mean_count))
            slopes, pinned = jnp.where(free.slopes[:, None], line.slopes, values.slopes), known.mean_count[:, None]
            miss = values.intercepts + _predicted(slopes, line.centre) - line.mean
            pull = einsum("bdq,bqp->bdp", slopes - line.slopes, line.precision) + outer(pinned * miss, line.centre)
            precision = _definite(line.precision + outer(pinned * line.centre, line.centre))
            precision = jnp.where(
                free.slopes[:, None] & free.slopes[..., None], precision, jnp.eye(slopes.shape[2])[None]
            )
            slopes -= _solved(pull * free.slopes[:, None], _whitener(precision))
            more, squares = more + (~free.slopes).sum(1) + fixed[:, 0], known.squares(slopes, values.intercepts)
            centre, mean = jnp.where(fixed, 0, line.centre), jnp.where(fixed, values.intercepts, line.mean)
            line = MatrixNormal(line.mean_count, centre, mean, slopes, precision)
        return Conditional(line, free.shared(self.degrees, more), free.shared(self.scale, squares), values, free)


class Conditional(NamedTuple):
    """As `MatrixNormalWishart`, where the frozen parameters have their `values` for certain."""

    line: MatrixNormal
    degrees: Array
    scale: Array
    values: Values
    free: Free

    def whitener(self) -> Array:
        """Return W, [B, P, P], for which W^T W is the covariance between the inputs' slopes, in units of S."""
        return _whitener(self.line.precision) * self.free.slopes[:, None]

    def variance_at_centre(self) -> Array:
        """Return that of the prediction at the centre, [B], in units of S."""
        return jnp.where(self.free.intercepts, 1 / self.line.mean_count, 0)

    def _covariances(self, divisors: Array) -> Array:
        own = self.scale / divisors[:, None, None]
        return jnp.where(self.free.covariances[:, None, None], own, self.values.covariances)

    def _values(self, slopes: Array, at_centre: Array, covariances: Array) -> Values:
        return Values(slopes, at_centre - _predicted(slopes, self.line.centre), covariances)

    def _halves(self) -> Array:
        """Return the shapes of the D gamma variables that make up the Wishart, [B, D]."""
        return (self.degrees[:, None] - jnp.arange(self.scale.shape[1])[None]) / 2

    def mean(self) -> Values:
        """Return the expected values. A covariance that has none is as in `anchor`."""
        spare = self.degrees - self.scale.shape[1] - 1
        divisors = jnp.where(spare > 0, spare, self.degrees)
        return self._values(self.line.slopes, self.line.mean, self._covariances(divisors))

    def anchor(self) -> tuple[Values, Array]:
        """Return the values with the expected inverse of S, and half of log det S there less its expectation, [B]."""
        halves = self._halves()
        shortfall = log_shortfall(halves) + jnp.log1p(-jnp.arange(halves.shape[1])[None] / self.degrees[:, None])
        values = self._values(self.line.slopes, self.line.mean, self._covariances(self.degrees))
        return values, jnp.where(self.free.covariances, 0.5 * shortfall.sum(1), 0)

    def draw(self, key: Array) -> Values:
        """Return random values, with the covariance by Bartlett's decomposition."""
        (count, size, width), (gamma_key, normal_key) = self.line.slopes.shape, jax.random.split(key)
        noise = jax.random.normal(normal_key, (count, size, size + width + 1))
        below, for_slopes, for_mean = jnp.split(noise, [size, size + width], 2)
        # Without rows, a prior with few degrees has tails that reach beyond any float.
        lengths = jnp.maximum(jnp.exp(0.5 * draw_log_gamma(gamma_key, self._halves())) * 2**0.5, limits().eps)
        bartlett = jnp.tril(below, -1) + lengths[:, None] * jnp.eye(size)[None]
        roots = einsum("bij,bkj->bik", cholesky(self.scale), inverse_of_lower(bartlett))
        roots, covariances = (
            each[self.free.leaders] for each in (roots, _definite(einsum("bij,bkj->bik", roots, roots)))
        )
        if not self.free.covariances.all():
            is_free, frozen = self.free.covariances[:, None, None], self.values.covariances
            roots, covariances = jnp.where(is_free, roots, cholesky(frozen)), jnp.where(is_free, covariances, frozen)
        slopes = self.line.slopes + einsum("bij,bjq,bqp->bip", roots, for_slopes, self.whitener())
        shifts = _predicted(roots, for_mean[..., 0]) * jnp.sqrt(self.variance_at_centre())[:, None]
        return self._values(slopes, self.line.mean + shifts, covariances)

    def divergence(self, prior: "Conditional") -> Array:
        """Return KL(self || prior): that of the covariances, plus the expected one of the coefficients."""
        (_, size, _), free, first = self.line.slopes.shape, self.free, prior.line
        inverse = _whitener(self._covariances(self.degrees))

        def in_units(squares: Array) -> Array:
            return einsum("bij,bjk,bik->b", inverse, squares, inverse)

        shrinking = 2 * jnp.log(diagonal(inverse) * diagonal(cholesky(prior.scale)) / self.degrees[:, None] ** 0.5)
        of_spread = shape_divergence(self._halves(), prior._halves()).sum(1)
        of_spread += 0.5 * (in_units(prior.scale) - prior.degrees * (size + shrinking.sum(1)))
        counted = free.covariances & (free.leaders == np.arange(len(free.leaders)))

        whitener, run = self.whitener(), first.centre - self.line.centre
        count, ratio = free.intercepts * first.mean_count, first.mean_count / self.line.mean_count
        widths = einsum("bip,bpq,biq->b", whitener, first.precision + outer(count[:, None] * run, run), whitener)
        logs = jnp.log(diagonal(_whitener(first.precision)) / diagonal(_whitener(self.line.precision))).sum(1)
        widths += 2 * logs - free.slopes.sum(1) + jnp.where(free.intercepts, ratio - 1 - jnp.log(ratio), 0)
        moved = first._replace(mean_count=count, centre=run).squares(self.line.slopes, self.line.mean)
        return jnp.sum(jnp.where(counted, of_spread, 0) + 0.5 * (size * widths + in_units(moved)))
