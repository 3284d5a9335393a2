"""Tag dictionaries, which say what tags some words can have."""

from collections.abc import Iterable, Mapping

import numpy as np

from jhmm.data.containers import Batch
from jhmm.data.labels import split_sets
from jhmm.tagging.text import flat
from jhmm.tagging.vocabulary import Vocabulary


def read_dictionary(dictionary: object) -> dict[str, list[str]]:
    """Check a dict from words to a tag or several."""
    if not isinstance(dictionary, Mapping) or not dictionary:
        raise ValueError("dictionary must be a dict from words to the tags that each can have, with an entry or more.")
    entries = {}
    for word, tags in dictionary.items():
        entries[word] = list(tags) if isinstance(tags, Iterable) and not isinstance(tags, str) else [tags]
        if not entries[word] or not all(isinstance(entry, str) for entry in (word, *entries[word])):
            raise ValueError(f"dictionary maps {word!r} to {tags!r}, but must map a string to one or more strings.")
    return entries


def restricted(data: Batch, sentences: list[list[object]], dictionary: object, tags: Vocabulary) -> Batch:
    """Return encoded sentences, labelled with the set of tags that a dictionary allows each word."""
    entries, words = read_dictionary(dictionary), flat(sentences)
    if not all(isinstance(word, str) for word in words):
        raise ValueError("dictionary goes by words, but sentences holds features; pass the words, or leave it out.")
    for word, own in entries.items():
        if unknown := [name for name in own if name not in tags]:
            raise ValueError(f"dictionary gives {word!r} the tag {unknown[0]!r}, but the tagger has only {list(tags)}.")
    packed = data.packed.on_host()
    sets = np.ones((packed.num_rows, len(tags)), bool)
    for row, word in zip(packed.real_rows(), words, strict=True):
        if own := entries.get(word) or entries.get(word.lower(), []):
            sets[row] = False
            sets[row, tags.encode(own)] = True
    labels, allowed = split_sets(sets)
    return data.replace(packed=packed.with_rows(packed.rows().replace(labels=labels.astype(np.int32), allowed=allowed)))
