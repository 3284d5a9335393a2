"""Sequences dealt out over several devices, and sums across them."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jhmm.data.containers import Batch
from jhmm.data.lanes import Lanes
from jhmm.data.layout import deal
from jhmm.data.reading import read
from jhmm.data.table import Table, unpack, unpack_lanes
from jhmm.struct import Struct, static
from jhmm.summaries import rejoin, separate

AXIS = "shards"


class Shards(Struct):
    """Lanes of one shape on each device of a mesh, stacked along a leading axis."""

    stacked: Lanes
    numbers: Any  # [devices, M], each sequence's place in the data of the process that gave it
    mesh: Mesh = static()

    @property
    def lanes(self) -> "Shards":
        """Itself: trainers take it both as a batch and as that batch's lanes."""
        return self

    @property
    def inputs(self) -> Any:
        return self.stacked.inputs


def local_parts(data: Batch | Shards) -> Iterator[tuple[Lanes, Callable[[], Table]]]:
    """Yield the concrete lanes that this process holds, each with a way to make its table, for error messages."""
    if isinstance(data, Batch):
        yield data.lanes, lambda: unpack(data)
        return
    for i in range(len(data.mesh.local_devices)):
        part = jax.tree.map(lambda leaf, i=i: np.asarray(leaf.addressable_data(i))[0], data)
        yield part.stacked, functools.partial(unpack_lanes, part.stacked, part.numbers)


def summed(function: Callable[..., Any], lanes: Lanes | Shards, *shared: Any) -> Any:
    """Return `function(lanes, *shared)`, or its sum over shards, which is then all that crosses devices."""
    if isinstance(lanes, Lanes):
        return function(lanes, *shared)

    def on_device(stacked: Lanes, shared: Any) -> Any:
        sums, pieces = separate(function(jax.tree.map(lambda leaf: leaf[0], stacked), *shared))
        return rejoin(lax.psum(sums, AXIS), lax.all_gather(pieces, AXIS))

    specs = (PartitionSpec(AXIS), PartitionSpec())
    mapped = jax.shard_map(on_device, mesh=lanes.mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False)
    return mapped(lanes.stacked, shared)


def shard(data: Any, mesh: Mesh) -> Shards:
    """Deal whole sequences out over all devices of a mesh, for `e_step`, `em_step`, `fit_em` and `fit_gradient`.

    Only sufficient statistics then cross devices. With several processes, each passes its own sequences.
    """
    batch = data if isinstance(data, Batch) else read(data).pack()
    mesh = Mesh(mesh.devices.ravel(), (AXIS,))
    lengths, count = np.asarray(batch.lengths), len(mesh.local_devices)
    by_length = np.argsort(-lengths, kind="stable")
    chosen, sizes = deal(lengths, [by_length[i::count] for i in range(count)])
    if mesh.is_multi_process:
        from jax.experimental.multihost_utils import process_allgather

        padding = (0, process_allgather(np.int32(len(sizes))).max() - len(sizes))
        chosen = np.pad(chosen, ((0, 0), padding), constant_values=-1)
        sizes = process_allgather(np.pad(sizes, padding).astype(np.int32)).max(0)

    subset = jax.jit(lambda lanes, numbers: lanes.subset(lanes.inputs.blanks(), numbers, sizes))
    parts = [jax.device_get(subset(batch.lanes, numbers)) for numbers in chosen]
    local = jax.tree.map(lambda *leaves: np.stack(leaves), *parts), chosen.astype(np.int32)
    stacked, numbers = jax.make_array_from_process_local_data(NamedSharding(mesh, PartitionSpec(AXIS)), local)
    return Shards(stacked, numbers, mesh)
