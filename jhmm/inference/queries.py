"""Queries on anything that can be made into a chain: a compiled pass, then results in the caller's shape."""

import functools
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jhmm import engine
from jhmm.chain.definition import Chain
from jhmm.chain.operators import Matrix
from jhmm.chain.semirings import LOG
from jhmm.data.containers import Batch
from jhmm.engine import Packed, compiled
from jhmm.inference.results import Backward, Deferred, Filtered, Path, Smoothed
from jhmm.memory import require_room
from jhmm.struct import Tree


class Source(Protocol):
    """A pytree, such as a model, that says how it is a chain."""

    def chain(self, inputs: Tree) -> Chain: ...


def to_log_probs(log_weights: Array, chain: Chain, packed: Packed) -> Array:
    """Return the log-probabilities of paths, or of sets of them, from their log weights, [N, ...]."""
    if not chain.conditional:
        return log_weights
    totals = engine.log_partitions(chain, packed.replace(inputs=packed.inputs.unlabelled()))
    return LOG.divide(log_weights, jnp.expand_dims(totals, tuple(range(1, log_weights.ndim))))


def log_probs(source: Source, packed: Packed) -> Array:
    """Return the log-probability of each sequence with its labels, [N]."""
    chain = source.chain(packed.inputs)
    return to_log_probs(engine.log_partitions(chain, packed), chain, packed)


def _by_sequence(values: Array, single: bool) -> Array:
    """As `Batch.per_sequence`, but inside a program, where it costs a small call nothing."""
    return values[0] if single else values


@compiled
def _log_partition(source: Source, packed: Packed, *, single: bool) -> Array:
    return _by_sequence(log_probs(source, packed), single)


def log_partition(source: Source, batch: Batch) -> Array:
    return _log_partition(source, batch.packed, single=batch.single)


def require_generative(chain: Chain) -> None:
    """Refuse to predict observations from a chain that is conditional on all of them."""
    if chain.conditional:
        raise ValueError("This model is conditional on whole sequences, so it cannot filter or predict; use smooth.")


def run_filter(chain: Chain, packed: Packed) -> tuple[Array, Array, Array, Array]:
    """Return the log predicted and filtered inner states, [R, S], the log normalisers, [R], and their totals."""
    require_generative(chain)
    return engine.filter_rows(chain.replace(log_final=None), packed)


def _shown(chain: Chain, packed: Packed, log_values: Array, observed: bool = True, logs: bool = False) -> Tree:
    """Return log distributions over inner states, [R, S], as those of the shown ones, with 0 on padding."""
    if not chain.view.is_plain:
        rows = packed.rows()
        log_values = chain.view.marginals(log_values, rows if observed else rows.unobserved(), LOG)
    real = packed.marks().real[:, None]
    return jax.tree.map(lambda values: jnp.where(real, values if logs else jnp.exp(values), 0), log_values)


def filtered_fields(chain: Chain, packed: Packed, log_predicted: Array, log_filtered: Array) -> list[Tree]:
    """Return the first three fields of `Filtered`, by row."""
    shown = functools.partial(_shown, chain, packed)
    return [shown(log_filtered), shown(log_filtered, logs=True), shown(log_predicted, observed=False)]


@compiled
def _forward(source: Source, packed: Packed) -> tuple[list[Tree], Array]:
    chain = source.chain(packed.inputs)
    log_predicted, log_filtered, normalizers, totals = run_filter(chain, packed)
    return [*filtered_fields(chain, packed, log_predicted, log_filtered), normalizers], totals


def forward(source: Source, batch: Batch) -> Filtered:
    per_step, totals = _forward(source, batch.packed)
    filtered, log_filtered, predicted, normalizers = batch.per_step(per_step)
    return Filtered(filtered, log_filtered, predicted, normalizers, batch.per_sequence(totals))


@compiled
def _backward(source: Source, packed: Packed) -> tuple[Array, Array]:
    return engine.log_beta(source.chain(packed.inputs), packed)


def backward(source: Source, batch: Batch) -> Backward:
    return Backward(*batch.per_step(_backward(source, batch.packed)))


@compiled
def _shown_counts(chain: Chain, packed: Packed, counts: Tree) -> Tree:
    if (matrices := chain.transition.expand(counts)) is not None:
        return matrices
    if chain.view.is_plain and chain.opening is None:  # products are far cheaper than xi
        dense = chain.replace(transition=Matrix(chain.transition.log_matrices(None)[..., 0]))
        return engine.marginals(dense, packed)[1]
    return engine.pair_marginals(chain, packed, summed=True)


@compiled
def _smooth(source: Source, packed: Packed) -> tuple[Tree, Array, Tree]:
    chain = source.chain(packed.inputs)
    require_room((packed.num_rows, sum(jax.tree.leaves(chain.view.sizes()))), "The marginals")
    totals, counts, gamma = engine.marginals(chain, packed)
    if not chain.transition.is_dense:
        counts = Deferred(Partial(_shown_counts, chain, packed, counts), jnp.zeros(()))
    return gamma, to_log_probs(totals, chain, packed), counts


def smooth(source: Source, batch: Batch) -> Smoothed:
    gamma, totals, counts = _smooth(source, batch.packed)
    return Smoothed(batch.per_step(gamma), batch.per_sequence(totals), counts)


@compiled
def _pair_marginals(source: Source, packed: Packed) -> Tree:
    return engine.pair_marginals(source.chain(packed.inputs), packed)


def pair_marginals(source: Source, batch: Batch) -> Tree:
    return batch.per_step(_pair_marginals(source, batch.packed), skip=1)


@compiled
def _viterbi(source: Source, packed: Packed, *, single: bool) -> tuple[Tree, Array]:
    chain = source.chain(packed.inputs)
    path, log_weights = engine.best_path(chain.replace(scorer=chain.best_scorer or chain.scorer), packed)
    return chain.view.states(path, packed.rows()), _by_sequence(to_log_probs(log_weights, chain, packed), single)


def viterbi(source: Source, batch: Batch) -> Path:
    states, total = _viterbi(source, batch.packed, single=batch.single)
    return Path(batch.per_step(states), total)
