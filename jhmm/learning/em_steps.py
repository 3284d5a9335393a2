"""The two steps of EM (Baum-Welch).

E-step: the expected sufficient statistics under p(z | x, model)
M-step: the parameters that maximise the expected log p(x, z | parameters), plus any log prior
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jhmm.chain.definition import Chain
from jhmm.chain.views import label_scores
from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission
from jhmm.emissions.wrapper import KeepingRows
from jhmm.engine import Packed, Shards, best_path, compiled, expectations, summed
from jhmm.learning.setup import read_plan, require_possible, require_unbroken_runs
from jhmm.models.base import Generative, Statistics, as_generative
from jhmm.models.preparation import prepare_training
from jhmm.numerics import is_traced
from jhmm.parameters.maximizing import in_closed_form, maximized
from jhmm.parameters.part import Part
from jhmm.parameters.prior_reading import PriorLike
from jhmm.parameters.reading import PathsLike, TiesLike, read_rules, read_ties
from jhmm.parameters.rules import Rules, joined
from jhmm.parameters.space import conformed

M = TypeVar("M", bound=Generative)


def with_stand_ins(model: M, stand_in: Callable[[str, Emission], Emission]) -> M:
    """Return the model with `stand_in(path, family)` in place of each family, from the innermost outwards."""

    def inside(path: str, part: Part) -> dict[str, Part]:
        families = {name: member for name, member in part.members().items() if isinstance(member, Emission)}
        return {
            name: stand_in(own := joined(path, name), family.with_members(inside(own, family)))
            for name, family in families.items()
        }

    return model.with_members(inside("", model))


def needing_rows(model: Generative, rules: Rules) -> frozenset[str]:
    """Return the paths of the families that must keep their rows for Newton's method.

    Those are the ones whose own statistics suffice only for a closed form, which the rules do not allow.
    """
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


def statistics_under(chain: Chain, packed: Packed, model: Generative) -> Statistics:
    """Return a model's statistics, and the total log-likelihood, under the posterior that a chain gives."""
    totals, statistics = expectations(chain, packed, Partial(type(model).summarize, model))
    return statistics.replace(log_likelihood=packed.weighted_total(totals))


def _along_path(scorer: Callable[[Steps], Array], steps: Steps) -> Array:
    scores = scorer(steps)
    return scores + label_scores(steps.path, scores.shape[1])


def _expect(packed: Packed, model: Generative, hard: bool, by_rows: frozenset[str]) -> Statistics:
    def keeping_rows(path: str, family: Emission) -> Emission:
        return KeepingRows.unchecked(family=family) if path in by_rows else family

    chain = model.chain(packed.inputs)
    if hard:
        packed = packed.replace(inputs=packed.inputs.replace(path=packed.as_inputs(best_path(chain, packed)[0])))
        chain = chain.replace(scorer=Partial(_along_path, chain.scorer))
    return statistics_under(chain, packed, with_stand_ins(model, keeping_rows) if by_rows else model)


@compiled
def expect(
    model: Generative, packed: Packed | Shards, *, hard: bool = False, by_rows: frozenset[str] = frozenset()
) -> Statistics:
    """The E-step on packed data. For `by_rows`, see `needing_rows`."""
    return summed(functools.partial(_expect, hard=hard, by_rows=by_rows), packed, model)


@compiled
def maximize(model: M, statistics: Statistics, rules: Rules, *, meet_ties: bool = False) -> M:
    """The M-step. Tied entries must be equal already, unless `meet_ties` asks to make them so."""
    return maximized(conformed(model, rules) if meet_ties else model, statistics, rules)


@compiled
def _em_step(model: M, packed: Packed | Shards, rules: Rules, *, hard: bool, meet_ties: bool) -> tuple[M, Array]:
    statistics = expect(model, packed, hard=hard, by_rows=needing_rows(model, rules))
    return maximize(model, statistics, rules, meet_ties=meet_ties), statistics.log_likelihood


def as_successor(new: M, old: M, inputs: Steps) -> M:
    """Return the model that one step made of `old`, with the names of the columns in `inputs`."""
    if is_traced(old):  # it may be the carry of a loop, whose structure and types must not change
        return jax.tree.map(lambda leaf, before: leaf.astype(jnp.result_type(before)), new, old)
    return new.named_after(inputs)


def e_step(model: Generative, data: Any, *, hard: bool = False) -> Statistics:
    """Take the E-step of EM: return the expected sufficient statistics of the data under a model.

    They are summed over sequences by their weights. Statistics from several calls add with `+`, so a large data set
    can be taken in parts, and the sum given to `m_step`.

    Args:
        data: One sequence or many, or the result of `jhmm.shard`.
        hard: Count along the Viterbi path only. `.log_likelihood` is then the log-probability of that path and the
            data together.
    """
    batch = prepare_training(as_generative(model), data)
    statistics = expect(model, batch.packed, hard=bool(hard))
    require_possible(statistics.log_likelihood, model, batch)
    return statistics


def m_step(
    model: M, statistics: Statistics, *, freeze: PathsLike = (), tie: TiesLike = (), prior: PriorLike = None
) -> M:
    """Take the M-step of EM: return the model that best fits the statistics from `e_step`.

    `model` supplies the structure, the zeros and any frozen values. `freeze`, `tie` and `prior` are as for `fit_em`.
    """
    plan = read_plan(as_generative(model), freeze=freeze, tie=tie, prior=prior)
    return maximize(model, statistics, plan.rules, meet_ties=bool(plan.tie))


def em_step(
    model: M, data: Any, *, hard: bool = False, freeze: PathsLike = (), tie: TiesLike = (), prior: PriorLike = None
) -> tuple[M, Array]:
    """Take one step of EM, which is `e_step` and then `m_step`. The options are as for `fit_em`.

    Returns:
        The new model, and the total log-likelihood of the data under the old one. With `hard=True`, the second is the
            log-probability of the Viterbi path and the data together.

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
    return as_successor(new_model, model, batch.packed.inputs), total
