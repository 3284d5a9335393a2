"""What a model has at hand to draw its starting values from."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm import control
from jhmm.clustering import memberships, standardize
from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission
from jhmm.emissions.independent import Channels
from jhmm.models.split_merge import Guide, moved
from jhmm.models.start_kinds import Excerpt, clusters_of, counts_moves, in_time_order
from jhmm.numerics import einsum, safe_divide
from jhmm.parameters.part import Part, Spec, by_name, like
from jhmm.parameters.rules import Rules
from jhmm.parameters.tables import rough_table
from jhmm.struct import Struct, static

MakeEmission = Callable[[Any], Emission]
"""Gives the emission to be fitted, for a number of states."""


class Blueprint(Struct):
    """A model of the right shape, and which of its values are placeholders."""

    model: Any
    drawn: frozenset[str] = static()  # members
    exchangeable: bool = static()  # whether nothing given tells one state from another
    rules: Rules = dataclasses.field(default_factory=Rules)  # whose ties a start must keep
    kept: Rules = dataclasses.field(default_factory=Rules)  # whose frozen entries stay as they are in `model`


def is_template(value: Any) -> bool:
    """Return whether an argument of `fit` names a kind of part, as opposed to giving its values."""
    return isinstance(value, Spec) or (isinstance(value, type) and issubclass(value, Part))


def instance_of(value: Any, steps: Steps, num_states: int, **options: Any) -> Any:
    """Return the part that an argument of `fit` stands for."""
    if not is_template(value):
        return value
    return (value if isinstance(value, Spec) else value.spec()).template(steps, num_states, **options)


class Draw(NamedTuple):
    """One attempt at a start. Attempts differ in kind, as no one kind of start suits all data."""

    key: Array
    shared_key: Array  # of all attempts that are drawn together, which so share some of the work
    attempt: Array
    rows: Excerpt
    drawn: frozenset[str]  # the members to draw
    labelled: bool  # whether every row's state is known
    exchangeable: bool  # as in the blueprint
    guide: Guide | None

    def uniforms(self, *sizes: int) -> list[Array]:
        """Return arrays of random numbers from one call, as each call adds a good part of a second to compiling."""
        return jnp.split(jax.random.uniform(self.key, (sum(sizes),)), list(itertools.accumulate(sizes))[:-1])

    def points(self, emission: Emission, x: Any) -> Array:
        """Return the rows' standardised positions, [n, F]."""
        return standardize(emission.coordinates(self.key, x), self.rows.weights)

    def _keeps_states(self) -> Array:
        return self.attempt % 8 == 6

    def assign(
        self, uniforms: Array, coordinates: Array, labels: Any, left_to_right: Any = False, timed: bool = True
    ) -> Array:
        """Return rough memberships of K states, [n, K], from 2 K + 2 uniform numbers."""
        num_states, weights = len(uniforms) // 2 - 1, self.rows.weights
        if self.labelled:
            return memberships(labels, num_states, weights)

        def anew() -> Array:
            clusters = clusters_of(self.attempt, uniforms, self.rows, coordinates, labels, timed)
            if left_to_right is not False:
                is_free = left_to_right & (True if labels is None else labels < 0)
                clusters = jnp.where(
                    is_free, in_time_order(self.attempt, uniforms[1], self.rows, clusters, num_states), clusters
                )
            return memberships(clusters, num_states, weights)

        if (guide := self.guide) is None:
            return anew()

        def move() -> Array:
            # Some keep the states, and let only their transitions start anew.
            changed = moved(uniforms[0], guide, standardize(coordinates, weights), timed)
            return jnp.where(self._keeps_states(), guide.members, changed)

        members = control.cond(guide.is_wanted & jnp.logical_not(left_to_right), move, anew)
        return (
            members
            if labels is None
            else jnp.where(labels[:, None] < 0, members, jax.nn.one_hot(labels, num_states) * weights[:, None])
        )

    def emission(self, emission: Emission, uniforms: Array, **options: Any) -> Emission:
        """Return a start for an emission whose states end in the K that `assign` gives."""
        return self.emission_and_moves(emission, uniforms, **options)[0]

    def emission_and_moves(self, emission: Emission, uniforms: Array, **options: Any) -> tuple[Emission, Array | None]:
        """As `emission`, with the moves between clusters, [K, K], or zeros for a kind that does not count them."""
        if "emission" not in self.drawn:
            return emission, None
        x = emission.read(self.rows.steps)
        members = self.assign(uniforms, emission.coordinates(self.shared_key, x), self.rows.steps.labels, **options)
        counts = counts_moves(self.attempt)
        counts = counts if self.guide is None else jnp.where(self.guide.is_wanted, ~self._keeps_states(), counts)
        continues = (self.rows.owners[1:] == self.rows.owners[:-1]) & counts
        moves = einsum(
            "ni,nj->ij", members[:-1] * safe_divide(1.0 * continues, self.rows.weights[1:])[:, None], members[1:]
        )
        members = jnp.tile(members, (1, emission.num_states // members.shape[1]))
        return emission.start(jax.random.fold_in(self.key, 2), x, members), moves

    def channels(self, emission: Channels, labels: Any) -> Any:
        """Return starts for emissions that each have their own states, with labels in the same form, or None."""
        if "emission" not in self.drawn:
            return emission.parts
        x, started = by_name(emission.read(self.rows.steps)), {}
        for number, (name, part) in enumerate(sorted(by_name(emission.parts).items())):
            own = self._replace(key=jax.random.fold_in(self.key, 3 + number))
            (uniforms,) = own.uniforms(2 + 2 * part.num_states)
            members = own.assign(
                uniforms, part.coordinates(self.shared_key, x[name]), None if labels is None else by_name(labels)[name]
            )
            started[name] = part.start(own.key, x[name], members)
        return like(emission.parts, started)


def rough_conditional(table: Array, noise: Array, stay: Array, own_axis: int | None) -> Array:
    """Return a random table of a variable given its parents, which favours its own state on `own_axis`, if any."""
    states = [lax.broadcasted_iota(int, table.shape, axis % table.ndim) for axis in (own_axis or 0, -1)]
    stays = own_axis is not None and states[0] == states[1]
    return rough_table(1.0 * (table > 0), noise, 0.9 * stay * (own_axis is not None), stays, power=3)
