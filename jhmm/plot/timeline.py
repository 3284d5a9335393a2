"""A series coloured by state."""

from typing import Any

import numpy as np

from jhmm.data.arrays import to_entries
from jhmm.data.containers import Batch, Steps
from jhmm.data.frames import Native, name_of
from jhmm.data.indexes import align
from jhmm.data.origins import origin_of
from jhmm.data.times import whole
from jhmm.engine import rehearse
from jhmm.inference.posterior import smooth, viterbi
from jhmm.learning.setup import require_possible
from jhmm.models.base import Model, Trained, model_in
from jhmm.models.preparation import prepare
from jhmm.plot import style
from jhmm.plot.choices import choose, choose_feature

MOST_BANDS = 4000  # more steps than that are averaged, as they share pixels anyway


def _number_of(batch: Batch, sequence: Any) -> int:
    if sequence is None and len(batch) > 1:
        raise ValueError(f"data holds {len(batch)} sequences; choose one with sequence=, by its number or its id.")
    if batch.ids is not None and sequence in batch.ids:
        return batch.ids.index(sequence)
    if sequence is not None and sequence not in range(len(batch)):
        raise ValueError(f"sequence is {sequence!r}, but must be an id, or a number from 0 to {len(batch) - 1}.")
    return int(sequence or 0)


def choose_sequence(batch: Batch, sequence: Any) -> tuple[int, Steps]:
    """Return the number and the steps of the sequence to draw, given its number or its id."""
    number = _number_of(batch, sequence)
    first, length = int(batch.packed.offsets[number]), int(batch.lengths[number])
    if not length:
        raise ValueError(f"Sequence {number} is empty, so there is nothing to draw.")
    return number, batch.packed.on_host().take(np.arange(first, first + length))


def shorten_dates(ax: Any) -> None:
    """Label any dates along the bottom briefly, as full ones would overlap."""
    dates = style.matplotlib("dates")
    if isinstance(locator := ax.xaxis.get_major_locator(), dates.DateLocator):
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))


def read_time(time: Any, data: Native, number: int, length: int) -> tuple[np.ndarray, str]:
    """Return the position of each step, and the text for that axis. An ordered pandas index serves by default."""
    # The index of a table that was split counts the rows of all sequences, so it is no default.
    index = origin_of(data).index_at(number) if time is not None or not isinstance(data, Batch) else None
    if time is not None:
        time = align(time, index, "time")
    elif index is not None and len(index) == length:
        index = index.to_timestamp() if hasattr(index, "to_timestamp") else index
        time = index if index.dtype.kind in "iufM" and index.is_monotonic_increasing else None
    if time is None:
        return np.arange(length), "Step"
    positions = to_entries(time, "time")
    if positions.shape != (length,):
        raise ValueError(f"time has shape {positions.shape}, but the sequence has {length} steps; give one value each.")
    return positions, name_of(time) or ""


def series(
    model: Model | Trained,
    data: Any,
    *,
    time: Any = None,
    names: Any = None,
    feature: Any = None,
    chain: Any = None,
    sequence: Any = None,
    axes: Any = None,
) -> Any:
    """Draw a sequence in the colours of its most probable path, and below it the posterior of each state.

    Args:
        time: The position of each step, [T], such as years or dates. By default it is the data's `times`,
            a pandas index or the step's number.
        names: A name for each state.
        feature: Which to draw, by the name or number of its column or channel, or a pair of both; else the first.
        chain: Whose states to show, where there are several chains or variables; else the first.
        sequence: Which to draw, where `data` holds many: its id, or failing that its number.
        axes: A pair of axes, for the upper and the lower panel.
    """
    style.matplotlib("dates")  # a missing extra shows before any work
    model = model_in(model)
    batch = prepare(model, data).replace(single=False)
    number, steps = choose_sequence(batch, sequence)
    shown, length = choose_feature(model.observer, steps, feature), steps.num_rows
    has_times = time is None and steps.times is not None
    time, time_label = (whole(np.asarray(steps.times)), "Time") if has_times else read_time(time, data, number, length)
    rehearse(lambda: (smooth(model, batch), viterbi(model, batch)))
    smoothed = smooth(model, batch)
    require_possible(np.asarray(smoothed.log_likelihood)[number], model, batch)
    posteriors = np.asarray(choose(smoothed.marginals, chain, "chain")[number])
    path = np.asarray(choose(viterbi(model, batch).states, chain, "chain")[number])
    names, colors = style.state_names(names, posteriors.shape[1]), style.colors(posteriors.shape[1])

    axes = style.two_axes(axes, 2, 1, figsize=(8, 4), sharex=True, height_ratios=(3, 1))
    (above, below), crowded = axes, length > MOST_BANDS
    above.plot(time, shown.values, color="#BBBBBB", linewidth=0.7, rasterized=crowded)
    size = float(np.clip(60 / np.sqrt(length), 1.5, 5))
    points = []
    for state, color in enumerate(colors):
        marker, own = style.MARKERS[state % len(style.MARKERS)], path == state
        points += above.plot(time[own], shown.values[own], marker, color=color, ms=size, mew=0, rasterized=crowded)
    style.add_legend(above, points, names)
    for handle in getattr(above.get_legend(), "legend_handles", ()):
        handle.set_markersize(6)
    above.set_ylabel(shown.label(data), **style.LITERAL)
    if shown.family.is_discrete:
        shown.mark_values(above.yaxis)

    starts = np.arange(0, length, -(-length // MOST_BANDS))
    shares = np.add.reduceat(posteriors, starts) / np.diff(starts, append=length)[:, None]
    below.stackplot(time[starts], shares.T, colors=colors, linewidth=0, step="mid")
    below.set(ylim=(0, 1), yticks=(0, 1), ylabel="Posterior")
    below.set_xlabel(time_label, **style.LITERAL)
    for ax in axes:
        ax.margins(x=0.01)
        shorten_dates(ax)
    return axes
