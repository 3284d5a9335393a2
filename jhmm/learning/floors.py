"""The least spreads and probabilities of a search. Spreads have floors only where states would otherwise collapse."""

import functools
import math
from typing import Protocol, TypeVar, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission
from jhmm.emissions.walking import rows_by_path
from jhmm.learning.degeneracy import MayCollapse
from jhmm.models.base import Generative
from jhmm.numerics import float_dtype
from jhmm.parameters.part import Part
from jhmm.parameters.rules import Rules, joined, within

LEAST_MOVE = 1e-14

M = TypeVar("M", bound=Generative)
Floors = dict[str, Array]
"""By the path of a family, the least standard deviation of each feature, [1, D]. 0 is no floor."""


@runtime_checkable
class MayWiden(Protocol):
    """A family whose spread is no field of the kind "scale" or "covariance" in the units of the data."""

    def widened(self, least: Array) -> Part:
        """Return the family with standard deviations of about `least`, [1, D], or more."""


def _spreads(family: Part) -> dict[str, bool]:
    """Return its own fields that are spreads, and whether each is a covariance."""
    kinds = {name: family.declared[name].name for name in family.own_fields()}
    return {name: kind == "covariance" for name, kind in kinds.items() if kind in ("scale", "covariance")}


def _families(model: Generative) -> dict[str, Emission]:
    return {
        path: part
        for path, part in model.walk()
        if isinstance(part, Emission) and isinstance(part, MayCollapse)
        if isinstance(part, MayWiden) or _spreads(part)
    }


def no_floors(model: Generative) -> dict[str, np.ndarray]:
    """Return zeros for each family that can have floors."""
    return {path: np.zeros((1, math.prod(part.event_shape)), float_dtype()) for path, part in _families(model).items()}


def _floor(values: Array) -> Array:
    """Return half the resolution, [1, D], of values [n, D]: the least span of a few of them that are not all equal.

    For rounded readings that is their step, and a state on one of them then has a density of about 1 in a step.
    Where many coarse features are often at their lowest, as blank pixels are, it gives a fifth of their range, or
    else a state would gain most by collecting the blanks.
    """
    ordered, few = jnp.sort(values, 0), min(max(8, len(values) // 200), max(len(values) // 8, 1))
    spans = ordered[few:] - ordered[:-few]
    least = jnp.where(spans > 0, spans, jnp.inf).min(0, keepdims=True, initial=jnp.inf)
    whole = jnp.nanmax(values, 0, keepdims=True) - ordered[:1]
    are_pixels = (values.shape[1] >= 4) & (3 * jnp.sum(values == ordered[:1]) > jnp.sum(~jnp.isnan(values)))
    floor = jnp.maximum(least / 2, jnp.where(are_pixels & (whole <= 32 * least), whole / 5, 0))
    return jnp.where(jnp.isfinite(floor), floor, 0)


def floors_for(model: Generative, steps: Steps) -> Floors:
    """Return each family's floors, from some rows of the data."""
    rows = rows_by_path(model.observer, model.observer.read(steps), model.observed)
    floors = jax.tree.map(jnp.asarray, no_floors(model))
    for path in floors.keys() & rows.keys():
        values = jax.tree.leaves(rows[path])[0]  # a regression reads its responses first
        if values[0].size == floors[path].size:
            floors[path] = _floor(values.reshape(len(values), -1))
    return floors


def _widened(family: Part, least: Array) -> Part:
    """Raise scales to the floor, and add its square to the diagonal of covariances."""
    if isinstance(family, MayWiden):
        return family.widened(least)
    raised = {}
    for name, is_covariance in _spreads(family).items():
        value = getattr(family, name)
        if is_covariance:
            raised[name] = value + (jnp.eye(least.size) * least**2)[None]
        else:
            raised[name] = jnp.maximum(value.reshape(len(value), -1), least).reshape(value.shape)
    return family.replace_unchecked(**raised)


def above_floors(model: M, floors: Floors, rules: Rules) -> M:
    """Return the model with no spread below its floor, unless it is frozen, or floors could break its ties."""
    families, raised = _families(model), {}
    for path, least in floors.items():
        family, own = families[path], rules.of(path)
        for name, higher in vars(_widened(family, least)).items():
            value, pattern = getattr(family, name), own.pattern(name)
            keeps_ties = (
                pattern is None or not pattern.tied.any() or (pattern.is_by_state and not isinstance(family, MayWiden))
            )
            if name in family.declared and higher is not value and keeps_ties:
                raised[joined(path, name)] = own.unless_frozen(name, higher, value)
    return model.with_fields(raised) if raised else model


def is_far_below(model: Generative, floors: Floors, rules: Rules) -> Array:
    """Return whether floors would change some field a hundredfold."""
    pairs = zip(model.fields(), above_floors(model, floors, rules).fields(), strict=True)
    changes = (
        jnp.any((new.value > 100 * old.value) & (old.value > 0) | (old.value > 100 * new.value) & (new.value > 0))
        for (_, old), (_, new) in pairs
        if new.value is not old.value
    )
    return functools.reduce(jnp.logical_or, changes, jnp.array(False))


def with_moves_open(new: M, old: M, rules: Rules) -> M:
    """Keep every move that was possible from fading away, so that it can come back, and no pass underflows."""
    before, raised = dict(old.fields()), {}
    for path, field in new.fields():
        if field.declared.name == "distribution" and within(path, new.observed) is None:
            is_open = (before[path].value > 0) & rules.movable(path)
            raised[path] = jnp.where(is_open, jnp.maximum(field.value, LEAST_MOVE), field.value)
    return new.with_fields(raised)
