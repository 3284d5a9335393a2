"""Group slides into latent classes by seven pathologists' verdicts, and choose the number of classes by BIC."""

import argparse
from pathlib import Path

import jax
import numpy as np

import jhmm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a CSV file with a column for each rater, of 1 for no and 2 for yes")
    verdicts = np.loadtxt(parser.parse_args().file, delimiter=",", skiprows=1, encoding="utf-8-sig") - 1

    chosen = jhmm.select(jax.random.key(0), jhmm.emissions.Bernoulli, verdicts, [2, 3, 4], model=jhmm.Mixture)
    model = chosen.fit.model
    print(
        f"Classes: {chosen.num_states}, log-likelihood {chosen.fit.log_likelihood:.3f}, BIC {chosen.scores.min():.2f}"
    )
    for share, probs in zip(model.weights, model.emission.probs, strict=True):
        print(f"{share:4.0%} of slides, with a yes by each rater in", " ".join(f"{prob:4.0%}" for prob in probs))


if __name__ == "__main__":
    main()
