"""The classes of `jhmm.priors`, with their densities. Those of Gaussians are in `normal_priors`."""

import abc
from collections.abc import Callable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jhmm.data.arrays import to_array
from jhmm.data.levels import Numbers
from jhmm.numerics import Mask, namespace, safe_log
from jhmm.parameters.checks import read_nonnegative, read_positive, read_real, require, stored
from jhmm.struct import Struct

Shape = tuple[int, ...]


def _weighted_log(weights: Array, values: Array) -> Array:
    """Return weights times log(values), and 0 at a zero, which stays what it is."""
    logs = safe_log(values)
    return weights * jnp.where(logs > -jnp.inf, logs, 0)


def if_given(read: Callable[[Any, str, None], Numbers], value: object, name: str) -> Array | None:
    """Check and store an optional field."""
    return None if value is None else stored(read(value, name, None))


def _at_least_one(values: Array, name: str) -> Numbers:
    cause = "but must be at least 1, or the posterior has no maximum; fit_variational and sample_parameters take it"
    known = namespace(values).asarray(values)
    return require(known, known >= 1, name, cause)


class Prior(Struct, abc.ABC):
    """A distribution over one field, or over the few that declare its class."""

    @abc.abstractmethod
    def log_density(self, *fields: Array) -> Array:
        """Return the terms of the log density, up to a constant, with the leading axes of the last field."""

    def fitted_to(self, name: str, *shapes: Shape) -> Self:
        """Return the prior with as many axes as fields of these shapes have."""
        return self._with_shapes(name, **dict.fromkeys(vars(self), shapes[-1]))

    def for_maximum(self) -> "Prior":
        """Return the prior as the trainers take it that find a maximum, or refuse it if there is none."""
        return self

    def for_posterior(self, name: str) -> "Prior":
        """Return the prior as the Bayesian trainers take it, or refuse it unless it is conjugate and proper."""
        raise ValueError(
            f"{name} is a {type(self).__name__}, which is not conjugate. Give a Dirichlet, a Gamma, a "
            "NormalInverseGamma or a NormalInverseWishart, or sample with BlackJAX, as examples/bayesian.py does."
        )

    def _above(self, name: str, **bounds: int) -> Self:
        """Refuse fields that are too small for the density to have a finite integral."""
        fields = {}
        for field, bound in bounds.items():
            values = namespace(getattr(self, field)).asarray(getattr(self, field))
            cause = f"but must be above {bound}, or the prior is improper"
            fields[field] = stored(require(values, values > bound, f"{field} of {name}", cause))
        return self.replace_unchecked(**fields)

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
    """An independent normal prior on each entry of a field.

    For a positive field it is on the logarithm, and for a probability on the logit. Entries that are tied count once.

    Args:
        mean: The prior's mean.
        scale: Its standard deviation. An entry with a scale of inf has no prior.

    >>> import jhmm
    >>> model, prior = jhmm.HMM([1], [[1]], jhmm.emissions.Normal([0], [1])), jhmm.priors.Normal(0, 1)
    >>> fit = jhmm.fit_em(model, [6.0], freeze="emission.scales", prior={"emission.means": prior})
    >>> print(f"{fit.model.emission.means[0]:.3f}")
    3.000
    """

    mean: Array
    scale: Array

    def __init__(self, mean: ArrayLike, scale: ArrayLike) -> None:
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

    def __init__(self, counts: ArrayLike) -> None:
        self._assign(counts=stored(read_nonnegative(counts, "prior", None)))

    def log_density(self, *fields: Array) -> Array:
        return _weighted_log(self.counts, *fields)

    def for_posterior(self, name: str) -> Prior:
        return Dirichlet.unchecked(concentrations=stored(namespace(self).asarray(self.counts) + 1))


class Dirichlet(Prior):
    """The conjugate prior of each row of a table of probabilities.

    For the probability of a success, as in `Bernoulli`, it is a beta prior, with a last axis for failure and success.

    Args:
        concentrations: Positive numbers, in the shape of the table or broadcast to it. The
            [Bayesian trainers](bayesian.md) take any. The other trainers add `concentrations - 1` as pseudo-counts, and
            so refuse values below 1.
        stickiness: For a table of transitions, an amount added to the concentration of staying in each state. It
            favours long stays.

    >>> import jhmm
    >>> model = jhmm.HMM([0.5, 0.5], [[0.5, 0.5], [0.5, 0.5]], jhmm.emissions.Poisson([1, 9]))
    >>> fit = jhmm.fit_variational(model, [0, 12], prior={"transition": jhmm.priors.Dirichlet(0.5, stickiness=8)})
    >>> fit.prior["transition"].concentrations.tolist()
    [[8.5, 0.5], [0.5, 8.5]]
    """

    concentrations: Array
    stickiness: Array | None = None

    def __init__(self, concentrations: ArrayLike, stickiness: ArrayLike | None = None) -> None:
        self._assign(
            concentrations=stored(read_positive(concentrations, "concentrations", None)),
            stickiness=if_given(read_nonnegative, stickiness, "stickiness"),
        )

    def fitted_to(self, name: str, *shapes: Shape) -> Self:
        return self._with_shapes(name, **{key: shapes[-1] for key, value in vars(self).items() if value is not None})

    def staying_at(self, stays: Mask) -> Self:
        """Return the prior with its stickiness added to the entries marked."""
        xp = namespace(self, stays)
        extra = xp.where(stays, xp.asarray(self.stickiness), 0)
        return self.unchecked(concentrations=stored(xp.asarray(self.concentrations) + extra))

    def log_density(self, *fields: Array) -> Array:
        return _weighted_log(self.concentrations - 1, *fields)

    def for_maximum(self) -> Prior:
        return PseudoCounts(_at_least_one(self.concentrations, "concentrations") - 1)

    def for_posterior(self, name: str) -> Prior:
        return self


class Gamma(Prior):
    """The conjugate prior of the rates of a `Poisson` emission or of `Continuous` transitions.

    Its density is proportional to `r ** (shape - 1) * exp(-rate * r)`. For a maximum, that adds `shape - 1` events in
    `rate` further steps or units of time. Only the [Bayesian trainers](bayesian.md) take a shape below 1.
    """

    shape: Array
    rate: Array

    def __init__(self, shape: ArrayLike, rate: ArrayLike) -> None:
        self._assign(
            shape=stored(read_positive(shape, "shape", None)), rate=stored(read_nonnegative(rate, "rate", None))
        )

    def log_density(self, *fields: Array) -> Array:
        (rates,) = fields
        return _weighted_log(self.shape - 1, rates) - self.rate * rates

    def for_maximum(self) -> Prior:
        return self.replace_unchecked(shape=stored(_at_least_one(self.shape, "shape")))

    def for_posterior(self, name: str) -> Prior:
        return self._above(name, rate=0)
