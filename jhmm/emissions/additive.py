"""A Gaussian whose mean is a sum over chains."""

import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jhmm import control
from jhmm.clustering import cluster, memberships, standardize
from jhmm.data.containers import Steps
from jhmm.data.covariates import read_names
from jhmm.emissions.base import any_by_row, split_missing
from jhmm.emissions.by_chain import ByChain
from jhmm.emissions.diagonal import DiagonalGaussian
from jhmm.emissions.gaps import Marginal
from jhmm.emissions.gaussian import Gaussian
from jhmm.emissions.least_squares import Scatter, regress
from jhmm.emissions.predictive import Components
from jhmm.emissions.spread import Moments, Widths, deviations, outer
from jhmm.emissions.tails import Norm
from jhmm.numerics import any_mapped, cholesky, einsum, safe_divide
from jhmm.parameters.checks import read_covariances, read_real, stored
from jhmm.parameters.composite import Bare, Kept
from jhmm.parameters.constraints import Constraint, Real
from jhmm.parameters.fields import parameter
from jhmm.parameters.part import Part, Terms
from jhmm.parameters.rules import Rules, whole_field
from jhmm.struct import Tree, static
from jhmm.summaries import Centred, Frame


class Products(Centred):
    """Expected sums of products of the standardised residual z [D] and the chains' one-hot states s, [F] together."""

    states: Array  # [F, F]
    mixed: Array  # [D, F]
    residuals: Array  # [D, D]

    def about(self, *values: Array) -> Self:
        (weights, scales), (new_weights, new_scales) = self.frame.values, values
        shifts, ratios = (new_weights - weights) / scales[None], scales / new_scales
        mixed = self.mixed - einsum("fd,fg->dg", shifts, self.states)
        residuals = self.residuals - einsum("if,fj->ij", self.mixed, shifts) - einsum("fi,jf->ij", shifts, mixed)
        return type(self)(Frame.at(*values), self.states, mixed * ratios[:, None], residuals * outer(ratios, ratios))

    def joined(self) -> Array:
        """Return them as one matrix, [F + D, F + D]."""
        return jnp.block([[self.states, self.mixed.T], [self.mixed, self.residuals]])


class _Rows(Bare):
    """One chain's weights."""

    probs: Array = parameter("real", axes="K D")


class _Joint(Centred):
    """The count [S] and the sum of z [S, D] in each joint state, and the squares of z over all, [D, D]."""

    count: Array
    first: Array
    second: Array

    def about(self, *values: Array) -> Self:
        (means, scales), (new_means, new_scales) = self.frame.values, values
        shifts, ratios = (new_means - means) / scales[None], scales / new_scales
        first = self.first - self.count[:, None] * shifts
        second = self.second - einsum("si,sj->ij", shifts, self.first) - einsum("si,sj->ij", first, shifts)
        return type(self)(Frame.at(*values), self.count, first * ratios[None], second * outer(ratios, ratios))


class AdditiveGaussian(ByChain):
    """For a `FactorialHMM`: a Gaussian whose mean is the sum of one contribution from each chain.

    Args:
        weights: For each chain, its contribution to the mean in each of its states, [K_m, D].
        covariance: The covariance of the noise, [D, D], which is the same in all states.
        features: The names of the columns to take from a table. Trainers fill it in.
    """

    weights: tuple[Array, ...]
    covariance: Array = parameter("covariance", axes="D D")
    features: tuple[str, ...] | None = static(default=None)
    closed_form = {"weights": whole_field, "covariance": whole_field}

    def __init__(
        self, weights: Iterable[ArrayLike], covariance: ArrayLike, features: Iterable[str] | None = None
    ) -> None:
        weights = [read_real(each, f"weights[{m}]", "K, D") for m, each in enumerate(weights)]
        covariance = read_covariances(covariance, "covariance", "D, D")
        if {each.shape[1] for each in weights} != {len(covariance)}:
            shapes = [each.shape for each in weights]
            raise ValueError(f"weights has the shapes {shapes} and covariance {covariance.shape}; D must agree.")
        features = read_names(features, len(covariance), "features")
        self._assign(weights=tuple(map(stored, weights)), covariance=stored(covariance), features=features)

    @classmethod
    def template(cls, steps: Steps, num_states: int, **options: Any) -> Self:
        (covariance,) = Gaussian.template(steps, 1).covariances
        return cls(
            [np.zeros((size, len(covariance))) for size in getattr(num_states, "chains", [num_states])], covariance
        )

    @property
    def chain_sizes(self) -> tuple[int, ...]:
        return tuple(each.shape[-2] for each in self.weights)

    def members(self) -> dict[str, Part]:
        return {"weights": Kept.unchecked(parts=tuple(_Rows.unchecked(probs=each) for each in self.weights))}

    def with_members(self, members: Mapping[str, Part]) -> Self:
        rows = (members or self.members())["weights"].members().values()
        return self.replace_unchecked(weights=tuple(each.as_field() for each in rows))

    def state_widths(self) -> Widths:
        scales = deviations(self.covariance)[None]
        return Widths(np.zeros_like(scales), scales, is_regression=True)

    def scales(self) -> Array:
        """Return the standard deviations, [D], as constants."""
        return jax.lax.stop_gradient(jnp.sqrt(jnp.diagonal(self.covariance)))

    def _means(self, states: tuple[Array, ...]) -> Array:
        return sum(
            (each[own] for each, own in zip(self.weights[1:], states[1:], strict=True)), self.weights[0][states[0]]
        )

    def mean(self) -> Array:
        return self._means(self.chain_states())

    def whiteners(self, seen: Array) -> tuple[Array, Array]:
        """Return, for rows with these features seen [n, D], the matrices that whiten z, and log normalisers [n]."""

        def shared() -> tuple[Array, Array]:
            whitener, log_normalizer = self._whiteners(jnp.ones((1, seen.shape[1]), bool))
            return jnp.where(seen[:, None], whitener, 0), jnp.where(seen[:, 0], log_normalizer, 0)

        return control.cond(any_mapped(jnp.any(seen != seen[:, :1])), lambda: self._whiteners(seen), shared)

    def _marginal(self, seen: Array) -> Marginal:
        scales = self.scales()
        return Marginal.of((self.covariance / scales[:, None] / scales[None])[None], seen)

    def _whiteners(self, seen: Array) -> tuple[Array, Array]:
        marginal = self._marginal(seen)
        return marginal.whitener(), marginal.log_normalizer(self.scales()[None])

    def completion(self, seen: Array) -> tuple[Array, Array]:
        """Return the matrices [n, D, D] that fill z's gaps with their expected values, and the covariance left."""
        return self._marginal(seen).completion(self.whiteners(seen)[0])

    def _residuals(self, x: Array) -> tuple[Array, Array]:
        """Return z, [n, D, S], which is 0 at a gap, and where x is observed."""
        x, seen = split_missing(x)
        return jnp.where(seen[..., None], x[..., None] - self.mean().T[None], 0) / self.scales()[None, :, None], seen

    def log_density(self, x: Array) -> Array:
        z, seen = self._residuals(x)
        whiteners, log_normalizers = self.whiteners(seen)
        white = einsum("nij,njs->nis", whiteners, z)
        return -0.5 * (white * white).sum(1) - log_normalizers[:, None]

    def statistics(self, x: Array, weights: Array) -> _Joint:
        (z, seen), weights = self._residuals(x), weights * self.observed(x)[:, None]
        fillers, left = self.completion(seen)
        z = einsum("nij,njs->nis", fillers, z)
        squares = einsum("nis,njs->ij", z * weights[:, None], z) + einsum("nij,n->ij", left, weights.sum(1))
        return _Joint(Frame.at(self.mean(), self.scales()), weights.sum(0), (z * weights[:, None]).sum(0).T, squares)

    def _products(self, statistics: _Joint | Products) -> Products:
        """Return the statistics about its own parameters, by chain."""
        if isinstance(statistics, Products):
            return statistics.about(jnp.concatenate(self.weights), self.scales())
        joint = statistics.about(self.mean(), self.scales())
        hot = jnp.concatenate(list(map(jax.nn.one_hot, self.chain_states(), self.chain_sizes)), 1)
        states = einsum("sf,sg->fg", hot * joint.count[:, None], hot)
        return Products(self.frame(), states, einsum("sd,sf->df", joint.first, hot), joint.second)

    def frame(self) -> Frame:
        """Return the frame of `Products` that are taken about its parameters."""
        return Frame.at(jnp.concatenate(self.weights), self.scales())

    def objective(self, statistics: _Joint | Products) -> Terms:
        products = self._products(statistics)
        count, zeros = jnp.trace(products.states).reshape(1, 1) / len(self.weights), jnp.zeros((1, *self.event_shape))
        units = statistics.frame.values[1][None]
        moments = Moments(Frame.at(zeros, self.scales()[None]), count, zeros, products.residuals[None]).about(
            zeros, units
        )
        return Gaussian.unchecked(means=zeros, covariances=self.covariance[None]).objective(moments).flat()

    def _total(self, products: Products) -> tuple[Array, Array]:
        """Return the mean and the covariance of the observations."""
        count, scales = jnp.trace(products.states) / len(self.weights), self.scales()
        shares = jnp.split(safe_divide(jnp.diagonal(products.states), count), self._edges())
        centres = [einsum("k,kd->d", own, rows) for own, rows in zip(shares, self.weights, strict=True)]
        effects = jnp.concatenate([rows - centre[None] for rows, centre in zip(self.weights, centres, strict=True)])
        both = jnp.concatenate([effects, jnp.diag(scales)])
        shift = scales * safe_divide(products.mixed.sum(1), count * len(self.weights))
        squares = safe_divide(einsum("fi,fg,gj->ij", both, products.joined(), both), count)
        return sum(centres, shift), squares - jnp.outer(shift, shift)

    def _edges(self) -> list[int]:
        return list(itertools.accumulate(self.chain_sizes))[:-1]

    def update(self, statistics: _Joint | Products, rules: Rules) -> Self:
        statistics = self._products(statistics)
        free = np.repeat([f"weights.{m}" not in rules.frozen for m in range(len(self.weights))], self.chain_sizes)
        kept, count = (
            np.append(free, np.ones(self.event_shape)),
            jnp.trace(statistics.states).reshape(1, 1) / len(self.weights),
        )
        squares = statistics.joined() * np.outer(kept, kept)
        scatter = Scatter(count, jnp.zeros((1, 1, len(squares))), squares[None, None])
        slopes, shifts, left = regress(scatter, len(free), intercepts_move=False)
        changes = jnp.split(slopes[0].T * self.scales()[None], self._edges())
        mean, total = self._total(statistics)
        noise = Gaussian.unchecked(means=mean[None], covariances=self.covariance[None])
        covariance = noise.update(
            Moments(Frame.at(mean[None], self.scales()[None]), count, shifts, left), Rules(), total
        ).covariances[0]
        return self.replace_unchecked(weights=tuple(map(jnp.add, self.weights, changes)), covariance=covariance)

    def constraints(self, rules: Rules) -> dict[str, Constraint]:
        """A shift of one chain's rows can be made up by another's, so later chains' first rows are no parameters."""
        paths = [f"weights.{m}" for m in range(len(self.weights))]
        later = [path for path in paths if rules.movable(path) is True and path not in rules.priors][1:]
        return super().constraints(rules) | {
            path: Real(each, self.scales()[None], idle=(np.arange(len(each)) == 0)[:, None] if path in later else None)
            for path, each in zip(paths, self.weights, strict=True)
        }

    def at_step(self, covariates: Tree) -> Components:
        means = self.mean()
        scales = jnp.broadcast_to(jnp.sqrt(jnp.diagonal(self.covariance)), means.shape)
        return Components.of(DiagonalGaussian.unchecked(means=means, scales=scales))

    def to_scipy(self) -> Norm:
        means = functools.reduce(lambda sums, rows: (sums[:, None] + rows).reshape(-1, rows.shape[1]), self.weights)
        return Norm(means, deviations(self.covariance))

    def start_given(self, key: Array, x: Array, weights: Array, labels: tuple[Array, ...] | None) -> Self:
        """Let each chain in turn cluster what the earlier ones leave unexplained.

        A chain would take all that it can, so most starts give it only a random share of its clusters' spread.
        """
        draws, rows = jax.random.uniform(key, (len(self.weights), max(self.chain_sizes) + 1, 2)), []
        greedy = (draws[0, -1, 1] < 0.25) | (labels is not None)
        pool = weights * any_by_row(~jnp.isnan(x))
        for m, size in enumerate(self.chain_sizes):
            clusters = cluster(draws[m, :size], standardize(x, pool), pool, None if labels is None else labels[m], 3)
            members, (values, seen) = memberships(clusters, size, pool), split_missing(x)
            rows.append(safe_divide(einsum("nk,nd->kd", members, values), einsum("nk,nd->kd", members, 1.0 * seen)))
            share, centre = jnp.where(greedy, 1, 0.3 + 0.7 * draws[m, -1, 0]), rows[-1].mean(0, keepdims=True)
            rows[-1] = centre + share * (rows[-1] - centre)
            x = x - rows[-1][clusters]
        scales = DiagonalGaussian.template(Steps(x), 1).start(key, x, pool[:, None]).scales[0]
        spans = jnp.stack([jnp.ptp(each, 0) for each in rows]).max(0)
        return self.replace_unchecked(weights=tuple(rows), covariance=jnp.diag(jnp.maximum(scales, 0.1 * spans) ** 2))

    def sample_given(self, key: Array, states: tuple[Array, ...]) -> Array:
        noise = jax.random.normal(key, (len(states[0]), len(self.covariance)))
        return self._means(states) + einsum("ij,nj->ni", cholesky(self.covariance), noise)
