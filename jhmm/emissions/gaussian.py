"""Gaussians with a full covariance."""

import functools
import math
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve

from jhmm import control
from jhmm.data.containers import Steps
from jhmm.data.levels import Numbers
from jhmm.emissions import spread
from jhmm.emissions.base import Emission, one_array, split_missing
from jhmm.emissions.diagonal import DiagonalGaussian
from jhmm.emissions.gaps import Marginal, all_patterns, fold_gaps, has_few_patterns, if_gaps, times_by_pattern
from jhmm.emissions.spread import Moments, Widths, outer
from jhmm.emissions.tails import Norm
from jhmm.engine import compiled, sums_over_rows
from jhmm.numerics import (
    cholesky,
    diagonal,
    eigh,
    einsum,
    inverse_of_lower,
    is_traced,
    limits,
    namespace,
    safe_divide,
    safe_sqrt,
    with_derivatives_of,
)
from jhmm.parameters.constraints import Constraint, Real
from jhmm.parameters.fields import parameter
from jhmm.parameters.normal_priors import NormalInverseWishart
from jhmm.parameters.part import Terms
from jhmm.parameters.rules import Rules, frozen_states, whole_states
from jhmm.parameters.tables import visited
from jhmm.struct import Tree, static
from jhmm.summaries import Frame


def _log_normalizer(factors: Array, num_seen: Array | int) -> Array:
    return jnp.log(diagonal(factors)).sum(-1) + 0.5 * math.log(2 * math.pi) * num_seen


def _by_products(lower: Array, shift: Array, z: Array) -> Array:
    white = einsum("kij,kjn->kin", lower, z) + shift[..., None]
    return (white * white).sum(1)


def _written_out(lower: Array, shift: Array, z: Array) -> Array:
    features = jnp.unstack(z, axis=1)
    rows = (jnp.split(row, len(features), axis=1)[: i + 1] for i, row in enumerate(jnp.unstack(lower, axis=1)))
    white = (functools.reduce(jnp.add, map(jnp.multiply, row, features)) for row in rows)
    return functools.reduce(jnp.add, map(jnp.square, white))


@compiled
def _squared_lengths(lower: Array, shift: Array, z: Array) -> Array:
    """Return |L z + shift|^2, [K, n], for triangular L [K, D, D], z [K, D, n], and a shift [K, D] whose value is 0.

    Written out, it fuses into one loop that is several times faster, but the code grows as D^2.
    """
    return (with_derivatives_of(_by_products, _written_out) if z.shape[1] <= 20 else _by_products)(lower, shift, z)


def _times_roots(rows: tuple[Array, Array]) -> tuple[Array, Array]:
    """Return w z and w, [K, D, n], from sqrt(w) z and sqrt(w)."""
    z, roots = rows
    return z * roots, jnp.broadcast_to(roots * roots, z.shape)


class Gaussian(Emission):
    """The multivariate normal distribution, for D correlated features.

    Args:
        means: [K, D].
        covariances: [K, D, D].
        tied: Whether all states share one covariance. `fit` takes it too.
        features: The names of the columns to take from a table. Trainers fill it in.
    """

    means: Array = parameter("real", 0, axes="K D", prior=NormalInverseWishart)
    covariances: Array = parameter("covariance", axes="K D D", prior=NormalInverseWishart, tied=True)
    tied: bool = static(default=False)
    features: tuple[str, ...] | None = static(default=None)

    options = ("tied",)
    closed_form = {"means": frozen_states, "covariances": whole_states}

    def _store(self, values: dict[str, Numbers]) -> None:
        super()._store(values)
        variances = namespace(values).diagonal(values["covariances"], axis1=1, axis2=2)
        spread.held_means(values["means"], variances**0.5)

    @classmethod
    def template(cls, steps: Steps, num_states: int, **options: Any) -> Self:
        template, x = super().template(steps, num_states, **options), one_array(steps, cls)
        if not is_traced(x):
            widths = np.fmax.reduce(x, 0).astype(float) - np.fmin.reduce(x, 0)
            beyond = (widths > 0) & (widths < 1e4 * limits().tiny ** 0.5) | (widths > limits().max ** 0.5)
            if np.any(beyond & np.isfinite(widths)):
                raise ValueError(
                    f"Feature {np.argmax(beyond)} has a variance that {limits().dtype} cannot hold; rescale it."
                )
        return template

    def state_widths(self) -> Widths:
        return Widths(np.asarray(self.means), spread.deviations(self.covariances))

    def _identity(self) -> Array:
        return jnp.broadcast_to(jnp.eye(self.means.shape[1]), self.covariances.shape)

    def _in_units(self) -> tuple[Array, Array]:
        """Return the standard deviations, [K, D], as constants, and the covariances in those units."""
        scales = lax.stop_gradient(jnp.sqrt(diagonal(self.covariances)))
        return scales, self.covariances / scales[:, :, None] / scales[:, None, :]

    def _complete(self, x: Array) -> tuple[Array, Array]:
        """Return z, [K, D, n], which is 0 for rows with any gap, and which rows have none."""
        x, seen = split_missing(x.T)
        complete = seen.all(0)
        centred = jnp.where(complete[None, None], x[None] - self.means[..., None], 0)
        return centred * (1 / self._in_units()[0])[..., None], complete

    def _marginal(self, row: Array) -> tuple[Array, Marginal]:
        """Return, for one row [D], z, [K, D], and the distribution of its observed features."""
        scales, correlations = self._in_units()
        row, seen = split_missing(row[None])
        return jnp.where(seen, row - self.means, 0) / scales, Marginal.of(correlations, seen)

    def _by_pattern(self, x: Array) -> tuple[Array, Array, Marginal]:
        """Return z, [K, D, n], which is 0 at gaps, each row's pattern of gaps, [M, n], and their marginals, [M, K]."""
        (scales, correlations), (x, seen) = self._in_units(), split_missing(x.T)
        z = jnp.where(seen[None], x[None] - self.means[..., None], 0) * (1 / scales)[..., None]
        patterns, rows = all_patterns(seen)
        return z, rows, Marginal.of(correlations[None], patterns[:, None])

    def _complete_scores(self, x: Array) -> Array:
        """Return the log densities, [K, n], which are 0 for rows with any gap."""
        scales, correlations = self._in_units()
        factors = cholesky(correlations)
        # z is taken about constant copies of the parameters, so that their gradient needs no array [K, D, n] for it.
        fixed = jax.lax.stop_gradient(self)
        z, complete = fixed._complete(x)
        inverses = inverse_of_lower(factors)
        log_norms = _log_normalizer(factors, x.shape[1]) + jnp.log(scales).sum(1)
        shift = (inverses * ((fixed.means - self.means) / scales)[:, None]).sum(2)
        lengths = _squared_lengths(inverses * (fixed._in_units()[0] / scales)[:, None], shift, z)
        return jnp.where(complete[None], -0.5 * lengths - log_norms[:, None], 0)

    def log_density(self, x: Array) -> Array:
        scales = self._in_units()[0]

        def by_pattern() -> Array:
            z, rows, marginals = self._by_pattern(x)
            log_norms = einsum("mk,mn->kn", marginals.log_normalizer(scales[None]), rows)
            white = times_by_pattern(marginals.whitener(), rows, z)
            return -0.5 * functools.reduce(jnp.add, jnp.unstack(white * white, axis=1)) - log_norms

        if has_few_patterns(x):
            return if_gaps(x, by_pattern, lambda: self._complete_scores(x)).T

        def with_gaps(row: Array) -> Array:
            z, marginal = self._marginal(row)
            return -0.5 * (marginal.whiten(z[..., None]) ** 2).sum((1, 2)) - marginal.log_normalizer(scales)

        def add(scores: Array, rows: Array, flags: Array) -> Array:
            return scores.at[rows].add(jax.vmap(with_gaps)(jnp.where(flags[:, None], x[rows], jnp.nan)))

        scores = self._complete_scores(x).T
        return if_gaps(x, lambda: fold_gaps(add, scores, x), lambda: scores)

    def statistics(self, x: Array, weights: Array) -> Moments:
        def sums(z: Array, left: Array) -> tuple[Array, Array, Array]:
            roots = safe_sqrt(weights.T * self.observed(x)[None])  # so that one array serves both sums
            z *= roots[:, None]
            first, count = sums_over_rows(_times_roots, (z, roots[:, None]))
            return count[:, :1], first, einsum("kin,kjn->kij", z, z) + left

        return Moments(Frame.at(self.means, self._in_units()[0]), *self.completed(x, weights, sums))

    def _conditional(self, row: Array) -> tuple[Array, Array]:
        """Return, for one row, the mean and the covariance of z given the features that are observed."""
        z, marginal = self._marginal(row)
        fillers, left = marginal.completion()
        return einsum("kij,kj->ki", fillers, z), left

    def completed(self, x: Array, weights: Array, finish: Callable[[Array, Array], Tree] = lambda *both: both) -> Tree:
        """Return z, [K, D, n], with expected values in the gaps, and the weighted sum of their covariances.

        `finish` is applied to those within each branch, so that z need not be stored.
        """

        def without_gaps() -> tuple[Array, Array]:
            return self._complete(x)[0], jnp.zeros_like(self.covariances)

        def by_pattern() -> tuple[Array, Array]:
            z, rows, marginals = self._by_pattern(x)
            fillers, left = marginals.completion()
            counts = einsum("kn,mn->mk", weights.T, rows)
            return times_by_pattern(fillers, rows, z), (counts[..., None, None] * left).sum(0)

        def add(totals: tuple[Array, Array], rows: Array, flags: Array) -> tuple[Array, Array]:
            z, left = jax.vmap(self._conditional, out_axes=-1)(jnp.where(flags[:, None], x[rows], jnp.nan))
            own = weights[rows] * flags[:, None]
            return totals[0].at[..., rows].add(z), totals[1] + einsum("kijn,nk->kij", left, own)

        with_gaps = by_pattern if has_few_patterns(x) else lambda: fold_gaps(add, without_gaps(), x)
        return if_gaps(x, lambda: finish(*with_gaps()), lambda: finish(*without_gaps()))

    def objective(self, statistics: Moments) -> Terms:
        units, count = statistics.frame.values[1], statistics.count
        factors = cholesky(self.covariances / units[:, :, None] / units[:, None, :])
        squares = diagonal(cho_solve((factors, True), statistics.about(self.means, units).second))
        return Terms(count, -(jnp.log(diagonal(factors)) + 0.5 * safe_divide(squares, count)).sum(1, keepdims=True))

    def _estimate(self, statistics: Moments, rules: Rules) -> tuple[Array, Array, Array, Array]:
        """Return the best means, scales and correlations before any floor, and which states have an estimate."""
        units, count = statistics.frame.values[1], statistics.count
        if isinstance(prior := rules.prior("covariances"), NormalInverseWishart):
            statistics = statistics.with_row(prior.mean, prior.mean_count[:, None])
        means, squares = statistics.best_means(self.means, rules.movable("means"))
        if isinstance(prior, NormalInverseWishart):
            squares += prior.scale / units[:, :, None] / units[:, None, :]
            count += prior.power()[:, None]
        if (pattern := rules.pattern("covariances")) is not None and pattern.is_by_state:
            shared = rules.pooled("covariances", units)
            squares = rules.pooled("covariances", squares * outer(units / shared, units / shared))
            count, units = rules.pooled("covariances", count), shared
        estimated = visited(count[:, 0])
        if pattern is not None:  # under any other pattern, only `collapsed` asks
            estimated &= pattern.is_by_state & ~pattern.frozen[:, 0, 0]
        lengths = safe_sqrt(diagonal(squares))
        correlations = safe_divide(safe_divide(squares, lengths[:, :, None]), lengths[:, None, :])
        correlations = correlations.clip(-1, 1)  # which rounding can leave by far, where a regression fits exactly
        scales = jnp.where(estimated[:, None], units * safe_divide(lengths, safe_sqrt(count)), self._in_units()[0])
        return means, scales, jnp.where(self._identity() > 0, 1, correlations), estimated

    def _spectrum(
        self, count: Array, means: Array, scales: Array, correlations: Array, total: Array | None
    ) -> tuple[Array, ...]:
        """Return the correlations' eigenvalues and eigenvectors, and each eigenvalue's floor.

        The last result says which eigenvalues are flat in one state though not in the data as a whole.
        """
        least = 64 * limits().eps * math.sqrt(means.shape[1])  # any less, and rounding decides the density
        count, means, scales, correlations, total = lax.stop_gradient((count, means, scales, correlations, total))
        values, vectors = eigh(correlations)

        if total is None:
            overall, shares = spread.overall_scale(count, means, scales), safe_divide(count, count.sum())
            relative, offsets = safe_divide(scales, overall), means - means[count.argmax()][None]
            offsets = jnp.where(shares > 0, safe_divide(offsets - (shares * offsets).sum(0, keepdims=True), overall), 0)
            pooled = (outer(shares * relative, relative) * correlations + outer(shares * offsets, offsets)).sum(0)
        else:
            overall = jnp.sqrt(diagonal(total))
            relative, pooled = safe_divide(scales, overall[None]), safe_divide(total, outer(overall, overall))
        directions = safe_divide(vectors * (relative > 0)[..., None], relative[..., None])
        lengths = (directions**2).sum(1)
        shared = einsum("kiv,ij,kjv->kv", directions, pooled, directions) <= least * lengths

        # Where features are copies of each other, all states get one fixed variance, so it favours none of them.
        flat = values < least
        floors = jnp.where(flat & shared, jnp.clip(16 * least * lengths, least, 1), least)
        return values, vectors, floors, flat & ~shared

    def update(self, statistics: Moments, rules: Rules, total: Array | None = None) -> Self:
        """Where this is the noise of a regression, `total` is the covariance of the responses, [D, D]."""
        means, scales, correlations, estimated = self._estimate(statistics, rules)
        values, vectors, floors, _ = self._spectrum(statistics.count, means, scales, correlations, total)
        correlations += einsum("kiv,kv,kjv->kij", vectors, jnp.maximum(floors - values, 0), vectors)
        scales = spread.floored(statistics.count, means, scales, self._in_units()[0])
        scales = jnp.maximum(scales, 2 * math.sqrt(limits().tiny))  # its square is stored
        covariances = rules.pooled("covariances", (correlations + correlations.mT) / 2 * outer(scales, scales))
        covariances = jnp.where(estimated[:, None, None], covariances, self.covariances)
        return self.replace_unchecked(means=means, covariances=covariances)

    def collapsed(self, statistics: Moments, rules: Rules, x: Array | None, total: Array | None = None) -> Array:
        means, scales, correlations, estimated = self._estimate(statistics, rules)
        flat = self._spectrum(statistics.count, means, scales, correlations, total)[-1] & estimated[:, None]
        spike = spread.on_one_value(None if rules.holds_apart("covariances") else x, means, scales)
        return (flat.any() | spike | spread.on_floor(statistics.count, means, scales)) & rules.trains("covariances")

    def own_constraints(self, rules: Rules) -> dict[str, Constraint]:
        return super().own_constraints(rules) | {"means": Real(self.means, self._in_units()[0])}

    def start(self, key: Array, x: Array, weights: Array) -> Self:
        alone = DiagonalGaussian.template(Steps(x), self.num_states).start(key, x, weights)
        covariances = self._identity() * (alone.scales**2)[..., None]
        return self.replace_unchecked(means=alone.means, covariances=covariances)

    def sample(self, key: Array, states: Array, covariates: Tree = None) -> Array:
        factors = cholesky(self.covariances)
        noise = jax.random.normal(key, (len(states), self.means.shape[1]))
        shaped = control.map_rows(
            lambda step: einsum("ij,j->i", factors[step[0]], step[1]), (states, noise), batch_size=1024
        )
        return self.means[states] + shaped

    def mean(self) -> Array:
        return self.means

    def variance(self) -> Array:
        return diagonal(self.covariances)

    def to_scipy(self) -> Norm:
        return Norm(self.means, spread.deviations(self.covariances))
