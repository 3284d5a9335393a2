"""Structured mean-field for factorial HMMs with more chains than exact inference can hold.

The posterior is taken to be a product of one Markov chain for each chain, as by Ghahramani and Jordan. Each in turn
is smoothed exactly, on what the others leave unexplained, which never lowers a bound on the log-likelihood.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jhmm.chain.definition import Chain
from jhmm.chain.operators import Matrix
from jhmm.chain.smoothing import marginals
from jhmm.chain.views import View, label_scores
from jhmm.data.containers import Batch
from jhmm.data.lanes import Lanes, from_slots, to_slots
from jhmm.emissions.additive import AdditiveGaussian, Products
from jhmm.emissions.base import split_missing
from jhmm.learning.em import maximize
from jhmm.learning.loop import Evaluation, climb
from jhmm.learning.outcome import Outcome
from jhmm.learning.setup import MAX_STEPS, Plan, count_observations, read_plan, require_observations, weighted_total
from jhmm.models.base import Statistics
from jhmm.models.factorial import FactorialHMM
from jhmm.models.preparation import prepare
from jhmm.numerics import einsum, finite_max, in_working_precision, safe_log
from jhmm.parameters.part import Rules
from jhmm.transitions.dense import Dense

TOL = 1e-6


class MeanField(Outcome):
    """An approximate posterior, and for `fit_mean_field` the model that it belongs to."""

    model: FactorialHMM
    marginals: Any  # a tuple with [T, K_m] for each chain
    lower_bound: Array  # on the log-likelihood, which it is not: a scalar, or [N] for many sequences
    history: Array  # [max_steps + 1], the total bound after each sweep, then NaN
    num_steps: Array
    status_code: Array


class _Sweep(NamedTuple):
    """All chains are padded to the same K."""

    marginals: Array  # [M, slots, K]
    counts: Array  # [M, K, K]
    residuals: Array  # [slots, D], standardised, under the expected states
    bounds: Array  # [N]


def _stacked(arrays: Any, axes: int, size: int) -> Array:
    """Stack arrays whose first `axes` axes run over states, padded with zeros."""
    return jnp.stack([jnp.pad(each, [(0, size - len(each))] * axes + [(0, 0)] * (each.ndim - axes)) for each in arrays])


def _effects(model: Any) -> Array:
    """Return the standardised weights, [M, K, D]."""
    return _stacked(model.emission.weights, 1, max(model.chain_sizes)) / model.emission.scales()[None, None]


def _as_they_are(scores: Array) -> Array:
    return scores


@jax.jit
def _sweep(model: Any, lanes: Lanes, before: Array) -> _Sweep:
    """Update each chain's posterior once."""
    steps, marks, size = jax.tree.map(to_slots, lanes.inputs), lanes.marks(), max(model.chain_sizes)
    emission, effects = model.emission, _effects(model)
    x, seen = split_missing(emission.read(steps))
    whiteners, log_normalizers = emission.whiteners(seen)

    def squares(residuals: Array) -> Array:
        white = einsum("nij,nkj->nki", whiteners, residuals)
        return einsum("nki,nki->nk", white, white)

    def totals(values: Array) -> Array:
        return lanes.totals(from_slots(values, lanes.shape), marks)

    def update(residuals: Array, own: Any) -> tuple[Array, Any]:
        effect, initial, matrix, labels, old = own
        left = residuals + einsum("nk,kd->nd", old, effect)
        scores = -0.5 * squares(left[:, None] - effect[None])
        scores -= finite_max(scores, 1)
        allowed = scores if labels is None else scores + label_scores(labels, size)
        chain = Chain(safe_log(initial), Matrix(safe_log(matrix)), Partial(_as_they_are), View((size,)))
        log_totals, counts, new = marginals(chain, lanes.replace(inputs=from_slots(allowed, lanes.shape)))
        mean = einsum("nk,kd->nd", new, effect)
        # Minus the chain's divergence from its prior, less what its uncertainty adds to the squares.
        bound = log_totals - totals(jnp.sum(new * (scores + 0.5 * squares(effect[None] - mean[:, None])), 1))
        return left - mean, (new, counts, bound)

    chains = (
        effects,
        _stacked(model.initials, 1, size),
        _stacked([transition.matrix for transition in model.transitions], 2, size),
        None if steps.labels is None else jnp.stack(steps.labels),
        before,
    )
    explained = einsum("mnk,mkd->nd", before, effects)
    residuals, (after, counts, bounds) = lax.scan(update, x / emission.scales()[None] - explained, chains)
    return _Sweep(
        after, counts, residuals, bounds.sum(0) - totals(0.5 * squares(residuals[:, None])[:, 0] + log_normalizers)
    )


def _statistics(model: Any, lanes: Lanes, sweep: _Sweep) -> Statistics:
    marks, sizes, effects = lanes.marks(), model.chain_sizes, _effects(model)
    x = model.emission.read(jax.tree.map(to_slots, lanes.inputs))
    weights = to_slots(marks.spread(lanes.weights))
    starts = einsum("mnk,n->mk", sweep.marginals, weights * to_slots(marks.starts))
    weights *= model.emission.observed(x)

    fillers, left = model.emission.completion(~jnp.isnan(x))
    means, weighted = einsum("mnk,mkd->mnd", sweep.marginals, effects), sweep.marginals * weights[None, :, None]
    residuals = einsum("nij,nj->ni", fillers, sweep.residuals)
    departures = einsum("nij,mnkj->mnki", fillers, effects[:, None] - means[:, :, None])
    mixed = einsum("mnk,mnkd->dmk", weighted, residuals[None, :, None] - departures)
    squares = einsum("mnki,mnkj->ij", weighted[..., None] * departures, departures)
    squares += einsum("n,nij->ij", weights, left + residuals[:, None] * residuals[..., None])

    real = np.flatnonzero(np.arange(max(sizes)) < np.array(sizes)[:, None])
    same_chain = (real // max(sizes))[:, None] == real // max(sizes)
    hot, heavy = (lax.collapse(each.swapaxes(0, 1), 1, 3)[:, real] for each in (sweep.marginals, weighted))
    states = jnp.where(same_chain, jnp.diag(heavy.sum(0)), einsum("nf,ng->fg", heavy, hot))
    return Statistics(
        tuple(starts[m, :size] for m, size in enumerate(sizes)),
        tuple(sweep.counts[m, :size, :size] for m, size in enumerate(sizes)),
        Products(states, lax.collapse(mixed, 1, 3)[:, real], squares),
    )


def _advance(lanes: Lanes, rules: Rules, point: tuple[Any, Array]) -> tuple[Evaluation, Any]:
    model, before = point
    sweep = _sweep(model, lanes, before)
    bound = weighted_total(sweep.bounds, lanes)
    evaluation = Evaluation(bound + model.log_prior(rules.prior), bound, jnp.array(False), jnp.array(True))
    if rules.frozen != model.constraints().keys():
        model = maximize(model, _statistics(model, lanes, sweep), rules)
    return evaluation, (model, sweep.marginals)


def _run(model: Any, batch: Batch, plan: Plan) -> MeanField:
    model, lanes, rules = in_working_precision((model, batch.lanes, plan.rules))
    sizes = model.chain_sizes
    even = _stacked([jnp.full((size, lanes.num_slots), 1 / size) for size in sizes], 1, max(sizes)).mT
    size = jnp.maximum(count_observations(lanes), 1)
    run = climb(Partial(_advance, lanes, rules), (model, even), plan.max_steps, plan.tol, size, progress=plan.progress)
    model, last = run.point[0].named_after(lanes.inputs), _sweep(run.point[0], lanes, run.point[1])
    gamma = batch.per_step(tuple(last.marginals[m, :, :size] for m, size in enumerate(sizes)))
    return MeanField(model, gamma, batch.per_sequence(last.bounds), run.history, run.num_steps, run.status)


def _require_additive(model: Any) -> None:
    if not isinstance(model, FactorialHMM) or not isinstance(model.emission, AdditiveGaussian):
        raise ValueError("Mean-field takes a FactorialHMM with an AdditiveGaussian emission.")


def mean_field(model: FactorialHMM, data: Any, *, max_steps: int = 100, tol: float = TOL) -> MeanField:
    """Approximate the posterior of a `FactorialHMM` with an `AdditiveGaussian`, in time linear in the number of chains.

    It returns each chain's `.marginals`, and a `.lower_bound` on the log-likelihood, from sweeps over the chains
    that stop when the bound gains less than `tol` per observation.
    """
    _require_additive(model)
    batch = prepare(model, data)
    return _run(model, batch, read_plan(model, model.learned, None, False, max_steps, tol))


def fit_mean_field(
    model: FactorialHMM,
    data: Any,
    *,
    max_steps: int = MAX_STEPS,
    tol: float = TOL,
    freeze: Any = (),
    prior: Any = None,
    progress: bool = False,
) -> MeanField:
    """Raise that bound by variational EM from a model, with an M-step after each sweep. Options as for `fit_em`."""
    _require_additive(model)
    if not all(isinstance(transition, Dense) for transition in model.transitions):
        raise ValueError("fit_mean_field learns Dense transitions only; pass each structure's .matrix.")
    batch = prepare(model, data)
    require_observations(batch)
    return _run(model, batch, read_plan(model, freeze, prior, False, max_steps, tol, progress))
