"""Pick the one feature, or the one chain, that a picture shows."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.tree_util import DictKey, KeyPath

from jhmm.data.arrays import Columns
from jhmm.data.containers import Steps
from jhmm.data.frames import name_of
from jhmm.emissions.base import Emission
from jhmm.emissions.categorical import Symbolic
from jhmm.emissions.walking import each_family, innermost, values_of
from jhmm.plot import style


class Feature(NamedTuple):
    """One column of the observations."""

    key: Any  # as `feature=` names it
    path: tuple[Any, ...]  # to its family among the channels
    column: int
    family: Emission
    values: np.ndarray  # [n]

    def label(self, data: Any) -> str:
        """Return the text for its axis."""
        if self.key is None:
            return name_of(data) or "Observation"
        parts = self.key if isinstance(self.key, tuple) else (self.key,)
        return ", ".join(part if isinstance(part, str) else f"Feature {part}" for part in parts)

    def mark_values(self, axis: Any) -> None:
        """Put the ticks of its axis at whole numbers, and label them with its symbols if it has some."""
        family = innermost(self.family)
        style.whole_ticks(axis)
        if isinstance(family, Symbolic) and family.symbols:
            names = dict(enumerate(str(symbol).replace("$", r"\$") for symbol in family.symbols))
            axis.set_major_formatter(lambda value, _: names.get(value, ""))


def channel_path(keys: KeyPath) -> tuple[Hashable, ...]:
    """Return the names and positions that lead to a channel, given its path in a pytree of dicts and tuples."""
    return tuple(key.key if isinstance(key, DictKey) else key.idx for key in keys)


def choose(options: Any, choice: Any, argument: str) -> Any:
    """Return an entry of a dict or a tuple, by default the first. Anything else is the only option."""
    if not isinstance(options, Mapping | tuple):
        options = {0: options}
    options = options if isinstance(options, Mapping) else dict(enumerate(options))
    if choice is not None and choice not in list(options):
        raise ValueError(f"{argument} is {choice!r}, but must be one of {list(options)}.")
    return next(iter(options.values())) if choice is None else options[choice]


def choose_feature(emission: Emission, steps: Steps, feature: Any) -> Feature:
    """Return a feature by its column's name or number, its channel's, or both in a tuple."""
    features: dict[Any, Feature] = {}
    families = each_family(lambda family, own: [family, own], emission, steps)
    for keys, (family, own) in jax.tree.leaves_with_path(families, lambda node: isinstance(node, list)):
        path = channel_path(keys)
        values = np.asarray(values_of(family, own)).reshape(own.num_rows, -1)
        names = family.feature_names or (own.observations.names if isinstance(own.observations, Columns) else None)
        for column, name in enumerate(names or range(values.shape[1])):
            parts = (*path, name) if values.shape[1] > 1 or (names and not path) else path
            key = parts[0] if len(parts) == 1 else parts or None
            features[key] = Feature(key, path, column, family, values[:, column])
    return choose({0: features[None]} if None in features else features, feature, "feature")
