"""Training a CRF, whose gradient is the observed counts of its features minus the expected ones."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from jhmm import control
from jhmm.chain.definition import Chain
from jhmm.chain.views import label_scores
from jhmm.data.containers import Batch, Steps
from jhmm.data.labels import says_anything
from jhmm.engine import Marks, Packed, Shards, compiled, marginals, summed
from jhmm.learning.lbfgs import minimize
from jhmm.learning.loop import Run
from jhmm.learning.setup import Plan
from jhmm.models.crf import CRF
from jhmm.numerics import finite_max, is_traced, materialized, safe_divide
from jhmm.parameters.rules import Rules
from jhmm.parameters.space import Space
from jhmm.struct import Struct, static

DAMPING = 0.2  # features overlap, so the Hessian's diagonal overrates its smallest curvatures
LEAST_VARIANCE = 1e-5


class Overflow(Struct):
    """Further rows of features, for the few steps that have more than the packed rows are wide enough for."""

    steps: Steps  # [n, ...]
    rows: Array  # [n], the step that each row belongs to


class _Data(NamedTuple):
    """Packed data, and what they hold by row."""

    packed: Packed
    steps: Steps
    marks: Marks
    overflow: Overflow | None

    def weighted(self, states: Array) -> Array:
        """Count each step, [R, K], by its sequence's weight."""
        weights = self.marks.spread(self.packed.weights)[:, None]
        return jnp.where(weights == 0, 0, weights * states)


def _by_row(packed: Packed, overflow: Overflow | None = None) -> _Data:
    steps, marks = materialized((packed.rows(), packed.marks()))
    return _Data(packed, steps, marks, overflow)


def _scores(model: CRF, data: _Data) -> Array:
    """Return the scores of all steps, [R, K]."""
    scores, extra = materialized(model.features.scores(data.steps)), data.overflow
    return scores if extra is None else scores.at[extra.rows].add(model.features.scores(extra.steps))


def _counts(model: CRF, data: _Data, states: Array, moves: Array, squared: bool = False) -> dict[str, Array]:
    """Return each weight's count, by its path, from those of the states, [R, K], and of the moves."""
    states, features, packed = data.weighted(states), model.features, data.packed

    def over(steps: Steps, states: Array) -> dict[str, Array]:
        x = features.read(steps)
        return features.statistics(features.squares(x) if squared else x, states)

    def at(rows: Array) -> Array:
        return jnp.where(packed.lengths[:, None] > 0, states[rows], 0).sum(0)

    sums = over(data.steps, states)
    if data.overflow is not None:
        sums = jax.tree.map(jnp.add, sums, over(data.overflow.steps, states[data.overflow.rows]))
    own = {"initial": at(packed.offsets), "transition": moves, "final": at(packed.offsets + packed.lengths - 1)}
    return own | {f"features.{path}": values for path, values in sums.items()}


def _observations(steps: Steps) -> Array:
    return steps.observations


def _posterior(chain: Chain, packed: Packed, scores: Array) -> tuple[Array, Array, Array]:
    """Return the log-partitions, the expected moves and the marginals, for scores by row."""
    packed = packed.with_rows(Steps(materialized(scores)))
    return marginals(chain.replace(scorer=Partial(_observations)), packed)


def _excess_over_path(chain: Chain, data: _Data, scores: Array) -> tuple[Array, Array, Array]:
    """Return `_posterior` of all paths minus that of the one labelled path, which needs no recursion."""
    assert chain.log_final is not None
    marks, labels, before = data.marks, data.steps.labels, jnp.roll(data.steps.labels, 1)
    own = jnp.where(marks.starts, chain.log_initial[labels], chain.transition.log_weights[before, labels])
    own += jnp.where(marks.ends, chain.log_final[labels], 0) + jnp.take_along_axis(scores, labels[:, None], 1)[:, 0]

    # Taken off step by step, the path's weight leaves no large sums to cancel.
    impossible = marks.real & (own == -jnp.inf)
    losses, moves, states = _posterior(
        chain, data.packed, scores - materialized(jnp.where(impossible, 0, own))[:, None]
    )
    losses = losses.at[marks.owners].add(jnp.where(impossible, jnp.inf, 0))
    made = jnp.zeros_like(moves).at[before, labels].add(jnp.where(marks.starts, 0, marks.spread(data.packed.weights)))
    return losses, moves - made, states - jax.nn.one_hot(labels, chain.num_states)


def _excess_over_paths(chain: Chain, data: _Data, scores: Array) -> tuple[Array, Array, Array]:
    """Return `_posterior` of all paths minus that of the paths through the known labels."""
    scores -= finite_max(scores, 1)
    both = jnp.stack([scores, scores + label_scores(data.steps.labels, chain.num_states, data.steps.allowed)])
    totals, moves, states = control.map_rows(functools.partial(_posterior, chain, data.packed), both)
    return jnp.where(totals[1] == -jnp.inf, jnp.inf, totals[0] - totals[1]), moves[0] - moves[1], states[0] - states[1]


def _evaluate(model: CRF, data: _Data | Shards, complete: bool) -> tuple[Array, dict[str, Array], Any]:
    """Return -log p(labels | x), its gradient, and a function that gives roughly the variance of each count."""
    if isinstance(data, Shards):

        def on_shard(packed: Packed, model: CRF) -> Any:  # the steps cannot leave it
            loss, gradient, variances = _evaluate(model, _by_row(packed), complete)
            return loss, gradient, variances()

        loss, gradient, sums = summed(on_shard, data, model)
        return loss, gradient, lambda: sums

    # Scoring all steps at once, not a block at a time, adds to the table of weights only once.
    excess = _excess_over_path if complete else _excess_over_paths
    losses, moves, states = excess(model.dynamics(), data, _scores(model, data))

    def variances() -> dict[str, Array]:
        own = abs(states) + LEAST_VARIANCE  # near p (1 - p)
        totals = data.weighted(own).sum(0) / model.num_states
        return _counts(model, data, own, totals[:, None] + totals[None], squared=True)

    return data.packed.weighted_total(losses), _counts(model, data, states, moves), variances


def _centred(values: Array, path: str, constraint: Any) -> Array:
    """Take out what all paths gain alike. Only the penalty would shrink it, and slowly."""
    axis = -1 if path.startswith("features.") else None
    live = (constraint.current > -jnp.inf) & (True if constraint.movable is None else constraint.movable)
    mean = safe_divide(jnp.where(live, values, 0).sum(axis, keepdims=True), live.sum(axis, keepdims=True))
    return values - jnp.where(live, mean, 0)


class _Problem(Struct):
    """The penalised loss, as a function of one vector of changes to the weights that are not frozen."""

    start: CRF
    data: _Data | Shards
    l2: Array
    frozen: frozenset[str] = static()
    complete: bool = static()  # whether every step has a label

    def constraints(self) -> dict[str, Any]:
        return Space.of(self.start, Rules({}, self.frozen)).constraints

    def flatten(self, fields: dict[str, Array]) -> tuple[Array, Any]:
        return ravel_pytree({path: fields[path] for path in self.constraints()})

    def weights(self, change: Array) -> dict[str, Array]:
        before = {path: each.current for path, each in self.constraints().items()}
        changes, moved = self.flatten(before)[1](change), jnp.any(change != 0)
        return {
            path: jnp.where(moved, _centred(before[path] + changes[path], path, each), before[path])
            for path, each in self.constraints().items()
        }

    def objective(self, change: Array) -> tuple[Array, Array, Array, Any]:
        weights, l2 = materialized(self.weights(change)), self.l2
        model = self.start.with_fields(weights)
        loss, counts, variances = _evaluate(model, self.data, self.complete)
        gradient = {
            path: _centred(counts[path] + 2 * l2 * jnp.where(weights[path] == -jnp.inf, 0, weights[path]), path, each)
            for path, each in self.constraints().items()
        }

        def diagonal() -> Array:
            return DAMPING * self.flatten(variances())[0] + 2 * l2

        penalty = l2 * sum(jnp.sum(jnp.where(each == -jnp.inf, 0, each) ** 2) for each in weights.values())
        return loss + penalty, self.flatten(gradient)[0].astype(float), -loss, diagonal


@functools.partial(compiled, runs=1)
def _set_up(
    model: CRF, packed: Packed | Shards, overflow: Any, l2: Array, *, frozen: frozenset[str], complete: bool
) -> tuple[_Problem, Array, Array]:
    """Return the problem, where to start, and the number of steps."""
    problem = _Problem(model, packed if isinstance(packed, Shards) else _by_row(packed, overflow), l2, frozen, complete)
    start = jnp.zeros(sum(each.current.size for each in problem.constraints().values()))
    return problem, start, summed(lambda own: own.weighted_total(own.lengths.astype(float)), packed)


@functools.partial(compiled, runs=1)
def _model_at(problem: _Problem, change: Array) -> CRF:
    return problem.start.with_fields(problem.weights(change))


def require_labels(data: Batch | Shards) -> None:
    """Refuse data without a label to learn from."""
    inputs = data.packed.inputs
    is_hidden = is_traced(inputs.labels) or isinstance(data, Shards)
    if inputs.labels is None or not (
        is_hidden or says_anything(*jax.device_get((inputs.labels, inputs.allowed))).any()
    ):
        raise ValueError("A CRF learns from labels, but the data have none; pass jhmm.batch(features, labels=).")


def run_lbfgs(model: CRF, data: Batch | Shards, plan: Plan, l2: Array, overflow: Overflow | None = None) -> Run:
    """Run L-BFGS on checked data, where only whole fields are frozen and the penalty `l2` is the only prior."""
    complete = isinstance(data, Batch) and not is_traced(data.packed.inputs.labels, data.lengths)
    if isinstance(data, Batch) and complete:
        complete = bool(np.sum(np.asarray(data.packed.inputs.labels) >= 0) == np.sum(np.asarray(data.lengths)))
    problem, start, size = _set_up(model, data.packed, overflow, l2, frozen=plan.rules.frozen, complete=complete)
    run = minimize(Partial(_Problem.objective, problem), start, plan, size)
    return run._replace(point=_model_at(problem, run.point))
