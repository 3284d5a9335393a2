"""Each query on each kind of model, in the time of the same query on a plain HMM with `Normal` emissions.

Compiling takes nearly all the time. So each query runs at two shapes, and by default on every eighth model at each,
of those with at most 1,000 inner states.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np

import jhmm
from benchmarks import workloads
from benchmarks.timing import best_times
from jhmm import emissions, transitions

SIZES = (2, 5, 12, 50)
NUM_STEPS = 10_000  # in one sequence, or in 50
WIDTH = 3  # of covariates and of vectors

_gradient = jax.jit(jax.grad(lambda model, data: jhmm.log_likelihood(model, data).sum(), allow_int=True))


def _later(data: jhmm.Batch, count: int) -> dict[str, np.ndarray]:
    """Return the covariates of further steps, if the data have any."""
    return {} if data.packed.inputs.covariates is None else {"covariates": np.zeros((count, WIDTH))}


QUERIES: dict[str, Callable[[jhmm.Model, jhmm.Batch], object]] = {
    "em_step": jhmm.em_step,
    "gradient": _gradient,
    "log_likelihood": jhmm.log_likelihood,
    "sample": lambda model, data: jhmm.sample(jax.random.key(0), model, NUM_STEPS, **_later(data, NUM_STEPS)),
    "forecast": lambda model, data: jhmm.forecast(model, data, 10, **_later(data, 10)),
    "forward": jhmm.forward,
    "backward": jhmm.backward,
    "smooth": lambda model, data: jhmm.smooth(model, data).marginals,
    "viterbi": jhmm.viterbi,
    "pair_marginals": jhmm.pair_marginals,
    "sample_posterior": lambda model, data: jhmm.sample_posterior(jax.random.key(0), model, data),
    "best_paths": lambda model, data: jhmm.best_paths(model, data, 3),
    "surprise": jhmm.surprise,
    "fixed_lag_marginals": lambda model, data: jhmm.fixed_lag_marginals(model, data, 5),
}
ON_FAMILIES = ("em_step", "gradient", "log_likelihood", "sample")  # the others score steps as `log_likelihood` does
ONLY_GENERATIVE = ("em_step", "sample", "forecast", "forward", "surprise", "fixed_lag_marginals")


class Setting(NamedTuple):
    query: str
    size: int
    count: int  # of sequences
    x64: bool


class Case(NamedTuple):
    model: jhmm.Model
    x: object  # [N, T, ...]
    covariates: np.ndarray | None = None


class Cases:
    """Models of K states with data that suit them, all along paths that move to a neighbour at most."""

    def __init__(self, size: int, count: int) -> None:
        self.rng, self.size = np.random.default_rng(0), size
        walks = self.rng.choice([-1, 0, 1], (count, NUM_STEPS // count), p=[0.1, 0.8, 0.1]).cumsum(1) % (2 * size)
        self.states, self.levels = np.minimum(walks, 2 * size - 1 - walks), 1.0 + np.arange(size)
        self.first, self.matrix = np.full(size, 1 / size), workloads.random_matrix(self.rng, size, "dense")
        self.normal = emissions.Normal(2 * self.levels, np.ones(size))
        self.x = self.rng.normal(2 * self.levels[self.states])
        self.covariates = self.rng.normal(size=(*self.x.shape, WIDTH))

    def table(self, *shape: int) -> np.ndarray:
        return self.rng.dirichlet(np.full(shape[-1], 5), shape[:-1])

    def slopes(self, *shape: int) -> np.ndarray:
        return self.rng.normal(0, 0.1, (*shape, WIDTH))

    def plain(self) -> Case:
        return Case(jhmm.HMM(self.first, self.matrix, self.normal), self.x)

    def chains(self) -> dict[str, Callable[[], Case]]:
        size, first, matrix, normal, x = self.size, self.first, self.matrix, self.normal, self.x
        targets, half = np.arange(size)[:, None] + np.arange(-1, 2), [0.5, 0.5]
        band = np.where((targets >= 0) & (targets < size), [0.1, 0.8, 0.1], 0)
        band, jumps = band / band.sum(1, keepdims=True), (1 - np.eye(size)) / (size - 1)
        doubled = emissions.Normal(np.repeat(2 * self.levels, 2), np.ones(2 * size))

        def moving(transition: object, covariates: np.ndarray | None = None) -> Case:
            return Case(jhmm.HMM(first, transition, normal), x, covariates)

        def coupled() -> Case:
            parts = [normal, emissions.Normal([0, 1], [1, 1])]
            model = jhmm.CoupledHMM([first, half], [self.table(size, 2, size), self.table(size, 2, 2)], parts)
            return Case(model, (x, self.covariates[..., 0]))

        def network() -> Case:
            tables = {"a": self.table(2, 2), "b": self.table(size, 2, size)}
            parents, previous = {"b": ["a"], "x": "b"}, {"a": ["a"], "b": ["b"]}
            initials = {"a": half, "b": self.table(2, size)}
            return Case(
                jhmm.DBN(tables, {"x": normal}, parents=parents, previous=previous, initials=initials), {"x": x}
            )

        return {
            "Banded": lambda: moving(transitions.Banded(band, offset=-1)),
            "Sparse": lambda: moving(
                transitions.Sparse((targets % size)[:, : min(size, 3)], self.table(size, min(size, 3)))
            ),
            "Switch": lambda: moving(transitions.Switch(size, 0.2)),
            "HigherOrder": lambda: moving(transitions.HigherOrder(self.table(size, size, size))),
            "Logistic": lambda: moving(transitions.Logistic(self.slopes(size, size), np.log(matrix)), self.covariates),
            "Stationary": lambda: Case(jhmm.HMM(jhmm.Stationary(), matrix, normal), x),
            "Softmax": lambda: Case(
                jhmm.HMM(jhmm.Softmax(self.slopes(size), 0 * first), matrix, normal), x, self.covariates
            ),
            "HSMM": lambda: Case(jhmm.HSMM(first, jumps, self.table(size, 10), normal), x),
            "Mixture": lambda: Case(jhmm.Mixture(first, normal), x),
            "HMMMixture": lambda: Case(
                jhmm.HMMMixture(
                    half, [first] * 2, [matrix] * 2, emissions.Normal(np.tile(2 * self.levels, 2), np.ones(2 * size))
                ),
                x,
            ),
            "FactorialHMM": lambda: Case(jhmm.FactorialHMM([first, half], [matrix, self.table(2, 2)], doubled), x),
            "CoupledHMM": coupled,
            "DBN": network,
            "CRF": lambda: Case(
                jhmm.CRF(0 * first, np.log(matrix), jhmm.DenseFeatures(self.slopes(size).T)), self.covariates
            ),
            "MarkovChain": lambda: Case(
                jhmm.fit_markov_chain(list(self.states), num_symbols=size, prior=1), self.states
            ),
        }

    def families(self) -> dict[str, Callable[[], Case]]:
        size, levels, rng, x, normal = self.size, self.levels, self.rng, self.x, self.normal
        ones, shares, slopes, own = np.ones(size), levels / (size + 1), self.slopes(size), self.levels[self.states]
        counts, positive, coins = rng.poisson(own), rng.gamma(4, own / 4), 1 * (rng.random(x.shape) < own / (size + 1))
        means, vectors = np.outer(2 * levels, np.ones(WIDTH)), 2 * own[..., None] + self.covariates
        covariances, angles = np.tile(np.eye(WIDTH), (size, 1, 1)), rng.vonmises(6 * own / size - 3, 4)
        gappy, poisson = np.where(rng.random(vectors.shape) < 0.05, np.nan, vectors), emissions.Poisson(levels)
        pairs = emissions.Normal(np.repeat(2 * levels, 2) + np.tile([-0.5, 0.5], size), np.ones(2 * size))
        listed = {
            "Categorical": (emissions.Categorical(self.table(size, size)), self.states),
            "Bernoulli": (emissions.Bernoulli(shares), coins),
            "Poisson": (poisson, counts),
            "NegativeBinomial": (emissions.NegativeBinomial(levels, 5 * ones), rng.poisson(positive)),
            "Binomial": (emissions.Binomial(shares, 20), rng.binomial(20, own / (size + 1))),
            "Multinomial": (
                emissions.Multinomial(self.table(size, WIDTH), 9),
                rng.multinomial(9, self.table(WIDTH), x.shape),
            ),
            "DiagonalGaussian": (emissions.DiagonalGaussian(means, np.ones(means.shape)), vectors),
            "Gaussian": (emissions.Gaussian(means, covariances), vectors),
            "Gaussian with gaps": (emissions.Gaussian(means, covariances), gappy),
            "StudentT": (emissions.StudentT(2 * levels, ones, 5 * ones), 2 * own + rng.standard_t(5, x.shape)),
            "Gamma": (emissions.Gamma(levels, 4 * ones), positive),
            "LogNormal": (emissions.LogNormal(np.log(levels), ones / 2), positive),
            "Weibull": (emissions.Weibull(2 * ones, levels), positive),
            "Beta": (emissions.Beta(1 + levels, 1 + levels[::-1]), rng.beta(1 + own, 2 + size - own)),
            "VonMises": (emissions.VonMises(6 * levels / size - 3, 4 * ones), angles),
            "WrappedCauchy": (emissions.WrappedCauchy(6 * levels / size - 3, 0.7 * ones), angles),
            "LinearRegression": (emissions.LinearRegression(slopes, 2 * levels, ones), x, self.covariates),
            "LogisticRegression": (emissions.LogisticRegression(slopes, 4 * shares - 2), coins, self.covariates),
            "PoissonRegression": (emissions.PoissonRegression(slopes, np.log(levels)), counts, self.covariates),
            "Autoregression": (emissions.Autoregression(slopes / 10, 2 * levels, ones), x),
            "Independent": (emissions.Independent({"x": normal, "n": poisson}), {"x": x, "n": counts}),
            "emissions.Mixture": (emissions.Mixture(self.table(size, 2), pairs), x),
            "ZeroInflated": (emissions.ZeroInflated(0.2 * ones, poisson), counts * (rng.random(x.shape) > 0.2)),
        }
        return {
            name: functools.partial(Case, jhmm.HMM(self.first, self.matrix, family), *data)
            for name, (family, *data) in listed.items()
        }


def settings() -> Iterator[Setting]:
    """Yield each query twice: for a smaller and a larger K, on one sequence and on many. One in four is in float64."""
    for (number, query), turn in itertools.product(enumerate(QUERIES), range(2)):
        size, many = SIZES[(number + 2 * turn) % 4], (number // 4 + turn) % 2
        yield Setting(query, size, 50 if many else 1, (number // 2 + number + turn) % 4 == 3)


def seconds(query: str, case: Case) -> float:
    call = functools.partial(QUERIES[query], case.model, jhmm.batch(case.x, covariates=case.covariates))
    return best_times({query: call}, rounds=1)[query]


def run(thorough: bool) -> None:
    print(
        f"{__doc__}\n| Query | K | Sequences | Bits | Plain, ns a step | Others, in its time |\n" + "| --- " * 6 + "|"
    )
    found = []
    for number, setting in enumerate(settings()):
        query, size, count, x64 = setting
        with jax.enable_x64(x64):
            cases = Cases(size, count)
            kinds = cases.chains() | (cases.families() if query in ON_FAMILIES else {})
            names = list(kinds) if thorough else list(kinds)[(number + number // 8) % 8 :: 8]
            names = [name for name in names if name != "CRF" or query not in ONLY_GENERATIVE]
            plain = seconds(query, cases.plain())
            built = {name: kinds[name]() for name in names}
            chosen = {name: case for name, case in built.items() if thorough or case.model.view.size <= 1000}
            costs = {name: seconds(query, case) / plain for name, case in chosen.items()}
        jax.clear_caches()
        found += [(cost, name, setting) for name, cost in costs.items()]
        others = ", ".join(f"{name} {cost:.1f}" for name, cost in costs.items())
        print(f"| {query} | {size} | {count} | {32 << x64} | {plain / NUM_STEPS * 1e9:.0f} | {others} |", flush=True)
    print("\nThe highest costs:\n")
    for cost, name, (query, size, count, x64) in sorted(found, reverse=True)[:10]:
        print(f"- {cost:.0f}: {query} on {name}, K = {size}, {count} x {NUM_STEPS // count:,} steps, float{32 << x64}")
    print()
