"""Segment simulated behaviour with a sticky autoregressive HMM, as MoSeq does, by Gibbs sampling.

There are 20,000 frames of 10 features from 30 regimes. The model has 50 states, and the prior empties the spare ones.
"""

import jax
import numpy as np

import jhmm
from jhmm import emissions, priors

NUM_FRAMES, NUM_FEATURES, NUM_REGIMES, NUM_STATES = 20_000, 10, 30, 50


def simulate() -> jhmm.Sample:
    """Each regime turns the pose in a way of its own, about a point of its own, for 50 frames or so."""
    rng, identity = np.random.default_rng(0), np.eye(NUM_FEATURES)
    turns = 0.9 * np.linalg.qr(rng.normal(size=(NUM_REGIMES, 1, NUM_FEATURES, NUM_FEATURES)))[0]
    drifts, noise = rng.normal(0, 0.3, (NUM_REGIMES, NUM_FEATURES)), np.tile(identity, (NUM_REGIMES, 1, 1))
    moves = 0.98 * np.eye(NUM_REGIMES) + 0.02 / NUM_REGIMES
    truth = jhmm.HMM(np.full(NUM_REGIMES, 1 / NUM_REGIMES), moves, emissions.Autoregression(turns, drifts, noise))
    return jhmm.sample(jax.random.key(0), truth, NUM_FRAMES)


def main() -> None:
    recording = simulate()
    frames, regimes = np.asarray(recording.observations), np.asarray(recording.states)
    start = jhmm.initialize(jax.random.key(1), emissions.Autoregression, frames, NUM_STATES)
    prior = {"transition": priors.Dirichlet(0.02, stickiness=20)}
    draws = jhmm.sample_parameters(jax.random.key(2), start, frames, prior=prior, num_samples=1, num_warmup=40)

    states = np.asarray(jhmm.viterbi(jax.tree.map(lambda values: values[-1], draws), frames).states)
    matched = np.argsort(jhmm.match_states(regimes, states))[states] == regimes
    print(f"States with over 50 frames: {np.sum(np.bincount(states) > 50)}")
    print(f"Frames matched: {matched.mean():.3f}")


if __name__ == "__main__":
    main()
