"""Choose the lanes' shape and each sequence's place in them, from the lengths alone."""

import heapq
from typing import NamedTuple

import jax
import numpy as np

SHORTEST_PIECE = 512  # of a sequence that is cut; joining costs a fixed number of steps a piece
SHORTEST_CUT = 1 << 14  # a shorter sequence is over before lanes would pay
MAX_ROWS = 2**31 - 1


class Layout(NamedTuple):
    offsets: np.ndarray  # [N], the first row of each sequence
    shape: tuple[int, int]  # S, L
    shared: bool  # whether sequences have unequal shares of the rows
    joined: bool  # whether any runs on into another lane


def on_cpu() -> bool:
    """Return whether steps in turn are cheap. On a GPU or TPU each costs microseconds, however narrow it is."""
    return jax.default_backend() == "cpu"


def wanted_lanes() -> int:
    """Return the width that fills the vector units. On a CPU, wider steps fall out of the cache."""
    return 512 if on_cpu() else 16384


def round_up(size: int, sizes_per_octave: int) -> int:
    """Round up to one of a few sizes, each with many small divisors."""
    unit = max(1, (1 << max(size, 1).bit_length()) // (2 * sizes_per_octave))
    return -(-max(size, 1) // unit) * unit


def shared_size(count: int, small: int) -> int:
    """Round up a count that varies with the data: to a power of two while it is `small`, then by at most a quarter."""
    return round_up(max(count, 32), 1 if count <= small else 4)


def power_of_two_below(size: int) -> int:
    return 1 << (max(size, 1).bit_length() - 1)


def deal(lengths: np.ndarray, groups: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Line up groups of sequences, longest first, so that one layout serves all.

    Return each group's sequences, [G, M], padded with -1, and the room that each of the M places needs.
    """
    chosen = np.full((len(groups), max(map(len, groups))), -1)
    for row, group in zip(chosen, groups, strict=True):
        row[: len(group)] = group[np.argsort(-lengths[group], kind="stable")]
    return chosen, np.where(chosen < 0, 0, lengths[chosen]).max(0)


def plan_layout(sizes: np.ndarray, traced: bool) -> Layout:
    """Plan lanes for sequences of these sizes, [N], with little padding and in one of few shapes."""
    count = len(sizes)
    longest, total = (int(sizes[0]),) * 2 if count == 1 else (int(sizes.max()), int(sizes.sum()))
    if total > MAX_ROWS // 2:
        raise ValueError(f"The data have {total} steps, beyond the limit of {MAX_ROWS // 2}; pass them in parts.")

    def lane_length(needed: int) -> int:
        # Coarse sizes let a new length reuse compiled code. Under a trace the caller's shapes decide that.
        if traced or total > 1 << 19 or (count > 1 and sizes.min() == longest):
            return round_up(needed, 16)
        if count > 1 and total > SHORTEST_CUT:
            return round_up(needed, 8)
        return round_up(max(needed, 32), 1 if total <= SHORTEST_CUT // 2 else 2)

    # A cut risks a slow pass for a chain that never forgets, so it is made only where lanes would be few.
    cut = longest > (SHORTEST_CUT if on_cpu() else 2 * SHORTEST_PIECE) and total < 32 * longest
    cut |= longest > 2 * SHORTEST_PIECE and count > 32 and total < 16 * longest
    piece = SHORTEST_PIECE if on_cpu() else SHORTEST_PIECE // 4
    if count * longest <= max(1.15 * total, 1024) and count <= 4 * wanted_lanes():
        pieces = power_of_two_below(min(wanted_lanes() // count, (longest - 1) // piece)) if cut else 1
        num_steps = lane_length(-(-longest // pieces))
        return Layout(np.arange(count) * pieces * num_steps, (num_steps, count * pieces), False, pieces > 1)

    if cut:  # one stream, cut wherever a lane ends
        num_lanes = power_of_two_below(min(wanted_lanes(), total // piece))
        return Layout(np.cumsum(sizes) - sizes, (lane_length(-(-total // num_lanes)), num_lanes), True, True)

    # Longest first into the emptiest lane. Lanes of twice the longest sequence come out nearly even.
    num_lanes = power_of_two_below(min(wanted_lanes(), total // max(2 * longest, 1)))
    loads = [(0, lane) for lane in range(num_lanes)]
    places = np.empty((count, 2), int)
    for i in np.argsort(-sizes, kind="stable").tolist():
        places[i] = load, lane = loads[0]
        heapq.heapreplace(loads, (load + int(sizes[i]), lane))
    num_steps = lane_length(max(loads)[0])
    return Layout(places[:, 1] * num_steps + places[:, 0], (num_steps, num_lanes), True, False)
