"""The search for the best optimum: rounds of EM runs side by side, from new starts or from moves of the best so far."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm import control
from jhmm.data.containers import Steps, observations_per_sequence
from jhmm.engine import Packed, compiled, is_outermost, mapped
from jhmm.learning.em import Round, run_em, to_fit
from jhmm.learning.floors import Floors, above_floors, floors_for, is_far_below, no_floors
from jhmm.learning.loop import RESTARTS, Run
from jhmm.learning.outcome import Fit, Status
from jhmm.learning.setup import Plan, count_observations
from jhmm.learning.standings import Budget, Standings
from jhmm.learning.starts import draw_start, guide_by
from jhmm.models.base import Generative, Model
from jhmm.models.starts import Blueprint
from jhmm.numerics import any_mapped, float_dtype, limits, namespace
from jhmm.parameters.rules import Rules
from jhmm.parameters.space import log_prior
from jhmm.struct import Tree


class _Search(NamedTuple):
    standings: Standings
    num_rounds: Array
    num_steps: Array  # of the longest run of each round, summed
    floors: Floors
    is_floored: Array  # whether it has begun anew, as it first ended in collapse
    has_collapsed: Array  # whether this problem was a cause of that


def _first_search(blueprint: Blueprint, plan: Plan, budget: Budget, shape: tuple[int, ...]) -> _Search:
    def for_all(value: Tree) -> Tree:
        value = (xp := namespace(value)).asarray(value)
        dtype = float_dtype() if jnp.issubdtype(value.dtype, jnp.floating) else value.dtype
        return xp.broadcast_to(value.astype(dtype), shape + value.shape)

    standings, floors = Standings.first(blueprint, plan.max_steps, budget), no_floors(blueprint.model)
    return _Search(*jax.tree.map(for_all, (standings, np.int32(0), np.int32(0), floors, False, False)))


def _each(function: Callable[..., Tree], stacked: bool) -> Callable[..., Tree]:
    return mapped(function) if stacked else function


@functools.partial(compiled, runs=6)
def _propose(
    key: Array, search: _Search, blueprint: Blueprint, packed: Packed, *, budget: Budget, stacked: bool
) -> Tree:
    """Return the starting models of the next round, and the objective that they are to beat."""

    def propose(key: Array, search: _Search, packed: Packed) -> tuple[Generative, Array]:
        standings, shared_key = search.standings, jax.random.fold_in(key, ~search.num_rounds)
        guide = guide_by(standings.best.point, packed, standings.moves_next) if budget.most_moves else None

        def draw(attempt: Array) -> Generative:
            start = draw_start(key, shared_key, attempt, blueprint, packed, guide)
            return above_floors(start, search.floors, blueprint.rules)

        attempts = search.num_rounds * budget.side_by_side + jnp.arange(budget.side_by_side, dtype=np.int32)
        return mapped(draw)(attempts), standings.rival()

    return _each(propose, stacked)(key, search, packed)


def _in_order(model: Model, rules: Rules, steps: Steps) -> Model:
    """Order states by the mean of the first feature in which they differ, unless the prior tells them apart."""
    levels = model.observer.levels(model.observer.read(steps))
    means = levels.reshape(-1, model.num_states, levels.shape[1]).mean(0)  # over the states before, if those matter
    ordered = model.permute(jnp.argsort(means[:, jnp.argmax(jnp.ptp(means, 0) > 0)]))
    if not rules.priors:
        return ordered
    same = jnp.isclose(log_prior(ordered, rules), log_prior(model, rules), rtol=64 * limits().eps, atol=1e-5)
    return jax.tree.map(lambda new, old: jnp.where(same, new, old), ordered, model)


def _to_fit(search: _Search, blueprint: Blueprint, packed: Packed, size: Array, plan: Plan) -> Fit:
    run = search.standings.best
    # Too few observations could not be refused if traced.
    most = size if packed.weights is None else jnp.maximum(size, observations_per_sequence(packed).sum())
    has_failed = (most < max(jax.tree.leaves(run.point.view.sizes()))) | (run.status == Status.FAILED.value)
    status = jnp.where(search.has_collapsed, Status.COLLAPSED.value, run.status)
    run = run._replace(status=jnp.where(has_failed, Status.FAILED.value, status))
    if blueprint.exchangeable:
        run = run._replace(point=_in_order(run.point, plan.rules, packed.some_rows()))
    return to_fit(run, blueprint.model, packed, size, plan).replace_unchecked(
        start_objectives=search.standings.objectives
    )


def _floors_if(is_needed: Array, blueprint: Blueprint, packed: Packed, stacked: bool) -> Floors:
    """Return floors from the rows of all problems, so that their models compare."""

    def find() -> Floors:
        rows = _each(Packed.some_rows, stacked)(packed)
        rows = jax.tree.map(lambda leaf: lax.collapse(leaf, 0, 2), rows) if stacked else rows
        return floors_for(blueprint.model, rows)

    zeros = jax.tree.map(jnp.asarray, no_floors(blueprint.model))
    return control.cond(any_mapped(is_needed), find, lambda: zeros) if zeros else {}


@functools.partial(compiled, runs=6)
def _judge(
    search: _Search,
    runs: Run,
    blueprint: Blueprint,
    packed: Packed,
    size: Array,
    plan: Plan,
    *,
    budget: Budget,
    stacked: bool,
) -> tuple[_Search, Fit]:
    """Return the search after a round, and its result so far.

    If any problem ends collapsed, all begin anew with floors, so that their models compare.
    """
    standings = _each(functools.partial(Standings.after, budget=budget), stacked)(search.standings, runs, size)
    ends, collapsed = ~jnp.any(standings.going | search.is_floored), standings.best.status == Status.COLLAPSED.value
    floors = _floors_if(ends & (collapsed.any() | stacked), blueprint, packed, stacked)
    if stacked:  # a feature may be constant in one problem alone, and only the floors show that
        collapsed |= jax.vmap(is_far_below, (0, None, None))(standings.best.point, floors, blueprint.rules)
    again = ends & collapsed.any()

    def conclude(search: _Search, collapsed: Array, runs: Run, packed: Packed, size: Array) -> tuple[_Search, Fit]:
        search = search._replace(num_rounds=search.num_rounds + 1, num_steps=search.num_steps + runs.num_steps.max())
        first = Standings.first(blueprint, plan.max_steps, budget)
        first = first._replace(best=search.standings.best._replace(status=first.best.status))
        anew = search._replace(standings=first, floors=floors, is_floored=again, has_collapsed=collapsed)
        search = jax.tree.map(lambda new, old: old if new is old else jnp.where(again, new, old), anew, search)
        return search, _to_fit(search, blueprint, packed, size, plan)

    return _each(conclude, stacked)(search._replace(standings=standings), collapsed, runs, packed, size)


def fit_packed(key: Array, blueprint: Blueprint, packed: Packed, plan: Plan, stacked: bool = False) -> Fit:
    """Search for the best fit. If `stacked`, keys and data have an axis of problems."""
    budget, size = Budget.of(blueprint, packed, plan.num_restarts), count_observations(packed, stacked)
    axes, quiet = ("problems", RESTARTS) if stacked else (RESTARTS,), plan.replace(progress=False)

    def one_round(search: _Search, taken: int = 0) -> tuple[_Search, Fit]:
        starts, rival = _propose(key, search, blueprint, packed, budget=budget, stacked=stacked)
        runs = run_em(starts, packed, size, plan, axes, Round(rival, search.floors, search.is_floored), taken)
        return _judge(search, runs, blueprint, packed, size, quiet, budget=budget, stacked=stacked)

    search = _first_search(blueprint, plan, budget, size.shape)
    if not is_outermost():
        blank = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), jax.eval_shape(one_round, search)[1])
        return control.while_loop(
            lambda both: both[0].standings.going.any(), lambda both: one_round(both[0]), (search, blank)
        )[1]
    while True:
        search, fit = one_round(search, int(np.asarray(search.num_steps).max()))
        if not np.asarray(search.standings.going).any():
            return fit
