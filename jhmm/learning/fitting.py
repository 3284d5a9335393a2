"""From raw data to the best model."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jhmm.data.containers import Batch
from jhmm.emissions.base import Emission
from jhmm.engine import rehearse
from jhmm.learning.identification import require_distinct_covariates
from jhmm.learning.outcome import Fit
from jhmm.learning.search import fit_packed
from jhmm.learning.setup import (
    EM_OPTIONS,
    MAX_STEPS,
    TOL,
    Plan,
    checked_for_rounding,
    read_plan,
    require_observations,
    require_possible,
)
from jhmm.learning.starts import FamilyLike, PartLike, read_blueprint
from jhmm.models.base import Model, as_generative
from jhmm.models.mixture import Mixture
from jhmm.models.preparation import prepare_as_trained
from jhmm.models.starts import Blueprint
from jhmm.parameters.checks import read_count
from jhmm.parameters.part import refuse_unknown
from jhmm.parameters.paths import fixed_entries
from jhmm.parameters.prior_reading import PriorLike
from jhmm.parameters.reading import PathsLike, TiesLike
from jhmm.parameters.rules import within

FIT_OPTIONS = (*EM_OPTIONS, "num_restarts")


def _with_rules(blueprint: Blueprint, plan: Plan, keeps_emission: bool) -> Blueprint:
    """Return the blueprint whose starts keep the ties, and what is frozen. A drawn emission has no values yet."""
    model, rules = blueprint.model, plan.rules.replace(priors={})
    paths = [path for path, _ in model.fields() if keeps_emission or within(path, model.observed) is None]
    fields = dict(model.fields())
    singles_out = any(not isinstance(each, str) for each in plan.tie) or any(
        np.any(mask != mask.take([0], axis))
        for path, pattern in rules.patterns
        for axis in [place for place, name in enumerate(fields[path].axes) if name == "K"] or range(pattern.frozen.ndim)
        for mask in (pattern.frozen, pattern.tied | fixed_entries(model).get(path, False))
    )
    kept = rules.renamed({path: path for path in paths})
    return blueprint.replace(rules=rules, kept=kept, exchangeable=blueprint.exchangeable and not singles_out)


def _read_search(model: Model, options: dict[str, Any]) -> Plan:
    options.setdefault("num_restarts", None)
    plan = read_plan(model, **options)
    return plan if plan.plain_steps is None else plan.replace(plain_steps=1)


def read_fit(family: Any, data: Any, num_states: Any, **options: Any) -> tuple[Blueprint, Batch, Plan]:
    """Check the arguments of `fit`."""
    training = {name: options.pop(name) for name in FIT_OPTIONS if name in options}
    blueprint, batch = read_blueprint(family, data, num_states, options, FIT_OPTIONS)
    plan = _read_search(blueprint.model, training)
    require_distinct_covariates(blueprint.model, batch, plan.rules)
    return _with_rules(blueprint, plan, "emission" not in blueprint.drawn), batch, plan


def rehearse_fit(key: Array, blueprint: Blueprint, batch: Batch, plan: Plan) -> None:
    """Start compiling what `fit_checked` runs."""
    rehearse(fit_packed, key, blueprint, batch.packed, plan.replace(progress=False))


def fit_checked(key: Array, blueprint: Blueprint, batch: Batch, plan: Plan) -> Fit:
    """Run `fit` on what `read_fit` returned."""
    rehearse_fit(key, blueprint, batch, plan)
    result = fit_packed(key, blueprint, batch.packed, plan)
    require_possible(result.log_likelihood, result.model, batch)
    return checked_for_rounding(result, batch)


def fit(
    key: Array,
    family: FamilyLike,
    data: Any,
    num_states: int | Sequence[int] | None = None,
    *,
    model: type[Model] | None = None,
    initial: ArrayLike | PartLike | Sequence | None = None,
    transition: ArrayLike | PartLike | Sequence | None = None,
    final: ArrayLike | None = None,
    num_restarts: int | None = None,
    max_steps: int = MAX_STEPS,
    tol: float = TOL,
    hard: bool = False,
    freeze: PathsLike = (),
    tie: TiesLike = (),
    prior: PriorLike = None,
    progress: bool = False,
    **options: Any,
) -> Fit:
    """Fit a model to data, with no starting values. It runs EM from many starts, and returns the best fit.

    With four states or more, it also tries to improve the best fit by merging two states and splitting a third.
    States come in ascending order of the mean of the first feature, unless labels, a structure or given values fix
    which is which. `max_steps`, `tol`, `hard`, `freeze`, `tie`, `prior` and `progress` are as for `fit_em`.

    Args:
        key: A JAX random key.
        family: The emission. It is a class such as `emissions.Normal`, a class with options such as
            `Categorical.spec(num_symbols=4)`, a dict of those by column or channel, or an instance to start from.
        data: One sequence or many.
        num_states: The number of states, K. It may be left out if `family` or `transition` is an instance. A tuple,
            with a number for each chain, fits a `FactorialHMM`, or with a tuple of families a `CoupledHMM`.
        model: The class of model to fit, such as `jhmm.Mixture`. By default it follows from the other arguments, and is
            mostly `HMM`.
        initial: Probabilities [K] to start from, `jhmm.Stationary()`, or the class `jhmm.Softmax` for a first state
            that depends on covariates.
        transition: The structure to learn: `Dense` (the default), `Switch`, `Logistic`, `HigherOrder` or `Continuous`
            from `jhmm.transitions`, or a `.spec(...)` of one. A matrix or an instance is a value to start from.
        final: Fixed weights on the last state, [K].
        num_restarts: The number of starts. By default, starts are added until enough of them agree on the best optimum,
            up to a limit that is lower for large data.
        options: The family's own options, such as `num_symbols=` or `tied=`, and the model's: `longest=` and
            `durations=` for an `HSMM`, `num_clusters=`, `weights=` and `shared_emission=` for an `HMMMixture`, and
            `parents=` for a `CoupledHMM`.

    >>> import jax, jhmm
    >>> fit = jhmm.fit(jax.random.key(0), jhmm.emissions.Poisson, [30, 32, 31, 1, 2, 0], num_states=2)
    >>> fit.status, [round(rate) for rate in fit.model.emission.rates.tolist()]
    (Status.CONVERGED, [1, 31])
    """
    options |= {"model": model, "initial": initial, "transition": transition, "final": final}
    options |= {"num_restarts": num_restarts, "max_steps": max_steps, "tol": tol, "hard": hard, "progress": progress}
    return fit_checked(key, *read_fit(family, data, num_states, freeze=freeze, tie=tie, prior=prior, **options))


def fit_mixture(key: Array, family: FamilyLike, data: Any, num_components: int | None = None, **options: Any) -> Fit:
    """Fit a `jhmm.Mixture` of `num_components` components to independent rows. It takes the options of `fit`.

    `weights=` gives the components' probabilities to start from, [K], or the class `jhmm.Softmax` for probabilities
    that depend on covariates. With labels on some or all rows, and a dict of families, the result is naive Bayes.

    >>> import jax, jhmm
    >>> fit = jhmm.fit_mixture(jax.random.key(0), jhmm.emissions.Poisson, [30, 1, 32, 31], num_components=2)
    >>> fit.model.weights.round(2).tolist()
    [0.25, 0.75]
    """
    if num_components is not None or not isinstance(family, Emission):
        num_components = read_count(num_components, "num_components")
    return fit(key, family, data, num_components, model=Mixture, **options)


def refit(key: Array, model: Model, data: Any, **options: Any) -> Fit:
    """Fit a model of the same structure as `model` from random starts, as `fit` does.

    Use it for a model that `fit` cannot build, such as a `DBN`. Zeros in tables and frozen fields keep their values.
    The states come in no particular order.

    Args:
        options: `num_restarts`, `max_steps`, `tol`, `hard`, `freeze`, `tie`, `prior` and `progress`, as for `fit`.
    """
    refuse_unknown(options, FIT_OPTIONS, "refit")
    batch = prepare_as_trained(as_generative(model), data, is_start=True)
    plan = _read_search(model, options)
    require_observations(batch)
    require_distinct_covariates(model, batch, plan.rules)
    blueprint = Blueprint(model, frozenset({*vars(model), "emission"}), False)
    return fit_checked(key, _with_rules(blueprint, plan, True), batch, plan)
