"""Cut a genome into stretches rich in G and C, and stretches rich in A and T.

It takes lambda phage (48,502 bases) or E. coli (4.9 million) alike.
"""

import argparse
import gzip
from pathlib import Path

import numpy as np

import jhmm


def read_bases(path: Path) -> list[np.ndarray]:
    """Return each FASTA record with A, C, G and T as 0 to 3, and any other letter as missing."""
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8-sig") as file:
        records = ("\n" + file.read()).split("\n>")[1:]
    codes = np.full(256, np.nan, np.float32)
    codes[list(b"ACGT")] = range(4)
    letters = ("".join(record.partition("\n")[2].split()).upper().encode() for record in records)
    return [codes[np.frombuffer(record, np.uint8)] for record in letters]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fasta", type=Path)
    genome = jhmm.batch(read_bases(parser.parse_args().fasta))

    bases = jhmm.emissions.Categorical([[0.3, 0.2, 0.2, 0.3], [0.2, 0.3, 0.3, 0.2]])
    fit = jhmm.fit_em(jhmm.HMM([0.5, 0.5], jhmm.transitions.Switch(2, rate=1e-3), bases), genome, tol=1e-7)
    print(f"{genome.lengths.sum()} bases, log-likelihood {fit.log_likelihood:.1f} ({fit.status})")
    share = fit.model.emission.probs[:, 1:3].sum(1)
    for record, segments in enumerate(jhmm.to_segments(jhmm.viterbi(fit.model, genome).states)):
        print(f"Record {record} has {len(segments)} segments. The first:")
        for start, stop, state in segments[:10]:
            print(f"{start:>9} to {stop:>9}: {share[state]:.1%} G and C")


if __name__ == "__main__":
    main()
