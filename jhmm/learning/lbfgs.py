"""L-BFGS for a large problem, whose objective is slow to compile and comes with its gradient.

Optax gives the directions. Its line searches would compile the objective three times, so the search is laid out
along the one training loop instead. Now and then it starts afresh, in units that suit the curvature there.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jhmm import control
from jhmm.engine import compiled
from jhmm.learning.loop import Evaluation, Iteration, Run, train, train_on_host
from jhmm.learning.setup import Plan
from jhmm.numerics import is_traced, limits

MEMORY = 6
STRIDE = 8  # steps in one call, since each call must set up its working memory anew
LEAST_DECREASE, LEAST_FLATTENING = 1e-4, 0.1  # Wolfe's conditions, as shares of the slope that a line begins with
RESCALINGS = (0, 10, 30, 90, 270, 810)  # the lines after which units are chosen anew
RECOVERY = 15  # lines after one of those, in which slow progress is no sign of the optimum

Objective = Callable[[Array], tuple[Array, Array, Array, Callable[[], Array]]]
"""A `Partial` that gives the loss, its gradient, the log-likelihood, and a way to guess the Hessian's diagonal."""


class _Point(NamedTuple):
    position: Array
    loss: Array
    gradient: Array
    log_likelihood: Array


class _Search(NamedTuple):
    """A search along a line from `best`. The step that it is after lies between `shortest` and `longest`."""

    best: _Point
    direction: Array
    slope: Array
    step: Array
    shortest: Array
    longest: Array
    memory: Any
    units: Array  # the scale of each coordinate, as the memory sees it
    num_lines: Array

    def trial(self) -> Array:
        return self.best.position - self.step * self.direction


def _curvature() -> Any:
    import optax  # slow to import, and EM does not need it

    return optax.scale_by_lbfgs(MEMORY)


@functools.partial(compiled, runs=1)
def _begin(start: Array) -> _Search:
    zero, zeros = jnp.zeros((), start.dtype), jnp.zeros_like(start)
    unknown = _Point(start + 0, zero + jnp.nan, zeros, zero)
    return _Search(unknown, zeros, zero, zero, zero, zero, _curvature().init(start), zeros, jnp.int32(0))


def _units(diagonal: Array) -> Array:
    return lax.rsqrt(jnp.where(diagonal > 0, diagonal, 1))


def _cleared(memory: Any, flag: Array) -> Any:
    """Return optax's state, as at its start if the flag is set."""
    return memory._replace(
        count=jnp.where(flag, 0, memory.count), weights_memory=jnp.where(flag, 0, memory.weights_memory)
    )


def _advance(objective: Objective, tol: Array, size: Array, search: _Search) -> Iteration:
    """Try one step. If it meets Wolfe's conditions a new line begins there, and otherwise the bracket narrows."""
    best, step, position = search.best, search.step, search.trial()
    loss, gradient, log_likelihood, diagonal = objective(position)
    slope = -jnp.sum(gradient * search.direction)

    # Near the optimum the loss is lost in its rounding, but the slope still shows whether it fell.
    rounding = 4 * limits().eps * (abs(best.loss) + size)
    fell = loss <= best.loss + LEAST_DECREASE * step * search.slope
    fell |= (loss <= best.loss + rounding) & (slope <= -search.slope)
    closed = search.shortest > 0.99 * search.longest  # which only rounding brings about
    taken = (fell & (closed | (slope >= (1 - LEAST_FLATTENING) * search.slope))) | (step == 0)
    tried = _Point(position, loss, gradient, log_likelihood)
    best = jax.tree.map(lambda new, old: jnp.where(taken, new, old), tried, best)

    ages = search.num_lines - jnp.array(RESCALINGS)
    rescales = taken & jnp.any(ages == 0)
    units = control.cond(rescales, lambda: _units(diagonal()), lambda: search.units)
    memory = _cleared(search.memory, rescales)
    direction, memory = _curvature().update(units * best.gradient, memory, best.position / units)
    direction = jnp.where(taken, units * direction, search.direction)
    gain = jnp.sum(best.gradient * direction)
    direction *= jnp.where(gain < 0, -1, 1)  # rounding can leave the memory with a negative curvature

    shortest = jnp.where(taken, 0, jnp.where(fell, step, search.shortest))
    longest = jnp.where(taken, jnp.inf, jnp.where(fell, search.longest, step))
    step = jnp.where(taken, 1, jnp.where(longest < jnp.inf, shortest + (longest - shortest) / 3, 4 * step))

    # A loss that is small for the size of the data must settle relative to itself too.
    recovering = jnp.any((ages >= 0) & (ages < RECOVERY))
    level = abs(gain) <= jnp.maximum(jnp.where(recovering, 0, 10 * tol * best.loss), limits().eps * rounding)
    level |= best.loss <= rounding  # it is never negative, so with separable labels this is all there is to gain
    evaluation = Evaluation(-best.loss, best.log_likelihood, jnp.array(False), level)
    following = _Search(best, direction, -abs(gain), step, shortest, longest, memory, units, search.num_lines + taken)
    return Iteration(evaluation, following)


@functools.partial(compiled, runs=20, consumes=True)
def _advance_in_place(
    search: _Search, objective: Objective, tol: Array, size: Array, count: Array
) -> tuple[Any, _Search]:
    """Take `count` steps, and return their evaluations, [STRIDE]. Only the last may stop, as only its point is kept."""

    def step(number: Array, carry: tuple[Evaluation, _Search]) -> tuple[Evaluation, _Search]:
        new, search, _ = _advance(objective, tol, size, carry[1])
        new = new._replace(may_stop=new.may_stop & (number == count - 1))
        return jax.tree.map(lambda values, value: values.at[number].set(value), carry[0], new), search

    blank = Evaluation(jnp.zeros(STRIDE), jnp.zeros(STRIDE), *jnp.zeros((3, STRIDE), bool))
    return control.fori_loop(0, count, step, (blank, search))


def minimize(objective: Objective, start: Array, plan: Plan, size: Array) -> Run:
    """Minimise a loss of at least 0, summed over `size` observations. A step is one evaluation of it."""
    search, options = _begin(start), (size, plan.max_steps, plan.tol)
    if is_traced(objective, search, plan, size):
        run = train(Partial(_advance, objective, plan.tol), size, search, *options, monotone=False)
        moved = run.evaluation.objective != -run.point.best.loss
        return run._replace(point=jnp.where(moved, run.point.trial(), run.point.best.position))

    # The loop would hold the memory, a dozen times the size of the problem, several times over. So it stays out here.
    def evaluations() -> Iterator[Evaluation]:
        nonlocal search
        for done in range(0, plan.max_steps + 1, STRIDE):
            count = min(STRIDE, plan.max_steps + 1 - done)
            found, search = _advance_in_place(search, objective, plan.tol, size, count)
            yield from map(Evaluation._make, zip(*(values[:count] for values in jax.device_get(found)), strict=True))

    upcoming = evaluations()
    run = train_on_host(lambda _: (next(upcoming), None), None, *options, monotone=False, progress=plan.progress)
    return run._replace(point=search.best.position)
