"""Run a pass over a few lanes at a time.

A tile's step stays in the first-level cache, tiles run on different cores, and each has a proof of its own.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm import control
from jhmm.chain.definition import Chain
from jhmm.engine import layout
from jhmm.engine.packing import Packed
from jhmm.engine.program import own_program
from jhmm.engine.threads import can_use_threads, on_threads
from jhmm.struct import Tree
from jhmm.summaries import rejoin, separate

STEP_NUMBERS = 2048  # in one array of a tile's step
FEWEST_NUMBERS = 1 << 17  # states times rows, in a tile that repays a call of its own
NARROWEST, NARROWEST_AT_FULL_SPEED = 16, 64  # lanes
MOST_TILES = 32


class Results(NamedTuple):
    """What a pass gives, by how tiles combine. Each is a pytree."""

    by_sequence: Tree = None  # [N, ...]
    by_row: Tree = None  # [R, ...]
    sums: Tree = None  # statistics


class Seed(NamedTuple):
    """A random key among the arguments of a pass. Each tile gets one of its own."""

    key: Array


Pass = Callable[..., Results]
"""Maps (chain, data, more arguments) to results."""


def _lanes_per_sequence(data: Packed) -> int:
    return 1 if data.packing is not None else data.shape[1] // len(data.lengths)


def tile_width(chain: Chain, data: Packed) -> int:
    """Return the lanes in a tile, which may be all. No sequence is divided between tiles."""
    num_lanes, program = data.shape[1], own_program()
    if not layout.on_cpu() or (data.joined and data.packing is not None):
        return num_lanes
    numbers = chain.num_states * (program.copies if program else 1)
    fewest = max(FEWEST_NUMBERS, 2 * sum(leaf.size for leaf in jax.tree.leaves(chain)))
    wanted = min(numbers * num_lanes // STEP_NUMBERS + 1, num_lanes // NARROWEST_AT_FULL_SPEED)
    count = min(max(2, wanted), numbers * data.num_rows // fewest, MOST_TILES)
    unit = max(8, _lanes_per_sequence(data))
    count = layout.power_of_two_below(min(count, num_lanes // max(NARROWEST, unit)))
    return min(num_lanes, -(-num_lanes // (count * unit)) * unit)


def _tile(data: Packed, width: int, number: Array) -> tuple[Packed, Array]:
    """Return some lanes, and which of the sequences that they name are the tile's own.

    The last tile ends with the last lane, and is empty where it overlaps the one before.
    """
    (num_steps, num_lanes), pieces = data.shape, _lanes_per_sequence(data)
    first = jnp.minimum(number * width, num_lanes - width)
    inputs, packing = jax.tree.map(lambda v: lax.dynamic_slice_in_dim(v, first, width, -1), (data.inputs, data.packing))
    offsets, lengths, weights = data.offsets, data.lengths, data.weights
    if packing is None:
        offsets, lengths, weights = jax.tree.map(
            lambda each: lax.dynamic_slice_in_dim(each, first // pieces, width // pieces), (offsets, lengths, weights)
        )
    own = offsets // (width * num_steps) == number
    tile = data.replace_unchecked(inputs=inputs, packing=packing, weights=weights, shape=(num_steps, width))
    return tile.replace_unchecked(offsets=offsets - first * num_steps, lengths=jnp.where(own, lengths, 0)), own


def _run_tile(run: Pass, width: int, number: Array, chain: Chain, data: Packed, *args: Tree) -> Results:
    tile, own = _tile(data, width, number)
    seeded = (Seed(jax.random.fold_in(each.key, number)) if isinstance(each, Seed) else each for each in args)
    results = run(chain, tile, *seeded)
    return results._replace(
        by_sequence=jax.tree.map(lambda each: jnp.where(own, each.T, 0).T, results.by_sequence),
        sums=separate(results.sums, number == 0),
    )


def _combined(stacked: Results, data: Packed) -> Results:
    """Join the results of all tiles, which lie along a leading axis."""

    def joined(size: int, tiles: Array) -> Array:
        overlap = tiles.shape[0] * tiles.shape[1] - size
        return jnp.concatenate([lax.collapse(tiles[:-1], 0, 2), tiles[-1, overlap:]])

    def total(tiles: Array) -> Array:
        return tiles.sum(0, tiles.dtype)

    by_sequence = total if data.packing is not None else functools.partial(joined, len(data.lengths))
    return Results(
        jax.tree.map(by_sequence, stacked.by_sequence),
        jax.tree.map(functools.partial(joined, data.num_rows), stacked.by_row),
        rejoin(jax.tree.map(total, stacked.sums[0]), stacked.sums[1]),
    )


def _in_turn(run: Pass, width: int, chain: Chain, data: Packed, *args: Tree) -> Results:
    if width == data.shape[1]:
        return run(chain, data, *args)
    numbers = np.arange(-(-data.shape[1] // width), dtype=np.int32)
    return _combined(control.map_rows(lambda number: _run_tile(run, width, number, chain, data, *args), numbers), data)


def _narrowly(run: Pass, chain: Chain, data: Packed, *args: Tree) -> Results:
    """Run a tile that has failed its proof in yet narrower ones, so that few sequences need log space."""
    num_lanes, pieces = data.shape[1], _lanes_per_sequence(data)
    widths = range(max(NARROWEST, STEP_NUMBERS // 16 // chain.num_states), num_lanes + 1)
    width = next((each for each in widths if num_lanes % each == each % max(8, pieces) == 0), num_lanes)
    return _in_turn(run, width, chain, data, *args)


def by_tile(run: Pass, chain: Chain, data: Packed, *args: Tree) -> Results:
    """Return `run(chain, data, *args)`, which must hold no other traced value."""
    width = tile_width(chain, data)
    if width == data.shape[1] or not can_use_threads((chain, data, args)):
        return _in_turn(run, width, chain, data, *args)
    fast, exact = (functools.partial(_run_tile, each, width) for each in (run, functools.partial(_narrowly, run)))
    tiles = on_threads(fast, exact, -(-data.shape[1] // width), chain, data, *args)
    return _combined(jax.tree.map(lambda *each: jnp.stack(each), *tiles), data)
