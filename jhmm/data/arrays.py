"""Turn lists, arrays and columns into plain arrays with NaN for gaps, and check them."""

import datetime
import decimal
import math
from collections.abc import Callable
from typing import Any, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from jhmm.data.frames import columns_of, entries_of, index_of, is_frame, is_row
from jhmm.numerics import USE_FLOAT64, float_dtype, limits, namespace, replicated
from jhmm.struct import Node, Struct, static

Place = Callable[[tuple[int, ...]], str]
"""Says in words where an index into an array lies, such as "sequence 2, step 5"."""

INFINITE = "which is infinite; use NaN for a missing value"

_REAL = (int, float, np.bool_, np.integer, np.floating, decimal.Decimal)


class Channel(Struct):
    """Observations that are more than an array. Every leaf has one row a step."""


class Columns(Channel):
    """The numbers of a table, [T, D], with the names of its columns."""

    values: Any
    names: tuple[str, ...] = static()

    def select(self, names: tuple[str, ...], what: str) -> Any:
        """Return the named columns in the order given."""
        if names == self.names:
            return self.values
        if absent := [name for name in names if name not in self.names]:
            raise ValueError(f"{what} lacks the columns {absent}; it has {list(self.names)}.")
        return self.values[:, np.array([self.names.index(name) for name in names])]

    def column(self, name: str, what: str) -> Any:
        """Return one column, [T]."""
        return self.select((name,), what)[:, 0]


def name_step(index: tuple[int, ...]) -> str:
    """Name a place in the rows of one sequence."""
    return f"step {index[0]}"


def is_number(value: Any) -> bool:
    """Return whether a value is a single entry (perhaps text or a gap), as opposed to a container of them."""
    if isinstance(value, int | float | str | bytes):
        return True
    return not isinstance(value, Node) and getattr(value, "ndim", hasattr(value, "__len__")) == 0


def is_numeric_array(value: object) -> TypeGuard[np.ndarray]:
    """Return whether a value is a plain NumPy array of numbers, with an axis of steps, and so needs no converting."""
    return type(value) is np.ndarray and value.ndim > 0 and value.dtype.kind in "biuf"


def is_gap(entry: object) -> bool:
    """Return whether a single entry is None, NaN, NaT or pandas' NA."""
    # NaN and NaT differ from themselves, and NA will not say.
    return entry is None or not isinstance(same := entry == entry, bool | np.bool_) or not same


def _holds_masks(rows: list | tuple) -> bool:
    kinds = set(map(type, rows))
    nested = list in kinds and any(_holds_masks(row) for row in rows if isinstance(row, list))
    return nested or any(issubclass(kind, np.ma.MaskedArray) for kind in kinds)


def to_entries(value: Any, name: str) -> Any:
    """Return a NumPy array of whatever a column or a nest of lists holds, with gaps kept, or a traced JAX array."""
    if isinstance(value, jax.core.Tracer):
        return replicated(value)
    if (entries := entries_of(value)) is not None:
        return entries
    if np.ma.isMaskedArray(value):
        entries = value.data.astype(object) if value.dtype.kind in "SU" else value.data
        return entries if value.dtype.kind in "mM" else np.where(np.ma.getmaskarray(value), np.nan, entries)
    if isinstance(value, list | tuple) and value:
        if is_frame(value[0]) or (is_row(value[0]) and not all(value[0].index.equals(index_of(row)) for row in value)):
            raise ValueError(
                f"{name} is a list of tables or of their rows, where one table or array belongs. Join them into one "
                "table, or for many sequences pass the list to jhmm.batch, without lengths."
            )
        if _holds_masks(value):
            value = [to_entries(row, name) for row in value]
    try:
        array = np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except ValueError:
        raise ValueError(f"{name} has rows of different lengths; give every row the same number.") from None
    # Beside text, NumPy would make text of numbers and gaps too.
    return np.array(value, object) if array.dtype.kind in "SU" and array is not value else array


def not_numbers(name: str, entry: object, where: str = "") -> ValueError:
    """Return the error for an entry that is no number, with the fix that suits its type."""
    fix = "Use NaN for a gap, and pass many sequences as a list of arrays."
    if isinstance(entry, np.timedelta64 | datetime.timedelta):
        fix = "Divide durations by a unit, as x / np.timedelta64(1, 's') does; in Polars, x.dt.total_seconds()."
    elif isinstance(entry, np.datetime64 | datetime.date):
        fix = "Leave dates out, or count from a start in some unit, as (x - x.min()) / np.timedelta64(1, 'D') does."
    elif isinstance(entry, str | bytes):
        fix = (
            "Text is read as the symbols of a Categorical that was fitted to it or given symbols=, and as a covariate, "
            "from a column that holds nothing else. Otherwise convert it to numbers, or leave it out."
        )
    return ValueError(f"{name} must hold real numbers, but has {entry!r}{where}. {fix}")


def to_array(value: Any, name: str) -> Any:
    """Return a numeric NumPy array in its own precision, or a JAX array if the value is traced."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    if is_frame(value):
        columns = [to_array(column, f"{name}, column {label!r},") for label, column in columns_of(value, name).items()]
        return np.stack(columns, axis=1) if columns else np.empty(value.shape)
    array = to_entries(value, name)
    if isinstance(array, jax.Array) or array.dtype.kind in "biuf":
        return array
    if jnp.issubdtype(array.dtype, jnp.floating):  # bfloat16
        return array.astype(float)
    array = array.copy()
    for index, entry in np.ndenumerate(array):
        if entry is None or type(entry).__name__ == "NAType":
            array[index] = np.nan
        elif isinstance(entry, np.timedelta64) or not isinstance(entry, _REAL):  # NumPy calls a duration an integer
            raise not_numbers(name, entry, f" at index {', '.join(map(str, index))}" if index else "")
    return array.astype(float)


def to_float(array: Any) -> Any:
    """Cast to the working precision. Concrete values are copied, so the caller may go on changing them."""
    return namespace(array).array(array, dtype=float_dtype())


def refuse(bad: Any, values: Any, name: str, cause: str, place: Place) -> None:
    """Raise for the first entry of concrete `values` that `bad` marks, naming its place and value."""
    if np.count_nonzero(bad):
        index = tuple(int(i) for i in np.unravel_index(np.argmax(bad), np.shape(bad)))
        where = place(index)
        raise ValueError(f"{name}{f' at {where}' if where else ''} is {values[index]:.10g}, {cause}.")


def _is_plainly_held(array: np.ndarray) -> bool:
    """Return whether one quick pass shows that rows are finite, and that rounding is slight beside their spread."""
    if array.dtype.char not in "fd":
        return False
    flat = array.ravel("K")
    with np.errstate(all="ignore"):
        norm = math.sqrt(flat.dot(flat))  # which bounds the rounding, as the distance of two rows does the spread
    if not norm < 1e38:
        return False
    return array.itemsize <= float_dtype().itemsize or abs(array[0] - array[-1]).min() > 5e-6 * norm


def check_representable(array: Any, name: str, place: Place, may_be_scores: bool = False) -> None:
    """Refuse concrete rows that are infinite, or that the working precision cannot hold.

    Args:
        may_be_scores: Leave -inf for the model to refuse, as in a CRF's scores it rules a state out.
    """
    if isinstance(array, jax.core.Tracer) or array.size == 0 or _is_plainly_held(array):
        return
    if array.dtype.kind == "f" and (infinite := np.isinf(array)).any():
        refuse(array == np.inf if may_be_scores else infinite, array, name, INFINITE, place)
        array = np.where(infinite, np.nan, array)
    largest = max(-float(np.fmin.reduce(array, None)), float(np.fmax.reduce(array, None)))
    if np.can_cast(array.dtype, float_dtype()) or (array.dtype.kind in "iu" and largest <= 2**24):
        return
    fix = f"or {USE_FLOAT64}"
    refuse(np.abs(array) > limits().max, array, name, f"too large for float32; rescale the data, {fix}", place)
    for feature, column in enumerate(array.reshape(len(array), -1).T):
        column = column[column == column]
        if len(column) < 10:  # too few to have a spread
            continue
        spread, centre = column.std(), column.mean()
        rounding = np.sqrt(np.mean((column.astype(float_dtype()) - column) ** 2))
        constant = spread <= 8 * np.finfo(float).eps * abs(centre)
        if rounding > 0.02 * spread and not constant:
            raise ValueError(
                f"{name}, feature {feature}, has a spread of {spread:.3g} around {centre:.6g}, which float32 "
                f"cannot hold: rounding moves the values by {rounding:.3g}. Centre and rescale the data, {fix}."
            )
