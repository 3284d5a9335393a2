"""The proof that a fast forward pass gave the result that log space, step after step, would give.

Underflow only ever drops weight, and at most one *unit* for each state and step. So beside a filter in plain
probabilities runs a second vector, `lost`, that gains a unit in every state at every step and otherwise moves
as the filter does. It bounds what the dropped paths would weigh by now. Where it stays small they never mattered.

A lane that continues another starts from a guess. The pass stands if each guess, with its `lost`, covers what
the lane before really ended on.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jhmm.engine.blocks import Join
from jhmm.engine.packing import Packed, block_marks
from jhmm.numerics import limits

ROOM_FOR_DERIVATIVES = 1e12  # the factor by which those of a weight may be larger or smaller than it is
MAX_PASSES = 4  # a chain that has not forgotten by then is quicker done in one lane


class Carry(NamedTuple):
    """All that one step hands to the next, [K, L]."""

    filtered: Array
    lost: Array | None  # where values can underflow


def _unit(lost: Array) -> float:
    """Return a bound on what one state can lose in one step, in the filter and in `lost` itself."""
    return 8 * len(lost) * float(limits().tiny)


def _tolerable(lost: Array) -> float:
    """Return the most units that a state may hold, if all together are to weigh under one rounding."""
    return float(limits().eps) / (_unit(lost) * len(lost))


def next_lost(
    lost: Array,
    moved: Array,
    emission: Array,
    total: Array,
    predicted: Array | None,
    margin: float,
    gain: Array | int = 1,
) -> Array:
    """Take one step, given `lost` moved through the transition. Once too large it is NaN, which no reset clears.

    With `predicted`, every entry must also be right in relative terms, as its logarithm is wanted. Where moves are
    densities, a prediction may exceed 1, and an emission that underflows then drops so many more units, its `gain`.
    """
    harmless = lost <= _tolerable(lost) / margin
    if predicted is not None:
        harmless &= moved <= _tolerable(lost) * predicted
    return jnp.where(harmless, (moved * emission + gain) * (1 / total), jnp.nan)


def holds(last: Carry, margin: float) -> Array:
    """Return whether underflow did no harm in any lane."""
    return jnp.array(True) if last.lost is None else jnp.all(last.lost <= _tolerable(last.lost) / margin)


def rounding() -> float:
    """Return by how much two passes over the same steps may differ."""
    return 32 * float(limits().eps)


def overrated(first: Array, last: Array) -> Array:
    """Return where, [K, L], a lane's first log weights exceed those that the lane before ended on."""
    return first - rounding() * (1 + abs(first)) > jnp.roll(last, 1, -1)


def join(uniform: Carry, data: Packed) -> Join:
    """Return how a forward pass joins its lanes."""

    def adopt(last: Carry) -> Carry:
        filtered = jnp.roll(last.filtered, 1, -1)
        if last.lost is None:
            return Carry(filtered, None)
        # A faint weight may be a mere trace of the guess, on a state that cannot be reached. It counts as lost.
        faint = filtered < 1e-6 * limits().eps
        lost = 4 * jnp.nan_to_num(jnp.roll(last.lost, 1, -1)) + jnp.where(faint, filtered * (4 / _unit(filtered)), 0)
        return Carry(jnp.where(faint, 0, jnp.nan_to_num(filtered, nan=1)), lost)

    def agree(first: Carry, last: Carry) -> Array:
        guess, truth = first.filtered, jnp.roll(last.filtered, 1, -1)
        if first.lost is None or last.lost is None:
            # For the best path a guess may overrate a state far behind, provided that the path then avoids it.
            close = ~overrated(guess, last.filtered) | (guess < -20)
            covered = close & (truth <= guess + rounding() * (1 + abs(truth).clip(max=limits().max)))
        else:
            error = abs(truth - guess) + _unit(guess) * jnp.roll(last.lost, 1, -1)
            covered = error <= rounding() * guess + _unit(guess) * first.lost
        return covered.all(0) | block_marks(data, 0, 1).starts[0]

    return Join(lambda _: uniform, adopt, agree, lambda: MAX_PASSES)
