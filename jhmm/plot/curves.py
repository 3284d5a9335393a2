"""How training went, and how the number of states was chosen."""

from typing import Any

import numpy as np

from jhmm.learning.selection import Selection
from jhmm.plot import style


def training_curve(fit: Any, *, ax: Any = None) -> Any:
    """Draw a `Fit`'s objective at each step. Fits from a `vmap` get a line each."""
    if not hasattr(fit, "history"):
        raise ValueError(f"fit is a {type(fit).__name__}, but must be what a trainer such as jhmm.fit returned.")
    histories = np.asarray(fit.history).reshape(-1, fit.history.shape[-1])
    histories = histories[:, : np.flatnonzero(np.isfinite(histories).any(0)).max(initial=0) + 1]
    ax = style.one_axes(ax)
    marker = "o" if histories.size <= 60 else None
    ax.plot(histories.T, color=style.COLORS[0], marker=marker, markersize=3.5, alpha=max(len(histories) ** -0.5, 0.1))
    ax.set(xlabel="Step", ylabel="Objective")
    ax.ticklabel_format(axis="y", useOffset=False)
    style.whole_ticks(ax.xaxis)
    return ax


def selection_scores(selection: Selection, *, ax: Any = None) -> Any:
    """Draw the score of each number of states that `jhmm.select` tried, and circle the one it chose."""
    if not isinstance(selection, Selection):
        raise ValueError(f"selection is a {type(selection).__name__}, but must be what jhmm.select returned.")
    order = np.argsort(selection.candidates)
    sizes, scores = np.array(selection.candidates)[order], np.asarray(selection.scores)[order]
    chosen, failed = sizes == selection.num_states, ~np.isfinite(scores)

    ax = style.one_axes(ax)
    ax.plot(sizes, np.where(failed, np.nan, scores), "o-", color=style.COLORS[0])
    marks = ax.plot(sizes[chosen], scores[chosen], "o", color=style.COLORS[5], markersize=14, fillstyle="none", mew=2)
    if failed.any():  # these have no score, so they go along the top
        top = np.full(failed.sum(), 0.96)
        marks += ax.plot(sizes[failed], top, "x", color="black", transform=ax.get_xaxis_transform())
    style.add_legend(ax, marks, ["Chosen", "Failed"][: len(marks)])
    ax.set(xlabel="Number of states", ylabel="Score (lower is better)")
    ax.margins(0.08)
    ax.ticklabel_format(axis="y", useOffset=False)
    style.whole_ticks(ax.xaxis)
    return ax
