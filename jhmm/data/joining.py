"""Put sequences one after another, whatever the order of their columns and whichever levels each holds."""

import operator

import jax
import numpy as np

from jhmm.chain.views import like_labels
from jhmm.data.arrays import Columns
from jhmm.data.containers import Steps
from jhmm.data.levels import (
    Coded,
    Kind,
    MixedColumns,
    Numbers,
    Unreadable,
    are_numbers,
    in_order,
    look_up,
    recode,
    table_of,
)
from jhmm.numerics import is_traced, namespace
from jhmm.struct import Tree

Leaf = Numbers | Coded | Columns


def _is_leaf(node: object) -> bool:
    return isinstance(node, Columns | Coded)


def _join_column(pieces: list[Numbers], kinds: list[Kind], name: str) -> tuple[Numbers, Kind]:
    """Join one column of all sequences, under levels that they share."""
    pairs = list(zip(pieces, kinds, strict=True))
    # Gaps alone do not show what a column holds.
    found = list(dict.fromkeys(kind for piece, kind in pairs if kind or is_traced(piece) or not np.isnan(piece).all()))
    each = [kind for kind in found if isinstance(kind, tuple)]
    shared: Kind = next((kind for kind in found if isinstance(kind, Unreadable)), None)
    if shared is None and None in found and not all(map(are_numbers, each)):
        shared = Unreadable(f"{name} holds text in some sequences and numbers in others; give it one type.")
    elif shared is None and None in found:
        pieces = [look_up(piece, kind) if isinstance(kind, tuple) else piece for piece, kind in pairs]
    elif shared is None and each:
        union, fullest = set().union(*each), max(each, key=len)
        shared = fullest if len(fullest) == len(union) else in_order(union)
        pieces = [recode(Coded(piece, kind), shared) if isinstance(kind, tuple) else piece for piece, kind in pairs]
    return namespace(pieces).concatenate(pieces), shared


def _kind_of(part: Leaf, name: str | None) -> Kind:
    if isinstance(part, MixedColumns):
        return part.kinds[part.names.index(name)]
    return part.levels if isinstance(part, Coded) else None


def _join(parts: list[Leaf], numbers: list[int]) -> Leaf:
    """Join one channel of the sequences with these numbers."""
    first = next((i for i, part in enumerate(parts) if isinstance(part, Columns)), 0)
    names = getattr(parts[first], "names", None)
    shape = jax.tree.leaves(parts[first])[0].shape[1:] if names is None else (len(names),)

    def values_of(part: Leaf, number: int) -> Numbers:
        if not isinstance(part, Columns):
            values = part.values if isinstance(part, Coded) else part
            if values.shape[1:] == shape or {shape, values.shape[1:]} == {(), (1,)}:
                return values.reshape(len(values), *shape)
        elif set(part.names) == set(names or ()):
            plain = Columns(part.values, part.names) if isinstance(part, MixedColumns) else part
            return plain.select(names or (), f"sequence {number}")
        expected, found = (
            getattr(p, "names", None) or f"shape {jax.tree.leaves(p)[0].shape}" for p in (parts[first], part)
        )
        raise ValueError(
            f"sequence {number} has {found}, but sequence {numbers[first]} has {expected}; their features must agree."
        )

    pieces = list(map(values_of, parts, numbers))
    if not any(isinstance(part, Coded | MixedColumns) for part in parts):
        values = namespace(pieces).concatenate(pieces)
        return values if names is None else Columns(values, names)
    if names is None:
        values, kind = _join_column(pieces, [_kind_of(part, None) for part in parts], "data")
        if isinstance(kind, Unreadable):
            raise ValueError(kind.error)
        return values if kind is None else Coded(values, kind)
    columns = [
        _join_column([piece[:, j] for piece in pieces], [_kind_of(part, name) for part in parts], f"Column {name!r}")
        for j, name in enumerate(names)
    ]
    arrays, kinds = zip(*columns, strict=True)
    return table_of(namespace(arrays).stack(arrays, 1), names, kinds)


def _with_sets(items: list[Steps]) -> list[Steps]:
    """Where any sequence has sets of states, give the others sets of all, beside which their labels still hold."""
    labels = next(item.labels for item in items if item.allowed is not None)
    form: Tree = jax.tree.structure(labels)
    if any(jax.tree.structure(item.labels) != form for item in items):
        return items  # which are refused for that
    each = [form.flatten_up_to(like_labels(item.allowed, labels)) for item in items]
    widths = [next((sets.shape[1] for sets in own if sets is not None), None) for own in zip(*each, strict=True)]

    def filled(count: int, sets: Numbers | None, width: int | None) -> Numbers | None:
        return np.ones((count, width), bool) if sets is None and width is not None else sets

    return [
        item.replace(allowed=form.unflatten([filled(item.num_rows, *pair) for pair in zip(own, widths, strict=True)]))
        for item, own in zip(items, each, strict=True)
    ]


def join(items: list[Steps]) -> Steps:
    """Return the rows of all sequences. One without labels gets unknown ones, and an empty one may have any shape."""
    known = next((item.labels for item in items if item.labels is not None), None)

    def labelled(item: Steps) -> Steps:
        unknown = jax.tree.map(lambda _: np.full(item.num_rows, -1), known)
        return item.replace(labels=unknown) if item.labels is None else item

    items = items if known is None else list(map(labelled, items))
    items = _with_sets(items) if any(item.allowed is not None for item in items) else items
    numbers = [number for number, item in enumerate(items) if item.num_rows] or [0]
    if 0 < len(untimed := [number for number in numbers if items[number].times is None]) < len(numbers):
        raise ValueError(f"sequence {untimed[0]} has no times, but others have; give times= to all or to none.")
    flat = [jax.tree.flatten(items[number], _is_leaf) for number in numbers]
    for number, (_, structure) in zip(numbers, flat, strict=True):
        if not operator.eq(structure, flat[0][1]):
            raise ValueError(
                f"sequence {number} does not have the same channels and covariates as sequence {numbers[0]}."
            )
    by_channel = zip(*(parts for parts, _ in flat), strict=True)
    return jax.tree.unflatten(flat[0][1], [_join(list(parts), numbers) for parts in by_channel])
