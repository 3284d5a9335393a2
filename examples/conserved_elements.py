"""Find conserved elements in an alignment of human, chimpanzee, mouse, rat and chicken, as phastCons does.

Columns evolve at one of 20 rates. The conserved state has the slowest, and the other state a mixture of the rest.
"""

import argparse
import csv
from pathlib import Path

import numpy as np

import jhmm
from jhmm import phylo

FIRST_POSITION = 49_298_759  # on chromosome 22 of the human assembly hg16
NUM_RATES = 20


def read_substitution(path: Path, name: str) -> phylo.GTR:
    """Return one model from a table of rate matrices."""
    with open(path, encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["model"] == name]
    matrix = [[float(row[f"to_{base}"]) for base in "ACGT"] for row in rows]
    return phylo.GTR.from_matrix(matrix, [float(row["frequency"]) for row in rows])


def conservation_model(tree: phylo.Tree, substitution: phylo.GTR) -> jhmm.HMM:
    """Return the phylo-HMM, with the conserved state first."""
    slowest = np.arange(NUM_RATES) == 0
    columns = phylo.Columns(tree, substitution, phylo.gamma_rates(4.4, NUM_RATES))
    emission = jhmm.emissions.Mixture(jhmm.normalize([slowest, ~slowest]), columns)
    return jhmm.HMM([0.05, 0.95], [[0.92, 0.08], [0.008, 0.992]], emission)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds hpmrc.nwk, hpmrc.fasta and rate_matrices.csv")
    folder = parser.parse_args().folder
    tree = phylo.read_tree(folder / "hpmrc.nwk")
    alignment = phylo.read_alignment(folder / "hpmrc.fasta", tree)
    model = conservation_model(tree, read_substitution(folder / "rate_matrices.csv", "hpmrc"))

    posterior = jhmm.smooth(model, alignment)
    print(f"{len(alignment)} columns, {alignment.num_patterns} distinct, log-likelihood {posterior.log_likelihood:.1f}")
    in_human = ~np.isnan(np.asarray(alignment)[:, tree.node("hg16")])
    scores = np.asarray(posterior.marginals)[in_human, 0]
    for start, stop, state in jhmm.to_segments(np.asarray(jhmm.viterbi(model, alignment).states)[in_human]):
        if state == 0:
            print(f"chr22:{FIRST_POSITION + start}-{FIRST_POSITION + stop - 1}, score {scores[start:stop].mean():.2f}")


if __name__ == "__main__":
    main()
