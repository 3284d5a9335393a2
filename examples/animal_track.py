"""Simulate an animal's track, in which the temperature drives its changes of behaviour, and recover the model."""

import jax
import numpy as np

import jhmm
from jhmm import emissions, transitions

HOURS = 2000


def main() -> None:
    truth = jhmm.HMM(
        [0.5, 0.5],
        transitions.Logistic(weights=[[[0], [-0.15]], [[0.1], [0]]], intercepts=[[0, 1], [-4, 0]]),
        emissions.Independent(
            {
                "step": emissions.ZeroInflated([0.2, 0.01], emissions.Gamma(means=[0.1, 1.2], shapes=[1.2, 3])),
                "angle": emissions.VonMises(means=[3, 0], concentrations=[0.5, 4]),
            }
        ),
    )
    weather = {"temperature": 20 + 8 * np.sin(2 * np.pi * np.arange(HOURS) / 24)}
    track = jhmm.sample(jax.random.key(0), truth, covariates=weather)

    # The collar misses one fix in twenty.
    data = jhmm.sequence(track.observations, covariates=weather, observed=np.arange(HOURS) % 20 != 19)
    family = {"step": emissions.ZeroInflated.spec(emissions.Gamma), "angle": emissions.VonMises}
    model = jhmm.fit(jax.random.key(1), family, data, 2, transition=transitions.Logistic, num_restarts=3).model

    resting, travelling = model.emission.parts["step"].base.means
    print(f"Mean step: {resting:.2f} km at rest and {travelling:.2f} km on the move")
    for degrees in (12, 28):
        print(f"Chance of setting off at {degrees} degrees: {model.transition.matrix_at([degrees])[0, 1]:.3f}")
    print(f"Share of hours decoded rightly: {np.mean(jhmm.viterbi(model, data).states == track.states):.3f}")


if __name__ == "__main__":
    main()
