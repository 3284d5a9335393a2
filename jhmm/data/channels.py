"""Convert the observations, labels or covariates of one sequence, or of one step."""

from collections.abc import Mapping
from typing import TypeAlias

import jax
import numpy as np

from jhmm.data.arrays import Channel, Columns, is_number, is_numeric_array
from jhmm.data.frames import Native, columns_of, has_names, index_of, is_frame, is_row, name_of, row_as_frame
from jhmm.data.indexes import align, index_of_rows
from jhmm.data.levels import Coded, Kind, Numbers, Unreadable, table_of, to_column

Channels: TypeAlias = "Numbers | Channel | dict[str, Channels] | tuple[Channels, ...]"


def to_table(columns: Mapping[str, Native], name: str) -> Columns:
    """Convert columns of one length. What is wrong with one is held back until something reads it."""
    arrays: list[Numbers] = []
    kinds: list[Kind] = []
    for label, column in columns.items():
        try:
            converted = to_column(column, f"{name}, column {label!r},")
            values = converted.values if isinstance(converted, Coded) else converted
            if values.ndim > 1:
                raise ValueError(f"{name}, column {label!r}, has several values a row; give each a column of its own.")
        except ValueError as error:
            arrays.append(np.full(len(column), np.nan, np.float32))
            kinds.append(Unreadable(str(error)))
        else:
            arrays.append(values)
            kinds.append(converted.levels if isinstance(converted, Coded) else None)
    if not arrays:
        raise ValueError(f"{name} holds no data: the table has no columns.")
    return table_of(np.stack(arrays, 1), tuple(columns), tuple(kinds))


def to_channels(value: object, name: str) -> Channels:
    """Convert one sequence: to an array, to codes, to `Columns`, or to a dict or tuple of those."""
    if isinstance(value, Channel) or is_numeric_array(value):
        return value
    if isinstance(value, Mapping):
        return {key: to_channels(part, f"{name}[{key!r}]") for key, part in value.items()}
    if isinstance(value, tuple) and not all(map(is_number, value)):
        return tuple(to_channels(part, f"{name}[{i}]") for i, part in enumerate(value))
    if is_frame(value):
        table = to_table(columns_of(value, name), name)
        return table if has_names(value) or type(table) is not Columns else table.values
    column = to_column(value, name)
    if (column.values if isinstance(column, Coded) else column).ndim == 0:
        fix = "list(text) makes a step of each letter" if isinstance(value, str) else "one step is written [value]"
        raise ValueError(f"{name} is the single value {value!r:.80}, not a sequence; {fix}.")
    return column


def to_labels(labels: object, name: str) -> Channels:
    """Convert known states: to an array, or for several chains to a dict or tuple of arrays."""
    converted = to_channels(columns_of(labels, name) if is_frame(labels) else labels, name)

    def states(part: Numbers | Channel) -> Numbers | Channel:
        if isinstance(part, Coded) and (text := [level for level in part.levels if isinstance(level, str)]):
            raise ValueError(
                f"{name} has {text[0]!r}, but a label is the number of a state, from 0, or -1 where unknown. Number "
                "them, as labels.map({...}) in pandas or labels.replace_strict({...}) in Polars does."
            )
        return part.numbers(name) if isinstance(part, Coded) else part

    return jax.tree.map(states, converted, is_leaf=lambda node: isinstance(node, Channel))


def to_covariates(covariates: object, name: str) -> Channels:
    """Convert covariates as `to_channels` does, but a column that has a name keeps it."""
    if (label := name_of(covariates)) is not None:
        return to_table({label: covariates}, name)
    if not isinstance(covariates, Mapping):
        return to_channels(covariates, name)

    covariates = align(covariates, index_of_rows(covariates), name, sorted_only=True)

    def entry(key: str, part: Native) -> Channels:
        try:
            return to_channels(part, f"{name}[{key!r}]")
        except ValueError:
            if is_number(part) or is_frame(part):
                raise
            return to_table({key: part}, name)

    return {key: entry(key, part) for key, part in covariates.items()}


def fields_of(row: Native) -> Native:
    """Return a named tuple, such as pandas' `itertuples` yields, as a dict, and anything else as it is."""
    return row._asdict() if isinstance(row, tuple) and hasattr(row, "_asdict") else row


def is_one_row(covariates: Native, size: int) -> bool:
    """Return whether covariates are those of one step: a pandas row, a dict of values, or `size` plain numbers."""
    if isinstance(covariates := fields_of(covariates), Mapping):
        return all(map(is_number, covariates.values()))
    if is_row(covariates):
        return True
    if isinstance(covariates, Channel) or is_frame(covariates) or name_of(covariates) is not None:
        return False
    values = to_column(covariates, "covariates")
    return not isinstance(values, Coded) and values.shape == (size,)


def one_row(value: Native, name: str) -> object:
    """Return one step as a sequence of that step: from a value, a dict of such, a pandas row or a table of one row."""
    if is_frame(value):
        if len(value) != 1:
            raise ValueError(f"{name} is a table of {len(value)} rows, but must be one step.")
        return value
    if index_of(value) is not None:
        return row_as_frame(value)
    if isinstance(value := fields_of(value), Mapping):
        return {key: one_row(part, f"{name}[{key!r}]") for key, part in value.items()}
    if is_number(value) and not hasattr(value, "dtype"):
        return [value]
    return jax.tree.map(lambda values: values[None], to_column(value, name))
