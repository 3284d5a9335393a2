"""The one way in for the tables and columns of pandas, Polars, Arrow and whatever else Narwhals takes."""

import sys
from collections.abc import Hashable, Iterable
from types import ModuleType, NoneType
from typing import TYPE_CHECKING, Any, TypeAlias

import jax
import numpy as np

from jhmm.struct import Node

if TYPE_CHECKING:
    import narwhals.stable.v2 as nw

Native: TypeAlias = Any
"""A table, a column or an index, in whatever type its own library gives it."""

_OWN = (np.ndarray, list, tuple, dict, NoneType, int, float, str, range, np.generic, Node, jax.Array)


def _narwhals() -> ModuleType:
    import narwhals.stable.v2  # on first use, so that arrays never wait for it

    return narwhals.stable.v2


def _is(value: object, library: str, *classes: str) -> bool:
    """Return whether a value is of some classes of a library, without importing that."""
    module = sys.modules.get(library)
    return module is not None and isinstance(value, tuple(getattr(module, name) for name in classes))


def native(value: Native) -> Native:
    """Return Arrow's arrays and batches, and labelled xarray data, as their nearest kin that Narwhals takes."""
    if isinstance(value, _OWN):
        return value
    if _is(value, "pyarrow", "Array"):
        return sys.modules["pyarrow"].chunked_array([value])
    if _is(value, "pyarrow", "RecordBatch"):
        return sys.modules["pyarrow"].Table.from_batches([value])
    if _is(value, "xarray", "DataArray") and value.indexes:
        if value.ndim <= 2:
            return value.to_pandas()
        if value.dims[-1] in value.indexes:
            raise ValueError(
                f"A DataArray with the axes {value.dims} cannot be read by the labels of {value.dims[-1]!r}. Pass "
                "list(array), which is a sequence for each entry of the first axis, or .to_numpy() to go by position."
            )
    return value


def is_frame(value: object) -> bool:
    """Return whether a value is a table."""
    if isinstance(value, _OWN):
        return False
    nw, value = _narwhals(), native(value)
    if _is(value, "pandas", "DataFrame"):  # Narwhals would raise for columns of one name
        return True
    return isinstance(nw.from_native(value, pass_through=True), nw.DataFrame | nw.LazyFrame)


def _series(value: object) -> "nw.Series | None":
    """Return a column as Narwhals wraps it, and None for anything else."""
    if isinstance(value, _OWN) or is_frame(value):
        return None
    nw, value = _narwhals(), native(value)
    if _is(value, "pandas", "Index") or _is(value, "pandas.api.extensions", "ExtensionArray"):
        value = sys.modules["pandas"].Series(value)
    wrapped = nw.from_native(value, series_only=True, pass_through=True)
    return wrapped if isinstance(wrapped, nw.Series) else None


def _table(frame: Native, name: str) -> "nw.DataFrame":
    """Return a table as Narwhals wraps it, with one string to name each column."""
    nw, frame = _narwhals(), native(frame)
    if _is(frame, "pandas", "DataFrame") and not all(isinstance(label, str) for label in frame.columns):
        if frame.columns.nlevels > 1:
            raise ValueError(
                f"{name} has nested column names, such as {frame.columns[0]!r}. Give each column one name, as "
                "table.columns = ['_'.join(map(str, names)) for names in table.columns] does."
            )
        frame = frame.rename(columns=str)
    try:
        table = nw.from_native(frame)
    except nw.exceptions.DuplicateError as error:
        raise ValueError(f"{name} has columns of the same name; rename or drop them. {error}") from None
    if isinstance(table, nw.LazyFrame):
        raise ValueError(f"{name} is a query that has not been run; pass its result, as .collect() gives it.")
    return table


def has_names(frame: Native) -> bool:
    """Return whether a table's columns have names, and not the numbers that pandas counts them by."""
    frame = native(frame)
    return not _is(frame, "pandas", "DataFrame") or list(frame.columns) != list(range(frame.shape[1]))


def columns_of(frame: Native, name: str) -> dict[str, Native]:
    """Return a table's columns by name. Those of pandas keep their index."""
    return {column.name: column.to_native() for column in _table(frame, name).iter_columns()}


def select_columns(frame: Native, names: Iterable[str], name: str) -> Native:
    """Return a table of some columns, in the order given."""
    table, names = _table(frame, name), list(names)
    if absent := [label for label in names if label not in table.columns]:
        raise ValueError(f"{name} lacks the columns {absent}; it has {table.columns}.")
    return table.select(names).to_native()


def take_rows(frame: Native, rows: np.ndarray, name: str) -> Native:
    """Return some rows of a table, by their positions."""
    return _table(frame, name)[rows].to_native()


def keep_columns(data: Native, names: tuple[str, ...] | None) -> Native:
    """Drop from a table, or a list of them, the columns that a model does not read, whatever they hold."""
    if names is None:
        return data
    if isinstance(data, list) and any(map(is_frame, data)):
        return [keep_columns(item, names) for item in data]
    return select_columns(data, names, "data") if is_frame(data) and has_names(data) else data


def name_of(column: object) -> str | None:
    """Return the name of a column, if it is one and has one."""
    name = getattr(_series(column), "name", None)
    return None if name is None else str(name) or None


def library_of(value: object) -> ModuleType | None:
    """Return the library of a table or a column, and None for anything else."""
    wrapped = _table(value, "data") if is_frame(value) else _series(value)
    return None if wrapped is None else _narwhals().get_native_namespace(wrapped)


def frame_of(columns: dict[str, np.ndarray], library: ModuleType) -> Native:
    """Return columns as a table of some library."""
    return _narwhals().from_dict(columns, backend=library).to_native()


def entries_of(column: object) -> np.ndarray | None:
    """Return a column's entries, with NaN, None or NA at gaps, and None for what is no column."""
    if (series := _series(column)) is None:
        return None
    nw = _narwhals()
    if series.dtype in (nw.Categorical, nw.Enum, nw.Struct):  # Arrow's to_numpy fills the gaps of a dictionary
        return np.fromiter(series.to_list(), object, len(series))
    return (series.cast(nw.Float64) if series.dtype == nw.Int128 else series).to_numpy()


def categories_of(column: object) -> list[Hashable] | None:
    """Return None unless a column is categorical, and then its categories if it declares them in some order."""
    if (series := _series(column)) is None:
        return None
    nw = _narwhals()
    if series.dtype not in (nw.Categorical, nw.Enum):
        return None
    if series.implementation.is_pandas_like():
        declared = series.to_native().dtype.name == "category"
    else:  # otherwise the order is that in which the library happened to meet them
        declared = nw.is_ordered_categorical(series)
    return series.cat.get_categories().to_list() if declared else []


def index_of(value: object) -> Native:
    """Return the pandas index of a table or a column, and None if it has none."""
    if isinstance(value, _OWN):
        return None
    value = native(value)
    return value.index if _is(value, "pandas", "DataFrame", "Series") else None


def is_row(value: object) -> bool:
    """Return whether a value is one row of a pandas table, as its index of column names shows."""
    index = index_of(value)
    return index is not None and not is_frame(value) and all(isinstance(label, str | tuple) for label in index)


def row_as_frame(row: Native) -> Native:
    """Return a pandas Series as a table of one row."""
    return native(row).to_frame().T.reset_index(drop=True)
