"""The M-step of a Gaussian whose mean is linear in some inputs, which regressions and autoregressions share."""

import abc
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
from jax import Array

from jhmm.emissions.base import Emission
from jhmm.emissions.diagonal import DiagonalGaussian
from jhmm.emissions.gaussian import Gaussian
from jhmm.emissions.least_squares import Residuals, Scatter, magnitudes, regress, too_few_rows
from jhmm.emissions.spread import Moments
from jhmm.numerics import einsum, safe_divide
from jhmm.parameters.normal_priors import Conjugate
from jhmm.parameters.part import Terms
from jhmm.parameters.rules import Rules
from jhmm.struct import Tree
from jhmm.summaries import Frame, add


class LinearGaussian(Emission):
    """A family with the fields `weights`, `intercepts`, and a spread that its noise has too."""

    spread: ClassVar[str]  # the field

    @abc.abstractmethod
    def as_slopes(self, weights: Array) -> Array:
        """Return an array in the shape of `weights` as [K, D, P]."""

    @abc.abstractmethod
    def line(self) -> tuple[Array, Array, Array]:
        """Return the slopes [K, D, P], the intercepts [K, D], and the standard deviations [K, D] as constants."""

    @abc.abstractmethod
    def with_line(self, slopes: Array, intercepts: Array) -> Self:
        """Return a copy with these coefficients."""

    @abc.abstractmethod
    def noise(self, means: Array) -> DiagonalGaussian | Gaussian:
        """Return the family of the residuals, about means [K, D]."""

    def _as_noise(self, means: Array, count: Array, squares: Array, scales: Array) -> Moments:
        squares = squares if self.spread == "covariances" else squares[:, 0]
        return Moments(Frame.at(means, scales), count, jnp.zeros_like(means), squares)

    def objective(self, statistics: Residuals) -> Terms:
        (slopes, intercepts, _), scales = self.line(), statistics.frame.values[2]
        zeros = jnp.zeros_like(intercepts)
        moments = self._as_noise(zeros, *statistics.about(slopes, intercepts, scales).moments(), scales)
        terms = self.noise(zeros).objective(moments)
        return terms.reshaped(len(zeros), 1)._replace(scalings={"weights": statistics.scaling()})

    def _with_prior(self, statistics: Residuals, prior: Conjugate) -> tuple[Scatter, Array]:
        """Return the scatter with a row for each coefficient's prior, and how many weights have one, [K]."""
        (slopes, intercepts, scales), line = statistics.frame.values, prior.line(vars(self)["weights"].shape)
        identity = jnp.broadcast_to(jnp.eye(slopes.shape[2]), line.precision.shape)
        rows = jnp.concatenate([identity, (line.slopes - slopes) / scales[..., None]], 1)
        at_centre = (line.mean - intercepts - einsum("kdp,kp->kd", slopes, line.centre)) / scales
        extra = Scatter(
            line.mean_count[None],
            jnp.concatenate([line.centre, at_centre], 1)[None],
            einsum("kip,kpq,kjq->kij", rows, line.precision, rows)[None],
        )
        return add(statistics.scatter, extra), line.num_terms()

    def _estimate(
        self, statistics: Residuals, rules: Rules
    ) -> tuple[Self, DiagonalGaussian | Gaussian, Moments, Rules]:
        """Return the best coefficients, and the noise about them as a family, with its statistics and its rules."""
        moves = [name not in rules.frozen and rules.pattern(name) is None for name in ("weights", "intercepts")]
        statistics = statistics if all(moves) else statistics.about(*self.line())
        (slopes, intercepts, scales), scatter = statistics.frame.values, statistics.scatter
        noise_rules = rules.renamed({self.spread: self.spread}).holding(["means"])
        if isinstance(prior := rules.prior(self.spread), Conjugate):
            scatter, num_weights = self._with_prior(statistics, prior)
            noise_rules = noise_rules.replace_unchecked(priors={self.spread: prior.on_spread(num_weights)})
        changes, shifts, squares = regress(scatter, slopes.shape[2], *moves)
        slopes, intercepts = slopes + changes * scales[..., None], intercepts + shifts * scales
        sizes = magnitudes(statistics.scatter, slopes, intercepts)
        moments = self._as_noise(sizes, statistics.scatter.count.T, squares, scales)
        return self.with_line(slopes, intercepts), self.noise(sizes), moments, noise_rules

    def _overall(self, statistics: Residuals) -> tuple[Array, ...]:
        """Return what a full covariance is judged against: that of the responses, [D, D], the same at every step."""
        if self.spread != "covariances":
            return ()
        slopes, intercepts, scales = statistics.frame.values
        by_state = statistics.about(jnp.zeros_like(slopes), jnp.zeros_like(intercepts), jnp.ones_like(scales)).scatter
        pooled, size = jax.tree.map(lambda values: values.swapaxes(0, 1), by_state).pooled(), intercepts.shape[1]
        return (safe_divide(pooled.squares[0, 0, -size:, -size:], pooled.count),)

    def update(self, statistics: Residuals, rules: Rules) -> Self:
        best, noise, moments, noise_rules = self._estimate(statistics, rules)
        spread = getattr(noise.update(moments, noise_rules, *self._overall(statistics)), self.spread)
        return best.replace_unchecked(**{self.spread: spread.reshape(getattr(self, self.spread).shape)})

    def collapsed(self, statistics: Residuals, rules: Rules, x: Tree) -> Array:
        held = [name for name in ("weights", "intercepts") if name in rules.priors]
        _, noise, moments, noise_rules = self._estimate(statistics, rules.holding(held))
        few = too_few_rows(statistics.scatter.count[0], statistics.frame.pieces[0].shape[-1])
        few &= not rules.holds_apart(self.spread) and not rules.patterns
        return (noise.collapsed(moments, noise_rules, None, *self._overall(statistics)) | few) & rules.trains(
            self.spread
        )
