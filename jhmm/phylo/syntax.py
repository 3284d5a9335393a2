"""The quotes, comments and statements that Newick and NEXUS share."""

import re
from typing import TypeVar

T = TypeVar("T")

# A quote opens a name only where a word begins, so the apostrophe in Baird's is a letter.
QUOTED = r"""(?<![^\s(),:;=\]])(?:'(?:[^']|'')*'|"[^"]*")"""
_BRACKET, _BRACKET_OR_QUOTED = re.compile(r"[\[\]]"), re.compile(rf"{QUOTED}|[\[\]]")


def place_in(text: str, index: int) -> str:
    """Name a place in a text, with what precedes it."""
    line, column = text.count("\n", 0, index) + 1, index - text.rfind("\n", 0, index)
    before = " ".join(text[max(index - 30, 0) : index].split())
    return f"line {line}, column {column}" + (f", after {before!r}" if before else "")


def quoted(name: str) -> str:
    """Return a name in quotes."""
    return "'" + name.replace("'", "''") + "'"


def unquoted(word: str) -> str:
    """Return the name that a word stands for."""
    if not re.fullmatch(QUOTED, word):
        return word
    return word[1:-1].replace("''", "'") if word[0] == "'" else word[1:-1]


def without_comments(text: str) -> str:
    """Replace [comments], which may nest, by spaces, so that all else keeps its line and column."""
    pieces, depth, start, index = [], 0, 0, 0
    while match := (_BRACKET if depth else _BRACKET_OR_QUOTED).search(text, index):
        index = match.end()
        if match[0] == "[":
            if not depth:
                pieces.append(text[start : match.start()])
                start = match.start()
            depth += 1
        elif match[0] == "]":
            if not depth:
                raise ValueError(f"The ] at {place_in(text, match.start())} closes no comment; remove it.")
            depth -= 1
            if not depth:
                pieces.append(re.sub(".", " ", text[start:index]))
                start = index
    if depth:
        raise ValueError(f"The comment at {place_in(text, start)} is never closed; end it with ].")
    return "".join([*pieces, text[start:]])


def statements(text: str, start: int) -> list[tuple[int, int]]:
    """Return where each statement from `start` on begins and ends, without its semicolon, which the last may lack."""
    ends = [match.start() for match in re.compile(f"{QUOTED}|;").finditer(text, start) if match[0] == ";"]
    spans = zip([start, *(end + 1 for end in ends)], [*ends, len(text)], strict=True)
    return [(first, last) for first, last in spans if text[first:last].strip()]


def only_tree(trees: list[T]) -> T:
    """Refuse several trees, or none."""
    if len(trees) != 1:
        advice = "; keep the one that you want, such as the consensus" if trees else ""
        raise ValueError(f"There are {len(trees)} trees, but there must be one{advice}.")
    return trees[0]
