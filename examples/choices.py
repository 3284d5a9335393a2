"""A GLM-HMM of simulated choices: mice switch between following a stimulus and a bias, each with its own weights."""

import jax
import numpy as np
import pandas as pd

import jhmm
from jhmm import emissions, priors

MICE, SESSIONS, TRIALS = 12, 4, 250


def simulate() -> pd.DataFrame:
    """While engaged, a mouse weighs the stimulus by about 4, give or take 1. Otherwise it mostly goes right."""
    rng, rows = np.random.default_rng(0), []
    for mouse, sensitivity in enumerate(rng.normal(4, 1, MICE)):
        for session in range(SESSIONS):
            stimulus, engaged = rng.normal(size=TRIALS), np.cumsum(rng.random(TRIALS) < 0.03) % 2 == session % 2
            right = np.where(engaged, sensitivity * stimulus, 1.5 + 0.3 * stimulus) > rng.logistic(size=TRIALS)
            names = {"mouse": f"m{mouse}", "session": f"m{mouse}-{session}"}
            rows.append(pd.DataFrame(names | {"stimulus": stimulus, "choice": np.where(right, "right", "left")}))
    return pd.concat(rows, ignore_index=True)


def main() -> None:
    trials = simulate()
    data = jhmm.split(trials.drop(columns="mouse"), by="session", covariates=["stimulus"])
    family = emissions.Regression.spec(emissions.Categorical, probs=["stimulus"])
    prior = {"emission.weights": priors.Normal(0, 5), "initial": 1, "transition": 1}
    pooled = jhmm.fit(jax.random.key(0), family, data, 2, prior=prior, num_restarts=3)

    # The weights are [state, choice, covariate], and the first choice, "left", is the reference.
    engaged = int(pooled.model.emission.weights["probs"][:, 1, 0].argmax())
    mice = trials.groupby("session")["mouse"].first()
    fit = jhmm.fit_random_effects(pooled, data, vary=f"emission.weights.probs[{engaged}]", groups=mice)

    entry = (engaged, 1, 0)
    weight, error = (each.emission.weights["probs"][entry] for each in (fit.model, jhmm.standard_errors(fit, data)))
    print(f"Weight on the stimulus while engaged: {weight:.2f} with the standard error {error:.2f}")
    print(f"Standard deviation between mice: {fit.scales['emission.weights.probs'][entry]:.2f}")
    print(f"AIC: pooled {jhmm.aic(pooled):.1f}, with an effect for each mouse {jhmm.aic(fit):.1f}")
    for mouse in fit.groups[:3]:
        print(f"{mouse}: {fit.model_of(mouse).emission.weights['probs'][entry]:.2f}")


if __name__ == "__main__":
    main()
