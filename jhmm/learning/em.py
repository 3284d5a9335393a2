"""Expectation-maximisation (Baum-Welch)."""

from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jhmm.chain.views import label_scores
from jhmm.data.containers import Batch, Steps
from jhmm.engine import Packed, Shards, best_path, compiled, expectations, summed
from jhmm.learning.identification import require_distinct_covariates
from jhmm.learning.loop import Evaluation, Run, train
from jhmm.learning.outcome import Fit
from jhmm.learning.setup import (
    MAX_STEPS,
    TOL,
    Plan,
    count_observations,
    judged_by_precision,
    read_plan,
    read_rules,
    require_observations,
    require_possible,
    require_unbroken_runs,
    total_log_likelihood,
)
from jhmm.models.base import Model, Statistics
from jhmm.models.preparation import prepare_training
from jhmm.numerics import is_traced
from jhmm.parameters.part import Rules

M = TypeVar("M", bound=Model)


def _along_path(scorer: Any, steps: Steps) -> Array:
    scores = scorer(steps)
    return scores + label_scores(steps.path, scores.shape[1])


def _expect(packed: Packed, model: Model, hard: bool) -> Statistics:
    chain = model.chain(packed.inputs)
    if hard:
        packed = packed.replace(inputs=packed.inputs.replace(path=packed.as_inputs(best_path(chain, packed)[0])))
        chain = chain.replace(scorer=Partial(_along_path, chain.scorer))
    totals, statistics = expectations(chain, packed, Partial(type(model).summarize, model))
    return statistics.replace(log_likelihood=packed.weighted_total(totals))


@compiled
def expect(model: Model, packed: Packed | Shards, *, hard: bool = False) -> Statistics:
    """The E-step on packed data."""
    return summed(partial(_expect, hard=hard), packed, model)


@compiled
def maximize(model: M, statistics: Statistics, rules: Rules) -> M:
    """The M-step."""
    return model.update(statistics, rules).with_fields(model.values_of(rules.frozen))


@compiled
def _em_step(model: M, packed: Packed | Shards, rules: Rules, *, hard: bool) -> tuple[M, Array]:
    statistics = expect(model, packed, hard=hard)
    return maximize(model, statistics, rules), statistics.log_likelihood


@compiled
def evaluate(model: Model, statistics: Statistics, rules: Rules, packed: Packed | Shards | None = None) -> Evaluation:
    """Judge a model by its own statistics, and by some of the data where they are at hand."""
    steps = packed.some_rows() if isinstance(packed, Packed) else None
    objective = statistics.log_likelihood + model.log_prior(rules.prior)
    return Evaluation(objective, statistics.log_likelihood, model.collapsed(statistics, rules, steps), jnp.array(True))


def _advance(plan: Plan, packed: Packed | Shards, model: Model) -> tuple[Evaluation, Model]:
    statistics = expect(model, packed, hard=plan.hard)
    return evaluate(model, statistics, plan.rules, packed), maximize(model, statistics, plan.rules)


def run_em(model: Model, packed: Packed | Shards, size: Array, plan: Plan, axes: tuple[str, ...] = ()) -> Run:
    """Run EM on packed data with `size` observations. For `axes`, see `train`."""
    advance = Partial(_advance, Plan(plan.rules, None, 0, plan.hard))  # so that other options do not compile anew
    return train(advance, packed, model, size, plan.max_steps, plan.tol, axes=axes, progress=plan.progress)


def to_fit(run: Run, packed: Packed | Shards, size: Array, hard: bool) -> Fit:
    """Return the result of a run whose points are models."""
    model, total = run.point, run.evaluation.log_likelihood
    if hard:  # the run knows only the best path's share
        total = total_log_likelihood(model, packed)
    return Fit(model.named_after(packed.inputs), total, run.history, run.num_steps, run.status, size)


def fit_prepared(model: Model, batch: Batch | Shards, plan: Plan) -> Fit:
    """Run `fit_em` on checked data and options."""
    size = count_observations(batch.packed)
    fit = to_fit(run_em(model, batch.packed, size, plan), batch.packed, size, plan.hard)
    require_possible(fit.log_likelihood, model, batch)
    return fit


@partial(compiled, runs=2)
def _assess(model: Model, packed: Packed | Shards, rules: Rules) -> Evaluation:
    return evaluate(model, expect(model, packed), rules, packed)


def assess(model: Model, batch: Batch | Shards, plan: Plan) -> Evaluation:
    """Judge a model on checked data, as EM would."""
    evaluation = _assess(model, batch.packed, plan.rules)
    require_possible(evaluation.log_likelihood, model, batch)
    return evaluation


def e_step(model: Model, data: Any, *, hard: bool = False) -> Statistics:
    """Return the expected sufficient statistics, summed over sequences. Those of two calls under one model add.

    With `hard=True` they are the counts along the best path.
    """
    batch = prepare_training(model, data)
    statistics = expect(model, batch.packed, hard=bool(hard))
    require_possible(statistics.log_likelihood, model, batch)
    return statistics


def m_step(model: M, statistics: Statistics, *, freeze: Any = (), prior: Any = None) -> M:
    """Return the model that best fits statistics which `e_step` gathered under `model`. Options as for `fit_em`."""
    return maximize(model, statistics, read_rules(model, freeze, prior))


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
    new_model, total = _em_step(model, batch.packed, read_rules(model, freeze, prior), hard=bool(hard))
    require_possible(total, model, batch)
    if is_traced(model):  # it may be the carry of a loop, whose structure and types must not change
        return jax.tree.map(lambda new, old: new.astype(jnp.result_type(old)), new_model, model), total
    return new_model.named_after(batch.packed.inputs), total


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
    batch = prepare_training(model, data, is_start=True)
    plan = read_plan(model, freeze, prior, hard, max_steps, tol, progress)
    require_observations(batch)
    require_distinct_covariates(model, batch, plan.rules.frozen)
    return judged_by_precision(fit_prepared(model, batch, plan), batch)
