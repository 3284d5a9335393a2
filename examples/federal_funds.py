"""Find the regimes of the federal funds rate, in each of which it follows its own line on the quarter before."""

import argparse
from pathlib import Path

import jax
import numpy as np

import jhmm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="a CSV file with the columns quarter and fedfunds")
    table = np.genfromtxt(parser.parse_args().file, delimiter=",", names=True, dtype=None, encoding="utf-8-sig")
    rates = table["fedfunds"]

    family = jhmm.emissions.Autoregression.spec(order=1, tied=True)
    fit = jhmm.fit(jax.random.key(0), family, rates, num_states=2, initial=jhmm.Stationary())
    lines = fit.model.emission
    print(f"Log-likelihood: {fit.log_likelihood:.3f}")
    for regime in range(2):
        print(
            f"Regime {regime}: {lines.intercepts[regime, 0]:.3f} + {lines.weights[regime, 0, 0, 0]:.3f} x the last rate"
        )
    runs = jhmm.to_segments(jhmm.viterbi(fit.model, rates).states)
    easing = [f"{table['quarter'][run.start]}-{table['quarter'][run.stop - 1]}" for run in runs if run.state == 0]
    print("Quarters in regime 0, which pulls high rates down:", ", ".join(easing))


if __name__ == "__main__":
    main()
