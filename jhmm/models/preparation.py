"""Check data against a model, and pack them for it."""

import weakref
from typing import Any

import jax
import numpy as np
from jax import Array

from jhmm.data.arrays import name_step, to_array
from jhmm.data.channels import to_covariates
from jhmm.data.containers import Batch, Steps
from jhmm.data.frames import Native, keep_columns
from jhmm.data.lags import require_lags
from jhmm.data.originals import may_be_rounded, originals
from jhmm.data.reading import read
from jhmm.data.shards import local_parts
from jhmm.data.table import Table, cast, unpack
from jhmm.data.times import check_times, to_times
from jhmm.emissions.autoregression import condition_after_gaps
from jhmm.emissions.base import encode_steps
from jhmm.emissions.scoring import looks_back, remember
from jhmm.engine import Packed, Shards, compiled, mapped
from jhmm.models.base import Model, require_model
from jhmm.models.encoding import encode, is_encoded
from jhmm.models.rounding import require_fine_precision, require_held
from jhmm.models.timing import require_times
from jhmm.numerics import is_traced, namespace
from jhmm.parameters.linear import covariate_readers

_passed: weakref.WeakKeyDictionary[Batch | Shards, set[Any]] = weakref.WeakKeyDictionary()
"""The kinds of model that packed data have been checked against, so that they are read only once."""

_encoded: weakref.WeakKeyDictionary[Batch, tuple[Any, Batch]] = weakref.WeakKeyDictionary()
"""For a batch that the last kind of model needed in other terms, that kind, and the batch in those."""


def _kind_of(model: Model) -> tuple[Any, ...]:
    return (jax.tree.structure(model), *(np.shape(leaf) for leaf in jax.tree.leaves(model)))


def _in_terms_of(model: Model, table: Table, num_earlier: Array | None = None) -> Table:
    """Return a table encoded for a model, and checked against it. For `num_earlier`, see `prepare`."""

    def starts() -> Any:
        return table.starts() & (num_earlier is None or namespace(num_earlier).asarray(num_earlier) == 0)

    require_times(model, table.steps.times)
    encoded = table.encoded(lambda steps, place: encode(model, steps, starts, place))
    encoded.check_with(model.check)
    return encoded


@compiled
def _encode_packed(model: Model, packed: Packed) -> Packed:
    """Encode data that the host cannot see."""
    require_times(model, packed.inputs.times)
    steps = encode(model, packed.rows(), lambda: packed.marks().starts, None)
    return packed.with_rows(steps).cleared(steps.blanks())


@compiled
def _encode_each(model: Model, stacked: Packed) -> Packed:
    return mapped(_encode_packed, (None, 0))(model, stacked)


def _check_packed(model: Model, data: Batch | Shards) -> None:
    """Check concrete packed data against a model, a part at a time, so that it takes little memory."""
    kind = _kind_of(model)
    if is_traced(data) or kind in _passed.setdefault(data, set()):
        return
    for packed, make_table in local_parts(data):
        try:
            for part in packed.on_host().parts(1 << 20):
                model.check(part, lambda index: "")
        except ValueError:
            table = make_table()  # again, for a message that names the place
            model.check(table.steps, table.place)
            break
    _passed[data].add(kind)


def _encode_batch(model: Model, batch: Batch) -> Batch:
    """Return a batch encoded for a model, and checked against it if it is concrete."""
    if is_traced(batch):
        if is_encoded(model, batch.packed.row_shapes()):
            return batch
        return batch.replace(packed=_encode_packed(model, batch.packed))
    kind, (last_kind, last) = _kind_of(model), _encoded.get(batch, (None, batch))
    if kind in _passed.setdefault(batch, set()):
        return batch
    if kind == last_kind:
        return last
    if is_encoded(model, batch.packed.row_shapes()):
        _check_packed(model, batch)
        return batch
    table = unpack(batch)
    encoded = _in_terms_of(model, table)
    if encoded is table:
        _passed[batch].add(kind)
        return batch
    _encoded[batch] = kind, batch.replace(packed=encoded.pack().packed.on_device())
    return _encoded[batch][1]


def _prepare(model: Model, data: Any, earlier: Any = None, num_earlier: Array | None = None) -> Batch:
    require_model(model)
    require_held(model)
    observer = model.observer
    if isinstance(data, Batch):
        batch, given = _encode_batch(model, data), originals.get(data)
        given = given if given is None or batch is data else encode_steps(observer, [], given, None)
    else:
        table = data if isinstance(data, Table) else read(keep_columns(data, observer.feature_names))
        table = _in_terms_of(model, table, num_earlier)
        batch, given = table.pack(), table.steps if table.lengths is None and may_be_rounded(table.steps) else None
    packed = remember(observer, batch.packed, earlier)
    if packed is not batch.packed:
        batch = require_lags(batch.replace(packed=packed), observer.is_discrete)
    if given is not None:
        originals[batch] = given
    return batch


def prepare(model: Model, data: Any, earlier: Any = None, num_earlier: Array | None = None) -> Batch:
    """Check data against a model, and pack them in its terms, with any lags that it reads.

    Args:
        data: What a query takes, or a `Table` that was read from that.
        earlier: The lags of a first step; see `with_lags`.
        num_earlier: For a part of a stream, how many steps came before it.
    """
    batch = _prepare(model, data, earlier, num_earlier)
    require_fine_precision(model.observer, originals.get(batch))
    return batch


def prepare_as_trained(model: Model, data: Any, is_start: bool = False) -> Batch:
    """As `prepare`, for the objective of training, in which an autoregression conditions on the steps after a gap.

    Args:
        is_start: The model is only a start, so rounding is to be judged against the fit instead.
    """
    require_model(model)
    return (_prepare if is_start else prepare)(
        condition_after_gaps(model) if looks_back(model.observer) else model, data
    )


_remember_each = compiled(mapped(remember, (None, 0)))


def prepare_training(model: Model, data: Any, is_start: bool = False) -> Batch | Shards:
    """As `prepare_as_trained`, but sharded data are welcome."""
    if not isinstance(data, Shards):
        return prepare_as_trained(model, data, is_start)
    require_model(model)
    require_held(model)
    given = originals.get(data)
    if is_encoded(model, data.row_shapes()):
        _check_packed(model, data)
    else:
        if not is_traced(data) and (kind := _kind_of(model)) not in _passed.setdefault(data, set()):
            for _, make_table in local_parts(data):
                _in_terms_of(model, make_table())
            _passed[data].add(kind)
        data = data.replace(stacked=_encode_each(model, data.stacked))
        given = given and encode_steps(model.observer, [], given, None)
    if looks_back(model.observer):
        data = data.replace(stacked=_remember_each(condition_after_gaps(model.observer), data.stacked))
    if given is not None:
        originals[data] = given
    require_fine_precision(model.observer, None if is_start else given)
    return data


def _encoded_without_observations(model: Model, steps: Steps, begins: bool) -> Steps:
    def starts() -> np.ndarray:
        return (np.arange(len(jax.tree.leaves(steps)[0])) == 0) & begins

    steps = encode(model, steps, starts, name_step)
    for part in covariate_readers(model):
        part.check_covariates(steps, name_step)
    return steps


def _to_steps(covariates: Native) -> Steps:
    return Steps(None, None, None if covariates is None else to_covariates(covariates, "covariates"))


def read_covariates(model: Model, covariates: Any) -> Any:
    """Convert and check some rows of covariates."""
    return _encoded_without_observations(model, _to_steps(covariates), begins=True).covariates


def read_given(model: Model, covariates: Native, times: Native, begins: bool = True) -> Steps:
    """Convert and check the covariates and times of steps that have no observations yet, and may begin a sequence."""
    require_times(model, times)
    steps = _to_steps(covariates)
    if times is not None:
        if (times := to_array(times, "times")).ndim != 1:
            raise ValueError(f"times has shape {times.shape}, but must be [T], with one time a step.")
        if others := {len(values) for values in jax.tree.leaves(steps)} - {len(times)}:
            raise ValueError(f"covariates has {min(others)} rows, but there are {len(times)} times.")
        steps = steps.replace(times=to_times(times, "times"))
        check_times(steps.times, np.arange(len(times)) == 0, name_step)
    return cast(_encoded_without_observations(model, steps, begins))
