"""Read tagged text."""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any

from jhmm.data.text_files import text_of
from jhmm.extras import import_extra

_COLUMNS = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
Tagged = tuple[list[list[str]], list[list[Any]]]


def _blocks(text: str) -> Iterator[list[tuple[int, str]]]:
    """Yield the numbered lines between blank ones."""
    lines = enumerate(text.split("\n"), 1)
    return (list(block) for filled, block in itertools.groupby(lines, lambda line: bool(line[1].strip())) if filled)


def _collect(sentences: Iterable[list[tuple[str, Any]]]) -> Tagged:
    kept = [sentence for sentence in sentences if sentence]
    if not kept:
        raise ValueError("it holds no words.")
    return [[word for word, _ in each] for each in kept], [[tag for _, tag in each] for each in kept]


def _fields(number: int, line: str, names: tuple[str, ...]) -> list[str]:
    fields = [field.strip(" ") for field in line.rstrip().split("\t")]
    if len(fields) != len(names) or not all(fields):
        raise ValueError(
            f"line {number} is {line[:80]!r}, but must have {len(names)} fields that are not empty, with tabs between "
            f"them: {', '.join(names)}."
        )
    return fields


def read_tagged(path: str | os.PathLike[str]) -> Tagged:
    """Read `(sentences, tags)` from a file with one word, a tab and a tag on each line.

    A blank line ends a sentence. The file must be UTF-8 and have no header. It is decompressed if its name ends in .gz.
    """

    def read(number: int, line: str) -> tuple[str, str]:
        word, tag = _fields(number, line, ("word", "tag"))
        # Spreadsheets add both, and either would pass for words and tags.
        if number == 1 and word.lower() in ("word", "token") and tag.lower() in ("tag", "label"):
            raise ValueError(f"line 1 is the header {line!r}; remove it.")
        if len(tag) > 2 and tag[0] == tag[-1] == '"':
            raise ValueError(f"line {number} has the tag {tag} in quotes; export the file without quoting.")
        return word, tag

    with text_of(path) as text:
        return _collect([read(*line) for line in block] for block in _blocks(text))


def read_conllu(path: str | os.PathLike[str], column: str = "upos") -> Tagged:
    """Read `(sentences, tags)` from a CoNLL-U file, which may be gzipped. This needs the extra `conllu`.

    Multiword ranges and empty nodes are skipped, and a tag of "_" becomes None.

    Args:
        column: The column that holds the tags, such as "upos", "xpos" or "deprel".
    """
    if column not in _COLUMNS[2:]:
        raise ValueError(f"column is {column!r}, but must be one of {list(_COLUMNS[2:])}.")
    parser, errors = import_extra("conllu.parser", "conllu"), import_extra("conllu.exceptions", "conllu")

    def read(block: list[tuple[int, str]]) -> list[tuple[str, Any]]:
        words: list[tuple[str, Any]] = []
        for number, line in block:
            if line.lstrip().startswith("#"):
                continue
            fields = dict(zip(_COLUMNS, _fields(number, line, _COLUMNS), strict=True))
            try:
                index = parser.parse_id_value(fields["id"])
            except errors.ParseException as error:
                raise ValueError(f"line {number}: {error}") from None
            if isinstance(index, tuple):
                continue
            if index != len(words) + 1:
                raise ValueError(
                    f"a word, on line {number}, has the id {fields['id']}, but {len(words) + 1} is due. Words count "
                    "from 1, and one blank line ends a sentence."
                )
            words.append((fields["form"], parser.parse_nullable_value(fields[column])))
        return words

    with text_of(path) as text:
        return _collect(map(read, _blocks(text)))
