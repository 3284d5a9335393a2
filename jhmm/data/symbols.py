"""Between the symbols that users see and the numbers from 0 that a family's tables go by."""

from collections.abc import Hashable, Iterable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.data.arrays import Columns, Place
from jhmm.data.levels import Coded, Codes, Levels, MixedColumns, Numbers, are_numbers, known_codes, read_levels
from jhmm.numerics import is_traced


def read_symbols(symbols: Iterable[Hashable] | None, size: int | None) -> Levels | None:
    """Check the names of `size` symbols, or of any number."""
    if symbols is None:
        return None
    symbols = read_levels(symbols, "symbols")
    if size not in (None, len(symbols)):
        raise ValueError(
            f"There are {len(symbols)} symbols, but room for {size}. List each one in symbols=, which also declares "
            "those that the data lack."
        )
    return symbols


def only_column(x: object) -> object:
    """Return the column of a table that has just one, and anything else as it is."""
    if isinstance(x, MixedColumns) and len(x.names) > 1:
        raise ValueError(
            f"data has the columns {list(x.names)}, but symbols are one column. Pass that column, or name it in a "
            "dict of families."
        )
    return x.column(x.names[0], "data") if isinstance(x, Columns) and len(x.names) == 1 else x


def symbols_in(x: object, num_symbols: int | None) -> Levels | None:
    """Return the symbols that observations to be fitted have, or None where they are their own numbers."""
    x = only_column(x)
    if not isinstance(x, Coded) or x.levels == tuple(range(len(x.levels))):
        return None
    return None if num_symbols is not None and are_numbers(x.levels) else x.levels


def encode_symbols(x: object, symbols: Levels, place: Place | None) -> object:
    """Return observations as the numbers of `symbols`. Where those are text, plain numbers count into them already."""
    x = only_column(x)
    if isinstance(x, Codes) and x.levels == symbols:
        return x
    if not isinstance(x, Coded | np.ndarray | Array) or not (isinstance(x, Coded) or are_numbers(symbols)):
        return x
    fix = "Declare it with symbols= in fit, or make it a gap."
    codes = known_codes(x, symbols, "observations", fix, place)
    return Codes(codes, symbols) if are_numbers(symbols) else codes


def decode_symbols(codes: Numbers, symbols: Levels | None) -> Numbers:
    """Return the symbols that drawn numbers stand for, and a gap for -1. Text cannot be traced, so it stays numbers."""
    if symbols is None or (is_traced(codes) and not are_numbers(symbols)):
        return codes
    if is_traced(codes):
        return jnp.asarray([*symbols, np.nan], float)[codes]
    codes = np.asarray(codes)
    if (codes >= 0).all() and len(set(map(type, symbols))) == 1:
        return np.array(symbols)[codes]
    return np.array([*symbols, np.nan], float if are_numbers(symbols) else object)[codes]
