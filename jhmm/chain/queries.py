"""Queries on anything that can be made into a chain: a compiled pass, then results in the caller's shape."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jhmm.chain.beta import run_beta
from jhmm.chain.blocks import blocks_to_slots
from jhmm.chain.definition import Chain
from jhmm.chain.exact import exactly
from jhmm.chain.filtering import Filter
from jhmm.chain.operators import Matrix, Operator
from jhmm.chain.partition import log_partitions
from jhmm.chain.paths import best_path
from jhmm.chain.results import Backward, Deferred, Filtered, Path, Smoothed
from jhmm.chain.smoothing import expectations, pairs
from jhmm.data.containers import Batch
from jhmm.data.lanes import Lanes, to_slots
from jhmm.memory import require_room
from jhmm.numerics import in_working_precision


class Source(Protocol):
    """A pytree, such as a model, that says how it is a chain."""

    def chain(self) -> Chain: ...


def compiled(run: Callable[..., Any], static_argnums: int | None = None) -> Callable[..., Any]:
    """Compile `run(chain, lanes, ...)` into a function of a source, once for each shape."""

    @functools.wraps(run)
    def from_source(source: Source, lanes: Lanes, *args: Any) -> Any:
        source, lanes = in_working_precision((source, lanes))
        return run(source.chain(), lanes, *args)

    return jax.jit(from_source, static_argnums=static_argnums)


_log_partitions = compiled(log_partitions)


def log_partition(source: Source, batch: Batch) -> Array:
    return batch.per_sequence(_log_partitions(source, batch.lanes))


def _filtered(filter_: Filter, chain: Chain, lanes: Lanes) -> tuple[list[Array], Array]:
    log_predicted, log_filtered, normalizers = blocks_to_slots(filter_.kept)
    real = to_slots(lanes.marks().real)
    per_state = [jnp.where(real[:, None], x, 0) for x in (jnp.exp(log_filtered), log_filtered, jnp.exp(log_predicted))]
    return [*per_state, normalizers], filter_.log_partitions


@compiled
def filter_slots(chain: Chain, lanes: Lanes) -> tuple[list[Array], Array]:
    """Return the per-step fields of `Filtered` in slot order, and each sequence's log-likelihood."""
    require_room((3, lanes.num_slots, chain.num_states), "The filtered and predicted distributions")
    return exactly(_filtered, "logs", chain.replace(log_final=None), lanes)


def forward(source: Source, batch: Batch) -> Filtered:
    per_step, totals = filter_slots(source, batch.lanes)
    filtered, log_filtered, predicted, normalizers = map(batch.per_step, per_step)
    return Filtered(filtered, log_filtered, predicted, normalizers, batch.per_sequence(totals))


@compiled
def log_normalizers(chain: Chain, lanes: Lanes) -> Array:
    """Return log p(x_t | the past), in slot order."""
    return exactly(lambda filter_, *_: blocks_to_slots(filter_.kept[0]), "normalizers", chain, lanes)


_backward = compiled(run_beta)


def backward(source: Source, batch: Batch) -> Backward:
    return Backward(*map(batch.per_step, _backward(source, batch.lanes)))


@jax.jit
def _counts_as_matrix(chain: Chain, lanes: Lanes, counts: Any) -> Array:
    operator: Operator = chain.transition
    matrix = operator.expand(counts)
    if matrix is None:
        return expectations(chain.replace(transition=Matrix(operator.log_matrices(None)[..., 0])), lanes).transition
    return matrix


@compiled
def _smooth(chain: Chain, lanes: Lanes) -> tuple[Array, Array, Array | Deferred]:
    require_room((lanes.num_slots, chain.num_states), "The marginals")
    expected = expectations(chain, lanes)
    counts = expected.transition
    if not chain.transition.is_dense:
        counts = Deferred(Partial(_counts_as_matrix, chain, lanes, counts), jnp.zeros(()))
    return expected.marginals, expected.log_partitions, counts


def smooth(source: Source, batch: Batch) -> Smoothed:
    marginals, totals, counts = _smooth(source, batch.lanes)
    return Smoothed(batch.per_step(marginals), batch.per_sequence(totals), counts)


_pair_marginals = compiled(pairs)


def pair_marginals(source: Source, batch: Batch) -> Any:
    return batch.per_step(_pair_marginals(source, batch.lanes), skip=1)


_viterbi = compiled(best_path)


def viterbi(source: Source, batch: Batch) -> Path:
    states, log_probs = _viterbi(source, batch.lanes)
    return Path(batch.per_step(states), batch.per_sequence(log_probs))
