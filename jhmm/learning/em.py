"""Expectation-maximisation (Baum-Welch)."""

from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jhmm.chain.views import label_scores
from jhmm.data.containers import Batch, Steps
from jhmm.emissions.base import Emission
from jhmm.emissions.wrapper import KeepingRows
from jhmm.engine import Packed, Shards, best_path, compiled, expectations, summed
from jhmm.learning.acceleration import extrapolated, leaves_a_boundary
from jhmm.learning.floors import Floors, above_floors, with_moves_open
from jhmm.learning.identification import require_distinct_covariates
from jhmm.learning.loop import Evaluation, Leaps, Run, Stakes, train
from jhmm.learning.outcome import Fit
from jhmm.learning.setup import (
    MAX_STEPS,
    TOL,
    Plan,
    count_observations,
    judged_by_precision,
    make_fit,
    read_plan,
    require_observations,
    require_possible,
    require_unbroken_runs,
    total_log_likelihood,
    with_ties_met,
)
from jhmm.learning.troubles import divergence_test, has_collapsed
from jhmm.models.base import Generative, Statistics, as_generative
from jhmm.models.preparation import prepare_training
from jhmm.numerics import is_traced, limits, namespace
from jhmm.parameters.maximizing import in_closed_form, maximized
from jhmm.parameters.part import Part
from jhmm.parameters.reading import read_rules, read_ties
from jhmm.parameters.rules import Rules, within
from jhmm.parameters.space import conformed, log_prior

M = TypeVar("M", bound=Generative)
P = TypeVar("P", bound=Part)


def _along_path(scorer: Any, steps: Steps) -> Array:
    scores = scorer(steps)
    return scores + label_scores(steps.path, scores.shape[1])


def needing_rows(model: Generative, rules: Rules) -> frozenset[str]:
    """Return the paths of the families whose own statistics serve only a closed form that does not apply."""
    if not (rules.frozen or rules.patterns or rules.priors):
        return frozenset()
    families = {
        path: ({name for name, _ in part.fields()}, part, rules.of(path))
        for path, part in model.walk()
        if isinstance(part, Emission) and part.declared and type(part).objective is Emission.objective
        if type(part).statistics is not Emission.statistics
    }
    return frozenset(
        path for path, (names, part, own) in families.items() if names - own.frozen - in_closed_form(part, own)
    )


def _keeping_rows(part: P, paths: frozenset[str]) -> P:
    if "" in paths:
        return cast(P, KeepingRows.unchecked(family=part))
    inside = (
        {name: frozenset(rest for path in paths if (rest := within(path, name)) is not None) for name in part.members()}
        if paths
        else {}
    )
    return part.with_members({name: _keeping_rows(part.members()[name], own) for name, own in inside.items() if own})


def _expect(packed: Packed, model: Generative, hard: bool, by_rows: frozenset[str]) -> Statistics:
    chain = model.chain(packed.inputs)
    if hard:
        packed = packed.replace(inputs=packed.inputs.replace(path=packed.as_inputs(best_path(chain, packed)[0])))
        chain = chain.replace(scorer=Partial(_along_path, chain.scorer))
    totals, statistics = expectations(chain, packed, Partial(type(model).summarize, _keeping_rows(model, by_rows)))
    return statistics.replace(log_likelihood=packed.weighted_total(totals))


@compiled
def expect(
    model: Generative, packed: Packed | Shards, *, hard: bool = False, by_rows: frozenset[str] = frozenset()
) -> Statistics:
    """The E-step on packed data. For `by_rows`, see `needing_rows`."""
    return summed(partial(_expect, hard=hard, by_rows=by_rows), packed, model)


@compiled
def maximize(model: M, statistics: Statistics, rules: Rules, *, meet_ties: bool = False) -> M:
    """The M-step. Unless told to meet the ties first, it takes them to hold."""
    return maximized(conformed(model, rules) if meet_ties else model, statistics, rules)


@compiled
def _em_step(model: M, packed: Packed | Shards, rules: Rules, *, hard: bool, meet_ties: bool) -> tuple[M, Array]:
    statistics = expect(model, packed, hard=hard, by_rows=needing_rows(model, rules))
    return maximize(model, statistics, rules, meet_ties=meet_ties), statistics.log_likelihood


def _evaluation(model: Generative, statistics: Statistics, rules: Rules, packed: Packed | Shards | None) -> Evaluation:
    steps = packed.some_rows() if isinstance(packed, Packed) else None
    objective = statistics.log_likelihood + log_prior(model, rules)
    collapsed, test = has_collapsed(model, statistics, rules, steps), divergence_test(model, statistics, rules)
    return Evaluation(objective, statistics.log_likelihood, collapsed, jnp.array(True), test or jnp.array(False))


@compiled
def evaluate(
    model: Generative, statistics: Statistics, rules: Rules, packed: Packed | Shards | None = None
) -> Evaluation:
    """Judge a model by its own statistics, and by some of the data where they are at hand."""
    found = _evaluation(model, statistics, rules, packed)
    return found._replace(unbounded=found.unbounded()) if callable(found.unbounded) else found


class Contest(NamedTuple):
    """What a search asks of one round of runs."""

    rival: Array  # the objective to beat
    floors: Floors
    is_floored: Array  # if so, collapse is no news, and steps may fall a little


_Problem = tuple[Packed | Shards, Contest | None]


def _advance(plan: Plan, problem: _Problem, model: Generative) -> tuple[Evaluation, Generative]:
    (packed, contest), rules = problem, plan.rules
    statistics = expect(model, packed, hard=plan.hard, by_rows=needing_rows(model, rules))
    found, new = (
        _evaluation(model, statistics, rules, packed),
        maximize(model, statistics, rules),
    )
    found = found._replace(may_stop=~leaves_a_boundary(new, model, 100 * jnp.sqrt(jnp.maximum(plan.tol, TOL))))
    if contest is None:
        return found, new
    new = above_floors(new if plan.hard else with_moves_open(new, model, rules), contest.floors, rules)
    return found._replace(collapsed=found.collapsed & ~contest.is_floored), new


def _beyond(rules: Rules, problem: _Problem, new: Generative, old: Generative, share: Array) -> Generative:
    if (contest := problem[1]) is None:
        return extrapolated(new, old, share, rules)
    if _has_covariances(new):  # to which floors are added, so that must not happen twice
        return extrapolated(new, old, jnp.where(contest.is_floored, 0, share), rules)
    return above_floors(extrapolated(new, old, share, rules), contest.floors, rules)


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
    contest: Contest | None = None,
    taken: int = 0,
) -> Run:
    """Run EM on packed data with `size` observations. For `axes` and `taken`, see `train`."""
    rules = plan.rules.replace_unchecked(rough=plan.plain_steps is not None)
    advance = Partial(_advance, Plan(rules, plan.tol, 0, plan.hard))  # so that other options do not compile anew
    leaps = None if plan.plain_steps is None else Leaps(Partial(_beyond, plan.rules), plan.plain_steps)
    stakes = Stakes(size, slack_of(model))
    if contest is not None:
        stakes = Stakes(size, namespace(contest).where(contest.is_floored, np.inf, stakes.slack), contest.rival)
    options = (plan.max_steps, plan.tol)
    return train(
        advance, (packed, contest), model, stakes, *options, axes=axes, leaps=leaps, taken=taken, progress=plan.progress
    )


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


def e_step(model: Generative, data: Any, *, hard: bool = False) -> Statistics:
    """Return the expected sufficient statistics, summed over sequences. Those of two calls add.

    With `hard=True` they are the counts along the best path.
    """
    batch = prepare_training(as_generative(model), data)
    statistics = expect(model, batch.packed, hard=bool(hard))
    require_possible(statistics.log_likelihood, model, batch)
    return statistics


def m_step(model: M, statistics: Statistics, *, freeze: Any = (), tie: Any = (), prior: Any = None) -> M:
    """Return the model that best fits statistics from `e_step`. Options as for `fit_em`."""
    plan = read_plan(as_generative(model), freeze=freeze, tie=tie, prior=prior)
    return maximize(model, statistics, plan.rules, meet_ties=bool(plan.tie))


def em_step(
    model: M, data: Any, *, hard: bool = False, freeze: Any = (), tie: Any = (), prior: Any = None
) -> tuple[M, Array]:
    """Take one step of EM. Return the new model and the old one's total log-likelihood. Options as for `fit_em`.

    With `hard=True` the second result is the best path's joint log-probability.

    >>> import jhmm
    >>> model, _ = jhmm.em_step(jhmm.HMM([1], [[1]], jhmm.emissions.Poisson([1])), [2, 4])
    >>> print(f"{model.emission.rates[0]:.3f}")
    3.000
    """
    batch = prepare_training(as_generative(model), data)
    require_unbroken_runs(batch)
    tie = read_ties(tie)
    rules = read_rules(model, freeze, tie, prior, model.observed)
    new_model, total = _em_step(model, batch.packed, rules, hard=bool(hard), meet_ties=bool(tie))
    require_possible(total, model, batch)
    if is_traced(model):  # it may be the carry of a loop, whose structure and types must not change
        return jax.tree.map(lambda new, old: new.astype(jnp.result_type(old)), new_model, model), total
    return new_model.named_after(batch.packed.inputs), total


def fit_em(
    model: Generative,
    data: Any,
    *,
    max_steps: int = MAX_STEPS,
    tol: float = TOL,
    hard: bool = False,
    freeze: Any = (),
    tie: Any = (),
    prior: Any = None,
    progress: bool = False,
    accelerate: bool = True,
) -> Fit:
    """Run EM from a given model. A probability that is zero stays zero, and a state never visited keeps its values.

    Args:
        max_steps: The most steps to take.
        tol: Stop when the objective gains less than this per observation and step, and has less than 100 times
            as much left to gain. `-inf` never stops early.
        hard: Count along the best path (Viterbi EM). The objective is then that path's joint log-probability.
        freeze: Fields or entries to keep as they are, such as `("transition", "emission.means[0]")`.
        tie: Fields or entries that are the same in all states, such as `"emission.weights[:, 0]"`, and tuples of
            entries that have one value, such as `[("transition.matrix[0, 0]", "transition.matrix[1, 1]")]`.
        prior: For a MAP estimate: a pseudo-count for every table of probabilities, a prior from `jhmm.priors`
            for the emission, or a dict of such by path, as in `{"emission.weights": priors.Normal(0, 2)}`. The
            objective then includes its log density.
        progress: Show a progress bar, outside a transform. It needs the extra `progress`.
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
    return judged_by_precision(fit_prepared(model, batch, plan), batch)
