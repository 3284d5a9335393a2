"""The one training loop, and its test of convergence."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm import control
from jhmm.engine import compiled, mapped, repeat
from jhmm.extras import import_extra
from jhmm.learning.outcome import Status
from jhmm.numerics import any_mapped, float_dtype, is_traced, limits, namespace, to_device
from jhmm.struct import Tree

RESTARTS = "restarts"


class Evaluation(NamedTuple):
    """What a trainer finds out about a point."""

    objective: Array
    log_likelihood: Array
    collapsed: Array
    may_stop: Array  # false where the slope shows that a flat stretch of the objective is no optimum
    unbounded: Any = np.False_  # for `train`, it may be a function that tells, which is called where a run stops


Advance = Callable[[Tree, Tree], tuple[Evaluation, Tree]]
"""A `jax.tree_util.Partial` from (data, point) to that point's evaluation and the next point."""


class Run(NamedTuple):
    """A training run so far. `point` is the last one with a finite objective, or else the start."""

    point: Tree
    evaluation: Evaluation
    history: Array
    num_steps: Array
    status: Array


class _State(NamedTuple):
    run: Run
    proposal: Tree
    going: Array


def _has_converged(history: Array, step: Array, objective: Array, tol: Array, size: Array, monotone: bool) -> Array:
    """Return whether recent steps gained less than `tol` per observation each.

    Where that is below the objective's rounding, one step cannot show it, so the gain is taken over a
    window: long enough to rise above the rounding, but short while progress has been quick.
    """
    least_gain, rounding = tol * size, 2 * limits().eps * jnp.maximum(abs(objective), size)
    window = jnp.clip(jnp.ceil(rounding / abs(least_gain)), 1, 4 + (step >> 2)).astype(jnp.int32)
    if monotone:
        return (step >= window) & (objective - _entry(history, step - window) < window * least_gain)
    window = jnp.maximum(window, 10)
    recent = jnp.where(jnp.arange(len(history)) >= step - window, history, jnp.nan)
    return (step >= window) & (
        jnp.nanmax(recent) - jnp.nanmin(recent) < window * least_gain + (least_gain > 0) * rounding
    )


def _entry(history: Array, step: Array) -> Array:
    return lax.dynamic_index_in_dim(history, step, keepdims=False, allow_negative_indices=False)


def _is_unfinished(run: Run) -> Array:
    return (run.status == Status.OUT_OF_STEPS.value) & (run.num_steps < run.history.shape[-1] - 1)


def _record(
    state: _State, evaluation: Evaluation, proposal: Tree, tol: Array, size: Array, *, monotone: bool
) -> _State:
    """Return the state once its proposal has been evaluated. A run that was not going stays as it is."""
    before, count, objective = state.run, state.run.num_steps + 1, evaluation.objective
    history = lax.dynamic_update_index_in_dim(before.history, objective, count, 0, allow_negative_indices=False)
    converged = _has_converged(history, count, objective, tol, size, monotone) & evaluation.may_stop
    finite = jnp.isfinite(objective) & (size > 0)
    status = jnp.where(
        finite, jnp.where(converged, Status.CONVERGED.value, Status.OUT_OF_STEPS.value), Status.FAILED.value
    )
    run = _select(
        state.going & (finite | (count == 0)), Run(state.proposal, evaluation, history, count, before.status), before
    )
    run = run._replace(status=jnp.where(state.going, status.astype(jnp.int32), before.status))
    return _State(run, _select(state.going, proposal, state.proposal), _is_unfinished(run))


def _select(flag: Array, new: Tree, old: Tree) -> Tree:
    return jax.tree.map(lambda new, old: jnp.where(flag, new, old), new, old)


def _is_abandoned(run: Run, size: Array) -> Array:
    """Return whether a restart's recent rate of improvement is low, and could not reach the best objective in time."""
    objective, step = run.evaluation.objective, run.num_steps
    sound = (run.status != Status.FAILED.value) & ~run.evaluation.collapsed
    best = lax.pmax(jnp.where(sound, objective, -jnp.inf), RESTARTS)
    rounding = 16 * limits().eps * jnp.maximum(abs(objective), size)
    rate = jnp.maximum(objective - _entry(run.history, step - 10), 0) / 10
    return (step >= 10) & (rate < 1e-5 * size) & (objective + rate * (len(run.history) - step) < best - rounding)


def _tested(run: Run, stops: Array, test: Callable[[], Array]) -> Run:
    """Return a run that, if it stops here, knows whether it is unbounded."""
    found = control.cond(any_mapped(stops), test, lambda: jnp.array(False))
    return run._replace(evaluation=run.evaluation._replace(unbounded=run.evaluation.unbounded | found & stops))


def _step(problem: Tree, state: _State, *, monotone: bool, axes: tuple[str, ...]) -> tuple[_State, Array]:
    advance, tol, own = problem

    def step(own: tuple[Tree, Array], state: _State) -> _State:
        data, size = own
        evaluation, proposal = advance(data, state.proposal)
        test = evaluation.unbounded if callable(evaluation.unbounded) else None
        evaluation = evaluation._replace(unbounded=np.False_) if test else evaluation
        after = _record(state, evaluation, proposal, tol, size, monotone=monotone)
        if RESTARTS in axes:  # an abandoned restart goes on if the leader then collapses
            after = after._replace(going=after.going & ~_is_abandoned(after.run, size))
        return after._replace(run=_tested(after.run, state.going & ~after.going, test)) if test else after

    for axis in reversed(axes):
        step = mapped(step, (None if axis == RESTARTS else 0, 0), axis)
    state = step(own, state)
    return state, state.going.any()


def _first_state(start: Tree, max_steps: int, num_axes: int) -> _State:
    shape = jax.tree.leaves(start)[0].shape[:num_axes] if num_axes else ()

    def full(value: float, dtype: Tree, *more: int) -> Tree:
        return np.full((*shape, *more), value, dtype)

    nan, false = full(np.nan, float_dtype()), full(False, bool)
    history, status = full(np.nan, float_dtype(), max_steps + 1), full(Status.OUT_OF_STEPS, np.int32)
    return _State(
        Run(start, Evaluation(nan, nan, false, false, false), history, full(-1, np.int32), status), start, ~false
    )


def with_troubles(status: Tree, evaluation: Evaluation) -> Tree:
    """Return the status of a run that ended at a point with this evaluation."""
    xp = namespace(status, evaluation)
    status, collapsed, unbounded = map(xp.asarray, (status, evaluation.collapsed, evaluation.unbounded))
    status = xp.where(unbounded & (status <= Status.OUT_OF_STEPS.value), np.int32(Status.UNBOUNDED), status)
    return xp.where(collapsed & (status != Status.FAILED.value), np.int32(Status.COLLAPSED), status)


def _finished(run: Run) -> Run:
    return run._replace(status=to_device(with_troubles(run.status, run.evaluation)))


@contextlib.contextmanager
def _progress_bar(max_steps: int, shown: bool) -> Iterator[Callable[[_State], None] | None]:
    if not shown:
        yield None
        return
    with import_extra("tqdm.auto", "progress").tqdm(total=max_steps, unit="step") as bar:

        def report(state: _State) -> None:
            steps, objectives = jax.device_get((state.run.num_steps, state.run.evaluation.objective))
            bar.set_postfix(objective=f"{np.fmax.reduce(objectives, None):.6g}", refresh=False)
            bar.update(int(np.max(steps)) - bar.n)

        yield report


def train(
    advance: Advance,
    data: Tree,
    start: Tree,
    size: Array,
    max_steps: int,
    tol: float | Array,
    *,
    monotone: bool = True,
    axes: tuple[str, ...] = (),
    progress: bool = False,
) -> Run:
    """Repeat `advance` until the gain per observation is below `tol`.

    Args:
        size: The number of observations.
        monotone: Whether a step never lowers the objective.
        axes: The names of leading axes of `start`. Along `RESTARTS`, those that cannot win do not keep the loop
            going. Along any other, `data` and `size` are mapped too.
    """
    problem, state = (advance, tol, (data, size)), _first_state(start, max_steps, len(axes))
    with _progress_bar(max_steps, progress and not is_traced(problem, start)) as report:
        return _finished(repeat(_step, problem, state, report, monotone=monotone, axes=axes).run)


_record_alone = compiled(_record)


def train_on_host(
    advance: Callable[[Tree], tuple[Evaluation, Tree]],
    start: Tree,
    size: Array,
    max_steps: int,
    tol: float | Array,
    *,
    monotone: bool = True,
    progress: bool = False,
) -> Run:
    """As `train`, for an `advance` of the point alone that cannot be traced."""
    state = _first_state(start, max_steps, 0)
    with _progress_bar(max_steps, progress) as report:
        while state.going:
            state = _record_alone(state, *advance(state.proposal), tol, size, monotone=monotone)
            if report is not None:
                report(state)
    return _finished(state.run)
