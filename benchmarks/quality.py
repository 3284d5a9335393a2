"""How often the default fit finds the best optimum, and in what time, beside hmmlearn with 10 restarts."""

import contextlib
import functools
from pathlib import Path

import jax
import numpy as np
from hmmlearn import hmm

import jhmm
from benchmarks import problems, real_series
from benchmarks.timing import timed
from jhmm import emissions

SEEDS = range(1000, 1009)
KEYS = 20
PEERS = {
    emissions.Normal: hmm.GaussianHMM,
    emissions.DiagonalGaussian: hmm.GaussianHMM,
    emissions.Gaussian: functools.partial(hmm.GaussianHMM, covariance_type="full"),
    emissions.Poisson: hmm.PoissonHMM,
    emissions.Categorical: hmm.CategoricalHMM,
}


def _by_hmmlearn(problem: problems.Problem) -> float:
    """Return the best of 10 restarts, each of up to 100 steps, at its default tolerance."""
    x, best = problem.x.reshape(len(problem.x), -1), -np.inf
    for seed in range(10):
        with contextlib.suppress(ValueError):  # as when a state empties or underflows
            peer = PEERS[type(problem.truth.emission)](
                problem.truth.num_states, n_iter=100, random_state=seed, implementation="scaling"
            )
            best = max(best, peer.fit(x).score(x))
    return best


def _row(make: problems.Make, peer_seeds: int) -> tuple[list[bool], list[bool]]:
    """Print one generator's results, and return which problems jhmm and hmmlearn solved."""
    ours, theirs = [], []
    for seed in SEEDS:
        problem = make(np.random.default_rng(seed))
        truth, data = problem.truth, problem.data
        family, wanted = type(truth.emission), float(jhmm.fit_em(truth, data).log_likelihood) - 2
        fit, seconds = timed(
            functools.partial(jhmm.fit, jax.random.key(seed), family, data, truth.num_states, **problem.options)
        )
        ours.append((float(fit.log_likelihood) > wanted, seconds))
        if family in PEERS and isinstance(truth, jhmm.HMM) and len(theirs) < peer_seeds:
            best, seconds = timed(functools.partial(_by_hmmlearn, problem))
            theirs.append((best > wanted, seconds))
    cells = [
        f"{sum(each[0] for each in runs)} of {len(runs)} | {np.median([each[1] for each in runs]):.2f}"
        if runs
        else " | "
        for runs in (ours, theirs)
    ]
    print(f"| {make.__name__} | {family.__name__}, {truth.num_states} | {cells[0]} | {cells[1]} |", flush=True)
    return [solved for solved, _ in ours], [solved for solved, _ in theirs]


def simulated(thorough: bool) -> None:
    """hmmlearn takes minutes over some problems, so it gets the first of each kind unless `thorough`."""
    for name, makers in {"Tuned on": problems.TUNED_ON, "Set aside": problems.SET_ASIDE}.items():
        print(f"| {name} | Family, K | Solved | Seconds | hmmlearn | Seconds |\n" + "| --- " * 6 + "|")
        ours, theirs = map(
            np.concatenate, zip(*(_row(make, len(SEEDS) if thorough else 1) for make in makers), strict=True)
        )
        print(f"\njhmm solved {ours.sum():.0f} of {len(ours)}, and hmmlearn {theirs.sum():.0f} of {len(theirs)}.\n")


def real(folder: Path) -> None:
    print(f"| Keys of {KEYS} within 0.1 of 1,000 starts (seconds) | 2 | 3 | 4 | 5 |\n" + "| --- " * 5 + "|")
    for name, series in real_series.load(folder).items():
        cells = []
        for size in range(2, 6):
            fit = functools.partial(
                jhmm.fit, family=series.family, data=series.data, num_states=size, model=series.model
            )
            best = float(fit(jax.random.key(KEYS), num_restarts=1000).log_likelihood)
            runs = [timed(functools.partial(fit, jax.random.key(seed))) for seed in range(KEYS)]
            reached = sum(float(each.log_likelihood) > best - 0.1 for each, _ in runs)
            cells.append(f"{reached} ({np.median([seconds for _, seconds in runs]):.2f})")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print()
