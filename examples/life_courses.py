"""Couple three chains for marriage, children and leaving home, and see how each life event bears on the others."""

import argparse
import csv
import gzip
from pathlib import Path

import jax
import numpy as np

import jhmm

CHANNELS = {
    "married": ["single", "married", "divorced"],
    "children": ["childless", "children"],
    "left": ["with parents", "left home"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="biofam.csv.gz, with the columns seq, married, children and left")
    with gzip.open(parser.parse_args().file, "rt", encoding="utf-8-sig", newline="") as lines:
        rows = list(csv.DictReader(lines))
    channels = tuple(np.array([values.index(row[name]) for row in rows]) for name, values in CHANNELS.items())
    data = jhmm.split(channels, by=[row["seq"] for row in rows])

    # Each hidden state starts as one of its channel's values, which people nearly always report rightly.
    sizes = [len(values) for values in CHANNELS.values()]
    reports = [jhmm.emissions.Categorical(jhmm.normalize(np.eye(size) + 0.02)) for size in sizes]
    fits = {}
    for name, parents in (("Coupled", None), ("Independent", [[0], [1], [2]])):
        fits[name] = jhmm.fit(jax.random.key(0), tuple(reports), data, sizes, parents=parents, num_restarts=1, tol=1e-6)
        print(f"{name} chains: log-likelihood {fits[name].log_likelihood:.1f}")

    first_child = fits["Coupled"].model.transitions[1][:, 0, 1, 1]
    print(
        f"Yearly chance of a first child after leaving home: single {first_child[0]:.3f}, married {first_child[1]:.3f}"
    )


if __name__ == "__main__":
    main()
