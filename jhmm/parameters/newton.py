"""The one numerical maximiser: Newton steps that never lower the objective, on B independent problems at once."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm import control
from jhmm.numerics import carrying_nan, eigh, einsum, limits, pseudo_inverse, safe_divide
from jhmm.parameters.tables import visited

MAX_STEPS = 60
REACH = 4.0  # the longest step, which shrinks where all trials overshoot
DAMPINGS = (1e-7, 1e-4, 1e-2, 1.0, 1e2)  # tried in turn, from Newton's own step to a short one up the slope
LEAST_ROUNDING = 1e-14  # of a term: in float64, Gamma functions lose more than a bit or two
MOST_DENSE = 128  # unknowns; for more, each step is taken within a Krylov subspace
SUBSPACE = 12

Values = Callable[[Array], Array]
"""A `jax.tree_util.Partial` from points [B, p] to the terms of each problem, [B, n]."""


Expansion = Callable[[Array], tuple[Array, Array]]
"""Like `Values`, but it first gives one number with the first two derivatives of the whole objective."""

_Problem = tuple[Values, Expansion | None, Array]


class _Search(NamedTuple):
    point: Array
    reach: Array
    going: Array
    number: Array


def _shares(sums: Array, total: Array) -> Array:
    """Return sums [B, n] over the total weight of their problems, [B]."""
    return sums * (visited(total) / jnp.where(visited(total), total, 1))[:, None]


def _counted(shares: Array, terms: Array) -> Array:
    # A row on its way to no weight must be free to become impossible.
    return jnp.where(shares > limits().eps ** 2, terms, 0)


def _slopes(values: Values, shares: Array, point: Array) -> tuple[Array, Array]:
    """Return the gradients, [B, p], and the terms."""
    terms, transpose = jax.vjp(lambda point: _counted(shares, values(point)), point)
    return transpose(shares)[0], terms


def _expanded_slopes(expansion: Expansion, total: Array, point: Array) -> tuple[Array, Array]:
    """As `_slopes`."""
    gradient, terms = jax.grad(expansion, has_aux=True)(point)
    return _shares(gradient, total), terms


def _finite(values: Array) -> Array:
    return jnp.where(jnp.isfinite(values), values, 0)


def _hessians(slopes: Callable[[Array], tuple[Array, Array]], point: Array) -> tuple[Array, Array, Array]:
    """Return the gradients, the terms, and minus the Hessians, [B, p, p]. One pass serves a column of every problem."""

    def along(direction: Array) -> tuple[Array, Array, Array]:
        gradient, column, terms = jax.jvp(slopes, (point,), (jnp.broadcast_to(direction, point.shape),), has_aux=True)
        return gradient, terms, -_finite(column)

    return jax.vmap(along, out_axes=(None, None, 2))(jnp.eye(point.shape[1]))


def _in_subspace(slopes: Callable[[Array], tuple[Array, Array]], point: Array) -> tuple[Array, Array, Array, Array]:
    """As `_hessians`, along a basis [B, p, m] that Lanczos' method builds from the gradient, which is returned too."""
    gradient, bend, terms = jax.linearize(slopes, point, has_aux=True)
    probes = np.random.default_rng(0).choice([-1.0, 1.0], (4, *point.shape)).astype(point.dtype)
    units = jax.lax.rsqrt(abs(_finite(jax.vmap(bend)(probes))).mean(0) + abs(gradient) + DAMPINGS[0])

    def extend(carry: tuple[Array, Array], place: Array) -> tuple[tuple[Array, Array], Array]:
        basis, vector = carry
        before = jnp.linalg.norm(vector, axis=1, keepdims=True)
        for _ in range(2):  # once leaves too much rounding
            vector -= einsum("bpm,bm->bp", basis, einsum("bpm,bp->bm", basis, vector))
        length = jnp.linalg.norm(vector, axis=1, keepdims=True)
        vector = jnp.where(length > 64 * limits().eps * before, safe_divide(vector, length), 0)
        bent = -units * _finite(bend(units * vector))
        return (basis.at[..., place].set(vector), bent), bent

    first = jnp.zeros((*point.shape, SUBSPACE)), units * gradient
    (basis, _), bent = control.scan(extend, first, jnp.arange(SUBSPACE))
    return gradient, terms, einsum("bpm,lbp->bml", basis, bent), units[..., None] * basis


def _try_in_turn(gain_of: Callable[[Array], Array], steps: Array, suffices: Callable[[Array], Array]) -> Array:
    """Return the gains of steps [S, B, p], or -inf for all but the first if its gains, [B], suffice."""

    def attempt(state: tuple[Array, Array]) -> tuple[Array, Array]:
        number, gains = state
        chosen = (jnp.arange(len(steps)) == number)[:, None]
        gain = gain_of(jax.lax.dynamic_index_in_dim(steps, number, keepdims=False, allow_negative_indices=False))
        gains = jnp.where(chosen & jnp.isfinite(gain)[None], gain[None], gains)
        return jnp.where(suffices(gains[0]), len(steps), number + 1), gains

    untried = carrying_nan(jnp.full(steps.shape[:2], -jnp.inf), _finite(steps[..., 0]))
    return control.while_loop(lambda state: state[0] < len(steps), attempt, (untried.any() * np.int32(0), untried))[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def ascend(values: Values, expansion: Expansion | None, weights: Array, size: int, rough: bool) -> Array:
    """Return the points [B, size] that maximise `sum(weights * values(points), 1)`, found from zero.

    A change of 1 in any unknown should matter about as much as in any other.

    Args:
        expansion: A cheaper way to the Hessians, if there is one.
        rough: Stop after a short step whose gain shows that little is left.
    """
    total = weights.sum(1)
    shares = _shares(weights, total)
    slopes = functools.partial(_slopes, values, shares)
    if expansion is not None and size <= MOST_DENSE:
        slopes = functools.partial(_expanded_slopes, expansion, total)

    def improve(state: _Search) -> _Search:
        point = state.point
        gradient, terms, hessian, *basis = (_hessians if size <= MOST_DENSE else _in_subspace)(slopes, point)
        curvatures, directions = eigh(hessian)
        directions = einsum("bpm,bmv->bpv", *basis, directions) if basis else directions
        dampings = jnp.array(DAMPINGS)[:, None, None]
        along = einsum("bp,bpv->bv", gradient, directions)[None] / (abs(curvatures)[None] + dampings)
        steps = einsum("sbv,bpv->sbp", along, directions)
        lengths = abs(steps).max(2)
        steps *= jnp.minimum(1, state.reach[None] / lengths)[..., None]
        promised = einsum("sbp,bp->sb", steps, gradient)  # twice the gain of Newton's step on a quadratic
        rounding = max(2 * limits().eps, LEAST_ROUNDING) * (1 + jnp.sum(shares * _counted(shares, abs(terms)), 1))
        is_near = (promised[0] < rounding) & (lengths[0] < jnp.minimum(0.1, state.reach))

        def is_last(gain: Array) -> Array:
            """So near the top, rounding hides the gain. Newton's step is then the best."""
            return is_near if rough else is_near & (gain > -rounding)

        def suffices(gain: Array) -> Array:
            return is_last(gain) | (gain > promised[0] / 4) & (lengths[0] < jnp.minimum(1, state.reach))

        def gain_of(step: Array) -> Array:
            return jnp.sum(shares * _counted(shares, values(point + step) - terms), 1)

        gains = _try_in_turn(gain_of, steps, lambda gain: jnp.all(suffices(gain) | ~state.going))
        gains = jnp.where(suffices(gains[0])[None], gains[:1], gains)  # whatever was tried for other problems' sake
        done = is_last(gains[0])
        best = jnp.where(gains.max(0) > jnp.where(done, -rounding, 0), gains.argmax(0), -1)
        if rough:
            done |= (best == 0) & (lengths[0] < 0.5) & (abs(2 * gains[0] - promised[0]) < promised[0] / 5 + rounding)
        chosen = (jnp.arange(len(DAMPINGS))[:, None] == best[None]) & state.going[None]
        step = jnp.where(chosen[..., None], steps, 0).sum(0)
        rose = gains.max(0) > rounding / 4
        reach = jnp.where(rose, jnp.minimum(2 * state.reach, REACH), jnp.minimum(state.reach, lengths.max(0)) / 4)
        point = carrying_nan(point + step, jnp.where(state.going, gradient.sum(1), 0)[:, None])
        going = state.going & ~done & (rose | (promised.max(0) > 16 * rounding))
        return _Search(point, reach, going, state.number + 1)

    # Every field depends on the weights from the start, so that each enclosing `vmap` rewrites the loop only once.
    going, start = visited(total), carrying_nan(jnp.zeros((1, size)), total[:, None])
    first = _Search(start, jnp.where(going, total.dtype.type(REACH), 0), going, going.any() * np.int32(0))
    return control.while_loop(lambda state: state.going.any() & (state.number < MAX_STEPS), improve, first).point


@ascend.defjvp
def _ascend_slope(size: int, rough: bool, primals: _Problem, tangents: _Problem) -> tuple[Array, Array]:
    """The gradient stays 0 at the top, so by the implicit function theorem that moves by -H^-1 times its change."""
    point = ascend(*primals, size, rough)

    def slopes(values: Values, weights: Array, point: Array) -> tuple[Array, Array]:
        return _slopes(values, _shares(weights, weights.sum(1)), point)

    hessian = _hessians(functools.partial(slopes, *primals[::2]), point)[2]
    change = jax.jvp(lambda values, weights: slopes(values, weights, point)[0], primals[::2], tangents[::2])[1]
    inverse = pseudo_inverse(hessian, 16 * size * limits().eps)
    return point, einsum("bpq,bq->bp", inverse, change)
