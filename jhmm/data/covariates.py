"""Pick, from the covariates that came with the data, those that one part of a model reads."""

from typing import Any

import numpy as np

from jhmm.data.arrays import Columns, Place, refuse
from jhmm.numerics import is_traced, namespace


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
        raise ValueError("covariates must be an array [T] or [T, P], a DataFrame, or a dict of columns.")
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
