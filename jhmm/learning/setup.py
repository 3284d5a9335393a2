"""What every trainer does before and after its loop."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jhmm.chain.partition import log_probs
from jhmm.chain.queries import log_normalizers
from jhmm.data.containers import Batch, Steps, observations_per_sequence
from jhmm.data.lanes import Lanes, slots_of, to_slots
from jhmm.data.sharding import Shards, local_parts, summed
from jhmm.models.base import Model
from jhmm.numerics import in_working_precision, is_traced
from jhmm.parameters.checks import read_count
from jhmm.parameters.part import Rules
from jhmm.struct import Struct, static

MAX_STEPS = 1000
TOL = 1e-8


class Plan(Struct):
    """A trainer's options, checked."""

    rules: Rules
    tol: Any
    max_steps: int = static()
    hard: bool = static()
    progress: bool = static(default=False)
    num_restarts: int = static(default=1)
    hopeful: bool = static(default=False)  # leave out log space, and fail where it would be needed


def read_plan(
    model: Model,
    freeze: Any,
    prior: Any,
    hard: bool = False,
    max_steps: int = 0,
    tol: Any = 0.0,
    progress: bool = False,
) -> Plan:
    """Check a trainer's options against the model."""
    rules = Rules(None if prior is None else model.read_prior(prior, "prior"), model.read_frozen(freeze))
    if not is_traced(tol):
        if tol is None or np.ndim(tol) or np.isnan(tol):
            raise ValueError(f"tol is {tol!r}, but must be a number: the least gain per observation.")
        tol = float(tol)
    return Plan(rules, tol, read_count(max_steps, "max_steps", least=0), bool(hard), bool(progress))


def hopefully(run: Partial, plan: Plan, failed: Callable[[Any], Any]) -> Any:
    """Return `run(plan)`. Log space is half of the compiling and seldom needed, so concrete calls first try without."""
    if not is_traced(run, plan):
        result = run(plan.replace(hopeful=True))
        if not is_traced(result) and not np.any(failed(result)):
            return result
    return run(plan)


def weighted_total(values: Array, lanes: Lanes) -> Array:
    """Sum over sequences [N] by their weights."""
    return values.sum() if lanes.weights is None else jnp.where(lanes.weights == 0, 0, lanes.weights * values).sum()


@jax.jit
def total_log_likelihood(model: Model, lanes: Lanes | Shards) -> Array:
    """Return the log-likelihood of packed data, with sequences counted by their weights."""
    model, lanes = in_working_precision((model, lanes))
    return summed(lambda lanes, model: weighted_total(log_probs(model.chain(lanes.inputs), lanes), lanes), lanes, model)


@jax.jit
def count_observations(lanes: Lanes | Shards) -> Array:
    """Return the number of steps at which anything was observed, with sequences counted by their weights."""
    return summed(lambda lanes: weighted_total(observations_per_sequence(lanes), lanes), lanes)


def some_steps(lanes: Lanes) -> Steps:
    """Return a few thousand rows, from all over the data."""
    return jax.tree.map(lambda values: to_slots(values[:: 1 + lanes.num_slots // 4096]), lanes.inputs)


def require_unbroken_runs(data: Batch | Shards) -> None:
    """Refuse concrete data in which gaps would keep an autoregression from most of what was observed."""
    if (
        not isinstance(data, Batch)
        or data.lanes.inputs.scored is None
        or is_traced(count := count_observations(data.lanes))
    ):
        return
    lanes, scored = data.lanes, count.item()
    order = max(lags.shape[1] for lags in jax.tree.leaves(lanes.inputs.lags))
    observed = observations_per_sequence(lanes.replace(inputs=lanes.inputs.replace(scored=None)))
    if scored < 0.5 * (usable := weighted_total(jnp.maximum(observed - order, 0), lanes).item()):
        raise ValueError(
            f"An autoregression scores a step only if the {order} before it have no gap, which leaves {scored:.0f} of "
            f"{usable:.0f}. Give a feature that is often missing a channel of its own, in a dict of families."
        )


def require_observations(data: Batch | Shards) -> None:
    """Refuse concrete data with nothing to learn from."""
    require_unbroken_runs(data)
    count = count_observations(data.lanes)
    if not is_traced(count) and count.item() == 0:
        raise ValueError("There is no data to train on: all of it is empty, missing or of weight 0.")


def require_possible(log_likelihood: Array, model: Model, data: Batch | Shards) -> None:
    """If a concrete log-likelihood is -inf, raise an error that says where the model rules the data out."""
    if is_traced(log_likelihood) or np.asarray(log_likelihood) != -np.inf:
        return
    place = "a sequence that another process holds"
    for lanes, make_table in local_parts(data):
        table = dataclasses.replace(make_table(), single=False)
        normalizers = np.asarray(log_normalizers(jax.device_get(model), lanes))
        impossible = normalizers[slots_of(np.asarray(lanes.offsets), table.sizes)] == -np.inf
        if table.weights is not None:
            impossible &= np.repeat(np.asarray(table.weights) > 0, table.sizes)
        if impossible.any():
            place = table.place((int(impossible.argmax()),))
    raise ValueError(
        f"The data are impossible under the model at {place}: no state that can be reached there can emit the "
        "observation, carry its label or, at a last step, end. Training keeps zeros, so start from a model "
        "without them, or leave the sequence out."
    )
