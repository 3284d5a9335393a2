"""Sample the posterior of a two-state Poisson HMM with BlackJAX's NUTS. The states are summed out exactly.

Usage: python examples/bayesian.py counts.csv, for a table with a header whose last column holds the counts.
"""

import sys

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm

import jhmm

Position = dict[str, jax.Array]


def build(position: Position) -> jhmm.HMM:
    """Map unconstrained numbers to a model. The second rate is the larger, so the states cannot swap."""
    leave, stay = jax.nn.sigmoid(position["leave"]), jax.nn.sigmoid(-position["leave"])
    matrix = jnp.array([[stay[0], leave[0]], [leave[1], stay[1]]])
    rates = jnp.cumsum(jnp.exp(position["rises"]))
    return jhmm.HMM(leave[::-1] / leave.sum(), matrix, jhmm.emissions.Poisson(rates))


def main() -> None:
    counts = np.loadtxt(sys.argv[1], delimiter=",", skiprows=1, usecols=-1)
    typical = np.log(counts.mean())

    @jax.jit
    def log_posterior(position: Position) -> jax.Array:
        log_prior = norm.logpdf(position["leave"], -2, 1.5).sum() + norm.logpdf(position["rises"], typical, 1).sum()
        return log_prior + jhmm.log_likelihood(build(position), counts)

    warmup_key, sample_key = jax.random.split(jax.random.key(0))
    start = {"leave": jnp.full(2, -2.0, float), "rises": jnp.full(2, typical - 0.5, float)}
    (state, tuned), _ = blackjax.window_adaptation(blackjax.nuts, log_posterior).run(warmup_key, start, 300)
    kernel = blackjax.nuts(log_posterior, **tuned)

    def step(state: blackjax.mcmc.hmc.HMCState, key: jax.Array) -> tuple[blackjax.mcmc.hmc.HMCState, Position]:
        state, _ = kernel.step(key, state)
        return state, state.position

    models = jax.jit(jax.vmap(build))(jax.lax.scan(step, state, jax.random.split(sample_key, 1000))[1])
    rates, stays = np.asarray(models.emission.rates), np.asarray(jax.vmap(jhmm.dwell_times)(models))
    for k in range(2):
        low, middle, high = np.quantile(rates[:, k], [0.025, 0.5, 0.975])
        print(
            f"State {k}: rate {middle:.1f} (95% from {low:.1f} to {high:.1f}), lasts {np.median(stays[:, k]):.0f} steps"
        )


if __name__ == "__main__":
    main()
