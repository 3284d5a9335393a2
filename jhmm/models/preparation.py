"""Check data against a model, and pack them for it."""

import operator
import weakref
from typing import Any

import jax
import numpy as np

from jhmm.data.arrays import Columns, keep_columns, to_channels
from jhmm.data.containers import Batch, Steps
from jhmm.data.lags import require_lags
from jhmm.data.lanes import to_slots
from jhmm.data.reading import read
from jhmm.data.sharding import Shards, local_parts
from jhmm.emissions.autoregression import condition_after_gaps
from jhmm.emissions.base import looks_back, remember
from jhmm.models.base import Model, require_model
from jhmm.numerics import is_traced
from jhmm.parameters.linear import OnCovariates

_passed: weakref.WeakKeyDictionary[Batch | Shards, set[Any]] = weakref.WeakKeyDictionary()
"""The kinds of model that packed data have been checked against, so that they are read only once."""


def _check_packed(model: Model, data: Batch | Shards) -> None:
    """Check concrete packed data against a model, a part at a time, so that it takes little memory."""
    kind = (jax.tree.structure(model), *(np.shape(leaf) for leaf in jax.tree.leaves(model)))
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


def fitted_to(model: Model, batch: Batch, earlier: Any = None) -> Batch:
    """Return checked data with just the columns that a model reads, and any lags. For `earlier`, see `with_lags`."""
    lanes, names = batch.lanes, model.observer.feature_names
    x = lanes.inputs.observations
    if names and isinstance(x, Columns) and len(x.names) > len(names):  # or unread columns would count as observed
        lanes = lanes.replace(inputs=lanes.inputs.replace(observations=Columns(x.select(names, "data"), names)))
    lanes = remember(model.observer, lanes, earlier)
    return batch if lanes is batch.lanes else batch.replace(lanes=lanes)


def prepare(model: Model, data: Any, earlier: Any = None) -> Batch:
    """Check data against a model, and pack them."""
    require_model(model)
    if isinstance(data, Batch):
        _check_packed(model, data)
        return require_lags(fitted_to(model, data, earlier), model.observer.is_discrete)
    table = read(keep_columns(data, model.observer.feature_names))
    table.check_with(model.check)
    return require_lags(fitted_to(model, table.pack(), earlier), model.observer.is_discrete)


def prepare_as_trained(model: Model, data: Any) -> Batch:
    """As `prepare`, for the objective of training, in which an autoregression conditions on the steps after a gap."""
    require_model(model)
    return prepare(condition_after_gaps(model) if looks_back(model.observer) else model, data)


def prepare_training(model: Model, data: Any) -> Batch | Shards:
    """As `prepare_as_trained`, but sharded data are welcome."""
    if not isinstance(data, Shards):
        return prepare_as_trained(model, data)
    require_model(model)
    _check_packed(model, data)
    if not looks_back(model.observer):
        return data
    return data.replace(stacked=jax.vmap(remember, (None, 0))(condition_after_gaps(model.observer), data.stacked))


def covariate_readers(model: Model) -> list[OnCovariates]:
    """Return the parts of a model that read covariates."""
    nodes = jax.tree.leaves(model, lambda node: isinstance(node, OnCovariates))
    return [node for node in nodes if isinstance(node, OnCovariates)]


def read_covariates(model: Model, covariates: Any) -> Any:
    """Convert and check the covariates of steps that have no observations yet."""
    steps = Steps(None, None, None if covariates is None else to_channels(covariates, "covariates"))
    for part in covariate_readers(model):
        part.check_covariates(steps, lambda index: f"step {index[0]}")
    return steps.covariates
