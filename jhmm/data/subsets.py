"""Some of the sequences of a batch."""

import weakref

import jax
import numpy as np

from jhmm.data.arrays import to_entries
from jhmm.data.containers import Batch, Sequence
from jhmm.data.frames import index_of
from jhmm.data.indexes import by_id
from jhmm.data.originals import originals
from jhmm.data.origins import origin_of, origins
from jhmm.data.table import Table, unpack
from jhmm.numerics import is_traced, ranges

_tables: weakref.WeakKeyDictionary[Batch, Table] = weakref.WeakKeyDictionary()
"""The rows of the batches that have been indexed, so that a loop over one does not unpack it each time."""


def _read_numbers(chosen: object, batch: Batch) -> np.ndarray:
    """Return the numbers of the sequences that an index chooses."""
    if isinstance(chosen, slice):
        return np.arange(len(batch))[chosen]
    entries = to_entries(chosen, "The index")
    if entries.dtype == bool and index_of(chosen) is not None:
        entries = np.asarray(by_id(chosen, batch.ids, "The mask"))
    if entries.ndim > 1 or (entries.size and entries.dtype.kind not in "biu") or isinstance(chosen, tuple | bool):
        raise ValueError(
            f"A batch takes the number of a sequence, a slice, a mask or a list of numbers, but not {chosen!r:.80}. "
            "The number of an id is batch.ids.index(id)."
        )
    return np.arange(len(batch))[entries if entries.size else slice(0)]


def subset(batch: Batch, chosen: object) -> Sequence | Batch:
    """Return `batch[chosen]`. A batch keeps its ids, its weights and the order of its table's rows."""
    if is_traced(batch, chosen):
        raise ValueError("Indexing a batch changes its shapes, so do it outside jit; under vmap, use jhmm.stack.")
    numbers = _read_numbers(chosen, batch)
    if numbers.size == 0:
        raise ValueError("There is no data: the index chooses no sequence.")
    if batch not in _tables:
        _tables[batch] = unpack(batch)
    table, each, origin = _tables[batch], np.atleast_1d(numbers), origin_of(batch)
    sizes, ends = table.sizes[each], np.cumsum(table.sizes)[each]
    rows = ranges(ends - sizes, sizes)
    steps = jax.tree.map(lambda values: values[rows], table.steps)
    result: Sequence | Batch = Sequence(steps)
    if numbers.ndim:
        weights = None if table.weights is None else np.asarray(table.weights)[each]
        table_rows = None if table.table_rows is None else table.table_rows[rows]
        ids = table.ids and tuple(table.ids[number] for number in each)
        result = Table(steps, sizes, int(sizes.max()), None, weights, table_rows, ids).pack_to_keep()
        if batch in originals:
            originals[result] = originals[batch]
    origins[result] = origin._replace(index_at=lambda number: origin.index_at(each[number]))
    return result
