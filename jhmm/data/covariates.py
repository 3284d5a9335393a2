"""Pick, from the covariates that came with the data, those that one part of a model reads."""

import functools
from typing import Any

import jax
import numpy as np

from jhmm.data.arrays import Columns, Place, refuse
from jhmm.data.levels import Numbers
from jhmm.numerics import is_traced, limits, namespace


def read_names(names: Any, size: int | None, argument: str) -> tuple[str, ...] | None:
    """Check the names of `size` columns, or of any number. One name may stand alone."""
    if names is None:
        return None
    names = (names,) if isinstance(names, str) else tuple(names)
    if len(set(names)) != len(names) or size not in (None, len(names)):
        raise ValueError(f"{argument} is {names!r}, but must be {size or 'all'} different names, one a column.")
    return names


def names_of(covariates: Any) -> tuple[str, ...] | None:
    """Return the names of all covariates, if they have any. Those of a dict are sorted, as JAX sorts them."""
    if isinstance(covariates, dict):
        return tuple(sorted(covariates))
    return covariates.names if isinstance(covariates, Columns) else None


def select_covariates(covariates: Any, columns: tuple[str, ...] | None, size: int | None, reader: str) -> Any:
    """Return [n, P]: the named `columns`, or else all by position. With a `size`, P must be that."""
    if covariates is None:
        raise ValueError(f"{reader} needs covariates, but there are none; pass them with covariates=.")
    if isinstance(covariates, dict):
        if columns is None and len(covariates) > 1:
            raise ValueError(f"covariates is a dict, which has no order under JAX; give {reader} its columns=.")
        if absent := [name for name in columns or () if name not in covariates]:
            raise ValueError(f"covariates lacks the columns {absent}; it has {list(covariates)}.")
        parts = [select_covariates(covariates[name], None, None, reader) for name in columns or covariates]
        values = namespace(parts).concatenate(parts, 1)
    elif isinstance(covariates, Columns):
        values = covariates.select(columns or covariates.names, "covariates")
    elif isinstance(covariates, tuple) or covariates.ndim > 2:
        raise ValueError("covariates must be an array [T] or [T, P], a table, or a dict of columns.")
    else:
        values = covariates[:, None] if covariates.ndim == 1 else covariates
    if size not in (None, values.shape[1]):
        raise ValueError(f"There are {values.shape[1]} covariates, but this {reader} takes {size}.")
    return values


def refuse_missing(values: Any, names: tuple[str, ...] | None, place: Place) -> None:
    """Refuse a gap in concrete covariates [n, P]."""
    if not is_traced(values):

        def column(index: tuple[int, ...]) -> str:
            return f"{place(index[:1])}, column {names[index[1]] if names else index[1]!r}"

        cause = "but a covariate cannot be missing, as the model has no distribution for it; fill it in"
        refuse(np.isnan(values), values, "covariates", cause, column)


def may_have_gaps(covariates: object) -> bool:
    """Return whether covariates hold a gap, or are traced and could."""
    floats = [values for values in jax.tree.leaves(covariates) if values.dtype.kind == "f"]
    return is_traced(floats) or any(np.isnan(values).any() for values in floats)


def fill_unread(covariates: Any, reads: list[tuple[tuple[str, ...] | None, Numbers]]) -> Any:
    """Put 0 in the gaps that nothing reads, given each part's columns (None for all) and the rows it reads, [n]."""

    def fill(values: Numbers, names: tuple[str | None, ...]) -> Numbers:
        xp = namespace(values, [rows for _, rows in reads])
        masks = [
            [rows for columns, rows in reads if None in (name, columns) or name in (columns or ())] for name in names
        ]
        read = xp.stack([functools.reduce(xp.logical_or, own, np.zeros(len(values), bool)) for own in masks], 1)
        read = read.reshape(len(values), len(names), *[1] * (values.ndim - 2)) if values.ndim > 1 else read[:, 0]
        return xp.where(read | ~xp.isnan(values), values, 0)

    if isinstance(covariates, dict):
        return {name: jax.tree.map(functools.partial(fill, names=(name,)), part) for name, part in covariates.items()}
    return jax.tree.map(functools.partial(fill, names=names_of(covariates) or (None,)), covariates)


def refuse_redundant(values: np.ndarray, names: tuple[str, ...] | None, intercept: bool, reader: str) -> None:
    """Refuse covariates [n, P] of which one is constant or a combination of others, to within its rounding."""
    labels = [repr(name) for name in names or range(values.shape[1])]
    design = np.column_stack([np.ones((len(values), int(intercept))), values])
    triangle, sizes = np.asarray(np.linalg.qr(design, mode="r")), np.linalg.norm(design, axis=0)
    for column in range(int(intercept), design.shape[1]):
        shares = abs(np.linalg.solve(triangle[:column, :column], triangle[:column, column])) * sizes[:column]
        rounding = max(limits().eps, 64 * np.finfo(float).eps) * (sizes[column] + shares.sum())
        if abs(triangle[column, column]) <= rounding:
            others = [labels[i] for i in np.flatnonzero(shares[int(intercept) :] > 100 * rounding)]
            cause = f"follows from {' and '.join(others)}" if others else "is constant"
            raise ValueError(
                f"covariates, column {labels[column - intercept]}, {cause} in the rows that {reader} reads, so its "
                f"weights cannot be told from {'theirs' if others else 'the intercepts'}. Leave it out, or name the "
                "columns to read in columns=."
            )
