"""Tell nine speakers apart by a spoken vowel, with one HMM each.

The data are the Japanese Vowels of Kudo, Toyama and Shimbo (1999), as CSV files with the columns
seq, speaker, t and then the features.
"""

import argparse
from pathlib import Path

import jax
import numpy as np

import jhmm


def read_utterances(path: Path) -> tuple[list[np.ndarray], np.ndarray]:
    table = np.loadtxt(path, delimiter=",", skiprows=1)
    utterances = [table[table[:, 0] == number] for number in np.unique(table[:, 0])]
    return [rows[:, 3:] for rows in utterances], np.array([int(rows[0, 1]) for rows in utterances])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds train.csv.gz and test.csv.gz")
    folder = parser.parse_args().folder
    train, speakers = read_utterances(folder / "train.csv.gz")
    test, truth = read_utterances(folder / "test.csv.gz")

    classifier = jhmm.fit_classifier(jax.random.key(0), jhmm.emissions.DiagonalGaussian, train, speakers, num_states=5)
    right = jhmm.classify(classifier, test).classes == truth
    print(f"Right on {right.sum()} of {len(right)} test utterances: {right.mean():.1%}")


if __name__ == "__main__":
    main()
