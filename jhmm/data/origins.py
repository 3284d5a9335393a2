"""Where data came from, so that results can go back as a table of the same library and rows."""

import weakref
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import NamedTuple

import numpy as np

from jhmm.data.arrays import is_number
from jhmm.data.containers import Batch
from jhmm.data.frames import Native, frame_of, library_of
from jhmm.data.indexes import index_of_rows
from jhmm.extras import import_extra
from jhmm.struct import Struct


class Origin(NamedTuple):
    """What a `Sequence` or a `Batch` has no place for."""

    index_at: Callable[[int], Native] = lambda number: None  # the pandas index of a sequence, by its number, if any
    library: ModuleType | None = None  # of the tables or columns, if they were any
    is_one_table: bool = False  # whether the sequences were split from one
    id_column: str | None = None  # the name of the column that it was split by


origins: weakref.WeakKeyDictionary[Struct, Origin] = weakref.WeakKeyDictionary()


def origin_of(data: object) -> Origin:
    """Return the origin of anything that a query takes."""
    if isinstance(data, Struct):
        return origins.get(data, Origin())
    if isinstance(data, list) and not all(map(is_number, data)):
        each = [origin_of(item) for item in data]
        return Origin(lambda number: each[number].index_at(0), each[0].library)
    parts = list(data.values()) if isinstance(data, Mapping) else data if isinstance(data, tuple) else [data]
    index = index_of_rows(data)
    return Origin(lambda number: index, next(filter(None, map(library_of, parts)), None))


def table_like(columns: dict[str, np.ndarray], data: object, batch: Batch) -> Native:
    """Return columns in the order of `Ragged.to_rows` as a table that lines up with the data, packed in `batch`."""
    origin, lengths = origin_of(data), np.asarray(batch.lengths)
    numbers = None if batch.single or origin.is_one_table else np.repeat(np.arange(len(batch)), lengths)
    if origin.library is not None and origin.library.__name__ != "pandas":
        return frame_of(columns if numbers is None else {"sequence": numbers} | columns, origin.library)

    pandas = import_extra("pandas", "tables")
    rows = None if batch.table_rows is None else np.asarray(batch.table_rows)
    if origin.is_one_table and origin.index_at(0) is None:
        return pandas.DataFrame(columns, None if rows is None else np.sort(rows).astype(np.int64))
    first, *rest = (
        pandas.RangeIndex(length, name=None if numbers is None else "step") if index is None else index[:length]
        for index, length in zip(map(origin.index_at, range(len(batch))), lengths.tolist(), strict=True)
    )
    index = first.append(rest) if rest else first
    if numbers is not None:
        levels = map(index.get_level_values, range(index.nlevels))
        index = pandas.MultiIndex.from_arrays([numbers, *levels], names=["sequence", *index.names])
    return pandas.DataFrame(columns, index if rows is None else index[np.argsort(rows)])
