"""Refuse at once what cannot fit in memory."""

import functools
import math
import os

import jax

from jhmm.numerics import float_dtype

MAX_STATES = 1 << 24  # float32 can number these


class TooLargeError(ValueError, MemoryError):
    """A result would not fit in the device's memory."""


@functools.cache
def _device_bytes() -> float:
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    if limit is None and hasattr(os, "sysconf"):  # a CPU reports none
        limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return limit or math.inf


def require_states(size: int, alternative: str) -> None:
    """Raise if exact inference cannot hold so many joint states."""
    if size > MAX_STATES:
        raise TooLargeError(
            f"The model has {size:,} joint states, {size * float_dtype().itemsize / 1e9:.3g} GB for each step, but "
            f"exact inference is limited to {MAX_STATES:,}. {alternative}"
        )


def require_room(shape: tuple[int, ...], what: str) -> None:
    """Raise if an array of this shape cannot be made, which takes a working copy too."""
    size = math.prod(shape) * float_dtype().itemsize
    if 2 * size > _device_bytes():
        raise TooLargeError(
            f"{what} would take {size / 1e9:.1f} GB, for the shape {shape}, and as much again to compute, but the "
            f"device has {_device_bytes() / 1e9:.1f} GB of memory. Ask for less at a time."
        )
