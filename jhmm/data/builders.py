"""The public ways to describe data: `sequence`, `batch`, `stack` and `split`."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np

from jhmm.data.arrays import Columns, check_representable, is_gap, name_step, refuse, to_array
from jhmm.data.containers import Batch, Sequence
from jhmm.data.frames import Native, has_names, is_frame, name_of, select_columns
from jhmm.data.indexes import align_parts, index_of_rows, to_list
from jhmm.data.origins import Origin, origin_of, origins
from jhmm.data.reading import from_list, from_padded, from_sequence, read_lengths, read_steps, read_weights
from jhmm.data.roles import label_names, take_named, without_ids, without_labels, without_times
from jhmm.data.table import Table, cast
from jhmm.numerics import is_traced, namespace, ranges


def sequence(
    x: Any,
    *,
    length: Any = None,
    labels: Any = None,
    covariates: Any = None,
    observed: Any = None,
    times: Native = None,
) -> Sequence:
    """Describe one sequence whose observations come with labels, covariates, times or a mask.

    Observations alone need no wrapping. Arguments that have a pandas index are aligned on that of `x`.

    Args:
        x: The observations: an array [T] or [T, D], a table, or a dict or tuple of channels. NaN marks a missing value.
        length: The number of real steps, if the rest is padding. It may be traced.
        labels: The known states, [T], with -1 where unknown. Booleans [T, K] give the set of states that each step
            allows. For a model of several chains, it is a tuple or a dict of such arrays.
        covariates: Inputs that the model conditions on: an array [T, P], a dict or a table.
        observed: A mask, [T] or in the shape of `x`, that is false where a value is missing.
        times: Each step's time, [T], as increasing numbers. Only a model in continuous time reads them.

    >>> import jhmm
    >>> model = jhmm.HMM([1.0], [[1.0]], jhmm.emissions.Categorical([[0.5, 0.5]]))
    >>> gappy = jhmm.sequence([0, 99, 1], observed=[True, False, True])
    >>> print(f"{jhmm.log_likelihood(model, gappy):.4f}")
    -1.3863
    """
    parts = {"labels": labels, "covariates": covariates, "observed": observed, "times": times}
    x, labels, covariates, observed, times = align_parts(x, "x", **parts)
    steps = without_times(without_labels(read_steps(x, labels, covariates, "x", times=times), label_names(labels)))
    if observed is not None:
        if isinstance(steps.observations, Columns) and is_frame(observed) and has_names(observed):
            observed = select_columns(observed, steps.observations.names, "observed")
        mask = to_array(observed, "observed")
        if not is_traced(mask):
            refuse((mask != 0) & (mask != 1), mask, "observed", "but must be true or false", name_step)

        def hide(values: Any) -> Any:
            if mask.shape not in (values.shape, values.shape[:1]):
                raise ValueError(f"observed has shape {mask.shape}, but x has {values.shape}; give that, or [T].")
            shown = mask.reshape(mask.shape + (1,) * (values.ndim - mask.ndim)) != 0
            return namespace(values, mask).where(shown, values, np.nan)

        steps = steps.replace(observations=jax.tree.map(hide, steps.observations))
    if length is not None:
        length = to_array(length, "length")
        if length.ndim:
            raise ValueError(f"length has shape {length.shape}, but is one number; for many, use jhmm.batch.")
    result = jax.tree.map(lambda array: array if is_traced(array) else array.copy(), Sequence(steps, length))
    from_sequence(result).checked()
    origins[result] = origin_of(x)
    return result


def batch(
    data: Any,
    lengths: Any = None,
    *,
    labels: Any = None,
    covariates: Any = None,
    weights: Any = None,
    times: Native = None,
) -> Batch:
    """Pack many sequences that one model is to explain. The result can be used in many calls, and passed into `jit`.

    Args:
        data: A list of sequences of any lengths, or a padded array [N, T, ...], or a dict of such arrays.
        lengths: For a padded array, the number of real steps of each sequence, [N]. It may be traced.
        labels: The known states, as a list or a padded array like `data`. See `sequence`.
        covariates: Inputs that the model conditions on, as a list or a padded array like `data`.
        weights: How many times each sequence counts in training, [N].
        times: Each step's time, as a list or a padded array like `data`.

    >>> import jhmm
    >>> jhmm.batch([[0, 2, 1], [2]]).lengths.tolist()
    [3, 1]
    """
    if isinstance(data, list) and lengths is None:
        table = from_list(data, labels, covariates, times)
    else:
        steps = read_steps(data, labels, covariates, axes=2, times=times)
        if any(array.ndim < 2 for array in jax.tree.leaves(steps)) or is_frame(data):
            raise ValueError("data must be a list of sequences or an array [N, T, ...]; for one table, use jhmm.split.")
        table = from_padded(steps, lengths)
    result = dataclasses.replace(table, weights=read_weights(weights, len(table.sizes))).checked().pack_to_keep()
    if isinstance(data, list):
        origins[result] = origin_of(data)
    return result


def stack(sequences: list[Any]) -> Sequence:
    """Pad N sequences to one length, and stack them along a leading axis [N] for `jax.vmap`.

    Use it to give each sequence a model of its own. For one model of all sequences, `batch` is faster.

    >>> import jax, jhmm
    >>> model = jhmm.HMM([1.0], [[1.0]], jhmm.emissions.Poisson([2.0]))
    >>> jax.vmap(jhmm.log_likelihood, (None, 0))(model, jhmm.stack([[0, 0, 0], [0]])).tolist()
    [-6.0, -2.0]
    """
    table = from_list(sequences).checked()
    count, width = len(table.sizes), table.longest
    for number, (size, end) in enumerate(zip(table.sizes, np.cumsum(table.sizes), strict=True)):
        if table.lengths is None:  # each gets a model of its own, so its own spread must survive the cast
            for rows in jax.tree.leaves(table.steps.observations):
                check_representable(rows[end - size : end], f"sequence {number}", table.place, may_be_scores=True)
    source = np.full(count * width, table.sizes.sum())  # padding reads a blank row put at the end
    source[ranges(np.arange(count) * width, table.sizes)] = np.arange(table.sizes.sum())

    def pad(rows: Any, blank: Any) -> Any:
        xp = namespace(rows)
        rows = xp.concatenate([rows, xp.full((1, *rows.shape[1:]), blank, rows.dtype)])
        return rows[source].reshape(count, width, *rows.shape[1:])

    steps = jax.tree.map(pad, cast(table.steps), table.steps.blanks())
    return jax.device_put(Sequence(steps, table.sizes if table.lengths is None else table.lengths))


def split(
    rows: Any,
    lengths: Any = None,
    *,
    by: Any = None,
    labels: Any = None,
    covariates: Any = None,
    weights: Any = None,
    times: Native = None,
) -> Batch:
    """Make a batch from one long table that holds many sequences.

    `by`, `labels` and `times` may each be the name of a column of `rows`, and `covariates` a list of names. Those
    columns are then not observations. Arguments that have a pandas index are aligned on that of `rows`. On a result
    with a value for each step, `.to_rows()` gives the values in the order of the table's rows.

    Args:
        rows: The observations of all sequences: an array [R, ...], or a table.
        lengths: The length of each sequence, [N], if they lie one after another.
        by: In place of `lengths`, the id of each row's sequence, [R]. The rows of one id need not be adjacent, and
            keep their order. The batch's `.ids` lists the ids in order of first appearance.
        labels: The known states, [R], with -1 where unknown, or booleans [R, K] for the states that each row allows.
        covariates: Inputs that the model conditions on, [R, ...].
        weights: How many times each sequence counts in training: an array [N], or a dict or a pandas Series by id.
        times: Each row's time, [R], which must increase within each sequence.

    >>> import jhmm
    >>> data = jhmm.split([1.0, 2.0, 3.0], by=["b", "a", "b"])
    >>> data.ids, data.lengths.tolist()
    (('b', 'a'), [2, 1])
    """
    if (lengths is None) == (by is None):
        raise ValueError("split needs exactly one of lengths= and by=.")
    if is_traced(lengths, by):
        raise ValueError("split needs concrete lengths or ids; call it outside jit, or use jhmm.batch(lengths=).")
    by_name = isinstance(by, str)
    id_column = by if by_name else name_of(by)
    rows, by, labels, covariates, times = take_named(rows, by, labels, covariates, times)
    parts = {"by": by, "labels": labels, "covariates": covariates, "times": times}
    rows, by, labels, covariates, times = align_parts(rows, "rows", **parts)
    steps = read_steps(rows, labels, covariates, "rows", times=times)
    steps = without_times(without_labels(steps, label_names(labels)))
    ids, order = None, None
    if by is None:
        sizes = read_lengths(lengths, None, steps.num_rows)
        if sizes.sum() != steps.num_rows:
            raise ValueError(f"lengths add up to {sizes.sum()}, but there are {steps.num_rows} rows.")
    else:
        ids, numbers = number_in_order(by, "by", "row")
        if len(numbers) != steps.num_rows:
            raise ValueError(f"by has {len(numbers)} ids, but there are {steps.num_rows} rows.")
        steps = steps if by_name else without_ids(steps, name_of(by), ids, numbers)
        sizes, order = np.bincount(numbers), np.argsort(numbers, kind="stable")
        steps = jax.tree.map(lambda array: array[order], steps)
    if len(sizes) == 0:
        raise ValueError("There is no data: the table has no rows.")
    weights = read_weights(weights, len(sizes), ids)
    result = Table(steps, sizes, int(sizes.max()), None, weights, order, ids).checked().pack_to_keep()
    origins[result] = origin = Origin(library=origin_of(rows).library, is_one_table=True, id_column=id_column)
    if (index := index_of_rows(rows)) is not None:
        index, ends = index if order is None else index[order], np.cumsum(sizes)
        origins[result] = origin._replace(index_at=lambda number: index[ends[number] - sizes[number] : ends[number]])
    return result


def number_in_order(values: Any, name: str, unit: str) -> tuple[tuple[Hashable, ...], np.ndarray]:
    """Return the distinct values in order of first appearance, and the number of each entry among them."""
    if isinstance(values, str | Mapping | set) or is_frame(values) or getattr(values, "ndim", 1) != 1:
        raise ValueError(f"{name} must be a flat list or column with one entry for each {unit}.")
    seen: dict[Hashable, int] = {}
    numbers = np.array([seen.setdefault(entry, len(seen)) for entry in to_list(values)], int)
    for entry, number in seen.items():
        if is_gap(entry):
            raise ValueError(f"{name} is missing ({entry!r}) at {unit} {np.argmax(numbers == number)}.")
    return tuple(seen), numbers
