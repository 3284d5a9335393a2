"""A chain that has been running for long before the sequence begins."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jhmm.chain.expectations import Expected
from jhmm.chain.semirings import LOG
from jhmm.chain.views import View
from jhmm.data.containers import Steps
from jhmm.engine import compiled
from jhmm.initials.base import Initial, Opening
from jhmm.numerics import is_traced, limits, safe_log
from jhmm.parameters.part import Problem, Terms
from jhmm.struct import Tree
from jhmm.summaries import Rows
from jhmm.transitions.base import InnerStates, Transition, by_column
from jhmm.transitions.dense import Dense
from jhmm.transitions.long_run import MAX_STATES, stationary_of


@compiled
def stationary_probs(transition: Transition) -> Array:
    """Return `transition.stationary()`, from one program."""
    return transition.stationary()


def _log_probs_at(transition: Transition, inputs: Steps) -> Array:
    """Return the log of the stationary distribution of each step's own matrix, [K, n].

    It is that of the jumps between states, over each state's chance of being left. In logarithms, that chance may be
    as small as covariates make it.
    """
    stays = np.eye(transition.num_states, dtype=bool)[..., None]
    away = jnp.where(stays, -jnp.inf, transition.operator().log_matrices(inputs))
    log_leaving = LOG.sum(away.swapaxes(0, 1))
    log_leaving = jnp.where(log_leaving == -jnp.inf, 0, log_leaving)
    rarest = np.log(limits().tiny) / 3  # below which derivatives overflow
    jumps = jnp.where(away == -jnp.inf, 0, jnp.exp(jnp.maximum(away - log_leaving[:, None], rarest)))
    weights = safe_log(jax.vmap(stationary_of, 2, 1)(jumps)) - log_leaving
    return LOG.divide(weights, LOG.sum(weights)[None])


class StartsAndMoves(NamedTuple):
    """The statistics of a transition that also decides the first state."""

    starts: Array | Rows
    moves: Tree


def _with_starts(transition: Transition, statistics: StartsAndMoves) -> Terms:
    starts, moves = statistics
    if isinstance(starts, Rows):
        first = Terms(starts.weights.T, _log_probs_at(transition, by_column(starts.x)))
    else:
        first = Terms(starts, safe_log(transition.stationary()))
    return Terms.together([transition.objective(moves), first])


def _has_every_move(transition: Transition) -> bool:
    """Return whether it plainly has a stationary distribution, which spares `fit` a program."""
    is_small_matrix = type(transition) is Dense and transition.num_states <= MAX_STATES
    return is_small_matrix and not is_traced(transition) and bool(np.all(np.asarray(transition) > 0))


class Stationary(Initial):
    """An `initial` that starts each sequence in the stationary distribution of the transitions.

    It has no parameters of its own, and training fits the transitions to the first states too. If the transitions
    depend on covariates, it is the stationary distribution of the matrix at the first step's covariates.
    """

    def sizes(self, name: str, transition: Transition | None) -> dict[str, int]:
        if transition is None:
            raise ValueError(f"{name} must be probabilities or a Softmax here; this model has no Stationary() start.")
        if transition.reads_covariates or _has_every_move(transition):
            return {}
        if not is_traced(probs := stationary_probs(transition)) and np.isnan(probs).any():
            raise ValueError(
                f"{name} is Stationary(), but the transitions have no unique stationary distribution: no state "
                "can be reached from all the others. Give initial as probabilities."
            )
        return {}

    def opening(self, inner: InnerStates, transition: Tree) -> Opening:
        if transition.reads_covariates:
            return Opening(jnp.zeros(inner.shown.size), Partial(_log_probs_at, transition))
        return Opening(safe_log(stationary_probs(transition)))

    def statistics(self, expected: Expected, view: View, transition: Tree) -> Array | Rows:
        if transition.reads_covariates:
            return Rows(expected.inputs.given(), expected.marginals * expected.starts[:, None])
        return expected.initial

    def problems_of_moves(self, transition: Transition, starts: Tree, moves: Tree) -> dict[str, Problem]:
        return {"": Problem(transition, StartsAndMoves(starts, moves), _with_starts)}
