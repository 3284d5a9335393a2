"""Check known states against those of a model."""

import jax
import numpy as np

from jhmm.chain.views import View
from jhmm.data.arrays import Place, refuse
from jhmm.numerics import is_traced
from jhmm.struct import Tree


def check_labels(view: View, labels: Tree, place: Place) -> None:
    """Refuse a concrete label that is no state."""

    def check(path: jax.tree_util.KeyPath, values: np.ndarray, size: int) -> None:
        if not is_traced(values):
            bad = (values < -1) | (values >= size) | (values > np.floor(values))
            cause = f"but a label is a state from 0 to {size - 1}, or -1 where unknown"
            refuse(bad, values, f"labels{jax.tree_util.keystr(path)}", cause, place)

    if labels is not None:
        jax.tree.map_with_path(check, labels, view.label_sizes(labels))
