"""Training by gradients, with optax."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jhmm.data.containers import Batch
from jhmm.engine import Packed, Shards, compiled, for_derivatives, rehearse
from jhmm.learning.coordinates import rebuilt, space_of
from jhmm.learning.crf import require_labels, run_lbfgs
from jhmm.learning.em import assess, fit_prepared
from jhmm.learning.identification import require_distinct_covariates
from jhmm.learning.loop import Evaluation, Iteration, Run, final_status, train
from jhmm.learning.outcome import Fit
from jhmm.learning.setup import (
    MAX_STEPS,
    TOL,
    Plan,
    checked_for_rounding,
    count_observations,
    make_fit,
    read_plan,
    require_observations,
    require_possible,
    total_log_likelihood,
    with_ties_met,
)
from jhmm.models.base import Generative, Model
from jhmm.models.crf import CRF
from jhmm.models.preparation import prepare_training
from jhmm.numerics import limits
from jhmm.parameters.checks import read_count, read_nonnegative, stored
from jhmm.parameters.prior_reading import PriorLike
from jhmm.parameters.priors import Normal
from jhmm.parameters.reading import PathsLike, TiesLike
from jhmm.parameters.rules import Rules, within
from jhmm.parameters.space import Free, log_prior
from jhmm.struct import Struct, static


@compiled
def _loss(
    free: Free, rebuild: Callable[[Free], Model], packed: Packed | Shards, rules: Rules, share: Array, size: Array
) -> Array:
    """Return the loss per observation, from a `share` of the data. It is traced once for all of a line search."""
    model = rebuild(free)
    return -(total_log_likelihood(model, packed) / share + log_prior(model, rules)) / size


class _Descent(Struct):
    """An optimiser at work on the loss per observation. A point is (free, the optimiser's state, the step)."""

    rules: Rules
    tol: Any
    key: Any
    optimizer: Any = static()
    minibatch: tuple[int, int] | None = static()  # how many sequences to draw, and the longest
    num_states: int = static()
    rebuild: Any = None
    size: Any = None  # the number of observations

    def transformation(self) -> Any:
        import optax  # slow to import, and EM does not need it

        return optax.with_extra_args_support(optax.lbfgs(memory_size=20) if self.optimizer is None else self.optimizer)

    def advance(self, packed: Packed | Shards, point: tuple[Free, Any, Array]) -> Iteration:
        import optax

        free, state, count = point
        part, share = for_derivatives(packed, self.num_states, 1) if isinstance(packed, Packed) else packed, 1.0
        if self.minibatch is not None and isinstance(part, Packed):
            (num_chosen, longest), total = self.minibatch, len(part.lengths)
            chosen = jax.random.choice(jax.random.fold_in(self.key, count), total, (num_chosen,), replace=False)
            part, share = part.subset(part.inputs.blanks(), chosen, np.full(num_chosen, longest)), num_chosen / total

        def loss(free: Free) -> Array:
            return _loss(free, self.rebuild, part, self.rules, share, self.size)

        if self.optimizer is None:  # its line search has been here, but a user's optimiser may move elsewhere
            value, grad = optax.value_and_grad_from_state(loss)(free, state=state)
        else:
            value, grad = jax.value_and_grad(loss)(free)
        updates, state = self.transformation().update(grad, state, free, value=value, grad=grad, value_fn=loss)
        level = optax.tree.norm(grad, squared=True) < 100 * jnp.maximum(self.tol, limits().eps * (1 + abs(value)))
        evaluation = Evaluation(-value * self.size, -value * self.size, jnp.array(False), level)
        return Iteration(evaluation, (optax.apply_updates(free, updates), state, count + 1))


@functools.partial(compiled, runs=1)
def _begin(model: Model, packed: Packed | Shards, descent: _Descent) -> tuple[Any, Any]:
    space = space_of(model, descent.rules, packed.some_rows().covariates)
    free = space.origin()
    return Partial(rebuilt, model, space), (free, descent.transformation().init(free), jnp.int32(0))


_call = compiled(operator.call, runs=1)


def _fit_gradient(model: Model, packed: Packed | Shards, plan: Plan, key: Any, optimizer: Any, minibatch: Any) -> Run:
    descent = _Descent(plan.rules, plan.tol, key, optimizer, minibatch, model.view.size)
    size = count_observations(packed)
    rebuild, start = _begin(model, packed, descent)
    advance = Partial(_Descent.advance, descent.replace(rebuild=rebuild, size=size))
    tol = plan.tol if minibatch is None else -np.inf
    run = train(advance, packed, start, size, plan.max_steps, tol, monotone=False, progress=plan.progress)
    return run._replace(point=_call(rebuild, run.point[0]))


@functools.partial(compiled, runs=1)
def _better_start(model: Generative, rough: Fit) -> Generative:
    """Return the model after a few steps of EM, if the first gained over a nat per observation."""
    was_far = rough.history[1] - rough.history[0] > rough.num_observations
    return jax.tree.map(lambda new, old: jnp.where(was_far, new, old), rough.model, model)


def warm_start(model: Generative, batch: Batch | Shards, plan: Plan) -> Generative:
    """Return a start for gradient steps, after some EM on the emission if that is far from the data.

    Gradient steps are in units of the start's scales, so those must be about right. The chain is left alone, as a
    probability that EM pushed to nearly 0 would have no gradient to come back by.
    """
    held = plan.rules.holding(path for path, _ in model.fields() if within(path, model.observed) is None)
    if not all(paths.isdisjoint(held.frozen) for paths in plan.rules.linked_fields()):
        return model
    return _better_start(model, fit_prepared(model, batch, Plan(held, 1.0, min(plan.max_steps, 3), hard=False)))


@functools.partial(compiled, runs=1)
def _to_fit(run: Run, start: Model, first: Evaluation, last: Evaluation, size: Array, plan: Plan) -> Fit:
    run = run._replace(history=run.history.at[0].set(first.objective), status=final_status(run.status, last))
    return make_fit(run, start, last.log_likelihood, size, plan)


def _fit_generative(
    start: Generative, batch: Batch | Shards, plan: Plan, key: Any, optimizer: Any, minibatch: Any
) -> Fit:
    model = start = start.named_after(batch.packed.inputs)
    first = assess(model, batch, plan)
    if optimizer is None and plan.max_steps:
        model = warm_start(model, batch, plan)
    run = _fit_gradient(model, batch.packed, plan, key, optimizer, minibatch)
    last, size = assess(run.point, batch, plan), count_observations(batch.packed)
    return _to_fit(run, start, first, last, size, plan.replace(progress=False))


def _fit_conditional(model: Model, batch: Batch | Shards, plan: Plan, l2: Array | None, *descent: Any) -> Fit:
    """`l2` is given where the trainer for a CRF with that penalty alone applies."""
    require_labels(batch)
    if isinstance(model, CRF) and l2 is not None:
        run = run_lbfgs(model, batch, plan, l2)
        total = run.evaluation.log_likelihood
        require_possible(total, model, batch)
    else:  # a minibatch may never meet an impossible sequence
        require_possible(total_log_likelihood(model, batch.packed), model, batch)
        run = _fit_gradient(model, batch.packed, plan, *descent)
        total = total_log_likelihood(run.point, batch.packed)
    return make_fit(run, model, total, count_observations(batch.packed), plan, batch.packed.inputs)


def _as_prior(l2: Any) -> Normal:
    """Return the prior whose log density is minus `l2` times the sum of squares."""
    penalty = read_nonnegative(l2, "l2", "")
    with np.errstate(divide="ignore"):
        return Normal(0, (2 * penalty) ** -0.5)


def fit_gradient(
    model: Model,
    data: Any,
    optimizer: Any = None,
    *,
    max_steps: int = MAX_STEPS,
    tol: float = TOL,
    freeze: PathsLike = (),
    tie: TiesLike = (),
    prior: PriorLike = None,
    l2: Any = None,
    batch_size: int | None = None,
    key: Array | None = None,
    progress: bool = False,
) -> Fit:
    """Fit a model by gradient ascent on the log-likelihood, starting from the values that it has.

    It trains any model, and is the trainer for a `CRF`. `max_steps`, `tol`, `freeze`, `tie`, `prior` and `progress` are
    as for `fit_em`.

    Args:
        model: The model to start from.
        data: One sequence or many, or the result of `jhmm.shard`.
        optimizer: Any optax optimiser. It minimises the loss per observation over the arrays of `unconstrain`. Pass
            the same object again to reuse compiled code. The default is L-BFGS, after up to three EM steps on the
            emission if the start is so far from the data that the first gains over a nat per observation.
        l2: For a `CRF`, a penalty of `l2` times the sum of the squared weights, as CRFsuite's `c2` is. It is short for
            `prior=priors.Normal(0, (2 * l2) ** -0.5)`.
        batch_size: The number of sequences to draw for each step of a stochastic optimiser such as Adam. `.history`
            then holds noisy estimates, and all `max_steps` are taken.
        key: The JAX random key for those draws.
    """
    batch = prepare_training(model, data, is_start=True)
    if l2 is not None and (isinstance(model, Generative) or prior is not None):
        raise ValueError(f"l2 is a prior on the weights of a CRF. For this {type(model).__name__}, use prior= alone.")
    if isinstance(prior, int | float) and not isinstance(model, Generative):
        raise ValueError("A number is no prior for the weights of a CRF; pass it as l2=, or give a jhmm.priors.Normal.")
    given = prior if l2 is None else _as_prior(l2)
    plan = read_plan(model, freeze=freeze, tie=tie, prior=given, max_steps=max_steps, tol=tol, progress=progress)
    require_observations(batch)
    require_distinct_covariates(model, batch, plan.rules)
    minibatch = None
    if batch_size is not None:
        if optimizer is None or key is None or not isinstance(batch, Batch):
            raise ValueError("batch_size needs a stochastic optimizer such as optax.adam, a key, and unsharded data.")
        minibatch = min(read_count(batch_size, "batch_size"), len(batch)), batch.longest
    model = with_ties_met(model, plan)
    if not isinstance(model, Generative):
        is_plain = optimizer is None and prior is None and not plan.rules.patterns
        penalty = stored(read_nonnegative(0 if l2 is None else l2, "l2", "")) if is_plain else None
        return _fit_conditional(model, batch, plan, penalty, key, optimizer, minibatch)
    if plan.rules.frozen >= dict(model.fields()).keys():
        return checked_for_rounding(fit_prepared(model, batch, plan), batch)
    rehearse(_fit_generative, model, batch, plan.replace(progress=False), key, optimizer, minibatch)
    return checked_for_rounding(_fit_generative(model, batch, plan, key, optimizer, minibatch), batch)
