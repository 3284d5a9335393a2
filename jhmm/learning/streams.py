"""EM on data that come a batch at a time."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.chain.expectations import Expected
from jhmm.data.arrays import is_number
from jhmm.data.containers import Steps
from jhmm.data.table import cast
from jhmm.emissions.scoring import looks_back
from jhmm.engine import Packed, Shards, compiled
from jhmm.learning.em import evaluate, slack_of
from jhmm.learning.em_steps import expect, maximize, needing_rows
from jhmm.learning.loop import Evaluation, Stopping, train_on_host
from jhmm.learning.outcome import Fit
from jhmm.learning.setup import (
    MAX_STEPS,
    TOL,
    Plan,
    count_observations,
    make_fit,
    read_plan,
    require_possible,
    with_ties_met,
)
from jhmm.models.base import Generative, Statistics, as_generative
from jhmm.models.preparation import prepare_training
from jhmm.numerics import is_traced
from jhmm.parameters.checks import read_real, require, stored
from jhmm.parameters.linear import covariate_readers
from jhmm.parameters.prior_reading import PriorLike, takes_pseudo_counts
from jhmm.parameters.reading import PathsLike, TiesLike
from jhmm.struct import Struct
from jhmm.summaries import keeps_rows, scale
from jhmm.transitions.continuous import continuous_parts


def _each_batch(batches: Any, function: Callable[[Any], Any]) -> Iterator[Any]:
    """Apply a function to each batch, and say in an error which batch it was."""
    for number, data in enumerate(batches() if callable(batches) else batches):
        try:
            yield function(data)
        except ValueError as error:
            raise ValueError(f"In batch {number}: {error}") from error


def fit_em_batches(
    model: Generative,
    batches: Iterable[Any] | Callable[[], Iterable[Any]],
    *,
    max_steps: int = MAX_STEPS,
    tol: float = TOL,
    hard: bool = False,
    freeze: PathsLike = (),
    tie: TiesLike = (),
    prior: PriorLike = None,
    progress: bool = False,
) -> Fit:
    """Run EM on data that do not fit in memory, holding one batch at a time.

    Each step sums the statistics of all batches, so it is a step of `em_step` on all the data. The other options are as
    for `fit_em`.

    Args:
        batches: Batches of whole sequences: a collection, or a function that returns a fresh iterator. They are read
            once to be counted, and once more for each step.
    """
    if isinstance(batches, Iterator):
        raise ValueError("batches is an iterator, which one step would use up; pass a function that makes it anew.")
    plan = read_plan(as_generative(model), freeze=freeze, tie=tie, prior=prior, hard=hard, max_steps=max_steps, tol=tol)
    by_rows = needing_rows(model, plan.rules)

    def count(data: Any) -> float:
        nonlocal model
        packed = prepare_training(model, data, is_start=True).packed
        model = model.named_after(packed.inputs)
        return float(count_observations(packed))

    sizes = list(_each_batch(batches, count))
    if sum(sizes) == 0:
        raise ValueError("There is no data to train on: batches is empty, or all of it is missing.")

    def statistics_of(model: Generative, data: Any, hard: bool) -> Statistics:
        batch = prepare_training(model, data)
        statistics = expect(model, batch.packed, hard=hard, by_rows=by_rows)
        require_possible(statistics.log_likelihood, model, batch)
        return jax.device_get(statistics)

    def advance(model: Generative) -> tuple[Evaluation, Generative]:
        total, number = None, 0
        for statistics in _each_batch(batches, lambda data: statistics_of(model, data, plan.hard)):
            precise = jax.tree.map(lambda leaf: leaf.astype(float), statistics)  # float64, as batches may be many
            total, number = precise if total is None else total + precise, number + 1
        if number != len(sizes):
            raise ValueError(f"batches gave {len(sizes)} batches at first, but now {number}; it must start anew.")
        return evaluate(model, total, plan.rules), maximize(model, total, plan.rules)

    size = stored(np.array(sum(sizes)))
    model = with_ties_met(model, plan)
    run = train_on_host(advance, model, Stopping(size, slack_of(model)), plan.max_steps, plan.tol, progress=progress)
    total = run.evaluation.log_likelihood
    if plan.hard:  # the run knows only the best paths' share
        parts = _each_batch(batches, lambda data: float(statistics_of(run.point, data, False).log_likelihood))
        total = stored(np.array(sum(parts)))
    return make_fit(run, model, total, size, plan)


class OnlineEM(Struct):
    """The state of online EM, from `online_em_start` or `online_em_step`. `.model` is the estimate so far."""

    model: Any
    statistics: Statistics | None  # a running average over batches
    num_batches: Array
    decay: Array
    plan: Plan


def online_em_start(
    model: Generative, *, decay: float = 0.6, freeze: PathsLike = (), tie: TiesLike = (), prior: PriorLike = 0.01
) -> OnlineEM:
    """Begin online (stepwise) EM, in which `online_em_step` updates the model after every batch.

    It keeps a running average of the batches' statistics, so no batch is read twice. `freeze` and `tie` are as for
    `fit_em`.

    Args:
        model: The model to start from.
        decay: Batch n, counted from 0, enters the average with the weight `(n + 2) ** -decay`. It must be above 0.5,
            where old batches are forgotten fastest, and at most 1, where all batches count alike.
        prior: As for `fit_em`. The default is a small pseudo-count, without which a symbol or a move that the first
            batches lack would become impossible for good.
    """
    model = as_generative(model)
    decay = read_real(decay, "decay", "")
    decay = require(decay, (decay > 0.5) & (decay <= 1), "decay", "but must be above 0.5 and at most 1")
    has_tables = takes_pseudo_counts(model)
    plan = read_plan(model, freeze=freeze, tie=tie, prior=prior if has_tables or not is_number(prior) else None)
    return _online_start(with_ties_met(model, plan), stored(decay), plan)


@compiled
def _online_start(model: Generative, decay: Array, plan: Plan) -> OnlineEM:
    """Count the model as one observation in each state, so that a small first batch cannot collapse it."""
    draws = 16
    reads_more = covariate_readers(model) or continuous_parts(model) or looks_back(model.observer)
    if reads_more or model.view.size > 1024:  # no cheap rows to stand for it
        return OnlineEM(model, None, jnp.int32(0), decay, plan)
    chain, states = model.dynamics(), jnp.repeat(jnp.arange(model.view.size), draws)
    key = jax.random.key(0)
    steps = cast(Steps(model.observer.sample(key, model.emitting.states(states, Steps(None), key))))
    moves = jax.tree.map(jnp.zeros_like, chain.transition.log_weights)
    marginals = jax.nn.one_hot(states, model.view.size) * max(jax.tree.leaves(model.emitting.sizes())) / len(states)
    statistics = model.summarize(Expected(steps, marginals, states < 0, moves, None))
    return OnlineEM(model, _of_fixed_size(statistics.replace(log_likelihood=jnp.zeros(()))), jnp.int32(0), decay, plan)


def _of_fixed_size(statistics: Statistics) -> Statistics:
    if keeps_rows(statistics):
        raise ValueError(
            "Online EM needs statistics of a fixed size, but a part of this model keeps every row. Use "
            "fit_gradient with batch_size=, or fit_em_batches."
        )
    return statistics


@compiled
def _online_step(state: OnlineEM, packed: Packed | Shards) -> tuple[OnlineEM, Array]:
    new, seen = _of_fixed_size(expect(state.model, packed)), state.num_batches + 1
    share = (seen + 1) ** -state.decay
    average = new if state.statistics is None else scale(state.statistics, 1 - share) + scale(new, share)
    # Scaled to all data so far, against which the prior is to weigh.
    model = maximize(state.model, scale(average, seen + 1), state.plan.rules)
    return state.replace(model=model, statistics=average, num_batches=seen), new.log_likelihood


def online_em_step(state: OnlineEM, data: Any) -> tuple[OnlineEM, Array]:
    """Update the model from one batch of whole sequences.

    Returns:
        The new state, and the batch's total log-likelihood under the model before the update.

    >>> import jhmm
    >>> state = jhmm.online_em_start(jhmm.HMM([1], [[1]], jhmm.emissions.Poisson([1])))
    >>> for counts in [[4, 6] * 10] * 20:
    ...     state, _ = jhmm.online_em_step(state, counts)
    >>> print(f"{state.model.emission.rates[0]:.1f}")
    5.0
    """
    batch = prepare_training(state.model, data)
    if not is_traced(state):  # under a scan, the state's structure must not change
        state = state.replace(model=state.model.named_after(batch.packed.inputs))
    new_state, total = _online_step(state, batch.packed)
    require_possible(total, state.model, batch)
    return new_state, total
