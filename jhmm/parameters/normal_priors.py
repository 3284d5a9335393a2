"""The conjugate priors of Gaussians and of linear regressions."""

import abc
import math
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.scipy.linalg import cho_solve
from numpy.typing import ArrayLike

from jhmm.numerics import cholesky, diagonal, einsum, namespace
from jhmm.parameters.checks import read_covariances, read_nonnegative, read_positive, read_real, stored
from jhmm.parameters.priors import Prior, Shape, if_given


def _read_coefficients(
    mean: Any, mean_count: Any, weights: Any, weight_count: Any, centre: Any, weight_precision: Any
) -> dict[str, Array | None]:
    return {
        "mean": stored(read_real(mean, "mean", None)),
        "mean_count": stored(read_nonnegative(mean_count, "mean_count", None)),
        "weights": if_given(read_real, weights, "weights"),
        "weight_count": if_given(read_nonnegative, weight_count, "weight_count"),
        "centre": if_given(read_real, centre, "centre"),
        "weight_precision": if_given(read_covariances, weight_precision, "weight_precision"),
    }


def as_slopes(weights: Array) -> Array:
    """Return the weights of a regression, [K, P], or of an autoregression, [K, p, D, D], as [K, D, P]."""
    return weights[:, None] if weights.ndim == 2 else lax.collapse(weights.swapaxes(1, 2), 2, 4)


class MatrixNormal(NamedTuple):
    """A prior on a regression's coefficients given its covariance S, as a matrix normal distribution."""

    mean_count: Array  # [K]
    centre: Array  # [K, P]
    mean: Array  # [K, D]; the prediction at the centre has the covariance S / mean_count
    slopes: Array  # [K, D, P]
    precision: Array  # [K, P, P]

    def num_terms(self) -> Array:
        """Return how many inputs have a prior on their weights, [K]."""
        return (diagonal(self.precision) > 0).sum(1)

    def squares(self, slopes: Array, intercepts: Array) -> Array:
        """Return the weighted squares, [K, D, D], by which some coefficients depart from it."""
        offsets, turns = intercepts + einsum("kdp,kp->kd", slopes, self.centre) - self.mean, slopes - self.slopes
        of_slopes = einsum("kip,kpq,kjq->kij", turns, self.precision, turns)
        return of_slopes + (self.mean_count[:, None] * offsets)[:, :, None] * offsets[:, None]


class Conjugate(Prior):
    """A prior on a normal distribution's spread, and given that on its mean, or on a regression's coefficients."""

    mean: Array
    mean_count: Array

    def with_weights(self, name: str, weights: Shape | None, counts: Shape) -> Self:
        """Return the prior for a regression, with the defaults filled in, or check that it needs none."""
        given = {field: vars(self)[field] for field in ("weights", "weight_count", "centre", "weight_precision")}
        if weights is None:
            if named := [field for field, value in given.items() if value is not None]:
                raise ValueError(f"{name} has {' and '.join(named)}, but the family is no regression.")
            return self
        count = namespace(self.mean_count).asarray(self.mean_count).reshape((-1,) + (1,) * (len(counts) - 1))
        zero, size = stored(np.zeros(())), math.prod(counts[1:])
        defaults = {"weights": zero, "weight_count": count if given["weight_precision"] is None else zero}
        filled = self.replace_unchecked(**{key: value for key, value in defaults.items() if given[key] is None})
        more = {"centre": (weights[0], size), "weight_precision": (weights[0], size, size)}
        more = {field: shape for field, shape in more.items() if given[field] is not None}
        return filled._with_shapes(name, weights=weights, weight_count=counts, **more)

    def line(self, shape: Shape) -> MatrixNormal:
        """Return the part that is on the coefficients, once fitted to a regression whose weights have this shape."""
        own = vars(self)
        slopes, counts = (as_slopes(jnp.broadcast_to(own[field], shape)) for field in ("weights", "weight_count"))
        precision = counts[:, :1] * jnp.eye(slopes.shape[2])[None]
        return MatrixNormal(
            jnp.broadcast_to(self.mean_count, shape[:1]),
            jnp.broadcast_to(0.0 if own["centre"] is None else own["centre"], precision.shape[:2]),
            jnp.broadcast_to(self.mean.reshape(len(self.mean), -1), slopes.shape[:2]),
            slopes,
            precision if own["weight_precision"] is None else precision + own["weight_precision"],
        )

    def for_posterior(self, name: str) -> Prior:
        by_count = vars(self)["weights"] is not None and vars(self)["weight_precision"] is None
        return self._above(name, mean_count=0, **{"weight_count": 0} if by_count else {})

    @abc.abstractmethod
    def on_spread(self, num_weights: Array) -> Self:
        """Return what is left for the spread once the coefficients' part has been added to the data as rows."""


class NormalInverseGamma(Conjugate):
    """The conjugate prior of a mean and a variance v, for `Normal`, `DiagonalGaussian` and `LinearRegression`.

        v                    ~ InverseGamma(shape, scale)
        mean or intercept    ~ Normal(mean, v / mean_count)
        regression weight    ~ Normal(weights, v / weight_count)

    Args:
        mean: The prior's guess at the mean, or at a regression's intercept.
        mean_count: The number of observations that this guess is worth. With 0, the mean has no prior.
        shape: The shape of the inverse gamma distribution.
        scale: Its scale, in units of the variance.
        weights: The prior's guess at a regression's weights. The default is 0.
        weight_count: The weights' precision in units of 1 / v. The default is `mean_count`.
        centre: Covariates, [P]. If given, `mean` is about the prediction at those, and not about the intercept.
        weight_precision: A matrix [P, P] in place of `weight_count`, for weights that are correlated.
    """

    shape: Array
    scale: Array
    weights: Array | None = None
    weight_count: Array | None = None
    centre: Array | None = None  # [K, P]
    weight_precision: Array | None = None  # [K, P, P]

    def __init__(
        self,
        mean: ArrayLike,
        mean_count: ArrayLike,
        shape: ArrayLike,
        scale: ArrayLike,
        weights: ArrayLike | None = None,
        weight_count: ArrayLike | None = None,
        centre: ArrayLike | None = None,
        weight_precision: ArrayLike | None = None,
    ) -> None:
        self._assign(
            **_read_coefficients(mean, mean_count, weights, weight_count, centre, weight_precision),
            shape=stored(read_positive(shape, "shape", None)),
            scale=stored(read_positive(scale, "scale", None)),
        )

    def fitted_to(self, name: str, *shapes: Shape) -> Self:
        own = self._with_shapes(name, **dict.fromkeys(("mean", "mean_count", "shape", "scale"), shapes[-1]))
        return own.with_weights(name, shapes[0] if len(shapes) == 3 else None, shapes[0])

    def power(self) -> Array:
        """Return the power of 1 / scale in the density, but for a regression's weights."""
        return 2 * self.shape + 2 + (self.mean_count > 0)

    def on_spread(self, num_weights: Array) -> Self:
        shape = self.shape + (num_weights + (self.mean_count > 0)) / 2
        return self.unchecked(mean=self.mean, mean_count=jnp.zeros(1), shape=shape, scale=self.scale)

    def log_density(self, *fields: Array) -> Array:
        *weights, means, scales = fields
        power, squares = self.power(), self.mean_count * ((means - self.mean) / scales) ** 2
        if weights:
            line = self.line(weights[0].shape)
            power += line.num_terms()
            squares = line.squares(as_slopes(weights[0]), means[:, None])[:, 0, 0] / scales / scales
        return -(power * jnp.log(scales) + self.scale / scales / scales + 0.5 * squares)


class NormalInverseWishart(Conjugate):
    """The conjugate prior of a mean vector and a covariance S, for `Gaussian` and `Autoregression`.

        S                            ~ InverseWishart(degrees, scale)
        mean or intercept            ~ Normal(mean, S / mean_count)
        weights on one lagged value  ~ Normal(weights, S / weight_count)

    Args:
        mean: The prior's guess at the mean, or at an autoregression's intercept, [D].
        mean_count: The number of observations that this guess is worth. With 0, the mean has no prior.
        degrees: The degrees of freedom of the inverse Wishart distribution.
        scale: Its scale matrix, [D, D].
        weights: The prior's guess at an autoregression's weights. The default is 0.
        weight_count: The weights' precision in units of the inverse of S. The default is `mean_count`.
        centre: As for `NormalInverseGamma`, over the p D lagged values of an order p, with the latest step first.
        weight_precision: Likewise, [p D, p D].
    """

    degrees: Array
    scale: Array
    weights: Array | None = None
    weight_count: Array | None = None  # [K, p, 1, D]
    centre: Array | None = None  # [K, p D]
    weight_precision: Array | None = None  # [K, p D, p D]

    def __init__(
        self,
        mean: ArrayLike,
        mean_count: ArrayLike,
        degrees: ArrayLike,
        scale: ArrayLike,
        weights: ArrayLike | None = None,
        weight_count: ArrayLike | None = None,
        centre: ArrayLike | None = None,
        weight_precision: ArrayLike | None = None,
    ) -> None:
        self._assign(
            **_read_coefficients(mean, mean_count, weights, weight_count, centre, weight_precision),
            degrees=stored(read_positive(degrees, "degrees", None)),
            scale=stored(read_covariances(scale, "scale", None)),
        )

    def fitted_to(self, name: str, *shapes: Shape) -> Self:
        *weights, means, covariances = shapes
        if self.scale.shape[-2:] != covariances[-2:]:
            raise ValueError(f"scale of {name} has shape {self.scale.shape}, which does not fit {covariances}.")
        own = self._with_shapes(name, mean=means, mean_count=means[:1], degrees=means[:1], scale=covariances)
        return own.with_weights(name, weights[0] if weights else None, (*shapes[0][:2], 1, means[1]))

    def for_posterior(self, name: str) -> Prior:
        return Conjugate.for_posterior(self._above(name, degrees=self.scale.shape[-1] - 1), name)

    def power(self) -> Array:
        """Return the power of 1 / sqrt(det S) in the density, but for a regression's weights."""
        return self.degrees + self.scale.shape[-1] + 1 + (self.mean_count > 0)

    def on_spread(self, num_weights: Array) -> Self:
        degrees = self.degrees + num_weights + (self.mean_count > 0)
        return self.unchecked(mean=self.mean, mean_count=jnp.zeros(1), degrees=degrees, scale=self.scale)

    def log_density(self, *fields: Array) -> Array:
        *weights, means, covariances = fields
        factors, offsets, power = cholesky(covariances), means - self.mean, self.power()
        squares = self.scale + (self.mean_count[:, None] * offsets)[:, :, None] * offsets[:, None]
        if weights:
            line = self.line(weights[0].shape)
            power, squares = power + line.num_terms(), self.scale + line.squares(as_slopes(weights[0]), means)
        return -(power * jnp.log(diagonal(factors)).sum(1) + 0.5 * diagonal(cho_solve((factors, True), squares)).sum(1))
