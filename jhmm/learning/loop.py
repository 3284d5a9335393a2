"""The one training loop, and its test of convergence."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.tree_util import Partial

from jhmm.learning.outcome import Status
from jhmm.learning.pacing import pace
from jhmm.numerics import is_traced, limits

RESTARTS = "restarts"


class Evaluation(NamedTuple):
    """What a trainer finds out about a point."""

    objective: Array
    log_likelihood: Array
    collapsed: Array
    may_stop: Array  # false where the slope shows that a flat stretch of the objective is no optimum


class Run(NamedTuple):
    """A training run so far. `point` is the last one with a finite objective, or else the start."""

    point: Any
    evaluation: Evaluation
    history: Array
    num_steps: Array
    status: Array


def _has_settled(history: Array, step: Array, least_gain: Array, size: Array, monotone: bool) -> Array:
    """Return whether recent steps gained less than `least_gain` each.

    Where that is below the objective's rounding, one step cannot show it, so the gain is taken over a
    window: long enough to rise above the rounding, but short while progress has been quick.
    """
    rounding = 2 * limits().eps * jnp.maximum(abs(history[step]), size)
    window = jnp.clip(jnp.ceil(rounding / abs(least_gain)), 1, 4 + step // 4).astype(jnp.int32)
    if monotone:
        return (step >= window) & (history[step] - history[step - window] < window * least_gain)
    window = jnp.maximum(window, 10)
    recent = jnp.where(jnp.arange(len(history)) >= step - window, history, jnp.nan)
    return (step >= window) & (
        jnp.nanmax(recent) - jnp.nanmin(recent) < window * least_gain + (least_gain > 0) * rounding
    )


@functools.partial(jax.jit, static_argnums=5)
def _record(before: Run, point: Any, evaluation: Evaluation, least_gain: Array, size: Array, monotone: bool) -> Run:
    count = before.num_steps + 1
    history = before.history.at[count].set(evaluation.objective)
    settled = _has_settled(history, count, least_gain, size, monotone) & evaluation.may_stop
    run = Run(point, evaluation, history, count, jnp.where(settled, Status.CONVERGED.value, Status.OUT_OF_STEPS.value))
    finite = jnp.isfinite(evaluation.objective) & (size > 0)
    run = jax.tree.map(lambda new, old: jnp.where(finite | (count == 0), new, old), run, before)
    return run._replace(status=jnp.where(finite, run.status, Status.FAILED.value).astype(jnp.int32))


def _is_outrun(run: Run, size: Array) -> Array:
    """Return whether a restart is slow, and at its present pace would not catch the best of its rivals."""
    objective, step = run.evaluation.objective, run.num_steps
    sound = (step >= 0) & (run.status != Status.FAILED) & ~run.evaluation.collapsed
    best = lax.pmax(jnp.where(sound, objective, -jnp.inf), RESTARTS)
    rounding = 16 * limits().eps * jnp.maximum(abs(objective), size)
    rate = jnp.maximum(objective - run.history[step - 10], 0) / 10
    return (step >= 10) & (rate < 1e-5 * size) & (objective + rate * (len(run.history) - step) < best - rounding)


class _State(NamedTuple):
    run: Run
    proposal: Any
    going: Array


class _Problem(NamedTuple):
    advance: Any
    least_gain: Array
    size: Array


def _mapped(function: Callable[..., Any], axes: tuple[str, ...]) -> Callable[..., Any]:
    """Map a function of (problem, state). Restarts share their problem."""
    for axis in reversed(axes):
        function = jax.vmap(function, (None if axis == RESTARTS else 0, 0), axis_name=axis)
    return function


@functools.partial(jax.jit, static_argnums=(1, 2))
def _begin(starts: Any, max_steps: int, axes: tuple[str, ...]) -> _State:
    def begin(_: None, start: Any) -> _State:
        start = jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), start)  # or a second spell retraces
        nan = jnp.full((), jnp.nan, float)
        unknown = Evaluation(nan, nan, jnp.array(False), jnp.array(False))
        run = Run(
            start, unknown, jnp.full(max_steps + 1, jnp.nan, float), jnp.int32(-1), jnp.int32(Status.OUT_OF_STEPS)
        )
        return _State(run, start, jnp.array(True))

    return _mapped(begin, axes)(None, starts)


def _is_unfinished(run: Run) -> Array:
    return (run.status == Status.OUT_OF_STEPS) & (run.num_steps < len(run.history) - 1)


def _step(problem: _Problem, monotone: bool, state: _State) -> _State:
    evaluation, proposal = problem.advance(state.proposal)
    run = _record(state.run, state.proposal, evaluation, problem.least_gain, problem.size, monotone)
    return _State(run, proposal, _is_unfinished(run))


@functools.partial(jax.jit, static_argnums=(1, 2))
def _resume(problem: _Problem, monotone: bool, axes: tuple[str, ...], state: _State, turns: Array) -> _State:
    """Take at most so many steps. The result does not depend on how the steps are split between calls."""

    def step(problem: _Problem, state: _State) -> _State:
        new = _step(problem, monotone, state)
        if axes:
            new = jax.tree.map(lambda new, old: jnp.where(state.going, new, old), new, state)
        # A restart that was outrun goes on if the leader then collapses.
        return (
            new._replace(going=_is_unfinished(new.run) & ~_is_outrun(new.run, problem.size))
            if RESTARTS in axes
            else new
        )

    def turn(carry: tuple[Array, _State]) -> tuple[Array, _State]:
        return carry[0] - 1, _mapped(step, axes)(problem, carry[1])

    return lax.while_loop(lambda carry: (carry[0] > 0) & carry[1].going.any(), turn, (turns, state))[1]


@jax.jit
def _finish(run: Run) -> Run:
    collapsed = run.evaluation.collapsed & (run.status != Status.FAILED)
    return run._replace(status=jnp.where(collapsed, Status.COLLAPSED.value, run.status))


def climb(
    advance: Callable[[Any], tuple[Evaluation, Any]],
    start: Any,
    max_steps: int,
    tol: Any,
    size: Array,
    monotone: bool = True,
    axes: tuple[str, ...] = (),
    progress: bool = False,
    on_host: bool = False,
) -> Run:
    """Repeat `advance`, which evaluates a point and proposes the next, until the gain per observation is below `tol`.

    Outside a transform, `advance` should be a `jax.tree_util.Partial`, so that the loop compiles only once.

    Args:
        size: The number of observations.
        monotone: Whether a step never lowers the objective.
        axes: The names of leading axes of `start`. Along `RESTARTS`, those that cannot win do not keep the loop
            going. Along any other, `advance` and `size` are mapped too.
        on_host: Step in Python, for an `advance` that cannot be traced.
    """
    problem = _Problem(advance if isinstance(advance, Partial) else Partial(advance), tol * size, size)
    state, resume = _begin(start, max_steps, axes), functools.partial(_resume, problem, monotone, axes)
    if on_host:
        return _finish(pace(lambda state, _: _step(problem, monotone, state), state, max_steps, progress).run)
    return _finish(
        (resume(state, 2**31 - 1) if is_traced(problem, state) else pace(resume, state, max_steps, progress)).run
    )
