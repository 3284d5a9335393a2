"""Warm calls on one short NumPy sequence, with K = 6 and D = 3, beside hmmlearn."""

import functools

import numpy as np

from benchmarks import contenders, workloads
from benchmarks.contenders import TASKS
from benchmarks.timing import best_times

LENGTHS = (50, 1_000, 10_000)


def run() -> None:
    print(f"{__doc__}\n\n| Steps | {' | '.join(TASKS)} |\n" + "| --- " * (1 + len(TASKS)) + "|")
    for length in LENGTHS:
        work = workloads.gaussian("small", "dense", (1, length, 6, 3), np.random.default_rng(0))
        model, (x,) = contenders.jhmm_model(work), work.sequences
        functions, peer = contenders.jhmm_functions(work), contenders.hmmlearn_calls(work)
        np.testing.assert_allclose(functions["Log-likelihood"](model, x), peer["Log-likelihood"]()[0], rtol=1e-5)
        cells = []
        for task in TASKS:
            times = best_times({"jhmm": functools.partial(functions[task], model, x), "peer": peer[task]}, rounds=30)
            cells.append(f"{times['peer'] / times['jhmm']:.1f}x ({times['jhmm'] * 1e6:,.0f} µs)")
        print(f"| {length:,} | {' | '.join(cells)} |", flush=True)
    print()
