"""What follows a fit of two Poisson states with `Logistic` moves: the first call in this process, and a warm one."""

import jax
import numpy as np

import jhmm
from benchmarks.timing import best_times, timed

SHAPES = ((1, 500), (500, 200))  # sequences and steps
HORIZON = 24


def _stays(model: jhmm.HMM) -> jax.Array:
    return jhmm.dwell_times(model, [1.0])


def _times(count: int, length: int) -> dict[str, str]:
    rng, key = np.random.default_rng(0), jax.random.key(0)
    states = np.cumsum(rng.random((count, length)) < 0.1, 1) % 2
    data = jhmm.batch(rng.poisson(2 + 6 * states), covariates=rng.normal(size=(count, length, 1)))
    moves = jhmm.transitions.Logistic(np.zeros((2, 2, 1)), [[0, -2], [-2, 0]])
    fit = jhmm.fit_em(jhmm.HMM([0.5, 0.5], moves, jhmm.emissions.Poisson([1, 9])), data)
    ahead = np.zeros((HORIZON, 1))
    calls = {
        "`parameter_table`": lambda: jhmm.parameter_table(fit, data),
        "`estimate` of the mean stays, after that": lambda: jhmm.estimate(_stays, fit, data),
        "`annotate`": lambda: jhmm.annotate(fit, data),
        f"Three quantiles, {HORIZON} steps ahead": lambda: jhmm.forecast(fit, data, covariates=ahead).quantile(
            [0.05, 0.5, 0.95]
        ),
        "`sample(like=)`": lambda: jhmm.sample(key, fit, like=data),
    }
    first = {name: timed(call)[1] for name, call in calls.items()}
    return {name: f"{first[name]:.1f} s, then {1000 * warm:.0f} ms" for name, warm in best_times(calls).items()}


def run() -> None:
    heads = " | ".join(f"{count} x {length} steps" for count, length in SHAPES)
    print(f"{__doc__}\n\n| Call | {heads} |\n" + "| --- " * (1 + len(SHAPES)) + "|")
    columns = [_times(*shape) for shape in SHAPES]
    for name in columns[0]:
        print(f"| {name} | {' | '.join(each[name] for each in columns)} |")
    print()
