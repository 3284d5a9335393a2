"""Models and data that several test files use. Shapes repeat on purpose: compiling is what takes the time."""

import jax
import numpy as np
import pytest

import jhmm
from jhmm import emissions, transitions
from tests import reference

KEY = jax.random.key(0)
STICKY = [[0.9, 0.1], [0.2, 0.8]]
FAMILIES = ("Categorical", "Poisson", "Normal", "DiagonalGaussian", "Gaussian")
STRUCTURES = ("Dense", "Banded", "Sparse", "Switch")
DIAGONAL = list(zip((*STRUCTURES, "Dense"), FAMILIES, strict=True))  # each structure and each family once

BASE_STATES = np.repeat([0, 1, 0, 1], 50)
BASE_NOISE = np.random.default_rng(0).normal(size=200)
BASE = 5 * BASE_STATES + BASE_NOISE


def by_default(cases, *chosen):
    """Return parameters of which only the chosen are quick tests, since each case compiles anew."""
    assert set(chosen) <= set(cases)
    return [
        pytest.param(
            *case if isinstance(case, tuple) else [case], marks=() if case in chosen else pytest.mark.exhaustive
        )
        for case in cases
    ]


def unit(*means):
    return emissions.Normal(means, np.ones(len(means)))


def left_to_right(mean):
    return jhmm.HMM([1, 0], [[0.5, 0.5], [0, 1]], unit(0, mean))


def gaussian_pair(initial=(0.6, 0.4)):
    return jhmm.HMM(initial, STICKY, unit(0, 3))


def categorical_pair():
    return jhmm.HMM([0.6, 0.4], STICKY, emissions.Categorical([[0.7, 0.2, 0.1], [0.1, 0.3, 0.6]]))


def random_table(rng, shape, harsh, allowed=True):
    """Rows of probabilities. Harsh ones have zeros and entries down to 1e-30."""
    table = (0.2 + rng.random(shape)) * allowed
    if harsh:
        scaled = table * rng.choice([1, 1, 0, 1e-12, 1e-30], shape)
        table = np.where(table == table.max(-1, keepdims=True), table, scaled)
    return table / table.sum(-1, keepdims=True)


def random_transition(rng, structure, size, harsh):
    if structure == "Switch":
        return transitions.Switch(size, rng.choice([0, 1e-20, 0.3, 1]) if harsh else rng.uniform(0.1, 0.5))
    if structure == "Banded":
        targets = np.arange(size)[:, None] + np.arange(-1, 2)
        return transitions.Banded(random_table(rng, (size, 3), harsh, (targets >= 0) & (targets < size)), offset=-1)
    if structure == "Sparse":
        following = (np.arange(size)[:, None] + 1) % size
        others = (following + rng.integers(1, size, (size, 1))) % size
        return transitions.Sparse(np.hstack([following, others]), random_table(rng, (size, 2), harsh))
    return transitions.Dense(random_table(rng, (size, size), harsh))


def random_emission(rng, family, size, harsh):
    if family == "Categorical":
        return emissions.Categorical(random_table(rng, (size, 4), harsh))
    if family == "Poisson":
        return emissions.Poisson(rng.permutation(np.geomspace(1, 300 if harsh else 20, size)))
    shape = (size,) if family == "Normal" else (size, 3)
    means = rng.permuted(np.linspace(-1, 1, np.prod(shape))).reshape(shape) * (12 if harsh else 3)
    if family != "Gaussian":
        return getattr(emissions, family)(means, rng.uniform(0.7, 1.5, shape))
    factors = np.eye(3) + 0.4 * np.tril(rng.normal(size=(size, 3, 3)), -1)
    return emissions.Gaussian(means, factors @ factors.swapaxes(1, 2))


def random_model(rng, family="Normal", structure="Dense", size=3, harsh=False):
    transition = random_transition(rng, structure, size, harsh)
    return jhmm.HMM(random_table(rng, size, harsh), transition, random_emission(rng, family, size, harsh))


def emit(rng, emission, states, gaps=0.0):
    if isinstance(emission, emissions.Categorical):
        x = (reference.f64(emission.probs).cumsum(1)[states, :-1] < rng.random((len(states), 1))).sum(1)
    elif isinstance(emission, emissions.Poisson):
        x = rng.poisson(np.asarray(emission.rates)[states])
    else:
        means = reference.f64(emission.means)[states]
        noise = rng.normal(size=means.shape)
        if isinstance(emission, emissions.Gaussian):
            x = means + np.einsum("tij,tj->ti", np.linalg.cholesky(reference.f64(emission.covariances))[states], noise)
        else:
            x = means + np.asarray(emission.scales)[states] * noise
    return np.where(rng.random(x.shape) < gaps, np.nan, x.astype(np.float32))


def simulate(rng, model, length, gaps=0.0):
    """Return (observations, states) drawn from the model."""
    cumulative, states = reference.dense(model.transition).cumsum(1), np.empty(length, int)
    row = reference.f64(model.initial_probs).cumsum()
    for t, uniform in enumerate(rng.random(length)):
        states[t] = row.searchsorted(uniform * row[-1], "right")
        row = cumulative[states[t]]
    return emit(rng, model.emission, states, gaps), states


def misfit(rng, model, length, gaps=0.15):
    """Observations from states that ignore the transitions, which is what makes scaling fail."""
    return emit(rng, model.emission, rng.integers(0, model.num_states, length), gaps)


def assert_log_close(actual, expected, rtol=1e-5, atol=1e-5):
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=rtol, atol=atol, equal_nan=False)


def assert_probs_close(actual, expected, atol=1e-4):
    np.testing.assert_allclose(np.asarray(actual), expected, rtol=0, atol=atol, equal_nan=False)
