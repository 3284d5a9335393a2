"""Check parameters: a concrete value that is wrong raises, and a traced one becomes NaN."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.data.arrays import refuse, to_array, to_float
from jhmm.numerics import (
    USE_FLOAT64,
    carrying_nan,
    float_dtype,
    is_traced,
    limits,
    namespace,
    nan_unless,
    safe_log,
    to_device,
)

SUM_TOLERANCE = 1e-5
NOT_DEFINITE = "but a covariance must be symmetric positive definite"


def _place(index: tuple[int, ...]) -> str:
    if len(index) == 2:
        return f"row {index[0]}, column {index[1]}"
    return f"index {', '.join(map(str, index))}" if index else ""


def require(values: Any, ok: Any, name: str, cause: str) -> Any:
    """Return `values`, if `ok` holds for every entry."""
    if is_traced(values, ok):
        return nan_unless(ok, values)
    refuse(~np.asarray(ok), values, name, cause, _place)
    return values


def read_real(value: Any, name: str, axes: str | None) -> Any:
    """Return finite values with the axes named, such as "K, D", or with any if None. They are not yet cast."""
    values = to_array(value, name)
    if axes is not None and (values.ndim != len(axes.split()) or values.size == 0):
        raise ValueError(f"{name} has shape {values.shape}, but must be [{axes}].")
    values = to_float(values) if is_traced(values) else values.astype(float)
    return require(values, abs(values) <= limits().max, name, f"but must be a finite {limits().dtype}")


def read_log_weights(value: Any, name: str, axes: str | None) -> Any:
    """As `read_real`, but -inf is welcome."""
    values = to_array(value, name)
    xp, forbids = namespace(values), values == -np.inf
    return xp.where(forbids, -np.inf, read_real(xp.where(forbids, 0, values), name, axes))


def read_positive(value: Any, name: str, axes: str | None) -> Any:
    """As `read_real`, for values above zero."""
    values = read_real(value, name, axes)
    return require(values, values >= limits().tiny, name, f"but must be positive (in {limits().dtype})")


def rounded_inward(values: np.ndarray) -> np.ndarray:
    """Round to the working precision, but to neither 0 nor 1 from between them, which would rule an event out."""
    with np.errstate(over="ignore"):  # a constructor refuses what has become infinite
        rounded = values.astype(float_dtype())
    inside = rounded.clip(limits().smallest_subnormal, 1 - limits().epsneg)
    return np.where((values > 0) & (values < 1), inside, rounded)


def _require_held(values: Any, name: str) -> Any:
    """Refuse a positive value that the working precision would turn to zero, or cut to a few digits."""
    if is_traced(values):  # it has been cast already
        return values
    held = (values >= limits().tiny) | (values.astype(float_dtype()) == values)
    return require(values, held, name, f"too small for float32; write 0 for what cannot happen, or {USE_FLOAT64}")


def read_nonnegative(value: Any, name: str, axes: str | None) -> Any:
    """As `read_real`, for values that may be zero but not less, and that stay positive if they are."""
    values = read_real(value, name, axes)
    if isinstance(value, jax.Array) and not is_traced(value) and value.dtype == np.float64:
        values = rounded_inward(values).astype(float)  # a model's own field, from training in float64
    return _require_held(require(values, values >= 0, name, "but must not be negative"), name)


def read_probabilities(value: Any, name: str, axes: str | None) -> Any:
    """As `read_real`, for distributions along the last axis."""
    values = read_nonnegative(value, name, axes)
    totals = values.sum(-1, keepdims=True)
    ok = abs(totals - 1) <= SUM_TOLERANCE
    if not is_traced(values) and not ok.all():
        row = int(np.argmin(ok))
        fix = "If the figures are rounded, or are counts, pass jhmm.normalize(values)."
        if values.ndim == 2 and np.allclose(values.sum(0), 1, rtol=0, atol=1e-3):
            fix = "Its columns sum to 1, so it looks transposed: each row is the distribution for one state."
        index = ", ".join(str(i) for i in np.unravel_index(row, values.shape[:-1]))
        where = f"row {index} of " if values.ndim > 1 else ""
        raise ValueError(f"The sum of {where}{name} is {totals.flat[row]:.8g}, but must be 1. {fix}")
    return require(values, ok, name, "")


def read_chances(value: Any, name: str, axes: str | None) -> Any:
    """As `read_real`, for values from 0 to 1."""
    values = read_nonnegative(value, name, axes)
    values = require(values, values <= 1, name, "but a probability is at most 1")
    if is_traced(values):
        return values
    held = (values == 1) | (values.astype(float_dtype()) < 1)
    return require(values, held, name, f"which float32 rounds to 1; write 1 for what is certain, or {USE_FLOAT64}")


def read_covariances(value: Any, name: str, axes: str | None) -> Any:
    """As `read_real`, for symmetric positive definite matrices in the last two axes."""
    values = read_real(value, name, axes)
    if values.ndim < 2 or values.shape[-1] != values.shape[-2]:
        raise ValueError(f"{name} has shape {values.shape}, but its matrices must be square, [D, D].")
    xp, fixed = namespace(values), jax.lax.stop_gradient(values) if is_traced(values) else values
    variances = xp.diagonal(fixed, axis1=-2, axis2=-1)
    scales = xp.sqrt(require(variances, variances >= limits().tiny, f"The diagonal of {name}", NOT_DEFINITE))
    correlations = fixed / scales[..., None] / scales[..., None, :]
    symmetric = abs(correlations - xp.swapaxes(correlations, -1, -2)) <= SUM_TOLERANCE
    values = require(values, symmetric, name, "unlike its mirror image, but a covariance must be symmetric")
    smallest = xp.linalg.eigvalsh(correlations)[..., 0]
    # Any nearer to singular, and rounding to the working precision decides the density.
    smallest = require(
        smallest, smallest > 4 * limits().eps, f"The least correlation eigenvalue of {name}", NOT_DEFINITE
    )
    return carrying_nan(values, smallest[..., None, None])


def same_shape(**arrays: Any) -> None:
    """Refuse arrays that differ in shape."""
    if len({array.shape for array in arrays.values()}) > 1:
        found = " and ".join(f"{name} has shape {array.shape}" for name, array in arrays.items())
        raise ValueError(f"{found}; they must agree.")


def same_states(**sizes: int) -> None:
    """Refuse parts that differ in their number of states."""
    if len(set(sizes.values())) > 1:
        found = ", ".join(f"{name} has {size}" for name, size in sizes.items())
        raise ValueError(f"The parts disagree on the number of states: {found}.")


def stored(values: Any, dtype: Any = None) -> Array:
    """Return checked values as a JAX array in the working precision, or of `dtype`."""
    return to_device(to_float(values) if dtype is None else values.astype(dtype))


def read_count(value: Any, name: str, least: int = 1) -> int:
    """Return a size, which must be a concrete whole number."""
    if is_traced(value):
        raise ValueError(f"{name} sets a shape, so it cannot be traced; close over it or mark it static.")
    if isinstance(value, bool) or not hasattr(value, "__index__") or np.ndim(value) or value < least:
        raise ValueError(f"{name} is {value!r}, but must be a whole number of at least {least}.")
    return int(value)


def normalize(values: Any) -> Array:
    """Scale non-negative values, [..., K], to sum to 1 along the last axis.

    Constructors refuse probabilities that do not sum to 1, so pass counts or rounded figures through this first.

    >>> import jhmm
    >>> jhmm.normalize([[1, 3], [2, 2]]).tolist()
    [[0.25, 0.75], [0.5, 0.5]]
    """
    values = namespace(values).atleast_1d(read_real(values, "values", None))
    totals = require(values, values >= 0, "values", "but must not be negative").sum(-1)
    shares = values / require(totals, totals > 0, "The sum of values", "so they cannot be scaled")[..., None]
    if is_traced(shares):
        return nan_unless((shares > 0) | (safe_log(values) == -jnp.inf), shares)
    return stored(_require_held(shares, "The share of values"))
