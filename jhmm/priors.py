"""Conjugate priors for emissions. Each field is one value for all states, or broadcasts to the parameter's shape.

Tables of probabilities need no class: their Dirichlet prior is given as pseudo-counts.
"""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from jhmm.parameters.checks import read_covariances, read_nonnegative, read_positive, read_real, require, stored
from jhmm.struct import Struct

__all__ = ["Gamma", "NormalInverseGamma", "NormalInverseWishart"]


class Conjugate(Struct):
    """A prior on an emission's parameters."""

    @classmethod
    def read(cls, prior: Any, name: str, **shapes: tuple[int, ...]) -> Self:
        """Check that a user's prior is of this class, and broadcast each field to its shape."""
        if not isinstance(prior, cls):
            raise ValueError(f"{name} is {prior!r}, but this family takes a jhmm.priors.{cls.__name__}.")
        fields = {}
        for field, shape in shapes.items():
            value = getattr(prior, field)
            try:
                fields[field] = jnp.broadcast_to(value, shape)
            except ValueError:
                raise ValueError(f"{field} of {name} has shape {value.shape}, which does not fit {shape}.") from None
        return prior.replace_unchecked(**fields)


class Gamma(Conjugate):
    """For `Poisson` rates: as if each state had seen `shape - 1` events in `rate` more steps."""

    shape: Array
    rate: Array

    def __init__(self, shape: Any, rate: Any) -> None:
        shape = read_real(shape, "shape", None)
        shape = require(shape, shape >= 1, "shape", "but must be at least 1, or the posterior has no maximum")
        self._assign(shape=stored(shape), rate=stored(read_nonnegative(rate, "rate", None)))


class NormalInverseGamma(Conjugate):
    """For `Normal` and `DiagonalGaussian`.

    A variance v is InverseGamma(`shape`, `scale`), and the mean is Normal(`mean`, v / `mean_count`).
    With a `mean_count` of 0 the prior is on the variance alone.
    """

    mean: Array
    mean_count: Array
    shape: Array
    scale: Array

    def __init__(self, mean: Any, mean_count: Any, shape: Any, scale: Any) -> None:
        self._assign(
            mean=stored(read_real(mean, "mean", None)),
            mean_count=stored(read_nonnegative(mean_count, "mean_count", None)),
            shape=stored(read_positive(shape, "shape", None)),
            scale=stored(read_positive(scale, "scale", None)),
        )


class NormalInverseWishart(Conjugate):
    """For `Gaussian`.

    A covariance S is InverseWishart(`degrees`, `scale` [D, D]), and the mean is Normal(`mean`, S / `mean_count`).
    With a `mean_count` of 0 the prior is on the covariance alone.
    """

    mean: Array
    mean_count: Array
    degrees: Array
    scale: Array

    def __init__(self, mean: Any, mean_count: Any, degrees: Any, scale: Any) -> None:
        self._assign(
            mean=stored(read_real(mean, "mean", None)),
            mean_count=stored(read_nonnegative(mean_count, "mean_count", None)),
            degrees=stored(read_positive(degrees, "degrees", None)),
            scale=stored(read_covariances(scale, "scale", None)),
        )
