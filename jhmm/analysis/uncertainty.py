"""Standard errors and confidence intervals, from the exact Hessian and the delta method."""

import contextlib
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.scipy.special import ndtri

from jhmm.analysis.hessian import LEAST_INFORMATION, Peak, find_peak
from jhmm.engine import Packed, compiled, for_derivatives, is_outermost, rehearse
from jhmm.inference.queries import log_probs
from jhmm.learning.gradients import free_constraints, unconstrain
from jhmm.learning.setup import (
    count_observations,
    read_rules,
    require_observations,
    require_possible,
    total_log_likelihood,
)
from jhmm.memory import TooLargeError
from jhmm.models.base import Model
from jhmm.models.preparation import prepare_as_trained
from jhmm.numerics import einsum, float_dtype, is_traced, to_device
from jhmm.parameters.constraints import Constraint, Covariance, Real, Simplex
from jhmm.parameters.part import Rules

MAX_COORDINATES = 2048  # each costs a pass over the data
NUMBERS_AT_ONCE = 1 << 22  # steps times states, over the rows of the Hessian that are computed side by side


class Intervals(NamedTuple):
    """The ends of confidence intervals, each a pytree shaped like the model."""

    lower: Any
    upper: Any


class Spread(NamedTuple):
    """The uncertainty of one field, in arrays of its shape."""

    error: Array
    lower: Array
    upper: Array


def _independent(constraint: Constraint) -> Array:
    """Return the unconstrained numbers to keep. A softmax has one too many, so a row's largest entry is held."""
    if not isinstance(constraint, Simplex):
        return jnp.ones(constraint.shape(), bool)
    return ~jax.nn.one_hot(constraint.current.argmax(-1), constraint.current.shape[-1], dtype=bool)


def _fixed(constraint: Constraint) -> Array:
    """Return the entries that the structure sets, as opposed to those that were estimated."""
    current, allowed = constraint.current, vars(constraint).get("allowed")
    if isinstance(constraint, Real):
        return jnp.isinf(current) | ~jnp.broadcast_to(
            True if constraint.movable is None else constraint.movable, current.shape
        )
    allowed = jnp.ones(current.shape, bool) if allowed is None else allowed > 0
    if not isinstance(constraint, Simplex):
        return ~allowed
    room, used = allowed.sum(-1, keepdims=True), (current > 0).sum(-1, keepdims=True)
    return (room == 1) | ((current == 0) & (~allowed | (used == room)))


def _spread(constraint: Constraint, peak: Peak, quantile: Array) -> Spread:
    """Apply the delta method to one field, from its own rows of the peak."""
    current = constraint.current

    def value(free: Array) -> Array:
        return constraint.value(free.reshape(constraint.shape())).ravel()

    slopes = jax.jacfwd(value)(peak.point)
    # An entry's own coordinate is its link: the logit of a probability, and the logarithm of a positive number.
    entries, own = jnp.arange(current.size), abs(slopes).argmax(1)
    units = slopes[entries, own]
    slopes /= units[:, None]
    variances, doubts = (jnp.sum(einsum("ep,pv->ev", slopes, each) ** 2, 1) for each in (peak.trusted, peak.doubtful))
    known = doubts + einsum("ep,p->e", slopes**2, peak.held / LEAST_INFORMATION) < 0.1 * variances
    if not isinstance(constraint, Real):  # or its interval would span the whole range
        known &= variances * LEAST_INFORMATION < 1
    linked = jnp.where(known, jnp.sqrt(variances), jnp.nan) * jnp.sign(units)
    errors = linked * units

    def end(sign: int) -> Array:
        if isinstance(constraint, Covariance):
            change = sign * quantile * errors.reshape(current.shape)
            diagonal = jnp.broadcast_to(jnp.eye(current.shape[-1], dtype=bool), current.shape)
            return jnp.where(diagonal, current * jnp.exp(change / current), current + change)
        moves = jax.nn.one_hot(own, len(peak.point)) * (sign * quantile * linked)[:, None]
        return jax.vmap(lambda move, entry: value(move)[entry])(moves, entries).reshape(current.shape)

    return Spread(errors.reshape(current.shape), end(-1), end(1))


def _estimated(model: Model, packed: Packed, rules: Rules) -> dict[str, Constraint]:
    """Return the constraints of the fields that have anything to estimate, in the order of the peak's rows."""
    constraints = free_constraints(model, rules.frozen, packed.some_rows().covariates)
    return {path: each for path, each in sorted(constraints.items()) if math.prod(each.shape())}


@functools.partial(compiled, runs=4)
def _find_peak(model: Model, packed: Packed, rules: Rules) -> tuple[Peak, Array, Array]:
    """Return the peak, whether the model lies close to it, and the model's log-likelihood."""
    packed = for_derivatives(packed, model.view.size, order=2)
    free, rebuild = unconstrain(model, rules.frozen, packed.some_rows().covariates)
    unravel = ravel_pytree(free)[1]

    def objective(point: Array) -> Array:
        moved = rebuild(unravel(point))
        return packed.weighted_total(log_probs(moved, packed)) + moved.log_prior(rules.prior)

    usable = ravel_pytree(list(map(_independent, _estimated(model, packed, rules).values())))[0]
    width = max(1, NUMBERS_AT_ONCE // (packed.num_rows * jax.eval_shape(model.dynamics).transition.width))
    peak, at_maximum, value = find_peak(objective, usable, count_observations(packed), width)
    return peak, at_maximum, value - model.log_prior(rules.prior)


@functools.partial(compiled, runs=1)
def _spreads(
    model: Model, packed: Packed, rules: Rules, level: Array, peak: Peak, at_maximum: Array, *, dtype: np.dtype
) -> dict[str, Spread]:
    spreads, quantile, first = {}, ndtri((1 + level) / 2), 0
    for path, constraint in _estimated(model, packed, rules).items():
        size = math.prod(constraint.shape())
        own = Peak._make(values[first : first + size] for values in peak)
        found = (jnp.where(at_maximum, values, jnp.nan) for values in _spread(constraint, own, quantile))
        known, fixed = (jnp.zeros(()), constraint.current, constraint.current), _fixed(constraint)
        spreads[path] = Spread(*(jnp.where(fixed, *pair).astype(dtype) for pair in zip(known, found, strict=True)))
        first += size
    return spreads


class Uncertainty(NamedTuple):
    """What the Hessian tells of a model."""

    spreads: dict[str, Spread]  # of each field that is not frozen
    at_maximum: Array | bool
    log_likelihood: Array


def _measure(model: Model, packed: Packed, rules: Rules, level: float, dtype: np.dtype) -> Uncertainty:
    peak, at_maximum, total = _find_peak(model, packed, rules)
    return Uncertainty(_spreads(model, packed, rules, level, peak, at_maximum, dtype=dtype), at_maximum, total)


def count_coordinates(model: Model, freeze: Any) -> int:
    """Return the size of the Hessian."""
    frozen = model.read_frozen(freeze)
    return sum(math.prod(shape) for path, shape in model.free_shapes().items() if path not in frozen)


def measure(model: Model, data: Any, level: float, freeze: Any, prior: Any) -> Uncertainty:
    """Check the arguments, and find the uncertainty of a model."""
    batch, rules = prepare_as_trained(model, data), read_rules(model, freeze, prior)
    if not is_traced(level) and not (np.ndim(level) == 0 and 0 < level < 1):
        raise ValueError(f"level is {level!r}, but must be one number between 0 and 1, such as 0.95.")
    if (size := count_coordinates(model, freeze)) > MAX_COORDINATES:
        raise TooLargeError(
            f"The model has {size:,} numbers to estimate, but the Hessian is limited to {MAX_COORDINATES:,}. "
            "Leave some fields out with freeze=, or use jhmm.bootstrap."
        )
    require_observations(batch)
    if not size:
        return Uncertainty({}, True, total_log_likelihood(model, batch.packed))
    dtype = float_dtype()
    # Rounding in float32 hides the curvature where covariates lie far from zero. A trace has but one precision.
    traced = not is_outermost()
    with contextlib.nullcontext() if traced else jax.enable_x64():
        rehearse(_measure, model, batch.packed, rules, level, dtype)
        found = _measure(model, batch.packed, rules, level, dtype)
    require_possible(found.log_likelihood, model, batch)
    return found


def _filled(model: Model, spreads: dict[str, Spread], name: str) -> Any:
    for path, spread in spreads.items():  # one at a time, as a part may trade scale between fields set together
        model = model.with_fields({path: getattr(spread, name)})
    return model


def standard_errors(model: Model, data: Any, *, freeze: Any = (), prior: Any = None) -> Any:
    """Return the standard error of each parameter of a fitted model, as a pytree shaped like the model.

    An entry is NaN if it lies on a boundary or is not identified, and the others are then taken with it held. It
    is 0 if it is frozen or set by the structure. If the model is at no maximum, every estimated entry is NaN.

    Args:
        data: What the model was fitted to.
        freeze: The fields that the fit held, as for `fit_em`.
        prior: The prior that the fit had. The curvature is then that of the posterior.
    """
    spreads = measure(model, data, 0.95, freeze, prior).spreads
    zeros = jax.tree.map(
        lambda leaf: to_device(np.zeros(leaf.shape, leaf.dtype)) if leaf.dtype.kind == "f" else leaf, model
    )
    return _filled(zeros, spreads, "error")


def confidence_intervals(
    model: Model, data: Any, level: float = 0.95, *, freeze: Any = (), prior: Any = None
) -> Intervals:
    """Return `.lower` and `.upper`, each shaped like the model. Options and NaN are as for `standard_errors`.

    An interval is symmetric in the logit of a probability, and in the logarithm of a positive number or a
    variance, so it stays inside the parameter's range.
    """
    spreads = measure(model, data, level, freeze, prior).spreads
    return Intervals(_filled(model, spreads, "lower"), _filled(model, spreads, "upper"))
