"""Model Bach's chorales as sets of notes that hidden causes sound, beside a plain HMM with as many parameters."""

import argparse
import csv
from pathlib import Path

import jax
import numpy as np

import jhmm
from jhmm import emissions

LOWEST, HIGHEST = 43, 96


def read_chorales(file: Path) -> jhmm.Batch:
    with file.open(encoding="utf-8-sig", newline="") as lines:
        rows = list(csv.DictReader(lines))
    keys = [np.isin(np.arange(LOWEST, HIGHEST + 1), np.array(row["notes"].split(), int)) for row in rows]
    return jhmm.split(np.array(keys), by=[row["seq"] for row in rows])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds train.csv and test.csv, with the columns seq and notes")
    parser.add_argument("--chains", type=int, default=6)
    arguments = parser.parse_args()
    train, test = (read_chorales(arguments.folder / f"{name}.csv") for name in ("train", "test"))
    options = {"prior": 0.1, "num_restarts": 3, "tol": 1e-4}

    factorial = jhmm.fit(jax.random.key(0), emissions.NoisyOr, train, (2,) * arguments.chains, **options).model
    notes, size = HIGHEST - LOWEST + 1, 1
    while size * (size + notes) - 1 < jhmm.num_parameters(factorial):
        size += 1
    plain = jhmm.fit(jax.random.key(0), emissions.Bernoulli, train, size, **options).model

    for name, model in ((f"{arguments.chains} noisy-or chains", factorial), (f"{size} plain states", plain)):
        loss = -jhmm.log_likelihood(model, test).sum() / test.lengths.sum()
        print(f"{name}, {jhmm.num_parameters(model)} parameters: held-out loss {loss:.2f} nats a step")


if __name__ == "__main__":
    main()
