"""A fan chart: the end of a series, and the intervals of its forecast."""

import functools
import operator
from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING, Literal

import jax
import numpy as np

from jhmm.data.arrays import to_array
from jhmm.data.containers import Steps
from jhmm.data.frames import Native
from jhmm.data.levels import are_numbers, look_up
from jhmm.data.times import whole
from jhmm.emissions.walking import innermost
from jhmm.inference import forecasting
from jhmm.models.base import Model, Trained, model_in
from jhmm.models.preparation import prepare
from jhmm.parameters.checks import read_count
from jhmm.plot import style
from jhmm.plot.choices import Feature, choose_feature
from jhmm.plot.timeline import MOST_BANDS, choose_sequence, read_time, shorten_dates
from jhmm.struct import Tree

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FEWEST_SHOWN = 40  # steps of the data, by default


def _continued_dates(dates: np.ndarray, counts: np.ndarray) -> np.ndarray | None:
    """Return the dates so many steps on, if these go by whole months or by working days."""
    days = dates.astype("datetime64[D]")
    clock = dates[-1] - days[-1]
    for shift in (0, 1):  # the last day of a month is the day before the first of the next
        months = (days + shift).astype("datetime64[M]")
        offsets, strides = days + shift - months, np.diff(months)
        if len(np.unique(offsets)) == 1 and len(np.unique(strides)) == 1 and strides[0].astype(int) > 0:
            return months[-1] + counts * strides[0] + offsets[0] - shift + clock
    strides = np.diff(days).astype(int)
    if np.is_busday(days).all() and np.median(strides) == 1 and strides.min() == 1 and strides.max() >= 3:
        return np.busday_offset(days[-1], counts) + clock
    return None


def _continued(positions: np.ndarray, horizon: int) -> np.ndarray:
    """Return the positions of the steps ahead, at the usual spacing of the last ones."""
    recent, counts = positions[-FEWEST_SHOWN:], np.arange(1, horizon + 1)
    if len(recent) < 2 and recent.dtype.kind in "iu":
        return recent[-1] + counts
    try:
        strides = np.sort(np.diff(recent))
        by_calendar = _continued_dates(recent, counts) if recent.dtype.kind == "M" else None
        return recent[-1] + counts * strides[len(strides) // 2] if by_calendar is None else by_calendar
    except (TypeError, IndexError):
        raise ValueError(
            f"time ends in {recent[-1]!r}, and does not show how to go on. Give it a value for each step ahead too."
        ) from None


def _positions(time: Native, data: Native, number: int, steps: Steps, ahead: Steps, horizon: int) -> tuple[Tree, str]:
    """Return the position of each step of the data and each step ahead, [T + H], and the text for that axis."""
    if time is not None and np.shape(time) == (steps.num_rows + horizon,):
        return read_time(time, None, 0, steps.num_rows + horizon)
    if ahead.times is None:
        positions, label = read_time(time, data, number, steps.num_rows)
        return np.concatenate([positions, _continued(positions, horizon)]), label
    if time is not None:
        raise ValueError(
            f"With times=, time must place the steps ahead too, so give it {steps.num_rows + horizon} values."
        )
    return whole(np.concatenate([steps.times, ahead.times])), "Time"


def _read_levels(levels: float | Iterable[float]) -> np.ndarray:
    """Return the probabilities of the bands, the widest first."""
    values = np.unique(to_array(levels, "levels").astype(float))[::-1]
    if not len(values) or not np.all((values > 0) & (values < 1)):
        raise ValueError(f"levels is {levels!r}, but must hold probabilities between 0 and 1, such as (0.8, 0.95).")
    return values


def _observed(shown: Feature) -> np.ndarray:
    """Return a feature's values on the scale of its forecast, where a symbol that is a number stands for itself."""
    symbols = getattr(innermost(shown.family), "symbols", None)
    return np.asarray(look_up(shown.values, symbols)) if symbols and are_numbers(symbols) else shown.values


def _as_steps(positions: np.ndarray, curves: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return curves [n, H] that stay level around each step ahead, given those positions after the one before."""
    strides = np.diff(positions.astype("datetime64[us]") if positions.dtype.kind == "M" else positions)
    edges = np.concatenate([positions[:-1] + strides / 2, positions[-1:] + strides[-1:] / 2])
    return edges.repeat(2)[1:-1], curves.repeat(2, 1)


def forecast(
    model: Model | Trained,
    data: Native,
    horizon: int | None = None,
    *,
    covariates: Native = None,
    times: Native = None,
    levels: float | Iterable[float] = (0.5, 0.8, 0.95),
    line: Literal["median", "mean"] = "median",
    history: int | None = None,
    time: Native = None,
    feature: Hashable = None,
    sequence: Hashable = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the end of a sequence, and its forecast as a line inside nested bands.

    `horizon`, `covariates` and `times` describe the steps ahead, as in `jhmm.forecast`.

    Args:
        levels: The probability that each band holds. Equal shares lie above and below it.
        line: Whether the line is the forecast's median or its mean.
        history: How many of the last steps of the data to draw. By default it is three times the horizon, or at
            least 40.
        time: The position of each step, [T], such as years or dates, which go on at their own spacing. Give T + H to
            place the steps ahead too. By default it is a pandas index, the model's times or the step's number.
        feature: Which feature to draw, by the name or number of its column or channel, or a pair of both. By default
            it is the first.
        sequence: Which sequence to draw, where `data` holds many: its id, or failing that its number.
    """
    to_rgb = style.matplotlib("colors").to_rgb  # a missing extra shows before any work
    levels = _read_levels(levels)
    if line not in ("median", "mean"):
        raise ValueError(f"line is {line!r}, but must be 'median' or 'mean'.")
    model = model_in(model)
    batch = prepare(model, data)
    number, steps = choose_sequence(batch, sequence)
    shown = choose_feature(model.observer, steps, feature)
    ahead = forecasting.forecast(model, data, horizon, covariates=covariates, times=times)
    if not batch.single:
        ahead = ahead.replace(outlook=jax.tree.map(lambda values: np.asarray(values)[number], ahead.outlook))
    horizon = ahead.outlook.horizon
    history = max(3 * horizon, FEWEST_SHOWN) if history is None else read_count(history, "history")
    positions, time_label = _positions(time, data, number, steps, ahead.outlook.given, horizon)

    def of_feature(by_channel: Tree) -> np.ndarray:
        own = np.asarray(functools.reduce(operator.getitem, shown.path, by_channel))
        return own.reshape(-1, horizon, int(np.prod(shown.family.event_shape)))[..., shown.column]

    curves = of_feature(ahead.quantile(np.concatenate([[0.5], (1 - levels) / 2, (1 + levels) / 2])))
    curves = np.concatenate([of_feature(ahead.mean), curves[1:]]) if line == "mean" else curves
    if np.isnan(curves[1:]).all():
        raise ValueError(f"{shown.label(data)} has no quantiles: its values have no order, or the data are impossible.")
    values, future = _observed(shown)[-history:], positions[-horizon - 1 :]
    if shown.family.is_discrete or (horizon == 1 and np.isnan(values[-1])):
        future, curves = _as_steps(future, curves)
    else:  # the fan opens from the last observation
        curves = np.column_stack([np.full(len(curves), values[-1]), curves])

    ax, color = style.one_axes(ax, (8, 4)), style.COLORS[0]
    size, crowded = float(np.clip(25 / np.sqrt(len(values)), 1, 4)), len(values) > MOST_BANDS
    past = positions[-horizon - len(values) : -horizon]
    ax.plot(past, values, "o-", color="#444444", linewidth=0.8, markersize=size, mew=0, rasterized=crowded)
    shades = 1 - np.linspace(0.2, 0.55, len(levels))[:, None] * (1 - np.array([to_rgb(color)]))
    bands = [
        ax.fill_between(future, lower, upper, color=shade, linewidth=0)
        for lower, upper, shade in zip(*np.split(curves[1:], 2), shades, strict=True)
    ]
    middle = ax.plot(future, curves[0], color=color, linewidth=1.8)
    style.add_legend(ax, middle + bands[::-1], [line.title(), *(f"{100 * level:g}%" for level in levels[::-1])])
    ax.set_xlabel(time_label, **style.LITERAL)
    ax.set_ylabel(shown.label(data), **style.LITERAL)
    ax.margins(x=0.01)
    shorten_dates(ax)
    if positions.dtype.kind in "iu":
        style.whole_ticks(ax.xaxis)
    if shown.family.is_discrete:
        style.whole_ticks(ax.yaxis)
    return ax
