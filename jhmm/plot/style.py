"""What all pictures share: their axes, their colours, and text that stays text."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jhmm.extras import import_extra

# Okabe and Ito's colours, which stay apart under every common kind of colour blindness.
COLORS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#F0E442", "#000000")
MARKERS = "os^Dv<>P"
GREY = "#888888"
LITERAL = {"parse_math": False, "usetex": False}
MOST_IN_LEGEND = 12


def matplotlib(module: str) -> Any:
    """Import a part of matplotlib."""
    return import_extra(f"matplotlib.{module}", "plot")


def one_axes(ax: Any, size: tuple[float, float] = (6, 4)) -> Any:
    """Return the axes given, or those of a new figure."""
    if ax is None:
        return matplotlib("pyplot").subplots(figsize=size, layout="constrained")[1]
    if not hasattr(ax, "plot"):
        raise ValueError(f"ax is a {type(ax).__name__}, but must be one matplotlib Axes.")
    return ax


def two_axes(axes: Any, *shape: int, **options: Any) -> Any:
    """Return the pair of axes given, or those of a new figure."""
    if axes is None:
        return matplotlib("pyplot").subplots(*shape, layout="constrained", **options)[1]
    if np.shape(axes) != (2,):
        raise ValueError("This picture has two panels, so axes must be a pair, as plt.subplots(2)[1] is.")
    return axes


def colors(count: int) -> list[Any]:
    """Return a colour for each of so many states. Beyond eight they come from a ramp of rising lightness."""
    if count <= len(COLORS):
        return list(COLORS[:count])
    return list(matplotlib("pyplot").get_cmap("viridis")(np.linspace(0, 1, count)))


def state_names(names: Any, count: int, pattern: str = "State {}") -> list[str]:
    """Return the user's names for the states, or else their numbers."""
    if names is None:
        return [pattern.format(state) for state in range(count)]
    if isinstance(names, str) or len(names) != count:
        raise ValueError(f"names is {names!r}, but must have one name for each of the {count} states.")
    return list(map(str, names))


def add_legend(ax: Any, handles: Sequence[Any], labels: Sequence[str]) -> None:
    """Put a legend above the axes, where it hides nothing. A very long one is left out."""
    if len(handles) > MOST_IN_LEGEND:
        return
    # The text is set afterwards, since matplotlib drops a label that begins with an underscore.
    legend = ax.legend(
        handles, ["?"] * len(handles), loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False, borderpad=0
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **LITERAL)


def whole_ticks(axis: Any) -> None:
    """Mark only whole numbers on an axis."""
    axis.set_major_locator(matplotlib("ticker").MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
