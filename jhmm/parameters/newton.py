"""The numerical M-step: Newton steps that never lower the objective."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jhmm import control
from jhmm.numerics import carrying_nan, eigh, einsum, limits
from jhmm.parameters.tables import visited

MAX_STEPS = 60
REACH = 4.0  # the longest step, which shrinks where all trials overshoot
DAMPINGS = (1e-7, 1e-4, 1e-2, 1.0, 1e2)  # tried side by side, from Newton's own step to a short one up the slope


class _Search(NamedTuple):
    point: Array
    reach: Array
    going: Array
    number: Array


def ascend(terms: Callable[[Any], Array], weights: Array, start: Any) -> Any:
    """Return the pytree that maximises `sum(weights * terms(pytree))`, from `start`.

    A change of 1 in any entry should matter about as much as in any other. Map it for one problem a state.
    """
    flat, unravel = ravel_pytree(start)
    if not flat.size:
        return start
    total = weights.sum()
    shares = jnp.where(visited(total), weights / jnp.where(visited(total), total, 1), 0)

    def counted(point: Array) -> Array:
        # A row on its way to no weight must be free to become impossible.
        return jnp.where(shares > limits().eps ** 2, terms(unravel(point)), 0)

    def slopes(point: Array) -> tuple[Array, tuple[Array, Array]]:
        values, transpose = jax.vjp(counted, point)
        (gradient,) = transpose(shares)
        return gradient, (gradient, values)

    def improve(state: _Search) -> _Search:
        point = state.point
        hessian, (gradient, values) = jax.jacfwd(slopes, has_aux=True)(point)
        curvatures, directions = eigh(-jnp.where(jnp.isfinite(hessian), hessian, 0))
        along = einsum("p,pv->v", gradient, directions)[None] / (abs(curvatures)[None] + jnp.array(DAMPINGS)[:, None])
        steps = einsum("sv,pv->sp", along, directions)
        lengths = abs(steps).max(1)
        steps *= jnp.minimum(1, state.reach / lengths)[:, None]
        gains = jax.vmap(lambda step: jnp.sum(shares * (counted(point + step) - values)))(steps)
        gains = jnp.where(jnp.isfinite(gains), gains, -jnp.inf)

        # So near the top, rounding hides the gain. Newton's step is then the best, and the last.
        promised = einsum("sp,p->s", steps, gradient)
        rounding = 2 * limits().eps * (1 + jnp.sum(shares * abs(values)))
        last = (promised[0] < rounding) & (lengths[0] < jnp.minimum(0.1, state.reach)) & (gains[0] > -rounding)
        step = jnp.where(last, steps[0], jnp.where(gains.max() > 0, steps[gains.argmax()], 0))
        rose = gains.max() > rounding / 4
        reach = jnp.where(rose, jnp.minimum(2 * state.reach, REACH), jnp.minimum(state.reach, lengths.max()) / 4)
        point = carrying_nan(point + step, jnp.where(visited(total), gradient.sum(), 0))
        return _Search(point, reach, ~last & (rose | (promised.max() > 16 * rounding)), state.number + 1)

    # Every field depends on the weights from the start, so that each enclosing `vmap` rewrites the loop only once.
    going = visited(total)
    first = _Search(carrying_nan(flat, total), jnp.where(going, flat.dtype.type(REACH), 0), going, going * np.int32(0))
    return unravel(control.while_loop(lambda state: state.going & (state.number < MAX_STEPS), improve, first).point)
