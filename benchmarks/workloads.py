"""The models and data that are timed, in NumPy."""

import dataclasses
import gzip
from pathlib import Path

import numpy as np

SHAPES = {  # sequences, steps, states, features
    "batch": (1000, 200, 8, 4),
    "speech": (64, 1000, 32, 13),
    "wide": (32, 500, 256, 8),
    "long": (1, 1_000_000, 4, 1),
    "many": (1000, 250, 3, 1),
    "full": (200, 500, 8, 16),
    "banded": (32, 1000, 256, 8),
}
NAMES = ("batch", "speech", "wide", "long", "text", "many", "full", "banded")
KINDS = ("dense", "fitted")


@dataclasses.dataclass
class Workload:
    """A model with unit scales, and sequences. For `many`, parameters have a leading axis of models."""

    name: str
    initial: np.ndarray
    matrix: np.ndarray
    emission: np.ndarray  # means [K, D], or for `text` probabilities [K, V]
    sequences: list[np.ndarray]


def random_matrix(rng: np.random.Generator, size: int, kind: str) -> np.ndarray:
    spread = rng.dirichlet(np.ones(size), size)
    if kind == "fitted":
        spread[(rng.random((size, size)) < 0.7) & ~np.eye(size, dtype=bool)] = 0
    return 0.8 * np.eye(size) + 0.2 * spread / spread.sum(1, keepdims=True)


def left_to_right(size: int) -> np.ndarray:
    band = sum(np.eye(size, k=jump) for jump in range(3))
    return band / band.sum(1, keepdims=True)


def draw_states(rng: np.random.Generator, initial: np.ndarray, matrix: np.ndarray, length: int) -> np.ndarray:
    cumulative, states = matrix.cumsum(1), np.empty(length, int)
    state = rng.choice(len(initial), p=initial)
    for t, uniform in enumerate(rng.random(length)):
        states[t], state = state, cumulative[state].searchsorted(uniform * cumulative[state, -1], "right")
    return states


def gaussian(name: str, kind: str, shape: tuple[int, int, int, int], rng: np.random.Generator) -> Workload:
    count, length, size, features = shape
    initial = np.eye(size)[0] if name == "banded" else np.full(size, 1 / size)
    matrix = left_to_right(size) if name == "banded" else random_matrix(rng, size, kind)
    means = rng.normal(scale=6 if kind == "fitted" else 2, size=(size, features))
    paths = [draw_states(rng, initial, matrix, length) for _ in range(count)]
    return Workload(name, initial, matrix, means, [means[z] + rng.normal(size=(length, features)) for z in paths])


def text(kind: str, data: Path, rng: np.random.Generator) -> Workload:
    """The treebank's sentences, with words seen once as one symbol."""
    with gzip.open(data / "ud_english_ewt" / "train.tsv.gz", "rt", encoding="utf-8") as file:
        sentences = [[line.split("\t") for line in block.split("\n")] for block in file.read().strip().split("\n\n")]
    lengths = np.array([len(sentence) for sentence in sentences])
    words, tags = np.array([pair for sentence in sentences for pair in sentence], object).T
    _, words, counts = np.unique(words, return_inverse=True, return_counts=True)
    words = np.unique(np.where(counts[words] > 1, words, -1), return_inverse=True)[1]
    tags = np.unique(tags, return_inverse=True)[1]
    size, symbols, firsts = tags.max() + 1, words.max() + 1, np.cumsum(lengths) - lengths
    sequences = np.split(words, firsts[1:])
    if kind == "dense":
        probs = rng.dirichlet(np.ones(symbols), size)
        return Workload("text", np.full(size, 1 / size), random_matrix(rng, size, kind), probs, sequences)
    later = np.setdiff1d(np.arange(len(tags)), firsts)
    tables = [np.bincount(tags[firsts], minlength=size), np.zeros((size, size)), np.zeros((size, symbols))]
    np.add.at(tables[1], (tags[later - 1], tags[later]), 1)
    np.add.at(tables[2], (tags, words), 1)
    return Workload("text", *(table / table.sum(-1, keepdims=True) for table in tables), sequences)


def make(name: str, kind: str, data: Path | None = None) -> Workload:
    rng = np.random.default_rng(0)
    if name == "text":
        return text(kind, data, rng)
    if name != "many":
        return gaussian(name, kind, SHAPES[name], rng)
    each = [gaussian(name, kind, (1, *SHAPES[name][1:]), rng) for _ in range(SHAPES[name][0])]
    parameters = (np.stack([getattr(one, field) for one in each]) for field in ("initial", "matrix", "emission"))
    return Workload(name, *parameters, [one.sequences[0] for one in each])
