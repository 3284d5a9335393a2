"""What every trainer does before and after its loop."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.chain.blocks import blocks_to_slots
from jhmm.chain.definition import Chain
from jhmm.chain.filtering import run_filter
from jhmm.chain.queries import compiled
from jhmm.chain.rings import LOG
from jhmm.data.containers import Batch
from jhmm.data.lanes import Lanes, slots_of, to_slots
from jhmm.data.table import unpack
from jhmm.models.base import Model
from jhmm.numerics import is_traced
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


def read_plan(model: Model, freeze: Any, prior: Any, hard: bool = False, max_steps: int = 0, tol: Any = 0.0) -> Plan:
    """Check a trainer's options against the model."""
    rules = Rules(None if prior is None else model.read_prior(prior, "prior"), model.read_frozen(freeze))
    if not is_traced(tol):
        if tol is None or np.ndim(tol) or np.isnan(tol):
            raise ValueError(f"tol is {tol!r}, but must be a number: the least gain per observation.")
        tol = float(tol)
    return Plan(rules, tol, read_count(max_steps, "max_steps", least=0), bool(hard))


def weighted_total(values: Array, lanes: Lanes) -> Array:
    """Sum over sequences [N] by their weights."""
    return values.sum() if lanes.weights is None else jnp.where(lanes.weights == 0, 0, lanes.weights * values).sum()


@jax.jit
def count_observations(lanes: Lanes) -> Array:
    """Return the number of steps at which anything was observed, with sequences counted by their weights."""
    seen = jnp.zeros(lanes.shape, bool)
    for values in jax.tree.leaves(lanes.inputs.observations):
        seen |= ~jnp.isnan(values).all(tuple(range(1, values.ndim - 1)))
    return jnp.sum(seen * lanes.marks().spread(lanes.weights))


def require_observations(batch: Batch) -> None:
    """Refuse concrete data with nothing to learn from."""
    if is_traced(batch):
        empty = batch.longest == 0
    else:
        with jax.ensure_compile_time_eval():
            empty = bool(count_observations(batch.lanes) == 0)
    if empty:
        raise ValueError("There is no data to train on: every sequence is empty, wholly missing or of weight 0.")


@compiled
def _impossible_steps(chain: Chain, lanes: Lanes) -> Array:
    log_normalizers = blocks_to_slots(run_filter(LOG, chain, lanes.unjoined(), "logs").kept[-1])
    return (log_normalizers == -jnp.inf) & to_slots(lanes.marks().spread(lanes.weights) > 0)


def require_possible(log_likelihood: Array, model: Model, batch: Batch) -> None:
    """If a concrete log-likelihood is -inf, raise an error that says where the model rules the data out."""
    if is_traced(log_likelihood) or np.asarray(log_likelihood) != -np.inf:
        return
    table = unpack(batch)
    impossible = np.asarray(_impossible_steps(model, batch.lanes))[
        slots_of(np.asarray(batch.lanes.offsets), table.sizes)
    ]
    place = ("sequence 0, " if batch.single else "") + table.place((int(impossible.argmax()),))
    raise ValueError(
        f"The data are impossible under the model at {place}: no state that can be reached there can emit the "
        "observation, carry its label or, at a last step, end. Training keeps zeros, so start from a model "
        "without them, or leave the sequence out."
    )
