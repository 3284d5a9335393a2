"""What every tagger can do."""

import abc
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jhmm.data.containers import Batch
from jhmm.inference.posterior import smooth, viterbi
from jhmm.models.base import Model
from jhmm.struct import Struct
from jhmm.tagging.dictionaries import restricted
from jhmm.tagging.padding import padded_sentences, padded_symbols
from jhmm.tagging.text import read_lists, regroup
from jhmm.tagging.vocabulary import Vocabulary


class Tagger(Struct, abc.ABC):
    """A trained `model` whose states are the `tags`, together with the encoding of text as its observations."""

    model: Any
    tags: Vocabulary

    @abc.abstractmethod
    def encode(self, sentences: Any) -> tuple[Model, Batch]:
        """Return `(model, data)` for the sentences, for any query: `jhmm.best_paths(*tagger.encode(text), 3)`."""


def _read(tagger: Tagger, sentences: Any) -> list[list[Any]]:
    if not isinstance(tagger, Tagger):
        raise ValueError(f"tagger is a {type(tagger).__name__}, but must come from a trainer in jhmm.tagging.")
    return read_lists(sentences, "sentences")


def _encode(
    tagger: Tagger, sentences: list[list[Any]], dictionary: Mapping[str, Iterable[str]] | None
) -> tuple[Model, Batch]:
    model, data = tagger.encode(padded_sentences(sentences))
    data = data if dictionary is None else restricted(data, sentences, dictionary, tagger.tags)
    return padded_symbols(model), data


def _require_possible(log_probs: Any) -> None:
    if np.any(bad := ~np.isfinite(np.asarray(log_probs))):
        raise ValueError(f"The tagger allows no tags for sentence {bad.argmax()}: its model rules every path out.")


def tag(tagger: Tagger, sentences: Any, *, dictionary: Mapping[str, Iterable[str]] | None = None) -> list[list[str]]:
    """Return the most probable tag sequence of each sentence.

    Args:
        sentences: A list of sentences, in the form that the tagger was trained on: lists of words or of features.
        dictionary: The allowed tags of some words. A word is looked up as written and then in lower case. A word
            that is not listed may take any tag.

    >>> from jhmm import tagging
    >>> tagger = tagging.fit_hmm([["dogs", "bark"], ["cats", "purr"]], [["NOUN", "VERB"], ["NOUN", "VERB"]])
    >>> tagging.tag(tagger, [["owls", "bark"], []])
    [['NOUN', 'VERB'], []]
    >>> tagging.tag(tagger, [["Owls", "bark"]], dictionary={"bark": ["NOUN"]})[0][1]
    'NOUN'
    """
    sentences = _read(tagger, sentences)
    if not any(sentences):
        return [[] for _ in sentences]
    path = viterbi(*_encode(tagger, sentences, dictionary))
    _require_possible(path.log_prob)
    return regroup(tagger.tags.decode(path.states.to_rows()), sentences)


def tag_marginals(
    tagger: Tagger, sentences: Any, *, dictionary: Mapping[str, Iterable[str]] | None = None
) -> list[list[dict[str, float]]]:
    """Return each word's posterior given its sentence, as a dict from tag to probability. Arguments as for `tag`."""
    sentences = _read(tagger, sentences)
    if not any(sentences):
        return [[] for _ in sentences]
    smoothed = smooth(*_encode(tagger, sentences, dictionary))
    _require_possible(smoothed.log_likelihood)
    rows = np.asarray(smoothed.marginals.to_rows()).tolist()
    return regroup((dict(zip(tagger.tags, row, strict=True)) for row in rows), sentences)
