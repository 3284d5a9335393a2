"""Draw the moment at which a path entered an exactly timed state."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm import control
from jhmm.data.containers import Steps
from jhmm.models.base import Generative
from jhmm.numerics import limits
from jhmm.struct import Tree
from jhmm.transitions.base import Transition, by_column
from jhmm.transitions.continuous import Continuous, without_exact


def _is_exact(transition: Transition) -> np.ndarray:
    return np.isin(np.arange(transition.num_states), transition.exact if isinstance(transition, Continuous) else ())


def at_entries(key: Array, model: Generative, states: Tree, steps: Steps) -> Steps:
    """Bring each step of one sequence that first finds an exact state forward to a draw of the moment of entry.

    Such a state d is never left, so exp(Q s)[i, d] is the distribution function of that moment. Bisection inverts it.
    """
    if (plain := without_exact(model)) is model or steps.intervals is None or not len(steps.times):
        return steps
    is_exact = np.concatenate([_is_exact(part) for _, part in model.walk() if isinstance(part, Transition)])
    path = jnp.ravel_multi_index(jax.tree.leaves(states), model.view.shape, mode="clip")
    before, operator, intervals = jnp.append(path[:1], path[:-1]), plain.dynamics().transition, steps.intervals

    def log_entered(elapsed: Array) -> Array:
        inputs = by_column(steps.replace(intervals=intervals.replace(elapsed=elapsed)))
        return jnp.take_along_axis(operator.rows(before, inputs), path[None], 0)[0]

    def halve(_: Array, bounds: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (bounds[0] + bounds[1]) / 2
        is_early = log_entered(middle) < level
        return jnp.where(is_early, middle, bounds[0]), jnp.where(is_early, bounds[1], middle)

    longest = jnp.asarray(intervals.elapsed)
    level = log_entered(longest) + jnp.log(jax.random.uniform(jax.random.fold_in(key, 1), path.shape))
    elapsed = control.fori_loop(0, limits().nmant + 10, halve, (jnp.zeros_like(longest), longest))[1]
    enters = jnp.asarray(is_exact)[path] & (path != before)
    return steps.replace(
        times=jnp.where(enters[:, None], jnp.roll(steps.times, 1, 0).at[:, -1].add(elapsed), steps.times),
        intervals=intervals.replace(elapsed=jnp.where(enters, elapsed, longest)),
    )
