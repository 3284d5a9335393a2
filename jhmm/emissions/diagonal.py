"""Gaussians whose features are independent given the state."""

import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm import control
from jhmm.data.containers import Steps
from jhmm.emissions import spread
from jhmm.emissions.base import Emission, count_features, split_missing
from jhmm.emissions.spread import Moments, Widths
from jhmm.numerics import any_mapped, einsum, safe_divide
from jhmm.parameters.checks import read_positive, read_real, same_shape, stored
from jhmm.parameters.constraints import Constraint, Positive, Real
from jhmm.parameters.part import Rules
from jhmm.parameters.tables import visited
from jhmm.priors import NormalInverseGamma
from jhmm.struct import static


def _standardized(x: Array, means: Array, scales: Array) -> tuple[Array, Array]:
    """Return z, [K, D, n], which is 0 where x [D, n] is missing, and where it is observed."""
    x, seen = split_missing(x)
    return jnp.where(seen[None], x[None] - means[..., None], 0) * (1 / scales)[..., None], seen


@jax.custom_jvp
def _log_density(x: Array, means: Array, scales: Array) -> Array:
    """Return log densities, [K, n]."""
    z, seen = _standardized(x, means, math.sqrt(2) * scales)  # which takes in the square's factor of 1/2
    terms = z * z + jnp.where(seen[None], (jnp.log(scales) + 0.5 * math.log(2 * math.pi))[..., None], 0)
    # On a CPU a short written-out sum fuses into one loop, and a reduction does not.
    return -(functools.reduce(jnp.add, jnp.unstack(terms, axis=1)) if len(x) <= 40 else terms.sum(1))


def _by_x(change: Array, _: Array, x: Array, means: Array, scales: Array) -> Array:
    z, seen = _standardized(x, means, scales)
    return -(z / scales[..., None] * jnp.where(seen, change, 0)[None]).sum(1)


def _by_means(change: Array, _: Array, x: Array, means: Array, scales: Array) -> Array:
    return einsum("kd,kdn->kn", change / scales, _standardized(x, means, scales)[0])


def _by_scales(change: Array, _: Array, x: Array, means: Array, scales: Array) -> Array:
    z, seen = _standardized(x, means, scales)
    return einsum("kd,kdn->kn", change / scales, z * z - seen[None].astype(z.dtype))


# Written as contractions, which run several times faster than the sums that automatic differentiation makes.
_log_density.defjvps(_by_x, _by_means, _by_scales)


class _Diagonal(Emission):
    """What `Normal` and `DiagonalGaussian` share. It works on [K, D], with D = 1 for the first."""

    means: Array
    scales: Array
    tied: bool = static(default=False)

    def _assign_checked(self, means: Any, scales: Any, axes: str, tied: bool) -> None:
        means, scales = read_real(means, "means", axes), read_positive(scales, "scales", axes)
        same_shape(means=means, scales=scales)
        means, scales = spread.held_means(means, scales), spread.check_tied(scales, "scales", tied)
        self._assign(means=stored(means), scales=stored(scales), tied=bool(tied))

    def _columns(self) -> tuple[Array, Array]:
        return self.means.reshape(self.num_states, -1), self.scales.reshape(self.num_states, -1)

    def state_widths(self) -> Widths:
        means, scales = np.asarray(self.means), np.asarray(self.scales)
        return Widths(means.reshape(len(means), -1), scales.reshape(len(means), -1))

    def _with_columns(self, means: Array, scales: Array) -> Self:
        return self.replace_unchecked(means=means.reshape(self.means.shape), scales=scales.reshape(self.means.shape))

    def _features(self, x: Array) -> Array:
        return x.reshape(len(x), self.means.size // self.num_states).T

    def log_density(self, x: Array) -> Array:
        return _log_density(self._features(x), *self._columns()).T

    def statistics(self, x: Array, weights: Array) -> Moments:
        z, seen = _standardized(self._features(x), *self._columns())
        weights = weights.T
        count = control.cond(  # without gaps, all features have one count
            any_mapped(~seen.all()),
            lambda: einsum("kn,dn->kd", weights, seen.astype(weights.dtype)),
            lambda: jnp.broadcast_to(weights.sum(1, keepdims=True), z.shape[:2]),
        )
        weighted = z * weights[:, None]  # as contractions, these sums are slow on one version of JAX or another
        return Moments(count, weighted.sum(2), (weighted * z).sum(2))

    def _estimate(self, statistics: Moments, rules: Rules) -> tuple[Array, Array]:
        """Return the best means and scales, before any floor."""
        means, scales = self._columns()
        count, first, second = statistics.count, statistics.first, statistics.second
        extra_squares, extra_count = jnp.zeros(2)
        if rules.prior is not None:
            mean, mean_count, shape, scale = (field.reshape(means.shape) for field in jax.tree.leaves(rules.prior))
            z = (mean - means) / scales
            count, first, second = count + mean_count, first + mean_count * z, second + mean_count * z * z
            extra_squares, extra_count = 2 * scale / scales / scales, 2 * shape + 2 + (mean_count > 0)

        shift = jnp.where(visited(count) & ("means" not in rules.frozen), safe_divide(first, count), 0)
        squares = spread.variance_about(shift, count, first, second) + extra_squares
        count = statistics.count + extra_count
        if self.tied:
            squares, count = squares.sum(0, keepdims=True), count.sum(0, keepdims=True)
        return means + shift * scales, scales * jnp.sqrt(jnp.where(visited(count), safe_divide(squares, count), 1))

    def update(self, statistics: Moments, rules: Rules) -> Self:
        means, scales = self._estimate(statistics, rules)
        scales = spread.floored(statistics.count, means, scales, self._columns()[1])
        if self.tied:
            scales = jnp.broadcast_to(scales.max(0), scales.shape)
        return self._with_columns(means, scales)

    def collapsed(self, statistics: Moments, rules: Rules, x: Array | None) -> Array:
        means, scales = self._estimate(statistics, rules)
        spike = spread.on_one_value(None if self.tied or rules.prior else x, means, scales)
        return (spread.on_floor(statistics.count, means, scales) | spike) & ("scales" not in rules.frozen)

    def restate(self, statistics: Moments, other: Self) -> Moments:
        (means, scales), (new_means, new_scales) = self._columns(), other._columns()
        shift, ratio = (new_means - means) / scales, scales / new_scales
        second = spread.variance_about(shift, statistics.count, statistics.first, statistics.second)
        return Moments(statistics.count, (statistics.first - statistics.count * shift) * ratio, second * ratio * ratio)

    def read_prior(self, prior: Any, name: str) -> NormalInverseGamma:
        shape = self.means.shape
        return NormalInverseGamma.read(prior, name, mean=shape, mean_count=shape, shape=shape, scale=shape)

    def log_prior(self, prior: NormalInverseGamma | None) -> Array:
        if prior is None:
            return jnp.zeros(())
        power = 2 * prior.shape + 2 + (prior.mean_count > 0)
        squares = 0.5 * prior.mean_count * ((self.means - prior.mean) / self.scales) ** 2
        return -jnp.sum(power * jnp.log(self.scales) + prior.scale / self.scales / self.scales + squares)

    def constraints(self) -> dict[str, Constraint]:
        return {"means": Real(self.means, self.scales), "scales": Positive(self.scales, self.tied)}

    def start(self, key: Array, x: Array, weights: Array) -> Self:
        rows = x.reshape(len(x), -1)
        low, high = (jnp.nan_to_num(extreme(rows, 0, keepdims=True)) for extreme in (jnp.nanmin, jnp.nanmax))
        width = jnp.where(high > low, high - low, jnp.where(high == 0, 1, abs(high)))
        rough = self._with_columns(*(jnp.repeat(row, self.num_states, 0) for row in (low + (high - low) / 2, width)))

        def refine(before: Self, _: None) -> tuple[Self, Array]:
            statistics = before.statistics(x, weights)
            return before.update(statistics, Rules()), statistics.count

        # The second pass is about each state's own mean, and so exact.
        rough, counts = control.scan(refine, rough, length=2)
        means, scales = rough._columns()
        # A cluster of one point, or of repeated values, must not begin collapsed.
        typical = safe_divide((counts[1] * scales).sum(0), counts[1].sum(0))
        return self._with_columns(means, jnp.maximum(scales, 0.2 * typical[None]))

    def sample(self, key: Array, states: Array, covariates: Any = None) -> Array:
        means = self.means[states]
        return means + self.scales[states] * jax.random.normal(key, means.shape)

    def mean(self) -> Array:
        return self.means


class Normal(_Diagonal):
    """One real number a step, with `means` [K] and standard deviations `scales` [K].

    With `tied=True`, here or in `fit`, all states share one scale.
    """

    def __init__(self, means: Any, scales: Any, tied: bool = False) -> None:
        self._assign_checked(means, scales, "K", tied)

    @classmethod
    def template(cls, steps: Steps, num_states: int, tied: bool = False) -> Self:
        return cls(np.zeros(num_states), np.ones(num_states), tied)

    @property
    def num_states(self) -> int:
        return self.means.shape[-1]


class DiagonalGaussian(_Diagonal):
    """D independent features, with `means` [K, D] and standard deviations `scales` [K, D].

    With `tied=True`, here or in `fit`, all states share their scales. `features` names the columns to take
    from a DataFrame; trainers fill it in.
    """

    features: tuple[str, ...] | None = static(default=None)

    def __init__(self, means: Any, scales: Any, tied: bool = False, features: Any = None) -> None:
        self._assign_checked(means, scales, "K, D", tied)
        self._assign(features=spread.read_features(features, self.means.shape[1]))

    @classmethod
    def template(cls, steps: Steps, num_states: int, tied: bool = False) -> Self:
        shape = (num_states, count_features(steps, cls))
        return cls(np.zeros(shape), np.ones(shape), tied)

    @property
    def num_states(self) -> int:
        return self.means.shape[-2]

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.means.shape[-1:]
