"""Gaussians whose features are independent given the state."""

import functools
import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm import control
from jhmm.data.levels import Numbers
from jhmm.emissions import spread
from jhmm.emissions.base import Emission, split_missing
from jhmm.emissions.spread import Moments, Widths
from jhmm.emissions.tails import Norm
from jhmm.engine import sums_over_rows
from jhmm.numerics import any_mapped, einsum, safe_divide, safe_sqrt
from jhmm.parameters.checks import same_shape
from jhmm.parameters.fields import parameter
from jhmm.parameters.normal_priors import NormalInverseGamma
from jhmm.parameters.part import Terms
from jhmm.parameters.rules import Rules, any_entries, frozen_entries
from jhmm.parameters.tables import visited
from jhmm.struct import Tree, static
from jhmm.summaries import Frame


def _standardized(x: Array, means: Array, scales: Array) -> tuple[Array, Array]:
    """Return z, [K, D, n], which is 0 where x [D, n] is missing, and where it is observed."""
    x, seen = split_missing(x)
    return jnp.where(seen[None], x[None] - means[..., None], 0) * (1 / scales)[..., None], seen


def _moments(rows: tuple[Array, Array], means: Array, scales: Array) -> tuple[Array, Array]:
    """Return w z and w z**2, [K, D, n], for x [D, n] and weights w [K, n]."""
    z = _standardized(rows[0], means, scales)[0]
    weighted = z * rows[1][:, None]
    return weighted, weighted * z


@jax.custom_jvp
def _log_density(x: Array, means: Array, scales: Array) -> Array:
    """Return log densities, [K, n]."""
    z = (x[None] - means[..., None]) * (math.sqrt(0.5) / scales)[..., None]
    terms = jnp.where(jnp.isnan(x)[None], 0, z * z + (jnp.log(scales) + 0.5 * math.log(2 * math.pi))[..., None])
    # On a CPU a short written-out sum fuses into one loop, and a reduction does not.
    return -(functools.reduce(jnp.add, jnp.unstack(terms, axis=1)) if len(x) <= 40 else terms.sum(1))


def _by_x(change: Array, _: Array, x: Array, means: Array, scales: Array) -> Array:
    z, seen = _standardized(x, means, scales)
    return -(z / scales[..., None] * jnp.where(seen, change, 0)[None]).sum(1)


def _over_features(weights: Array, values: Array) -> Array:
    """Return sum_d weights[k, d] values[k, d, n]. As a contraction, its transpose is slow on JAX 0.12."""
    return (weights[..., None] * values).sum(1)


def _by_means(change: Array, _: Array, x: Array, means: Array, scales: Array) -> Array:
    return _over_features(change / scales, _standardized(x, means, scales)[0])


def _by_scales(change: Array, _: Array, x: Array, means: Array, scales: Array) -> Array:
    z, seen = _standardized(x, means, scales)
    return _over_features(change / scales, z * z - seen[None].astype(z.dtype))


_log_density.defjvps(_by_x, _by_means, _by_scales)


class _Diagonal(Emission):
    """What `Normal` and `DiagonalGaussian` share. It works on [K, D], with D = 1 for the first."""

    means: Array = parameter("location", axes="K")
    scales: Array = parameter("scale", axes="K", tied=True)
    tied: bool = static(default=False)
    options = ("tied",)
    closed_form = {"means": frozen_entries, "scales": any_entries}

    def _store(self, values: dict[str, Numbers]) -> None:
        same_shape(**values)
        super()._store(values | {"means": spread.held_means(values["means"], values["scales"])})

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
        x, weights = self._features(x), weights.T
        seen = ~jnp.isnan(x)
        count = jnp.broadcast_to((weights * seen[:1]).sum(1, keepdims=True), (len(weights), len(x)))
        if len(x) > 1:  # where whole steps are missing, or none, all features have one count
            by_feature = functools.partial(einsum, "kn,dn->kd", weights, seen.astype(weights.dtype))
            count = control.cond(any_mapped(jnp.any(seen != seen[:1])), by_feature, lambda: count)
        return Moments(Frame.at(*self._columns()), count, *sums_over_rows(_moments, (x, weights), *self._columns()))

    def objective(self, statistics: Moments) -> Terms:
        means, scales = self._columns()
        values = -jnp.log(scales / statistics.frame.values[1])
        values -= 0.5 * safe_divide(statistics.about(means, scales).second, statistics.count)
        return Terms(statistics.count, values).reshaped(*self.means.shape, 1)

    def _estimate(self, statistics: Moments, rules: Rules) -> tuple[Array, Array]:
        """Return the best means and scales, before any floor."""
        (means, scales), units, count = self._columns(), statistics.frame.values[1], statistics.count
        if isinstance(prior := rules.prior("scales"), NormalInverseGamma):
            prior = jax.tree.map(lambda values: values.reshape(len(values), -1), prior)
            statistics = statistics.with_row(prior.mean, prior.mean_count)
        means, squares = statistics.best_means(means, rules.movable("means", means))
        if isinstance(prior, NormalInverseGamma):
            squares, count = squares + 2 * prior.scale / units / units, count + prior.power()
        if rules.pattern("scales") is not None:  # pool in one unit for each group, which keeps the squares in range
            shared = rules.pooled("scales", units)
            squares, count = rules.pooled("scales", squares * (units / shared) ** 2), rules.pooled("scales", count)
            units = shared
        moves = visited(count) & rules.movable("scales", scales)
        return means, jnp.where(moves, units * safe_sqrt(safe_divide(squares, count)), scales)

    def update(self, statistics: Moments, rules: Rules) -> Self:
        means, scales = self._estimate(statistics, rules)
        scales = spread.floored(statistics.count, means, scales, self._columns()[1])
        return self._with_columns(means, rules.pooled("scales", scales))

    def collapsed(self, statistics: Moments, rules: Rules, x: Array | None) -> Array:
        means, scales = self._estimate(statistics, rules)
        spike = spread.on_one_value(None if rules.holds_apart("scales") else x, means, scales)
        return (spread.on_floor(statistics.count, means, scales) | spike) & rules.trains("scales")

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

    def sample(self, key: Array, states: Array, covariates: Tree = None) -> Array:
        means = self.means[states]
        return means + self.scales[states] * jax.random.normal(key, means.shape)

    def mean(self) -> Array:
        return self.means

    def variance(self) -> Array:
        return self.scales**2

    def to_scipy(self) -> Norm:
        return Norm(self.means, self.scales)


class Normal(_Diagonal):
    """The normal distribution, for one real number at each step.

    Args:
        means: [K].
        scales: The standard deviations, [K].
        tied: Whether all states share one scale. `fit` takes it too.
    """


class DiagonalGaussian(_Diagonal):
    """D normal features that are independent given the state.

    Args:
        means: [K, D].
        scales: The standard deviations, [K, D].
        tied: Whether all states share their scales. `fit` takes it too.
        features: The names of the columns to take from a table. Trainers fill it in.
    """

    means: Array = parameter("location", axes="K D")
    scales: Array = parameter("scale", axes="K D", tied=True)
    features: tuple[str, ...] | None = static(default=None)
