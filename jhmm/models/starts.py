"""What a model has at hand to draw its starting values from."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm import control
from jhmm.clustering import cluster, memberships, moving_average, on_three_scales, scrambled, standardize
from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission
from jhmm.emissions.independent import Channels
from jhmm.engine import Packed
from jhmm.models.moves import Guide, moved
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


class Excerpt(NamedTuple):
    """Some rows of packed data, [n], in stretches of consecutive steps."""

    steps: Steps
    weights: Array
    owners: Array  # the sequence
    progress: Array  # how far into its sequence each row lies, from 0 to 1
    places: Array | slice  # among all rows


def excerpt(packed: Packed, num_states: int) -> Excerpt:
    """Return all rows, or of large data 32 stretches, so that a start costs less than a step of EM."""
    width = sum(leaf.size for leaf in jax.tree.leaves(packed.inputs)) // packed.num_rows
    stretch = max(
        min(num_states * min(max(width, 2), 64) // 4, 4096), 128, min(4096, (1 << 17) // (num_states * width))
    )
    steps, marks, positions = packed.rows(), packed.marks(), packed.positions()
    rows: Array | slice = slice(None)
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
    return Excerpt(steps, marks.spread(packed.weights), marks.owners, progress.clip(0, 1), rows)


VALUES, LOGARITHMS, RANKS = range(3)
EQUAL, LASTING, SINGLE, RANDOM = range(4)
STEPS, LEVELS, SPREADS, ERAS, STRETCHES = range(5)
KINDS = np.array(
    [  # scale, weights of the features, what is clustered, rounds of k-means, whether moves are counted
        (VALUES, EQUAL, STEPS, 5, True),
        (LOGARITHMS, LASTING, STEPS, 5, False),
        (VALUES, LASTING, SPREADS, 5, True),
        (RANKS, LASTING, LEVELS, 5, True),
        (VALUES, LASTING, STEPS, 5, False),
        (RANKS, SINGLE, STEPS, 5, True),
        (VALUES, EQUAL, STRETCHES, 0, False),
        (VALUES, RANDOM, STEPS, 0, False),
        (LOGARITHMS, EQUAL, SPREADS, 5, True),
        (RANKS, EQUAL, STEPS, 0, True),
        (VALUES, SINGLE, ERAS, 1, True),
        (RANKS, EQUAL, ERAS, 5, True),
        (RANKS, RANDOM, SPREADS, 0, True),
        (VALUES, LASTING, LEVELS, 0, True),
        (LOGARITHMS, RANDOM, STEPS, 0, False),
        (VALUES, EQUAL, STRETCHES, 0, True),
    ],
    np.int32,
)


def _emphasis(points: Array, kind: Array, uniforms: Array, timed: bool) -> Array:
    """Return a weight for each of the standardised features [n, F]."""
    lasting = 0.5 + uniforms
    if timed:  # in units of the change from step to step, and less what noise alone would give
        likeness = safe_divide((points[1:] * points[:-1]).sum(0), (points * points).sum(0)).clip(0, 0.99)
        lasting = jnp.sqrt((likeness + 0.01) / (1 - likeness))
    single = uniforms * lasting == (uniforms * lasting).max()
    return lax.select_n(kind, jnp.ones_like(lasting), lasting, 0.02 + single, uniforms**2)


class Draw(NamedTuple):
    """One attempt at a start. Attempts differ in kind, as no one kind of start suits all data."""

    key: Array
    shared_key: Array  # of all attempts that are drawn together, which so share some of the work
    attempt: Array
    rows: Excerpt
    longest: Array  # sequence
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

    def _kind(self) -> tuple[Array, ...]:
        return jnp.unstack(jnp.asarray(KINDS)[self.attempt % len(KINDS)])

    def _keeps_states(self) -> Array:
        return self.attempt % 8 == 6

    def _clusters(self, uniforms: Array, coordinates: Array, labels: Any, timed: bool) -> Array:
        """Return each row's cluster, or -1, in the way of this attempt's kind."""
        num_states, weights = len(uniforms) // 2 - 1, self.rows.weights
        scale, emphasis, subject, rounds, _ = self._kind()
        points = on_three_scales(coordinates, weights)[scale]
        noise = scrambled(uniforms[0], points.shape[1] + num_states)
        points *= _emphasis(points, emphasis, noise[: points.shape[1]], timed)[None]
        most_reach = jnp.maximum(jnp.minimum(jnp.sum(weights > 0) / num_states, self.longest) / 8, 2).clip(max=512)
        reach = (most_reach ** uniforms[0]).astype(jnp.int32) if timed else 1
        if timed:
            sizes = jnp.where(subject == SPREADS, abs(points), 0)
            era = jnp.where(subject == ERAS, 6 * uniforms[1] * self.rows.progress, 0)[:, None]
            reach_now = jnp.where(subject == STEPS, 0, reach)
            points = moving_average(jnp.concatenate([points, sizes, era], 1), weights, reach_now)
        clusters = cluster(uniforms[2:].reshape(num_states, 2), points, weights, labels, rounds)

        # Each state is fitted to one stretch alone, so that the family's own likelihood then sorts the other rows.
        counted = jnp.cumsum(weights > 0)
        distances = abs(counted[None] - (noise[-num_states:] * counted[-1])[:, None])
        seeded = jnp.where(distances.min(0) <= 2 * reach + 1, distances.argmin(0), -1)
        return jnp.where((subject == STRETCHES) & (True if labels is None else labels < 0), seeded, clusters)

    def assign(
        self, uniforms: Array, coordinates: Array, labels: Any, left_to_right: Any = False, timed: bool = True
    ) -> Array:
        """Return rough memberships of K states, [n, K], from 2 K + 2 uniform numbers."""
        num_states, weights = len(uniforms) // 2 - 1, self.rows.weights
        if self.labelled:
            return memberships(labels, num_states, weights)

        def anew() -> Array:
            clusters = self._clusters(uniforms, coordinates, labels, timed)
            if left_to_right is not False:
                is_free = left_to_right & (True if labels is None else labels < 0)
                clusters = jnp.where(is_free, self._in_time(clusters, num_states, uniforms[1]), clusters)
            return memberships(clusters, num_states, weights)

        if (guide := self.guide) is None:
            return anew()

        def move() -> Array:
            # Some keep the states, and let only their transitions start anew.
            changed = moved(uniforms[0], guide, standardize(coordinates, weights), timed)
            return jnp.where(self._keeps_states(), guide.members, changed)

        members = control.cond(
            guide.is_wanted & jnp.logical_not(left_to_right),
            move,
            anew,
        )
        return (
            members
            if labels is None
            else jnp.where(labels[:, None] < 0, members, jax.nn.one_hot(labels, num_states) * weights[:, None])
        )

    def _in_time(self, clusters: Array, num_states: int, uniform: Array) -> Array:
        """Put clusters in their order in time. Every third attempt cuts each sequence into parts, at first equal."""
        weights, progress = self.rows.weights, self.rows.progress
        masses = (jax.ops.segment_sum(weights * each, clusters, num_states) for each in (progress, 1))
        in_time = jnp.where(clusters < 0, -1, jnp.argsort(jnp.argsort(safe_divide(*masses)))[clusters])
        warp = jnp.where(self.attempt == 0, 1, 2 ** (2 * uniform - 1))
        parts = (progress**warp * num_states).astype(jnp.int32).clip(0, num_states - 1)
        return jnp.where(self.attempt % 3 == 0, parts, in_time)

    def emission(self, emission: Emission, uniforms: Array, **options: Any) -> Emission:
        """Return a start for an emission whose states end in the K that `assign` gives."""
        return self.emission_and_moves(emission, uniforms, **options)[0]

    def emission_and_moves(self, emission: Emission, uniforms: Array, **options: Any) -> tuple[Emission, Array | None]:
        """As `emission`, with the moves between clusters, [K, K], or zeros for a kind that does not count them."""
        if "emission" not in self.drawn:
            return emission, None
        x = emission.read(self.rows.steps)
        members = self.assign(uniforms, emission.coordinates(self.shared_key, x), self.rows.steps.labels, **options)
        counts = self._kind()[-1] > 0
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
