"""Put rows of data in a model's own terms: the columns that it reads, as the numbers that it knows them by."""

import functools
import operator
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jhmm.data.arrays import Place
from jhmm.data.containers import Steps
from jhmm.data.covariates import fill_unread, may_have_gaps
from jhmm.data.levels import Numbers
from jhmm.emissions.base import Emission, encode_steps, one_array
from jhmm.emissions.independent import Channels, split_channels
from jhmm.emissions.walking import each_family
from jhmm.emissions.wrapper import Wrapper
from jhmm.initials.base import Initial
from jhmm.initials.stationary import Stationary
from jhmm.models.base import Model
from jhmm.models.mixture import Mixture
from jhmm.models.timing import lacks_intervals, with_intervals
from jhmm.numerics import namespace
from jhmm.parameters.linear import ReadsCovariates, covariate_readers
from jhmm.parameters.part import by_name
from jhmm.parameters.rules import within
from jhmm.transitions.base import Transition
from jhmm.transitions.continuous import Continuous

Reader = tuple[str, ReadsCovariates, Numbers]
"""The path of a part that reads covariates, the part, and the rows at which it does, [n]."""


def _has_response(emission: Emission, steps: Steps) -> Numbers:
    responses = jax.tree.leaves(each_family(lambda family, own: one_array(own, type(family)), emission, steps))
    seen = (~namespace(each).isnan(each).all(tuple(range(1, each.ndim))) for each in responses)
    return functools.reduce(operator.or_, seen)


def _regressions(path: str, emission: Emission, steps: Steps, everywhere: Numbers) -> Iterator[Reader]:
    if isinstance(emission, Channels):
        channels = {} if steps.observations is None else split_channels(steps, emission.parts)
        for name, part in by_name(emission.parts).items():
            yield from _regressions(f"{path}.{name}", part, channels.get(name, steps), everywhere)
        return
    parts = dict(emission.walk(path))
    if isinstance(emission, Wrapper):
        inner = f"{path}.{emission.wrapped}"
        yield from _regressions(inner, emission.inner, steps, everywhere)
        parts = {name: part for name, part in parts.items() if within(name, inner) is None}
    for name, part in parts.items():
        if isinstance(part, ReadsCovariates) and part.design:
            yield name, part, everywhere if steps.observations is None else _has_response(emission, steps)


def rows_read(model: Model, steps: Steps, starts: Numbers) -> Iterator[Reader]:
    """Yield each part that reads covariates, with the rows at which it does. `starts` [n] marks first steps.

    No move enters a first step, an initial distribution reads no other, and a regression needs a response. A
    stationary start reads the moves at a first step too. Rates are read at the start of each interval.
    """
    everywhere = np.ones(len(starts), bool)
    yield from _regressions(model.observed, model.observer, steps, everywhere)
    others = [(path, part) for path, part in model.walk() if within(path, model.observed) is None]
    opened = starts & any(isinstance(part, Stationary) for _, part in others)
    ends = namespace(starts).roll(starts, -1) | (np.arange(len(starts)) == len(starts) - 1)
    for path, part in others:
        if not isinstance(part, ReadsCovariates) or part.design is None:
            continue
        if isinstance(part, Transition):
            yield path, part, opened | ~(ends if isinstance(part, Continuous) else starts)
        else:
            yield path, part, starts if isinstance(part, Initial) and not isinstance(model, Mixture) else everywhere


def encode(model: Model, steps: Steps, starts: Callable[[], Numbers], place: Place | None) -> Steps:
    """Return the rows as the model reads them, or the very same object if nothing needs to change.

    Args:
        starts: Gives the rows that begin a sequence, [n]. Only times and gaps in the covariates call for them.
        place: Names a row, to refuse an unseen symbol or level. Without it, such a row gives NaN results.
    """
    readers = [] if steps.covariates is None else covariate_readers(model)
    steps = encode_steps(model.observer, readers, steps, place)
    if steps.times is not None and lacks_intervals(model, steps):
        steps = with_intervals(model, steps, starts())
    if not readers or not may_have_gaps(steps.covariates):
        return steps
    reads = [(part.design and part.design.columns, rows) for _, part, rows in rows_read(model, steps, starts())]
    return steps.replace(covariates=fill_unread(steps.covariates, reads))


def is_encoded(model: Model, steps: Steps) -> bool:
    """Return whether `encode` is sure to leave data like these as they are. Only their shapes are read."""
    if (steps.covariates is not None and covariate_readers(model)) or lacks_intervals(model, steps):
        return False
    empty = jax.tree.map(lambda values: np.empty((0, *values.shape[1:]), values.dtype), steps.observations)
    return model.observer.encode(empty, None) is empty
