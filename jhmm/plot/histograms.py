"""The fitted densities over a histogram."""

import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import KeyPath

from jhmm import control
from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission
from jhmm.emissions.multinomial import Multinomial
from jhmm.emissions.scoring import for_data
from jhmm.emissions.walking import each_family, values_of
from jhmm.emissions.zero_inflated import ZeroInflated
from jhmm.engine import Packed, compiled, marginals, rehearse
from jhmm.inference.queries import require_generative
from jhmm.learning.setup import require_possible, total_log_likelihood
from jhmm.models.base import Model, Trained, model_in
from jhmm.models.preparation import prepare
from jhmm.numerics import einsum
from jhmm.plot import style
from jhmm.plot.choices import channel_path, choose_feature
from jhmm.struct import Tree

NUM_POINTS = 400
MOST_BINS = 80
MOST_ROWS = 512  # of covariates or lags, to average a state's density over


@functools.partial(compiled, runs=1)
def _occupancy(model: Model, packed: Packed) -> Any:
    """Return the posterior of the emission's own states, by row."""
    return marginals(model.chain(packed.inputs).replace(view=model.emitting), packed.replace(weights=None))[2]


def _of_channel(by_channel: Any, path: tuple[Any, ...]) -> Any:
    """Return a channel's own array, which channels with the same states share."""
    return by_channel[path[0]] if isinstance(by_channel, dict | tuple) else by_channel


@functools.partial(compiled, runs=1)
def _observed(emission: Emission, packed: Packed) -> Tree:
    """Return the rows at which each family has anything to score."""
    return each_family(lambda part, its: part.observed(part.read(its)), emission, packed.rows())


@functools.partial(compiled, runs=1)
def _curves(
    emission: Emission, steps: Steps, shares: Array, grid: Array, *, path: tuple[Hashable, ...], column: int
) -> Array:
    """Return each state's density, [points, K], summed over some steps by their `shares`, [n, K]."""
    observations = each_family(values_of, emission, steps)

    def at(value: Array) -> Array:
        def alone(keys: KeyPath, x: Array) -> Array:  # what is missing is marginalised out
            own = channel_path(keys) == path
            return jnp.where(own & (np.arange(x[0].size) == column), value, jnp.nan).reshape(x.shape[1:])

        row = jax.tree.map_with_path(alone, observations)
        rows = steps.replace(observations=jax.tree.map(lambda x: jnp.broadcast_to(x, (len(shares), *x.shape)), row))
        return einsum("nk,nk->k", shares, jnp.exp(_of_channel(for_data(emission, rows).scores(rows), path)))

    return control.map_rows(at, grid)


def _representatives(steps: Steps, weights: np.ndarray) -> tuple[Steps, np.ndarray]:
    """Return a few steps, and weights [n, K] on them that stand for those of all, with the same total by state."""
    count = 1 if steps.covariates is None and not jax.tree.leaves(steps.lags) else MOST_ROWS
    if len(weights) <= count:
        return steps, weights
    # Each state takes rows evenly spaced through its own weight, so that a rare one is not missed.
    count = max(count // weights.shape[1], min(count, 32))
    levels, totals = (np.arange(count) + 0.5) / count, weights.sum(0)
    rows = [np.searchsorted(own.cumsum(), levels * total) for own, total in zip(weights.T, totals, strict=True)]
    chosen, places = np.unique(np.concatenate(rows), return_inverse=True)
    shares = np.zeros((len(chosen), len(totals)))
    np.add.at(shares, (places, np.arange(len(totals)).repeat(count)), totals.repeat(count) / count)
    return jax.tree.map(lambda values: values[chosen], steps), shares


def _bins(values: np.ndarray, discrete: bool, bins: Any) -> np.ndarray:
    if bins is None and discrete:
        width = np.ceil((np.ptp(values) + 1) / MOST_BINS)
        return np.arange(values.min() - 0.5, values.max() + width, width)
    return np.histogram_bin_edges(
        values, int(np.clip(1.5 * len(values) ** 0.5, 5, MOST_BINS)) if bins is None else bins
    )


def densities(
    model: Model | Trained, data: Any, *, names: Any = None, feature: Any = None, bins: Any = None, ax: Any = None
) -> Any:
    """Draw a histogram of one feature, each state's density times its share of the data, and their sum.

    A density that depends on covariates or on earlier values is averaged over the state's steps.

    Args:
        names: A name for each of the emission's states.
        feature: Which to draw, by the name or number of its column or channel, or a pair of both; else the first.
        bins: The number of bars, or their edges.
    """
    style.matplotlib("pyplot")  # a missing extra shows before any work
    model = model_in(model)
    batch = prepare(model, data)
    require_generative(jax.eval_shape(type(model).dynamics, model))
    rehearse(_occupancy, model, batch.packed)
    packed, emission = batch.packed, model.observer
    steps = packed.on_host().rows()
    shown = choose_feature(emission, steps, feature)
    family = shown.family
    if isinstance(family, Multinomial) and family.num_trials is None:
        raise ValueError("One count of a Multinomial has no density without the total; give it num_trials=.")

    own = _observed(emission, packed)
    for key in shown.path:
        own = own[key]
    counts = np.zeros(packed.num_rows)
    counts[packed.real_rows()] = (
        1 if packed.weights is None else np.repeat(np.asarray(packed.weights), np.asarray(packed.lengths))
    )
    counts *= np.asarray(own)
    used = np.flatnonzero((counts > 0) & ~np.isnan(shown.values))
    values, counts = shown.values[used].astype(float), counts[used] / max(counts[used].sum(), 1e-300)
    label = shown.label(data)
    # A mass at zero has no height as a density.
    drawn = values != 0 if isinstance(family, ZeroInflated) and not family.is_discrete else np.ones(len(values), bool)
    if not drawn.any():
        raise ValueError(f"{label} has no values to draw.")
    if not drawn.all():
        label += f" (without the zeros, which are {counts[~drawn].sum():.0%})"
    weights = np.asarray(_of_channel(_occupancy(model, packed), shown.path), float)[used] * counts[:, None]
    if not np.isclose(weights.sum(), 1):
        require_possible(total_log_likelihood(model, packed), model, batch)

    grid = np.linspace(values[drawn].min(), values[drawn].max(), NUM_POINTS)
    grid = np.unique(grid.round()) if family.is_discrete else grid[(grid != 0) | drawn.all()]
    steps, shares = _representatives(jax.tree.map(lambda rows: rows[used], steps.unlabelled()), weights)
    curves = np.asarray(_curves(emission, steps, shares, grid.astype(float), path=shown.path, column=shown.column))
    names, edges = style.state_names(names, curves.shape[1]), _bins(values[drawn], family.is_discrete, bins)

    ax = style.one_axes(ax)
    heights = np.histogram(values[drawn], edges, weights=counts[drawn])[0] / np.diff(edges)
    gap = 0.5 if len(heights) <= 40 else 0  # which would swallow thin bars
    ax.bar(edges[:-1], heights, np.diff(edges), align="edge", color="#D5D5D5", edgecolor="white", linewidth=gap)
    lines, dotted = [], family.is_discrete and len(grid) <= MOST_BINS
    for state, color in enumerate(style.colors(len(names))):
        marker = style.MARKERS[state % len(style.MARKERS)] if dotted else None
        lines += ax.plot(grid, curves[:, state], color=color, marker=marker, markersize=3.5, linewidth=1.5)
    lines += ax.plot(grid, curves.sum(1), color="#333333", linestyle="--", linewidth=1)
    style.add_legend(ax, lines, [*names, "All"])
    ax.set(
        ylim=(0, min(ax.get_ylim()[1], 2 * heights.max())), ylabel="Probability" if family.is_discrete else "Density"
    )
    ax.set_xlabel(label, **style.LITERAL)
    if family.is_discrete:
        shown.mark_values(ax.xaxis)
    return ax
