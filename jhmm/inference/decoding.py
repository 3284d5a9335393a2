"""Paths other than the best."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.chain.views import View
from jhmm.data.channels import to_labels
from jhmm.data.containers import Batch
from jhmm.data.frames import Native
from jhmm.data.indexes import align, by_id, index_of_rows
from jhmm.data.labels import check_labels
from jhmm.data.origins import origin_of
from jhmm.data.ragged import Ragged
from jhmm.data.reading import from_list, read
from jhmm.data.table import cast_labels
from jhmm.engine import Packed, compiled, ranked_paths
from jhmm.inference.queries import log_probs, to_log_probs
from jhmm.inference.results import Path
from jhmm.memory import require_room
from jhmm.models.base import Model
from jhmm.models.preparation import prepare
from jhmm.numerics import namespace
from jhmm.parameters.checks import read_count
from jhmm.struct import Tree


@compiled
def _ranked_paths(model: Model, packed: Packed, *, count: int) -> tuple[Tree, Array]:
    chain = model.chain(packed.inputs)
    if chain.best_scorer is not None:
        raise ValueError("best_paths ranks only variables that link time slices, but this model has others too.")
    paths, log_weights = ranked_paths(chain, packed, count)
    return chain.view.states(paths, None), to_log_probs(log_weights, chain, packed)


def best_paths(model: Model, data: Native, count: int) -> Path:
    """Return the `count` most probable paths, the best first: `.states`, [T, count], and `.log_prob`, [count].

    If fewer paths are possible, the rest have the states -1 and the log-probability -inf.

    >>> import jhmm
    >>> model = jhmm.HMM([1, 0], [[0.6, 0.4], [0, 1]], jhmm.emissions.Poisson([1, 1]))
    >>> jhmm.best_paths(model, [1, 1], 3).states.T.tolist()
    [[0, 0], [0, 1], [-1, -1]]
    """
    batch, count = prepare(model, data), read_count(count, "count")
    require_room((3, batch.packed.num_rows, count), "The paths")
    states, totals = _ranked_paths(model, batch.packed, count=count)
    return Path(batch.per_step(states), batch.per_sequence(totals))


@compiled
def _path_log_prob(model: Model, packed: Packed, states: Tree, offsets: Array, wrong: Array) -> Array:
    marks, steps = packed.marks(), packed.rows()
    places, known = offsets[marks.owners] + packed.positions(), steps.labels
    labels = jax.tree.map(lambda path: jnp.where(marks.real, jnp.append(path, -1)[places], -1), states)
    if isinstance(labels, dict) and known is not None:  # each may name only some variables
        labels, known = known | labels, labels | known
    known = labels if known is None else known
    merged = jax.tree.map(lambda new, old: jnp.where(new == -1, old, new), labels, known)
    conflicts = jax.tree.map(lambda new, old: packed.totals((old >= 0) & (old != new)), merged, known)
    totals = log_probs(model, packed.replace(inputs=packed.inputs.replace(labels=packed.as_inputs(merged))))
    return jnp.where(wrong, jnp.nan, jnp.where(sum(jax.tree.leaves(conflicts)) > 0, -jnp.inf, totals))


def _aligned(states: Tree, data: Native, batch: Batch) -> Tree:
    """Return paths in the order of the data's sequences, with any pandas rows in the order of their steps."""
    index = origin_of(data).index_at
    if batch.single:
        return align(states, index(0), "states")
    if isinstance(states, Mapping) and batch.ids and batch.ids[0] in states:
        states = by_id(states, batch.ids, "states")
    if not isinstance(states, list) or len(states) != len(batch):
        return states
    return [
        align(path, index(i), f"states[{i}]") if index_of_rows(path) is not None else path
        for i, path in enumerate(states)
    ]


def _read_paths(states: Tree, batch: Batch, view: View) -> tuple[Tree, Tree, Tree]:
    """Return paths one after another, where each begins, and which have the wrong length."""
    lengths: Tree
    offsets: Tree
    parts, form = jax.tree.flatten(states, lambda node: not isinstance(node, dict | tuple))
    if parts and isinstance(parts[0], Ragged):
        rows, offsets, lengths = (
            jax.tree.unflatten(form, [part.rows for part in parts]),
            parts[0].offsets,
            parts[0].lengths,
        )
    else:
        table = read(states) if batch.single else from_list(states)
        rows, lengths = to_labels(table.steps.observations, "states"), table.sizes
        offsets = np.cumsum(lengths) - lengths
        check_labels(view, rows, table.place)
    if any(path.ndim != 1 for path in jax.tree.leaves(rows)) or len(lengths) != len(batch):
        raise ValueError(f"states must hold one path, [T], for each of the {len(batch)} sequences.")
    xp, padded = namespace(lengths, batch.lengths), batch.single and len(jax.tree.leaves(rows)[0]) == batch.longest
    wrong = (xp.asarray(lengths) != xp.asarray(batch.lengths)) & (not padded)
    if xp is np and wrong.any():
        i = wrong.argmax()
        raise ValueError(f"The path for sequence {i} has {lengths[i]} steps, but the data have {batch.lengths[i]}.")
    return cast_labels(rows), offsets, wrong


def path_log_prob(model: Model, data: Native, states: Tree) -> Array:
    """Return log p(states, x) for a given path. Subtract `log_likelihood` to get log p(states | x).

    Args:
        states: A path, [T]. For many sequences, give a list, a dict by id or a `Ragged`. A pandas path is aligned on
            the index of the data. Where a state is -1, all states are summed over.
    """
    batch = prepare(model, data)
    rows, offsets, wrong = _read_paths(_aligned(states, data, batch), batch, model.view)
    return batch.per_sequence(_path_log_prob(model, batch.packed, rows, offsets, wrong))
