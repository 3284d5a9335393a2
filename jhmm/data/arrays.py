"""Turn lists, NumPy, JAX and pandas values into plain arrays with NaN for gaps, and check them."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jhmm.numerics import float_dtype, is_traced, limits, namespace
from jhmm.struct import Struct, static

Place = Callable[[tuple[int, ...]], str]
"""Says in words where an index into an array lies, such as "sequence 2, step 5"."""


class Channel(Struct):
    """Observations that are more than an array. Every leaf has one row a step."""


class Columns(Channel):
    """The numbers of a DataFrame, [T, D], with the names of its columns."""

    values: Any
    names: tuple[str, ...] = static()

    def select(self, names: tuple[str, ...], what: str) -> Any:
        """Return the named columns in the order given."""
        if names == self.names:
            return self.values
        if absent := [name for name in names if name not in self.names]:
            raise ValueError(f"{what} lacks the columns {absent}; it has {list(self.names)}.")
        return self.values[:, np.array([self.names.index(name) for name in names])]


def is_number(value: Any) -> bool:
    """Return whether a value is a single entry (perhaps a gap), as opposed to a container of them."""
    return not isinstance(value, list | tuple | range | Mapping | Struct) and getattr(value, "ndim", 0) == 0


def is_frame(value: Any) -> bool:
    """Return whether a value is a pandas DataFrame, without importing pandas."""
    return hasattr(value, "iloc") and hasattr(value, "columns")


def keep_columns(data: Any, names: tuple[str, ...] | None) -> Any:
    """Drop from a DataFrame, or a list of them, the columns that a model does not read, whatever they hold."""
    if names is None:
        return data
    if isinstance(data, list) and any(map(is_frame, data)):
        return [keep_columns(item, names) for item in data]
    return data[list(names)] if is_frame(data) and set(names) <= set(data.columns) else data


def to_array(value: Any, name: str) -> Any:
    """Return a numeric NumPy array in its own precision, or a JAX array if the value is traced."""
    if isinstance(value, jax.core.Tracer):
        return value
    if is_frame(value):
        columns = [to_array(column, f"{name}, column {label!r},") for label, column in value.items()]
        return np.stack(columns, axis=1) if columns else np.empty(value.shape)
    if hasattr(value, "iloc"):
        value = value.to_numpy(object, na_value=np.nan) if value.hasnans else value.to_numpy()
    if np.ma.isMaskedArray(value):
        return np.where(np.ma.getmaskarray(value), np.nan, to_array(value.data, name))
    try:
        array = np.asarray(value)
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)
    except ValueError:
        raise ValueError(f"{name} has rows of different lengths; give every row the same number.") from None
    if array.dtype.kind in "biuf":
        return array
    if jnp.issubdtype(array.dtype, jnp.floating):  # bfloat16
        return array.astype(float)
    array = array.copy()
    for index, entry in np.ndenumerate(array):
        if entry is None or type(entry).__name__ == "NAType":
            array[index] = np.nan
        elif not isinstance(entry, int | float | np.bool_ | np.integer | np.floating):
            where = f" at index {', '.join(map(str, index))}" if index else ""
            raise ValueError(
                f"{name} must hold real numbers, but has {entry!r}{where}. Number any symbols from 0, "
                "use NaN for a gap, and pass many sequences as a list of arrays."
            )
    return array.astype(float)


def to_channels(value: Any, name: str) -> Any:
    """Convert one sequence: to an array, to `Columns`, or to a dict or tuple of those."""
    if isinstance(value, Channel):
        return value
    if isinstance(value, Mapping):
        return {key: to_channels(part, f"{name}[{key!r}]") for key, part in value.items()}
    if isinstance(value, tuple) and not all(map(is_number, value)):
        return tuple(to_channels(part, f"{name}[{i}]") for i, part in enumerate(value))
    array = to_array(value, name)
    if array.ndim == 0:
        raise ValueError(f"{name} is the single value {value!r}; a sequence of one step is written [value].")
    if is_frame(value) and all(isinstance(label, str) for label in value.columns) and value.columns.is_unique:
        return Columns(array, tuple(value.columns))
    return array


def to_float(array: Any) -> Any:
    """Cast to the working precision. Concrete values are copied, so the caller may go on changing them."""
    return namespace(array).array(array, dtype=float_dtype())


def refuse(bad: Any, values: Any, name: str, cause: str, place: Place) -> None:
    """Raise for the first entry of concrete `values` that `bad` marks, naming its place and value."""
    if np.any(bad):
        index = tuple(int(i) for i in np.unravel_index(np.argmax(bad), np.shape(bad)))
        where = place(index)
        raise ValueError(f"{name}{f' at {where}' if where else ''} is {values[index]:.10g}, {cause}.")


def check_representable(array: Any, name: str, place: Place) -> None:
    """Refuse concrete rows that are infinite, or that the working precision cannot hold."""
    if is_traced(array) or array.size == 0:
        return
    if array.dtype.kind == "f":
        refuse(np.isinf(array), array, name, "which is infinite; use NaN for a missing value", place)
    largest = max(-float(np.fmin.reduce(array, None)), float(np.fmax.reduce(array, None)))
    if np.can_cast(array.dtype, float_dtype()) or (array.dtype.kind in "iu" and largest <= 2**24):
        return
    fix = "or enable float64 with jax.config.update('jax_enable_x64', True)"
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
