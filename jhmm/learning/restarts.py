"""From raw data to the best model."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jhmm.data.containers import Batch, observations_per_sequence
from jhmm.data.lanes import Lanes
from jhmm.learning.em import run_em, to_fit
from jhmm.learning.outcome import Fit, Status, has_failed
from jhmm.learning.setup import MAX_STEPS, TOL, Plan, count_observations, hopefully, read_plan, require_possible
from jhmm.learning.starts import Blueprint, draw_start, read_blueprint
from jhmm.models.hmm import HMM
from jhmm.numerics import limits
from jhmm.parameters.checks import read_count

NUM_RESTARTS = 10


def read_fit(
    family: Any,
    data: Any,
    num_states: int | None,
    num_restarts: int = NUM_RESTARTS,
    max_steps: int = MAX_STEPS,
    tol: float = TOL,
    hard: bool = False,
    freeze: Any = (),
    prior: Any = None,
    **options: Any,
) -> tuple[Blueprint, Batch, Plan]:
    """Check the arguments of `fit`."""
    blueprint, batch = read_blueprint(family, data, num_states, **options)
    plan = read_plan(blueprint.model, freeze, prior, hard, max_steps, tol)
    if plan.rules.of("transition").frozen:  # keep the even spread, not a random draw
        blueprint = blueprint.replace(draw_transition=False)
    return blueprint, batch, plan.replace(num_restarts=read_count(num_restarts, "num_restarts"))


def _in_order(model: HMM, prior: Any) -> HMM:
    """Order states by the mean of the first feature in which they differ, unless the prior tells them apart."""
    means = model.emission.mean().reshape(model.num_states, -1)
    ordered = model.permute(jnp.argsort(means[:, jnp.argmax(jnp.ptp(means, 0) > 0)]))
    same = jnp.isclose(ordered.log_prior(prior), model.log_prior(prior), rtol=64 * limits().eps, atol=1e-5)
    return jax.tree.map(lambda new, old: jnp.where(same, new, old), ordered, model)


@functools.partial(jax.jit, static_argnums=3)
def _draw_starts(key: Array, blueprint: Blueprint, lanes: Lanes, count: int) -> HMM:
    return jax.vmap(draw_start, (0, 0, None, None))(jax.random.split(key, count), jnp.arange(count), blueprint, lanes)


def fit_packed(key: Array, blueprint: Blueprint, lanes: Lanes, plan: Plan) -> Fit:
    """Run all restarts side by side, and keep the best of those that neither failed nor collapsed."""
    return _race(_draw_starts(key, blueprint, lanes, plan.num_restarts), lanes, plan, blueprint.exchangeable)


@functools.partial(jax.jit, static_argnums=3)
def _race(starts: HMM, lanes: Lanes, plan: Plan, exchangeable: bool) -> Fit:
    runs = jax.vmap(lambda start: run_em(start, lanes, plan, rivals="restarts"), axis_name="restarts")(starts)
    trouble = jnp.maximum(runs.status, Status.OUT_OF_STEPS.value)
    best = jnp.where(trouble == trouble.min(), runs.evaluation.objective, -jnp.inf).argmax()
    run = jax.tree.map(lambda values: values[best], runs)
    # Too few observations could not be refused if traced. A restart that lacked log space might have won.
    too_few = jnp.maximum(count_observations(lanes), observations_per_sequence(lanes).sum()) < run.point.num_states
    failed = too_few | (plan.hopeful & (trouble.max() == Status.FAILED))
    run = run._replace(status=jnp.where(failed, Status.FAILED.value, run.status))
    if exchangeable:
        run = run._replace(point=_in_order(run.point, plan.rules.prior))
    return to_fit(run, lanes, plan)


def fit_checked(key: Array, blueprint: Blueprint, batch: Batch, plan: Plan) -> Fit:
    """Run `fit` on what `read_fit` returned."""
    result = hopefully(Partial(fit_packed, key, blueprint, batch.lanes), plan, has_failed)
    require_possible(result.log_likelihood, result.model, batch)
    return result


def fit(
    key: Array,
    family: Any,
    data: Any,
    num_states: int | None = None,
    *,
    initial: Any = None,
    transition: Any = None,
    final: Any = None,
    num_restarts: int = NUM_RESTARTS,
    max_steps: int = MAX_STEPS,
    tol: float = TOL,
    hard: bool = False,
    freeze: Any = (),
    prior: Any = None,
    **options: Any,
) -> Fit:
    """Fit an HMM to data: draw starts from the data, run EM from all of them at once, and keep the best.

    States come in ascending order of the mean of the first feature, unless labels, a structure or given
    values fix which is which. For `max_steps`, `tol`, `hard`, `freeze` and `prior`, see `fit_em`.

    Args:
        key: A JAX random key.
        family: An emission class, a `Family.spec(...)`, or an instance to start from.
        data: One sequence or many.
        num_states: K. It may be left out if an instance shows it.
        initial: Probabilities [K] to start from, or `jhmm.Stationary()`.
        transition: A structure to learn (`Dense`, the default, or `Switch`), or an instance to start from.
        final: Fixed weights on the last state, [K].
        num_restarts: The number of starts. Time and memory grow with it.
        options: The family's own, such as `num_symbols=` or `tied=`.

    >>> import jax, jhmm
    >>> fit = jhmm.fit(jax.random.key(0), jhmm.emissions.Poisson, [30, 32, 31, 1, 2, 0], num_states=2)
    >>> fit.status, [round(rate) for rate in fit.model.emission.rates.tolist()]
    (Status.CONVERGED, [1, 31])
    """
    options |= {"initial": initial, "transition": transition, "final": final}
    blueprint, batch, plan = read_fit(
        family, data, num_states, num_restarts, max_steps, tol, hard, freeze, prior, **options
    )
    return fit_checked(key, blueprint, batch, plan)
