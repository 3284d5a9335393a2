"""Read the covariates and times of the steps that a forecast is about."""

from collections.abc import Mapping

import jax
import numpy as np

from jhmm.data.arrays import is_number, to_entries
from jhmm.data.builders import number_in_order
from jhmm.data.containers import Batch, Steps
from jhmm.data.frames import Native, columns_of, is_frame, take_rows
from jhmm.data.indexes import align, by_id, index_of_rows
from jhmm.models.base import Model
from jhmm.models.preparation import read_given
from jhmm.models.timing import last_moments, require_continuation
from jhmm.numerics import is_traced, namespace
from jhmm.parameters.checks import read_count
from jhmm.parameters.linear import covariate_readers


def _listed(value: Native, batch: Batch, name: str) -> list[Native]:
    """Return an argument about the steps ahead as a list: of one entry for each sequence, or of one for all."""
    if isinstance(value, Mapping) and batch.ids and batch.ids[0] in value:
        value = by_id(value, batch.ids, name)
    if not isinstance(value, list) or batch.single or all(map(is_number, value)):
        return [value]
    if len(value) != len(batch):
        raise ValueError(f"{name} has {len(value)} entries, but must have one for each of {len(batch)} sequences.")
    return value


def _columns(covariates: Native) -> Mapping[str, Native]:
    if is_frame(covariates):
        return columns_of(covariates, "covariates")
    return covariates if isinstance(covariates, Mapping) else {}


def _take(table: Native, rows: np.ndarray) -> Native:
    if is_frame(table):
        return take_rows(table, rows, "covariates")
    return {name: each if is_number(each) else to_entries(each, "covariates")[rows] for name, each in table.items()}


def _from_long_table(table: Native, times: Native, batch: Batch, id_column: str) -> tuple[list[Native], Native]:
    """Divide a table of covariates among the sequences by its ids, and with it a column of times of its length."""
    table = align(table, index := index_of_rows(table), "covariates")
    ids, numbers = number_in_order(_columns(table)[id_column], f"covariates, column {id_column!r},", "row")
    if batch.ids is None and len(ids) > 1:
        raise ValueError(f"covariates has several ids in {id_column!r}, but data is one sequence; choose its rows.")
    groups = np.split(np.argsort(numbers, kind="stable"), np.cumsum(np.bincount(numbers))[:-1])
    rows = groups if batch.ids is None else by_id(dict(zip(ids, groups, strict=True)), batch.ids, "covariates")
    is_column = times is not None and not isinstance(times, Mapping) and all(map(is_number, times))
    if is_column and len(ids) > 1 and len(times) == len(numbers):
        entries = to_entries(align(times, index, "times"), "times")
        times = [entries[own] for own in rows]
    return [_take(table, own) for own in rows], times


def _held_throughout(covariates: Native, times: Native, horizon: int | None) -> Native:
    """Repeat the single values in a dict of covariates for every step ahead."""
    if not isinstance(covariates, Mapping):
        return covariates
    sizes = [len(each) for each in (*covariates.values(), times) if each is not None and not is_number(each)]
    count = read_count(max(sizes, default=1) if horizon is None else horizon, "horizon")
    return {name: [each] * count if is_number(each) else each for name, each in covariates.items()}


def read_ahead(
    model: Model, batch: Batch, id_column: str | None, horizon: int | None, covariates: Native, times: Native
) -> tuple[Steps, int]:
    """Return what is given of the steps ahead, [N, H, ...], and H."""
    if not batch.single and getattr(times, "ndim", 1) == 2:
        times = list(times)
    if covariates is None and covariate_readers(model):
        raise ValueError("The model needs covariates at the steps ahead too; pass their values there as covariates=.")
    if id_column is not None and not is_number(_columns(covariates).get(id_column, 0)):
        covariates, times = _from_long_table(covariates, times, batch, id_column)
    else:
        covariates = _listed(covariates, batch, "covariates")
    times = _listed(times, batch, "times")
    count = max(len(covariates), len(times))
    pairs = zip(covariates * (count // len(covariates)), times * (count // len(times)), strict=True)
    each = [read_given(model, _held_throughout(own, at, horizon), at, begins=False) for own, at in pairs]
    lengths = {len(values) for values in jax.tree.leaves(each)}
    horizon = read_count(max(lengths, default=1) if horizon is None else horizon, "horizon")
    if lengths - {horizon}:
        name = "covariates" if each[0].times is None else "times"
        raise ValueError(f"{name} must have {horizon} rows, one a step ahead, for each of {len(batch)} sequences.")
    xp = namespace(each)
    ahead = jax.tree.map(lambda *own: xp.broadcast_to(xp.stack(own), (len(batch), *own[0].shape)), *each)

    def place(index: tuple[int, ...]) -> str:
        return "the first step ahead" + ("" if batch.single else f" of sequence {index[0]}")

    if ahead.intervals is not None and not is_traced(batch):
        packed = batch.packed.on_host()
        require_continuation(last_moments(packed), ahead.times[:, 0], packed.lengths > 0, place)
    return ahead, horizon
