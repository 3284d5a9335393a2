"""Sizes that let similar data share compiled code."""

from jhmm.data.layout import round_up


def shared_size(count: int, small: int) -> int:
    """Round up a count that varies with the data: to a power of two while it is `small`, then by at most a quarter."""
    return round_up(max(count, 32), 1 if count <= small else 4)
