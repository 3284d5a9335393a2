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
from jhmm.data.lanes import Lanes
from jhmm.data.sharding import Shards
from jhmm.learning.conditional import require_labels, run_lbfgs
from jhmm.learning.em import assess, fit_prepared
from jhmm.learning.identification import require_distinct_covariates
from jhmm.learning.loop import Evaluation, Run, climb
from jhmm.learning.outcome import Fit, Status
from jhmm.learning.setup import (
    MAX_STEPS,
    TOL,
    Plan,
    count_observations,
    read_plan,
    require_observations,
    require_possible,
    some_steps,
    total_log_likelihood,
)
from jhmm.models.base import Model, require_model
from jhmm.models.crf import CRF
from jhmm.models.preparation import prepare_training, read_covariates
from jhmm.numerics import in_working_precision, limits
from jhmm.parameters.checks import read_count, read_nonnegative, stored
from jhmm.parameters.constraints import Constraint
from jhmm.struct import Struct, static

Free = dict[str, Array]


def _rebuild(model: Model, constraints: dict[str, Constraint], free: Free) -> Model:
    return model.with_fields({path: constraint.value(free[path]) for path, constraint in constraints.items()})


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
    model, frozen = in_working_precision(model), model.read_frozen(freeze)
    constraints = {path: constraint for path, constraint in model.constraints().items() if path not in frozen}
    if covariates is not None:
        covariates = jax.tree.map(to_float, read_covariates(model, covariates))
        constraints = {path: constraint.for_covariates(covariates) for path, constraint in constraints.items()}
    free = {path: jnp.zeros(constraint.shape()) for path, constraint in constraints.items()}
    return free, Partial(_rebuild, model, constraints)


class _Descent(Struct):
    """An optimiser at work on the loss per observation. A point is (free, the optimiser's state, the step)."""

    lanes: Any
    prior: Any
    tol: Any
    key: Any
    optimizer: Any = static()
    minibatch: tuple[int, int] | None = static()  # how many sequences to draw, and the longest
    rebuild: Any = None
    size: Any = None  # the number of observations

    def transformation(self) -> Any:
        import optax  # slow to import, and EM does not need it

        return optax.with_extra_args_support(optax.lbfgs(memory_size=20) if self.optimizer is None else self.optimizer)

    def advance(self, point: tuple[Free, Any, Array]) -> tuple[Evaluation, Any]:
        import optax

        free, state, count = point
        part, share = self.lanes, 1.0
        if self.minibatch is not None:
            (num_chosen, longest), total = self.minibatch, len(part.lengths)
            chosen = jax.random.choice(jax.random.fold_in(self.key, count), total, (num_chosen,), replace=False)
            part, share = part.subset(part.inputs.blanks(), chosen, np.full(num_chosen, longest)), num_chosen / total

        def loss(free: Free) -> Array:
            model = self.rebuild(free)
            return -(total_log_likelihood(model, part) / share + model.log_prior(self.prior)) / self.size

        if self.optimizer is None:  # its line search has been here, but a user's optimiser may move elsewhere
            value, grad = optax.value_and_grad_from_state(loss)(free, state=state)
        else:
            value, grad = jax.value_and_grad(loss)(free)
        updates, state = self.transformation().update(grad, state, free, value=value, grad=grad, value_fn=loss)
        level = optax.tree.norm(grad, squared=True) < 100 * jnp.maximum(self.tol, limits().eps * (1 + abs(value)))
        evaluation = Evaluation(-value * self.size, -value * self.size, jnp.array(False), level)
        return evaluation, (optax.apply_updates(free, updates), state, count + 1)


@functools.partial(jax.jit, static_argnums=2)
def _set_out(model: Model, descent: _Descent, frozen: frozenset[str]) -> tuple[Any, Array, Any]:
    lanes = descent.lanes
    own = lanes if isinstance(lanes, Lanes) else jax.tree.map(lambda values: values[0], lanes.stacked)
    free, rebuild = unconstrain(model, frozen, some_steps(own).covariates)
    return rebuild, count_observations(lanes), (free, descent.transformation().init(free), jnp.int32(0))


_call = jax.jit(operator.call)


def _fit_gradient(model: Model, lanes: Any, plan: Plan, key: Any, optimizer: Any, minibatch: Any) -> Run:
    descent = _Descent(lanes, in_working_precision(plan.rules.prior), plan.tol, key, optimizer, minibatch)
    rebuild, size, start = _set_out(model, descent, plan.rules.frozen)
    advance, tol = (
        Partial(_Descent.advance, descent.replace(rebuild=rebuild, size=size)),
        plan.tol if minibatch is None else -np.inf,
    )
    run = climb(advance, start, plan.max_steps, tol, size, monotone=False, progress=plan.progress)
    return run._replace(point=_call(rebuild, run.point[0]))


def _fit_crf(model: CRF, batch: Batch | Shards, plan: Plan, key: Any, optimizer: Any, minibatch: Any) -> Fit:
    require_labels(batch)
    if optimizer is None:
        run = run_lbfgs(model, batch, plan)
        total = run.evaluation.log_likelihood
        require_possible(total, model, batch)
    else:  # a minibatch may never meet an impossible sequence
        require_possible(total_log_likelihood(model, batch.lanes), model, batch)
        run = _fit_gradient(model, batch.lanes, plan, key, optimizer, minibatch)
        total = total_log_likelihood(run.point, batch.lanes)
    return Fit(
        run.point.named_after(batch.lanes.inputs),
        total,
        run.history,
        run.num_steps,
        run.status,
        count_observations(batch.lanes),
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
    batch = prepare_training(model, data)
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
    if plan.rules.frozen == model.constraints().keys():
        return fit_prepared(model, batch, plan)

    # Gradients move in units of the start's scales. Where those are far from the data's, EM mends them first.
    # It leaves the chain alone, as a probability pushed to nearly 0 would have no gradient to come back by.
    first = assess(model, batch, plan).objective
    model, size = model.named_after(batch.lanes.inputs), count_observations(batch.lanes)
    if optimizer is None and plan.max_steps:
        held = plan.rules.frozen | {path for path in model.constraints() if not path.startswith(model.learned[-1])}
        rough = fit_prepared(
            model, batch, Plan(plan.rules.replace(frozen=held), 1.0, min(plan.max_steps, 3), hard=False)
        )
        model = jax.tree.map(lambda new, old: jnp.where(rough.history[1] - first > size, new, old), rough.model, model)
    run = _fit_gradient(model, batch.lanes, plan, key, optimizer, minibatch)
    last = assess(run.point, batch, plan)
    status = jnp.where(last.collapsed, jnp.maximum(Status.COLLAPSED.value, run.status), run.status)
    return Fit(run.point, last.log_likelihood, run.history.at[0].set(first), run.num_steps, status, size)
