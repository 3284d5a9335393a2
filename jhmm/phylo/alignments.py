"""Aligned DNA, with equal columns marked so that each is scored once."""

import collections
import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.data import arrays
from jhmm.data.levels import Numbers
from jhmm.data.reading import read
from jhmm.emissions.base import not_whole
from jhmm.engine import shared_size
from jhmm.numerics import is_traced, namespace
from jhmm.parameters.checks import require, stored
from jhmm.phylo.trees import read_species
from jhmm.struct import static

CODES = "ACGTRYSWKMBDHV"
"""The IUPAC letters. In an array, a base is its index in this string, and a gap or an unknown base is NaN."""

GAP = len(CODES)
GAP_LETTERS = "-N?*X"
MEANINGS = (*"ACGT", "AG", "CT", "CG", "AT", "GT", "AC", "CGT", "AGT", "ACT", "ACG", "ACGT")
MASKS = np.array([sum(1 << "ACGT".index(base) for base in bases) for bases in MEANINGS], np.uint8)
MAX_PATTERNS = 1 << 24  # float32 can number these
FEW_PATTERNS = 256  # scoring this many takes far less time than compiling
CODES_PER_WORD = 6  # of 4 bits each, which float32 holds exactly


_LETTERS = np.frombuffer(f"{CODES}-".encode(), np.uint8)
_UNKNOWN = 255
_CODE_OF = np.full(256, _UNKNOWN, np.uint8)
for _letter, _code in zip(f"{CODES}U{GAP_LETTERS}", [*range(GAP), 3] + [GAP] * len(GAP_LETTERS), strict=True):
    _CODE_OF[[ord(_letter), ord(_letter.lower())]] = _code


def _encode(text: str) -> np.ndarray:
    return _CODE_OF[np.frombuffer(text.encode("utf-32-le"), np.uint32).clip(max=255)]


def letter_for_any(letters: str) -> str:
    """Return the letter that means any one of several: R for "AG"."""
    codes = _encode(letters)
    if not letters or (codes == _UNKNOWN).any():
        raise ValueError(f"The set {{{letters}}} must list bases, as {{AG}} does.")
    return f"{CODES}N"[MASKS.tolist().index(np.bitwise_or.reduce(MASKS[codes]))]


def code_violations(codes: Any) -> dict[str, Any]:
    """Return, for each way in which a number can fail to be a code, where it does."""
    return not_whole(codes, "code") | {
        f"but the codes are 0 to {GAP - 1}, for {CODES}, and NaN for a gap": codes >= GAP
    }


def as_indices(values: Any, size: int) -> Any:
    """Return whole numbers below `size` as integers, and `size` for a missing one."""
    xp = namespace(values)
    return xp.where(xp.isnan(values), size, values).clip(0, size).astype(np.int32)


def find_patterns(codes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's number among the distinct ones, [T], with NaN for all gaps, and their codes, [P, N]."""
    seen, width = (codes != GAP).any(1), codes.shape[1]
    columns = np.ascontiguousarray(_LETTERS[codes[seen]]).view(f"V{width}")[:, 0]
    distinct, places = np.unique(columns, return_inverse=True)
    if len(distinct) > MAX_PATTERNS:
        raise ValueError(f"There are {len(distinct):,} distinct columns, over {MAX_PATTERNS:,}; cut it in parts.")
    numbers = np.full(len(codes), np.nan, np.float32)
    numbers[seen] = places
    return numbers, _CODE_OF[distinct.view(np.uint8)].reshape(-1, width)


def _num_words(num_species: int) -> int:
    return -(-num_species // CODES_PER_WORD)


def _pack(codes: np.ndarray) -> np.ndarray:
    """Return codes [P, N] as words [P, W], in which a gap is 0."""
    words = np.zeros((len(codes), _num_words(codes.shape[1])), np.int32)
    for place in range(CODES_PER_WORD):
        own = GAP - codes[:, place::CODES_PER_WORD].astype(np.int32)
        words[:, : own.shape[1]] |= own << 4 * place
    return words


def require_same_species(found: Iterable[str], expected: Iterable[str]) -> None:
    """Refuse an alignment whose names are not those of the tree."""
    found, expected = set(found), set(expected)
    if found != expected:
        raise ValueError(
            f"The alignment's names do not match the tree's. Only in the alignment: {sorted(found - expected)}. "
            f"Only in the tree: {sorted(expected - found)}. Rename or remove those."
        )


class Alignment(arrays.Columns):
    """An alignment of N named species over T columns, which queries and trainers take as one sequence of T steps.

    Build one with `read_alignment`, `from_sequences` or `from_codes`. `len` gives T. Indexing by a slice, a mask or an
    array of column numbers gives another alignment, and `np.asarray` gives the codes, [T, N]. Identical columns share
    a site pattern, which is scored only once.

    >>> from jhmm import phylo
    >>> alignment = phylo.Alignment.from_sequences({"cat": "AACu", "dog": "AA-R"})
    >>> alignment, alignment[2:].to_sequences()
    (Alignment(4 columns, 3 patterns, names=('cat', 'dog')), {'cat': 'CT', 'dog': '-R'})
    """

    # `values`, [T], numbers each column's pattern. Like all data, the fields have a row a step, with NaN for a column
    # of gaps, so compiled code gathers the table of patterns from the rows that it is given.
    packed: Numbers = dataclasses.field(kw_only=True)  # [T, W], each column's codes
    capacity: int = static(kw_only=True)  # at least the number of patterns

    @classmethod
    def from_sequences(cls, sequences: Mapping[str, str]) -> Self:
        """Build an alignment from a string for each species: IUPAC codes in either case, with `-N?*X` as gaps."""
        names = read_species(sequences)
        if not names or not all(isinstance(text, str) for text in sequences.values()):
            raise ValueError("sequences must be a dict with a string for each species.")
        usual = collections.Counter(map(len, sequences.values())).most_common(1)[0][0]
        if odd := {name: len(text) for name, text in sequences.items() if len(text) != usual}:
            like = next(name for name in names if name not in odd)
            raise ValueError(
                f"The rows differ in length: {odd}, while {like!r} and any others have {usual} letters. "
                "Align them first, with - for gaps."
            )
        codes = np.stack([_encode(text) for text in sequences.values()], 1)
        if (codes == _UNKNOWN).any():
            column, row = np.argwhere(codes == _UNKNOWN)[0]
            raise ValueError(
                f"Row {names[row]!r} has {sequences[names[row]][column]!r} at column {column}, counted from 0, which "
                f"is not DNA. Use the letters {CODES}U, and for a gap one of {GAP_LETTERS}."
            )
        return cls._compressed(codes, names)

    @classmethod
    def from_codes(cls, codes: Any, names: Iterable[str]) -> Self:
        """Build an alignment from indices into `CODES`, [T, N], as `jhmm.sample` gives. They must not be traced."""
        codes, names = arrays.to_array(codes, "codes"), read_species(names)
        if is_traced(codes):
            raise ValueError("Repeated columns cannot be found in traced codes; pass the array itself as data.")
        if codes.shape[1:] != (len(names),) or not names:
            raise ValueError(f"codes has shape {codes.shape}, but must be [T, {len(names)}], with a code a name.")
        for cause, bad in code_violations(codes).items():
            arrays.refuse(bad, codes, "codes", cause, lambda index: f"column {index[0]} of {names[index[1]]!r}")
        return cls._compressed(as_indices(codes, GAP), names)

    @classmethod
    def _compressed(cls, codes: np.ndarray, names: tuple[str, ...]) -> Self:
        numbers, patterns = find_patterns(codes)
        words = np.concatenate([_pack(patterns), np.full((1, _num_words(len(names))), np.nan)], dtype=np.float32)
        packed = words[as_indices(numbers, len(patterns))]
        return cls.unchecked(
            values=numbers, names=names, packed=packed, capacity=shared_size(len(patterns), FEW_PATTERNS)
        )

    @property
    def num_patterns(self) -> int:
        """The number of distinct columns, not counting a column of only gaps."""
        numbers = np.asarray(self.values)
        return len(np.unique(numbers[~np.isnan(numbers)]))

    @property
    def shape(self) -> tuple[int, int]:
        """The numbers of columns and of species, (T, N)."""
        return len(self), len(self.names)

    def words(self) -> Numbers:
        """Return each column's codes packed into W integers, [T, W]. A column of only gaps is all 0."""
        xp = namespace(self.packed)
        return xp.where(xp.isnan(self.packed), 0, self.packed).astype(np.int32)

    def pattern_words(self) -> Array:
        """Return the packed codes of each site pattern, [capacity + 1, W]. Unused rows and the last hold only gaps."""
        words = jnp.moveaxis(self.words(), 1, -1)  # a batch has further axes after that of the words
        table = jnp.zeros((self.capacity + 1, words.shape[-1]), jnp.int32)
        return table.at[as_indices(self.values, self.capacity)].max(words)

    def unpack(self, words: Numbers, names: tuple[str, ...]) -> Numbers:
        """Return the codes of the named species, [n, len(names)], from packed codes [n, W]. A gap is `GAP`."""
        places = arrays.Columns(np.arange(len(self.names), dtype=np.int32)[None], self.names)
        word, place = np.divmod(places.select(names, "The alignment")[0], CODES_PER_WORD)
        return GAP - (words[:, word] >> 4 * place[None] & 15)

    def select(self, names: tuple[str, ...], what: str) -> Any:
        # This is how a list of alignments, whose patterns differ, is joined into one table of codes.
        codes = self.unpack(self.words(), names)
        return namespace(codes).where(codes == GAP, np.float32(np.nan), codes.astype(np.float32))

    def to_patterns(self) -> dict[str, object]:
        """Return the saved form: each column's pattern index, the names, and the patterns as a string."""
        numbers, patterns = find_patterns(as_indices(np.asarray(self), GAP))
        return {"values": numbers, "names": self.names, "patterns": _LETTERS[patterns].tobytes().decode()}

    @classmethod
    def from_patterns(cls, values: Numbers, names: tuple[str, ...], patterns: str) -> Self:
        """Rebuild an alignment from the result of `to_patterns`."""
        table, numbers = _encode(patterns + "-" * len(names)).reshape(-1, len(names)), np.asarray(values)
        if ((numbers < 0) | (numbers >= len(table) - 1)).any():
            raise ValueError("a column of the alignment has no pattern.")
        return cls.from_codes(np.where(table == GAP, np.nan, table)[as_indices(numbers, len(table) - 1)], names)

    def to_sequences(self) -> dict[str, str]:
        """Return a string for each species, in capitals, with - for gaps and unknown bases."""
        rows = _LETTERS[as_indices(np.asarray(self), GAP)].T
        return {name: row.tobytes().decode() for name, row in zip(self.names, rows, strict=True)}

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, columns: Any) -> Self:
        if isinstance(columns, tuple | str) or not (isinstance(columns, slice) or np.ndim(columns) == 1):
            raise ValueError(
                f"An alignment takes a slice, a mask or an array of column numbers, but not {columns!r}. "
                "For single codes, index np.asarray(alignment)."
            )
        xp = namespace(self.values, columns)
        return self.replace_unchecked(values=xp.asarray(self.values)[columns], packed=xp.asarray(self.packed)[columns])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.select(self.names, "The alignment"), dtype)

    def __repr__(self) -> str:
        columns = " x ".join(map(str, np.shape(self.values)))
        concrete = isinstance(self.values, np.ndarray | Array) and not is_traced(self.values)
        patterns = f"{self.num_patterns} patterns, " if concrete else ""
        return f"Alignment({columns} columns, {patterns}names={self.names})"


def observed_frequencies(data: Any) -> Array:
    """Return the frequencies of A, C, G and T, [4], in one or more alignments, ignoring gaps and ambiguity codes.

    >>> from jhmm import phylo
    >>> phylo.observed_frequencies(phylo.Alignment.from_sequences({"cat": "AAT", "dog": "C-R"})).tolist()
    [0.5, 0.25, 0.0, 0.25]
    """
    codes = read(data).steps.observations
    if isinstance(codes, arrays.Columns):
        codes = codes.select(codes.names, "data")
    for cause, bad in code_violations(codes).items():
        codes = require(codes, ~bad, "data", cause)
    counts = namespace(codes).stack([(codes == base).sum() for base in range(4)])
    return stored(counts / require(counts.sum(), counts.sum() > 0, "The number of known bases", "so none has a share"))
