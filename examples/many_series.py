"""Fit 1,000 series, a model each, with one vmap."""

import jax
import jax.numpy as jnp

import jhmm


def two_states(gap: jax.Array) -> jhmm.HMM:
    return jhmm.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], jhmm.emissions.Normal([0.0, gap], [1.0, 1.0]))


def main() -> None:
    gaps, keys = jnp.linspace(3, 6, 1000), jax.random.split(jax.random.key(0), 1000)
    series = jax.vmap(lambda key, gap: jhmm.sample(key, two_states(gap), 250).observations)(keys, gaps)

    fits = jax.vmap(lambda key, x: jhmm.fit(key, jhmm.emissions.Normal, x, num_states=2, num_restarts=1))(keys, series)
    error = jnp.abs(jnp.diff(fits.model.emission.means)[:, 0] - gaps).mean()
    print(f"{fits.converged.sum()} of {len(gaps)} converged; mean error of the gap between states: {error:.2f}")


if __name__ == "__main__":
    main()
