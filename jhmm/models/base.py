"""The interface of a model, and how data are checked against one."""

import abc
import weakref
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jhmm.chain.definition import Chain
from jhmm.data.arrays import Place
from jhmm.data.containers import Batch, Steps
from jhmm.data.reading import read
from jhmm.data.table import unpack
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
    def collapsed(self, statistics: Statistics, rules: Rules) -> Array:
        """Return whether the likelihood grows without bound from here."""

    @abc.abstractmethod
    def emit(self, key: Array, states: Array) -> Any:
        """Draw an observation for each of the states [n]."""

    @abc.abstractmethod
    def named_after(self, steps: Steps) -> "Model":
        """Return the model that remembers the names of the data's columns."""


_passed: weakref.WeakKeyDictionary[Batch, set[Any]] = weakref.WeakKeyDictionary()
"""The kinds of model that each batch has been checked against, so that it is read only once."""


def prepare(model: Model, data: Any) -> Batch:
    """Check data against a model, and pack them."""
    if not isinstance(model, Model):
        hint = "; pass its .model" if hasattr(model, "model") else ""
        raise ValueError(f"model is a {type(model).__name__}, but must be a model such as jhmm.HMM{hint}.")
    if not isinstance(data, Batch):
        table = read(data)
        model.check(table.steps, table.place)
        return table.pack()
    kind = (jax.tree.structure(model), *(leaf.shape for leaf in jax.tree.leaves(model)))
    if not is_traced(data) and kind not in _passed.setdefault(data, set()):
        table = unpack(data)
        model.check(table.steps, table.place)
        _passed[data].add(kind)
    return data
