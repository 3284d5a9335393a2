"""The least spreads and probabilities of a search. Spreads have floors only where states would otherwise collapse."""

from typing import TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission
from jhmm.emissions.walking import rows_by_path
from jhmm.models.base import Generative
from jhmm.numerics import diagonal, float_dtype
from jhmm.parameters.rules import Rules, within

LEAST_MOVE = 1e-14

M = TypeVar("M", bound=Generative)
Floors = dict[str, Array]
"""By the path of a scale or a covariance, the least standard deviation of each feature, [D]. 0 is no floor."""


def no_floors(model: Generative, rules: Rules) -> dict[str, np.ndarray]:
    """Return zeros for each spread that can have a floor."""
    return {
        path: np.zeros(field.value.shape[-1] if field.value.ndim > 1 else 1, float_dtype())
        for path, field in model.fields()
        if field.declared.name in ("scale", "covariance")
        and within(path, model.observed) is not None
        and rules.trains(path)
        if (pattern := rules.pattern(path)) is None or pattern.is_by_state
    }


def _floor(values: Array) -> Array:
    """Return the resolution, [D], of values [n, D]: the least span of a few of them that are not all equal.

    For rounded readings that is their step, or a third of it where there are few levels. Among many coarse features,
    such as pixels, it is a fifth of the range, or else a state would gain most by collecting blank ones.
    """
    ordered, few = jnp.sort(values, 0), min(max(8, len(values) // 200), max(len(values) // 8, 1))
    spans = ordered[few:] - ordered[:-few]
    least = jnp.where(spans > 0, spans, jnp.inf).min(0, initial=jnp.inf)
    steps = (jnp.nanmax(values, 0) - jnp.nanmin(values, 0)) / least
    in_steps = jnp.where((steps <= 32) & (values.shape[1] >= 4), steps / 5, jnp.minimum(steps / 12, 1))
    return jnp.where(jnp.isfinite(least), least * jnp.maximum(in_steps, 1 / 3), 0)


def floors_for(model: Generative, rules: Rules, steps: Steps) -> Floors:
    """Return the floor of each spread, from some rows of the data."""
    rows = rows_by_path(model.observer, model.observer.read(steps), model.observed)
    fields, floors = dict(model.fields()), jax.tree.map(jnp.asarray, no_floors(model, rules))
    for path, zeros in floors.items():
        if (x := rows.get(path.rpartition(".")[0])) is not None:
            # A regression reads its responses first.
            values = (
                x[0] if isinstance(x, tuple) else cast(Emission, fields[path].owner).coordinates(jax.random.key(0), x)
            )
            if values[0].size == len(zeros):
                floors[path] = _floor(values.reshape(len(values), -1))
    return floors


def above_floors(model: M, floors: Floors, rules: Rules) -> M:
    """Raise scales to their floors, and add the squares of those to the diagonal of covariances."""
    fields, raised = dict(model.fields()), {}
    for path, floor in floors.items():
        value = fields[path].value
        if fields[path].declared.name == "covariance":
            higher = value + jnp.broadcast_to(jnp.eye(len(floor)) * floor[None] ** 2, value.shape)
        else:
            higher = jnp.maximum(value, jnp.broadcast_to(floor, value.shape))
        raised[path] = higher if (movable := rules.movable(path)) is True else jnp.where(movable, higher, value)
    return model.with_fields(raised) if raised else model


def is_far_below(model: Generative, floors: Floors) -> Array:
    """Return whether some spread is a mere sliver of its floor."""
    fields, found = dict(model.fields()), jnp.array(False)
    for path, floor in floors.items():
        value = fields[path].value
        scales = jnp.sqrt(diagonal(value)) if fields[path].declared.name == "covariance" else value
        found |= jnp.any(scales < 1e-3 * jnp.broadcast_to(floor, scales.shape))
    return found


def with_moves_open(new: M, old: M, rules: Rules) -> M:
    """Keep every move that was possible from fading away, so that it can come back, and no pass underflows."""
    before, raised = dict(old.fields()), {}
    for path, field in new.fields():
        if field.declared.name == "distribution" and within(path, new.observed) is None:
            is_open = (before[path].value > 0) & rules.movable(path)
            raised[path] = jnp.where(is_open, jnp.maximum(field.value, LEAST_MOVE), field.value)
    return new.with_fields(raised)
