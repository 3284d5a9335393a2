"""The parametric bootstrap."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.data.containers import Steps
from jhmm.emissions.scoring import remember
from jhmm.emissions.walking import each_family, values_of
from jhmm.engine import Packed, compiled, mapped, pack, rehearse
from jhmm.inference.sampling import simulate
from jhmm.learning.criteria import read_fitted
from jhmm.learning.em import run_em, to_fit
from jhmm.learning.loop import Run
from jhmm.learning.outcome import Fit
from jhmm.learning.setup import (
    EM_OPTIONS,
    Plan,
    count_observations,
    require_observations,
    with_ties_met,
)
from jhmm.memory import require_room
from jhmm.models.base import Generative, Model, as_generative
from jhmm.models.preparation import prepare_as_trained
from jhmm.numerics import is_traced, ranges
from jhmm.parameters.checks import read_count
from jhmm.parameters.part import refuse_unknown


def _groups(sizes: np.ndarray, exact: bool) -> tuple[list[np.ndarray], np.ndarray]:
    """Group sequences of like length, each group to be drawn at one width.

    Return each group's rows, [M, width], and where each row lies among those of all groups. A model with final
    weights must be drawn at the `exact` lengths.
    """
    kinds = sizes if exact else np.log2(sizes.max() / sizes).astype(int) // 3
    starts, places, groups = np.cumsum(sizes) - sizes, np.empty(len(sizes), int), list[np.ndarray]()
    for kind in np.unique(kinds):
        members = np.flatnonzero(kinds == kind)
        width = sizes[members].max()
        places[members] = sum(group.size for group in groups) + width * np.arange(len(members))
        groups.append(starts[members, None] + np.minimum(np.arange(width), sizes[members, None] - 1))
    return groups, ranges(places, sizes)


def _side_of(states: Array, sets: Array | None) -> Array | None:
    """Return each set, [n, K], if it holds the state drawn, and otherwise the other states."""
    return None if sets is None else sets == jnp.take_along_axis(sets, states[:, None], 1)


def _replicate(key: Array, model: Generative, rows: Steps, groups: list[Array], places: Array) -> Steps:
    """Draw rows like the data's: with their covariates, times and gaps, and labels where they have some."""

    def draw(key: Array, members: Array) -> tuple[Any, Any]:
        return simulate(key, model, len(members), jax.tree.map(lambda values: values[members], rows.given()))

    keys = jax.random.split(key, len(groups))
    drawn = [jax.vmap(draw)(jax.random.split(own, len(group)), group) for own, group in zip(keys, groups, strict=True)]
    states, steps = jax.tree.map(
        lambda *parts: jnp.concatenate([jax.lax.collapse(part, 0, 2) for part in parts])[places], *drawn
    )

    def with_gaps(new: Array, old: Array) -> Array:
        return jnp.where(jnp.isnan(old), jnp.nan, new.reshape(old.shape))

    seen = jax.tree.map(with_gaps, steps.observations, each_family(values_of, model.observer, rows))
    if rows.labels is None:
        return steps.replace(observations=seen)
    states = {name: states[name] for name in rows.labels} if isinstance(states, dict) else states
    labels = jax.tree.map(lambda new, old: jnp.where(old < 0, -1, new), states, rows.labels)
    allowed = rows.allowed if rows.allowed is None else jax.tree.map(_side_of, states, rows.allowed)
    return steps.replace(observations=seen, labels=labels, allowed=allowed)


@functools.partial(compiled, runs=1)
def _replicates(
    key: Array,
    model: Generative,
    rows: Steps,
    groups: list[Array],
    places: Array,
    weights: Array | None,
    *,
    count: int,
    sizes: tuple[int, ...],
) -> tuple[Generative, Packed, Array]:
    """Return the model, the data drawn and their number of observations, each along a leading axis."""

    def draw(key: Array) -> tuple[Generative, Packed, Array]:
        drawn = _replicate(key, model, rows, groups, places)
        packed = remember(model.observer, pack(drawn, drawn.blanks(), np.array(sizes), None, weights))
        return model, packed, count_observations(packed)

    return mapped(draw)(jax.random.split(key, count))


@functools.partial(compiled, runs=1)
def _to_fits(runs: Run, starts: Generative, packed: Packed, sizes: Array, plan: Plan) -> Fit:
    return mapped(to_fit, (0, 0, 0, 0, None))(runs, starts, packed, sizes, plan)


def bootstrap(key: Array, model: Fit | Model, data: Any, num_samples: int = 200, **options: Any) -> Fit:
    """Draw data sets like `data` from a fitted model, and run EM on each from that model, all in one `vmap`.

    Each has the data's lengths, gaps, covariates and times, and labels at the same steps. A set of states becomes its
    complement where it lacks the state drawn. A sequence of weight 3 is drawn three times.

    It takes the options of `fit_em`, and a `Fit` brings its own `freeze`, `tie` and `prior`.

    Returns:
        A `Fit` with a leading axis [num_samples]. The spread of `.model` over that axis is the uncertainty.
    """
    refuse_unknown(options, EM_OPTIONS, "bootstrap")
    given, plan, _, population = read_fitted(model, **options)
    if population is not None:
        raise ValueError("bootstrap draws no random effects; use jhmm.confidence_intervals and jhmm.scale_intervals.")
    model = with_ties_met(
        as_generative(given, "A {} is conditional on its observations, so it cannot draw new ones to bootstrap."), plan
    )
    batch, num_samples = prepare_as_trained(model, data), read_count(num_samples, "num_samples")
    packed = batch.packed
    if is_traced(packed.lengths, packed.offsets, packed.weights):
        raise ValueError("bootstrap lays its data sets out by the lengths and weights, so those cannot be traced.")
    dynamics = jax.eval_shape(type(model).dynamics, model)
    require_observations(batch)

    lengths = np.asarray(packed.lengths, int)
    weights = np.ones(len(batch)) if packed.weights is None else np.asarray(packed.weights, float)
    copies = np.ceil(weights) * (lengths > 0)
    require_room((num_samples, int(copies @ lengths), 8), "The bootstrap's data sets")
    chosen = np.repeat(np.arange(len(batch)), copies.astype(int))
    sizes = lengths[chosen]
    shares = None if packed.weights is None else weights[chosen] / copies[chosen]
    rows = (packed if is_traced(packed) else packed.on_host()).take(ranges(np.asarray(packed.offsets)[chosen], sizes))
    layout = _groups(sizes, dynamics.log_final is not None)

    def refit(plan: Plan) -> Fit:
        models, drawn, size = _replicates(
            key, model, rows, *layout, shares, count=num_samples, sizes=tuple(sizes.tolist())
        )
        return _to_fits(
            run_em(models, drawn, size, plan, ("samples",)), models, drawn, size, plan.replace(progress=False)
        )

    rehearse(refit, plan.replace(progress=False))
    return refit(plan)
