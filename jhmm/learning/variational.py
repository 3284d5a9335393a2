"""Variational Bayes: the posterior as q(paths) q(parameters), each of which is improved in turn (Beal 2003).

q(z)     is proportional to exp E log p(x, z | theta)        by smoothing a chain whose weights sum to less than 1
q(theta) is proportional to p(theta) exp E log p(x, z | theta)        the conjugate update with expected statistics
bound    = log(the total weight of that chain) - KL(q(theta) || p(theta))
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jhmm.chain.definition import Chain
from jhmm.chain.expectations import Expected
from jhmm.chain.operators import Redraw
from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission
from jhmm.emissions.categorical import Categorical
from jhmm.emissions.wrapper import StandIn
from jhmm.engine import Packed, Shards, compiled, summed
from jhmm.learning.conjugate.base import Excess, PerCount
from jhmm.learning.conjugate.model import Conjugates, Priors, read_proper_priors, with_parts
from jhmm.learning.em_steps import expect, statistics_under, with_stand_ins
from jhmm.learning.loop import Evaluation, Iteration, train
from jhmm.learning.outcome import Outcome
from jhmm.learning.setup import (
    MAX_STEPS,
    TOL,
    count_observations,
    read_plan,
    require_observations,
    require_possible,
    with_ties_met,
)
from jhmm.models.base import Generative, Statistics, as_generative
from jhmm.models.preparation import prepare_training
from jhmm.parameters.prior_reading import PriorLike
from jhmm.parameters.priors import Prior
from jhmm.parameters.reading import PathsLike, TiesLike
from jhmm.parameters.rules import Rules, joined, within
from jhmm.struct import Tree


class VariationalFit(Outcome):
    """An approximate posterior of a model's parameters, from `fit_variational`. It has a `.status`, as a `Fit` does.

    Attributes:
        model: The model at the posterior's mean.
        posterior: One of `jhmm.priors` for each part that is not frozen, by path. It can be the `prior=` for more data.
        prior: The prior in the same form, with the defaults filled in.
        lower_bound: The lower bound on the log evidence, log p(data).
        history: The bound after the first update and after each step, [max_steps + 1], padded with NaN.
    """

    model: Generative
    posterior: dict[str, Prior]
    prior: dict[str, Prior]
    lower_bound: Array
    history: Array
    num_steps: Array
    status_code: Array


class _Averaged(StandIn):
    """Scores by the expected log density, of which the family is the anchor."""

    excesses: dict[str, Excess]  # of its own fields, under "", or of a table that it holds, such as a mixture's weights

    def log_density(self, x: Tree) -> Array:
        def statistics(name: str, weights: Array) -> Tree:
            own = self.family.statistics(x, weights)
            return own[name] if name else own

        scores = self.family.log_density(x)
        for name, excess in self.excesses.items():
            scores += excess.by_row(x, functools.partial(statistics, name), jnp.ones_like(scores))
        return scores


class _AveragedSymbols(Categorical):
    """As `_Averaged`, with the excess added once to the table that steps look up."""

    excess: PerCount

    def log_table(self) -> Array:
        return super().log_table() + self.excess.values


def _averaged(excesses: dict[str, Excess], path: str, family: Emission) -> Emission:
    if type(family) is Categorical and path in excesses:
        return _AveragedSymbols.unchecked(**vars(family), excess=excesses[path])
    tables = [name for name, member in family.members().items() if not isinstance(member, Emission)]
    own = {name: excesses[joined(path, name)] for name in ("", *tables) if joined(path, name) in excesses}
    return _Averaged.unchecked(family=family, excesses=own) if own else family


def _of_moves(model: Generative, excesses: dict[str, PerCount], steps: Steps, size: int, moves: Tree) -> Tree:
    """Return the excess of starting in each inner state at some steps, [n, S], and of each of the operator's weights.

    The tables' counts are linear in those events, so the derivative of their total excess gives each event's.
    """

    def total(starts: Array, moves: Tree) -> Array:
        by_step = functools.partial(jax.tree.map, lambda counts: counts[None], moves)
        expected = Expected(steps, starts, jnp.ones(len(starts), bool), moves, by_step)
        problems = model.problems_of_moves(*model.summarize_moves(expected))
        return sum((excess.total(problems[path].statistics) for path, excess in excesses.items()), jnp.zeros(()))

    return jax.grad(total, (0, 1))(jnp.zeros((steps.num_rows, size)), jax.tree.map(jnp.zeros_like, moves))


def _of_each_start(model: Generative, excesses: dict[str, PerCount], columns: Steps) -> Array:
    steps = jax.tree.map(lambda values: jnp.moveaxis(values, -1, 0), columns)
    return _of_moves(model, excesses, steps, model.num_states, None)[0].T


def _expected_chain(model: Generative, excesses: dict[str, PerCount], packed: Packed) -> Chain:
    """Return the chain with the expected log weights, from the anchors and the excesses of its tables of moves."""
    chain = model.chain(packed.inputs)
    if not excesses:
        return chain
    if isinstance(chain.transition, Redraw):  # where a step of which nothing is known is not counted
        return chain.replace(opening=Partial(_of_each_start, model, excesses))
    weights = chain.transition.log_weights
    starts, moves = _of_moves(model, excesses, packed.take(jnp.zeros(1, np.int32)), chain.num_states, weights)
    operator = chain.transition.replace(log_weights=jax.tree.map(jnp.add, weights, moves))
    return chain.replace(log_initial=chain.log_initial + starts[0], transition=operator)


def _expect(packed: Packed, model: Generative, excesses: dict[str, PerCount]) -> Statistics:
    return statistics_under(_expected_chain(model, excesses, packed), packed, model)


def _advance(model: Generative, rules: Rules, prior: Priors, packed: Packed | Shards, posterior: Priors) -> Iteration:
    conjugates, anchors, excesses = Conjugates.of(model, rules), {}, {}
    for path, each in conjugates.parts.items():
        anchors[path], excesses[path] = each.expected_log_density(posterior[path])
    averaged = with_stand_ins(with_parts(model, anchors), functools.partial(_averaged, excesses))
    of_moves = {path: excess for path, excess in excesses.items() if within(path, model.observed) is None}
    statistics = summed(_expect, packed, averaged, of_moves)
    divergences = (each.divergence(posterior[path], prior[path]) for path, each in conjugates.parts.items())
    bound = statistics.log_likelihood - sum(divergences)
    evaluation = Evaluation(bound, bound, jnp.array(False), jnp.array(True))
    return Iteration(evaluation, conjugates.posterior(prior, statistics))


@compiled
def _first(model: Generative, packed: Packed | Shards, rules: Rules, given: Priors) -> tuple[Priors, Priors, Array]:
    """Return the prior, the posterior under the start's distribution of paths, and the start's log-likelihood."""
    conjugates = Conjugates.of(model, rules)
    prior, statistics = conjugates.prior(given, packed), expect(model, packed)
    return prior, conjugates.posterior(prior, statistics), statistics.log_likelihood


@functools.partial(compiled, runs=1)
def _mean(model: Generative, rules: Rules, posterior: Priors) -> Generative:
    parts = Conjugates.of(model, rules).parts
    return with_parts(model, {path: each.mean(posterior[path]) for path, each in parts.items()})


def fit_variational(
    model: Generative,
    data: Any,
    *,
    prior: PriorLike = None,
    freeze: PathsLike = (),
    tie: TiesLike = (),
    max_steps: int = MAX_STEPS,
    tol: float = TOL,
    progress: bool = False,
) -> VariationalFit:
    """Approximate the posterior of a model's parameters theta by variational Bayes.

    The posterior is taken to be a product q(z) q(theta) over the paths z and the parameters. Each step raises

        lower_bound = E_q log p(x, z, theta) - E_q log q(z) q(theta)  <=  log p(x)

    which can be compared across numbers of states. Each part that is not frozen must have a conjugate prior. `freeze`,
    `tie`, `max_steps`, `tol` and `progress` are as for `fit_em`.

    Args:
        model: The model whose posterior over paths is the first q(z).
        data: One sequence or many, or the result of `jhmm.shard`.
        prior: Conjugate priors, in the forms that `fit_em` takes. A part without one gets a weak prior that is scaled
            to the data.

    >>> import jhmm
    >>> start = jhmm.HMM([1], [[1]], jhmm.emissions.Poisson([1]))
    >>> rates = jhmm.fit_variational(start, [2, 4], prior=jhmm.priors.Gamma(1, 1)).posterior["emission"]
    >>> print(f"{rates.shape[0]:.3f} {rates.rate[0]:.3f}")
    7.000 3.000
    """
    batch = prepare_training(as_generative(model), data, is_start=True)
    plan = read_plan(model, freeze=freeze, tie=tie, max_steps=max_steps, tol=tol, progress=progress)
    require_observations(batch)
    model, packed = with_ties_met(model, plan), batch.packed
    prior, start, total = _first(model, packed, plan.rules, read_proper_priors(model, prior))
    require_possible(total, model, batch)
    advance, size = Partial(_advance, model, plan.rules, prior), count_observations(packed)
    run = train(advance, packed, start, size, plan.max_steps, plan.tol, progress=plan.progress)
    mean = _mean(model, plan.rules, run.point).named_after(packed.inputs)
    return VariationalFit(mean, run.point, prior, run.evaluation.objective, run.history, run.num_steps, run.status)
