"""The one training loop, and its test of convergence."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm.learning.outcome import Status
from jhmm.numerics import limits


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


def _is_outrun(run: Run, size: Array, rivals: str) -> Array:
    """Return whether a restart is slow, and at its present pace would not catch the best of its rivals."""
    objective, step = run.evaluation.objective, run.num_steps
    sound = (step >= 0) & (run.status != Status.FAILED) & ~run.evaluation.collapsed
    best = lax.pmax(jnp.where(sound, objective, -jnp.inf), rivals)
    pace = jnp.maximum(objective - run.history[step - 10], 0) / 10
    return (step >= 10) & (pace < 1e-5 * size) & (objective + pace * (len(run.history) - step) < best)


def climb(
    advance: Callable[[Any], tuple[Evaluation, Any]],
    start: Any,
    max_steps: int,
    tol: Any,
    size: Array,
    monotone: bool = True,
    rivals: str | None = None,
    on_host: bool = False,
) -> Run:
    """Repeat `advance`, which evaluates a point and proposes the next, until the gain per observation is below `tol`.

    Args:
        size: The number of observations.
        monotone: Whether a step never lowers the objective.
        rivals: The name of a mapped axis of restarts. Those that cannot win do not keep the loop going.
        on_host: Loop in Python, for an `advance` that cannot be traced.
    """

    def going(carry: tuple[Run, Any]) -> Array:
        run = carry[0]
        unfinished = (run.status == Status.OUT_OF_STEPS) & (run.num_steps < max_steps)
        return unfinished if rivals is None else unfinished & ~_is_outrun(run, size, rivals)

    def step(carry: tuple[Run, Any]) -> tuple[Run, Any]:
        evaluation, proposal = advance(carry[1])
        return _record(*carry, evaluation, tol * size, size, monotone), proposal

    nan = jnp.full((), jnp.nan, float)
    unknown = Evaluation(nan, nan, jnp.array(False), jnp.array(False))
    first = Run(start, unknown, jnp.full(max_steps + 1, jnp.nan, float), jnp.int32(-1), jnp.int32(Status.OUT_OF_STEPS))
    carry = (first, start)
    while on_host and going(carry):
        carry = step(carry)
    run = (carry if on_host else lax.while_loop(going, step, carry))[0]
    collapsed = run.evaluation.collapsed & (run.status != Status.FAILED)
    return run._replace(status=jnp.where(collapsed, Status.COLLAPSED.value, run.status))
