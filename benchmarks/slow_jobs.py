"""Jobs without a peer. They use only what every release has, so that another checkout can run them too.

Each returns a call to time, whose result is the figures to compare. The data are 200 x 200 steps, with K = 4.
"""

import json
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jhmm
from benchmarks import workloads
from benchmarks.timing import best_times
from jhmm import emissions, transitions

Job = Callable[[], Array]

COUNT, LENGTH, SIZE = 200, 200, 4
UNIFORM = np.full(SIZE, 1 / SIZE)
ROUGH = 0.7 * np.eye(SIZE) + 0.3 / SIZE  # the moves that fits start from
MEANS = 3.0 * np.arange(SIZE)


class Logistic(emissions.Density):
    """A family as a user would write it."""

    centres: Array = emissions.parameter("location")
    widths: Array = emissions.parameter("scale")

    def logpdf(self, x: Array) -> Array:
        z = (x - self.centres) / self.widths
        return -z - 2 * jnp.logaddexp(0, -z) - jnp.log(self.widths)


def _states() -> tuple[np.ndarray, np.ndarray, np.random.Generator]:
    """Return a matrix, paths drawn from it, and the generator."""
    rng = np.random.default_rng(0)
    matrix = workloads.random_matrix(rng, SIZE, "dense")
    return matrix, np.stack([workloads.draw_states(rng, UNIFORM, matrix, LENGTH) for _ in range(COUNT)]), rng


def _fit(start: jhmm.HMM, data: jhmm.Batch) -> Job:
    return lambda: jhmm.fit_em(start, data).log_likelihood


def _em_step(model: jhmm.HMM | jhmm.HSMM, data: jhmm.Batch) -> Job:
    return lambda: jhmm.em_step(model, data)[0].emission.means


def logistic_moves() -> Job:
    """A fit with `Logistic` moves and 3 covariates"""
    matrix, states, rng = _states()
    weights, covariates = rng.normal(0, 0.5, (SIZE, SIZE, 3)), rng.normal(size=(COUNT, LENGTH, 3))
    for t in range(1, LENGTH):
        logits = np.log(matrix)[states[:, t - 1]] + np.einsum("nkp,np->nk", weights[states[:, t - 1]], covariates[:, t])
        states[:, t] = (logits + rng.gumbel(size=logits.shape)).argmax(1)
    moves = transitions.Logistic(np.zeros(weights.shape), np.log(ROUGH))
    start = jhmm.HMM(UNIFORM, moves, emissions.Normal(MEANS + 0.5, np.full(SIZE, 1.5)))
    return _fit(start, jhmm.batch(rng.normal(MEANS[states]), covariates=covariates))


def student() -> Job:
    """A fit of `StudentT`"""
    _, states, rng = _states()
    start = emissions.StudentT(MEANS + 0.5, np.full(SIZE, 1.5), np.full(SIZE, 10.0))
    return _fit(jhmm.HMM(UNIFORM, ROUGH, start), jhmm.batch(MEANS[states] + rng.standard_t(4, states.shape)))


def negative_binomial() -> Job:
    """A fit of `NegativeBinomial`"""
    _, states, rng = _states()
    means = np.array([2.0, 10, 30, 90])
    start = emissions.NegativeBinomial(1.3 * means, np.full(SIZE, 3.0))
    return _fit(jhmm.HMM(UNIFORM, ROUGH, start), jhmm.batch(rng.negative_binomial(8, 8 / (8 + means[states]))))


def own_density() -> Job:
    """A fit of a user's `Density`"""
    _, states, rng = _states()
    start = jhmm.HMM(UNIFORM, ROUGH, Logistic(MEANS + 0.5, np.ones(SIZE)))
    return _fit(start, jhmm.batch(rng.logistic(MEANS[states], 0.6)))


def semi_markov() -> Job:
    """An EM step of an `HSMM` with stays up to 40"""
    rng = np.random.default_rng(0)
    jumps, durations = (1 - np.eye(SIZE)) / (SIZE - 1), rng.dirichlet(np.full(40, 2), SIZE)
    visits = [workloads.draw_states(rng, UNIFORM, jumps, 40) for _ in range(COUNT)]
    states = [np.repeat(own, [1 + rng.choice(40, p=durations[k]) for k in own])[:LENGTH] for own in visits]
    model = jhmm.HSMM(UNIFORM, jumps, durations, emissions.Normal(MEANS, np.ones(SIZE)))
    return _em_step(model, jhmm.batch(rng.normal(MEANS[np.stack(states)])))


def gaps() -> Job:
    """An EM step of `Gaussian`, D = 4, with 5% of the values missing"""
    matrix, states, rng = _states()
    means, factors = rng.normal(0, 2, (SIZE, 4)), np.eye(4) + np.tril(rng.normal(0, 0.4, (SIZE, 4, 4)), -1)
    x = means[states] + np.einsum("ntij,ntj->nti", factors[states], rng.normal(size=(COUNT, LENGTH, 4)))
    model = jhmm.HMM(UNIFORM, matrix, emissions.Gaussian(means, factors @ factors.swapaxes(1, 2)))
    return _em_step(model, jhmm.batch(np.where(rng.random(x.shape) < 0.05, np.nan, x)))


def standard_errors() -> Job:
    """`standard_errors`"""
    matrix, states, rng = _states()
    data, model = jhmm.batch(rng.normal(MEANS[states])), jhmm.HMM(UNIFORM, matrix, emissions.Normal(MEANS, [1] * SIZE))
    model = jhmm.fit_em(model, data).model
    return lambda: jhmm.standard_errors(model, data).emission.means


TARGETS = {logistic_moves: 10, student: 8, negative_binomial: 8, own_density: 8, semi_markov: 4, gaps: 4}
TARGETS |= {standard_errors: 5}


def report(name: str) -> None:
    """Print a job's figures and its warm time, as JSON."""
    job = globals()[name]()
    figures = jax.device_get(job()).tolist()
    print(json.dumps([figures, best_times({name: job})[name]]))
