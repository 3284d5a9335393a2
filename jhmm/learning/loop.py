"""The one training loop."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm import control
from jhmm.engine import compiled, mapped, repeat
from jhmm.extras import import_extra
from jhmm.learning.acceleration import momentum
from jhmm.learning.convergence import cannot_win, has_converged, rounding
from jhmm.learning.outcome import Status
from jhmm.numerics import any_mapped, float_dtype, is_traced, namespace, to_device
from jhmm.struct import Tree

RESTARTS = "restarts"


class Evaluation(NamedTuple):
    """What a trainer finds out about a point."""

    objective: Array
    log_likelihood: Array
    collapsed: Array
    may_stop: Array  # false where the slope shows that a flat stretch of the objective is no optimum
    unbounded: Array | np.bool_ = np.False_


class Iteration(NamedTuple):
    """What one step of a trainer gives."""

    evaluation: Evaluation  # of the point that it was given
    following: Tree  # the next point
    is_unbounded: Callable[[], Array] | None = None  # a costly test of the given point, made only where a run stops


Advance = Callable[[Tree, Tree], Iteration]
"""A `jax.tree_util.Partial` that takes one step, given the data and a point."""


class Run(NamedTuple):
    """A training run so far. `point` is the last one with a finite objective, or else the start."""

    point: Tree
    evaluation: Evaluation
    history: Array
    num_steps: Array
    status: Array


class Acceleration(NamedTuple):
    """How a trainer's steps are accelerated."""

    extrapolate: Callable[[Tree, Tree, Tree, Array], Tree]  # a `Partial` from (data, new, old, momentum) to a point
    plain_steps: Array | int  # that come first


class Stopping(NamedTuple):
    """What decides, beside `tol`, when the runs on one problem stop."""

    size: Array  # the number of observations
    slack: Array | float = np.inf  # a run fails once it lies this much per observation below its peak
    rival: Array | float = -np.inf  # the objective that restarts are to beat


class _State(NamedTuple):
    run: Run
    proposal: Tree
    going: Array
    plain: Tree = None  # the next point without acceleration
    streak: Tree = None  # the steps since an extrapolation was last rejected


def _is_unfinished(run: Run) -> Array:
    return (run.status == Status.OUT_OF_STEPS.value) & (run.num_steps < run.history.shape[-1] - 1)


def _record(
    state: _State, evaluation: Evaluation, proposal: Tree, tol: Array, stopping: Stopping, *, monotone: bool
) -> _State:
    """Return the state once its proposal has been evaluated. A run that was not going stays as it is."""
    before, count, objective, size = state.run, state.run.num_steps + 1, evaluation.objective, stopping.size
    history = lax.dynamic_update_index_in_dim(before.history, objective, count, 0, allow_negative_indices=False)
    converged = has_converged(history, count, objective, tol, size, monotone) & (
        evaluation.may_stop | evaluation.collapsed
    )
    noise, peak = 64 * rounding(objective, size), jnp.where(history > -jnp.inf, history, -jnp.inf).max()
    is_checked = jnp.isfinite(stopping.slack) & ~before.evaluation.collapsed
    converged &= ~(is_checked & (objective < before.evaluation.objective - noise))
    has_fallen = is_checked & (objective < peak - noise - stopping.slack * size)
    is_sound = jnp.isfinite(objective) & (size > 0) & ~has_fallen
    status = jnp.where(
        is_sound, jnp.where(converged, Status.CONVERGED.value, Status.OUT_OF_STEPS.value), Status.FAILED.value
    )
    run = _select(
        state.going & (is_sound | (count == 0)), Run(state.proposal, evaluation, history, count, before.status), before
    )
    run = run._replace(status=jnp.where(state.going, status.astype(jnp.int32), before.status))
    return state._replace(run=run, proposal=_select(state.going, proposal, state.proposal), going=_is_unfinished(run))


def _record_accelerated(
    state: _State,
    evaluation: Evaluation,
    proposal: Tree,
    tol: Array,
    own: tuple[Tree, Stopping],
    acceleration: Acceleration,
) -> _State:
    """As `_record`, and extrapolate the next proposal. One that lowered the objective does not count as a step."""
    data, stopping = own
    least = state.run.evaluation.objective - rounding(evaluation.objective, stopping.size) / 2
    accepted = state.going & ((state.streak <= 1) | (evaluation.objective >= least))
    after = _record(state._replace(going=accepted), evaluation, proposal, tol, stopping, monotone=True)
    streak = jnp.where(accepted & ~evaluation.collapsed, state.streak + 1, 0)
    streak = jnp.where(after.run.num_steps < acceleration.plain_steps, 0, streak)
    plain = _select(accepted, proposal, state.plain)
    further = acceleration.extrapolate(data, plain, state.plain, momentum(streak))
    return after._replace(proposal=_select(streak > 1, further, plain), plain=plain, streak=streak)


def _select(flag: Array, new: Tree, old: Tree) -> Tree:
    return jax.tree.map(lambda new, old: jnp.where(flag, new, old), new, old)


def _tested(run: Run, stops: Array, test: Callable[[], Array]) -> Run:
    """Return a run that, if it stops here, knows whether it is unbounded."""
    found = control.cond(any_mapped(stops), test, lambda: jnp.array(False))
    return run._replace(evaluation=run.evaluation._replace(unbounded=run.evaluation.unbounded | found & stops))


def _keeps_going(run: Run, stopping: Stopping) -> Array:
    """Return whether a restart may yet be the best. One that was abandoned goes on if the leader then collapses."""
    objective, collapsed = run.evaluation.objective, run.evaluation.collapsed
    own = jnp.where((run.status != Status.FAILED.value) & ~collapsed, objective, -jnp.inf)
    best = jnp.maximum(lax.pmax(own, RESTARTS), stopping.rival)
    return ~cannot_win(run.history, run.num_steps, objective, best, stopping.size) & ~(collapsed & (run.num_steps >= 4))


def _step(problem: Tree, state: _State, *, monotone: bool, axes: tuple[str, ...]) -> tuple[_State, Array]:
    advance, tol, acceleration, own = problem

    def step(own: tuple[Tree, Stopping], state: _State) -> _State:
        data, stopping = own
        evaluation, proposal, test = advance(data, state.proposal)
        if acceleration is None:
            after = _record(state, evaluation, proposal, tol, stopping, monotone=monotone)
        else:
            after = _record_accelerated(state, evaluation, proposal, tol, own, acceleration)
        if RESTARTS in axes:
            after = after._replace(going=after.going & _keeps_going(after.run, stopping))
        return after._replace(run=_tested(after.run, state.going & ~after.going, test)) if test else after

    for axis in reversed(axes):
        step = mapped(step, (None if axis == RESTARTS else 0, 0), axis)
    state = step(own, state)
    return state, state.going.any()


def first_run(start: Tree, max_steps: int, shape: tuple[int, ...]) -> Run:
    """Return runs, with leading axes of this shape, that have not yet looked at their start."""

    def full(value: float, dtype: Tree, *more: int) -> Tree:
        return np.full((*shape, *more), value, dtype)

    nan, false = full(np.nan, float_dtype()), full(False, bool)
    history, status = full(np.nan, float_dtype(), max_steps + 1), full(Status.OUT_OF_STEPS, np.int32)
    return Run(start, Evaluation(nan, nan, false, false, false), history, full(-1, np.int32), status)


def _first_state(start: Tree, max_steps: int, num_axes: int, is_accelerated: bool = False) -> _State:
    shape = jax.tree.leaves(start)[0].shape[:num_axes] if num_axes else ()
    accelerated = (start, np.zeros(shape, np.int32)) if is_accelerated else ()
    return _State(first_run(start, max_steps, shape), start, cast(Array, np.ones(shape, bool)), *accelerated)


def _as_stopping(size: Array | Stopping) -> Stopping:
    stopping = size if isinstance(size, Stopping) else Stopping(size)
    shape = np.shape(stopping.size)
    return Stopping(
        stopping.size,
        *(namespace(each).broadcast_to(namespace(each).asarray(each, float_dtype()), shape) for each in stopping[1:]),
    )


def final_status(status: Tree, evaluation: Evaluation) -> Tree:
    """Return the status of a run that ended at a point with this evaluation."""
    xp = namespace(status, evaluation)
    status, collapsed, unbounded = map(xp.asarray, (status, evaluation.collapsed, evaluation.unbounded))
    status = xp.where(unbounded & (status <= Status.OUT_OF_STEPS.value), np.int32(Status.UNBOUNDED), status)
    return xp.where(collapsed & (status != Status.FAILED.value), np.int32(Status.COLLAPSED), status)


def _finished(run: Run) -> Run:
    return run._replace(status=to_device(final_status(run.status, run.evaluation)))


@contextlib.contextmanager
def _progress_bar(max_steps: int, shown: bool, stays: bool = True) -> Iterator[Callable[[_State], None] | None]:
    if not shown:
        yield None
        return
    with import_extra("tqdm.auto", "progress").tqdm(total=max_steps, unit="step", leave=stays) as bar:

        def report(state: _State) -> None:
            steps, objectives = jax.device_get((state.run.num_steps, state.run.evaluation.objective))
            bar.set_postfix(objective=f"{np.fmax.reduce(objectives, None):.6g}", refresh=False)
            bar.update(int(np.max(steps)) - bar.n)

        yield report


def train(
    advance: Advance,
    data: Tree,
    start: Tree,
    size: Array | Stopping,
    max_steps: int,
    tol: float | Array,
    *,
    monotone: bool = True,
    axes: tuple[str, ...] = (),
    acceleration: Acceleration | None = None,
    taken: int = 0,
    progress: bool = False,
) -> Run:
    """Repeat `advance` until the gain per observation is below `tol`.

    Args:
        size: The number of observations, alone or with the other grounds for stopping.
        monotone: Whether a step never lowers the objective.
        axes: The names of leading axes of `start`. Along `RESTARTS`, those that cannot win do not keep the loop
            going. Along any other, `data` and `size` are mapped too.
        taken: The steps that earlier runs of the same job have taken.
    """
    problem = (advance, tol, acceleration, (data, _as_stopping(size)))
    state = _first_state(start, max_steps, len(axes), acceleration is not None)
    with _progress_bar(max_steps, progress and not is_traced(problem, start), not taken) as report:
        return _finished(repeat(_step, problem, state, report, taken, monotone=monotone, axes=axes).run)


_record_alone = compiled(_record)


def train_on_host(
    advance: Callable[[Tree], tuple[Evaluation, Tree]],
    start: Tree,
    size: Array | Stopping,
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
            state = _record_alone(state, *advance(state.proposal), tol, _as_stopping(size), monotone=monotone)
            if report is not None:
                report(state)
    return _finished(state.run)
