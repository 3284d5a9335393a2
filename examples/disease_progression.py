"""Follow a disease of transplanted hearts through irregular visits, with deaths that are known to the day."""

import argparse
import csv
from pathlib import Path

import numpy as np

import jhmm

STATES = ["healthy", "mild", "severe", "dead"]
ALLOWED = [[0, 1, 0, 1], [1, 0, 1, 1], [0, 1, 0, 1], [0, 0, 0, 0]]  # to a neighbouring grade, or to death


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="cav.csv, with the columns PTNUM, years and state")
    with open(parser.parse_args().file, encoding="utf-8-sig", newline="") as lines:
        rows = list(csv.DictReader(lines))
    states, years = np.array([int(row["state"]) - 1 for row in rows]), np.array([float(row["years"]) for row in rows])
    data = jhmm.split(states, by=[row["PTNUM"] for row in rows], times=years)

    moves = jhmm.transitions.Continuous.spec(allowed=ALLOWED, exact=[STATES.index("dead")])
    fit = jhmm.fit_markov_chain(data, transition=moves)
    print(jhmm.summary(fit, data))

    stays, later = np.asarray(jhmm.dwell_times(fit.model)), np.asarray(fit.model.transition.matrix_over(5))
    for name, stay, dead in zip(STATES[:-1], stays, later[:, -1], strict=False):
        print(f"A stay in {name} lasts {stay:.2f} years, and {dead:.0%} are dead five years on")


if __name__ == "__main__":
    main()
