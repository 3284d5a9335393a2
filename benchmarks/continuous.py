"""Continuous time: a first answer beside the README's, and a warm likelihood beside a plain one."""

import functools
import subprocess
import sys
from pathlib import Path

import numpy as np

import jhmm
from benchmarks.timing import best_times

ROOT = Path(__file__).parents[1]
README = """import jax, jhmm
from examples.earthquakes import COUNTS
fit = jhmm.fit(jax.random.key(0), jhmm.emissions.Poisson, COUNTS, num_states=3)
print(jhmm.viterbi(fit.model, COUNTS).states[:8])"""
SHAPES = ((600, 5), (1000, 100), (1000, 1000), (1, 100_000))


def _cold(data: Path) -> None:
    arguments = {"README": ["-c", README], "cav": ["-m", "examples.disease_progression", data / "multi_state/cav.csv"]}
    process = functools.partial(subprocess.run, cwd=ROOT, check=True, capture_output=True)
    times = best_times({name: functools.partial(process, [sys.executable, *own]) for name, own in arguments.items()}, 0)
    print(
        f"Cold, the cav fit with its summary: {times['cav']:.1f} s, which is {times['cav'] / times['README']:.1f} "
        f"times the README's program without its plot ({times['README']:.1f} s).\n"
    )


def _warm() -> None:
    """Gaps are exponential, at about half a mean stay."""
    rng = np.random.default_rng(0)
    rates, weights = rng.uniform(0.05, 0.3, (4, 4)) * (1 - np.eye(4)), rng.normal(0, 0.2, (4, 4, 1))
    moves = [np.full((4, 4), 0.25), jhmm.transitions.Continuous(rates), jhmm.transitions.Continuous(rates, weights)]
    models = [jhmm.HMM(np.full(4, 0.25), each, jhmm.emissions.Normal(np.arange(4), np.ones(4))) for each in moves]
    print("| Likelihood, K = 4 | Plain, ms | Continuous | With a covariate |\n| --- | --- | --- | --- |")
    for shape in SHAPES:
        x, covariates, times = *rng.normal(size=(2, *shape)), rng.exponential(size=shape).cumsum(1)
        data = [jhmm.batch(x), jhmm.batch(x, times=times), jhmm.batch(x, times=times, covariates=covariates)]
        calls = (functools.partial(jhmm.log_likelihood, *pair) for pair in zip(models, data, strict=True))
        plain, *others = best_times(dict(enumerate(calls))).values()
        ratios = " | ".join(f"{each / plain:.1f}x" for each in others)
        print(f"| {shape[0]:,} x {shape[1]:,} steps | {1e3 * plain:.2f} | {ratios} |", flush=True)
    print()


def run(data: Path) -> None:
    _cold(Path(data).resolve())
    _warm()
