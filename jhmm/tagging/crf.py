"""The CRF tagger."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from jax import Array

from jhmm.data.builders import split
from jhmm.data.containers import Batch, Steps
from jhmm.learning.crf import Overflow, run_lbfgs
from jhmm.learning.lbfgs import MEMORY
from jhmm.learning.outcome import Outcome
from jhmm.learning.setup import MAX_STEPS, read_plan, require_possible
from jhmm.memory import require_room
from jhmm.models.crf import CRF
from jhmm.models.features import GivenScores, SparseFeatures
from jhmm.numerics import float_dtype, ranges
from jhmm.parameters.checks import read_nonnegative, stored
from jhmm.struct import static
from jhmm.tagging.attributes import collect_features, look_up_features
from jhmm.tagging.base import Tagger
from jhmm.tagging.defaults import default_features
from jhmm.tagging.padding import padded_rows, padded_size
from jhmm.tagging.spans import forbidden_moves, is_iob1
from jhmm.tagging.text import flat, lengths_of, read_lists, read_strings, require_aligned, require_words
from jhmm.tagging.vocabulary import Vocabulary

OVERFLOW_COST = 8  # in features: what a further row takes to reach its word and come back


class CRFTagger(Tagger, Outcome):
    """The result of `fit_crf`. Row i of `.model.features.weights` holds the weights of `.features.strings[i]`."""

    features: Vocabulary
    objective: Array  # the summed -log p(tags | sentence), plus l2 times the sum of the squared weights
    num_steps: Array
    status_code: Array
    reads_words: bool = static()  # whether it makes the default features itself

    def encode(self, sentences: Any) -> tuple[CRF, Batch]:
        sentences = read_lists(sentences, "sentences")
        matrix = look_up_features(_featured(sentences) if self.reads_words else sentences, self.features)
        scores = matrix.astype(self.model.initial.dtype) @ np.asarray(self.model.features.weights)
        return self.model.replace_unchecked(features=GivenScores(len(self.tags))), split(scores, lengths_of(sentences))


def _featured(sentences: list[list[Any]]) -> Iterator[list[Any]]:
    return map(default_features, read_strings(sentences, "sentences"))


def _pack(matrix: Any, lengths: np.ndarray, labels: np.ndarray) -> tuple[Batch, Overflow | None]:
    """Cut each word's features into rows of one width, so that a word with very many pads no other."""
    sizes = np.diff(matrix.indptr)
    distinct, counts = np.unique(sizes, return_counts=True)

    def cost(width: int) -> int:
        further = counts @ (np.maximum(distinct - 1, 0) // width)
        return width * len(sizes) + (width + OVERFLOW_COST) * further

    width = min(range(1, 257), key=cost)
    num_rows = np.maximum(-(-sizes // width), 1)
    firsts = np.cumsum(num_rows) - num_rows
    places, further = ranges(width * firsts, sizes), ranges(firsts + 1, num_rows - 1)

    def in_rows(entries: np.ndarray, blank: Any) -> np.ndarray:
        rows = np.full((num_rows.sum(), width), blank)
        rows.flat[places] = entries
        return rows

    channels = {"indices": in_rows(matrix.indices, np.int32(-1))}
    if np.any(matrix.data != 1):
        channels["values"] = in_rows(matrix.data, float_dtype().type(0))
    data = split({name: rows[firsts] for name, rows in channels.items()}, lengths, labels=labels)
    owners: Any = np.repeat(data.packed.real_rows(), num_rows - 1)
    further_rows = {name: padded_rows(rows[further], -1 if name == "indices" else 0) for name, rows in channels.items()}
    overflow = Overflow(Steps(further_rows), padded_rows(owners))  # type: ignore[arg-type]
    return data, overflow if len(further) else None


def _read_forbidden(forbidden: Any, names: Vocabulary) -> list[Any]:
    moves = []
    for move in forbidden:
        if not isinstance(move, tuple | list) or len(move) != 2 or any(t is not None and t not in names for t in move):
            raise ValueError(
                f"forbidden holds {move!r}, but a move is a pair of tags from {names}, or None for an end."
            )
        moves.append(tuple(None if name is None else names.indices[name] for name in move))
    return moves


def _require_allowed(tags: list[list[Any]], names: Vocabulary, moves: list[Any]) -> None:
    edge = object()
    barred = {tuple(edge if state is None else names.strings[state] for state in move) for move in moves}
    for number, sentence in enumerate(tags if barred else ()):
        for place, move in enumerate(zip([edge, *sentence], [*sentence, edge], strict=True)):
            if move in barred:
                before, after = ("the edge of the sentence" if name is edge else repr(name) for name in move)
                raise ValueError(
                    f"In sentence {number}, at word {min(place, len(sentence) - 1)}, {after} follows {before}, which "
                    "is forbidden. Correct the tags, or allow the move."
                )


def fit_crf(
    features: Any,
    tags: Any,
    l2: float = 0.1,
    *,
    spans: bool = False,
    forbidden: Iterable[tuple[str | None, str | None]] = (),
    max_steps: int = MAX_STEPS,
    tol: float = 5e-7,
    progress: bool = False,
) -> CRFTagger:
    """Train a linear-chain CRF tagger by L-BFGS.

    As in CRFsuite, there are no separate weights for the first and last tag. Use features to mark those positions.

    Args:
        features: For each sentence, a list with the features of each word, as a list or a dict in the forms that
            python-crfsuite takes. A vector of numbers gives one feature per entry. If the sentences are plain words,
            `default_features` is applied, both here and when tagging.
        tags: For each sentence, a list with the tag of each word, or None where the tag is unknown.
        l2: The coefficient of the sum of squared weights in the objective, as CRFsuite's `c2`.
        spans: Forbid transitions that would break a span, for tags such as B-PER, I-PER and O. The scheme (BIO,
            IOB1, BIOES or BILOU) is detected from the tags.
        forbidden: Further transitions `(tag, next tag)` to forbid. None stands for the start or end of a sentence.
        max_steps: The limit on evaluations of the objective.
        tol: Stop when a step improves the objective by less than this per word.
        progress: Show a progress bar. This needs the extra `progress`.

    >>> from jhmm import tagging
    >>> tagger = tagging.fit_crf([[{"word": "dogs"}, {"word": "bark"}]], [["NOUN", "VERB"]])
    >>> tagging.tag(tagger, [[{"word": "owls"}, {"word": "bark"}]])
    [['NOUN', 'VERB']]
    """
    sentences, tags = read_lists(features, "features"), read_strings(tags, "tags", gaps=True)
    require_aligned(sentences, tags, ("words", "tags"))
    require_words(sentences)
    names = Vocabulary(sorted(set(flat(tags)) - {None}))
    if not names:
        raise ValueError("There is no data to train on: every tag is None.")
    penalty = stored(read_nonnegative(l2, "l2", ""))
    moves = _read_forbidden(forbidden, names) + (forbidden_moves(names, iob1=is_iob1(tags)) if spans else [])
    _require_allowed(tags, names, moves)

    reads_words = isinstance(next(filter(None, sentences))[0], str)
    known, matrix = collect_features(_featured(sentences) if reads_words else sentences)
    size, num_features = len(names), matrix.shape[1]
    shape = padded_size(num_features), size  # the weights of features that no word has stay 0
    require_room((MEMORY + 6, *shape), "The weights with their L-BFGS memory")
    start = SparseFeatures(np.zeros(shape, np.float32))
    model = CRF(np.zeros(size), np.zeros((size, size)), start, forbidden=moves)
    plan = read_plan(model, freeze="initial", max_steps=max_steps, tol=tol, progress=progress)

    data, overflow = _pack(matrix, padded_rows(lengths_of(sentences)), names.encode(flat(tags)))
    del matrix
    run = run_lbfgs(model, data, plan, penalty, overflow)
    require_possible(run.evaluation.log_likelihood, model, data)
    model = run.point.replace_unchecked(features=SparseFeatures(np.asarray(run.point.features.weights)[:num_features]))
    return CRFTagger(model, names, known, -run.evaluation.objective, run.num_steps, run.status, reads_words)
