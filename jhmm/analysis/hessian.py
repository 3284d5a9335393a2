"""The curvature of an objective at its maximum, split into the directions that it pins down and the rest.

A trainer stops short of the top. There a ridge still looks curved, and a probability on its way to 0 looks like
any other. Newton steps from that point tell these apart: a ridge becomes flat, and the probability runs on.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm import control
from jhmm.numerics import diagonal, einsum, limits

LEAST_INFORMATION = 0.01  # in a coordinate of `unconstrain`: a standard error of 10, or a hundredth of an event
MAX_PASSES = 25


class Peak(NamedTuple):
    """The top. A function with the slope j has the variance `sum((j @ trusted) ** 2)` there."""

    point: Array  # [P]
    trusted: Array  # [P, P], a direction a column, each of one standard error
    doubtful: Array  # [P, P], likewise for flat and upturned directions, whose true errors are larger still
    held: Array  # [P], the coordinates that say nothing: on a boundary, or of no effect

    def variances(self, slopes: Array) -> tuple[Array, Array]:
        """Return the variances of functions with slopes [..., P], and whether the data pin each one down."""
        variances, doubts = (
            jnp.sum(einsum("...p,pv->...v", slopes, each) ** 2, -1) for each in (self.trusted, self.doubtful)
        )
        return variances, doubts + einsum("...p,p->...", slopes**2, self.held / LEAST_INFORMATION) < 0.1 * variances


class _Search(NamedTuple):
    peak: Peak
    value: Array
    first_value: Array
    step: Array
    settled: Array
    passes: Array


def _derivatives(objective: Callable[[Array], Array], point: Array, width: int) -> tuple[Array, Array, Array]:
    """Return the value, the gradient and minus the Hessian, of which `width` rows are taken at a time."""
    size = len(point)
    count = -(-size // width)
    width = -(-size // count)

    def along(direction: Array) -> tuple[tuple[Array, Array], Array]:
        primals, (_, row) = jax.jvp(jax.value_and_grad(objective), (point,), (direction,))
        return primals, row

    directions = jnp.eye(count * width, size).reshape(count, width, size)
    (values, slopes), rows = control.map_rows(jax.vmap(along, out_axes=(None, 0)), directions)
    hessian = rows.reshape(-1, size)[:size]
    return values[0], slopes[0], -(hessian + hessian.T) / 2


def _survey(point: Array, slope: Array, information: Array, usable: Array, size: Array) -> tuple[Peak, Array, Array]:
    """Return the point as a peak, Newton's step from it, and whether that step is too short to change the picture."""
    sizes = jnp.maximum(abs(diagonal(information)), abs(slope))
    active = usable & (sizes > jnp.maximum(LEAST_INFORMATION, 8 * limits().eps * size))
    flat = limits().eps ** 0.6  # an eigenvalue, with the diagonal scaled to 1, that rounding could explain
    units = jnp.where(active, lax.rsqrt(sizes), 0)
    scaled = information * units[:, None] * units[None]
    curvatures, vectors = jnp.linalg.eigh(jnp.where(active[:, None] & active[None], scaled, jnp.eye(len(point))))
    directions = units[:, None] * vectors

    # Where the surface does not bend down, only a real slope is followed, which shows that this is no top.
    slopes = einsum("p,pv->v", jnp.where(active, slope, 0), directions)
    lengths = jnp.where((curvatures > flat) | (abs(slopes) > 0.3), slopes / jnp.maximum(abs(curvatures), flat), 0)
    step = einsum("pv,v->p", directions, lengths)
    least = jnp.where(abs(curvatures) > flat, abs(curvatures), 1).min()

    sound = (curvatures > flat) & (abs(lengths) * abs(directions).max(0) < 0.01)
    trusted = directions * jnp.where(sound, lax.rsqrt(curvatures), 0)[None]
    doubtful = directions * jnp.where(sound, 0, lax.rsqrt(jnp.maximum(abs(curvatures), 1e-6)))[None]
    return Peak(point, trusted, doubtful, ~active), step, abs(step).max() < jnp.maximum(1e-3 * least, flat)


def _most_gain(size: Array) -> Array:
    """Half a nat is one standard error. Fits to long data stop further away in those terms, yet nearer in value."""
    return jnp.maximum(0.5, 1e-4 * size)


def peak_at(slope: Array, information: Array, usable: Array, size: Array) -> tuple[Peak, Array]:
    """As `find_peak`, for a zero that Newton's method has already brought to the top, given the derivatives there."""
    peak, step, _ = _survey(jnp.zeros_like(slope), slope, information, usable, size)
    return peak._replace(held=peak.held & usable), jnp.sum(step * slope) / 2 <= _most_gain(size)


def find_peak(objective: Callable[[Array], Array], usable: Array, size: Array, width: int) -> tuple[Peak, Array, Array]:
    """Take Newton steps from zero until the curvature is steady.

    Return the peak, whether zero lay close to it, and the objective at zero.

    Args:
        usable: The coordinates that may move, [P].
        size: The number of observations.
        width: The most rows of the Hessian to compute side by side.
    """
    most_gain = _most_gain(size)

    def going(search: _Search) -> Array:
        return ~search.settled & (search.passes < MAX_PASSES) & (search.value - search.first_value <= most_gain)

    def advance(before: _Search) -> _Search:
        point, first = before.peak.point + before.step, before.passes == 0
        value, slope, information = _derivatives(objective, point, width)
        first_value = jnp.where(first, value, before.first_value)
        peak, step, settled = _survey(point, slope, information, ~before.peak.held, size)
        after = _Search(
            peak, value, first_value, step * jnp.minimum(1, 2 / abs(step).max()), settled, before.passes + 1
        )
        retry = before._replace(step=before.step / 4, passes=after.passes)
        better = first | (value >= before.value - 16 * limits().eps * (abs(before.value) + size))
        return jax.tree.map(lambda new, old: jnp.where(better, new, old), after, retry)

    zero, zeros, square = jnp.zeros(()), jnp.zeros(usable.shape), jnp.zeros(2 * usable.shape)
    start = _Search(Peak(zeros, square, square, ~usable), zero, zero, zeros, jnp.array(False), jnp.int32(0))
    found = control.while_loop(going, advance, start)
    return (
        found.peak._replace(held=found.peak.held & usable),
        found.value - found.first_value <= most_gain,
        found.first_value,
    )
