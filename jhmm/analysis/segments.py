"""Paths as runs of steps, and back."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jhmm.data.arrays import is_number, refuse, to_array
from jhmm.data.ragged import Ragged
from jhmm.data.table import cast_labels
from jhmm.parameters.checks import read_count


class Segment(NamedTuple):
    """The steps from `start` up to but not including `stop`."""

    start: int
    stop: int
    state: int


def read_path(states: Any, name: str) -> np.ndarray:
    """Check a concrete path, [T], with -1 for no state."""
    values = to_array(states, name)
    if values.ndim != 1:
        raise ValueError(f"{name} has shape {values.shape}, but a path is [T]; pass many as a list.")
    path = cast_labels(values)
    refuse(path < -1, values, name, "but must be a state, counted from 0, or -1", lambda index: f"step {index[0]}")
    return path


def holds_many(states: Any) -> bool:
    """Return whether these are the paths of several sequences."""
    return isinstance(states, Ragged) or (isinstance(states, list) and not all(map(is_number, states)))


def _runs(kinds: np.ndarray, begins: np.ndarray) -> list[Segment]:
    starts = np.flatnonzero(begins | (np.diff(kinds, prepend=-2) != 0)).tolist()
    runs = zip(starts, [*starts[1:], len(kinds)], kinds[starts].tolist(), strict=False)
    return [Segment(*run) for run in runs if run[2] >= 0]


def to_segments(states: Any) -> list[Any]:
    """Return a path's runs as `(start, stop, state)`, without those of -1; for many paths, a list of such lists.

    >>> import jhmm
    >>> jhmm.to_segments([0, 0, 1])
    [Segment(start=0, stop=2, state=0), Segment(start=2, stop=3, state=1)]
    """
    if holds_many(states):
        return [to_segments(path) for path in states]
    path = read_path(states, "states")
    return _runs(path, np.zeros(len(path), bool))


def from_segments(segments: Iterable[tuple[int, int, int]], length: int | None = None) -> np.ndarray:
    """Return the path, [length], with -1 outside all segments. `length` defaults to the last stop."""
    runs = [Segment(*(read_count(value, f"Part of segment {i}", 0) for value in run)) for i, run in enumerate(segments)]
    length = max((run.stop for run in runs), default=0) if length is None else read_count(length, "length", 0)
    path = np.full(length, -1, np.int32)
    for i, (start, stop, state) in enumerate(runs):
        if not start < stop <= length:
            raise ValueError(f"Segment {i} runs from {start} to {stop}, but needs start < stop <= {length}.")
        if np.any(path[start:stop] >= 0):
            raise ValueError(f"Segment {i}, from {start} to {stop}, overlaps an earlier one.")
        path[start:stop] = state
    return path


def to_begin_inside(segments: Iterable[tuple[int, int, int]], length: int | None = None) -> np.ndarray:
    """Return tags that keep adjacent segments of one kind k apart: 2 k at a first step, and 2 k + 1 inside.

    >>> import jhmm
    >>> jhmm.to_begin_inside([(0, 2, 1), (2, 3, 1)]).tolist()
    [2, 3, 2]
    """
    segments = list(segments)
    kinds = from_segments(segments, length)
    tags = np.where(kinds < 0, -1, 2 * kinds + 1)
    tags[[start for start, _, _ in segments]] -= 1
    return tags


def from_begin_inside(tags: Any) -> list[Any]:
    """Undo `to_begin_inside`, for one path or many. An inside tag after another kind begins a segment."""
    if holds_many(tags):
        return [from_begin_inside(path) for path in tags]
    path = read_path(tags, "tags")
    return _runs(path // 2, path % 2 == 0)
