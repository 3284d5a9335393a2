"""Pad what varies with the text, so that new sentences and vocabularies share compiled code."""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.typing import ArrayLike

from jhmm.emissions.categorical import Categorical
from jhmm.engine import shared_size
from jhmm.models.base import Model
from jhmm.numerics import to_device

M = TypeVar("M", bound=Model)
T = TypeVar("T")
FEW = 1 << 15  # sentences, words or features, whose padding takes far less time than compiling


def padded_size(count: int) -> int:
    """Return the size that a count is padded to."""
    return shared_size(count, FEW)


def padded_sentences(sentences: list[list[T]]) -> list[list[T]]:
    """Append empty sentences."""
    return sentences + [[] for _ in range(padded_size(len(sentences)) - len(sentences))]


def padded_rows(values: ArrayLike, blank: float = 0) -> np.ndarray:
    """Append rows of `blank` to an array [n, ...]."""
    values = np.asarray(values)
    padding = [(0, padded_size(len(values)) - len(values))] + [(0, 0)] * (values.ndim - 1)
    return np.pad(values, padding, constant_values=blank)


def _with_tables(change: Callable[..., np.ndarray], *models: M) -> M:
    """Return the first model, with each table of symbols [K, V] changed, given that table of every model."""

    def visit(part: object, *others: Categorical) -> object:
        if not isinstance(part, Categorical):
            return part
        return part.replace_unchecked(probs=to_device(change(*(np.asarray(each.probs) for each in (part, *others)))))

    return jax.tree.map(visit, *models, is_leaf=lambda part: isinstance(part, Categorical))


def padded_symbols(model: M) -> M:
    """Append symbols of probability 0, which EM leaves at 0."""
    return _with_tables(lambda probs: padded_rows(probs.T).T, model)


def trimmed_symbols(model: M, like: M) -> M:
    """Undo `padded_symbols(like)`."""
    return _with_tables(lambda probs, original: probs[:, : original.shape[1]], model, like)
