"""Standard errors and confidence intervals, from the exact Hessian and the delta method."""

import contextlib
import functools
from collections.abc import Mapping
from statistics import NormalDist
from types import MappingProxyType
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtri

from jhmm.analysis.hessian import LEAST_INFORMATION, Peak, find_peak, peak_at
from jhmm.data.containers import Batch
from jhmm.data.frames import Native
from jhmm.engine import Packed, compiled, for_derivatives, is_outermost, rehearse
from jhmm.inference.queries import log_probs
from jhmm.learning.coordinates import Coordinates
from jhmm.learning.criteria import Fitted, read_fitted
from jhmm.learning.groups import RandomEffectsFit
from jhmm.learning.laplace import approximate
from jhmm.learning.outcome import Fit
from jhmm.learning.setup import (
    count_observations,
    require_observations,
    require_possible,
    total_log_likelihood,
    with_ties_met,
)
from jhmm.memory import TooLargeError
from jhmm.models.base import Model
from jhmm.models.preparation import prepare_as_trained
from jhmm.numerics import float_dtype, is_traced, to_device
from jhmm.parameters.constraints import Constraint, Simplex
from jhmm.parameters.part import Field
from jhmm.parameters.paths import fixed_entries
from jhmm.parameters.prior_reading import PriorLike
from jhmm.parameters.reading import PathsLike, TiesLike
from jhmm.parameters.rules import Rules
from jhmm.parameters.space import log_prior
from jhmm.struct import Tree

MAX_COORDINATES = 2048  # each costs a pass over the data
NUMBERS_AT_ONCE = 1 << 22  # steps times states, over the rows of the Hessian that are computed side by side


class Intervals(NamedTuple):
    """The ends of confidence intervals, each a pytree shaped like the model."""

    lower: Tree
    upper: Tree


class Spread(NamedTuple):
    """The uncertainty of one field, in arrays of its shape."""

    error: Array
    lower: Array
    upper: Array


def _is_set(constraint: Constraint, estimated: Array) -> Array:
    """Return the entries that are no estimates. In a table, that holds too for the only one left in its row."""
    return ~estimated | (constraint.totals(1.0 * estimated) == 1 if isinstance(constraint, Simplex) else False)


def _spread(constraint: Constraint, at_peak: Array, slopes: Array, peak: Peak, quantile: Array) -> Spread:
    """Apply the delta method to one field, given its values at the peak and their slopes, [..., P]."""
    # Each entry is judged on its link: the logit of a probability, and the logarithm of a positive number.
    steepness = jax.jvp(constraint.linked, (at_peak,), (jnp.ones_like(at_peak),))[1]
    variances, known = peak.variances(slopes * steepness[..., None])
    is_bounded = jnp.isfinite(constraint.unlinked(jnp.full_like(at_peak, -jnp.inf)))
    known &= ~constraint.pinned() & (~is_bounded | (variances * LEAST_INFORMATION < 1))  # or it spans the whole range
    linked, centre = jnp.where(known, jnp.sqrt(variances), jnp.nan), constraint.linked(constraint.current)
    return Spread(linked / steepness, *(constraint.unlinked(centre + sign * quantile * linked) for sign in (-1, 1)))


@functools.partial(compiled, runs=4)
def _find_peak(model: Model, packed: Packed, rules: Rules) -> tuple[Peak, Array, Array]:
    """Return the peak, whether the model lies close to it, and the model's log-likelihood."""
    packed = for_derivatives(packed, model.view.size, order=2)
    coordinates = Coordinates.of(model, rules, packed.some_rows().covariates)

    def objective(point: Array) -> Array:
        moved = model.with_fields(coordinates.values(point))
        return packed.weighted_total(log_probs(moved, packed)) + log_prior(moved, rules)

    width = max(1, NUMBERS_AT_ONCE // (packed.num_rows * model.dynamics().transition.width))
    peak, at_maximum, value = find_peak(objective, coordinates.usable(), count_observations(packed), width)
    return peak, at_maximum, value - log_prior(model, rules)


@functools.partial(compiled, runs=1)
def _spreads(
    model: Model,
    packed: Packed,
    rules: Rules,
    zeros: Tree,
    level: Array,
    peak: Peak,
    at_maximum: Array,
    *,
    dtype: np.dtype,
) -> dict[str, Spread]:
    coordinates, quantile, spreads = (
        Coordinates.of(model, rules, packed.some_rows().covariates),
        ndtri((1 + level) / 2),
        {},
    )
    slopes, values = jax.jacfwd(lambda point: 2 * (coordinates.values(point),), has_aux=True)(peak.point)
    estimated = coordinates.space.estimated(zeros)
    for path, constraint in coordinates.space.constraints.items():
        found = (
            jnp.where(at_maximum, each, jnp.nan)
            for each in _spread(constraint, values[path], slopes[path], peak, quantile)
        )
        known, is_set = (jnp.zeros(()), constraint.current, constraint.current), _is_set(constraint, estimated[path])
        spreads[path] = Spread(*(jnp.where(is_set, *pair).astype(dtype) for pair in zip(known, found, strict=True)))
    return spreads


class Uncertainty(NamedTuple):
    """What the Hessian tells of a model."""

    spreads: dict[str, Spread]  # of each field that is not frozen
    at_maximum: Array | bool
    log_likelihood: Array
    peak: Peak | None = None  # in the model's `Coordinates`, if it has any
    scales: Mapping[str, Spread] = MappingProxyType({})  # of random effects


def _measure(model: Model, packed: Packed, rules: Rules, zeros: Tree, level: float, dtype: np.dtype) -> Uncertainty:
    peak, at_maximum, total = _find_peak(model, packed, rules)
    spreads = _spreads(model, packed, rules, zeros, level, peak, at_maximum, dtype=dtype)
    return Uncertainty(spreads, at_maximum, total, peak)


_peak_at = compiled(peak_at, runs=1)


def _measure_population(
    fit: RandomEffectsFit, batch: Batch, rules: Rules, level: float, dtype: np.dtype
) -> Uncertainty:
    """As `_measure`, under the marginal likelihood, in which the scales are unknown too."""
    laplace, found = approximate(fit, batch, rules)
    information, size = laplace.information(found), laplace.size
    peak, at_maximum = jax.device_get(_peak_at(found.gradient, information, laplace.usable, fit.num_observations))
    own = jax.tree.map(lambda values: values[:size], peak)
    spreads = (
        _spreads(fit.model, batch.packed, rules, fit.zeros or {}, level, own, at_maximum, dtype=dtype) if size else {}
    )

    scales, (variances, doubts) = np.exp(found.point[size:]), ((each[size:] ** 2).sum(1) for each in peak[1:3])
    known = at_maximum & ~peak.held[size:] & (doubts < 0.1 * variances) & (variances * LEAST_INFORMATION < 1)
    errors = np.where(known, np.sqrt(variances), np.nan)
    ends = (scales * np.exp(sign * NormalDist().inv_cdf((1 + level) / 2) * errors) for sign in (-1, 1))
    by_field = laplace.population.deviations.by_field(np.stack([scales * errors, *ends]).astype(dtype))
    of_scales = {path: Spread(*map(to_device, each)) for path, each in by_field.items()}
    total = to_device(np.float64(found.log_likelihood))
    return Uncertainty(spreads, at_maximum, total, own if size else None, of_scales)


def count_coordinates(fitted: Fitted) -> int:
    """Return the size of the Hessian, or a little more."""
    rules = fitted.plan.rules

    def count(path: str, field: Field) -> int:
        pattern = rules.pattern(path)
        size = field.value.size if pattern is None else len(np.unique(pattern.numbers[~pattern.frozen]))
        return size // 2 + 1 if field.declared.name == "covariance" else size

    fixed = {path for path, mask in fixed_entries(fitted.model).items() if mask.all()}
    return sum(count(path, field) for path, field in fitted.model.fields() if path not in rules.frozen | fixed)


def precisely() -> contextlib.AbstractContextManager[object]:
    """Work in float64, as float32 hides the curvature where covariates lie far from zero. A trace has one precision."""
    return jax.enable_x64() if is_outermost() else contextlib.nullcontext()


def measure(fitted: Fitted, data: Native, level: float) -> Uncertainty:
    """Check the arguments, and find the uncertainty of a model."""
    model, rules = with_ties_met(fitted.model, fitted.plan), fitted.plan.rules
    batch = prepare_as_trained(model, data)
    if not is_traced(level) and not (np.ndim(level) == 0 and 0 < level < 1):
        raise ValueError(f"level is {level!r}, but must be one number between 0 and 1, such as 0.95.")
    if (size := count_coordinates(fitted)) > MAX_COORDINATES:
        raise TooLargeError(
            f"The model has {size:,} numbers to estimate, but the Hessian is limited to {MAX_COORDINATES:,}. "
            "Leave some fields out with freeze=, or use jhmm.bootstrap."
        )
    require_observations(batch)
    dtype = float_dtype()
    if fitted.population is not None:
        with jax.enable_x64():
            return _measure_population(fitted.population, batch, rules, level, dtype)
    if not size:
        return Uncertainty({}, True, total_log_likelihood(model, batch.packed))
    with precisely():
        rehearse(_measure, model, batch.packed, rules, fitted.zeros, level, dtype)
        found = _measure(model, batch.packed, rules, fitted.zeros, level, dtype)
    require_possible(found.log_likelihood, model, batch)
    return found


def _filled(model: Model, spreads: dict[str, Spread], name: str) -> Tree:
    return model.with_fields({path: getattr(spread, name) for path, spread in spreads.items()})


def standard_errors(
    model: Fit | Model, data: Native, *, freeze: PathsLike = (), tie: TiesLike = (), prior: PriorLike = None
) -> Tree:
    """Return the standard error of each parameter of a fitted model, as a pytree shaped like the model.

    An entry is NaN if it lies on a boundary or is not identified, and the others are then taken with it held. It
    is 0 if it is frozen or set by the structure. If the model is at no maximum, every estimated entry is NaN.

    Args:
        model: A `Fit`, which knows how it was made, or a bare model with the `freeze`, `tie` and `prior` of its fit.
            Under a prior, the curvature is that of the posterior.
        data: What the model was fitted to.
    """
    fitted = read_fitted(model, freeze, tie, prior)
    spreads = measure(fitted, data, 0.95).spreads
    zeros = jax.tree.map(
        lambda leaf: to_device(np.zeros(leaf.shape, leaf.dtype)) if leaf.dtype.kind == "f" else leaf, fitted.model
    )
    return _filled(zeros, spreads, "error")


def confidence_intervals(
    model: Fit | Model,
    data: Native,
    level: float = 0.95,
    *,
    freeze: PathsLike = (),
    tie: TiesLike = (),
    prior: PriorLike = None,
) -> Intervals:
    """Return `.lower` and `.upper`, each shaped like the model. Options and NaN are as for `standard_errors`.

    An interval is symmetric in the logit of a probability, and in the logarithm of a positive number or a
    variance, so it stays inside the parameter's range.
    """
    fitted = read_fitted(model, freeze, tie, prior)
    spreads = measure(fitted, data, level).spreads
    return Intervals(_filled(fitted.model, spreads, "lower"), _filled(fitted.model, spreads, "upper"))


def scale_intervals(fit: RandomEffectsFit, data: Tree, level: float = 0.95) -> Intervals:
    """Return `.lower` and `.upper` for the `.scales` from `fit_random_effects`, each a dict by path.

    An interval is symmetric in the logarithm. It is NaN where the estimate of a scale is about 0.
    """
    if not isinstance(fit, RandomEffectsFit):
        raise ValueError(f"fit is a {type(fit).__name__}, but must be the result of jhmm.fit_random_effects.")
    spreads = measure(read_fitted(fit), data, level).scales
    return Intervals(*({path: getattr(each, end) for path, each in spreads.items()} for end in Intervals._fields))
