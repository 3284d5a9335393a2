"""Statistics that combine. An array adds, `Pieces` are joined, and what is `Centred` is first moved to one centre."""

import abc
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.numerics import is_traced, namespace
from jhmm.struct import Struct, Tree


class Pieces(Struct, abc.ABC):
    """Statistics that are no plain sum. Every leaf has a leading axis of pieces, along which two are joined."""

    def pooled(self) -> Self:
        """Return the same statistics in as few pieces as will hold them."""
        return self

    @abc.abstractmethod
    def scaled(self, factor: Array) -> Self:
        """Return the statistics with every row counted `factor` times."""


class Rows(Pieces):
    """The rows themselves with their posteriors, for a part that has no statistics of fixed size."""

    x: Tree  # [n, ...]
    weights: Array  # [n, K, ...]

    def scaled(self, factor: Array) -> Self:
        return self.replace_unchecked(weights=factor * self.weights)


class KeptRows(Rows):
    """The rows, in place of the statistics that a part's closed form takes."""


class Frame(Pieces):
    """The parameters that some sums were taken about. All pieces are the same."""

    pieces: tuple[Array, ...]

    @classmethod
    def at(cls, *values: Array) -> Self:
        """Return the frame of these parameters."""
        return cls(tuple(each[None] for each in values))

    @property
    def values(self) -> tuple[Array, ...]:
        """The parameters."""
        return tuple(each[0] for each in self.pieces)

    def pooled(self) -> Self:
        return jax.tree.map(lambda each: each[:1], self)

    def scaled(self, factor: Array) -> Self:
        return self


class Centred(Struct, abc.ABC):
    """Sums that are taken about a part's own parameters, so that nothing cancels."""

    frame: Frame

    @abc.abstractmethod
    def about(self, *values: Array) -> Self:
        """Return the statistics of the same weighted rows about other parameters."""


def _aligned(left: Tree, right: Tree) -> Tree:
    """Return `left` about the centres of `right`."""

    def align(own: Tree, other: Tree) -> Tree:
        if not isinstance(own, Centred):
            return own
        same = not is_traced(own.frame, other.frame) and all(map(np.array_equal, own.frame.pieces, other.frame.pieces))
        return own if same else own.about(*other.frame.values)

    return jax.tree.map(align, left, right, is_leaf=lambda node: node is None or isinstance(node, Centred | Pieces))


def _map(on_pieces: Callable[..., Tree], on_arrays: Callable[..., Tree], *trees: Tree) -> Tree:
    def either(*nodes: Tree) -> Tree:
        if any(isinstance(node, Pieces) for node in nodes):
            return on_pieces(*nodes)
        return None if nodes[0] is None else on_arrays(*nodes)

    return jax.tree.map(either, *trees, is_leaf=lambda node: node is None or isinstance(node, Pieces))


def add(left: Tree, right: Tree) -> Tree:
    """Return the statistics of two sets of rows together, even if different models gathered them."""

    def join(*pieces: Pieces) -> Pieces:
        return jax.tree.map(lambda *leaves: namespace(leaves).concatenate(leaves), *pieces).pooled()

    return _map(join, lambda a, b: a + b, _aligned(left, right), right)


def scale(statistics: Tree, factor: Array) -> Tree:
    """Return the statistics with every row counted `factor` times."""
    return _map(lambda pieces: pieces.scaled(factor), lambda sums: factor * sums, statistics)


def separate(statistics: Tree, is_first: Array) -> tuple[Tree, Tree]:
    """Return the tree twice: with only what adds over parts of the data, and with only the `Pieces` to be stacked.

    A frame is the same in all parts, so the first alone adds it, and no copy is kept for each.
    """

    def to_add(pieces: Pieces) -> Frame | None:
        return jax.tree.map(lambda leaf: jnp.where(is_first, leaf, 0), pieces) if isinstance(pieces, Frame) else None

    stacked = _map(lambda pieces: None if isinstance(pieces, Frame) else pieces, lambda _: None, statistics)
    return _map(to_add, lambda sums: sums, statistics), stacked


def rejoin(sums: Tree, stacked: Tree) -> Tree:
    """Undo `separate`, for pieces that have since been stacked along a new leading axis."""

    def pool(frame: Frame | None, pieces: Pieces) -> Pieces:
        return frame or jax.tree.map(lambda leaf: jax.lax.collapse(leaf, 0, 2), pieces).pooled()

    return _map(pool, lambda sums, _: sums, sums, stacked)


class _Mapped(Pieces):
    """The pieces of several problems, along a second axis."""

    inner: Pieces

    def pooled(self) -> Self:
        return self.replace_unchecked(inner=jax.vmap(lambda own: own.pooled(), 1, 1)(self.inner))

    def scaled(self, factor: Array) -> Self:
        return self.replace_unchecked(inner=self.inner.scaled(factor))


def swap_pieces(statistics: Tree) -> Tree:
    """Put the axis of pieces before a mapped one, so that they can be joined, or else put it back."""

    def swap(pieces: Pieces) -> Pieces:
        if isinstance(pieces, Frame):  # which travels with the sums
            return pieces
        swapped = jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), pieces)
        return swapped.inner if isinstance(swapped, _Mapped) else _Mapped(swapped)

    return _map(swap, lambda sums: sums, statistics)


def keeps_rows(statistics: Tree) -> bool:
    """Return whether statistics grow with the data."""
    return any(isinstance(node, Rows) for node in jax.tree.leaves(statistics, lambda node: isinstance(node, Rows)))
