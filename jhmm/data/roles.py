"""Find the columns of a table that serve as ids, labels, covariates or times, and so are no observations."""

from collections.abc import Hashable, Iterable, Mapping

import jax
import numpy as np

from jhmm.data.arrays import Columns
from jhmm.data.containers import Steps
from jhmm.data.frames import Native, columns_of, is_frame, name_of, select_columns
from jhmm.data.levels import Kind, MixedColumns, table_of
from jhmm.data.times import whole
from jhmm.numerics import is_traced


def take_named(rows: Native, by: Native, labels: Native, covariates: Native, times: Native) -> tuple[Native, ...]:
    """Replace the names among the arguments of `split` by those columns of `rows`, and return `rows` without them."""
    if not (is_frame(rows) or isinstance(rows, Mapping)):
        return rows, by, labels, covariates, times
    columns, taken = columns_of(rows, "rows") if is_frame(rows) else dict(rows), set()

    def take(name: Native, argument: str) -> Native:
        if not isinstance(name, str):
            return name
        if name not in columns:
            raise ValueError(f"{argument} names the column {name!r}, but rows has only {list(columns)}.")
        taken.add(name)
        return columns[name]

    def pick(names: Iterable[str]) -> Native:
        return select_columns(rows, names, "rows") if is_frame(rows) else {name: columns[name] for name in names}

    by, times = take(by, "by"), take(times, "times")
    if isinstance(labels, Mapping):
        labels = {key: take(part, "labels") for key, part in labels.items()}
    else:
        labels = tuple(take(part, "labels") for part in labels) if isinstance(labels, tuple) else take(labels, "labels")
    names = [covariates] if isinstance(covariates, str) else covariates
    are_text = isinstance(names, list | tuple) and names and all(isinstance(name, str) for name in names)
    # A list of other text, with an entry for every row, is the covariate itself.
    if are_text and (set(names) <= columns.keys() or len(names) != len(next(iter(columns.values()), ()))):
        for name in names:
            take(name, "covariates")
        covariates = pick(names)
    if taken and taken == columns.keys():
        raise ValueError(
            f"rows has no column left to observe: {list(columns)} serve as ids, labels, covariates or times."
        )
    return pick([name for name in columns if name not in taken]) if taken else rows, by, labels, covariates, times


def _same_groups(column: np.ndarray, groups: np.ndarray) -> bool:
    """Return whether two columns divide the rows alike."""
    firsts, numbers = np.unique(groups, return_index=True, return_inverse=True)[1:]
    values = column[firsts]
    return np.array_equal(values[numbers], column, equal_nan=True) and len(np.unique(values)) == len(values)


def _is_discrete(column: np.ndarray) -> bool:
    return bool(np.all(np.isnan(column) | (column == np.floor(column.astype(float)))))


def _kinds(table: Columns) -> dict[str, Kind]:
    return (
        dict(zip(table.names, table.kinds, strict=True))
        if isinstance(table, MixedColumns)
        else dict.fromkeys(table.names)
    )


def _without(table: Columns, dropped: Iterable[str]) -> Columns:
    """Drop columns, unless nothing would be left."""
    dropped = set(dropped)
    kept = [number for number, name in enumerate(table.names) if name not in dropped]
    if len(kept) in (0, len(table.names)):
        return table
    kinds = tuple(kind for name, kind in _kinds(table).items() if name not in dropped)
    return table_of(table.values[:, kept], tuple(table.names[number] for number in kept), kinds)


def _copies(table: Columns, groups: np.ndarray, values: np.ndarray, recoded: Iterable[str]) -> list[str]:
    """Return the columns that a nameless one is a copy of, or else those of `recoded` that it merely renumbers."""
    columns = dict(zip(table.names, table.values.T, strict=True))
    kinds = _kinds(table)
    if equal := [
        name
        for name, column in columns.items()
        if kinds[name] is None and values.dtype.kind in "biuf" and np.array_equal(column, values, equal_nan=True)
    ]:
        return equal
    informative = 1 < len(np.unique(groups)) < len(groups)  # or else columns would match by chance
    return [name for name in recoded if informative and _same_groups(columns[name], groups)]


def _is_table(x: object) -> bool:
    return type(x) in (Columns, MixedColumns) and not is_traced(x)


def without_ids(steps: Steps, name: str | None, ids: tuple[Hashable, ...], numbers: np.ndarray) -> Steps:
    """Drop from the observations the column that the ids, `ids[numbers]`, were taken from. `name` is their own."""
    table = steps.observations
    if not _is_table(table):
        return steps
    if name is not None and name in table.names:
        # What is only derived from a column, as the day is from the time, has its name too.
        column, firsts = table.values[:, table.names.index(name)], np.unique(numbers, return_index=True)[1]
        dropped = [name] if np.array_equal(column[firsts][numbers], column, equal_nan=True) else []
    else:
        texts = set(map(str, ids))
        dropped = [
            label for label, kind in _kinds(table).items() if isinstance(kind, tuple) and set(map(str, kind)) == texts
        ]
        dropped = [label for label in dropped if _same_groups(table.values[:, table.names.index(label)], numbers)]
        numeric = all(isinstance(each, int | float) for each in ids)
        discrete = (label for label, column in zip(table.names, table.values.T, strict=True) if _is_discrete(column))
        dropped = dropped or _copies(table, numbers, np.array(ids if numeric else [None] * len(ids))[numbers], discrete)
    return steps.replace(observations=_without(table, dropped))


def without_times(steps: Steps) -> Steps:
    """Drop from the observations a column that holds the very times."""
    table = steps.observations
    if steps.times is None or not _is_table(table) or is_traced(steps.times) or table.values.ndim != 2:
        return steps
    times, columns = whole(steps.times), zip(table.names, table.values.T, strict=True)
    copies = [name for name, column in columns if len(times) > 1 and np.array_equal(column, times)]
    return steps.replace(observations=_without(table, copies))


def label_names(labels: Native) -> object:
    """Return the names of the columns that hold labels, in the form of the labels, with "" for none."""
    if isinstance(labels, Mapping):
        return {key: name_of(part) or "" for key, part in labels.items()}
    if is_frame(labels):
        return {name: name for name in columns_of(labels, "labels")}
    return tuple(name_of(part) or "" for part in labels) if isinstance(labels, tuple) else name_of(labels) or ""


def without_labels(steps: Steps, names: object) -> Steps:
    """Drop from the observations the columns that the labels were taken from. `names` is from `label_names`."""
    table = steps.observations
    if steps.labels is None or not _is_table(table) or is_traced(steps.labels) or table.values.ndim != 2:
        return steps
    dropped, each = [], jax.tree.leaves(steps.labels)
    given = jax.tree.leaves(names)
    for labels, name in zip(each, given if len(given) == len(each) else [""] * len(each), strict=True):
        known = labels >= 0
        if not name and len(np.unique(labels)) > 1:  # a constant feature could equal constant labels by chance
            coded = (label for label, kind in _kinds(table).items() if isinstance(kind, tuple))
            dropped += _copies(table, np.where(known, labels, -1), labels, coded)
        elif name in table.names:  # it may be a column with some states hidden, or only derived from one
            column = table.values[:, table.names.index(name)]
            dropped += [name] * (_is_discrete(column) and _same_groups(column[known], labels[known]))
    return steps.replace(observations=_without(table, dropped))
