"""Where a search for the best optimum stands after each round, and what it tries next."""

import math
from typing import NamedTuple, Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm.engine import Packed
from jhmm.learning.convergence import SAME_OPTIMUM, rounding
from jhmm.learning.loop import Run, first_run
from jhmm.learning.outcome import Status, is_meaningless
from jhmm.learning.starts import can_move
from jhmm.models.starts import Blueprint
from jhmm.numerics import limits

WORK = 24_000_000  # terms in one step of EM from each of the most starts
MOST_ROUNDS = 64  # of new starts
MOST_SIDE_BY_SIDE = 32
CLOSE_OPTIMUM = 8.0  # nats
FEWEST_STATES_TO_MOVE = 4  # with fewer, a move is hardly different from a new start, and not worth compiling


class Budget(NamedTuple):
    """How far a search may go. It follows from shapes alone."""

    side_by_side: int
    fewest_starts: int
    most_starts: int
    num_states: int
    most_moves: int  # that fail in a row

    @classmethod
    def of(cls, blueprint: Blueprint, packed: Packed, num_restarts: int | None) -> Self:
        """Return the budget for data that may be stacked. The less work a step of EM is, the more starts it affords."""
        size, num_rows = blueprint.model.view.size, math.prod(packed.lengths.shape[:-1]) * packed.num_rows
        can = can_move(blueprint) and size >= FEWEST_STATES_TO_MOVE
        if num_restarts is not None:
            count = math.ceil(num_restarts / math.ceil(num_restarts / MOST_SIDE_BY_SIDE))
            return cls(count, num_restarts, num_restarts, size, can * 2 * (num_restarts - 1))
        affordable = WORK / (size * (num_rows * (size + 4) + sum(each.size for each in jax.tree.leaves(packed.inputs))))
        count = 12 if affordable >= 1024 else 8
        most = count * min(max(int(affordable // count), 1), MOST_ROUNDS)
        return cls(count, count, most, size, can * max(most // 4, min(size, math.ceil(16 * affordable))))


class Standings(NamedTuple):
    """The outcome of the rounds so far."""

    best: Run
    objectives: Array  # [most starts], where each start ended; -inf if it collapsed or failed, NaN if it was not run
    origin: Array  # the start that the best run comes from, if only by moves
    num_starts: Array
    failed_moves: Array  # since the last gain
    bar: Array  # that a sound run must pass to be preferred to one that collapsed
    moves_next: Array
    going: Array

    @classmethod
    def first(cls, blueprint: Blueprint, max_steps: int, budget: Budget) -> Self:
        """Return them before any run, in NumPy."""
        zero, failed = np.zeros((), np.int32), cast(Array, np.int32(Status.FAILED))
        best = first_run(blueprint.model, max_steps, ())._replace(status=failed)
        return cls._make((best, np.full(budget.most_starts, np.nan), zero, zero, zero, -np.inf, False, True))

    def rival(self) -> Array:
        """Return the objective that the next round's runs are to beat."""
        best = jnp.where(is_meaningless(self.best.status), -jnp.inf, self.best.evaluation.objective)
        return jnp.where(self.going, best, jnp.inf)

    def after(self, runs: Run, size: Array, budget: Budget) -> "Standings":
        """Return them with one more round, on `size` observations, unless the search was over."""
        new = _with_plans(_with_round(self, runs, size, budget), size, budget)
        return jax.tree.map(lambda new, old: jnp.where(self.going, new, old), new, self)


def _with_round(before: Standings, runs: Run, size: Array, budget: Budget) -> Standings:
    """Record a round's runs, and keep the best of them if it is better.

    A sound run beats one that collapsed, unless it is far below where that one began, before its spike gained anything.
    """
    places = before.num_starts + jnp.arange(budget.side_by_side, dtype=np.int32)
    status = jnp.where(before.moves_next | (places < budget.most_starts), runs.status, Status.FAILED.value)
    collapsed = (status == Status.COLLAPSED.value) & ~before.moves_next
    bar = jnp.maximum(before.bar, jnp.where(collapsed, runs.history[:, 0] - size / 4, -jnp.inf).max())

    # The best so far stands first.
    last = before.best.evaluation.objective
    status = jnp.concatenate([before.best.status[None], status])
    objectives = jnp.concatenate([last[None], runs.evaluation.objective])
    is_sound = ~is_meaningless(status)
    rank = jnp.where(is_sound, 2 * (objectives < bar), jnp.where(status == Status.COLLAPSED.value, 1, 3))
    merits = jnp.where(rank == rank.min(), jnp.fmax(objectives, -limits().max), -jnp.inf)
    noise, winner = 4 * rounding(last, size), merits[1:].argmax().astype(np.int32)
    is_better = (rank[0] > rank.min()) | (merits[1:].max() > merits[0] + noise) | (before.num_starts == 0)

    def better(old: Array, new: Array) -> Array:
        return jnp.where(is_better, lax.dynamic_index_in_dim(new, winner, 0, False, allow_negative_indices=False), old)

    best, ends = jax.tree.map(better, before.best, runs), jnp.where(is_sound, objectives, -jnp.inf)[1:]
    origin = jnp.where(is_better & ~before.moves_next, before.num_starts + winner, before.origin)
    recorded = before.objectives.at[jnp.where(before.moves_next, budget.most_starts, places)].set(ends, mode="drop")
    recorded = jnp.where(is_better & (jnp.arange(budget.most_starts) == origin), ends[winner], recorded)
    has_gained = is_better & ~(best.evaluation.objective < last + SAME_OPTIMUM + 1e-4 * size + noise)
    return before._replace(
        best=best,
        objectives=recorded,
        origin=origin,
        num_starts=before.num_starts + ~before.moves_next * budget.side_by_side,
        failed_moves=jnp.where(has_gained, 0, before.failed_moves + before.moves_next * budget.side_by_side),
        bar=bar,
    )


def _with_plans(standings: Standings, size: Array, budget: Budget) -> Standings:
    """Decide what the next round is, if there is one. The numbers were tuned on `benchmarks.problems.TUNED_ON`.

    Starts that end far below the best were merely poor. Those that end just below it, or collapse, show that optima
    lie close together, and a rare one may be higher still, so they call for more.
    """
    best, num_starts = standings.best, standings.num_starts
    shortfalls = best.evaluation.objective - standings.objectives - 4 * rounding(best.evaluation.objective, size)
    agreeing, close = (jnp.sum(shortfalls < nats, dtype=shortfalls.dtype) for nats in (SAME_OPTIMUM, CLOSE_OPTIMUM))
    doubt = (close - agreeing + jnp.sum(shortfalls == jnp.inf, dtype=shortfalls.dtype) / 2) / (4 * agreeing)
    wanted = jnp.minimum(budget.most_starts * doubt, 48 + 16 * num_starts / agreeing) + 32 * (agreeing < 2)
    patience = jnp.maximum(budget.num_states * (agreeing < 3), (budget.num_states + wanted / 4) * jnp.minimum(doubt, 1))
    patience = jnp.where(2 * agreeing < num_starts, patience.clip(1, budget.most_moves), 0)

    # Runs that `max_steps` cuts short differ whatever the optima are, so they call for nothing.
    is_settled = ~is_meaningless(best.status) & ((best.status != Status.OUT_OF_STEPS.value) | (len(best.history) > 50))
    wanted = jnp.where(is_settled, wanted, 32 * (best.status == Status.COLLAPSED.value))
    moves = is_settled & (standings.failed_moves < patience)
    starts = num_starts < wanted.clip(budget.fewest_starts, budget.most_starts)
    return standings._replace(moves_next=moves, going=moves | starts)
