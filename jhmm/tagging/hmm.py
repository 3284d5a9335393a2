"""The supervised HMM tagger, which judges a rare or unseen word by its shape and its ending."""

from typing import Any

import numpy as np

from jhmm.data.builders import split
from jhmm.data.containers import Batch
from jhmm.emissions.categorical import Categorical
from jhmm.memory import require_room
from jhmm.models.hmm import HMM
from jhmm.numerics import positions_in
from jhmm.parameters.checks import read_count
from jhmm.tagging.base import Tagger
from jhmm.tagging.text import flat, lengths_of, read_strings, require_aligned, require_words, word_shape
from jhmm.tagging.vocabulary import Vocabulary
from jhmm.transitions.higher_order import HigherOrder

RARE = 10  # words seen at most this often stand in for unseen ones
LONGEST_SUFFIX = 5
FORM_BACK_OFF, WORD_BACK_OFF, MOVE_BACK_OFF = 8.0, 0.5, 5.0  # how many counts the coarser estimate is worth


def _forms(word: str, words: Vocabulary, usual: np.ndarray) -> list[str]:
    """Return ever finer classes of a word: by shape, by the usual tag of the word in another case, and by ending."""
    lower, shape = word.lower(), word_shape(word)
    twin = next((other for other in (lower, word.capitalize(), word.upper()) if other != word and other in words), None)
    marks = "".join(kind for kind in "Xxd-.@" if kind in shape) + "^" * shape.startswith("X")
    stem = f"{marks} {'?' if twin is None else usual[words.indices[twin]]}"
    return [
        "",
        marks + " ",
        stem,
        *(f"{stem} {lower[-size:]}" for size in range(1, min(len(lower), LONGEST_SUFFIX) + 1)),
    ]


class HMMTagger(Tagger):
    """The result of `fit_hmm`.

    The model's symbols are the training `words`, followed by the `forms`: classes of shape and suffix that stand in
    for unseen words.
    """

    words: Vocabulary
    forms: Vocabulary
    usual: Any  # [V], each word's most frequent tag

    def encode(self, sentences: Any) -> tuple[HMM, Batch]:
        sentences, usual = read_strings(sentences, "sentences"), np.asarray(self.usual)
        tokens = flat(sentences)
        symbols = self.words.encode(tokens)
        for place in np.flatnonzero(symbols < 0):
            known = self.forms.encode(_forms(tokens[place], self.words, usual))
            symbols[place] = len(self.words) + known[known >= 0][-1]
        return self.model, split(symbols, lengths_of(sentences))


def _tally(shape: tuple[int, ...], *indices: np.ndarray) -> np.ndarray:
    return np.bincount(np.ravel_multi_index(indices, shape), minlength=np.prod(shape)).reshape(shape).astype(float)


def _backed_off(counts: np.ndarray, coarser: np.ndarray, worth: float) -> np.ndarray:
    return (counts + worth * coarser) / (counts.sum(-1, keepdims=True) + worth)


def _estimate_emission(words: Vocabulary, counts: np.ndarray) -> tuple[Vocabulary, np.ndarray]:
    """Return the forms, and p(symbol | tag), [K, V + forms], from the counts of words and tags, [V, K]."""
    totals, usual = counts.sum(1), counts.argmax(1)
    paths = [_forms(word, words, usual) for word in words]
    rare = np.flatnonzero(totals <= max(RARE, totals.min()))
    forms = Vocabulary(flat(paths[word] for word in rare))

    # Each rare word has one vote, in each of its forms.
    depths = lengths_of([paths[word] for word in rare])
    numbers, levels = forms.encode(flat(paths[word] for word in rare)), positions_in(depths)
    votes = np.zeros((len(forms), counts.shape[1]))
    np.add.at(votes, numbers, np.repeat(counts[rare] / totals[rare, None], depths, 0))
    by_form = _backed_off(votes, counts.sum(0) / counts.sum(), 1)
    for level in range(1, depths.max()):
        places = np.flatnonzero(levels == level)
        by_form[numbers[places]] = _backed_off(votes[numbers[places]], by_form[numbers[places - 1]], FORM_BACK_OFF)

    finest = [next(forms.indices[form] for form in reversed(path) if form in forms) for path in paths]
    by_word = _backed_off(counts, by_form[finest], WORD_BACK_OFF)
    # Unseen words are about as frequent as those seen once.
    shares = votes.sum(1) / votes.sum() * max(np.sum(totals == 1), 1)
    joint = np.concatenate([by_word * totals[:, None], by_form * shares[:, None]]).T
    return forms, joint / joint.sum(1, keepdims=True)


def _estimate_moves(labels: np.ndarray, lengths: np.ndarray, size: int, order: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the initial distribution, and that of a tag after `order` others, each backed off to one fewer."""
    positions, rows = positions_in(lengths), np.arange(len(labels))
    probs = _tally((size,), labels) / len(labels)
    initial = _backed_off(_tally((size,), labels[positions == 0]), probs, MOVE_BACK_OFF)
    # `HigherOrder` takes a sentence to have stayed in its first state before it began.
    grams = [labels[rows - np.minimum(positions, back)][positions > 0] for back in range(order, -1, -1)]
    for count in range(2, order + 2):
        probs = _backed_off(_tally((size,) * count, *grams[-count:]), probs[None], MOVE_BACK_OFF)
    return initial, probs


def fit_hmm(sentences: Any, tags: Any, *, order: int | None = None) -> HMMTagger:
    """Train an HMM tagger from smoothed counts. Rare and unseen words are scored by their shape and suffix.

    Args:
        sentences: A list of sentences, each a list of words.
        tags: For each sentence, a list with the tag of each word.
        order: The number of previous tags that a tag depends on. With K tags, each word costs K^(order + 1)
            operations, so the default is 2 for up to 64 tags and 1 for more.
    """
    sentences, tags = read_strings(sentences, "sentences"), read_strings(tags, "tags")
    require_aligned(sentences, tags, ("words", "tags"))
    require_words(sentences)
    words, names = Vocabulary(flat(sentences)), Vocabulary(sorted(set(flat(tags))))
    order = 1 + (len(names) <= 64) if order is None else read_count(order, "order")
    require_room((8, *(len(names),) * (order + 1)), "Counting the moves")

    labels = names.encode(flat(tags))
    counts = _tally((len(words), len(names)), words.encode(flat(sentences)), labels)
    forms, emission = _estimate_emission(words, counts)
    initial, moves = _estimate_moves(labels, lengths_of(sentences), len(names), order)
    model = HMM(initial, moves if order == 1 else HigherOrder(moves), Categorical(emission))
    return HMMTagger(model, names, words, forms, counts.argmax(1).astype(np.int32))
