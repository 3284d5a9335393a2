"""Read one sequence or many, in any accepted form, into a `Table`."""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from jhmm.data.arrays import Channel, is_number, is_numeric_array, refuse, to_array
from jhmm.data.channels import to_channels, to_covariates, to_labels
from jhmm.data.containers import Sequence, Steps
from jhmm.data.frames import Native, is_frame
from jhmm.data.indexes import align_parts, by_id
from jhmm.data.joining import join
from jhmm.data.labels import split_sets
from jhmm.data.roles import label_names, without_labels, without_times
from jhmm.data.table import Table
from jhmm.data.times import to_times
from jhmm.numerics import is_traced, namespace
from jhmm.struct import Node

DICT_OF_SEQUENCES = "A dict holds the channels of one sequence; if it holds sequences by id, pass list(data.values())."


def read_steps(
    x: Any, labels: Any = None, covariates: Any = None, name: str = "data", axes: int = 1, times: Native = None
) -> Steps:
    """Convert the parts of a sequence, and check that they agree on their first `axes` axes."""
    if type(x) is np.ndarray and labels is None and covariates is None and times is None:
        return Steps(to_channels(x, name))
    x, labels, covariates, times = align_parts(x, name, labels=labels, covariates=covariates, times=times)
    labels, allowed = split_sets(None if labels is None else to_labels(labels, f"labels of {name}"), axes)
    steps = Steps(
        to_channels(x, name),
        labels,
        None if covariates is None else to_covariates(covariates, f"covariates of {name}"),
        allowed=allowed,
        times=None if times is None else to_array(times, f"times of {name}"),
    )
    if not jax.tree.leaves(steps.observations):
        raise ValueError(f"{name} holds no data: it has no channels.")
    shape = jax.tree.leaves(steps.observations)[0].shape[:axes]
    for path, array in jax.tree.leaves_with_path(steps):
        if (array.shape if path[0].name in ("labels", "times") else array.shape[:axes]) != shape:
            hint = f" {DICT_OF_SEQUENCES}" if isinstance(x, dict) and path[0].name == "observations" else ""
            if path[0].name == "labels" and array.ndim > axes:
                hint = " Sets of states are booleans, so convert zeros and ones with .astype(bool)."
            raise ValueError(
                f"In {name}, {jax.tree_util.keystr(path)[1:].removesuffix('.values')} has shape {array.shape}, but the "
                f"observations have {' x '.join(map(str, shape))} steps; give every part one entry a step.{hint}"
            )
    return steps if times is None else steps.replace(times=to_times(steps.times, "times"))


def read_lengths(lengths: Any, count: int | None, most: int) -> Any:
    """Convert `count` lengths, each at most `most`."""
    lengths = to_array(lengths, "lengths")
    if lengths.ndim != 1 or count not in (None, len(lengths)):
        raise ValueError(f"lengths has shape {lengths.shape}; give one length for each sequence.")
    if is_traced(lengths):
        return lengths
    valid = (lengths >= 0) & (lengths <= most) & (lengths == np.floor(lengths))
    cause = f"but must be a whole number from 0 to {most}, the number of steps given"
    refuse(~valid, lengths, "length", cause, lambda index: f"sequence {index[0]}")
    return lengths.astype(int)


def read_weights(weights: Any, count: int, ids: tuple[Hashable, ...] | None = None) -> Any:
    """Convert one weight a sequence. A traced weight that is negative becomes NaN."""
    if weights is None:
        return None
    weights = to_array(by_id(weights, ids, "weights"), "weights")
    if weights.shape != (count,):
        raise ValueError(f"weights has shape {weights.shape}; give one weight for each of the {count} sequences.")
    valid = (weights >= 0) & (weights < np.inf)
    if not is_traced(weights):
        refuse(~valid, weights, "weights", "but must be finite and not negative", lambda i: f"sequence {i[0]}")
    return namespace(weights).where(valid, weights, np.nan)


def from_padded(steps: Steps, lengths: Any, single: bool = False) -> Table:
    """Read arrays [N, T, ...], of which the first `lengths` steps are real."""
    count, width = jax.tree.leaves(steps)[0].shape[:2]
    if count == 0:
        raise ValueError("There is no data: the batch holds no sequences.")
    rows = jax.tree.map(lambda array: array.reshape(count * width, *array.shape[2:]), steps)
    lengths = None if lengths is None else read_lengths(lengths, count, width)
    if lengths is None or is_traced(lengths):
        return Table(rows, np.full(count, width), width, lengths, single=single, is_padded=True)
    real = np.flatnonzero(np.arange(width) < lengths[:, None])
    return Table(jax.tree.map(lambda array: array[real], rows), lengths, width, single=single, is_padded=True)


def from_sequence(sequence: Sequence) -> Table:
    """Read the result of `jhmm.sequence`, or of `jhmm.stack` as many sequences."""
    steps = jax.tree.map(lambda array: to_array(array, "data"), sequence.steps)
    if np.ndim(sequence.length) > 0:
        return from_padded(steps, sequence.length)
    lengths = None if sequence.length is None else to_array(sequence.length, "length")[None]
    return from_padded(jax.tree.map(lambda array: array[None], steps), lengths, single=True)


def _are_like_arrays(items: list[object]) -> bool:
    """Return whether all are NumPy arrays of numbers, with some steps, that agree on the shape of one."""
    shapes = {item.shape[1:] if is_numeric_array(item) and len(item) else None for item in items}
    return len(shapes) == 1 and None not in shapes


def from_list(items: Any, labels: Any = None, covariates: Any = None, times: Native = None) -> Table:
    """Read a list of sequences, with lists of their labels, covariates and times."""
    if len(items) == 0:
        raise ValueError("There is no data: the list holds no sequences.")
    extras = {"labels": labels, "covariates": covariates, "times": times}
    if all(extra is None for extra in extras.values()) and _are_like_arrays(items):  # the commonest, without a detour
        sizes = np.array([len(item) for item in items])
        return Table(Steps(np.concatenate(items)), sizes, int(sizes.max()))
    for name, extra in extras.items():
        if extra is not None and (is_frame(extra) or isinstance(extra, dict | str) or len(extra) != len(items)):
            raise ValueError(f"{name} must be a list with one entry for each of the {len(items)} sequences.")
    labels, covariates, times = ([None] * len(items) if extra is None else extra for extra in extras.values())
    sequences, lengths = [], []
    for i, (item, known, given, when) in enumerate(zip(items, labels, covariates, times, strict=True)):
        if not isinstance(item, Sequence):
            sequences.append(read_steps(item, known, given, f"sequence {i}", times=when))
            lengths.append(sequences[-1].num_rows)
            continue
        table = from_sequence(item)
        if not table.single or known is not None or given is not None or when is not None:
            raise ValueError(f"sequence {i} must be one sequence, and hold its own labels, covariates and times.")
        sequences.append(table.steps)
        lengths.append(table.sizes[0] if table.lengths is None else table.lengths[0])
    sizes = np.array([steps.num_rows for steps in sequences])
    rows = without_labels(join(sequences), label_names(next((own for own in labels if own is not None), None)))
    rows = without_times(rows)
    return Table(rows, sizes, int(sizes.max()), to_array(lengths, "lengths") if is_traced(lengths) else None)


def read(data: Any) -> Table:
    """Read whatever a query takes, other than a batch. Type decides between one and many, never rank."""
    if is_numeric_array(data):  # the commonest, without any detour
        return Table(Steps(data), np.array(data.shape[:1]), len(data), single=True).checked()
    if isinstance(data, Sequence):
        return from_sequence(data).checked()
    if isinstance(data, Node) and not isinstance(data, Channel):
        raise ValueError(
            f"data is a {type(data).__name__}, which this function does not take. Pass the observations themselves; "
            "sharded data serve e_step, em_step, fit_em, fit_gradient and fit_variational only."
        )
    if not isinstance(data, list) or all(map(is_number, data)):
        return from_sequence(Sequence(read_steps(data))).checked()
    if all(isinstance(item, list | tuple) and all(map(_is_plain, item)) for item in data):
        raise ValueError(
            "data is a list of lists, which is ambiguous. For one sequence with a row a step, pass "
            "np.array(data) or jhmm.sequence(data); for many sequences, pass jhmm.batch(data)."
        )
    return from_list(data).checked()


def _is_plain(value: Any) -> bool:
    return is_number(value) or isinstance(value, list)
