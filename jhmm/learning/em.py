"""Run EM to convergence, with momentum, from one model or from the starts of a search."""

from functools import partial
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jhmm.data.containers import Batch
from jhmm.engine import Packed, Shards, compiled
from jhmm.learning.acceleration import extrapolated, leaves_a_boundary
from jhmm.learning.degeneracy import divergence_test, has_collapsed
from jhmm.learning.em_steps import expect, maximize, needing_rows
from jhmm.learning.floors import Floors, above_floors, with_moves_open
from jhmm.learning.identification import require_distinct_covariates
from jhmm.learning.loop import Acceleration, Evaluation, Iteration, Run, Stopping, train
from jhmm.learning.outcome import Fit
from jhmm.learning.setup import (
    MAX_STEPS,
    TOL,
    Plan,
    checked_for_rounding,
    count_observations,
    make_fit,
    read_plan,
    require_observations,
    require_possible,
    total_log_likelihood,
    with_ties_met,
)
from jhmm.models.base import Generative, Statistics, as_generative
from jhmm.models.preparation import prepare_training
from jhmm.numerics import limits, namespace
from jhmm.parameters.prior_reading import PriorLike
from jhmm.parameters.reading import PathsLike, TiesLike
from jhmm.parameters.rules import Rules
from jhmm.parameters.space import log_prior


def _evaluation(model: Generative, statistics: Statistics, rules: Rules, packed: Packed | Shards | None) -> Evaluation:
    steps = packed.some_rows() if isinstance(packed, Packed) else None
    objective = statistics.log_likelihood + log_prior(model, rules)
    collapsed = has_collapsed(model, statistics, rules, steps)
    return Evaluation(objective, statistics.log_likelihood, collapsed, jnp.array(True), jnp.array(False))


@compiled
def evaluate(
    model: Generative, statistics: Statistics, rules: Rules, packed: Packed | Shards | None = None
) -> Evaluation:
    """Judge a model by its own statistics, and by some of the data where they are at hand."""
    found, test = _evaluation(model, statistics, rules, packed), divergence_test(model, statistics, rules)
    return found if test is None else found._replace(unbounded=test())


class Round(NamedTuple):
    """What a search asks of one round of runs."""

    rival: Array  # the objective to beat
    floors: Floors
    is_floored: Array  # if so, a collapse is not reported, and a step may lower the objective


_Problem = tuple[Packed | Shards, Round | None]


def _advance(plan: Plan, problem: _Problem, model: Generative) -> Iteration:
    (packed, round_), rules = problem, plan.rules
    statistics = expect(model, packed, hard=plan.hard, by_rows=needing_rows(model, rules))
    found, new = _evaluation(model, statistics, rules, packed), maximize(model, statistics, rules)
    found = found._replace(may_stop=~leaves_a_boundary(new, model, 100 * jnp.sqrt(jnp.maximum(plan.tol, TOL))))
    if round_ is not None:
        new = above_floors(new if plan.hard else with_moves_open(new, model, rules), round_.floors, rules)
        found = found._replace(collapsed=found.collapsed & ~round_.is_floored)
    return Iteration(found, new, divergence_test(model, statistics, rules))


def _extrapolate(rules: Rules, problem: _Problem, new: Generative, old: Generative, share: Array) -> Generative:
    if (round_ := problem[1]) is None:
        return extrapolated(new, old, share, rules)
    if _has_covariances(new):  # to which floors are added, so that must not happen twice
        return extrapolated(new, old, jnp.where(round_.is_floored, 0, share), rules)
    return above_floors(extrapolated(new, old, share, rules), round_.floors, rules)


def _has_covariances(model: Generative) -> bool:
    return any(field.declared.name == "covariance" for _, field in model.fields())


def slack_of(model: Generative) -> float:
    """Return by how much the objective may fall, for each observation, as parameters are rounded against a spread."""
    has_scales = any(field.declared.name == "scale" for _, field in model.fields())
    return 1e-2 if _has_covariances(model) else 3e-3 if has_scales else 100 * float(limits().eps)


def run_em(
    model: Generative,
    packed: Packed | Shards,
    size: Array,
    plan: Plan,
    axes: tuple[str, ...] = (),
    round_: Round | None = None,
    taken: int = 0,
) -> Run:
    """Run EM on packed data with `size` observations. For `axes` and `taken`, see `train`."""
    rules = plan.rules.replace_unchecked(rough=plan.plain_steps is not None)
    advance = Partial(_advance, Plan(rules, plan.tol, 0, plan.hard))  # so that other options do not compile anew
    momentum = None if plan.plain_steps is None else Acceleration(Partial(_extrapolate, plan.rules), plan.plain_steps)
    stopping = Stopping(size, slack_of(model))
    if round_ is not None:
        stopping = Stopping(size, namespace(round_).where(round_.is_floored, np.inf, stopping.slack), round_.rival)
    arguments = (advance, (packed, round_), model, stopping, plan.max_steps, plan.tol)
    return train(*arguments, axes=axes, acceleration=momentum, taken=taken, progress=plan.progress)


def to_fit(run: Run, start: Generative, packed: Packed | Shards, size: Array, plan: Plan) -> Fit:
    """Return the result of a run of EM, which under `hard` knows only the best path's share of the likelihood."""
    total = total_log_likelihood(run.point, packed) if plan.hard else run.evaluation.log_likelihood
    return make_fit(run, start, total, size, plan, packed.inputs)


def fit_prepared(model: Generative, batch: Batch | Shards, plan: Plan) -> Fit:
    """Run `fit_em` on checked data and options."""
    model, size = with_ties_met(model, plan), count_observations(batch.packed)
    fit = to_fit(run_em(model, batch.packed, size, plan), model, batch.packed, size, plan)
    require_possible(fit.log_likelihood, model, batch)
    return fit


@partial(compiled, runs=2)
def _assess(model: Generative, packed: Packed | Shards, rules: Rules) -> Evaluation:
    return evaluate(model, expect(model, packed), rules, packed)


def assess(model: Generative, batch: Batch | Shards, plan: Plan) -> Evaluation:
    """Judge a model on checked data, as EM would."""
    evaluation = _assess(model, batch.packed, plan.rules)
    require_possible(evaluation.log_likelihood, model, batch)
    return evaluation


def fit_em(
    model: Generative,
    data: Any,
    *,
    max_steps: int = MAX_STEPS,
    tol: float = TOL,
    hard: bool = False,
    freeze: PathsLike = (),
    tie: TiesLike = (),
    prior: PriorLike = None,
    progress: bool = False,
    accelerate: bool = True,
) -> Fit:
    """Fit a model by EM (Baum-Welch), starting from the values that it has.

    EM finds the nearest local maximum; `fit` searches from many starts. A probability that starts at zero stays zero,
    and a state that is never visited keeps its values.

    Args:
        model: The model to start from.
        data: One sequence or many, or the result of `jhmm.shard`.
        max_steps: The most steps to take.
        tol: Stop when a step gains less than `tol` per observation, and the gain still to come is estimated at less
            than 100 times that. With `-inf`, all `max_steps` are taken.
        hard: Run Viterbi EM, which counts along the best path only. The objective is then the log-probability of that
            path and the data together.
        freeze: The paths of fields or entries that keep their values, such as `("transition", "emission.means[0]")`.
        tie: The paths of fields or entries that are the same in all states, such as `"emission.weights[:, 0]"`.
            A tuple within the list names entries that share one value, as in
            `[("transition.matrix[0, 0]", "transition.matrix[1, 1]")]`.
        prior: A prior, which makes the result a MAP estimate and adds its log density to the objective. A number is a
            pseudo-count for every table of probabilities, and one of `jhmm.priors` goes on the emission. A dict gives
            priors by path, as in `{"emission.weights": priors.Normal(0, 2)}`.
        progress: Show a progress bar, unless under a JAX transform. It needs the extra `progress`.
        accelerate: After 20 steps, add momentum wherever that raises the objective. With `False`, or a `tol` that is
            not positive, the steps are those of `em_step`.
    """
    batch = prepare_training(as_generative(model), data, is_start=True)
    plan = read_plan(
        model,
        freeze=freeze,
        tie=tie,
        prior=prior,
        hard=hard,
        max_steps=max_steps,
        tol=tol,
        progress=progress,
        accelerate=accelerate,
    )
    require_observations(batch)
    require_distinct_covariates(model, batch, plan.rules)
    return checked_for_rounding(fit_prepared(model, batch, plan), batch)
