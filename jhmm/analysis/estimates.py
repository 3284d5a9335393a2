"""Standard errors and intervals for any function of a fitted model."""

import functools
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri

from jhmm import control
from jhmm.analysis.hessian import Peak
from jhmm.analysis.uncertainty import Uncertainty, measure, precisely
from jhmm.data.frames import Native
from jhmm.engine import Packed, compiled
from jhmm.learning.criteria import read_fitted
from jhmm.learning.gradients import Coordinates
from jhmm.learning.outcome import Fit
from jhmm.learning.setup import with_ties_met
from jhmm.memory import TooLargeError
from jhmm.models.base import Model
from jhmm.models.preparation import prepare_as_trained
from jhmm.numerics import einsum, float_dtype, is_traced, namespace, to_device
from jhmm.parameters.prior_reading import PriorLike
from jhmm.parameters.reading import PathsLike, TiesLike
from jhmm.parameters.rules import Rules
from jhmm.struct import Tree

T = TypeVar("T")
Fields = dict[str, Array]

MAX_RESULTS = 1 << 15  # each takes two or more calls of the function, so the work grows as their square
NUMBERS_AT_ONCE = 1 << 22
MOST_POINTS = 16  # on each half of a line. Only a function that turns back along it needs more than the ends.


class Estimate(NamedTuple, Generic[T]):
    """A quantity with its uncertainty. Each field is shaped like the quantity."""

    value: T
    standard_error: T
    lower: T
    upper: T


def _irregular(shape: tuple[int, ...]) -> np.ndarray:
    """Return fixed numbers from 1 to 3, which do not cancel in a difference as equal ones would."""
    return np.random.default_rng(0).uniform(1, 3, shape)


def _in_precision(fields: Fields, dtype: np.dtype) -> Fields:
    return {path: values.astype(dtype) for path, values in fields.items()}


@functools.partial(compiled, runs=1)
def _tangents(
    model: Model, packed: Packed, rules: Rules, peak: Peak, errors: Fields, *, dtype: np.dtype
) -> tuple[Fields, Fields]:
    """Return the fields at the peak, and their slopes by each coordinate, [P + 1, ...].

    The last row changes the entries that have no standard error.
    """
    coordinates = Coordinates.of(model, rules, packed.some_rows().covariates)
    slopes, values = jax.jacfwd(lambda point: 2 * (coordinates.values(point),), has_aux=True)(peak.point)

    def tangents(path: str) -> Array:
        unknown = jnp.where(jnp.isnan(errors[path]), _irregular(errors[path].shape), 0)
        return jnp.concatenate([jnp.moveaxis(slopes[path], -1, 0), unknown[None]])

    return _in_precision(values, dtype), _in_precision({path: tangents(path) for path in values}, dtype)


@functools.partial(compiled, runs=1)
def _lines(
    model: Model, packed: Packed, rules: Rules, peak: Peak, slopes: Array, level: Array, *, count: int, dtype: np.dtype
) -> tuple[Fields, Array, Array]:
    """Return, for M results with slopes [M, P], the fields along each one's line, its error and whether that is known.

    The line is the likeliest way for the parameters to change that result. It has `count` points on each side.
    """
    coordinates, slopes = Coordinates.of(model, rules, packed.some_rows().covariates), slopes.astype(peak.point.dtype)
    sizes = abs(slopes).max(1)
    slopes /= jnp.where(sizes > 0, sizes, 1)[:, None]  # or their squares could overflow
    variances, known = peak.variances(slopes)
    # A result without a slope may be constant or a step function. Almost any line tells which.
    along = jnp.where(
        variances[:, None] > 0, einsum("mp,pv->mv", slopes, peak.trusted), _irregular((1, slopes.shape[1]))
    )
    directions = einsum("mv,pv->mp", along / jnp.linalg.norm(along, axis=1, keepdims=True), peak.trusted)
    reaches = ndtri((1 + level) / 2) * np.delete(np.linspace(-1, 1, 2 * count + 1), count)
    points = (directions[:, None] * reaches[None, :, None].astype(directions.dtype)).reshape(-1, directions.shape[1])
    return _in_precision(jax.vmap(coordinates.values)(points), dtype), sizes * jnp.sqrt(variances), known


def _map_rows(function: Callable[[Tree], Array], rows: Tree, size: int) -> Array:
    """Apply a function that makes `size` numbers to each row.

    It is not compiled unless the work is large: a user's function may read variables that change between calls.
    """
    width = max(NUMBERS_AT_ONCE // size, 1)
    fits = len(jax.tree.leaves(rows)[0]) <= width
    return jax.vmap(function)(rows) if fits else control.map_rows(function, rows, width)


def _flatten(results: Tree) -> Array:
    return jnp.concatenate([jnp.ravel(each) for each in jax.tree.leaves(results)])


def _spread(
    function: Callable[[Model], Tree], model: Model, packed: Packed, rules: Rules, found: Uncertainty, level: float
) -> tuple[Array, Array, Array]:
    """Return the standard errors and the intervals' ends, [M] each."""
    value, dtype = _flatten(function(model)), float_dtype()
    if found.peak is None or not (size := len(value)):
        return jnp.zeros_like(value), value, value

    def at(fields: Fields) -> Array:
        return _flatten(function(model.with_fields(fields)))

    with precisely():
        errors = {path: each.error for path, each in found.spreads.items()}
        fields, tangents = _tangents(model, packed, rules, found.peak, errors, dtype=dtype)
    slopes = _map_rows(lambda tangent: jax.jvp(at, (fields,), (tangent,))[1], tangents, size)
    xp, count = namespace(slopes, found, level), int(np.clip(64 * MOST_POINTS // size, 1, MOST_POINTS))
    slopes = xp.asarray(slopes).T
    with precisely():
        points, error, known = _lines(model, packed, rules, found.peak, slopes[:, :-1], level, count=count, dtype=dtype)
    owners = np.repeat(np.arange(size, dtype=np.int32), 2 * count)
    reached = _map_rows(lambda row: at(row[0])[row[1]], (points, owners), size)

    value, error, known, reached = map(xp.asarray, (value, error, known, reached))
    reached = xp.concatenate([reached.reshape(size, -1), value[:, None]], 1)
    lower, upper, rounding = reached.min(1), reached.max(1), 16 * jnp.finfo(value.dtype).eps * abs(value)
    is_finite = xp.isfinite(value) & found.at_maximum
    is_constant = is_finite & (upper <= lower + 4 * rounding) & (slopes[:, -1] == 0)
    known = known & is_finite & (error > rounding / 64) & (upper > lower)
    pairs = ((0, error), (value, lower), (value, upper))
    return tuple(xp.where(is_constant, held, xp.where(known, free, np.nan)) for held, free in pairs)


def _require_numbers(results: Tree) -> None:
    for path, leaf in jax.tree.leaves_with_path(results):
        if not isinstance(leaf, float) and not jnp.issubdtype(getattr(leaf, "dtype", object), jnp.floating):
            kind = getattr(leaf, "dtype", type(leaf).__name__)
            raise ValueError(
                f"The function's result{jax.tree_util.keystr(path)} is of type {kind}, but must be real numbers that "
                "change smoothly with the parameters. For anything else, use jhmm.bootstrap."
            )
    if not (sizes := list(map(np.size, jax.tree.leaves(results)))):
        raise ValueError(f"The function returned {results!r}, but must return numbers.")
    if sum(sizes) > MAX_RESULTS:
        raise TooLargeError(
            f"The function returns {sum(sizes):,} numbers, but estimate is limited to {MAX_RESULTS:,}. Return fewer "
            "at a time, or use jhmm.bootstrap."
        )


def estimate(
    function: Callable[..., T],
    fit: Fit | Model,
    data: Native,
    level: float = 0.95,
    *,
    freeze: PathsLike = (),
    tie: TiesLike = (),
    prior: PriorLike = None,
) -> Estimate[T]:
    """Return the `.value` of any function of a fitted model, with its `.standard_error`, `.lower` and `.upper`.

    With g the function's gradient and S the covariance of the unconstrained parameters, the standard error is
    sqrt(g' S g), by the delta method. The interval is the range of the function as the parameters move in the
    direction S g, by up to 1.96 standard errors each way for a level of 0.95. Its ends are values that the function
    really takes, so a probability stays within 0 and 1, and a ratio stays positive.

    The standard error is 0 for a quantity that depends only on frozen entries. It is NaN for one that is on a
    boundary, is not identified or is infinite, and for all if the model is at no maximum.

    Args:
        function: Takes a model, and returns an array or a pytree of arrays. It must work under `jax.jvp` and
            `jax.vmap`, so write it with `jax.numpy`.
        fit: A `Fit`, or a bare model with the `freeze`, `tie` and `prior` of its fit.
        data: What the model was fitted to.

    >>> import jhmm
    >>> counts = [3, 5, 4, 4]
    >>> fit = jhmm.fit_em(jhmm.HMM([1], [[1]], jhmm.emissions.Poisson([1])), counts)
    >>> wait = jhmm.estimate(lambda model: 1 / model.emission.rates[0], fit, counts)
    >>> print(f"{wait.value:.3f} ({wait.lower:.3f} to {wait.upper:.3f})")
    0.250 (0.153 to 0.408)
    """
    if not callable(function):
        raise ValueError(f"function is a {type(function).__name__}; call jhmm.estimate(function, fit, data).")
    fitted = read_fitted(fit, freeze, tie, prior)
    model = with_ties_met(fitted.model, fitted.plan)
    _require_numbers(value := function(model))
    batch = prepare_as_trained(model, data)
    found = _spread(function, model, batch.packed, fitted.plan.rules, measure(fitted, batch, level), level)

    leaves, structure = jax.tree.flatten(value)
    ends = np.cumsum(list(map(np.size, leaves)))[:-1]

    def shaped(flat: Array) -> T:
        xp = jnp if is_traced(flat) else np
        parts = zip(xp.split(xp.asarray(flat, float_dtype()), ends), leaves, strict=True)
        return jax.tree.unflatten(structure, [to_device(part.reshape(np.shape(leaf))) for part, leaf in parts])

    return Estimate(value, *map(shaped, found))
