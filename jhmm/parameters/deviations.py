"""Read `vary=`: the entries of a model in which each group deviates from the population."""

from collections.abc import Mapping
from typing import NamedTuple, Self, TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.numerics import Mask
from jhmm.parameters.constraints import Constraint, Simplex
from jhmm.parameters.part import Part
from jhmm.parameters.paths import entries_named
from jhmm.parameters.rules import UNTIED, Rules

P = TypeVar("P", bound=Part)


def _identities(model: Part, rules: Rules) -> dict[str, np.ndarray]:
    """Number the entries of all fields, with one number for those that are tied."""
    found, patterns, first = {}, dict(rules.patterns), 0
    for path, field in model.fields():
        own = first + np.arange(field.value.size).reshape(field.value.shape)  # as `read_rules` numbers its groups
        found[path] = np.where(patterns[path].groups == UNTIED, own, patterns[path].groups) if path in patterns else own
        first += field.value.size
    return found


def entries_varied(model: Part, names: tuple[str, ...], rules: Rules) -> dict[str, np.ndarray]:
    """Return, by path, the entries that some names cover, and those that are tied to them."""
    fields, identities = dict(model.fields()), _identities(model, rules)
    named = [identities[path].flat[each] for name in names for path, each in entries_named(model, fields, name, "vary")]
    masks = {path: np.isin(own, np.concatenate([[], *map(np.ravel, named)])) for path, own in identities.items()}
    return {path: mask for path, mask in masks.items() if mask.any()}


def can_vary(constraint: Constraint, named: Mask) -> Array:
    """Return those of some entries that a deviation moves. A whole distribution keeps its largest as the reference."""
    shiftable = constraint.shiftable()
    if isinstance(constraint, Simplex):
        return shiftable & named & (constraint.independent() | (constraint.totals(1.0 * (shiftable & ~named)) > 0))
    return shiftable & named


class Deviations(NamedTuple):
    """Which of Q deviations each entry takes, by path. An entry that does not vary has -1."""

    places: dict[str, np.ndarray]

    @classmethod
    def of(cls, model: Part, varies: Mapping[str, np.ndarray], rules: Rules) -> Self:
        """Give a deviation to each entry that varies, and one to all that are tied."""
        identities = _identities(model, rules)
        distinct = np.unique(np.concatenate([identities[path][mask] for path, mask in varies.items()]))
        places = {
            path: np.where(mask, np.searchsorted(distinct, identities[path]), -1) for path, mask in varies.items()
        }
        return cls({path: each.astype(np.int32) for path, each in places.items()})

    @property
    def size(self) -> int:
        """Q."""
        return 1 + max(int(places.max()) for places in self.places.values())

    def by_field(self, values: np.ndarray) -> dict[str, np.ndarray]:
        """Spread values [..., Q] over the fields, [..., *field], with 0 where nothing varies."""
        return {path: np.where(places < 0, 0, values[..., places]) for path, places in self.places.items()}

    def flat(self, fields: Mapping[str, Array | np.ndarray]) -> np.ndarray:
        """Undo `by_field`."""
        numbers = np.concatenate([places[places >= 0] for places in self.places.values()])
        values = [np.asarray(fields[path], float)[..., places >= 0] for path, places in self.places.items()]
        return np.concatenate(values, -1)[..., np.unique(numbers, return_index=True)[1]]

    def applied(self, model: P, deviations: Array) -> P:
        """Return the model of a group with these deviations, [Q]."""
        constraints, padded = model.constraints(Rules()), jnp.append(deviations, 0)
        return model.with_fields(
            {
                path: constraints[path].shifted(constraints[path].current, padded[places])
                for path, places in self.places.items()
            }
        )
