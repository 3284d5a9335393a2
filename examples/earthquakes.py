"""Find quiet and active periods in a century of earthquake counts, with three Poisson states."""

import jax
import numpy as np

import jhmm

# Earthquakes of magnitude 7 and above, worldwide, in each year from 1900 to 2006. US Geological Survey figures,
# as tabulated by Zucchini, MacDonald and Langrock in "Hidden Markov Models for Time Series".
FIRST_YEAR = 1900
# fmt: off
COUNTS = [
    13, 14, 8, 10, 16, 26, 32, 27, 18, 32, 36, 24, 22, 23, 22, 18, 25, 21, 21, 14, 8, 11, 14, 23, 18, 17, 19,
    20, 22, 19, 13, 26, 13, 14, 22, 24, 21, 22, 26, 21, 23, 24, 27, 41, 31, 27, 35, 26, 28, 36, 39, 21, 17, 22,
    17, 19, 15, 34, 10, 15, 22, 18, 15, 20, 15, 22, 19, 16, 30, 27, 29, 23, 20, 16, 21, 21, 25, 16, 18, 15, 18,
    14, 10, 15, 8, 15, 6, 11, 8, 7, 18, 16, 13, 12, 13, 20, 15, 16, 12, 18, 15, 16, 13, 15, 16, 11, 11,
]
# fmt: on


def main() -> None:
    fit = jhmm.fit(jax.random.key(0), jhmm.emissions.Poisson, COUNTS, num_states=3)
    print(f"Log-likelihood: {fit.log_likelihood:.3f} ({fit.status})")
    with np.printoptions(precision=3, suppress=True):
        print(f"Earthquakes a year: {fit.model.emission.rates}")
        print(f"Transitions:\n{fit.model.transition.matrix}")
    segments = jhmm.to_segments(jhmm.viterbi(fit.model, COUNTS).states)
    for state, name in enumerate(("Quiet", "Middling", "Active")):
        years = [f"{FIRST_YEAR + run.start}-{FIRST_YEAR + run.stop - 1}" for run in segments if run.state == state]
        print(f"{name} years: {', '.join(years)}")


if __name__ == "__main__":
    main()
