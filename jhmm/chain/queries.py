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
from jhmm.chain.operators import Matrix
from jhmm.chain.partition import log_probs, to_log_probs
from jhmm.chain.paths import best_path
from jhmm.chain.results import Backward, Deferred, Filtered, Path, Smoothed
from jhmm.chain.rings import LOG
from jhmm.chain.smoothing import marginals, pairs
from jhmm.data.containers import Batch
from jhmm.data.lanes import Lanes, to_slots
from jhmm.memory import require_room
from jhmm.numerics import in_working_precision


class Source(Protocol):
    """A pytree, such as a model, that says how it is a chain."""

    def chain(self, inputs: Any) -> Chain: ...


def compiled(run: Callable[..., Any], static_argnums: int | None = None) -> Callable[..., Any]:
    """Compile `run(chain, lanes, ...)` into a function of a source, once for each shape."""

    @functools.wraps(run)
    def from_source(source: Source, lanes: Lanes, *args: Any) -> Any:
        source, lanes = in_working_precision((source, lanes))
        return run(source.chain(lanes.inputs), lanes, *args)

    return jax.jit(from_source, static_argnums=static_argnums)


_log_probs = compiled(log_probs)


def log_partition(source: Source, batch: Batch) -> Array:
    return batch.per_sequence(_log_probs(source, batch.lanes))


def require_generative(chain: Chain) -> None:
    """Refuse to predict observations from a chain that is conditional on all of them."""
    if chain.conditional:
        raise ValueError("This model is conditional on whole sequences, so it cannot filter or predict; use smooth.")


def filter_slots(chain: Chain, lanes: Lanes) -> tuple[Array, Array, Array, Array]:
    """Return the log predicted and filtered inner states and the log normalisers, in slot order, and their totals."""
    require_generative(chain)
    require_room((3, lanes.num_slots, chain.num_states), "The filtered and predicted distributions")

    def finish(filter_: Filter, *_: Any) -> Any:
        return *blocks_to_slots(filter_.kept), filter_.log_partitions

    return exactly(finish, "logs", chain.replace(log_final=None), lanes)


def shown_slots(chain: Chain, lanes: Lanes, log_values: Array, observed: bool = True, logs: bool = False) -> Any:
    """Return log distributions over inner states, in slot order, as those of the shown ones, with 0 on padding."""
    if not chain.view.is_plain:
        inputs = jax.tree.map(to_slots, lanes.inputs)
        log_values = chain.view.marginals(log_values, inputs if observed else inputs.unobserved(), LOG)
    real = to_slots(lanes.marks().real)[:, None]
    return jax.tree.map(lambda values: jnp.where(real, values if logs else jnp.exp(values), 0), log_values)


def filtered_fields(chain: Chain, lanes: Lanes, log_predicted: Array, log_filtered: Array) -> list[Any]:
    """Return the first three fields of `Filtered`, in slot order."""
    shown = functools.partial(shown_slots, chain, lanes)
    return [shown(log_filtered), shown(log_filtered, logs=True), shown(log_predicted, observed=False)]


@compiled
def _forward(chain: Chain, lanes: Lanes) -> tuple[list[Any], Array]:
    log_predicted, log_filtered, normalizers, totals = filter_slots(chain, lanes)
    return [*filtered_fields(chain, lanes, log_predicted, log_filtered), normalizers], totals


def forward(source: Source, batch: Batch) -> Filtered:
    per_step, totals = _forward(source, batch.lanes)
    filtered, log_filtered, predicted, normalizers = batch.per_step(per_step)
    return Filtered(filtered, log_filtered, predicted, normalizers, batch.per_sequence(totals))


@compiled
def log_normalizers(chain: Chain, lanes: Lanes) -> Array:
    """Return log p(x_t | the past), in slot order."""
    return exactly(lambda filter_, *_: blocks_to_slots(filter_.kept[0]), "normalizers", chain, lanes)


_backward = compiled(run_beta)


def backward(source: Source, batch: Batch) -> Backward:
    return Backward(*batch.per_step(_backward(source, batch.lanes)))


@jax.jit
def _shown_counts(chain: Chain, lanes: Lanes, counts: Any) -> Any:
    if (matrices := chain.transition.expand(counts)) is not None:
        return matrices
    if chain.view.is_plain and chain.opening is None:  # products are far cheaper than xi
        return marginals(chain.replace(transition=Matrix(chain.transition.log_matrices(None)[..., 0])), lanes)[1]
    return pairs(chain, lanes, summed=True)


@compiled
def _smooth(chain: Chain, lanes: Lanes) -> tuple[Any, Array, Any]:
    require_room((lanes.num_slots, sum(jax.tree.leaves(chain.view.sizes()))), "The marginals")
    totals, counts, gamma = marginals(chain, lanes)
    if not chain.transition.is_dense:
        counts = Deferred(Partial(_shown_counts, chain, lanes, counts), jnp.zeros(()))
    return gamma, to_log_probs(totals, chain, lanes), counts


def smooth(source: Source, batch: Batch) -> Smoothed:
    gamma, totals, counts = _smooth(source, batch.lanes)
    return Smoothed(batch.per_step(gamma), batch.per_sequence(totals), counts)


_pair_marginals = compiled(pairs)


def pair_marginals(source: Source, batch: Batch) -> Any:
    return batch.per_step(_pair_marginals(source, batch.lanes), skip=1)


@compiled
def _viterbi(chain: Chain, lanes: Lanes) -> tuple[Any, Array]:
    path, log_weights = best_path(chain.replace(scorer=chain.best_scorer or chain.scorer), lanes)
    return chain.view.states(path, jax.tree.map(to_slots, lanes.inputs)), to_log_probs(log_weights, chain, lanes)


def viterbi(source: Source, batch: Batch) -> Path:
    states, totals = _viterbi(source, batch.lanes)
    return Path(batch.per_step(states), batch.per_sequence(totals))
