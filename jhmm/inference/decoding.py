"""Paths other than the best."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.chain.definition import Chain, check_labels
from jhmm.chain.partition import log_partitions
from jhmm.chain.queries import compiled
from jhmm.chain.ranking import ranked_paths
from jhmm.chain.results import Path
from jhmm.data.containers import Batch
from jhmm.data.lanes import Lanes, from_slots
from jhmm.data.ragged import Ragged
from jhmm.data.reading import from_list, read
from jhmm.data.table import cast_labels
from jhmm.memory import require_room
from jhmm.models.base import Model, prepare
from jhmm.numerics import namespace
from jhmm.parameters.checks import read_count

_ranked_paths = compiled(ranked_paths, static_argnums=2)


def best_paths(model: Model, data: Any, count: int) -> Path:
    """Return the `count` most probable paths, best first: `.states`, [T, count], and `.log_prob`, [count].

    Where fewer are possible, the rest have the states -1 and log-probability -inf.

    >>> import jhmm
    >>> model = jhmm.HMM([1, 0], [[0.6, 0.4], [0, 1]], jhmm.emissions.Poisson([1, 1]))
    >>> jhmm.best_paths(model, [1, 1], 3).states.T.tolist()
    [[0, 0], [0, 1], [-1, -1]]
    """
    batch, count = prepare(model, data), read_count(count, "count")
    require_room((3, batch.lanes.num_slots, count), "The paths")
    states, log_probs = _ranked_paths(model, batch.lanes, count)
    return Path(batch.per_step(states), batch.per_sequence(log_probs))


@compiled
def _path_log_prob(chain: Chain, lanes: Lanes, states: Array, offsets: Array) -> Array:
    marks, known = lanes.marks(), lanes.inputs.labels
    rows = from_slots(jnp.arange(lanes.num_slots), lanes.shape) + (offsets - lanes.offsets)[marks.owners]
    labels = jnp.where(marks.real, jnp.append(states, -1)[rows], -1)
    if known is None:
        return log_partitions(chain, lanes.replace(inputs=lanes.inputs.replace(labels=labels)))
    merged = lanes.inputs.replace(labels=jnp.where(labels == -1, known, labels))
    conflicts = lanes.totals((known >= 0) & (known != merged.labels), marks)
    return jnp.where(conflicts > 0, -jnp.inf, log_partitions(chain, lanes.replace(inputs=merged)))


def _read_paths(states: Any, batch: Batch, num_states: int) -> tuple[Any, Any, Any]:
    """Return paths one after another, where each begins, and which have the wrong length."""
    lengths: Any
    offsets: Any
    if isinstance(states, Ragged):
        rows, offsets, lengths = states.slots, states.offsets, states.lengths
    else:
        table = read(states) if batch.single else from_list(states)
        rows, offsets, lengths = table.steps.observations, np.cumsum(table.sizes) - table.sizes, table.sizes
        check_labels(rows, num_states, table.place)
    if rows.ndim != 1 or len(lengths) != len(batch):
        raise ValueError(f"states must hold one path, [T], for each of the {len(batch)} sequences.")
    xp, padded = namespace(lengths, batch.lengths), batch.single and len(rows) == batch.longest
    wrong = (xp.asarray(lengths) != xp.asarray(batch.lengths)) & (not padded)
    if xp is np and wrong.any():
        i = wrong.argmax()
        raise ValueError(f"The path for sequence {i} has {lengths[i]} steps, but the data have {batch.lengths[i]}.")
    return cast_labels(rows), offsets, wrong


def path_log_prob(model: Model, data: Any, states: Any) -> Array:
    """Return log p(states, x), for a path [T], or for many sequences a list or `Ragged` of paths.

    Subtract `log_likelihood` for log p(states | x). A state of -1 is summed over.
    """
    batch = prepare(model, data)
    rows, offsets, wrong = _read_paths(states, batch, model.num_states)
    return batch.per_sequence(jnp.where(wrong, jnp.nan, _path_log_prob(model, batch.lanes, rows, offsets)))
