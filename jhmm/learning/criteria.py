"""Count parameters, and weigh them against the likelihood."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.data.containers import Batch, observations_per_sequence
from jhmm.data.frames import Native
from jhmm.engine import Packed, compiled
from jhmm.learning.groups import RandomEffectsFit
from jhmm.learning.laplace import approximate, deviations_of
from jhmm.learning.outcome import Fit
from jhmm.learning.setup import Plan, count_observations, read_plan, total_log_likelihood
from jhmm.models.base import Model, require_model
from jhmm.models.preparation import prepare
from jhmm.numerics import float_dtype, namespace, to_device
from jhmm.parameters.checks import require
from jhmm.parameters.paths import fixed_entries
from jhmm.parameters.prior_reading import PriorLike
from jhmm.parameters.reading import PathsLike, TiesLike, read_paths, read_ties
from jhmm.parameters.rules import Rules
from jhmm.parameters.space import Space


class Fitted(NamedTuple):
    """A model, and how it was trained."""

    model: Model
    plan: Plan
    zeros: dict[str, Array]
    population: RandomEffectsFit | None = None  # where the model is that of one


def read_fitted(
    fit: Fit | Model, freeze: PathsLike = (), tie: TiesLike = (), prior: PriorLike = None, **options: Any
) -> Fitted:
    """Return a bare model with the options given, or a fit with its own, to which those add."""
    model, zeros = (fit.model, fit.zeros or {}) if isinstance(fit, Fit) else (fit, {})
    require_model(model)
    if isinstance(fit, Fit):
        freeze, tie = fit.freeze + read_paths(freeze, "freeze"), fit.tie + read_ties(tie)
        prior = fit.prior if prior is None else prior
    plan = read_plan(model, freeze=freeze, tie=tie, prior=prior, **options)
    return Fitted(model, plan, zeros, fit if isinstance(fit, RandomEffectsFit) else None)


@functools.partial(compiled, runs=1)
def _count_and_zeros(model: Model, rules: Rules, zeros: dict[str, Array]) -> tuple[Array, dict[str, Array]]:
    space, fixed, constraints, found = Space.of(model, rules), fixed_entries(model), model.constraints(rules), {}
    estimated = space.estimated(zeros)
    for path, field in model.fields():
        is_held = constraints[path].pinned() & jnp.logical_not(estimated.get(path, False))
        by_design = is_held | ~constraints[path].estimated() | fixed.get(path, False)
        found[path] = by_design & ((field.value == 0) | (field.value == -jnp.inf))
    return space.count(zeros), found


def count_and_zeros(fitted: Fitted) -> tuple[Array, dict[str, Array]]:
    """Return the number of free parameters, and by path the entries that are 0, or -inf, by design.

    Those are a forbidden move, its weights, or a reference's logit. A summary needs both, so one program finds them.
    """
    return _count_and_zeros(fitted.model, fitted.plan.rules.replace(priors={}), fitted.zeros)


def count_parameters(fitted: Fitted) -> Any:
    """Do the work of `num_parameters`."""
    total, _ = count_and_zeros(fitted)
    scales = 0 if fitted.population is None else deviations_of(fitted.population, fitted.plan.rules).size
    return scales + (total if isinstance(total, jax.core.Tracer) else int(total))


def num_parameters(model: Fit | Model, freeze: PathsLike = (), *, tie: TiesLike = ()) -> int:
    """Return the number of free parameters. Frozen entries and structural zeros do not count, and tied ones count once.

    A `Fit` knows its own `freeze` and `tie`, and the zeros that it started with. For a bare model, pass `freeze` and
    `tie` again; each of its zeros counts as an estimate. The scales of random effects count, but the groups' own
    deviations do not.

    >>> import jhmm
    >>> model = jhmm.HMM([1, 0], [[0.9, 0.1], [0, 1]], jhmm.emissions.Poisson([1, 5]))
    >>> jhmm.num_parameters(model), jhmm.num_parameters(jhmm.fit_em(model, [0, 1, 6], freeze="emission.rates[0]"))
    (5, 2)
    """
    return count_parameters(read_fitted(model, freeze, tie))


def _log_likelihood(fitted: Fitted, batch: Batch) -> Array:
    if fitted.population is None:
        return total_log_likelihood(fitted.model, batch.packed)
    with jax.enable_x64():
        found = approximate(fitted.population, batch, fitted.plan.rules)[1]
    return to_device(float_dtype().type(found.log_likelihood))


def _count_sequences(packed: Packed) -> Array:
    counts = observations_per_sequence(packed)
    return packed.weighted_total((counts > 0).astype(counts.dtype))


def criterion_of(
    name: str, fit: Fit | Model, data: Native = None, freeze: PathsLike = (), tie: TiesLike = (), count: str = "steps"
) -> Array:
    """Return the AIC or the BIC."""
    fitted = read_fitted(fit, freeze, tie)
    if count not in ("steps", "sequences"):
        raise ValueError(f"count is {count!r}, but must be 'steps' or 'sequences'.")
    if data is not None:
        batch = prepare(fitted.model, data)
        total = _log_likelihood(fitted, batch)
        size = (count_observations if count == "steps" else _count_sequences)(batch.packed)
    elif count == "sequences":
        raise ValueError(f"{name} needs the data to count their sequences; pass them after the fit.")
    elif isinstance(fit, Fit) and fit.num_observations is not None:
        total, size = fit.log_likelihood, fit.num_observations
    else:
        raise ValueError(f"{name} needs the data, unless it is given a Fit.")
    size = require(size, size > 0, "The number of scored steps in data", f"so there is no {name.upper()}")
    parameters = count_parameters(fitted)
    xp = namespace(size, total, parameters)
    size, total = xp.asarray(size), xp.asarray(total)
    penalty = xp.log(size) if name == "bic" else xp.where(size > 0, 2.0, np.nan)
    return to_device((parameters * penalty - 2 * total).astype(total.dtype))


def aic(model: Fit | Model, data: Native = None, freeze: PathsLike = (), *, tie: TiesLike = ()) -> Array:
    """Return Akaike's criterion, 2 k - 2 log L, for the k of `num_parameters`. Lower is better.

    L is the likelihood of all sequences. A `Fit` knows it, and needs `data` only to be scored on other data.
    """
    return criterion_of("aic", model, data, freeze, tie)


def bic(
    model: Fit | Model, data: Native = None, freeze: PathsLike = (), *, tie: TiesLike = (), count: str = "steps"
) -> Array:
    """Return the Bayesian information criterion, k log n - 2 log L. Lower is better. The arguments are as for `aic`.

    Args:
        count: With `"steps"`, n is the number of steps at which anything was observed. With `"sequences"`, it is the
            number of sequences that have such a step, as in panel studies, and `data` must be given.

    >>> import jhmm
    >>> model, data = jhmm.HMM([1], [[1]], jhmm.emissions.Poisson([1])), jhmm.batch([[0, 0, 0], [0, 0]])
    >>> print(f"{jhmm.bic(model, data):.3f} {jhmm.bic(model, data, count='sequences'):.3f}")
    11.609 10.693
    """
    return criterion_of("bic", model, data, freeze, tie, count)
