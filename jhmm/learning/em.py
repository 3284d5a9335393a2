"""Expectation-maximisation (Baum-Welch)."""

from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jhmm.chain.memoryless import Redraw, independent_expectations
from jhmm.chain.paths import best_path
from jhmm.chain.smoothing import expectations
from jhmm.chain.views import label_scores
from jhmm.data.containers import Batch, Steps
from jhmm.data.lanes import Lanes, from_slots
from jhmm.data.sharding import Shards, summed
from jhmm.learning.identification import require_distinct_covariates
from jhmm.learning.loop import RESTARTS, Evaluation, Run, climb
from jhmm.learning.outcome import Fit, has_failed
from jhmm.learning.setup import (
    MAX_STEPS,
    TOL,
    Plan,
    count_observations,
    hopefully,
    read_plan,
    require_observations,
    require_possible,
    require_unbroken_runs,
    some_steps,
    total_log_likelihood,
    weighted_total,
)
from jhmm.models.base import Model, Statistics
from jhmm.models.preparation import prepare_training
from jhmm.numerics import in_working_precision, is_traced
from jhmm.parameters.part import Rules

M = TypeVar("M", bound=Model)


def _along_path(scorer: Any, steps: Steps) -> Array:
    scores = scorer(steps)
    return scores + label_scores(steps.path, scores.shape[1])


def _expect(lanes: Lanes, model: Model, plan: Plan) -> Statistics:
    chain = model.chain(lanes.inputs)
    if plan.hard:
        lanes = lanes.replace(inputs=lanes.inputs.replace(path=from_slots(best_path(chain, lanes)[0], lanes.shape)))
        chain = chain.replace(scorer=Partial(_along_path, chain.scorer))
    run = (
        independent_expectations
        if isinstance(chain.transition, Redraw)
        else partial(expectations, hopeful=plan.hopeful)
    )
    totals, statistics = run(chain, lanes, Partial(type(model).summarize, model))
    return statistics.replace(log_likelihood=weighted_total(totals, lanes))


@jax.jit
def expect(model: Model, lanes: Lanes | Shards, plan: Plan) -> Statistics:
    """The E-step on packed data."""
    return summed(_expect, *in_working_precision((lanes, model, plan)))


@jax.jit
def maximize(model: M, statistics: Statistics, rules: Rules) -> M:
    """The M-step."""
    model, statistics, rules = in_working_precision((model, statistics, rules))
    return model.update(statistics, rules).with_fields(model.values_of(rules.frozen))


@jax.jit
def _em_step(model: M, lanes: Lanes | Shards, plan: Plan) -> tuple[M, Array]:
    statistics = expect(model, lanes, plan)
    return maximize(model, statistics, plan.rules), statistics.log_likelihood


@jax.jit
def evaluate(model: Model, statistics: Statistics, rules: Rules, steps: Steps | None = None) -> Evaluation:
    """Judge a model by its own statistics, and some of the data."""
    model, rules, steps = in_working_precision((model, rules, steps))
    objective = statistics.log_likelihood + model.log_prior(rules.prior)
    return Evaluation(objective, statistics.log_likelihood, model.collapsed(statistics, rules, steps), jnp.array(True))


def _advance(lanes: Lanes | Shards, steps: Steps | None, plan: Plan, model: Model) -> tuple[Evaluation, Model]:
    statistics = expect(model, lanes, plan)
    return evaluate(model, statistics, plan.rules, steps), maximize(model, statistics, plan.rules)


@jax.jit
def _survey(lanes: Lanes | Shards) -> tuple[Steps | None, Array]:
    """Return some of the data, where they are at hand, and the number of observations."""
    return some_steps(lanes) if isinstance(lanes, Lanes) else None, count_observations(lanes)


def _pose(lanes: Lanes | Shards, plan: Plan) -> tuple[Partial, Array]:
    steps, size = _survey(lanes)
    return Partial(_advance, lanes, steps, plan), size


def run_em(model: Model, lanes: Lanes | Shards, plan: Plan, axes: tuple[str, ...] = ()) -> Run:
    """Run EM on packed data. For `axes`, see `climb`; along one other than `RESTARTS`, the data are mapped too."""
    one_step = Plan(plan.rules, None, 0, plan.hard, hopeful=plan.hopeful)  # so that other options do not compile anew
    pose = jax.vmap(_pose, (0, None)) if set(axes) - {RESTARTS} else _pose
    advance, size = pose(lanes, one_step)
    return climb(
        advance, in_working_precision(model), plan.max_steps, plan.tol, size, axes=axes, progress=plan.progress
    )


def to_fit(run: Run, lanes: Lanes | Shards, plan: Plan) -> Fit:
    """Return the result of a run whose points are models."""
    model, total = run.point, run.evaluation.log_likelihood
    if plan.hard:  # the run knows only the best path's share
        total = total_log_likelihood(model, lanes)
    return Fit(
        model.named_after(lanes.inputs), total, run.history, run.num_steps, run.status, count_observations(lanes)
    )


def _fit_em(model: Model, lanes: Lanes | Shards, plan: Plan) -> Fit:
    return to_fit(run_em(model, lanes, plan), lanes, plan)


def fit_prepared(model: Model, batch: Batch | Shards, plan: Plan) -> Fit:
    """Run `fit_em` on checked data and options."""
    fit = hopefully(Partial(_fit_em, model, batch.lanes), plan, has_failed)
    require_possible(fit.log_likelihood, model, batch)
    return fit


def _checked_statistics(model: Model, batch: Batch | Shards, hard: bool) -> Statistics:
    run, plan = Partial(expect, model, batch.lanes), read_plan(model, (), None, hard)
    statistics = hopefully(run, plan, lambda statistics: np.isnan(statistics.log_likelihood))
    require_possible(statistics.log_likelihood, model, batch)
    return statistics


def assess(model: Model, batch: Batch | Shards, plan: Plan) -> Evaluation:
    """Judge a model on checked data, as EM would."""
    return evaluate(model, _checked_statistics(model, batch, False), plan.rules, _survey(batch.lanes)[0])


def e_step(model: Model, data: Any, *, hard: bool = False) -> Statistics:
    """Return the expected sufficient statistics, summed over sequences. Those of two calls under one model add.

    With `hard=True` they are the counts along the best path.
    """
    return _checked_statistics(model, prepare_training(model, data), hard)


def m_step(model: M, statistics: Statistics, *, freeze: Any = (), prior: Any = None) -> M:
    """Return the model that best fits statistics which `e_step` gathered under `model`. Options as for `fit_em`."""
    return maximize(model, statistics, read_plan(model, freeze, prior).rules)


def em_step(model: M, data: Any, *, hard: bool = False, freeze: Any = (), prior: Any = None) -> tuple[M, Array]:
    """Take one step of EM. Return the new model and the old one's total log-likelihood. Options as for `fit_em`.

    With `hard=True` the second result is the best path's joint log-probability.

    >>> import jhmm
    >>> model, _ = jhmm.em_step(jhmm.HMM([1], [[1]], jhmm.emissions.Poisson([1])), [2, 4])
    >>> print(f"{model.emission.rates[0]:.3f}")
    3.000
    """
    batch = prepare_training(model, data)
    require_unbroken_runs(batch)
    run, plan = Partial(_em_step, model, batch.lanes), read_plan(model, freeze, prior, hard)
    new_model, total = hopefully(run, plan, lambda result: np.isnan(result[1]))
    require_possible(total, model, batch)
    # A traced model may be the carry of a loop, whose structure must not change.
    return new_model if is_traced(model) else new_model.named_after(batch.lanes.inputs), total


def fit_em(
    model: Model,
    data: Any,
    *,
    max_steps: int = MAX_STEPS,
    tol: float = TOL,
    hard: bool = False,
    freeze: Any = (),
    prior: Any = None,
    progress: bool = False,
) -> Fit:
    """Run EM from a given model. A probability that is zero stays zero, and a state never visited keeps its values.

    Args:
        max_steps: The most steps to take.
        tol: Stop when the objective gains less than this per observation and step. `-inf` never stops early.
        hard: Count along the best path (Viterbi EM). The objective is then that path's joint log-probability.
        freeze: Fields to keep as they are, such as `("transition", "emission.means")`.
        prior: For a MAP estimate: a pseudo-count for every table of probabilities, a prior from `jhmm.priors`
            for the emission, or a dict of such by `"initial"`, `"transition"` and `"emission"`. The objective
            then includes its log density.
        progress: Show a progress bar, outside a transform. It needs the extra `progress`.
    """
    batch = prepare_training(model, data)
    plan = read_plan(model, freeze, prior, hard, max_steps, tol, progress)
    require_observations(batch)
    require_distinct_covariates(model, batch, plan.rules.frozen)
    return fit_prepared(model, batch, plan)
