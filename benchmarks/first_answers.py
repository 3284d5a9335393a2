"""Whole processes, with imports and compiling, beside hmmlearn and another checkout of jhmm."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from benchmarks import analyses
from examples.earthquakes import COUNTS

HERE = Path(__file__).parents[1]


def _process(checkout: Path, data: Path | None, *arguments: object) -> tuple[float, float]:
    """Run an analysis on the jhmm of a checkout. Return its figure and the seconds that it took."""
    environment = os.environ | {"PYTHONPATH": str(checkout), "JHMM_DATA": str(data), "JAX_COMPILATION_CACHE_DIR": ""}
    command, start = [sys.executable, analyses.__file__, *map(str, arguments)], time.perf_counter()
    output = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
    return float(output), time.perf_counter() - start


def _compare(rounds: int, *jobs: tuple) -> list[float]:
    """Return the best time of each job, in turns, once their figures agree."""
    figures, times = np.transpose([[_process(*job) for job in jobs] for _ in range(rounds)])
    np.testing.assert_allclose(figures, figures[0, 0], rtol=1e-3)
    return times.min(1).tolist()


def run(data: Path | None, release: Path | None) -> None:
    ours, theirs = _compare(5, (HERE, data, "earthquakes"), (HERE, data, "hmmlearn_earthquakes", *COUNTS))
    print(f"The earthquakes: jhmm {ours:.2f} s, hmmlearn {theirs:.2f} s, so {ours / theirs:.2f} times its time.\n")
    print("| Analysis | Seconds | Release | Ratio |\n| --- | --- | --- | --- |")
    for analysis in (*analyses.SELF_CONTAINED, *(analyses.ON_DATA if data else ())):
        checkouts = [HERE] if release is None else [HERE, release]
        ours, *before = _compare(2, *((checkout, data, analysis.__name__) for checkout in checkouts))
        beside = f"{before[0]:.1f} | {before[0] / ours:.1f}x" if before else " | "
        print(f"| {analysis.__doc__} | {ours:.1f} | {beside} |", flush=True)
    print()
