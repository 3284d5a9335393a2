"""Gaussians, regressions and autoregressions under their priors, as cases of `MatrixNormalWishart`."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm import control
from jhmm.emissions.base import Emission, split_missing
from jhmm.emissions.gaps import Marginal
from jhmm.emissions.glm import Given
from jhmm.emissions.least_squares import Residuals, Scatter
from jhmm.emissions.spread import Moments, outer
from jhmm.learning.conjugate.base import Conjugacy
from jhmm.learning.conjugate.wishart import Conditional, Free, MatrixNormalWishart, Values
from jhmm.numerics import any_mapped, cholesky, diagonal, einsum, safe_divide
from jhmm.parameters.normal_priors import Conjugate, MatrixNormal, NormalInverseGamma, NormalInverseWishart
from jhmm.parameters.rules import Pattern, Rules
from jhmm.struct import Struct, Tree
from jhmm.summaries import Frame

SHARE = 0.01  # the default prior counts as this much of a row, and expects this share of the data's variance


class _Penalty(Struct):
    """The excess of a Gaussian: a constant, and for a regression a loss that grows away from the inputs' centre."""

    constant: Array  # [K, F], for each feature that is a problem of its own
    centre: Array  # [K, P]
    whitener: Array  # [K, P, P]

    def by_row(self, x: Array | Given, statistics: Callable[[Array], Tree], weights: Array) -> Array:
        seen = ~jnp.isnan(x.y if isinstance(x, Given) else x).reshape(len(weights), -1).T
        if self.constant.shape[1] > 1:
            return einsum("kf,fn->kn", self.constant, seen.astype(weights.dtype)).T
        losses = self.constant
        if isinstance(x, Given):
            white = einsum("kip,kpn->kin", self.whitener, x.inputs.T[None] - self.centre[..., None])
            losses -= (white * white).sum(1)
        return jnp.where(seen.any(0)[None], losses, 0).T


class Gaussians(Conjugacy[Emission, Conjugate]):
    """A family whose last fields are a mean and a spread. With scales, each feature is a problem of its own."""

    def __init__(self, part: Emission, rules: Rules) -> None:
        super().__init__(part, rules)
        *_, self.mean_name, self.spread_name = part.declared
        self.is_full = part.declared[self.spread_name].name == "covariance"
        means, spreads = getattr(part, self.mean_name), getattr(part, self.spread_name)
        self.shape = means.shape[:1] if self.is_full else means.shape  # of the problems
        intercepts = means if self.is_full else means.reshape(-1, 1)
        covariances = spreads if self.is_full else spreads.reshape(-1, 1, 1) ** 2
        slopes, free_slopes = self._slopes(intercepts.shape)
        self.values = Values(slopes, intercepts, covariances)
        pattern, leaders = rules.pattern(self.spread_name), np.arange(len(intercepts))
        if pattern is not None:
            _, firsts, groups = np.unique(self._by_problem(pattern.numbers), return_index=True, return_inverse=True)
            leaders = firsts[groups]
        free_means, free_spreads = (
            self._by_problem(self._movable(name)) for name in (self.mean_name, self.spread_name)
        )
        self.free = Free(free_slopes, free_means, free_spreads, leaders)

    def _movable(self, name: str) -> np.ndarray:
        return np.broadcast_to(self.rules.movable(name), getattr(self.part, name).shape)

    def _by_problem(self, entries: np.ndarray) -> np.ndarray:
        return entries.reshape(len(self.values.intercepts), -1)[:, 0]

    def _slopes(self, shape: tuple[int, ...]) -> tuple[Array, np.ndarray]:
        """Return the slopes, [B, D, P], and which inputs have free ones."""
        return jnp.zeros((*shape, 0)), np.ones((shape[0], 0), bool)

    def _line(self, prior: Conjugate) -> MatrixNormal:
        count, size = self.values.intercepts.shape
        mean = jnp.broadcast_to(prior.mean, getattr(self.part, self.mean_name).shape).reshape(count, size)
        counts = jnp.broadcast_to(prior.mean_count, self.shape).ravel()
        return MatrixNormal(counts, jnp.zeros((count, 0)), mean, self.values.slopes, jnp.zeros((count, 0, 0)))

    def _fields(self, line: MatrixNormal) -> dict[str, Array]:
        """Undo `_line`."""
        mean = line.mean.reshape(getattr(self.part, self.mean_name).shape)
        return {"mean": mean, "mean_count": line.mean_count.reshape(self.shape)}

    def _joint(self, prior: Conjugate) -> MatrixNormalWishart:
        own, line = vars(prior), self._line(prior)
        degrees, scale = (own["degrees"], own["scale"]) if self.is_full else (2 * own["shape"], 2 * own["scale"])
        scale = scale if self.is_full else jnp.broadcast_to(scale, self.shape).reshape(-1, 1, 1)
        scale = jnp.broadcast_to(scale, self.values.covariances.shape)
        return MatrixNormalWishart(line, jnp.broadcast_to(degrees, self.shape).ravel(), scale)

    def _as_prior(self, joint: MatrixNormalWishart) -> Conjugate:
        line, degrees, scale = joint
        if self.is_full:
            return NormalInverseWishart.unchecked(**self._fields(line), degrees=degrees, scale=scale)
        shape, scale = degrees.reshape(self.shape) / 2, scale.reshape(self.shape) / 2
        return NormalInverseGamma.unchecked(**self._fields(line), shape=shape, scale=scale)

    def _given(self, prior: Conjugate) -> Conditional:
        return self._joint(prior).given(self.values, self.free)

    def _with_values(self, values: Values) -> Emission:
        spreads = values.covariances if self.is_full else jnp.sqrt(values.covariances)
        found = {}
        for name, new in ((self.mean_name, values.intercepts), (self.spread_name, spreads)):
            old = getattr(self.part, name)
            found[name] = self.rules.unless_frozen(name, new.reshape(old.shape), old)
        return self.part.with_fields(found)

    def _residuals(self, statistics: Tree) -> Residuals:
        """Return `Moments` as the statistics of regressions without inputs."""
        moments: Moments = statistics
        shape, (means, units) = self.values.intercepts.shape, moments.frame.values
        shift = safe_divide(moments.first, moments.count)
        squares = moments.squares_about(shift).reshape(1, *self.values.covariances.shape)
        scatter = Scatter(moments.count.reshape(1, -1), shift.reshape(1, *shape), squares)
        return Residuals(Frame.at(self.values.slopes, means.reshape(shape), units.reshape(shape)), scatter)

    def allows(self, name: str, pattern: Pattern) -> bool:
        return (pattern.is_by_state or not self.is_full) and (name == self.spread_name or not pattern.tied.any())

    def default(self, moments: Callable[[], Scatter]) -> Conjugate:
        (count, size, width), columns = self.values.slopes.shape, moments()
        means, variances = columns.mean[0, :, 0], safe_divide(columns.squares[0, :, 0, 0], columns.count[0])
        variances = SHARE * jnp.where(variances > 0, variances, jnp.where(means == 0, 1, means * means))
        means, variances = (jnp.tile(each, self.shape[0]).reshape(count, -1) for each in (means, variances))
        precision, scale = (each[:, None] * jnp.eye(each.shape[1])[None] for each in jnp.split(variances, [width], 1))
        zeros = jnp.zeros_like(self.values.slopes)
        line = MatrixNormal(jnp.full(count, SHARE), means[:, :width], means[:, width:], zeros, precision)
        return self._as_prior(MatrixNormalWishart(line, jnp.full(count, size + 2.0), scale))

    def written_out(self, prior: Conjugate) -> Conjugate:
        return self._as_prior(self._joint(prior))

    def _means_at(self, x: Tree, states: Array) -> Array:
        return self.values.intercepts[states]

    def _filled(self, key: Array, y: Array, x: Tree, weights: Array) -> Array:
        """Draw what rows y [n, D] lack, given the features that they have."""
        if not self.is_full or y.shape[1] == 1:
            return y
        known, seen = split_missing(y)
        gaps = seen.any(1, keepdims=True) & ~seen

        def drawn() -> Array:
            states, covariances = weights.argmax(1), self.values.covariances
            scales = jnp.sqrt(diagonal(covariances))
            correlations, means = covariances / outer(scales, scales), self._means_at(x, states)
            # A draw of the whole row, corrected by the regression of the gaps on what is seen.
            z = einsum("nij,nj->ni", cholesky(correlations)[states], jax.random.normal(key, y.shape))
            fillers = Marginal.of(correlations[states], seen).completion()[0]
            z += einsum("nij,nj->ni", fillers, jnp.where(seen, (known - means) / scales[states] - z, 0))
            return jnp.where(gaps, means + scales[states] * z, y)

        return control.cond(any_mapped(gaps.any()), drawn, lambda: y)

    def completed(self, key: Array, x: Tree, weights: Array) -> Tree:
        return self._filled(key, x, x, weights)

    def posterior(self, prior: Conjugate, statistics: Tree) -> Conjugate:
        return self._as_prior(self._joint(prior).after(self._residuals(statistics), self.free))

    def draw(self, key: Array, distribution: Conjugate) -> Emission:
        return self._with_values(self._given(distribution).draw(key))

    def mean(self, distribution: Conjugate) -> Emission:
        return self._with_values(self._given(distribution).mean())

    def expected_log_density(self, distribution: Conjugate) -> tuple[Emission, _Penalty]:
        given, half = self._given(distribution), self.values.intercepts.shape[1] / 2
        values, of_spread = given.anchor()
        constant = (of_spread - half * given.variance_at_centre()).reshape(self.shape[0], -1)
        return self._with_values(values), _Penalty(constant, given.line.centre, half**0.5 * given.whitener())

    def divergence(self, posterior: Conjugate, prior: Conjugate) -> Array:
        return self._given(posterior).divergence(self._given(prior))


class LogNormals(Gaussians):
    """A `LogNormal`."""

    def columns(self, x: Array) -> Array:
        return jnp.log(super().columns(x))
