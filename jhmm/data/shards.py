"""Data dealt out over several devices."""

import functools
from collections.abc import Callable, Iterator

from jax.sharding import Mesh

from jhmm.data.containers import Batch
from jhmm.data.originals import originals
from jhmm.data.reading import read
from jhmm.data.table import Table, unpack, unpack_part
from jhmm.engine import Packed, Shards, distribute
from jhmm.struct import Tree


def shard(data: Tree, mesh: Mesh) -> Shards:
    """Divide whole sequences among the devices of a mesh, for training on all of them at once.

    `e_step`, `em_step`, `fit_em`, `fit_gradient` and `fit_variational` take the result as their data. Only sufficient
    statistics or gradients then pass between devices. With several processes, each passes its own sequences.
    """
    batch = data if isinstance(data, Batch) else read(data).pack_to_keep()
    shards = distribute(batch.packed, batch.packed.inputs.blanks(), mesh)
    if batch in originals and not mesh.is_multi_process:  # or one process could refuse while the others wait for it
        originals[shards] = originals[batch]
    return shards


def local_parts(data: Batch | Shards) -> Iterator[tuple[Packed, Callable[[], Table]]]:
    """Yield the concrete data that this process holds, each with a way to make its table, for error messages."""
    if isinstance(data, Batch):
        yield data.packed, functools.partial(unpack, data)
        return
    for packed, numbers in data.local_parts():
        yield packed, functools.partial(unpack_part, packed, numbers)
