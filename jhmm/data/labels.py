"""What is known of the states: one of them at a step, or a set that it lies in."""

import jax
import numpy as np

from jhmm.chain.views import View, like_labels, require_width
from jhmm.data.arrays import Place, refuse
from jhmm.data.levels import Numbers
from jhmm.numerics import is_traced, namespace
from jhmm.struct import Tree


def split_sets(labels: Tree, axes: int = 1) -> tuple[Tree, Tree]:
    """Return labels as states, and any that are booleans [..., K] as they are. `axes` is the number of step axes.

    A set of one state is that label, and any other is -1, so whatever only wants known states need not know of sets.
    """

    def is_sets(values: Numbers) -> bool:
        return values.dtype == bool and values.ndim == axes + 1 and values.shape[-1] > 0

    def states(values: Numbers) -> Numbers:
        return namespace(values).where(values.sum(-1) == 1, values.argmax(-1), -1) if is_sets(values) else values

    if not any(map(is_sets, jax.tree.leaves(labels))):
        return labels, None
    return jax.tree.map(states, labels), jax.tree.map(lambda values: values if is_sets(values) else None, labels)


def refuse_empty_sets(allowed: Tree, place: Place) -> None:
    """Refuse a concrete step that allows no state."""
    for path, sets in () if allowed is None or is_traced(allowed) else jax.tree.leaves_with_path(allowed):
        if (empty := ~sets.any(1)).any():
            raise ValueError(
                f"labels{jax.tree_util.keystr(path)} at {place((int(empty.argmax()),))} is false for every state, but "
                "must allow some. Where nothing is known, make it true for all."
            )


def says_anything(labels: Numbers, allowed: Numbers | None, axis: int = 1) -> Numbers:
    """Return the steps at which one variable's labels rule some state out. `axis` is that of the states."""
    return labels >= 0 if allowed is None else (labels >= 0) | ~allowed.all(axis)


def check_labels(view: View, labels: Tree, place: Place, allowed: Tree = None) -> None:
    """Refuse a concrete label that is no state, and sets that are not of the model's states."""

    def check(path: jax.tree_util.KeyPath, values: np.ndarray, size: int, sets: Numbers | None) -> None:
        require_width(sets, size)
        if not is_traced(values):
            bad = (values < -1) | (values >= size) | (values > np.floor(values))
            cause = f"but a label is a state from 0 to {size - 1}, or -1 where unknown"
            refuse(bad, values, f"labels{jax.tree_util.keystr(path)}", cause, place)

    if labels is not None:
        jax.tree.map_with_path(check, labels, view.label_sizes(labels), like_labels(allowed, labels))
