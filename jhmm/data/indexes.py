"""Pair what belongs together: rows by their pandas index, and sequences by their ids."""

from collections.abc import Hashable, Iterator, Mapping

import numpy as np

from jhmm.data.frames import Native, columns_of, entries_of, index_of, is_frame, native


def _each_index(value: object) -> Iterator[Native]:
    if isinstance(value, Mapping | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _each_index(part)
    elif (index := index_of(value)) is not None:
        yield index


def index_of_rows(x: object) -> Native:
    """Return the pandas index of one sequence, which for several channels is the first one's, or None."""
    return next(_each_index(x), None)


def align(value: Native, index: Native, name: str, sorted_only: bool = False) -> Native:
    """Return a column, a table, or a dict or tuple of them with any pandas rows in the order of `index`.

    Args:
        sorted_only: The index is only one among equals, so it tells the order of the steps only if it is sorted.
    """
    if index is None:
        return value
    if isinstance(value, Mapping):
        return {key: align(part, index, f"{name}[{key!r}]", sorted_only) for key, part in value.items()}
    if isinstance(value, tuple):
        return tuple(align(part, index, f"{name}[{i}]", sorted_only) for i, part in enumerate(value))
    own = index_of(value)
    if own is None or own.equals(index) or len(own) != len(index):  # another length is refused with the shapes
        return value
    if not (own.is_unique and index.is_unique):
        cause = "and some labels repeat"
    elif (absent := ~index.isin(own) if own.nlevels == index.nlevels else np.ones(len(index), bool)).any():
        cause = f"and lacks the label {index[absent].tolist()[0]!r}"
    elif sorted_only and not index.is_monotonic_increasing:
        cause = "so the order of the steps cannot be told"
    else:
        return native(value).take(own.get_indexer(index))
    raise ValueError(
        f"The index of {name} differs from that of the other data, {cause}. Give them one index, or pass "
        ".to_numpy() to pair rows by position."
    )


def align_parts(x: Native, name: str, **parts: Native) -> tuple[Native, ...]:
    """Return observations and the parts that go with them, all in the order of the observations' rows."""
    if (index := index_of_rows(x)) is not None:
        return align(x, index, name, True), *(align(part, index, key) for key, part in parts.items())
    indexes = list(_each_index(parts))
    if any(not other.equals(indexes[0]) and len(other) == len(indexes[0]) for other in indexes[1:]):
        named = " and ".join(key for key, part in parts.items() if index_of_rows(part) is not None)
        raise ValueError(
            f"The indexes in {named} differ, and {name} has none to tell the order of its rows. Give them all one "
            "index, or pass .to_numpy() to pair rows by position."
        )
    return x, *parts.values()


def by_id(values: Native, ids: tuple[Hashable, ...] | None, name: str, unit: str = "id") -> Native:
    """Return what is given for each sequence in the order of `ids`, if it says which sequence each entry is for.

    A dict does, by its keys, a pandas Series, by its index, and a table of two columns, by the first.
    """
    index = index_of(values)
    if ids is None or not (isinstance(values, Mapping) or is_frame(values) or index is not None):
        if isinstance(values, Mapping):
            raise ValueError(f"{name} is a dict, but the data have no ids; give a flat list, or split(by=).")
        return values
    if isinstance(values, Mapping):
        keys, entries = list(values), list(values.values())
    else:
        columns = list(columns_of(values, name).values()) if is_frame(values) else [values]
        if index is not None and len(columns) == 1:
            # Such an index more likely counts the rows of the long table.
            if index.name is None and index.dtype.kind in "iu" and len(index) > len(ids):
                raise ValueError(
                    f"{name} has {len(index)} entries; give one for each {unit}, of which there are {len(ids)}."
                )
            columns = [index, *columns]
        if len(columns) != 2:
            raise ValueError(f"{name} is a table, so it must have two columns: the {unit}, and then the value.")
        keys, entries = map(to_list, columns)
    found = dict(zip(keys, entries, strict=True))
    if len(found) < len(keys):
        raise ValueError(f"{name} has several entries for one {unit}; give each {unit} once.")
    if absent := [key for key in ids if key not in found]:
        raise ValueError(
            f"{name} has no entry for the {unit} {absent[0]!r}; its own begin {keys[:5]}. Index it by {unit}, or "
            f"pass a list in the order that begins {list(ids[:5])}."
        )
    return [found[key] for key in ids]


def to_list(values: Native) -> list[Hashable]:
    """Return a flat column of ids or classes as Python values."""
    if index_of(values) is None and not hasattr(values, "tolist") and (entries := entries_of(values)) is not None:
        values = entries
    if isinstance(values, np.ndarray) and values.dtype == "datetime64[ns]":  # these would come as integers
        values = values.astype("datetime64[us]")
    return native(values).tolist() if hasattr(native(values), "tolist") else list(values)
