"""Standard errors and intervals for any function of a fitted model."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr
from jax.scipy.special import ndtri

from jhmm import control
from jhmm.analysis.hessian import Peak
from jhmm.analysis.uncertainty import Uncertainty, measure, precisely
from jhmm.data.frames import Native
from jhmm.engine import Packed, compiled
from jhmm.learning.coordinates import Coordinates
from jhmm.learning.criteria import read_fitted
from jhmm.learning.outcome import Fit
from jhmm.learning.setup import with_ties_met
from jhmm.memory import TooLargeError
from jhmm.models.base import Model
from jhmm.models.preparation import prepare_as_trained
from jhmm.numerics import einsum, float_dtype, namespace, to_device
from jhmm.parameters.prior_reading import PriorLike
from jhmm.parameters.reading import PathsLike, TiesLike
from jhmm.parameters.rules import Rules
from jhmm.struct import Tree

T = TypeVar("T")

MAX_RESULTS = 1 << 15  # each takes two or more calls of the function, so the work grows as their square
NUMBERS_AT_ONCE = 1 << 22
MOST_POINTS = 16  # on each half of a line. Only a function that turns back along it needs more than the ends.


class Estimate(NamedTuple, Generic[T]):
    """A quantity with its uncertainty. Each field is shaped like the quantity."""

    value: T
    standard_error: T
    lower: T
    upper: T


@dataclasses.dataclass(frozen=True)
class _Traced:
    """A user's function as it is now. Its compiled code is used again only if it still does the same.

    A function may read variables that change between calls, which `jax.jit` would not notice.
    """

    function: Callable[..., Tree] = dataclasses.field(hash=False)
    text: str
    dtypes: tuple[np.dtype, ...]  # of the arrays that it reads, which `compiled` casts to the working precision
    jaxpr: Jaxpr = dataclasses.field(compare=False)

    def __call__(self, constants: list[Array], model: Model) -> Array:
        """Return all its results in one vector."""
        pairs = zip(constants, self.dtypes, strict=True)
        as_traced = [each if each.dtype == dtype else each.astype(dtype) for each, dtype in pairs]
        results = jax.core.eval_jaxpr(self.jaxpr, as_traced, *jax.tree.leaves(model))
        return jnp.concatenate([jnp.ravel(each).astype(float) for each in results])


def _irregular(shape: tuple[int, ...]) -> np.ndarray:
    """Return fixed numbers from 1 to 3, which do not cancel in a difference as equal ones would."""
    return np.random.default_rng(0).uniform(1, 3, shape)


def _map_rows(function: Callable[..., Tree], rows: Tree, size: int) -> Tree:
    """Apply a function that makes `size` numbers to each row, a few rows at a time."""
    width = max(NUMBERS_AT_ONCE // size, 1)
    is_small = len(jax.tree.leaves(rows)[0]) <= width
    return jax.vmap(function)(rows) if is_small else control.map_rows(function, rows, width)


def _slopes(at: Callable[..., Array], coordinates: Coordinates, found: Uncertainty, size: int) -> tuple[Array, Array]:
    """Return the slopes of M results at the peak, [M, P], and whether each depends on an entry that has no error."""
    assert found.peak is not None
    slopes, fields = jax.jacfwd(lambda point: 2 * (coordinates.values(point),), has_aux=True)(found.peak.point)

    def tangents(path: str) -> Array:
        unknown = jnp.where(jnp.isnan(found.spreads[path].error), _irregular(fields[path].shape), 0)
        return jnp.concatenate([jnp.moveaxis(slopes[path], -1, 0), unknown[None]])

    rows = _map_rows(lambda row: jax.jvp(at, (fields,), (row,))[1], {path: tangents(path) for path in fields}, size)
    return rows[:-1].T, rows[-1] != 0


def _lines(slopes: Array, peak: Peak, level: Array) -> Array:
    """Return, for each of M results, points [M, n, P] along the likeliest way for the parameters to change it."""
    along = einsum("mp,pv->mv", slopes, peak.trusted)
    # A result without a slope may be constant or a step function. Almost any line tells which.
    along = jnp.where(jnp.any(along != 0, 1, keepdims=True), along, _irregular((1, along.shape[1])))
    directions = einsum("mv,pv->mp", along / jnp.linalg.norm(along, axis=1, keepdims=True), peak.trusted)
    count = int(np.clip(64 * MOST_POINTS // len(slopes), 1, MOST_POINTS))
    reaches = ndtri((1 + level) / 2) * np.delete(np.linspace(-1, 1, 2 * count + 1), count)
    return directions[:, None] * reaches[None, :, None]


@functools.partial(compiled, runs=1)
def _estimate(
    model: Model,
    packed: Packed,
    rules: Rules,
    found: Uncertainty,
    level: Array,
    constants: list[Array],
    *,
    function: _Traced,
    dtype: np.dtype,
) -> Array:
    """Return the fields of an `Estimate` for all M results, [4, M]."""

    def at(fields: dict[str, Array]) -> Array:
        return function(constants, model.with_fields(fields))

    value = at({})
    if found.peak is None or not (size := len(value)):
        return jnp.stack([value, jnp.zeros_like(value), value, value]).astype(dtype)
    coordinates = Coordinates.of(model, rules, packed.some_rows().covariates)
    slopes, is_doubtful = _slopes(at, coordinates, found, size)
    units = jnp.where(jnp.any(slopes != 0, 1), abs(slopes).max(1), 1)  # or their squares could overflow
    variances, known = found.peak.variances(slopes / units[:, None])
    points = _lines(slopes / units[:, None], found.peak, level)
    rows = (jax.lax.collapse(points, 0, 2), np.repeat(np.arange(size, dtype=np.int32), points.shape[1]))
    reached = _map_rows(lambda row: at(coordinates.values(row[0]))[row[1]], rows, size).reshape(size, -1)

    error, lower, upper = (
        units * jnp.sqrt(variances),
        jnp.minimum(reached.min(1), value),
        jnp.maximum(reached.max(1), value),
    )
    is_finite, is_flat = jnp.isfinite(value) & found.at_maximum, upper - lower <= 4 * np.finfo(dtype).eps * abs(value)
    free = jnp.where((known & is_finite & ~is_flat)[None], jnp.stack([error, lower, upper]), jnp.nan)
    held = jnp.stack([jnp.zeros_like(value), value, value])
    return jnp.concatenate([value[None], jnp.where((is_finite & is_flat & ~is_doubtful)[None], held, free)]).astype(
        dtype
    )


def _require_numbers(results: Tree) -> None:
    """Refuse the shapes of a function's results, unless they are of real numbers, and not too many."""
    for path, leaf in jax.tree.leaves_with_path(results):
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            raise ValueError(
                f"The function's result{jax.tree_util.keystr(path)} is of type {leaf.dtype}, but must be real numbers "
                "that change smoothly with the parameters. For anything else, use jhmm.bootstrap."
            )
    if not (sizes := [leaf.size for leaf in jax.tree.leaves(results)]):
        raise ValueError(f"The function returned {results!r}, but must return numbers.")
    if sum(sizes) > MAX_RESULTS:
        raise TooLargeError(
            f"The function returns {sum(sizes):,} numbers, but estimate is limited to {MAX_RESULTS:,}. Return fewer "
            "at a time, or use jhmm.bootstrap."
        )


def _trace(function: Callable[..., Tree], model: Model) -> tuple[_Traced, list[Array], Tree]:
    """Return a function traced in the working precision, the arrays that it reads, and the shapes of its results."""
    shapes = jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct(leaf.shape, float_dtype() if leaf.dtype.kind == "f" else leaf.dtype), model
    )
    try:  # the new wrapper keeps JAX from answering with an earlier trace
        closed, results = jax.make_jaxpr(functools.partial(function), return_shape=True)(shapes)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise ValueError(
            "function must be differentiated, so write it with jax.numpy, and without NumPy, float() or an if on the "
            "model's values. For any other function, use jhmm.bootstrap."
        ) from error
    _require_numbers(results)
    dtypes = tuple(jax.typeof(each).dtype for each in closed.consts)
    return _Traced(function, str(closed.jaxpr), dtypes, closed.jaxpr), closed.consts, results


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
        function: Takes a model, and returns an array or a pytree of arrays. JAX traces and differentiates
            it, so write it with `jax.numpy`.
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
    batch, dtype = prepare_as_trained(model, data), float_dtype()
    with precisely():
        traced, constants, results = _trace(function, model)
    found = measure(fitted, batch, level)._replace(scales={})
    with precisely():
        table = _estimate(model, batch.packed, fitted.plan.rules, found, level, constants, function=traced, dtype=dtype)

    xp, (leaves, structure) = namespace(table), jax.tree.flatten(results)
    parts = list(
        zip(xp.split(xp.asarray(table), np.cumsum([leaf.size for leaf in leaves])[:-1], 1), leaves, strict=True)
    )
    return Estimate._make(
        jax.tree.unflatten(structure, [to_device(part[row].reshape(leaf.shape)) for part, leaf in parts])
        for row in range(len(table))
    )
