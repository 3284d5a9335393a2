"""Between strings and indices."""

import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jhmm.analysis.segments import read_path
from jhmm.data.arrays import refuse
from jhmm.struct import Struct, static

_indices: weakref.WeakKeyDictionary["Vocabulary", dict[str, int]] = weakref.WeakKeyDictionary()


class Vocabulary(Struct):
    """Distinct strings, numbered from 0 in order of first appearance.

    >>> from jhmm import tagging
    >>> words = tagging.Vocabulary(["to", "be", "or", "not", "to", "be"])
    >>> words.encode(["not", "seen"]).tolist(), words.decode([1, -1])
    ([3, -1], ['be', None])
    """

    strings: tuple[str, ...] = static()

    def __init__(self, strings: Iterable[str]) -> None:
        distinct = dict.fromkeys(_many(strings))
        for string in distinct:
            if not isinstance(string, str):
                raise ValueError(f"A vocabulary holds strings, but was given {string!r}.")
        self._assign(strings=tuple(map(str, distinct)))

    @property
    def indices(self) -> dict[str, int]:
        """A dict from each string to its index."""
        if self not in _indices:
            _indices[self] = dict(zip(self.strings, itertools.count()))
        return _indices[self]

    def encode(self, strings: Iterable[str | None], unknown: int = -1) -> np.ndarray:
        """Return the index of each string, [n], or `unknown` for a string that is not in the vocabulary."""
        indices: dict[Any, int] = self.indices
        return np.fromiter(map(indices.get, _many(strings), itertools.repeat(unknown)), np.int32)

    def decode(self, indices: Any) -> list[Any]:
        """Return the string for each of the indices, [n], or None for an index of -1."""
        numbers = read_path(indices, "indices")
        cause = f"but the vocabulary has {len(self)} strings"
        refuse(numbers >= len(self), numbers, "The index", cause, lambda index: f"place {index[0]}")
        return [None if number < 0 else self.strings[number] for number in numbers.tolist()]

    def __len__(self) -> int:
        return len(self.strings)

    def __iter__(self) -> Iterator[str]:
        return iter(self.strings)

    def __contains__(self, string: object) -> bool:
        return string in self.indices

    def __repr__(self) -> str:
        shown = ", ".join(map(repr, self.strings[:20]))
        return f"Vocabulary([{shown}{f', and {len(self) - 20:,} more' if len(self) > 20 else ''}])"


def _many(strings: Any) -> Any:
    if isinstance(strings, str):
        raise ValueError(f"Got the one string {strings!r}, but need a list of strings.")
    return strings
