"""Carry a switching autoregression into the future, as a sum of Gaussians.

Given the path of states, the last p values are Gaussian: with slopes A, an intercept b and noise Q, their mean m and
covariance C give the next value the mean b + A m and the covariance A C A' + Q. Paths multiply at each step, so
Gaussians that lie close are merged into one with the same two moments, for each state. The mean and the variance
therefore stay exact, even if a state keeps just one Gaussian. For quantiles it keeps more, to hold the shape.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jhmm import control
from jhmm.chain.semirings import LINEAR
from jhmm.data.containers import Steps
from jhmm.data.lags import GAP
from jhmm.emissions.autoregression import Autoregression
from jhmm.emissions.predictive import Components, map_components
from jhmm.emissions.scoring import as_lags
from jhmm.inference.outlook import Outlook, emission_covariates, mixtures
from jhmm.models.base import Model
from jhmm.numerics import diagonal, einsum, safe_divide, safe_ratio
from jhmm.struct import Tree

MOST_NUMBERS = 1 << 24  # in the covariances of all Gaussians

Summarize = Callable[[Array, Array, Array], Array]
"""From the weights [n], means [n, D] and variances [n, D] of a sum of Gaussians to a statistic, [..., D]."""


class _Gaussians(NamedTuple):
    """For each of S inner states, M Gaussians of the L = p D lags, the latest first."""

    weights: Array  # [S, M], which add up to 1 over both axes
    means: Array  # [S, M, L]
    covariances: Array  # [S, M, L, L]


def _emit(before: _Gaussians, components: Components) -> _Gaussians:
    """Return the Gaussians after one more value. Each becomes one for each of its state's components."""
    family: Autoregression = components.family
    assert components.weights is not None
    shares, chosen = lax.top_k(components.weights, min(components.width, family.num_states))
    slopes, kept = family.as_slopes(family.weights)[chosen], before.means.shape[2] - family.intercepts.shape[1]

    def by_component(values: Array) -> Array:
        return jnp.broadcast_to(values[:, None], (*shares.shape, *values.shape[1:]))

    means = family.intercepts[chosen][:, :, None] + einsum("sjdl,sml->sjmd", slopes, before.means)
    across = einsum("sjdl,smlk->sjmdk", slopes, before.covariances)
    own = einsum("sjmdk,sjek->sjmde", across, slopes) + family.covariances[chosen][:, :, None]
    across, older = across[..., :kept], by_component(before.covariances[..., :kept, :kept])
    after = _Gaussians(
        shares[..., None] * before.weights[:, None],
        jnp.concatenate([means, by_component(before.means[..., :kept])], -1),
        jnp.block([[own, across], [across.mT, older]]),
    )
    return jax.tree.map(lambda values: lax.collapse(values, 1, 3), after)


def _averages(values: Array, weights: Array, cells: Array, num_cells: int) -> Array:
    """Return the weighted mean of rows [n, F] in each cell, [num_cells, F]."""
    sums = jax.ops.segment_sum(
        jnp.pad(values, ((0, 0), (1, 0)), constant_values=1) * weights[:, None], cells, num_cells
    )
    return safe_divide(sums[:, 1:], sums[:, :1])


def _partition(weights: Array, means: Array, variances: Array, num_features: int, num_splits: int) -> Array:
    """Put Gaussians into 2 ** num_splits cells, [n], as a k-d tree does.

    A cell is split at the average of the mean or standard deviation that varies most in it, relative to their widths.
    """
    size, num_cells = means.shape[1], 1 << num_splits
    features = jnp.concatenate([means - einsum("n,nl->l", weights, means)[None], jnp.sqrt(variances.clip(0))], 1)

    def split(_: Array, cells: Array) -> Array:
        centres = _averages(features, weights, cells, num_cells)[cells]
        # A lag that was observed has no width but its rounding, so the latest value's width is a floor.
        floors = 0.1 * jnp.tile(centres[:, size : size + num_features], (1, size // num_features))
        offsets = safe_divide(features - centres, jnp.tile(jnp.maximum(centres[:, size:], floors), (1, 2)))
        widest = _averages(offsets**2, weights, cells, num_cells).argmax(1)
        return 2 * cells + (jnp.take_along_axis(offsets, widest[cells, None], 1)[:, 0] > 0)

    first = jnp.zeros(len(weights), jnp.int32)
    return control.fori_loop(0, num_splits, split, first) if num_splits else first


def _merge(gaussians: _Gaussians, move: Callable[[Array], Array], num_features: int, num_splits: int) -> _Gaussians:
    """Move to the next state, and merge the Gaussians that then share a state and a cell.

    Weighted moments add, so they pass through the transition as probabilities do. They are taken about the centre of
    each cell, where they do not cancel.
    """
    (num_states, count, size), num_cells = gaussians.means.shape, 1 << num_splits
    weights, means, covariances = (lax.collapse(values, 0, 2) for values in gaussians)
    fixed = lax.stop_gradient((weights, means, diagonal(covariances)))
    cells = _partition(*fixed, num_features, num_splits)
    centres = _averages(fixed[1], fixed[0], cells, num_cells)
    offsets = means - centres[cells]
    squares = lax.collapse(covariances + offsets[:, :, None] * offsets[:, None], 1, 3)
    moments = weights[:, None] * jnp.concatenate([jnp.ones((len(weights), 1)), offsets, squares], 1)
    places = jnp.arange(len(weights)) // count * num_cells + cells
    sums = jax.ops.segment_sum(moments, places, num_states * num_cells).reshape(num_states, -1)
    sums = jax.vmap(move, 1, 1)(sums).reshape(num_states, num_cells, -1)
    shifts, squares = jnp.split(safe_ratio(sums[..., 1:], sums[..., :1]), [size], -1)
    covariances = squares.reshape(*shifts.shape, size) - shifts[..., None] * shifts[..., None, :]
    return _Gaussians(sums[..., 0] / sums[..., 0].sum(), centres[None] + shifts, covariances)


def _splits_for(num_states: int, num_lags: int) -> int:
    """Return the splits that give 64 cells for a few lags and up to 512 for many, or fewer if memory calls for it."""
    affordable = (MOST_NUMBERS // (num_states * num_lags**2)).bit_length() - 1
    return max(min(5 + (max(num_lags, 2) - 1).bit_length(), 9, affordable), 3)


def follow_autoregressions(model: Model, outlook: Outlook, summarize: Summarize, keeps_shape: bool = False) -> Tree:
    """Return a statistic at each step after one sequence, [H, ...], for each channel that looks back, or else None.

    Args:
        keeps_shape: Each state keeps many Gaussians, where one is enough for the first two moments.
    """
    if outlook.lags is None:
        return as_lags(model.observer, None)
    (num_steps, num_states), operator = outlook.log_probs.shape, model.dynamics().transition.step(LINEAR)
    following = jax.tree.map(lambda values: jnp.roll(values, -1, 0)[..., None], outlook.given)

    def follow(by_step: Components, lags: Array | None) -> Array | None:
        if lags is None:
            return None
        if not isinstance(by_step.family, Autoregression) or by_step.zeros is not None:
            raise ValueError(
                "Of the families that look back, only Gaussian autoregressions have moments and quantiles."
            )
        num_splits = _splits_for(num_states, lags.size) if keeps_shape else 0
        shape, num_features = (num_states, 1 << num_splits), lags.shape[1]

        def step(before: _Gaussians, ahead: tuple[Components, Steps]) -> tuple[_Gaussians, Array]:
            after = _emit(before, ahead[0])
            latest = (after.means[..., :num_features], diagonal(after.covariances)[..., :num_features])
            found = summarize(*(lax.collapse(values, 0, 2) for values in (after.weights, *latest)))
            merged = _merge(after, lambda values: operator(values[:, None], ahead[1])[:, 0], num_features, num_splits)
            return merged, found.reshape(found.shape[:-1] + by_step.shape)

        first = _Gaussians(
            jnp.zeros(shape).at[:, 0].set(jax.nn.softmax(outlook.log_probs[0])),
            jnp.tile(jnp.where(lags == GAP, jnp.nan, lags).reshape(1, 1, -1), (*shape, 1)),
            jnp.zeros((*shape, lags.size, lags.size)),
        )
        return outlook.asked(control.scan(step, first, (by_step, following))[1])

    def by_state(covariates: Tree) -> Tree:
        return mixtures(model, jnp.eye(num_states), covariates, not outlook.has_local_states)

    components = jax.vmap(by_state, axis_size=num_steps)(emission_covariates(model, outlook))
    return map_components(follow, components, outlook.lags)
