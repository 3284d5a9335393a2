"""Starting models, made from the data."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.data.containers import Batch
from jhmm.data.lanes import Lanes, to_slots
from jhmm.data.reading import read
from jhmm.data.table import unpack
from jhmm.emissions.base import Emission, Spec
from jhmm.learning.clustering import cluster, moving_average, standardize
from jhmm.learning.setup import require_observations
from jhmm.models.hmm import HMM
from jhmm.numerics import in_working_precision, is_traced
from jhmm.parameters.checks import read_count
from jhmm.parameters.part import Part
from jhmm.struct import Struct, static
from jhmm.transitions.base import Transition
from jhmm.transitions.dense import Dense
from jhmm.transitions.stationary import Stationary


class Blueprint(Struct):
    """A model of the right shape, and which of its values are placeholders."""

    model: HMM
    draw_transition: bool = static()
    draw_emission: bool = static()
    exchangeable: bool = static()  # whether nothing given tells one state from another


def read_blueprint(
    family: Any,
    data: Any,
    num_states: int | None,
    initial: Any = None,
    transition: Any = None,
    final: Any = None,
    **options: Any,
) -> tuple[Blueprint, Batch]:
    """Check what is to be fitted against the data, and pack them."""
    table = (None if is_traced(data) else unpack(data)) if isinstance(data, Batch) else read(data)
    steps = jax.tree.map(to_slots, data.lanes.inputs) if table is None else table.steps
    if steps.num_rows == 0:
        raise ValueError("There is no data to train on: every sequence is empty.")

    transition = Dense if transition is None else transition
    if not isinstance(transition, type | Transition):
        transition = Dense(transition)
    if num_states is None:
        num_states = next((part.num_states for part in (transition, family) if isinstance(part, Part)), None)
    num_states = read_count(num_states, "num_states")
    if table is not None:
        _check_size(jax.tree.leaves(steps.observations), num_states, table.weights)

    draw_transition, draw_emission = isinstance(transition, type), not isinstance(family, Emission)
    if draw_transition:
        transition = transition.template(num_states)
    if isinstance(family, type) and issubclass(family, Emission):
        family = family.spec()
    if isinstance(family, Spec):
        family = family.template(steps, num_states, **options)
    elif draw_emission:
        raise ValueError(f"family is {family!r}, but must be a class from jhmm.emissions, such as Poisson.")
    elif options:
        raise ValueError(f"{min(options)}= applies to a family's class, but family is an instance already.")
    if transition.num_states != num_states:
        raise ValueError(f"num_states is {num_states}, but transition has {transition.num_states} states.")

    fixed = [steps.labels, final, None if initial is Stationary or isinstance(initial, Stationary) else initial]
    exchangeable = draw_emission and (draw_transition or transition.exchangeable) and all(x is None for x in fixed)
    if initial is None:
        at_first = transition.starts_at_first_state and steps.labels is None
        initial = np.arange(num_states) == 0 if at_first else np.full(num_states, 1 / num_states)
    model = HMM(initial, transition, family, final)
    if table is not None:
        table.check_with(model.check)
    batch = data if table is None or isinstance(data, Batch) else table.pack()
    require_observations(batch)
    return Blueprint(model, draw_transition, draw_emission, exchangeable), batch


def _check_size(channels: list[Any], num_states: int, weights: Any) -> None:
    """Refuse data too small for the model, which most often have their axes the wrong way round."""
    steps = len(channels[0])
    for x in channels:
        if x.ndim == 2 and x.shape[1] > steps:
            raise ValueError(
                f"data has more features ({x.shape[1]}) than steps ({steps}). If it is transposed, put time first; "
                "if each row is a sequence, pass jhmm.batch(data)."
            )
    if not is_traced(channels):
        steps = int(np.any([(x == x).reshape(steps, -1).any(1) for x in channels], axis=0).sum())
    if 0 < steps < num_states and weights is None:
        raise ValueError(f"There are more states ({num_states}) than observations ({steps}); lower num_states.")


class Excerpt(NamedTuple):
    """Some rows of packed data, [n], in stretches of consecutive steps."""

    x: Any
    labels: Array
    weights: Array
    progress: Array  # how far into its sequence each row lies, from 0 to 1


def excerpt(model: HMM, lanes: Lanes) -> Excerpt:
    """Return all rows, or of large data 32 stretches, so that a start costs less than a step of EM."""
    width = sum(leaf.size for leaf in jax.tree.leaves(lanes.inputs)) // lanes.num_slots
    stretch = max(model.num_states // 2, 128, min(4096, (1 << 17) // (model.num_states * width)))
    slots = jnp.arange(min(32 * stretch, lanes.num_slots))
    if len(slots) < lanes.num_slots:
        # Stretches begin at real steps, evenly spaced among those that count.
        sizes = lanes.lengths if lanes.weights is None else jnp.where(lanes.weights > 0, lanes.lengths, 0)
        ends = jnp.cumsum(sizes)
        rows = (slots // stretch * jnp.maximum(ends[-1] // 32, stretch) + slots % stretch) % jnp.maximum(ends[-1], 1)
        owners = jnp.searchsorted(ends, rows, side="right")
        slots = lanes.offsets[owners] + rows - (ends - sizes)[owners]
    lane, step = jnp.divmod(slots, lanes.shape[0])
    steps, marks = jax.tree.map(lambda values: values[step, ..., lane], (lanes.inputs, lanes.marks()))
    labels = jnp.full(len(slots), -1, jnp.int32) if steps.labels is None else steps.labels
    progress = (slots - lanes.offsets[marks.owners] + 0.5) / jnp.maximum(lanes.lengths[marks.owners], 1)
    return Excerpt(model.emission.read(steps), labels, marks.spread(lanes.weights), progress.clip(0, 1))


def _assignment(key: Array, draws: Array, attempt: Array, model: HMM, rows: Excerpt, longest: Array) -> Array:
    """Return a rough state for each row. Attempts differ in kind, as no one kind of start suits all data."""
    num_states = model.num_states

    # Most attempts cluster single steps. Every third clusters stretches of time by their level and spread,
    # which finds regimes that overlap step by step.
    points = standardize(model.emission.coordinates(key, rows.x), rows.weights)
    most_reach = jnp.maximum(jnp.minimum(jnp.sum(rows.weights > 0) / num_states, longest) / 8, 2).clip(max=512)
    reach = (most_reach ** draws[0]).astype(jnp.int32)
    stretches = moving_average(jnp.concatenate([points, abs(points)], 1), rows.weights, reach)
    points = jnp.where(attempt % 3 == 2, stretches, jnp.concatenate([points, 0 * points], 1))
    rounds = jnp.where(attempt % 3 == 1, 0, 8)  # seeds left as drawn vary more
    clusters = cluster(draws[2:].reshape(num_states, 2), points, rows.weights, rows.labels, rounds)

    # A left-to-right chain takes each sequence in equal parts, or in later attempts in unequal ones.
    warp = jnp.where(attempt == 0, 1, 2 ** (2 * draws[1] - 1))
    parts = (rows.progress**warp * num_states).astype(jnp.int32).clip(0, num_states - 1)
    return jnp.where(model.transition.is_left_to_right() & (attempt % 3 != 2) & (rows.labels < 0), parts, clusters)


def start_emission(model: HMM, rows: Excerpt, states: Array) -> HMM:
    """Return the model with its emission started from a state for each row."""
    members = jax.nn.one_hot(states, model.num_states) * rows.weights[:, None]
    members = jnp.where(members.any(0, keepdims=True), members, rows.weights[:, None])  # an empty state takes all
    return model.replace_unchecked(emission=model.emission.start(rows.x, members))


@jax.jit
def draw_start(key: Array, attempt: Array, blueprint: Blueprint, lanes: Lanes) -> HMM:
    """Return a starting model on packed data."""
    model, lanes = in_working_precision((blueprint.model, lanes))
    # All random numbers come from one call, as each call adds a good part of a second to compiling.
    entries = model.transition.table().size
    stay, noise, draws = jnp.split(jax.random.uniform(key, (3 + entries + 2 * model.num_states,)), [1, 1 + entries])
    if blueprint.draw_transition:
        model = model.replace_unchecked(transition=model.transition.start(0.9 * stay[0], noise))
    if not blueprint.draw_emission:
        return model
    rows = excerpt(model, lanes)
    return start_emission(
        model, rows, _assignment(jax.random.fold_in(key, 1), draws, attempt, model, rows, lanes.lengths.max())
    )


def initialize(
    key: Array,
    family: Any,
    data: Any,
    num_states: int | None = None,
    *,
    initial: Any = None,
    transition: Any = None,
    final: Any = None,
    **options: Any,
) -> HMM:
    """Return one starting model, as `fit` makes them, and with its arguments."""
    blueprint, batch = read_blueprint(family, data, num_states, initial, transition, final, **options)
    return draw_start(key, 0, blueprint, batch.lanes).named_after(batch.lanes.inputs)
