"""Sequences dealt out over several devices, and sums across them."""

from collections.abc import Callable, Iterator
from typing import Self

import jax
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jhmm.engine.layout import deal
from jhmm.engine.packing import Packed, stacked_subsets
from jhmm.engine.transforms import ignoring_padding
from jhmm.struct import Struct, Tree, static
from jhmm.summaries import rejoin, separate


class Shards(Struct):
    """Sequences that `jhmm.shard` has divided among the devices of a mesh."""

    stacked: Packed  # of one shape for all devices, along a leading axis
    numbers: Tree  # [devices, M], each sequence's place in the data of the process that gave it
    mesh: Mesh = static()

    @property
    def packed(self) -> Self:
        """Itself: trainers take it both as a batch and as that batch's packed data."""
        return self

    @property
    def inputs(self) -> Tree:
        return self.stacked.inputs

    def row_shapes(self) -> Tree:
        """As `Packed.row_shapes`, for one device."""
        return jax.tree.map(lambda each: jax.ShapeDtypeStruct(each.shape[1:], each.dtype), self.stacked).row_shapes()

    def some_rows(self) -> Tree:
        """As `Packed.some_rows`, from the first device."""
        return jax.tree.map(lambda values: values[0], self.stacked).some_rows()

    def local_parts(self) -> Iterator[tuple[Packed, np.ndarray]]:
        """Yield the concrete data on each device of this process, with the numbers of its sequences."""
        for i in range(len(self.mesh.local_devices)):
            part = jax.tree.map(lambda leaf, i=i: np.asarray(leaf.addressable_data(i))[0], self)
            yield part.stacked, part.numbers


def summed(function: Callable[..., Tree], data: Packed | Shards, *shared: Tree) -> Tree:
    """Return `function(data, *shared)`, or its sum over shards, which is then all that crosses devices."""
    if isinstance(data, Packed):
        return function(data, *shared)

    axes = data.mesh.axis_names

    def on_device(stacked: Packed, shared: Tree) -> Tree:
        own = function(jax.tree.map(lambda leaf: leaf[0], stacked), *shared)
        sums, pieces = separate(own, lax.axis_index(axes) == 0)
        return rejoin(lax.psum(sums, axes), lax.all_gather(pieces, axes))

    specs = (PartitionSpec(axes), PartitionSpec())
    mapped = jax.shard_map(on_device, mesh=data.mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False)
    return mapped(data.stacked, shared)


def distribute(data: Packed, blanks: Tree, mesh: Mesh) -> Shards:
    """Deal whole sequences out over all devices of a mesh, with about as many steps on each."""
    mesh = Mesh(mesh.devices, mesh.axis_names)  # with automatic axes
    lengths, count = np.asarray(data.lengths), len(mesh.local_devices)
    by_length = np.argsort(-lengths, kind="stable")
    chosen, sizes = deal(lengths, [by_length[i::count] for i in range(count)])
    if mesh.is_multi_process:
        from jax.experimental.multihost_utils import process_allgather

        padding = (0, process_allgather(np.int32(len(sizes))).max() - len(sizes))
        chosen = np.pad(chosen, ((0, 0), padding), constant_values=-1)
        sizes = process_allgather(np.pad(sizes, padding).astype(np.int32)).max(0)

    parts = jax.device_get(stacked_subsets(data.on_host(), blanks, chosen, sizes=tuple(sizes.tolist())))
    with ignoring_padding():
        sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        stacked, numbers = jax.make_array_from_process_local_data(sharding, (parts, chosen.astype(np.int32)))
    return Shards(stacked, numbers, mesh)
