"""Whether pseudo-residuals look standard normal and independent."""

from typing import Any

import jax
import numpy as np

from jhmm.data.arrays import to_array
from jhmm.data.ragged import Ragged
from jhmm.parameters.checks import read_count
from jhmm.plot import style

MOST_POINTS = 2000  # of each tail and of the middle


def _columns(values: Any) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Return each feature's residuals, [n], and the sequence that each belongs to, by the feature's name."""
    columns = {}
    for keys, leaf in jax.tree.leaves_with_path(values, lambda node: not isinstance(node, dict | tuple)):
        parts = [to_array(part, "values") for part in (leaf if isinstance(leaf, Ragged) else [leaf])]
        rows = np.concatenate([np.atleast_1d(part) for part in parts]).astype(float)
        owners = np.repeat(np.arange(len(parts)), [len(np.atleast_1d(part)) for part in parts])
        channel = [str(key.key) if hasattr(key, "key") else f"Channel {key.idx}" for key in keys]
        for number, column in enumerate(rows.reshape(len(rows), -1).T if rows.size else ()):
            if np.isfinite(column).any():
                columns[", ".join(channel + [f"Feature {number}"] * (rows[0].size > 1))] = column, owners
    if not columns:
        raise ValueError("values has no finite entry; pass what jhmm.pseudo_residuals returned.")
    return columns


def _quantiles(column: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the normal quantiles, and the ordered residuals to set against them."""
    from scipy.special import ndtri  # slow to import

    ordered = np.sort(column[~np.isnan(column)])
    ranks = np.arange(len(ordered))
    ranks = ranks[(np.minimum(ranks, ranks[::-1]) < MOST_POINTS) | (ranks % (1 + len(ranks) // MOST_POINTS) == 0)]
    return ndtri((ranks + 0.5) / len(ordered)), ordered[ranks]


def _autocorrelations(column: np.ndarray, owners: np.ndarray, lags: np.ndarray) -> np.ndarray:
    """Return the correlation at each lag, over pairs that lie in one sequence and are both there."""
    seen = np.isfinite(column)
    centred = np.where(seen, column - column[seen].mean(), 0)
    products = [np.sum(centred[lag:] * centred[:-lag] * (owners[lag:] == owners[:-lag])) for lag in lags]
    return np.array(products) / (np.sum(centred**2) or np.nan)


def residuals(values: Any, *, max_lag: int = 20, axes: Any = None) -> Any:
    """Draw the result of `jhmm.pseudo_residuals` against normal quantiles, and beside that its autocorrelation.

    If the model is right, the points follow the diagonal, and about 19 in 20 correlations lie in the grey band.

    Args:
        axes: A pair of axes, for the two panels.
    """
    columns, lags = _columns(values), np.arange(1, read_count(max_lag, "max_lag") + 1)
    axes = style.two_axes(axes, 1, 2, figsize=(8, 3.6))
    (left, right), points = axes, []
    for number, ((column, owners), color) in enumerate(zip(columns.values(), style.colors(len(columns)), strict=True)):
        marks = {"color": color, "marker": style.MARKERS[number % len(style.MARKERS)], "linestyle": "none", "ms": 3}
        points += left.plot(*_quantiles(column), **marks)
        places = lags + 0.6 * ((number + 0.5) / len(columns) - 0.5)
        correlations = _autocorrelations(column, owners, lags)
        right.vlines(places, 0, correlations, color=color, linewidth=1)
        right.plot(places, correlations, **marks)
    left.axline((0, 0), slope=1, color=style.GREY, linewidth=1, zorder=1)
    left.set(xlabel="Normal quantile", ylabel="Pseudo-residual")
    if len(columns) > 1:
        style.add_legend(left, points, list(columns))
    band = 1.96 / np.sqrt(min(np.isfinite(column).sum() for column, _ in columns.values()))
    right.axhspan(-band, band, color="#E6E6E6", linewidth=0, zorder=0)
    right.axhline(0, color=style.GREY, linewidth=1, zorder=1)
    right.set(xlabel="Lag", ylabel="Autocorrelation")
    style.whole_ticks(right.xaxis)
    return axes
