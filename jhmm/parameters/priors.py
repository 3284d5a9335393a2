"""The classes of `jhmm.priors`, with their densities."""

import abc
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import cho_solve

from jhmm.data.arrays import to_array
from jhmm.numerics import cholesky, diagonal, einsum, namespace, safe_log
from jhmm.parameters.checks import read_covariances, read_nonnegative, read_positive, read_real, require, stored
from jhmm.struct import Struct

Shape = tuple[int, ...]


def _weighted_log(weights: Array, values: Array) -> Array:
    """Return weights times log(values), and 0 at a zero, which stays what it is."""
    logs = safe_log(values)
    return weights * jnp.where(logs > -jnp.inf, logs, 0)


class Prior(Struct, abc.ABC):
    """A distribution over one field, or over the few that declare its class."""

    @abc.abstractmethod
    def log_density(self, *fields: Array) -> Array:
        """Return the terms of the log density, up to a constant, with the leading axes of the last field."""

    def fitted_to(self, name: str, *shapes: Shape) -> Self:
        """Return the prior with as many axes as fields of these shapes have."""
        return self._with_shapes(name, **dict.fromkeys(vars(self), shapes[-1]))

    def _with_shapes(self, name: str, **shapes: Shape) -> Self:
        fields = {}
        for field, shape in shapes.items():
            value = getattr(self, field)
            try:
                np.broadcast_to(np.empty(value.shape, bool), shape)
            except ValueError:
                whose = name if len(shapes) == 1 else f"{field} of {name}"
                raise ValueError(f"{whose} has shape {value.shape}, but must be a number or fit {shape}.") from None
            padded = (1,) * (len(shape) - value.ndim) + value.shape
            fields[field] = stored(namespace(value).asarray(value).reshape(padded))
        return self.replace_unchecked(**fields)


class Normal(Prior):
    """Each entry is normal with this `mean` and `scale`: a positive number's logarithm, and a probability's logit.

    A scale of inf leaves its entry without a prior. Entries that are tied count once.

    >>> import jhmm
    >>> model, prior = jhmm.HMM([1], [[1]], jhmm.emissions.Normal([0], [1])), jhmm.priors.Normal(0, 1)
    >>> fit = jhmm.fit_em(model, [6.0], freeze="emission.scales", prior={"emission.means": prior})
    >>> print(f"{fit.model.emission.means[0]:.3f}")
    3.000
    """

    mean: Array
    scale: Array

    def __init__(self, mean: Any, scale: Any) -> None:
        scale = to_array(scale, "scale")
        xp, flat = namespace(scale), scale == np.inf
        scale = xp.where(flat, np.inf, read_positive(xp.where(flat, 1, scale), "scale", None))
        self._assign(mean=stored(read_real(mean, "mean", None)), scale=stored(scale))

    def log_density(self, *fields: Array) -> Array:
        (linked,) = fields
        return -0.5 * (jnp.where(jnp.isinf(linked), 0, linked - self.mean) / self.scale) ** 2


class PseudoCounts(Prior):
    """Counts that are added to a table's own. Chances have a last axis for failures and successes."""

    counts: Array

    def __init__(self, counts: Any) -> None:
        self._assign(counts=stored(read_nonnegative(counts, "prior", None)))

    def log_density(self, *fields: Array) -> Array:
        return _weighted_log(self.counts, *fields)


class Dirichlet(Struct):
    """For a table of probabilities: as the pseudo-counts `concentrations - 1`, which trainers refuse if negative."""

    concentrations: Array

    def __init__(self, concentrations: Any) -> None:
        self._assign(concentrations=stored(read_positive(concentrations, "concentrations", None)))

    def as_counts(self) -> PseudoCounts:
        """Return the pseudo-counts that give the posterior's maximum."""
        values = namespace(self.concentrations).asarray(self.concentrations)
        cause = "but must be at least 1, or the posterior has no maximum"
        return PseudoCounts(require(values, values >= 1, "concentrations", cause) - 1)


class Gamma(Prior):
    """For `Poisson` rates: as if each state had seen `shape - 1` events in `rate` more steps."""

    shape: Array
    rate: Array

    def __init__(self, shape: Any, rate: Any) -> None:
        shape = read_real(shape, "shape", None)
        shape = require(shape, shape >= 1, "shape", "but must be at least 1, or the posterior has no maximum")
        self._assign(shape=stored(shape), rate=stored(read_nonnegative(rate, "rate", None)))

    def log_density(self, *fields: Array) -> Array:
        (rates,) = fields
        return _weighted_log(self.shape - 1, rates) - self.rate * rates


def _read_coefficients(mean: Any, mean_count: Any, weights: Any, weight_count: Any) -> dict[str, Array | None]:
    return {
        "mean": stored(read_real(mean, "mean", None)),
        "mean_count": stored(read_nonnegative(mean_count, "mean_count", None)),
        "weights": None if weights is None else stored(read_real(weights, "weights", None)),
        "weight_count": None if weight_count is None else stored(read_nonnegative(weight_count, "weight_count", None)),
    }


class Conjugate(Prior):
    """A prior on a normal distribution's spread, and given that on its mean, or on a regression's coefficients."""

    mean: Array
    mean_count: Array

    def with_weights(self, name: str, weights: Shape | None, counts: Shape) -> Self:
        """Return the prior for a regression, with the defaults filled in, or check that it needs none."""
        given = {field: vars(self)[field] for field in ("weights", "weight_count")}
        if weights is None:
            if any(value is not None for value in given.values()):
                raise ValueError(f"{name} has weights or a weight_count, but the family is no regression.")
            return self
        count = namespace(self.mean_count).asarray(self.mean_count).reshape((-1,) + (1,) * (len(counts) - 1))
        defaults = {"weights": stored(np.zeros(())), "weight_count": count}
        filled = self.replace_unchecked(**{key: defaults[key] for key, value in given.items() if value is None})
        return filled._with_shapes(name, weights=weights, weight_count=counts)

    @abc.abstractmethod
    def on_spread(self, num_weights: Array) -> Self:
        """Return what is left for the spread once the coefficients' part has been added to the data as rows."""


class NormalInverseGamma(Conjugate):
    """For a location and a scale, as `Normal` and `DiagonalGaussian` have, and for `LinearRegression`.

    A variance v is InverseGamma(`shape`, `scale`), and the mean or the intercept is Normal(`mean`, v / `mean_count`).
    Each weight of a regression is Normal(`weights`, v / `weight_count`), which by default are 0 and `mean_count`.
    With counts of 0 the prior is on the variance alone.
    """

    shape: Array
    scale: Array
    weights: Array | None = None
    weight_count: Array | None = None

    def __init__(
        self, mean: Any, mean_count: Any, shape: Any, scale: Any, weights: Any = None, weight_count: Any = None
    ) -> None:
        self._assign(
            **_read_coefficients(mean, mean_count, weights, weight_count),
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
        if self.weights is not None and self.weight_count is not None:
            power += jnp.broadcast_to(self.weight_count > 0, weights[0].shape).sum(1)
            squares += (self.weight_count * ((weights[0] - self.weights) / scales[:, None]) ** 2).sum(1)
        return -(power * jnp.log(scales) + self.scale / scales / scales + 0.5 * squares)


class NormalInverseWishart(Conjugate):
    """For `Gaussian` and `Autoregression`.

    A covariance S is InverseWishart(`degrees`, `scale` [D, D]), and the mean or the intercept is
    Normal(`mean`, S / `mean_count`). The weights on each earlier value are Normal(`weights`, S / `weight_count`),
    which by default are 0 and `mean_count`. With counts of 0 the prior is on the covariance alone.
    """

    degrees: Array
    scale: Array
    weights: Array | None = None
    weight_count: Array | None = None  # [K, p, 1, D]

    def __init__(
        self, mean: Any, mean_count: Any, degrees: Any, scale: Any, weights: Any = None, weight_count: Any = None
    ) -> None:
        self._assign(
            **_read_coefficients(mean, mean_count, weights, weight_count),
            degrees=stored(read_positive(degrees, "degrees", None)),
            scale=stored(read_covariances(scale, "scale", None)),
        )

    def fitted_to(self, name: str, *shapes: Shape) -> Self:
        *weights, means, covariances = shapes
        if self.scale.shape[-2:] != covariances[-2:]:
            raise ValueError(f"scale of {name} has shape {self.scale.shape}, which does not fit {covariances}.")
        own = self._with_shapes(name, mean=means, mean_count=means[:1], degrees=means[:1], scale=covariances)
        return own.with_weights(name, weights[0] if weights else None, (*shapes[0][:2], 1, means[1]))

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
        if self.weights is not None and self.weight_count is not None:
            offsets = weights[0] - self.weights
            power += jnp.broadcast_to(self.weight_count > 0, offsets.shape)[:, :, 0].sum((1, 2))
            squares += einsum("kpij,kplj->kil", self.weight_count * offsets, offsets)
        return -(power * jnp.log(diagonal(factors)).sum(1) + 0.5 * diagonal(cho_solve((factors, True), squares)).sum(1))
