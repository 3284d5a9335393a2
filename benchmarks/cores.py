"""An EM step on all the cores that this process may use, beside the same on one. It needs Linux."""

import functools
import os
import subprocess
import sys

import jhmm
from benchmarks import contenders, workloads
from benchmarks.timing import best_times

NAMES = ("batch", "speech", "wide", "long", "full", "banded")

# Before JAX starts, as it counts the cores once.
_ON_CORES = "import os; os.sched_setaffinity(0, {}); from benchmarks.cores import report; report()"


def report() -> None:
    for name in NAMES:
        work = workloads.make(name, "dense")
        step = functools.partial(jhmm.em_step, contenders.jhmm_model(work), contenders.jhmm_data(work))
        print(best_times({name: step})[name])


def _times(cores: set[int]) -> list[float]:
    command = [sys.executable, "-c", _ON_CORES.format(cores)]
    return list(map(float, subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()))


def run() -> None:
    cores = os.sched_getaffinity(0)
    times = zip(NAMES, _times({min(cores)}), _times(cores), strict=True)
    print(f"An EM step on {len(cores)} cores against one: " + ", ".join(f"{n} {a / b:.2f}x" for n, a, b in times))
