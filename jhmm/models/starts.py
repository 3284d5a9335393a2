"""What a model has at hand to draw its starting values from."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm.clustering import cluster, memberships, moving_average, standardize
from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission
from jhmm.emissions.independent import Channels
from jhmm.engine import Packed
from jhmm.numerics import safe_divide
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


class Excerpt(NamedTuple):
    """Some rows of packed data, [n], in stretches of consecutive steps."""

    steps: Steps
    weights: Array
    owners: Array  # the sequence
    progress: Array  # how far into its sequence each row lies, from 0 to 1


def excerpt(packed: Packed, num_states: int) -> Excerpt:
    """Return all rows, or of large data 32 stretches, so that a start costs less than a step of EM."""
    width = sum(leaf.size for leaf in jax.tree.leaves(packed.inputs)) // packed.num_rows
    stretch = max(min(num_states // 2, 4096), 128, min(4096, (1 << 17) // (num_states * width)))
    steps, marks, positions = packed.rows(), packed.marks(), packed.positions()
    if 32 * stretch < packed.num_rows:
        # Stretches begin at real steps, evenly spaced among those that count.
        sizes = packed.lengths if packed.weights is None else jnp.where(packed.weights > 0, packed.lengths, 0)
        ends, (which, within) = jnp.cumsum(sizes), jnp.divmod(jnp.arange(32 * stretch), stretch)
        counted = (which * jnp.maximum(ends[-1] // 32, stretch) + within) % jnp.maximum(ends[-1], 1)
        owners = jnp.searchsorted(ends, counted, side="right")
        positions = counted - (ends - sizes)[owners]
        rows = packed.offsets[owners] + positions
        steps, marks = packed.take(rows), jax.tree.map(lambda values: values[rows], marks)
    progress = (positions + 0.5) / jnp.maximum(packed.lengths[marks.owners], 1)
    return Excerpt(steps, marks.spread(packed.weights), marks.owners, progress.clip(0, 1))


class Draw(NamedTuple):
    """One attempt at a start. Attempts differ in kind, as no one kind of start suits all data."""

    key: Array
    attempt: Array
    rows: Excerpt
    longest: Array  # sequence
    drawn: frozenset[str]  # the members to draw
    labelled: bool  # whether every row's state is known
    exchangeable: bool  # as in the blueprint

    def uniforms(self, *sizes: int) -> list[Array]:
        """Return arrays of random numbers from one call, as each call adds a good part of a second to compiling."""
        return jnp.split(jax.random.uniform(self.key, (sum(sizes),)), list(itertools.accumulate(sizes))[:-1])

    def points(self, emission: Emission, x: Any) -> Array:
        """Return the rows' standardised positions, [n, F]."""
        return standardize(emission.coordinates(jax.random.fold_in(self.key, 1), x), self.rows.weights)

    def assign(
        self, uniforms: Array, points: Array, labels: Any, left_to_right: Any = False, timed: bool = True
    ) -> Array:
        """Return rough memberships of K states, [n, K], from 2 K + 2 uniform numbers.

        Most attempts cluster single steps. Where time matters, every third clusters stretches by their level and
        spread, which finds regimes that overlap step by step.
        """
        num_states, weights, kind = len(uniforms) // 2 - 1, self.rows.weights, self.attempt % 3
        if self.labelled:
            return memberships(labels, num_states, weights)
        if timed:
            most_reach = jnp.maximum(jnp.minimum(jnp.sum(weights > 0) / num_states, self.longest) / 8, 2).clip(max=512)
            reach = (most_reach ** uniforms[0]).astype(jnp.int32)
            stretches = moving_average(jnp.concatenate([points, abs(points)], 1), weights, reach)
            points = jnp.where(kind == 2, stretches, jnp.concatenate([points, jnp.zeros_like(points)], 1))
        rounds = jnp.where(kind == 1, 0, 8)  # seeds left as drawn vary more
        clusters = cluster(uniforms[2:].reshape(num_states, 2), points, weights, labels, rounds)

        if left_to_right is False:
            return memberships(clusters, num_states, weights)

        # A left-to-right chain takes the clusters in their order in time. Every third attempt cuts each sequence
        # into parts instead, which at first are equal.
        masses = (jax.ops.segment_sum(weights * each, clusters, num_states) for each in (self.rows.progress, 1))
        in_time = jnp.argsort(jnp.argsort(safe_divide(*masses)))[clusters]
        warp = jnp.where(self.attempt == 0, 1, 2 ** (2 * uniforms[1] - 1))
        parts = (self.rows.progress**warp * num_states).astype(jnp.int32).clip(0, num_states - 1)
        ordered = jnp.where(kind == 0, parts, in_time)
        return memberships(
            jnp.where(left_to_right & (True if labels is None else labels < 0), ordered, clusters), num_states, weights
        )

    def emission(self, emission: Emission, uniforms: Array, **options: Any) -> Emission:
        """Return a start for an emission whose states end in the K that `assign` gives."""
        if "emission" not in self.drawn:
            return emission
        x = emission.read(self.rows.steps)
        members = self.assign(uniforms, self.points(emission, x), self.rows.steps.labels, **options)
        members = jnp.tile(members, (1, emission.num_states // members.shape[1]))
        return emission.start(jax.random.fold_in(self.key, 2), x, members)

    def channels(self, emission: Channels, labels: Any) -> Any:
        """Return starts for emissions that each have their own states, with labels in the same form, or None."""
        if "emission" not in self.drawn:
            return emission.parts
        x, started = by_name(emission.read(self.rows.steps)), {}
        for number, (name, part) in enumerate(sorted(by_name(emission.parts).items())):
            own = self._replace(key=jax.random.fold_in(self.key, 3 + number))
            (uniforms,) = own.uniforms(2 + 2 * part.num_states)
            members = own.assign(uniforms, own.points(part, x[name]), None if labels is None else by_name(labels)[name])
            started[name] = part.start(own.key, x[name], members)
        return like(emission.parts, started)


def rough_conditional(table: Array, noise: Array, stay: Array, own_axis: int | None) -> Array:
    """Return a random table of a variable given its parents, which favours its own state on `own_axis`, if any."""
    states = [lax.broadcasted_iota(int, table.shape, axis % table.ndim) for axis in (own_axis or 0, -1)]
    stays = own_axis is not None and states[0] == states[1]
    return rough_table(1.0 * (table > 0), noise, 0.9 * stay * (own_axis is not None), stays, power=3)
