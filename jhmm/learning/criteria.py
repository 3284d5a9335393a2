"""Count parameters, and weigh them against the likelihood."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from jhmm.engine import compiled
from jhmm.learning.outcome import Fit
from jhmm.learning.setup import Plan, count_observations, read_plan, total_log_likelihood
from jhmm.models.base import Model, require_model
from jhmm.models.preparation import prepare
from jhmm.numerics import namespace, to_device
from jhmm.parameters.checks import require
from jhmm.parameters.reading import read_names, read_ties
from jhmm.parameters.rules import Rules
from jhmm.parameters.space import Space


class Fitted(NamedTuple):
    """A model, and how it was trained."""

    model: Model
    plan: Plan
    zeros: dict[str, Array]


def read_fitted(fit: Fit | Model, freeze: Any = (), tie: Any = (), prior: Any = None, **options: Any) -> Fitted:
    """Return a bare model with the options given, or a fit with its own, to which those add."""
    model, zeros = (fit.model, fit.zeros or {}) if isinstance(fit, Fit) else (fit, {})
    require_model(model)
    if isinstance(fit, Fit):
        freeze, tie = fit.freeze + read_names(freeze, "freeze"), fit.tie + read_ties(tie)
        prior = fit.prior if prior is None else prior
    return Fitted(model, read_plan(model, freeze=freeze, tie=tie, prior=prior, **options), zeros)


@functools.partial(compiled, runs=1)
def _count(model: Model, rules: Rules, zeros: dict[str, Array]) -> Array:
    return Space.of(model, rules).count(zeros)


def count_parameters(fitted: Fitted) -> Any:
    """Do the work of `num_parameters`."""
    total = _count(fitted.model, fitted.plan.rules.replace(priors={}), fitted.zeros)
    return total if isinstance(total, jax.core.Tracer) else int(total)


def num_parameters(model: Fit | Model, freeze: Any = (), *, tie: Any = ()) -> int:
    """Count free parameters. What is frozen, tied or left out by a structure does not count.

    A `Fit` knows what it held, and the zeros that it started with. In a bare model every zero counts as an estimate.

    >>> import jhmm
    >>> model = jhmm.HMM([1, 0], [[0.9, 0.1], [0, 1]], jhmm.emissions.Poisson([1, 5]))
    >>> jhmm.num_parameters(model), jhmm.num_parameters(jhmm.fit_em(model, [0, 1, 6], freeze="emission.rates[0]"))
    (5, 2)
    """
    return count_parameters(read_fitted(model, freeze, tie))


def criterion_of(name: str, fit: Fit | Model, data: Any = None, freeze: Any = (), tie: Any = ()) -> Array:
    """Return the AIC or the BIC."""
    fitted = read_fitted(fit, freeze, tie)
    if data is not None:
        packed = prepare(fitted.model, data).packed
        total, size = total_log_likelihood(fitted.model, packed), count_observations(packed)
    elif isinstance(fit, Fit) and fit.num_observations is not None:
        total, size = fit.log_likelihood, fit.num_observations
    else:
        raise ValueError(f"{name} needs the data, unless it is given a Fit.")
    size = require(size, size > 0, "The number of scored steps in data", f"so there is no {name.upper()}")
    count = count_parameters(fitted)
    xp = namespace(size, total, count)
    size, total = xp.asarray(size), xp.asarray(total)
    penalty = xp.log(size) if name == "bic" else xp.where(size > 0, 2.0, np.nan)
    return to_device((count * penalty - 2 * total).astype(total.dtype))


def aic(model: Fit | Model, data: Any = None, freeze: Any = (), *, tie: Any = ()) -> Array:
    """Return 2 k - 2 log L, over all sequences, for k as `num_parameters` gives it. Lower is better.

    A `Fit` needs no data, unless it is to be judged on others.
    """
    return criterion_of("aic", model, data, freeze, tie)


def bic(model: Fit | Model, data: Any = None, freeze: Any = (), *, tie: Any = ()) -> Array:
    """Return k log n - 2 log L, as `aic` does, for n steps at which something was observed."""
    return criterion_of("bic", model, data, freeze, tie)
