"""The parametric bootstrap."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.analysis.features import each_family, values_of
from jhmm.data.containers import Batch, Steps
from jhmm.data.lanes import pack, slots_of, to_slots
from jhmm.learning.em import fit_em
from jhmm.learning.outcome import Fit
from jhmm.learning.setup import require_observations
from jhmm.memory import require_room
from jhmm.models.base import Model
from jhmm.models.preparation import prepare_as_trained
from jhmm.numerics import in_working_precision, is_traced, to_device
from jhmm.parameters.checks import read_count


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
    return groups, slots_of(places, sizes)


def _replicate(key: Array, model: Model, rows: Steps, groups: list[Array], places: Array) -> Steps:
    """Draw rows like the data's: with their covariates, their gaps, and labels where they have some."""

    def draw(key: Array, members: Array) -> tuple[Any, Any]:
        return model.simulate(key, len(members), jax.tree.map(lambda values: values[members], rows.covariates))

    keys = jax.random.split(key, len(groups))
    drawn = [jax.vmap(draw)(jax.random.split(own, len(group)), group) for own, group in zip(keys, groups, strict=True)]
    states, observations = jax.tree.map(
        lambda *parts: jnp.concatenate([jax.lax.collapse(part, 0, 2) for part in parts])[places], *drawn
    )

    def with_gaps(new: Array, old: Array) -> Array:
        return jnp.where(jnp.isnan(old), jnp.nan, new.reshape(old.shape))

    observations = jax.tree.map(
        with_gaps, model.observer.decode(observations), each_family(values_of, model.observer, rows)
    )
    if rows.labels is None:
        return Steps(observations, None, rows.covariates)
    states = {name: states[name] for name in rows.labels} if isinstance(states, dict) else states
    labels = jax.tree.map(lambda new, old: jnp.where(old < 0, -1, new), states, rows.labels)
    return Steps(observations, labels, rows.covariates)


@jax.jit
def _replicates(keys: Array, model: Model, rows: Steps, groups: list[Array], places: Array) -> Steps:
    model, rows = in_working_precision((model, rows))
    return jax.vmap(functools.partial(_replicate, model=model, rows=rows, groups=groups, places=places))(keys)


def bootstrap(key: Array, model: Model, data: Any, num_samples: int = 200, **options: Any) -> Fit:
    """Draw data sets like `data` from a fitted model, and run EM on each from that model, all in one `vmap`.

    Each has the data's lengths, gaps and covariates, and labels at the same steps. A sequence of weight 3 is
    drawn three times. It takes the options of `fit_em`.

    Returns:
        A `Fit` with a leading axis [num_samples]. The spread of `.model` over that axis is the uncertainty.
    """
    batch, num_samples = prepare_as_trained(model, data), read_count(num_samples, "num_samples")
    lanes = batch.lanes
    if is_traced(lanes.lengths, lanes.offsets, lanes.weights):
        raise ValueError("bootstrap lays its data sets out by the lengths and weights, so those cannot be traced.")
    if model.dynamics().conditional:
        raise ValueError("This model is conditional on its observations, so it cannot draw new ones to bootstrap.")
    require_observations(batch)

    lengths = np.asarray(lanes.lengths, int)
    weights = np.ones(len(batch)) if lanes.weights is None else np.asarray(lanes.weights, float)
    copies = np.ceil(weights) * (lengths > 0)
    require_room((num_samples, int(copies @ lengths), 8), "The bootstrap's data sets")
    chosen = np.repeat(np.arange(len(batch)), copies.astype(int))
    sizes, slots = lengths[chosen], slots_of(np.asarray(lanes.offsets)[chosen], lengths[chosen])
    shares = None if lanes.weights is None else jnp.asarray(weights[chosen] / copies[chosen], float)

    def refit(rows: Steps) -> Fit:
        packed = Batch(pack(rows, rows.blanks(), sizes, None, shares), None, to_device(False), int(sizes.max()))
        return fit_em(model, packed, **options)

    rows = jax.tree.map(lambda values: to_slots(values)[slots], lanes.inputs)
    layout = _groups(sizes, model.dynamics().log_final is not None)
    return jax.vmap(refit)(_replicates(jax.random.split(key, num_samples), model, rows, *layout))
