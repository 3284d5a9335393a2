"""How well tags agree. Each function takes the true tags and then the predicted ones, as lists of sentences."""

from typing import Any, NamedTuple

import numpy as np

from jhmm.analysis.matching import match_states
from jhmm.data.builders import number_in_order
from jhmm.tagging.spans import Span, to_spans
from jhmm.tagging.text import flat, read_lists, require_aligned


def _read(truth: Any, predicted: Any) -> tuple[list[list[Any]], list[list[Any]]]:
    truth, predicted = read_lists(truth, "truth"), read_lists(predicted, "predicted")
    require_aligned(truth, predicted, ("true tags", "predicted tags"))
    return truth, predicted


def _pairs(truth: Any, predicted: Any) -> tuple[list[Any], list[Any]]:
    """Return both tags of the words whose true tag is known."""

    def plain(tags: list[list[Any]]) -> list[Any]:
        return [tag.item() if hasattr(tag, "item") else tag for tag in flat(tags)]

    pairs = [pair for pair in zip(*map(plain, _read(truth, predicted)), strict=True) if pair[0] is not None]
    if not pairs:
        raise ValueError("There is nothing to score: no word has a true tag.")
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def _numbered(truth: Any, predicted: Any) -> list[np.ndarray]:
    both = zip(_pairs(truth, predicted), ("truth", "predicted"), strict=True)
    return [number_in_order(tags, name, "word")[1] for tags, name in both]


def accuracy(truth: Any, predicted: Any) -> float:
    """Return the share of words with the right tag, given lists of sentences. Words whose true tag is None are skipped.

    >>> from jhmm import tagging
    >>> tagging.accuracy([["DET", "NOUN"]], [["DET", "VERB"]])
    0.5
    """
    truth, predicted = _pairs(truth, predicted)
    return sum(left == right for left, right in zip(truth, predicted, strict=True)) / len(truth)


def many_to_one_accuracy(truth: Any, predicted: Any) -> float:
    """Return the accuracy after mapping each predicted class to the true tag that it most often coincides with."""
    tags, classes = _numbered(truth, predicted)
    counts = np.zeros((classes.max() + 1, tags.max() + 1))
    np.add.at(counts, (classes, tags), 1)
    return float(counts.max(1).sum() / len(tags))


def one_to_one_accuracy(truth: Any, predicted: Any) -> float:
    """Return the accuracy under the best one-to-one mapping from predicted classes to true tags."""
    tags, classes = _numbered(truth, predicted)
    return float(np.mean(match_states(tags, classes)[tags] == classes))


class SpanScores(NamedTuple):
    """Scores pooled over all sentences and kinds of span. A score whose denominator is 0 is reported as 0."""

    precision: float
    recall: float
    f1: float


def _spans(sentences: list[list[str]], name: str) -> set[tuple[int, Span]]:
    spans: set[tuple[int, Span]] = set()
    for number, tags in enumerate(sentences):
        try:
            spans.update((number, span) for span in to_spans(tags))
        except ValueError as error:
            raise ValueError(f"In sentence {number} of {name}: {error}") from None
    return spans


def span_scores(truth: Any, predicted: Any) -> SpanScores:
    """Return the precision, recall and F1 of spans. A span is correct if its start, end and kind all match."""
    true, found = map(_spans, _read(truth, predicted), ("truth", "predicted"))
    right = len(true & found)
    return SpanScores(right / max(len(found), 1), right / max(len(true), 1), 2 * right / max(len(true) + len(found), 1))


def span_f1(truth: Any, predicted: Any) -> float:
    """Return the F1 of `span_scores`.

    >>> from jhmm import tagging
    >>> tagging.span_f1([["B-PER", "I-PER", "B-LOC"]], [["B-PER", "O", "B-LOC"]])
    0.5
    """
    return span_scores(truth, predicted).f1
