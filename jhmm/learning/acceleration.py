"""Momentum for EM: each step goes on in the direction in which the last two M-steps moved.

Where plain EM needs 1 / d steps, this needs about 1 / sqrt(d). The loop rejects a point that is worse than the one
before and drops the momentum, as O'Donoghue and Candès (2015) do for Nesterov's method.
"""

import functools
from typing import TypeVar

import jax.numpy as jnp
from jax import Array

from jhmm.parameters.constraints import Probability
from jhmm.parameters.part import Part
from jhmm.parameters.rules import Rules
from jhmm.parameters.space import Space

P = TypeVar("P", bound=Part)

FURTHEST = 1.0  # that momentum moves a parameter in one step: in logarithms, or for a location in units of its scale
NEGLIGIBLE = 1e-7  # a probability that it pushes no lower, as one that underflowed could never come back


def momentum(streak: Array) -> Array:
    """Return the share of the last move to add, after so many steps without a rejection."""
    return jnp.maximum(streak - 1, 0) / (jnp.maximum(streak, 0) + 2.0)


def extrapolated(new: P, old: P, share: Array, rules: Rules) -> P:
    """Return the part beyond `new`, seen from `old`. Zeros, ties and frozen entries stay as they are."""
    space, before, free = Space.of(new, rules), dict(old.fields()), {}
    for path, constraint in space.constraints.items():
        space.constraints[path] = constraint = constraint.for_small_steps()
        change = share * constraint.change_from(before[path].value)
        change = jnp.where(jnp.isfinite(change), change.clip(-FURTHEST, FURTHEST), 0)
        if isinstance(constraint, Probability):
            room = jnp.where(change < 0, constraint.current, 1e-2 * (1 - constraint.current))
            change = jnp.where(room < NEGLIGIBLE, 0, change)
        free[path] = change
    return new.with_fields(space.values(free))


def leaves_a_boundary(new: Part, old: Part, least_growth: Array) -> Array:
    """Return whether a probability still grows by this share. Near 0 that gains nothing yet, but later will."""
    growing = (
        jnp.any(after.value > (1 + least_growth) * before.value)
        for (_, after), (_, before) in zip(new.fields(), old.fields(), strict=True)
        if after.declared.name in ("probability", "distribution")
    )
    return functools.reduce(jnp.logical_or, growing, jnp.array(False))
