"""Give a model in continuous time the interval into each step, also where data continue a sequence."""

import jax
import jax.numpy as jnp
import numpy as np

from jhmm.data.arrays import Columns, Place
from jhmm.data.channels import Channels
from jhmm.data.containers import Steps
from jhmm.data.covariates import names_of, select_covariates
from jhmm.data.levels import Numbers
from jhmm.data.times import Intervals, Moment, between, not_later
from jhmm.engine import Packed
from jhmm.models.base import Model
from jhmm.numerics import is_traced
from jhmm.transitions.continuous import NEEDS_TIMES, Continuous, continuous_parts


def _readers(model: Model) -> list[Continuous]:
    return [part for part in continuous_parts(model) if part.reads_covariates]


def _names_read(readers: list[Continuous]) -> tuple[str, ...] | None:
    """Return the columns that some parts read between them, or None if one reads all by position."""
    if any(part.columns is None for part in readers):
        return None
    return tuple(dict.fromkeys(name for part in readers for name in part.columns or ()))


def _driving(model: Model, covariates: Channels) -> Numbers | Columns | None:
    """Return the covariates that act on rates, as one array [n, P], in an order that depends only on the model."""
    if not (readers := _readers(model)):
        return None
    own = [part.select(covariates) for part in readers]  # which refuses what a part cannot read
    if (present := names_of(covariates)) is None:
        return own[0]
    names = _names_read(readers) or present
    return Columns(select_covariates(covariates, names, None, "Continuous"), names)


def lacks_intervals(model: Model, steps: Steps) -> bool:
    """Return whether a model needs intervals that some steps do not hold yet."""
    return steps.intervals is None and bool(continuous_parts(model))


def with_intervals(model: Model, steps: Steps, starts: Numbers) -> Steps:
    """Return encoded rows with their intervals, given which begin a sequence, [n]."""
    return steps.replace(intervals=Intervals.of(steps.times, starts, _driving(model, steps.covariates)))


def require_times(model: Model, times: Numbers | None) -> None:
    """Refuse to go without times, if a part of the model needs them."""
    if times is None and continuous_parts(model):
        path = next(path for path, part in model.walk() if isinstance(part, Continuous))
        raise ValueError(NEEDS_TIMES.format(f"The model's {path}"))


def no_moment(model: Model) -> Moment | None:
    """Return what stands for the last moment before a sequence has begun."""
    readers = _readers(model)
    size = max([len(_names_read(readers) or ()), *(part.weights.shape[-1] for part in readers)])
    return Moment(jnp.zeros(3), jnp.zeros(size) if readers else None) if continuous_parts(model) else None


def last_moments(packed: Packed) -> Moment:
    """Return where each sequence has got to, with a leading axis [N]."""
    last = packed.take(packed.offsets + packed.lengths - 1)
    return Moment(last.times, last.intervals.following)


def require_continuation(last: Moment, first_times: Numbers, has_begun: Numbers, place: Place) -> None:
    """Refuse concrete times [N, 3] that do not come after the last moments, or a gap in the covariates of those."""
    if is_traced(last, first_times, has_begun):
        return
    last, first_times, has_begun = jax.device_get((last, first_times, has_begun))
    if (stalled := has_begun & np.isnan(between(last.time, first_times))).any():
        number = int(stalled.argmax())
        raise not_later(first_times[number], last.time[number], place((number,)))
    if last.covariates is not None and (gaps := has_begun & np.isnan(last.covariates).any(1)).any():
        raise ValueError(
            f"covariates has a gap at the step before {place((int(gaps.argmax()),))}, but the rates over an interval "
            "depend on the covariates at its start; fill it in."
        )
