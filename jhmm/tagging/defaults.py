"""The default features, for part-of-speech tagging and the like."""

import functools
from collections.abc import Iterable

from jhmm.tagging.text import read_strings, word_shape

_EDGE = ""  # what lies beyond a sentence


@functools.lru_cache(1 << 15)
def _spelling(word: str) -> tuple[str, ...]:
    lower = word.lower()
    suffixes = (f"suffix{size}:{lower[-size:]}" for size in range(1, 6) if size <= len(lower))
    prefixes = (f"prefix{size}:{lower[:size]}" for size in range(1, 5) if size < len(lower))
    return "bias", f"word:{word}", f"lower:{lower}", f"shape:{word_shape(word)}", *suffixes, *prefixes


def default_features(sentence: Iterable[str]) -> list[list[str]]:
    """Return the features of each word of one sentence: its spelling, and the two words on either side of it.

    >>> from jhmm import tagging
    >>> tagging.default_features(["Dogs", "bark"])[0][:5]
    ['bias', 'word:Dogs', 'lower:dogs', 'shape:Xx', 'suffix1:s']
    """
    (words,) = read_strings([sentence], "the input of default_features")
    lower = [_EDGE, _EDGE, *(word.lower() for word in words), _EDGE, _EDGE]
    shapes = [_EDGE, *(_spelling(word)[3] for word in words), _EDGE]
    features = []
    for place, word in enumerate(words):
        far_before, before, own, after, far_after = lower[place : place + 5]
        context = [
            f"-2:{far_before}",
            f"-1:{before}",
            f"+1:{after}",
            f"+2:{far_after}",
            f"-1,0:{before} {own}",
            f"0,+1:{own} {after}",
            f"-1:suffix3:{before[-3:]}",
            f"+1:suffix3:{after[-3:]}",
            f"-1,0:{shapes[place]} {shapes[place + 1]}",
            f"0,+1:{shapes[place + 1]} {shapes[place + 2]}",
        ]
        features.append([*_spelling(word), *context])
    return features
