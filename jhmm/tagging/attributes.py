"""Features of words by name, in the forms that python-crfsuite takes, as a sparse matrix."""

import itertools
import reprlib
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from jhmm.tagging.vocabulary import Vocabulary

_MANY = list | tuple | set | frozenset


def _text(name: Any) -> str:
    if isinstance(name, bytes):
        return name.decode()
    if not isinstance(name, str):
        raise ValueError(f"the name of a feature is {reprlib.repr(name)}, but must be a string")
    return name


def _is_scalar(value: object) -> bool:
    return hasattr(value, "__float__") and not isinstance(value, str | bytes) and not getattr(value, "ndim", 0)


def _by_entry(item: object) -> object:
    """Return a vector of numbers as a dict by the place of each entry, and anything else as it is."""
    if getattr(item, "ndim", 0):
        item = np.asarray(item).tolist()
    if isinstance(item, list | tuple) and item and not isinstance(item[0], str | bytes):
        if any(isinstance(entry, str | bytes) for entry in item):
            raise ValueError(f"{reprlib.repr(item)} mixes strings and numbers; give each kind a feature of its own")
        return {str(place): entry for place, entry in enumerate(item)}
    return item


def _append(item: Any, prefix: str, names: list[str], values: list[float]) -> None:
    """Append one word's features. Nested names are joined by colons, and a string value is part of the name."""
    item = _by_entry(item)
    if not isinstance(item, dict | Mapping):
        if isinstance(item, str | bytes) or not isinstance(item, Iterable):
            raise ValueError(f"the features are {reprlib.repr(item)}, but must be a list of strings or a dict")
        listed = [prefix + (name if type(name) is str else _text(name)) for name in item]
        names += sorted(listed) if isinstance(item, set | frozenset) else listed  # the same numbers in every run
        values += [1.0] * len(listed)
        return
    for key, value in item.items():
        name = prefix + (key if type(key) is str else _text(key))
        if type(value) is str:
            names.append(f"{name}:{value}")
            values.append(1.0)
        elif isinstance(value, float | int) or _is_scalar(value):
            if not abs(number := float(value)) < 1e19:  # its square must fit in float32
                raise ValueError(f"the feature {name!r} is {value!r}, but must be finite and under 1e19 in size")
            names.append(name)
            values.append(number)
        elif isinstance(value, str | bytes | Mapping | _MANY) or getattr(value, "ndim", 0) > 0:
            _append([value] if isinstance(value, str | bytes) else value, f"{name}:", names, values)
        else:
            raise ValueError(
                f"the feature {name!r} is {reprlib.repr(value)}, but must be a string, a number, a bool, a list of "
                "strings, a vector of numbers or a dict; leave it out where it has no value"
            )


def _to_rows(sentences: Iterable[list[Any]], number: Callable[[list[str]], Iterable[int]]) -> tuple[np.ndarray, ...]:
    """Return the values and numbers of all words' features, and where each word's begin and the last one's end."""
    values, indices, bounds = array("d"), array("q"), array("q", [0])
    for count, sentence in enumerate(sentences):
        names: list[str] = []
        own: list[float] = []
        for place, item in enumerate(sentence):
            try:
                _append(item, "", names, own)
            except (ValueError, TypeError) as error:
                raise ValueError(f"In sentence {count}, word {place}: {error}.") from None
            bounds.append(len(indices) + len(names))
        values.extend(own)
        indices.extend(number(names))
    return np.array(values), np.array(indices, int), np.array(bounds)


def _matrix(values: np.ndarray, indices: np.ndarray, bounds: np.ndarray, width: int) -> Any:
    from scipy.sparse import csr_array  # slow to import

    matrix = csr_array((values * (indices >= 0), indices.clip(0), bounds), (len(bounds) - 1, max(width, 1)))
    matrix.eliminate_zeros()
    return matrix


def collect_features(sentences: Iterable[list[Any]]) -> tuple[Vocabulary, Any]:
    """Return the names of all features, and each word's values as a SciPy matrix, [words, features]."""
    numbers: dict[str, int] = defaultdict(itertools.count().__next__)
    values, indices, bounds = _to_rows(sentences, lambda names: map(numbers.__getitem__, names))
    return Vocabulary(numbers), _matrix(values, indices, bounds, len(numbers))


def look_up_features(sentences: Iterable[list[Any]], known: Vocabulary) -> Any:
    """Return the matrix of `collect_features` for features already numbered. Others are left out."""
    numbers = known.indices
    values, indices, bounds = _to_rows(sentences, lambda names: map(numbers.get, names, itertools.repeat(-1)))
    return _matrix(values, indices, bounds, len(known))
