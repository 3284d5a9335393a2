"""Tagging without tagged text, by EM."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from jax import Array

from jhmm.data.builders import split
from jhmm.data.containers import Batch
from jhmm.emissions.categorical import Categorical
from jhmm.emissions.independent import Independent
from jhmm.learning.em import fit_em
from jhmm.models.hmm import HMM
from jhmm.parameters.checks import read_count
from jhmm.tagging.base import Tagger
from jhmm.tagging.clusters import cluster_words
from jhmm.tagging.dictionaries import read_dictionary
from jhmm.tagging.padding import padded_rows, padded_symbols, trimmed_symbols
from jhmm.tagging.text import flat, lengths_of, read_strings, require_words, word_shape
from jhmm.tagging.vocabulary import Vocabulary

LEAST_COUNT = 2  # rarer values of a channel share one symbol, which also stands for unseen ones
LEAST_TO_CLUSTER = 5  # rarer words are clustered by shape and ending
LEAST_CLUSTERS = 50  # to guess from, with a dictionary
RARE = 5  # with a dictionary, words seen at most this often emit their spelling
START_COUNT, PSEUDO_COUNT = 0.1, 0.01


def _channels(tokens: list[str], cased: Any) -> dict[str, list[str]]:
    """Return what each word emits. It keeps its case only if it is in `cased`."""
    shapes = {word: word_shape(word) for word in set(tokens)}
    return {
        "word": [word if word in cased else word.lower() for word in tokens],
        "suffix": [word[-2:].lower() for word in tokens],
        "shape": [shapes[word] for word in tokens],
    }


def _symbols(channels: dict[str, list[str]], alphabets: dict[str, Vocabulary], common: Any) -> dict[str, np.ndarray]:
    """Return each channel's symbols, [R], with NaN where it is not emitted."""
    symbols = {name: alphabet.encode(channels[name], len(alphabet)) for name, alphabet in alphabets.items()}
    if common is None:
        return symbols
    # Spelling would draw a common word to the most unusual of its tags, so only rare ones show theirs.
    rare = common.encode(channels["word"]) < 0
    return {
        "word": np.where(symbols["word"] < len(alphabets["word"]), symbols["word"], np.nan),
        "suffix": np.where(rare, symbols["suffix"], np.nan),
        "shape": np.where(rare, symbols["shape"], np.nan),
        "rare": rare.astype(int),
    }


class UnsupervisedTagger(Tagger):
    """The result of `fit_unsupervised`.

    The model emits a word, a suffix and a shape. The symbols of each are the strings in its entry of `alphabets`,
    followed by one symbol for every other string.
    """

    alphabets: dict[str, Vocabulary]
    common: Vocabulary | None  # with a dictionary, the words that emit no spelling

    def encode(self, sentences: Any) -> tuple[HMM, Batch]:
        sentences = read_strings(sentences, "sentences")
        symbols = _symbols(_channels(flat(sentences), self.alphabets["word"]), self.alphabets, self.common)
        return self.model, split(symbols, lengths_of(sentences))


def _allowed(entries: dict[str, list[str]], words: Vocabulary, tags: Vocabulary) -> np.ndarray:
    """Return which tags each symbol can have, [V + 1, K]."""
    allowed = np.ones((len(words) + 1, len(tags)), bool)
    for word, own in entries.items():
        allowed[words.indices[word]] = False
        allowed[words.indices[word], tags.encode(own)] = True
    return allowed


def _guess_from_dictionary(clusters: np.ndarray, words: np.ndarray, allowed: np.ndarray, listed: int) -> np.ndarray:
    """Return rough tags, [R, K]: of those that a word can have, mostly the ones that its cluster's words share."""
    pairs = np.unique(np.stack([clusters, words])[:, words < listed], axis=1)
    votes = np.full((clusters.max() + 1, allowed.shape[1]), 1e-3)
    own = allowed[pairs[1]]
    np.add.at(votes, pairs[0], own / own.sum(1, keepdims=True))
    shares = allowed[words] * votes[clusters] ** 4
    return shares / shares.sum(1, keepdims=True)


def _guess_from_clusters(key: Array, channels: dict[str, list[str]], lengths: np.ndarray, size: int) -> np.ndarray:
    """Return a cluster for each word of the text, [R]."""
    counts = Counter(channels["word"])
    kinds = [
        f"word {word}" if counts[word] >= LEAST_TO_CLUSTER else f"form {shape} {suffix}"
        for word, suffix, shape in zip(channels["word"], channels["suffix"], channels["shape"], strict=True)
    ]
    numbers = Vocabulary(kinds).encode(kinds)
    return cluster_words(key, numbers, lengths, size)[numbers]


def _start(symbols: dict[str, np.ndarray], sizes: dict[str, int], guesses: np.ndarray, allowed: Any) -> HMM:
    """Return the model that emits as rough tags [R, K] say, and makes all moves alike."""
    size, parts = guesses.shape[1], {}
    for name, values in symbols.items():
        seen = ~np.isnan(values)
        counts = np.stack([np.bincount(values[seen].astype(int), shares, sizes[name]) for shares in guesses[seen].T])
        counts = (counts + START_COUNT) * (allowed.T if name == "word" else 1)
        parts[name] = Categorical(counts / counts.sum(1, keepdims=True))
    return HMM(np.full(size, 1 / size), np.full((size, size), 1 / size), Independent(parts))


def fit_unsupervised(
    key: Array,
    sentences: Any,
    num_states: int | None = None,
    *,
    dictionary: Mapping[str, Iterable[str]] | None = None,
    max_steps: int | None = None,
) -> UnsupervisedTagger:
    """Train an HMM tagger on untagged sentences by EM. A state emits a word, its last two letters and its shape.

    Give exactly one of `num_states` and `dictionary`.

    Args:
        key: A JAX random key, for the word clusters that EM starts from.
        sentences: A list of sentences, each a list of words.
        num_states: The number of tags to find. They are named "0", "1" and so on.
        dictionary: The allowed tags of some words. A word is looked up as written and then in lower case. A word
            that is not listed may take any tag that occurs in the dictionary.
        max_steps: The limit on EM steps: by default 20 with a dictionary and 3 without. Further steps raise the
            likelihood, but the states drift away from parts of speech.
    """
    sentences = read_strings(sentences, "sentences")
    require_words(sentences)
    if (num_states is None) == (dictionary is None):
        raise ValueError("fit_unsupervised needs exactly one of num_states= and dictionary=.")
    entries = {} if dictionary is None else read_dictionary(dictionary)
    names = sorted(set(flat(entries.values()))) or map(str, range(read_count(num_states, "num_states")))
    tags, lengths, channels = Vocabulary(names), lengths_of(sentences), _channels(flat(sentences), entries)

    frequent = {
        name: [value for value, count in Counter(values).items() if count >= LEAST_COUNT]
        for name, values in channels.items()
    }
    frequent["word"] = [*entries, *frequent["word"]]
    alphabets = {name: Vocabulary(values) for name, values in frequent.items()}
    common = Vocabulary(word for word, count in Counter(channels["word"]).items() if count > RARE) if entries else None
    symbols, allowed = _symbols(channels, alphabets, common), _allowed(entries, alphabets["word"], tags)
    clusters = _guess_from_clusters(key, channels, lengths, max(LEAST_CLUSTERS, len(tags)) if entries else len(tags))
    words = alphabets["word"].encode(channels["word"], len(alphabets["word"]))
    guesses = _guess_from_dictionary(clusters, words, allowed, len(entries)) if entries else np.eye(len(tags))[clusters]
    sizes = {name: len(alphabet) + 1 for name, alphabet in alphabets.items()} | {"rare": 2}
    start = _start(symbols, sizes, guesses, allowed)
    max_steps = (20 if entries else 3) if max_steps is None else max_steps
    fit = fit_em(padded_symbols(start), split(symbols, padded_rows(lengths)), max_steps=max_steps, prior=PSEUDO_COUNT)
    return UnsupervisedTagger(trimmed_symbols(fit.model, start), tags, alphabets, common)
