"""Detect a degenerate optimum: a state that has collapsed, or weights that run to infinity."""

import functools
from collections.abc import Callable, Iterator
from typing import Protocol, cast, runtime_checkable

import jax.numpy as jnp
from jax import Array

from jhmm.data.containers import Steps
from jhmm.emissions.regression import Regression
from jhmm.emissions.walking import rows_by_path
from jhmm.initials.stationary import StartsAndMoves
from jhmm.models.base import Generative, Statistics
from jhmm.parameters.constraints import Real
from jhmm.parameters.part import Part
from jhmm.parameters.priors import Normal
from jhmm.parameters.rules import Rules
from jhmm.struct import Tree
from jhmm.summaries import KeptRows

FAR = 4.0  # from a prior's mean, in the logarithm of a spread


@runtime_checkable
class MayCollapse(Protocol):
    """A family whose states can shrink onto repeated values."""

    def collapsed(self, statistics: Tree, rules: Rules, x: Tree) -> Array:
        """Return whether one has. `x` holds some of the data, or is None."""


@runtime_checkable
class MayDiverge(Protocol):
    """A part whose `weights` can run to infinity."""

    def unbounded(self, statistics: Tree, free: Array) -> Array:
        """Return whether those of each state do, of the weights marked as `free`."""


def _has_collapsed(part: Part, statistics: Tree, rules: Rules, x: Tree) -> Array:
    """A normal prior on a spread pulls only gently, so it excuses a collapse only while it holds the spread nearby."""
    gentle = {path: prior for path, prior in rules.priors.items() if isinstance(prior, Normal)}
    spreads = (
        {path: each for path, each in part.constraints(rules).items() if path in gentle and not isinstance(each, Real)}
        if gentle
        else {}
    )
    others = {path: prior for path, prior in rules.priors.items() if path not in spreads}
    found = cast(MayCollapse, part).collapsed(statistics, rules.replace_unchecked(priors=others), x)
    distances = [
        jnp.where(jnp.isinf(gentle[path].scale), jnp.inf, abs(each.linked(each.current) - gentle[path].mean)).max()
        for path, each in spreads.items()
    ]
    return found & (jnp.array(distances).max() > FAR) if distances else found


def _can_diverge(part: Part, rules: Rules) -> bool:
    return isinstance(part, MayDiverge) and vars(part)["weights"] is not None and rules.trains("weights")


def _is_unbounded(part: Part, statistics: Tree, rules: Rules) -> Array:
    """Return whether any weights run to infinity that are neither frozen nor held by a prior."""
    prior, pattern = rules.priors.get("weights"), rules.pattern("weights")
    free = jnp.broadcast_to(rules.movable("weights"), vars(part)["weights"].shape)
    free &= jnp.isinf(prior.scale) if isinstance(prior, Normal) else True
    judge = functools.partial(cast(MayDiverge, part).unbounded, statistics)
    if pattern is None or not pattern.tied.any():
        return judge(free).any()
    # Weights that states share are bounded if any one of those states bounds them.
    shares = pattern.tied.reshape(len(pattern.tied), -1).any(1)
    return judge(free & ~pattern.tied).any() | (judge(free) | ~shares).all()


def _own_statistics(model: Generative, statistics: Statistics) -> Iterator[tuple[str, Part, Tree]]:
    """Yield each part that has statistics in the form that it gathers itself, with its path and those."""
    for path, (part, own, objective) in model.problems(statistics).items():
        if isinstance(own, StartsAndMoves):
            yield path, part, own.moves
        elif objective is None and not isinstance(own, KeptRows):
            yield path, part, own


def has_collapsed(model: Generative, statistics: Statistics, rules: Rules, steps: Steps | None) -> Array:
    """Return whether a state has collapsed. `steps` are some of the data."""
    rows = {} if steps is None else rows_by_path(model.observer, model.observer.read(steps), model.observed)
    flags = (
        _has_collapsed(part, own, rules.of(path), rows.get(path))
        for path, part, own in _own_statistics(model, statistics)
        if isinstance(part, MayCollapse)
    )
    return functools.reduce(jnp.logical_or, flags, jnp.array(False))


def divergence_test(model: Generative, statistics: Statistics, rules: Rules) -> Callable[[], Array] | None:
    """Return a test of whether weights run to infinity, which costs about an E-step, or None if none can."""
    parts = (
        part.as_glm(own, rules.of(path)) if isinstance(part, Regression) else (part, own, rules.of(path))
        for path, part, own in _own_statistics(model, statistics)
    )
    tested = [each for each in parts if each is not None and _can_diverge(each[0], each[2])]

    def test() -> Array:
        return functools.reduce(jnp.logical_or, (_is_unbounded(*each) for each in tested))

    return test if tested else None
