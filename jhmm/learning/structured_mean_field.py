"""Structured mean-field for factorial HMMs with more chains than exact inference can hold.

The posterior is taken to be a product of one Markov chain for each chain, as by Ghahramani and Jordan. Each in turn
is smoothed exactly, on what the others leave unexplained, which never lowers a bound on the log-likelihood.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jhmm import control
from jhmm.chain.definition import Chain
from jhmm.chain.operators import Matrix
from jhmm.chain.views import View, label_scores, like_labels
from jhmm.data.containers import Batch, Steps
from jhmm.emissions.additive import AdditiveGaussian, Products
from jhmm.emissions.base import split_missing
from jhmm.engine import Packed, compiled, marginals
from jhmm.learning.em_steps import maximize
from jhmm.learning.loop import Evaluation, Iteration, train
from jhmm.learning.outcome import Outcome
from jhmm.learning.setup import MAX_STEPS, Plan, count_observations, read_plan, require_observations, with_ties_met
from jhmm.models.base import Statistics
from jhmm.models.factorial import FactorialHMM
from jhmm.models.preparation import prepare
from jhmm.numerics import einsum, finite_max, safe_log
from jhmm.parameters.part import Part
from jhmm.parameters.prior_reading import PriorLike
from jhmm.parameters.reading import PathsLike, TiesLike
from jhmm.parameters.rules import Rules
from jhmm.parameters.space import log_prior
from jhmm.transitions.dense import Dense

TOL = 1e-6


class MeanField(Outcome):
    """An approximate posterior, from `mean_field` or `fit_mean_field`. It has a `.status`, as a `Fit` does.

    Attributes:
        model: The model that it belongs to, which `fit_mean_field` has trained.
        marginals: The approximate posterior of each chain's states, as a tuple of arrays [T, K_m].
        lower_bound: A lower bound on the log-likelihood: one number, or [N] for many sequences.
        history: The total bound after each sweep, [max_steps + 1], padded with NaN.
    """

    model: FactorialHMM
    marginals: Any
    lower_bound: Array
    history: Array
    num_steps: Array
    status_code: Array


class _Sweep(NamedTuple):
    """All chains are padded to the same K."""

    marginals: Array  # [M, R, K]
    counts: Array  # [M, K, K]
    residuals: Array  # [R, D], standardised, under the expected states
    bounds: Array  # [N]


def _stacked(arrays: Any, axes: int, size: int) -> Array:
    """Stack arrays whose first `axes` axes run over states, padded with zeros."""
    return jnp.stack([jnp.pad(each, [(0, size - len(each))] * axes + [(0, 0)] * (each.ndim - axes)) for each in arrays])


def _effects(model: Any) -> Array:
    """Return the standardised weights, [M, K, D]."""
    return _stacked(model.emission.weights, 1, max(model.chain_sizes)) / model.emission.scales()[None, None]


def _label_scores(steps: Steps, sizes: tuple[int, ...]) -> Array:
    """Return what each chain's labels rule out, [M, R, K]."""
    scores = map(label_scores, steps.labels, sizes, like_labels(steps.allowed, steps.labels))
    return _stacked([each.T for each in scores], 1, max(sizes)).mT


def _as_they_are(scores: Array) -> Array:
    return scores


@compiled
def _sweep(model: Any, packed: Packed, before: Array) -> _Sweep:
    """Update each chain's posterior once."""
    steps, totals, size = packed.rows(), packed.totals, max(model.chain_sizes)
    emission, effects = model.emission, _effects(model)
    x, seen = split_missing(emission.read(steps))
    whiteners, log_normalizers = emission.whiteners(seen)

    def squares(residuals: Array) -> Array:
        white = einsum("nij,nkj->nki", whiteners, residuals)
        return einsum("nki,nki->nk", white, white)

    def update(residuals: Array, own: Any) -> tuple[Array, Any]:
        effect, initial, matrix, ruled_out, old = own
        left = residuals + einsum("nk,kd->nd", old, effect)
        scores = -0.5 * squares(left[:, None] - effect[None])
        scores -= finite_max(scores, 1)
        allowed = scores if ruled_out is None else scores + ruled_out
        chain = Chain(safe_log(initial), Matrix(safe_log(matrix)), Partial(_as_they_are), View((size,)))
        log_totals, counts, new = marginals(chain, packed.with_rows(allowed))
        mean = einsum("nk,kd->nd", new, effect)
        # Minus the chain's divergence from its prior, less what its uncertainty adds to the squares.
        bound = log_totals - totals(jnp.sum(new * (scores + 0.5 * squares(effect[None] - mean[:, None])), 1))
        return left - mean, (new, counts, bound)

    chains = (
        effects,
        _stacked(model.initials, 1, size),
        _stacked([transition.as_matrix() for transition in model.transitions], 2, size),
        None if steps.labels is None else _label_scores(steps, model.chain_sizes),
        before,
    )
    explained = einsum("mnk,mkd->nd", before, effects)
    residuals, (after, counts, bounds) = control.scan(update, x / emission.scales()[None] - explained, chains)
    return _Sweep(
        after, counts, residuals, bounds.sum(0) - totals(0.5 * squares(residuals[:, None])[:, 0] + log_normalizers)
    )


def _statistics(model: Any, packed: Packed, sweep: _Sweep) -> Statistics:
    marks, sizes, effects = packed.marks(), model.chain_sizes, _effects(model)
    x = model.emission.read(packed.rows())
    weights = marks.spread(packed.weights)
    starts = einsum("mnk,n->mk", sweep.marginals, weights * marks.starts)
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
        Products(model.emission.frame(), states, lax.collapse(mixed, 1, 3)[:, real], squares),
    )


def _advance(rules: Rules, packed: Packed, point: tuple[Any, Array]) -> Iteration:
    model, before = point
    sweep = _sweep(model, packed, before)
    bound = packed.weighted_total(sweep.bounds)
    evaluation = Evaluation(bound + log_prior(model, rules), bound, jnp.array(False), jnp.array(True))
    if rules.frozen != dict(model.fields()).keys():
        model = maximize(model, _statistics(model, packed, sweep), rules)
    return Iteration(evaluation, (model, sweep.marginals))


def _run(model: Any, batch: Batch, plan: Plan) -> MeanField:
    packed, sizes = batch.packed, model.chain_sizes
    even = _stacked([jnp.full((size, packed.num_rows), 1 / size) for size in sizes], 1, max(sizes)).mT
    size = jnp.maximum(count_observations(packed), 1)
    run = train(
        Partial(_advance, plan.rules), packed, (model, even), size, plan.max_steps, plan.tol, progress=plan.progress
    )
    model, last = run.point[0].named_after(packed.inputs), _sweep(run.point[0], packed, run.point[1])
    gamma = batch.per_step(tuple(last.marginals[m, :, :size] for m, size in enumerate(sizes)))
    return MeanField(model, gamma, batch.per_sequence(last.bounds), run.history, run.num_steps, run.status)


def _require_additive(model: Any) -> None:
    if not isinstance(model, FactorialHMM) or not isinstance(model.emission, AdditiveGaussian):
        raise ValueError("Mean-field takes a FactorialHMM with an AdditiveGaussian emission.")
    if any(isinstance(initial, Part) for initial in model.initials):
        raise ValueError("Mean-field takes initials that are probabilities.")


def mean_field(model: FactorialHMM, data: Any, *, max_steps: int = 100, tol: float = TOL) -> MeanField:
    """Approximate the posterior of a `FactorialHMM` that has too many chains for exact inference.

    The emission must be an `AdditiveGaussian`. The posterior is taken to be a product over the chains, and a sweep
    smooths each chain in turn given the others, so its time is linear in their number.

    Args:
        max_steps: The most sweeps to take.
        tol: Stop when a sweep raises the lower bound by less than this per observation.
    """
    _require_additive(model)
    batch = prepare(model, data)
    return _run(model, batch, read_plan(model, freeze=tuple(model.members()), max_steps=max_steps, tol=tol))


def fit_mean_field(
    model: FactorialHMM,
    data: Any,
    *,
    max_steps: int = MAX_STEPS,
    tol: float = TOL,
    freeze: PathsLike = (),
    tie: TiesLike = (),
    prior: PriorLike = None,
    progress: bool = False,
) -> MeanField:
    """Fit a `FactorialHMM` by variational EM: each sweep of `mean_field` is followed by an M-step.

    It starts from `model`, and raises the lower bound on the log-likelihood. The options are as for `fit_em`.
    """
    _require_additive(model)
    if not all(isinstance(transition, Dense) for transition in model.transitions):
        raise ValueError("fit_mean_field learns Dense transitions only; pass each structure's .matrix.")
    batch = prepare(model, data)
    require_observations(batch)
    plan = read_plan(model, freeze=freeze, tie=tie, prior=prior, max_steps=max_steps, tol=tol, progress=progress)
    return _run(with_ties_met(model, plan), batch, plan)
