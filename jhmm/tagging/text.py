"""Check sentences and their tags."""

import itertools
import reprlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np


def _as_list(value: Any, name: str, of: str) -> list[Any]:
    if type(value).__name__ == "ItemSequence":  # python-crfsuite's
        return value.items()
    if isinstance(value, str | bytes | Mapping | set) or not isinstance(value, Iterable):
        hint = " Split text into words first, and pass one sentence as [sentence]." if isinstance(value, str) else ""
        raise ValueError(f"{name} is {reprlib.repr(value)}, but must be a list of {of}.{hint}")
    return list(value)


def read_lists(sentences: Any, name: str) -> list[list[Any]]:
    """Return a list for each sentence, of whatever it holds for each word."""
    return [
        _as_list(sentence, f"In {name}, sentence {number}", "one entry a word")
        for number, sentence in enumerate(_as_list(sentences, name, "sentences"))
    ]


def read_strings(sentences: Any, name: str, gaps: bool = False) -> list[list[Any]]:
    """Return a list of strings for each sentence. With `gaps`, None is welcome among them."""
    lists = read_lists(sentences, name)
    for number, sentence in enumerate(lists):
        for place, entry in enumerate(sentence):
            if not isinstance(entry, str) and not (gaps and entry is None):
                raise ValueError(
                    f"In {name}, sentence {number}, word {place} is {reprlib.repr(entry)}, but must be a string"
                    f"{', or None where unknown' if gaps else ''}."
                )
    return lists


def require_aligned(first: list[list[Any]], second: list[list[Any]], units: tuple[str, str]) -> None:
    """Refuse two lists of sentences that differ in shape. `units` says what each holds."""
    if len(first) != len(second):
        raise ValueError(f"There are {len(first)} sentences of {units[0]}, but {len(second)} of {units[1]}.")
    for number, (left, right) in enumerate(zip(first, second, strict=True)):
        if len(left) != len(right):
            raise ValueError(
                f"The {units[0]} and {units[1]} of sentence {number} differ in number: it has {len(left)} {units[0]}, "
                f"{reprlib.repr(left)}, but {len(right)} {units[1]}. Give one of each for every word."
            )


def require_words(sentences: list[list[Any]]) -> None:
    """Refuse a training set without a word."""
    if not any(sentences):
        raise ValueError("There is no data to train on: no sentence has a word.")


def flat(sentences: Iterable[Iterable[Any]]) -> list[Any]:
    """Return the entries of all sentences, one after another."""
    return list(itertools.chain.from_iterable(sentences))


def lengths_of(sentences: list[list[Any]]) -> np.ndarray:
    """Return the number of words in each sentence, [N]."""
    return np.fromiter(map(len, sentences), int, len(sentences))


def regroup(entries: Iterable[Any], sentences: list[list[Any]]) -> list[list[Any]]:
    """Undo `flat`."""
    remaining = iter(entries)
    return [list(itertools.islice(remaining, len(sentence))) for sentence in sentences]


def word_shape(word: str) -> str:
    """Return a word's kinds of character, with runs as one: "Xx-d" for "Covid-19"."""
    kinds = ("X" if c.isupper() else "x" if c.isalpha() else "d" if c.isdigit() else c for c in word)
    return "".join(kind for kind, _ in itertools.groupby(kinds))
