"""Warm fits with random means, on groups of 200 steps with K = 2, beside the fit of all groups together."""

import functools

import jax
import numpy as np

import jhmm
from benchmarks.timing import best_times

COUNTS, LENGTH, SCALES = (250, 1_000, 4_000), 200, (0.3, 0.6)


def simulate(count: int) -> jhmm.Batch:
    rng = np.random.default_rng(0)
    states = (np.cumsum(rng.random((count, LENGTH)) < 0.1, 1) + rng.integers(0, 2, (count, 1))) % 2
    means = rng.normal([0, 3], SCALES, (count, 2))
    return jhmm.batch(np.take_along_axis(means, states, 1) + rng.normal(size=states.shape))


def run() -> None:
    heads = ("Groups", "`fit_random_effects`", "Times `fit_em`", "Times `fit`", "`standard_errors`")
    print(f"{__doc__}\n\n| {' | '.join(heads)} |\n" + "| --- " * len(heads) + "|")
    start = jhmm.HMM([0.5, 0.5], [[0.8, 0.2], [0.2, 0.8]], jhmm.emissions.Normal([-1, 4], [1.5, 1.5]))
    for count in COUNTS:
        data = simulate(count)
        random = functools.partial(jhmm.fit_random_effects, jhmm.fit_em(start, data), data, "emission.means")
        fit = random()
        np.testing.assert_allclose(fit.scales["emission.means"], SCALES, rtol=0.15)
        calls = {
            "random": random,
            "em": functools.partial(jhmm.fit_em, start, data),
            "fit": functools.partial(jhmm.fit, jax.random.key(0), jhmm.emissions.Normal, data, 2),
            "errors": functools.partial(jhmm.standard_errors, fit, data),
        }
        own, em, restarts, errors = best_times(calls).values()
        print(f"| {count:,} | {own:.2f} s | {own / em:.1f} | {own / restarts:.2f} | {errors:.2f} s |", flush=True)
    print()


if __name__ == "__main__":
    run()
