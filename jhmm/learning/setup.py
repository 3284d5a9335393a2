"""What every trainer does before and after its loop."""

import dataclasses
import functools
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array

from jhmm.data.containers import Batch, Steps, is_small, observations_per_sequence
from jhmm.data.originals import originals
from jhmm.data.shards import local_parts
from jhmm.engine import Packed, Shards, compiled, is_outermost, log_normalizers, summed
from jhmm.inference.queries import log_probs
from jhmm.learning.loop import Run
from jhmm.learning.outcome import Fit, Status
from jhmm.models.base import Generative, Model
from jhmm.models.rounding import require_fine_precision
from jhmm.numerics import is_traced, namespace, to_device
from jhmm.parameters.checks import read_count
from jhmm.parameters.prior_reading import PriorLike
from jhmm.parameters.reading import Paths, PathsLike, Ties, TiesLike, read_paths, read_rules, read_ties
from jhmm.parameters.rules import Rules
from jhmm.parameters.space import conformed
from jhmm.struct import Struct, static

M = TypeVar("M", bound=Model)

EM_OPTIONS = ("max_steps", "tol", "hard", "freeze", "tie", "prior", "progress")
PLAIN_STEPS = 20
MAX_STEPS = 1000
TOL = 1e-8


class Plan(Struct):
    """A trainer's options, checked."""

    rules: Rules
    tol: Any
    max_steps: int = static()
    hard: bool = static()
    progress: bool = static(default=False)
    num_restarts: int | None = static(default=1)
    freeze: Paths = static(default=())  # as the user named them
    tie: Ties = static(default=())
    plain_steps: int | None = None  # before EM is accelerated, if it is


def read_plan(
    model: Model,
    *,
    freeze: PathsLike = (),
    tie: TiesLike = (),
    prior: PriorLike = None,
    hard: bool = False,
    max_steps: int = MAX_STEPS,
    tol: Any = TOL,
    progress: bool = False,
    accelerate: bool = True,
    num_restarts: int | None = 1,
) -> Plan:
    """Check a trainer's options against the model."""
    freeze, tie = read_paths(freeze, "freeze"), read_ties(tie)
    rules = read_rules(model, freeze, tie, prior, model.observed if isinstance(model, Generative) else "")
    if not is_traced(tol):
        if tol is None or np.ndim(tol) or np.isnan(tol):
            raise ValueError(f"tol is {tol!r}, but must be a number: the least gain per observation.")
        tol = float(tol)
    max_steps = read_count(max_steps, "max_steps", least=0)
    num_restarts = None if num_restarts is None else read_count(num_restarts, "num_restarts")
    is_accelerated = accelerate and not hard and (is_traced(tol) or tol > 0)
    plain_steps = PLAIN_STEPS if is_accelerated else None
    return Plan(rules, tol, max_steps, bool(hard), bool(progress), num_restarts, freeze, tie, plain_steps)


_conformed = compiled(conformed, runs=1)


def with_ties_met(model: M, plan: Plan) -> M:
    """Return the model to start from: tied entries that differ take their mean."""
    return _conformed(model, plan.rules) if plan.tie else model


def make_fit(run: Run, start: Model, total: Array, size: Array, plan: Plan, inputs: Steps | None = None) -> Fit:
    """Return the result of a run whose points are models. `inputs` give it the names of columns."""
    model, before, zeros = run.point, dict(start.fields()), {}
    for path, field in model.fields():
        if field.declared.name in ("nonnegative", "probability", "distribution"):
            old, new = (namespace(value).asarray(value) for value in (before[path].value, field.value))
            on_boundary = (old == 0) | ((old == 1) & (field.declared.name == "probability"))
            zeros[path] = to_device(namespace(old, new).logical_and(on_boundary, new == old))
    model = model if inputs is None else model.named_after(inputs)
    options = plan.freeze, plan.tie, plan.rules.priors or None
    return Fit(model, total, run.history, run.num_steps, run.status, size, *options, zeros)


@compiled
def total_log_likelihood(model: Model, packed: Packed | Shards) -> Array:
    """Return the log-likelihood of packed data, with sequences counted by their weights."""
    return summed(lambda packed, model: packed.weighted_total(log_probs(model, packed)), packed, model)


def _count(packed: Packed) -> Array:
    return packed.weighted_total(observations_per_sequence(packed))


@functools.partial(compiled, runs=1)
def _compiled_count(packed: Packed | Shards, *, stacked: bool) -> Array:
    return summed(jax.vmap(_count) if stacked else _count, packed)


def count_observations(packed: Packed | Shards, stacked: bool = False) -> Array:
    """Return the number of steps at which anything was observed, with sequences counted by their weights."""
    if isinstance(packed, Packed) and is_small(packed) and not stacked:
        return to_device(_count(packed.on_host()))
    return _compiled_count(packed, stacked=stacked)


@functools.partial(compiled, runs=1)
def _log_normalizers(model: Model, packed: Packed) -> Array:
    return log_normalizers(model.chain(packed.inputs), packed)


def require_unbroken_runs(data: Batch | Shards) -> None:
    """Refuse concrete data in which gaps would keep an autoregression from most of what was observed."""
    if not isinstance(data, Batch) or data.packed.inputs.scored is None or not is_outermost():
        return
    packed = data.packed.on_host()
    observed = observations_per_sequence(packed.replace(inputs=packed.inputs.replace(scored=None)))
    order = max(lags.shape[1] for lags in jax.tree.leaves(packed.inputs.lags))
    scored = count_observations(packed).item()
    if scored < 0.5 * (usable := packed.weighted_total(np.maximum(np.asarray(observed) - order, 0))):
        raise ValueError(
            f"An autoregression scores a step only if the {order} before it have no gap, which leaves {scored:.0f} of "
            f"{usable:.0f}. Give a feature that is often missing a channel of its own, in a dict of families."
        )


def require_observations(data: Batch | Shards) -> None:
    """Refuse concrete data with nothing to learn from."""
    require_unbroken_runs(data)
    count = count_observations(data.packed)
    if not is_traced(count) and count.item() == 0:
        raise ValueError("There is no data to train on: all of it is empty, missing or of weight 0.")


def checked_for_rounding(fit: Fit, data: Batch | Shards) -> Fit:
    """Return the fit. Refuse a concrete one with states so narrow that the rounding of the data has changed them."""
    if not is_traced(fit.status):
        collapsed = fit.status == Status.COLLAPSED or not np.isfinite(fit.log_likelihood)
        require_fine_precision(fit.model.observer, originals.get(data), collapsed)
    return fit


def require_possible(log_likelihood: Array, model: Model, data: Batch | Shards) -> None:
    """If a concrete log-likelihood is -inf, raise an error that says where the model rules the data out."""
    if is_traced(log_likelihood) or np.asarray(log_likelihood) != -np.inf:
        return
    place = "a sequence that another process holds"
    for packed, make_table in local_parts(data):
        table = dataclasses.replace(make_table(), single=False)
        normalizers = np.asarray(_log_normalizers(jax.device_get(model), packed))
        impossible = normalizers[packed.real_rows()] == -np.inf
        if table.weights is not None:
            impossible &= np.repeat(np.asarray(table.weights) > 0, table.sizes)
        if impossible.any():
            place = table.place((int(impossible.argmax()),))
    raise ValueError(
        f"The data are impossible under the model at {place}: no state that can be reached there can emit the "
        "observation, carry its label or, at a last step, end. Training keeps zeros, so start from a model "
        "without them, or leave the sequence out."
    )
