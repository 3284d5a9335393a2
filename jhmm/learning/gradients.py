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

from jhmm.data.arrays import to_float
from jhmm.data.containers import Batch
from jhmm.engine import Packed, Shards, compiled, for_derivatives, rehearse
from jhmm.learning.crf import require_labels, run_lbfgs
from jhmm.learning.em import assess, fit_prepared
from jhmm.learning.identification import require_distinct_covariates
from jhmm.learning.loop import Evaluation, Run, train
from jhmm.learning.outcome import Fit, Status
from jhmm.learning.setup import (
    MAX_STEPS,
    TOL,
    Plan,
    count_observations,
    judged_by_precision,
    read_plan,
    require_observations,
    require_possible,
    total_log_likelihood,
)
from jhmm.models.base import Model, require_model
from jhmm.models.crf import CRF
from jhmm.models.preparation import prepare_training, read_covariates
from jhmm.numerics import limits
from jhmm.parameters.checks import read_count, read_nonnegative, stored
from jhmm.parameters.constraints import Constraint
from jhmm.struct import Struct, Tree, static

Free = dict[str, Array]


def _in_working_precision(leaf: Array) -> Array:
    return leaf.astype(float) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf


def _rebuild(model: Model, constraints: dict[str, Constraint], free: Free) -> Model:
    return model.with_fields({path: constraint.value(free[path]) for path, constraint in constraints.items()})


def free_constraints(model: Model, frozen: frozenset[str], covariates: Tree) -> dict[str, Constraint]:
    """Return the constraints of the fields that are not frozen, in units that suit any rows of covariates."""
    constraints = {path: constraint for path, constraint in model.constraints().items() if path not in frozen}
    if covariates is None:
        return constraints
    covariates = jax.tree.map(to_float, read_covariates(model, covariates))
    return {path: constraint.for_covariates(covariates) for path, constraint in constraints.items()}


def unconstrain(model: Model, freeze: Any = (), covariates: Any = None) -> tuple[Free, Callable[[Free], Any]]:
    """Return `(free, rebuild)`: unconstrained arrays for any optimiser, by field name, and the way back to a model.

    `free` measures the change from `model`, so it starts at zero and belongs with its own `rebuild`. Its units
    do not depend on the scale of the observations, nor on that of the `covariates` if you pass some rows of
    those. Zeros, ties and frozen fields are kept by `rebuild`.

    >>> import jax, jhmm
    >>> free, rebuild = jhmm.unconstrain(jhmm.HMM([1], [[1]], jhmm.emissions.Poisson([2])))
    >>> slope = jax.grad(lambda free: jhmm.log_likelihood(rebuild(free), [5]))(free)
    >>> print(f"{slope['emission.rates'][0]:.3f}")
    3.000
    """
    require_model(model)
    model = jax.tree.map(_in_working_precision, model)
    constraints = free_constraints(model, model.read_frozen(freeze), covariates)
    free = {path: jnp.zeros(constraint.shape()) for path, constraint in constraints.items()}
    return free, Partial(_rebuild, model, constraints)


@compiled
def _loss(
    free: Free, rebuild: Callable[[Free], Model], packed: Packed | Shards, prior: Tree, share: Array, size: Array
) -> Array:
    """Return the loss per observation, from a `share` of the data. It is traced once for all of a line search."""
    model = rebuild(free)
    return -(total_log_likelihood(model, packed) / share + model.log_prior(prior)) / size


class _Descent(Struct):
    """An optimiser at work on the loss per observation. A point is (free, the optimiser's state, the step)."""

    prior: Any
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

    def advance(self, packed: Packed | Shards, point: tuple[Free, Any, Array]) -> tuple[Evaluation, Any]:
        import optax

        free, state, count = point
        part, share = for_derivatives(packed, self.num_states, 1) if isinstance(packed, Packed) else packed, 1.0
        if self.minibatch is not None and isinstance(part, Packed):
            (num_chosen, longest), total = self.minibatch, len(part.lengths)
            chosen = jax.random.choice(jax.random.fold_in(self.key, count), total, (num_chosen,), replace=False)
            part, share = part.subset(part.inputs.blanks(), chosen, np.full(num_chosen, longest)), num_chosen / total

        def loss(free: Free) -> Array:
            return _loss(free, self.rebuild, part, self.prior, share, self.size)

        if self.optimizer is None:  # its line search has been here, but a user's optimiser may move elsewhere
            value, grad = optax.value_and_grad_from_state(loss)(free, state=state)
        else:
            value, grad = jax.value_and_grad(loss)(free)
        updates, state = self.transformation().update(grad, state, free, value=value, grad=grad, value_fn=loss)
        level = optax.tree.norm(grad, squared=True) < 100 * jnp.maximum(self.tol, limits().eps * (1 + abs(value)))
        evaluation = Evaluation(-value * self.size, -value * self.size, jnp.array(False), level)
        return evaluation, (optax.apply_updates(free, updates), state, count + 1)


@functools.partial(compiled, runs=1)
def _set_out(model: Model, packed: Packed | Shards, descent: _Descent, *, frozen: frozenset[str]) -> tuple[Any, Any]:
    free, rebuild = unconstrain(model, frozen, packed.some_rows().covariates)
    return rebuild, (free, descent.transformation().init(free), jnp.int32(0))


_call = compiled(operator.call, runs=1)


def _fit_gradient(model: Model, packed: Packed | Shards, plan: Plan, key: Any, optimizer: Any, minibatch: Any) -> Run:
    descent, size = (
        _Descent(plan.rules.prior, plan.tol, key, optimizer, minibatch, model.view.size),
        count_observations(packed),
    )
    rebuild, start = _set_out(model, packed, descent, frozen=plan.rules.frozen)
    advance = Partial(_Descent.advance, descent.replace(rebuild=rebuild, size=size))
    tol = plan.tol if minibatch is None else -np.inf
    run = train(advance, packed, start, size, plan.max_steps, tol, monotone=False, progress=plan.progress)
    return run._replace(point=_call(rebuild, run.point[0]))


@functools.partial(compiled, runs=1)
def _better_start(model: Model, rough: Fit) -> Model:
    """Return the model after a few steps of EM, if the first gained over a nat per observation."""
    was_far = rough.history[1] - rough.history[0] > rough.num_observations
    return jax.tree.map(lambda new, old: jnp.where(was_far, new, old), rough.model, model)


@functools.partial(compiled, runs=1)
def _to_fit(run: Run, first: Evaluation, last: Evaluation, size: Array) -> Fit:
    status = jnp.where(last.collapsed, jnp.maximum(Status.COLLAPSED.value, run.status), run.status)
    return Fit(run.point, last.log_likelihood, run.history.at[0].set(first.objective), run.num_steps, status, size)


def _fit_generative(model: Model, batch: Batch | Shards, plan: Plan, key: Any, optimizer: Any, minibatch: Any) -> Fit:
    model = model.named_after(batch.packed.inputs)
    first = assess(model, batch, plan)
    if optimizer is None and plan.max_steps:
        # Gradients move in units of the start's scales. Where those are far from the data's, EM mends them first.
        # It leaves the chain alone, as a probability pushed to nearly 0 would have no gradient to come back by.
        held = plan.rules.frozen | {path for path in model.free_shapes() if not path.startswith(model.learned[-1])}
        few_steps = Plan(plan.rules.replace(frozen=held), 1.0, min(plan.max_steps, 3), hard=False)
        model = _better_start(model, fit_prepared(model, batch, few_steps))
    run = _fit_gradient(model, batch.packed, plan, key, optimizer, minibatch)
    return _to_fit(run, first, assess(run.point, batch, plan), count_observations(batch.packed))


def _fit_crf(model: CRF, batch: Batch | Shards, plan: Plan, key: Any, optimizer: Any, minibatch: Any) -> Fit:
    require_labels(batch)
    if optimizer is None:
        run = run_lbfgs(model, batch, plan)
        total = run.evaluation.log_likelihood
        require_possible(total, model, batch)
    else:  # a minibatch may never meet an impossible sequence
        require_possible(total_log_likelihood(model, batch.packed), model, batch)
        run = _fit_gradient(model, batch.packed, plan, key, optimizer, minibatch)
        total = total_log_likelihood(run.point, batch.packed)
    return Fit(
        run.point.named_after(batch.packed.inputs),
        total,
        run.history,
        run.num_steps,
        run.status,
        count_observations(batch.packed),
    )


def fit_gradient(
    model: Model,
    data: Any,
    optimizer: Any = None,
    *,
    max_steps: int = MAX_STEPS,
    tol: float = TOL,
    freeze: Any = (),
    prior: Any = None,
    l2: Any = None,
    batch_size: int | None = None,
    key: Array | None = None,
    progress: bool = False,
) -> Fit:
    """Maximise the likelihood from a given model by its gradient. Other options are as for `fit_em`.

    Args:
        optimizer: Any optax optimiser; L-BFGS by default. It sees the loss per observation, over the arrays
            of `unconstrain`. Pass the same object again to reuse compiled code. If an EM step on the emission
            would gain over a nat per observation, the default's first step begins with up to three of those.
        l2: For a `CRF`, in place of a prior: the objective is the log-likelihood minus `l2` times the sum of the
            squared weights, as with CRFsuite's `c2`.
        batch_size: For a stochastic optimiser, how many sequences to draw for each step. `.history` then
            holds noisy estimates, and all `max_steps` are taken.
        key: The random key for those draws.
    """
    batch = prepare_training(model, data, is_start=True)
    plan = read_plan(model, freeze, prior, False, max_steps, tol, progress)
    require_observations(batch)
    require_distinct_covariates(model, batch, plan.rules.frozen)
    minibatch = None
    if batch_size is not None:
        if optimizer is None or key is None or not isinstance(batch, Batch):
            raise ValueError("batch_size needs a stochastic optimizer such as optax.adam, a key, and unsharded data.")
        minibatch = min(read_count(batch_size, "batch_size"), len(batch)), batch.longest
    if isinstance(model, CRF):
        rules = plan.rules.replace(prior=stored(read_nonnegative(0 if l2 is None else l2, "l2", "")))
        return _fit_crf(model, batch, plan.replace(rules=rules), key, optimizer, minibatch)
    if l2 is not None:
        raise ValueError(f"l2 is a penalty on the weights of a CRF; for a {type(model).__name__}, use prior=.")
    if plan.rules.frozen == model.free_shapes().keys():
        return judged_by_precision(fit_prepared(model, batch, plan), batch)
    rehearse(_fit_generative, model, batch, plan.replace(progress=False), key, optimizer, minibatch)
    return judged_by_precision(_fit_generative(model, batch, plan, key, optimizer, minibatch), batch)
