"""The quantiles of a forecast: the smallest x with F(x) >= q, for its distribution function F."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.special import erfc, ndtri

from jhmm import control
from jhmm.emissions.predictive import Components, defines, map_components
from jhmm.emissions.quadrature import tabulate
from jhmm.emissions.tails import distribution_function
from jhmm.engine import compiled
from jhmm.inference.gaussian_sums import follow_autoregressions
from jhmm.inference.outlook import Outlook, emission_covariates, mixtures, where_defined
from jhmm.models.base import Model
from jhmm.numerics import einsum, float_dtype, limits
from jhmm.struct import Tree

MOST_NEWTON_STEPS = 12  # after which only bisection goes on


def _smallest(is_enough: Callable[[np.ndarray], np.ndarray], shape: tuple[int, ...], is_whole: bool) -> np.ndarray:
    """Return the smallest floats that pass a monotonic test, or NaN.

    It halves the list of all floats, not an interval. So it needs no bounds, and lands exactly on a jump.
    """
    unsigned = np.dtype(f"uint{limits().bits}").type
    sign, below = unsigned(1 << (limits().bits - 1)), np.zeros(shape, unsigned)

    def at(ranks: np.ndarray) -> np.ndarray:
        return np.where(ranks >= sign, ranks ^ sign, ~ranks).view(float_dtype())

    for bit in sign >> np.arange(limits().bits, dtype=unsigned):
        below = np.where(is_enough(at(below | bit).astype(float)), below, below | bit)
        if is_whole and np.all(at(below + bit) - at(below) <= 1):  # which leaves one whole number between them
            return np.floor(at(below + bit)) + 0
    return at(below + unsigned(1)) + 0  # which turns -0 into 0


def _of_gaussians(sides: Array, tails: Array, weights: Array, means: Array, variances: Array) -> Array:
    """Return the quantiles, [Q, D], that leave `tails` [Q] below them, or above them where `sides` is -1.

    It takes Newton steps on log F from the normal approximation, within the bounds of Cantelli's inequality.
    """
    centres, sides, tails = einsum("n,nd->d", weights, means)[None], sides[:, None], tails[:, None]
    deviations = jnp.sqrt(einsum("n,nd->d", weights, variances + (means - centres) ** 2))[None]
    offsets, rates = sides[..., None] * (means - centres).T[None], lax.rsqrt(2 * variances.T[None].clip(limits().tiny))

    def improve(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, x, lower, upper, _ = state
        z = (offsets - x[..., None]) * rates
        below = (weights[None, None] * erfc(z)).sum(2) / 2
        density = (weights[None, None] * rates * jnp.exp(-z * z)).sum(2) / math.sqrt(math.pi)
        lower, upper, excess = jnp.where(below < tails, x, lower), jnp.where(below < tails, upper, x), below / tails
        newton = x - jnp.log(excess) * below / density
        better = jnp.where(
            (newton >= lower) & (newton <= upper) & (count < MOST_NEWTON_STEPS), newton, (lower + upper) / 2
        )
        goes_on = (abs(excess - 1) > 32 * limits().eps) & (abs(better - x) > 4 * limits().eps * abs(x))
        return count + 1, jnp.where(goes_on, better, x), lower, upper, goes_on.any() & (count < 4 * limits().bits)

    odds = jnp.sqrt(tails / (1 - tails))
    first: tuple[Array, ...] = (
        jnp.array(0),
        ndtri(tails) * deviations,
        -deviations / odds,
        deviations * odds,
        jnp.array(True),
    )
    return centres + sides * control.while_loop(lambda state: state[-1], improve, first)[1]


def _with_distribution(own: Components) -> Components:
    has_formula = any(defines(own.family, name) for name in ("to_scipy", "tails"))
    return own.replace(family=tabulate(own.family)) if defines(own.family, "logpdf") and not has_formula else own


@functools.partial(compiled, runs=1)
def _distributions(model: Model, outlook: Outlook, sides: Array, tails: Array) -> tuple[Tree, Tree, Tree]:
    """Return, by channel, the `Components` of all N H steps, the means of angles, and autoregressions' quantiles."""

    def lagged(own: Outlook) -> Tree:
        return follow_autoregressions(model, own, functools.partial(_of_gaussians, sides, tails), keeps_shape=True)

    def at(probs: Array, covariates: Tree) -> tuple[Tree, Tree]:
        components = mixtures(model, probs, covariates)
        directions = map_components(lambda own: own.mean() if own.is_angle else None, components)
        return map_components(_with_distribution, components), directions

    probs = jnp.exp(jax.vmap(lambda own: own.asked(own.log_probs))(outlook))
    probs, covariates = jax.tree.map(
        lambda each: lax.collapse(each, 0, 2), (probs, emission_covariates(model, outlook))
    )
    plain = at(probs, None) if covariates is None else jax.vmap(at)(probs[:, None], covariates)
    return *plain, jax.tree.map(lambda each: lax.collapse(each, 0, 2).swapaxes(0, 1), control.map_rows(lagged, outlook))


def _of_mixtures(levels: np.ndarray, own: Components, directions: np.ndarray | None) -> np.ndarray:
    """Return the quantiles, [Q, n, ...], of n concrete mixtures. For angles, the circle is cut opposite the mean."""
    weights = np.asarray(own.weights, float)
    of_states = distribution_function(own.family, by_row=weights.ndim == 3)
    weights = weights.reshape(len(weights), -1)
    zeros = np.zeros(len(weights)) if own.zeros is None else np.asarray(own.zeros, float).ravel()
    totals, column = weights.sum(1) + zeros, (-1, *[1] * len(own.shape))
    weights, zeros = weights / totals[:, None], (zeros / totals).reshape(column)

    def on_line(x: np.ndarray) -> np.ndarray:
        return np.einsum("nc,nc...->n...", weights, of_states(x)) + zeros * (x >= 0)

    def unwound(x: np.ndarray) -> np.ndarray:
        turns = np.round(x / (2 * math.pi))
        return on_line(x - 2 * math.pi * turns) + turns

    cut = 0 if directions is None else np.asarray(directions, float).reshape(-1, *own.shape) - math.pi
    before = 0 if directions is None else unwound(np.asarray(cut))

    def is_enough(level: float, x: np.ndarray) -> np.ndarray:
        reached = on_line(x) if directions is None else unwound(x.clip(cut, cut + 2 * math.pi)) - before
        return reached >= level - 4 * float(limits().eps) * min(level, 1 - level)  # a tie may have been rounded

    shape, is_whole = (len(weights), *own.shape), getattr(own.family, "support", None) in ("count", "binary")
    return np.stack([_smallest(functools.partial(is_enough, level), shape, is_whole) for level in levels.tolist()])


def quantiles(model: Model, outlook: Outlook, levels: np.ndarray) -> Tree:
    """Return the quantiles of each channel, [Q, N, H, ...], for a concrete outlook of N sequences and levels [Q]."""
    sides, tails = (each.astype(float_dtype()) for each in (np.where(levels > 0.5, -1, 1), np.fmin(levels, 1 - levels)))
    components, directions, lagged = jax.device_get(_distributions(model, outlook, sides, tails))
    leading = len(levels), len(outlook.log_probs) * outlook.horizon
    with np.errstate(all="ignore"):  # the search passes through the largest floats
        found = where_defined(functools.partial(_of_mixtures, levels), leading, components, lagged, directions)
    return jax.tree.map(lambda each: each.reshape(len(levels), -1, outlook.horizon, *each.shape[2:]), found)
