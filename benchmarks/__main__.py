"""Time jhmm beside hmmlearn and Dynamax, after checking that the results agree."""

import argparse
import logging
import os
from importlib.metadata import version
from pathlib import Path

import jax

from benchmarks import cold, relatives, scaling, table, workloads

PARTS = (*workloads.NAMES, "scaling", "cold", "relatives")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, help=f"any of {', '.join(PARTS)}; all by default")
    parser.add_argument("--data", type=Path, default=os.environ.get("JHMM_DATA"), help="holds ud_english_ewt, for text")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown parts: {sorted(unknown)}")
    logging.getLogger("hmmlearn").setLevel(logging.ERROR)

    versions = ", ".join(f"{name} {version(name)}" for name in ("jax", "hmmlearn", "dynamax"))
    print(f"{versions}; {jax.devices()[0].device_kind}, {os.cpu_count()} cores\n")
    names = [name for name in workloads.NAMES if name in options.parts]
    if "text" in names and options.data is None:
        print("text is left out: neither --data nor JHMM_DATA gives the treebank.\n")
        names.remove("text")
    if names:
        table.run(names, options.data)
    for name, part in (("scaling", scaling), ("cold", cold), ("relatives", relatives)):
        if name in options.parts:
            part.run()


main()
