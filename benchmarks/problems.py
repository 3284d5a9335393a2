"""Simulated problems with a known true model, on which a search for the best optimum can be judged."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from numpy.random import Generator

import jhmm
from jhmm import emissions


class Problem(NamedTuple):
    """Data, the model that they came from, and what `fit` needs to be told."""

    truth: Any
    x: np.ndarray
    covariates: np.ndarray | None = None
    options: dict[str, Any] = {}

    @property
    def data(self) -> Any:
        return jhmm.sequence(self.x, covariates=self.covariates)


def _chain(rng: Generator, emission: Any, stay: float = 0.95, imbalance: float = 0) -> jhmm.HMM:
    """Return regimes that last about 1 / (1 - stay) steps. With `imbalance`, some are entered far more often."""
    size = emission.num_states
    entries = np.exp(imbalance * rng.uniform(-1, 1, size)) * rng.uniform(0.5, 1.5, (size, size)) * (1 - np.eye(size))
    matrix = stay * np.eye(size) + (1 - stay) * entries / entries.sum(1, keepdims=True)
    return jhmm.HMM(np.full(size, 1 / size), matrix, emission)


def _drawn(rng: Generator, truth: Any, steps: int, covariates: np.ndarray | None = None, **options: Any) -> Problem:
    x = jhmm.sample(jax.random.key(rng.integers(1 << 30)), truth, steps, covariates=covariates).observations
    return Problem(truth, jax.tree.map(np.array, x), covariates, options)


def _covariances(rng: Generator, size: int, width: int) -> np.ndarray:
    factors = rng.normal(size=(size, width, width + 2))
    return factors @ factors.swapaxes(1, 2) / (width + 2)


def _stable(rng: Generator, size: int, order: int, width: int) -> np.ndarray:
    """Return the weights of autoregressions that each turn and damp the last value."""
    weights = rng.normal(0, 0.1 / width**0.5, (size, order, width, width))
    weights[:, 0] += 0.7 * np.linalg.qr(rng.normal(size=(size, width, width)))[0]
    return weights


def power_levels(rng: Generator) -> Problem:
    levels = np.array([5, 40, 150, 800, 2000]) * rng.uniform(0.9, 1.1, 5)
    return _drawn(rng, _chain(rng, emissions.Normal(levels, 0.1 * levels)), 2000)


def volatilities(rng: Generator) -> Problem:
    return _drawn(rng, _chain(rng, emissions.Normal(np.zeros(3), [1, 2.5, 7]), 0.97, 1), 2000)


def idle_features(rng: Generator) -> Problem:
    means = np.c_[4.0 * np.arange(12), np.zeros((12, 3))]
    return _drawn(rng, _chain(rng, emissions.DiagonalGaussian(means, np.ones((12, 4)))), 3000)


def mixed_scales(rng: Generator) -> Problem:
    units = np.array([1e-2, 1, 30, 1e3])
    family = emissions.DiagonalGaussian(rng.normal(0, 3, (12, 4)) * units, rng.lognormal(0, 0.7, (12, 4)) * units)
    return _drawn(rng, _chain(rng, family, imbalance=1), 3000)


def thirty_states(rng: Generator) -> Problem:
    family = emissions.DiagonalGaussian(rng.normal(0, 3, (30, 4)), rng.uniform(0.6, 1.4, (30, 4)))
    return _drawn(rng, _chain(rng, family, 0.9), 6000)


def correlations(rng: Generator) -> Problem:
    return _drawn(rng, _chain(rng, emissions.Gaussian(rng.normal(0, 0.5, (5, 3)), _covariances(rng, 5, 3))), 2000)


def rare_counts(rng: Generator) -> Problem:
    rates = np.array([0.3, 2, 6, 15, 40, 300]) * rng.uniform(0.8, 1.2, 6)
    return _drawn(rng, _chain(rng, emissions.Poisson(rates), imbalance=1.5), 2000)


def symbols(rng: Generator) -> Problem:
    family = emissions.Categorical(rng.dirichlet(np.full(12, 0.5), 6))
    return _drawn(rng, _chain(rng, family), 3000, num_symbols=12)


def heavy_tails(rng: Generator) -> Problem:
    family = emissions.StudentT(5.0 * np.arange(4), rng.uniform(0.5, 1.2, 4), np.full(4, 2))
    return _drawn(rng, _chain(rng, family), 1000)


def lines(rng: Generator) -> Problem:
    family = emissions.LinearRegression(rng.normal(0, 1.5, (5, 3)), rng.normal(0, 0.5, 5), rng.uniform(0.5, 1, 5))
    return _drawn(rng, _chain(rng, family), 2000, rng.normal(size=(2000, 3)))


def oscillations(rng: Generator) -> Problem:
    family = emissions.Autoregression(_stable(rng, 8, 1, 3), np.zeros((8, 3)), np.tile(np.eye(3), (8, 1, 1)))
    return _drawn(rng, _chain(rng, family), 4000)


def clusters(rng: Generator) -> Problem:
    family = emissions.DiagonalGaussian(rng.normal(0, 5, (8, 2)), rng.lognormal(-0.5, 0.5, (8, 2)))
    return _drawn(rng, jhmm.Mixture(rng.dirichlet(np.full(8, 3)), family), 2000, model=jhmm.Mixture)


def two_close_states(rng: Generator) -> Problem:
    return _drawn(rng, _chain(rng, emissions.Normal([0, rng.uniform(0.7, 1.5)], [1, 1]), imbalance=1), 500)


def uneven_levels(rng: Generator) -> Problem:
    scales = rng.lognormal(0, 1, 10)
    return _drawn(rng, _chain(rng, emissions.Normal(np.cumsum(5 * scales) - 2.5 * scales, scales), imbalance=1), 4000)


def outliers(rng: Generator) -> Problem:
    """Five regimes, and a sixth state that gives one wild value in a hundred."""
    matrix = np.asarray(_chain(rng, emissions.Poisson(np.ones(5))).transition.matrix)
    matrix = np.block([[0.99 * matrix, np.full((5, 1), 0.01)], [np.full((1, 5), 0.198), 0.01]])
    family = emissions.DiagonalGaussian(rng.normal(0, 3, (6, 2)), np.r_[np.ones((5, 2)), [[200, 200]]])
    return _drawn(rng, jhmm.HMM(np.full(6, 1 / 6), matrix, family), 2000)


def many_idle_features(rng: Generator) -> Problem:
    means = np.c_[rng.normal(0, 4, (6, 2)), np.zeros((6, 14))]
    return _drawn(rng, _chain(rng, emissions.DiagonalGaussian(means, np.tile(rng.lognormal(0, 0.5, 16), (6, 1)))), 2000)


def twenty_correlated(rng: Generator) -> Problem:
    family = emissions.Gaussian(rng.normal(0, 2, (20, 4)), _covariances(rng, 20, 4))
    return _drawn(rng, _chain(rng, family, 0.9, 0.7), 6000)


def spikes(rng: Generator) -> Problem:
    return _drawn(rng, _chain(rng, emissions.Poisson(rng.gamma(1, 1.5, (15, 20)) + 0.05), imbalance=1), 4000)


def step_lengths(rng: Generator) -> Problem:
    family = emissions.Gamma(means=[0.05, 0.6, 4, 50], shapes=rng.uniform(1.5, 8, 4))
    return _drawn(rng, _chain(rng, family, 0.9, 1), 1500)


def directions(rng: Generator) -> Problem:
    family = emissions.VonMises(rng.uniform(-3, 3, (5, 2)), rng.lognormal(1.2, 0.7, (5, 2)))
    return _drawn(rng, _chain(rng, family), 1500)


def answers(rng: Generator) -> Problem:
    family = emissions.Bernoulli(rng.beta(0.6, 0.6, (7, 12)).clip(0.03, 0.97))
    return _drawn(rng, jhmm.Mixture(rng.dirichlet(np.full(7, 3)), family), 2000, model=jhmm.Mixture)


def fast_switches(rng: Generator) -> Problem:
    family = emissions.Normal(2.5 * np.arange(4), rng.uniform(0.5, 1.2, 4))
    return _drawn(rng, jhmm.HMM(np.full(4, 0.25), 0.02 + 0.92 * rng.dirichlet(np.full(4, 0.4), 4), family), 2000)


def choices(rng: Generator) -> Problem:
    family = emissions.LogisticRegression(rng.normal(0, 1.5, (3, 2)), rng.normal(0, 1, 3))
    return _drawn(rng, _chain(rng, family, 0.98), 3000, rng.normal(size=(3000, 2)))


def second_order(rng: Generator) -> Problem:
    family = emissions.Autoregression(_stable(rng, 5, 2, 2), rng.normal(0, 1, (5, 2)), _covariances(rng, 5, 2))
    return _drawn(rng, _chain(rng, family, imbalance=1), 3000, order=2)


def many_regimes(rng: Generator) -> Problem:
    """Too large to repeat, so it is in neither list."""
    family = emissions.Autoregression(_stable(rng, 30, 3, 10), np.zeros((30, 10)), np.tile(np.eye(10), (30, 1, 1)))
    return _drawn(rng, _chain(rng, family), 20_000, order=3)


Make = Callable[[Generator], Problem]
TUNED_ON: tuple[Make, ...] = (
    *(power_levels, volatilities, idle_features, mixed_scales, thirty_states, correlations),
    *(rare_counts, symbols, heavy_tails, lines, oscillations, clusters),
)
SET_ASIDE: tuple[Make, ...] = (
    *(two_close_states, uneven_levels, outliers, many_idle_features, twenty_correlated, spikes),
    *(step_lengths, directions, answers, fast_switches, choices, second_order),
)
