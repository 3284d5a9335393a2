"""Read tagged text."""

import gzip
import os
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

from jhmm.extras import import_extra

_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
Tagged = tuple[list[list[str]], list[list[Any]]]


def _blocks(path: str | os.PathLike[str]) -> Iterator[list[tuple[int, str]]]:
    """Yield the numbered lines between blank ones."""
    opener: Any = gzip.open if os.fspath(path).endswith(".gz") else open
    block: list[tuple[int, str]] = []
    try:
        with opener(path, "rt", encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if line.strip():
                    block.append((number, line.rstrip("\n")))
                elif block:
                    yield block
                    block = []
    except (OSError, EOFError, UnicodeError, zlib.error) as error:
        raise ValueError(f"Cannot read {path} as UTF-8 text: {error}") from None
    if block:
        yield block


def _collect(path: Any, sentences: Iterable[list[tuple[str, Any]]]) -> Tagged:
    kept = [sentence for sentence in sentences if sentence]
    if not kept:
        raise ValueError(f"{path} holds no words.")
    return [[word for word, _ in each] for each in kept], [[tag for _, tag in each] for each in kept]


def _fields(path: Any, number: int, line: str, names: tuple[str, ...]) -> list[str]:
    fields = [field.strip(" ") for field in line.rstrip().split("\t")]
    if len(fields) != len(names) or not all(fields):
        raise ValueError(
            f"{path}, line {number}, is {line[:80]!r}, but must have {len(names)} fields that are not empty, with "
            f"tabs between them: {', '.join(names)}."
        )
    return fields


def read_tagged(path: str | os.PathLike[str]) -> Tagged:
    """Return `(sentences, tags)` from lines of a word, a tab and a tag, with a blank line after each sentence.

    The file is UTF-8 without a header, and gzipped if its name ends in .gz.
    """

    def read(number: int, line: str) -> tuple[str, str]:
        word, tag = _fields(path, number, line, ("word", "tag"))
        return word, tag

    return _collect(path, ([read(*line) for line in block] for block in _blocks(path)))


def read_conllu(path: str | os.PathLike[str], column: str = "upos") -> Tagged:
    """Return `(sentences, tags)` from a CoNLL-U file, which may be gzipped. It needs the extra `conllu`.

    Multiword ranges and empty nodes are left out, and a tag of "_" becomes None.

    Args:
        column: The one that holds the tags, such as "upos", "xpos" or "deprel".
    """
    if column not in _COLUMNS[2:]:
        raise ValueError(f"column is {column!r}, but must be one of {list(_COLUMNS[2:])}.")
    parser, errors = import_extra("conllu.parser", "conllu"), import_extra("conllu.exceptions", "conllu")

    def read(block: list[tuple[int, str]]) -> list[tuple[str, Any]]:
        words: list[tuple[str, Any]] = []
        for number, line in block:
            if line.lstrip().startswith("#"):
                continue
            fields = dict(zip(_COLUMNS, _fields(path, number, line, _COLUMNS), strict=True))
            try:
                index = parser.parse_id_value(fields["id"])
            except errors.ParseException as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
            if isinstance(index, tuple):
                continue
            if index != len(words) + 1:
                raise ValueError(
                    f"{path}, line {number}, has the id {fields['id']}, but {len(words) + 1} is due. Words count from "
                    "1, and one blank line ends a sentence."
                )
            words.append((fields["form"], parser.parse_nullable_value(fields[column])))
        return words

    return _collect(path, map(read, _blocks(path)))
