"""Text and categorical data, held as numbers that count into a tuple of levels."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import TypeAlias

import jax
import numpy as np
from jax import Array

from jhmm.data.arrays import Channel, Columns, Place, is_gap, not_numbers, to_array, to_entries
from jhmm.data.frames import categories_of
from jhmm.numerics import float_dtype, is_traced, namespace
from jhmm.struct import static

Level: TypeAlias = str | int | float
Levels: TypeAlias = tuple[Level, ...]
Numbers: TypeAlias = np.ndarray | Array


@dataclasses.dataclass(frozen=True)
class Unreadable:
    """Stands for a column of dates or the like, which is an error only once something reads it."""

    error: str


Kind: TypeAlias = Levels | Unreadable | None
"""What a column holds: the numbers of levels, nothing of use, or else plain numbers."""


class Coded(Channel):
    """Entries that each have the level `levels[value]`, or NaN at a gap."""

    values: Numbers
    levels: Levels = static()

    def numbers(self, what: str) -> Numbers:
        """Return the entries themselves, which must be numbers."""
        if text := [level for level in self.levels if isinstance(level, str)]:
            raise not_numbers(what, text[0])
        return look_up(self.values, self.levels)


class Codes(Coded):
    """Entries whose levels are a model's own symbols, so that it reads the values as they are."""

    def numbers(self, what: str) -> Numbers:
        return self.values


class MixedColumns(Columns):
    """A table in which some columns are not plain numbers."""

    kinds: tuple[Kind, ...] = static()

    def column(self, name: str, what: str) -> Numbers | Coded:
        values, kind = Columns(self.values, self.names).column(name, what), self.kinds[self.names.index(name)]
        if isinstance(kind, Unreadable):
            raise ValueError(kind.error)
        return values if kind is None else Coded(values, kind)

    def select(self, names: tuple[str, ...], what: str) -> Numbers:
        values = Columns(self.values, self.names).select(names, what)
        if all(self.kinds[self.names.index(name)] is None for name in names):
            return values
        columns = [numbers_of(self.column(name, what), f"{what}, column {name!r},") for name in names]
        return namespace(columns).stack(columns, 1)

    @property
    def numeric_names(self) -> tuple[str, ...]:
        """The columns that can be read as numbers."""
        pairs = zip(self.names, self.kinds, strict=True)
        return tuple(name for name, kind in pairs if not isinstance(kind, Unreadable) and are_numbers(kind or ()))


def table_of(values: Numbers, names: tuple[str, ...], kinds: tuple[Kind, ...]) -> Columns:
    """Return columns [T, D] of some kinds."""
    return Columns(values, names) if all(kind is None for kind in kinds) else MixedColumns(values, names, kinds)


def has_levels(tree: object) -> bool:
    """Return whether converted data hold anything but plain numbers."""
    nodes = jax.tree.leaves(tree, lambda node: isinstance(node, Channel))
    return any(isinstance(node, Coded | MixedColumns) for node in nodes)


def are_numbers(levels: Levels) -> bool:
    """Return whether no level is text."""
    return not any(isinstance(level, str) for level in levels)


def numbers_of(column: Numbers | Coded, what: str) -> Numbers:
    """Return a column as plain numbers."""
    return column.numbers(what) if isinstance(column, Coded) else column


def _plain(entry: Hashable) -> Level:
    """Return an entry as a value that a file can hold. Anything else, such as an interval, goes by its text."""
    entry = entry.item() if isinstance(entry, np.number | np.bool_) else entry
    if isinstance(entry, bytes):
        return entry.decode()
    return entry if type(entry) in (int, float, bool) else str(entry)  # type: ignore[return-value]


def in_order(levels: Iterable[Level]) -> Levels:
    """Sort levels, with numbers before text."""
    return tuple(sorted(levels, key=lambda level: (isinstance(level, str), level)))


def read_levels(levels: Iterable[Hashable], name: str) -> Levels:
    """Check levels that a user lists."""
    entries = list(levels) if isinstance(levels, str) else to_entries(levels, name).tolist()
    if not isinstance(entries, list) or any(map(is_gap, entries)) or len(set(map(_plain, entries))) != len(entries):
        raise ValueError(f"{name} is {levels!r}, but must be a list of different strings or numbers.")
    return tuple(map(_plain, entries))


def to_column(value: object, name: str) -> Numbers | Coded:
    """Convert entries of one kind: numbers to an array, and text or categories to their codes."""
    array, declared = to_entries(value, name), categories_of(value)
    if declared is None and (is_traced(array) or array.dtype.kind not in "OSTU"):
        return to_array(array, name)
    entries = array.ravel().tolist()
    if declared is None and not any(issubclass(kind, str | bytes) for kind in set(map(type, entries))):
        return to_array(array, name)
    found = {entry: _plain(entry) for entry in set(entries) if not is_gap(entry)}
    if declared is None and not all(isinstance(entry, str | bytes) for entry in found):
        return to_array(array, name)  # which names the first text among the numbers
    levels = tuple(map(_plain, declared)) if declared else in_order(set(found.values()))
    places = {level: place for place, level in enumerate(levels)}
    codes = {entry: places[level] for entry, level in found.items()}
    values = np.fromiter((codes.get(entry, np.nan) for entry in entries), np.float32, len(entries))
    return Coded(values.reshape(array.shape), levels)


def look_up(codes: Numbers, table: Iterable[Level]) -> Numbers:
    """Return `table[codes]` for a table of numbers. Codes that are not finite stay as they are."""
    xp = namespace(codes)
    entries, known = xp.asarray(np.array([*table, 0], float if xp is np else codes.dtype)), xp.isfinite(codes)
    return xp.where(known, entries[xp.where(known, codes, 0).astype(np.int32)], codes)


def recode(column: Numbers | Coded, levels: Levels) -> Numbers:
    """Return the place of each entry among `levels`, with NaN at a gap and inf for an entry that is not among them."""
    if isinstance(column, Coded):
        if column.levels == levels:
            return column.values
        places = {level: place for place, level in enumerate(levels)}
        return look_up(column.values, [places.get(level, np.inf) for level in column.levels])
    xp = namespace(column)
    column = column if column.dtype.kind == "f" else column.astype(float if xp is np else float_dtype())
    # They are compared as the data were rounded. The last stands for whatever lies beyond.
    numbers = np.array([*(np.inf if isinstance(level, str) else level for level in levels), np.inf], column.dtype)
    order = np.argsort(numbers)
    found = xp.searchsorted(numbers[order], column).clip(0, len(levels))
    known = (xp.asarray(numbers[order])[found] == column) & xp.isfinite(column)
    codes = xp.where(known, xp.asarray(order.astype(np.float32))[found], np.inf)
    return xp.where(xp.isnan(column), np.nan, codes)


def known_codes(column: Numbers | Coded, levels: Levels, name: str, fix: str, place: Place | None) -> Numbers:
    """As `recode`, but given a `place`, refuse a concrete entry that is not among the levels."""
    codes = recode(column, levels)
    if place is not None and not is_traced(codes) and np.isinf(codes).any():
        index = tuple(np.argwhere(np.isinf(codes))[0].tolist())
        entry = column.levels[int(column.values[index])] if isinstance(column, Coded) else column[index].item()
        shown = ", ".join(map(repr, levels[:20])) + ", ..." * (len(levels) > 20)
        raise ValueError(f"{name} at {place(index[:1])} is {entry!r}, but the model knows only {shown}. {fix}")
    return codes
