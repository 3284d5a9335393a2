"""Time jhmm beside its peers, after checking that the results agree."""

import argparse
import logging
import os
from importlib.metadata import version
from pathlib import Path

import jax

from benchmarks import (
    bayesian,
    cold,
    continuous,
    cores,
    first_answers,
    neighbours,
    phylo,
    quality,
    random_effects,
    relatives,
    results,
    scaling,
    slow_paths,
    small,
    smoothers,
    sweep,
    table,
    tagging,
    workloads,
)

SELF_CONTAINED = {
    "small": small.run,
    "scaling": scaling.run,
    "cold": cold.run,
    "relatives": relatives.run,
    "random": random_effects.run,
    "bayesian": bayesian.run,
    "results": results.run,
    "cores": cores.run,
    "neighbours": neighbours.run,
    "smoothers": smoothers.run,
}
ON_DATA = {
    "crf": tagging.run,
    "taggers": tagging.accuracies,
    "trees": phylo.run,
    "real": quality.real,
    "continuous": continuous.run,
}
PARTS = ("first", "throughput", *workloads.NAMES, "slow", "sweep", "optimum", *SELF_CONTAINED, *ON_DATA)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--data", type=Path, default=os.environ.get("JHMM_DATA"), help="the folder of public data")
    parser.add_argument("--release", type=Path, help="another checkout, to compare first answers and slow paths with")
    parser.add_argument("--thorough", action="store_true", help="sweep every model, and give hmmlearn every problem")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown parts: {sorted(unknown)}")
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)

    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", "hmmlearn", "dynamax"))
    print(f"{versions}; {jax.devices()[0].device_kind}, {os.cpu_count()} cores\n")
    parts = {*options.parts, *(workloads.NAMES if "throughput" in options.parts else ())}
    if options.data is None and (needy := parts & {"text", *ON_DATA}):
        print(f"Left out, as neither --data nor JHMM_DATA gives their data: {', '.join(sorted(needy))}.\n")
        parts -= needy
    if "first" in parts:
        first_answers.run(options.data, options.release)
    if names := [name for name in workloads.NAMES if name in parts]:
        table.run(names, options.data)
    if "slow" in parts:
        slow_paths.run(options.release)
    if "sweep" in parts:
        sweep.run(options.thorough)
    if "optimum" in parts:
        quality.simulated(options.thorough)
    for name, run in (SELF_CONTAINED | ON_DATA).items():
        if name in parts:
            run(*[options.data] * (name in ON_DATA))


main()
