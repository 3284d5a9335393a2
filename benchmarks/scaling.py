"""How time and memory grow."""

import functools
import subprocess
import sys

import jax
import numpy as np

import jhmm
from benchmarks import contenders, workloads
from benchmarks.timing import best_times, peak_memory, timed


def em_times(jobs: dict[object, tuple[jhmm.HMM, object]]) -> dict[object, float]:
    return best_times({name: functools.partial(jhmm.em_step, *job) for name, job in jobs.items()})


def banded() -> None:
    rng, jobs = np.random.default_rng(0), {}
    for size in (256, 1024, 4096):
        work = workloads.gaussian("banded", "dense", (32, 250, size, 8), rng)
        jobs[size] = contenders.jhmm_model(work), contenders.jhmm_data(work)
    times = ", ".join(f"K = {size}: {seconds * 1e3:.0f} ms" for size, seconds in em_times(jobs).items())
    print(f"An EM step on a band, 32 x 250 steps. {times}")


def ragged() -> None:
    work = workloads.make("batch", "dense")
    model, rows = contenders.jhmm_model(work), np.concatenate(work.sequences)
    lengths = {
        "equal": [100] * 2000,
        "one 1,000 times the rest": [100_000] + [100] * 1000,
        "10 to 190": [*range(10, 191, 20)] * 200,
    }
    times = em_times({name: (model, jhmm.split(rows, each)) for name, each in lengths.items()})
    costs = ", ".join(f"{name}: {seconds / times['equal']:.2f}" for name, seconds in times.items())
    print(f"An EM step on 200,000 steps, by their lengths, relative. {costs}")


def symbols(count: str) -> None:
    """Run in a process of its own, whose peak resident memory is then this job's."""
    rng = np.random.default_rng(0)
    x = rng.integers(0, 4, int(count), np.int8)
    emission = jhmm.emissions.Categorical(rng.dirichlet(np.ones(4), 4))
    model, data = jhmm.HMM(np.full(4, 0.25), workloads.random_matrix(rng, 4, "dense"), emission), jhmm.batch([x])
    gradient = jax.jit(jax.grad(lambda model, data: jhmm.log_likelihood(model, data).sum()))
    step, slope = (min(timed(functools.partial(f, model, data))[1] for _ in range(2)) for f in (jhmm.em_step, gradient))
    peak = peak_memory()
    print(f"{len(x):,} symbols, K = 4. EM step {step:.2f} s, gradient {slope:.2f} s, whole process {peak / 1e9:.2f} GB")


def run() -> None:
    banded()
    ragged()
    for count in (10**7, 10**8):
        sys.stdout.flush()
        subprocess.run([sys.executable, "-m", __name__, str(count)], check=True)


if __name__ == "__main__":
    symbols(sys.argv[1])
