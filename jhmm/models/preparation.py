"""Check data against a model, and pack them for it."""

import operator
import weakref
from typing import Any

import jax
import numpy as np
from jax import Array

from jhmm.data.channels import to_covariates
from jhmm.data.containers import Batch, Steps
from jhmm.data.frames import keep_columns
from jhmm.data.lags import require_lags
from jhmm.data.lanes import Lanes, blank_out, from_slots, to_slots
from jhmm.data.reading import read
from jhmm.data.sharding import Shards, local_parts
from jhmm.data.table import Table, unpack
from jhmm.emissions.autoregression import condition_after_gaps
from jhmm.emissions.base import looks_back, remember
from jhmm.models.base import Model, require_model
from jhmm.models.encoding import encode, is_encoded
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
        return (
            table.starts()
            if num_earlier is None
            else table.starts() & (namespace(num_earlier).asarray(num_earlier) == 0)
        )

    encoded = table.encoded(lambda steps, place: encode(model, steps, starts, place))
    encoded.check_with(model.check)
    return encoded


def _is_encoded(model: Model, inputs: Steps, leading: int = 0) -> bool:
    """As `is_encoded`, for inputs in lanes, after some `leading` axes."""
    shapes = jax.tree.map(lambda values: jax.ShapeDtypeStruct(values.shape[leading:-1], values.dtype), inputs)
    return is_encoded(model, shapes)


@jax.jit
def _encode_lanes(model: Model, lanes: Lanes) -> Lanes:
    """Encode data that the host cannot see."""
    marks = lanes.marks()
    steps = encode(model, jax.tree.map(to_slots, lanes.inputs), lambda: to_slots(marks.starts), None)
    inputs = jax.tree.map(lambda values: from_slots(values, lanes.shape), steps)
    return lanes.replace(inputs=blank_out(inputs, inputs.blanks(), marks.real))


def _check_packed(model: Model, data: Batch | Shards) -> None:
    """Check concrete packed data against a model, a part at a time, so that it takes little memory."""
    kind = _kind_of(model)
    if is_traced(data) or kind in _passed.setdefault(data, set()):
        return
    for lanes, make_table in local_parts(data):
        inputs, count = jax.tree.map(np.asarray, lanes.inputs), max(1, (1 << 20) // lanes.shape[1])
        try:
            for first in range(0, lanes.shape[0], count):
                part = jax.tree.map(operator.itemgetter(slice(first, first + count)), inputs)
                model.check(jax.tree.map(to_slots, part), lambda index: "")
        except ValueError:
            table = make_table()  # again, for a message that names the place
            model.check(table.steps, table.place)
            break
    _passed[data].add(kind)


def _encode_batch(model: Model, batch: Batch) -> Batch:
    """Return a batch encoded for a model, and checked against it if it is concrete."""
    if is_traced(batch):
        return (
            batch if _is_encoded(model, batch.lanes.inputs) else batch.replace(lanes=_encode_lanes(model, batch.lanes))
        )
    kind, (last_kind, last) = _kind_of(model), _encoded.get(batch, (None, batch))
    if kind in _passed.setdefault(batch, set()):
        return batch
    if kind == last_kind:
        return last
    if _is_encoded(model, batch.lanes.inputs):
        _check_packed(model, batch)
        return batch
    table = unpack(batch)
    encoded = _in_terms_of(model, table)
    if encoded is table:
        _passed[batch].add(kind)
        return batch
    _encoded[batch] = kind, batch.replace(lanes=encoded.pack().lanes)
    return _encoded[batch][1]


def prepare(model: Model, data: Any, earlier: Any = None, num_earlier: Array | None = None) -> Batch:
    """Check data against a model, and pack them in its terms, with any lags that it reads.

    Args:
        data: What a query takes, or a `Table` that was read from that.
        earlier: The lags of a first step; see `with_lags`.
        num_earlier: For a part of a stream, how many steps came before it.
    """
    require_model(model)
    observer = model.observer
    if isinstance(data, Batch):
        batch = _encode_batch(model, data)
    else:
        table = data if isinstance(data, Table) else read(keep_columns(data, observer.feature_names))
        batch = _in_terms_of(model, table, num_earlier).pack()
    lanes = remember(observer, batch.lanes, earlier)
    return require_lags(batch if lanes is batch.lanes else batch.replace(lanes=lanes), observer.is_discrete)


def prepare_as_trained(model: Model, data: Any) -> Batch:
    """As `prepare`, for the objective of training, in which an autoregression conditions on the steps after a gap."""
    require_model(model)
    return prepare(condition_after_gaps(model) if looks_back(model.observer) else model, data)


def prepare_training(model: Model, data: Any) -> Batch | Shards:
    """As `prepare_as_trained`, but sharded data are welcome."""
    if not isinstance(data, Shards):
        return prepare_as_trained(model, data)
    require_model(model)
    if _is_encoded(model, data.inputs, leading=1):
        _check_packed(model, data)
    else:
        if not is_traced(data) and (kind := _kind_of(model)) not in _passed.setdefault(data, set()):
            for _, make_table in local_parts(data):
                _in_terms_of(model, make_table())
            _passed[data].add(kind)
        data = data.replace(stacked=jax.vmap(_encode_lanes, (None, 0))(model, data.stacked))
    if not looks_back(model.observer):
        return data
    return data.replace(stacked=jax.vmap(remember, (None, 0))(condition_after_gaps(model.observer), data.stacked))


def read_covariates(model: Model, covariates: Any, begins: bool = True) -> Any:
    """Convert and check the covariates of steps that have no observations yet, and that may begin a sequence."""
    steps = Steps(None, None, None if covariates is None else to_covariates(covariates, "covariates"))

    def place(index: tuple[int, ...]) -> str:
        return f"step {index[0]}"

    def starts() -> np.ndarray:
        return (np.arange(len(jax.tree.leaves(steps)[0])) == 0) & begins

    steps = encode(model, steps, starts, place)
    for part in covariate_readers(model):
        part.check_covariates(steps, place)
    return steps.covariates
