"""The interface of a model, and how data are checked against one."""

import abc
import operator
import weakref
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.chain.definition import Chain
from jhmm.data.arrays import Columns, Place, keep_columns
from jhmm.data.containers import Batch, Steps
from jhmm.data.lanes import to_slots
from jhmm.data.reading import read
from jhmm.data.sharding import Shards, local_parts
from jhmm.numerics import is_traced
from jhmm.parameters.part import Part, Rules
from jhmm.struct import Struct


class Statistics(Struct):
    """Expected sufficient statistics, from `e_step`. Those of two calls under the same model add, with `+`."""

    initial: Array  # [K], expected starts
    transition: Any  # expected moves, shaped like the structure's table
    emission: Any  # the family's own
    log_likelihood: Array  # the total

    def __add__(self, other: "Statistics") -> "Statistics":
        return jax.tree.map(jnp.add, self, other)

    def __radd__(self, zero: int) -> "Statistics":
        return self if zero == 0 else NotImplemented  # so that `sum` works


class Model(Part):
    """Something that queries and trainers can run on."""

    @abc.abstractmethod
    def chain(self) -> Chain:
        """Return the chain, whose inputs are `Steps`."""

    @abc.abstractmethod
    def check(self, steps: Steps, place: Place) -> None:
        """Refuse data that the model cannot take. Whether they pass may depend on its shapes, not its values."""

    @abc.abstractmethod
    def summarize(self, steps: Steps, marginals: Array) -> Any:
        """Return the emission statistics of n steps with marginals [n, K]."""

    @abc.abstractmethod
    def collapsed(self, statistics: Statistics, rules: Rules, steps: Steps | None) -> Array:
        """Return whether a state has shrunk onto repeated values. `steps` are some of the data, if any are at hand."""

    @abc.abstractmethod
    def restate(self, statistics: Statistics, other: Any) -> Statistics:
        """Return statistics gathered under this model as they would be under `other`, with the same posteriors."""

    @abc.abstractmethod
    def emit(self, key: Array, states: Array) -> Any:
        """Draw an observation for each of the states [n]."""

    @property
    @abc.abstractmethod
    def columns(self) -> tuple[str, ...] | None:
        """The names of the columns that it reads, if it knows them."""

    @property
    @abc.abstractmethod
    def is_stacked(self) -> bool:
        """Whether its leaves hold several models along a leading axis, as the result of a `vmap` does."""

    @abc.abstractmethod
    def named_after(self, steps: Steps) -> Self:
        """Return the model that remembers the names of the data's columns."""


_passed: weakref.WeakKeyDictionary[Batch | Shards, set[Any]] = weakref.WeakKeyDictionary()
"""The kinds of model that packed data have been checked against, so that they are read only once."""


def check_packed(model: Model, data: Batch | Shards) -> None:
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
    _passed[data].add(kind)


def require_model(model: Any) -> None:
    """Refuse what is not one model."""
    if not isinstance(model, Model):
        hint = "; pass its .model" if hasattr(model, "model") else ""
        raise ValueError(f"model is a {type(model).__name__}, but must be a model such as jhmm.HMM{hint}.")
    if model.is_stacked:
        raise ValueError("model holds several models along a leading axis; map over them with jax.vmap.")


def prepare(model: Model, data: Any) -> Batch:
    """Check data against a model, and pack them."""
    require_model(model)
    if isinstance(data, Batch):
        check_packed(model, data)
        x = data.lanes.inputs.observations
        if model.columns and isinstance(x, Columns) and len(x.names) > len(model.columns):
            inputs = data.lanes.inputs.replace(observations=Columns(x.select(model.columns, "data"), model.columns))
            return data.replace(lanes=data.lanes.replace(inputs=inputs))  # or unread columns would count as observed
        return data
    table = read(keep_columns(data, model.columns) if model.columns else data)
    table.check_with(model.check)
    return table.pack()
