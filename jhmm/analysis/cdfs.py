"""Each family's distribution function, from SciPy in float64, as logarithms so that both tails stay accurate."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy
from scipy import special

import jhmm.emissions as emissions
from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission
from jhmm.emissions.grams import Grams
from jhmm.emissions.independent import Channels
from jhmm.emissions.spread import deviations
from jhmm.emissions.walking import each_channel, values_of
from jhmm.numerics import carrying_nan


class Tails(NamedTuple):
    """The log-probabilities, [n, K, ...], of a value below, equal to and above each observed one. A gap has NaN."""

    below: np.ndarray
    equal: np.ndarray
    above: np.ndarray

    def mixed(self, log_weights: np.ndarray) -> "Tails":
        """Return the mixture over the last axis of `log_weights`, whose axes are the leading ones here."""
        axis, wide = log_weights.ndim - 1, log_weights.shape + (1,) * (self.below.ndim - log_weights.ndim)
        return Tails(*(special.logsumexp(log_weights.reshape(wide) + each, axis) for each in self))


def map_tails(function: Callable[[Tails], Any], tree: Any) -> Any:
    """Apply a function to the `Tails` of every channel."""
    return jax.tree.map(function, tree, is_leaf=lambda node: isinstance(node, Tails))


def _exact(tree: Any) -> Any:
    return jax.tree.map(lambda values: np.asarray(values, float), tree)


def _under(distribution: Any, x: Any, discrete: bool) -> Tails:
    """Return the tails of values [n, ...] under a SciPy distribution with parameters [K, ...] or [n, K, ...]."""
    x = np.asarray(x, float)[:, None]
    above = distribution.logsf(x)
    if discrete:
        return Tails(distribution.logcdf(x - 1), distribution.logpmf(x), above)
    return Tails(distribution.logcdf(x), np.full_like(above, -np.inf), above)


def _in_table(probs: np.ndarray, rows: np.ndarray, symbols: np.ndarray) -> Tails:
    """Return the tails of symbols [n] under the `rows`, [n or 1, K], of a table [R, V]."""
    padded = np.pad(probs, ((0, 0), (1, 1)))
    tables = padded.cumsum(1)[:, :-2], probs, padded[:, ::-1].cumsum(1)[:, ::-1][:, 2:]
    columns = np.nan_to_num(symbols).astype(int)[:, None]
    return Tails(*(carrying_nan(np.log(table[rows, columns]), symbols[:, None]) for table in tables))


class _Normal(NamedTuple):
    """As `scipy.stats.norm`. The two commonest families do without that module, which takes a second to import."""

    means: np.ndarray
    scales: np.ndarray

    def logcdf(self, x: np.ndarray) -> np.ndarray:
        return special.log_ndtr((x - self.means) / self.scales)

    def logsf(self, x: np.ndarray) -> np.ndarray:
        return special.log_ndtr((self.means - x) / self.scales)


class _Poisson(NamedTuple):
    """As `scipy.stats.poisson`."""

    rates: np.ndarray

    def logcdf(self, x: np.ndarray) -> np.ndarray:
        return np.log(np.where(x < 0, 0, special.pdtr(x, self.rates)))

    def logsf(self, x: np.ndarray) -> np.ndarray:
        return np.log(special.pdtrc(x, self.rates))

    def logpmf(self, x: np.ndarray) -> np.ndarray:
        return special.xlogy(x, self.rates) - special.gammaln(x + 1) - self.rates


_DISTRIBUTIONS: dict[type, Callable[[Any], Any]] = {
    emissions.Normal: lambda family: _Normal(family.means, family.scales),
    emissions.DiagonalGaussian: lambda family: _Normal(family.means, family.scales),
    emissions.Gaussian: lambda family: _Normal(family.means, deviations(family.covariances)),
    emissions.AdditiveGaussian: lambda family: _Normal(
        functools.reduce(lambda sums, rows: (sums[:, None] + rows).reshape(-1, rows.shape[1]), family.weights),
        deviations(family.covariance),
    ),
    emissions.StudentT: lambda family: scipy.stats.t(family.degrees, family.means, family.scales),
    emissions.LogNormal: lambda family: scipy.stats.lognorm(family.log_scales, scale=np.exp(family.log_means)),
    emissions.Gamma: lambda family: scipy.stats.gamma(family.shapes, scale=family.means / family.shapes),
    emissions.Poisson: lambda family: _Poisson(family.rates),
    emissions.NegativeBinomial: lambda family: scipy.stats.nbinom(
        family.dispersions, family.dispersions / (family.dispersions + family.means)
    ),
    emissions.Binomial: lambda family: scipy.stats.binom(family.num_trials, family.probs),
    emissions.NoisyOr: lambda family: scipy.stats.bernoulli(_exact(family.mean())),
}


@functools.singledispatch
def _family_tails(family: Emission, x: Any) -> Tails:
    """Return the tails of what `family.read` gives."""
    kind = type(family)
    known = (_DISTRIBUTIONS[base] for base in kind.__mro__ if base in _DISTRIBUTIONS)
    if (distribution := getattr(kind, "to_scipy", None) or next(known, None)) is None:
        raise ValueError(
            f"{kind.__name__} has no distribution function, which pseudo-residuals need. If its values have an "
            "order, give it a method to_scipy(self) that returns a frozen scipy.stats distribution."
        )
    return _under(distribution(_exact(family)), x, family.is_discrete)


@_family_tails.register
def _(family: emissions.Categorical, x: Any) -> Tails:
    return _in_table(_exact(family.probs), np.arange(family.num_states)[None], x)


@_family_tails.register
def _(family: Grams, x: Any) -> Tails:
    contexts, rows = np.unique(x[:, :-1].astype(np.int32), axis=0, return_inverse=True)
    return _in_table(_exact(jax.vmap(family.after)(jax.device_put(contexts))), rows.reshape(-1, 1), x[:, -1])


@_family_tails.register
def _(family: emissions.Multinomial, x: Any) -> Tails:
    probs = _exact(family.probs)
    if family.num_trials is not None:
        return _under(scipy.stats.binom(family.num_trials, probs), x, True)
    seen = np.where(np.isnan(x)[:, None], 0, probs)
    shares = np.nan_to_num(seen / seen.sum(2, keepdims=True))
    return _under(scipy.stats.binom(np.nansum(x, 1)[:, None, None], shares), x, True)


@_family_tails.register
def _(family: emissions.VonMises, x: Any) -> Tails:
    exact = _exact(family)
    distribution = scipy.stats.vonmises(exact.concentrations, exact.means)
    at = distribution.cdf(np.angle(np.exp(1j * x))[:, None])  # rises by 1 with each turn
    below, above = at - distribution.cdf(-np.pi), distribution.cdf(np.pi) - at
    return Tails(np.log(below.clip(1e-16)), np.full_like(at, -np.inf), np.log(above.clip(1e-16)))


@_family_tails.register
def _(family: emissions.Autoregression, x: Any) -> Tails:
    exact = _exact(family)
    lags = x.inputs.reshape(len(x.y), *exact.weights.shape[1:3])
    means = exact.intercepts + np.einsum("kpij,npj->nki", exact.weights, lags)
    return _under(_Normal(means, deviations(exact.covariances)), x.y, False)


@_family_tails.register
def _(family: emissions.NoisyOrRegression, x: Any) -> Tails:
    return _under(scipy.stats.bernoulli(_exact(family.means(x.inputs)).T), x.y, True)


@_family_tails.register
def _(family: emissions.LinearRegression | emissions.PoissonRegression | emissions.LogisticRegression, x: Any) -> Tails:
    exact = _exact(family)
    predictors = exact.intercepts + x.inputs @ exact.weights.T
    if isinstance(family, emissions.LinearRegression):
        return _under(_Normal(predictors, exact.scales), x.y, False)
    if isinstance(family, emissions.PoissonRegression):
        return _under(_Poisson(np.exp(predictors)), x.y, True)
    y, log_no, log_yes = x.y[:, None], special.log_expit(-predictors), special.log_expit(predictors)
    return Tails(log_no + np.log(y), np.where(y == 1, log_yes, log_no), log_yes + np.log(1 - y))


def _mixture_tails(family: emissions.Mixture, steps: Steps) -> Any:
    log_weights = np.log(_exact(family.weights))[None]

    def mix(own: Tails) -> Tails:
        by_state = (each.reshape(len(each), -1, log_weights.shape[2], *each.shape[2:]) for each in own)
        return Tails(*by_state).mixed(log_weights)

    return map_tails(mix, tails_of(family.components, steps))


def _inflated_tails(family: emissions.ZeroInflated, steps: Steps) -> Tails:
    base, zeros = tails_of(family.base, steps), _exact(family.zero_probs)
    zeros, x = zeros.reshape(-1, *[1] * (base.below.ndim - 2)), values_of(family, steps)[:, None]
    pairs = zip(base, (x > 0, x == 0, x < 0), strict=True)
    return Tails(*(np.logaddexp(np.log1p(-zeros) + drawn, np.log(zeros * holds)) for drawn, holds in pairs))


def tails_of(emission: Emission, steps: Steps) -> Any:
    """Return the `Tails` of each feature by itself, for concrete steps. Channels give a dict or a tuple of them."""
    if isinstance(emission, Channels):
        return each_channel(tails_of, emission, steps)
    if isinstance(emission, emissions.Mixture):
        return _mixture_tails(emission, steps)
    if isinstance(emission, emissions.ZeroInflated):
        return _inflated_tails(emission, steps)
    found = _family_tails(emission, _exact(emission.read(steps)))
    return Tails(*(each.reshape(*each.shape[:2], *values_of(emission, steps).shape[1:]) for each in found))
