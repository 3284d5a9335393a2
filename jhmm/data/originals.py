"""Some of a batch's observations as the user gave them, to judge their rounding once a model is at hand."""

import weakref

import jax
import numpy as np

from jhmm.data.containers import Batch, Steps
from jhmm.engine import Shards
from jhmm.numerics import float_dtype, is_traced

MOST_ROWS = 4096

originals: weakref.WeakKeyDictionary[Batch | Shards, Steps] = weakref.WeakKeyDictionary()
"""They lie beside the batch, as its pytree must not depend on them."""


def may_be_rounded(steps: Steps) -> bool:
    """Return whether observations are concrete, and of a type that the working precision does not hold."""
    leaves = jax.tree.leaves(steps.observations)
    return not is_traced(leaves) and not all(np.can_cast(leaf.dtype, float_dtype()) for leaf in leaves)


def keep_originals(data: Batch | Shards, steps: Steps) -> None:
    """Note some of the rows that data were packed from, if packing may have rounded them."""
    if may_be_rounded(steps):
        originals[data] = _some_rows(steps)


def _some_rows(steps: Steps) -> Steps:
    """Return a copy of a few thousand rows from all over, and of each feature's extremes, which are rounded most."""
    rows = [np.arange(0, steps.num_rows, 1 + steps.num_rows // MOST_ROWS)]
    for leaf in jax.tree.leaves(steps.observations) if steps.num_rows >= MOST_ROWS else ():
        if leaf.dtype.kind == "f" and leaf[0].size <= 64:
            columns = leaf.reshape(len(leaf), -1).T
            rows.append(np.array([(column.argmin(), column.argmax()) for column in columns]).ravel())
    return Steps(jax.tree.map(lambda leaf: leaf[np.concatenate(rows)], steps.observations))
