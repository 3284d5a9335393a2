"""How a call is timed."""

import time
from collections.abc import Callable
from typing import Any

import jax


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    """Return a call's result, once it is there, and the seconds that took."""
    start = time.perf_counter()
    result = jax.block_until_ready(call())
    return result, time.perf_counter() - start


def best_time(call: Callable[[], Any], budget: float = 1.0) -> float:
    """Return the best of 3 to 30 warm runs, in seconds. Past `budget` seconds, 3 are enough."""
    times: list[float] = []
    while len(times) < 3 or (len(times) < 30 and sum(times) < budget):
        times.append(timed(call)[1])
    return min(times)
