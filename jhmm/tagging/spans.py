"""Tags that mark spans, such as B-PER, I-PER and O."""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jhmm.models.crf import Move
from jhmm.tagging.text import flat, read_strings

_ROLES = {"B": "B", "I": "I", "M": "I", "E": "E", "L": "E", "S": "S", "U": "S"}  # begin, inside, end, single


class Span(NamedTuple):
    """A span of one `kind`, such as "PER", over the words from `start` up to but not including `stop`."""

    start: int
    stop: int
    kind: str


def _parse(tag: str) -> tuple[str, str]:
    """Return a tag's role, which is "O" outside any span, and its kind."""
    if tag == "O":
        return "O", ""
    if tag[:1] not in _ROLES or tag[1:2] not in ("", "-", "_"):
        raise ValueError(
            f"The tag {tag!r} marks no span. It must be O, or one of the letters {', '.join(_ROLES)}, alone or "
            "with a kind, as in B-PER."
        )
    return _ROLES[tag[0]], tag[2:]


def _continues(before: tuple[str, str], after: tuple[str, str]) -> bool:
    return before[0] in "BI" and after[0] in "IE" and before[1] == after[1]


def to_spans(tags: Iterable[str]) -> list[Span]:
    """Return the spans that one sentence's tags mark, in any of the schemes BIO, IOB1, BIOES and BILOU.

    As in the CoNLL evaluation, an inside or end tag that does not continue a span starts a new one.

    >>> from jhmm import tagging
    >>> tagging.to_spans(["B-PER", "I-PER", "O"])
    [Span(start=0, stop=2, kind='PER')]
    """
    spans: list[Span] = []
    before = _parse("O")
    for place, after in enumerate(map(_parse, read_strings([tags], "tags")[0])):
        if after[0] != "O":
            spans.append(Span(spans.pop().start if _continues(before, after) else place, place + 1, after[1]))
        before = after
    return spans


def _opening_roles(sentence: list[str | None]) -> Iterator[str]:
    """Yield the role of each tag whose predecessor is known, and is no part of a span of the same kind."""
    for before, after in itertools.pairwise(["O", *sentence]):
        if before is not None and after is not None:
            role, kind = _parse(after)
            if role != "O" and not _continues(_parse(before), ("I", kind)):
                yield role


def is_iob1(sentences: list[list[str | None]]) -> bool:
    """Return whether spans open with an inside tag, and a begin tag only ever parts two spans of one kind."""
    roles = {_parse(tag)[0] for tag in set(flat(sentences)) if tag is not None}
    return roles <= set("OBI") and set(flat(map(_opening_roles, sentences))) == {"I"}


def forbidden_moves(tags: Iterable[str], *, iob1: bool = False) -> list[Move]:
    """Return the transitions that would break a span, as pairs of state numbers for `jhmm.CRF(forbidden=)`.

    An inside or end tag must continue a span of the same kind. If the scheme has end or single tags, every span must
    finish with one. None in a pair stands for the start or end of a sentence.

    Args:
        tags: The tag of each state.
        iob1: Use the IOB1 scheme, in which an inside tag may come anywhere, and a begin tag only directly after a span
            of the same kind.

    >>> from jhmm import tagging
    >>> tagging.forbidden_moves(["O", "B-PER", "I-PER"])
    [(0, 2), (None, 2)]
    """
    states: dict[int | None, tuple[str, str]] = dict(enumerate(map(_parse, read_strings([tags], "tags")[0])))
    closes = any(role in "ES" for role, _ in states.values())
    states[None] = _parse("O")

    def breaks(before: tuple[str, str], after: tuple[str, str]) -> bool:
        if iob1:
            return after[0] == "B" and not _continues(before, ("I", after[1]))
        return not _continues(before, after) and (after[0] in "IE" or (closes and before[0] in "BI"))

    return [(left, entered) for left in states for entered in states if breaks(states[left], states[entered])]
