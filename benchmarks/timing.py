"""How time and memory are measured."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    """Return a call's result, once it is there, and the seconds that took."""
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return result, time.perf_counter() - start


def peak_memory() -> int:
    """Return this process's peak resident bytes, on Linux. `resource` would count a parent's peak too."""
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def best_times(calls: dict[Any, Callable[[], Any]], rounds: int = 3) -> dict[Any, float]:
    """Return each call's best warm time, in seconds. Calls take turns, so that a slow spell hits all alike.

    A call that takes over half a second gets three runs in all, and one over two seconds two.
    """
    best = {name: min(timed(call)[1] for _ in range(2)) for name, call in calls.items()}
    for turn in range(rounds):
        for name, call in calls.items():
            if best[name] < (2 if turn == 0 else 0.5):
                repeats = min(10, 1 + int(0.1 / best[name]))
                best[name] = min(best[name], *(timed(call)[1] for _ in range(repeats)))
    return best
