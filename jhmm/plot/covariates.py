"""The effect of one covariate, with its uncertainty."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, cast

import jax
import numpy as np
from jax import Array

from jhmm.analysis.effects import Grid, effect_of, grid_over
from jhmm.analysis.estimates import Estimate, estimate
from jhmm.analysis.tables import axis_labels
from jhmm.data.channels import Channels
from jhmm.data.frames import Native
from jhmm.engine import compiled
from jhmm.learning.criteria import read_fitted
from jhmm.learning.outcome import Fit
from jhmm.models.base import Model
from jhmm.models.preparation import prepare_as_trained
from jhmm.plot import style
from jhmm.transitions.base import Transition

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

SHARES, TRANSITIONS = "shares", "transitions"
DASHES = ("-", "--", ":", "-.")


class _Curve(NamedTuple):
    place: int  # among the quantity's entries
    label: str
    state: int  # which gives its colour
    rank: int  # among the curves of that state


def _options(model: Model, paths: list[str]) -> dict[str, str]:
    """Return what can be shown, by name, each with the path of the weights that act on it."""
    options = {"".join(f".{path}".rsplit(".weights", 1))[1:]: path for path in paths}
    if "transition" not in options:
        return options
    moves = options.pop("transition")
    return {TRANSITIONS: moves} | ({SHARES: moves} if model.view.is_plain else {}) | options


@functools.partial(compiled, runs=1)
def _values(model: Model, covariates: Channels, *, path: str, shares: bool) -> dict[str, Array]:
    """Return the quantity to show, [n, entries], under its name."""
    name, values = effect_of(model, path, covariates)
    if shares:
        values = cast(Transition, model.members()["transition"]).stationary(covariates)
    return {name: values.reshape(len(values), -1)}


def _title(show: str, name: str) -> str:
    if show in (TRANSITIONS, SHARES):
        return "Long-run share" if show == SHARES else f"Transition {name.removesuffix('s')}"
    if show == "initial":
        return "Probability at the first step"
    return ", ".join([*(word for word in show.split(".")[1:] if word != name), name.capitalize()])


def _curves(model: Model, path: str, show: str, names: Sequence[str] | None, values: np.ndarray) -> list[_Curve]:
    """Return the entries to draw. Staying is left out of the moves, and so is whatever is 0 throughout."""
    fields = dict(model.fields())
    axes, labels = fields[path].axes[:-1], axis_labels(fields, path)[:-1]
    if show == SHARES:
        axes, labels = axes[:1], labels[:1]
    are_moves = axes == ("K", "K")
    pattern = "{}" if are_moves else "State {}"
    labels = [
        style.state_names(names, len(own), pattern) if axis == "K" else own
        for axis, own in zip(axes, labels, strict=True)
    ]
    curves: list[_Curve] = []
    for place, index in enumerate(np.ndindex(*map(len, labels))):
        if values[:, place].any() and not (are_moves and index[0] == index[1]):
            label = (" → " if are_moves else ", ").join(str(own[i]) for own, i in zip(labels, index, strict=True))
            state = index[0] if index else 0
            curves.append(_Curve(place, label, state, sum(curve.state == state for curve in curves)))
    return curves


def _draw(ax: "Axes", grid: Grid, curves: list[_Curve], found: Estimate[np.ndarray]) -> list["Artist"]:
    """Draw lines with bands, or for a few levels points with bars."""
    colors, handles = style.colors(max(curve.state for curve in curves) + 1), list["Artist"]()
    is_pointwise = grid.is_factor or len(grid.positions) < 3
    for number, curve in enumerate(curves):
        value, _, lower, upper = (each[:, curve.place] for each in found)
        color = colors[curve.state]
        if is_pointwise:
            x = np.arange(len(value)) + min(0.1, 0.6 / len(curves)) * (number - (len(curves) - 1) / 2)
            ax.vlines(x, lower, upper, color=color)
            handles += ax.plot(x, value, style.MARKERS[curve.rank % len(style.MARKERS)], color=color)
        else:
            ax.fill_between(grid.positions, lower, upper, color=color, alpha=0.18, linewidth=0)
            handles += ax.plot(grid.positions, value, DASHES[curve.rank % len(DASHES)], color=color)
    if is_pointwise:
        ticks = [f"{each:g}" if isinstance(each, float) else str(each) for each in grid.positions.tolist()]
        ax.set_xticks(range(len(ticks)), ticks, **style.LITERAL)
        ax.set_xlim(-0.5, len(ticks) - 0.5)
    else:
        ax.margins(x=0)
    return handles


def effects(
    fit: Fit | Model,
    data: Native,
    column: str | int,
    show: str | None = None,
    *,
    at: Native = None,
    level: float = 0.95,
    names: Sequence[str] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw the transitions, long-run shares or a field against one covariate, with the intervals of `estimate`.

    The covariate spans its values in the data. The others are held at their means, or their commonest levels.

    Args:
        data: What the model was fitted to.
        column: The covariate's name, or its number if the covariates have no names.
        show: `"transitions"`, `"shares"`, or another part that has weights: `"initial"`, `"emission"`, or for a
            `Regression` a field, such as `"emission.means"`. By default it is the first that depends on `column`.
        at: Values for any of the covariates, in a dict or a table: one value, or one for each point. `column` itself
            may be among them, also where the model reads only columns that were made from it, such as a sine.
        names: A name for each state.
    """
    style.matplotlib("pyplot")  # a missing extra shows before any work
    model = read_fitted(fit).model
    prepare_as_trained(model, data)
    grid = grid_over(model, data, column, at)
    if not (options := _options(model, grid.paths)):
        raise ValueError(f"No weights of the model act on {column!r}, or on anything that changes with it in at.")
    if (show := next(iter(options)) if show is None else show) not in options:
        raise ValueError(f"show is {show!r}, but {column!r} acts only on {list(options)}.")
    path = options[show]

    def function(model: Model) -> Array:
        return _values(model, grid.covariates, path=path, shares=show == SHARES)[name]

    ((name, values),) = jax.device_get(_values(model, grid.covariates, path=path, shares=show == SHARES)).items()
    if not np.isfinite(values).any() or not (curves := _curves(model, path, show, names, values)):
        raise ValueError(f"There is nothing to draw for {show!r}: it is 0 throughout, or is not defined.")
    found = Estimate(*map(np.asarray, estimate(function, fit, data, level)))

    ax = style.one_axes(ax)
    style.add_legend(ax, _draw(ax, grid, curves, found), [curve.label for curve in curves])
    ax.set_ylabel(_title(show, name), **style.LITERAL)
    ax.set_xlabel(column if isinstance(column, str) else f"Covariate {column}", **style.LITERAL)
    return ax
