"""Run four chains of Gibbs sampling on a two-state Poisson HMM, line their states up, and judge them with ArviZ.

Usage: python examples/gibbs_chains.py counts.csv, for a table with a header whose last column holds the counts.
"""

import sys

import arviz
import jax
import numpy as np

import jhmm


def main() -> None:
    counts = np.loadtxt(sys.argv[1], delimiter=",", skiprows=1, usecols=-1)
    reference = jhmm.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], jhmm.emissions.Poisson(np.quantile(counts, [0.3, 0.8])))
    prior = {"transition": jhmm.priors.Dirichlet(1, stickiness=5)}

    def chain(key: jax.Array, order: jax.Array) -> jhmm.HMM:
        return jhmm.sample_parameters(key, jhmm.permute(reference, order), counts, prior=prior)

    # Two chains begin with the states swapped, as chains from different starts may.
    draws = jax.vmap(chain)(jax.random.split(jax.random.key(0), 4), np.array([[0, 1], [0, 1], [1, 0], [1, 0]]))
    draws = jhmm.permute(draws, jhmm.match_states(reference, draws))
    posterior = arviz.convert_to_dataset({path: np.asarray(field.value) for path, field in draws.fields()})

    print(arviz.summary(posterior))
    rates = np.asarray(draws.emission.rates).mean((0, 1))
    print(f"Rates: {rates[0]:.1f} and {rates[1]:.1f}, with R-hat {arviz.rhat(posterior)['emission.rates'].max():.3f}")


if __name__ == "__main__":
    main()
