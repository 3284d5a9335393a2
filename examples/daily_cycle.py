"""A simulated animal's steps lengthen at dawn and dusk. A cyclic spline from Formulaic finds that daily cycle."""

import jax
import numpy as np
import pandas as pd
from formulaic import model_matrix

import jhmm
from jhmm import emissions

DAYS = 100


def true_mean(hours: np.ndarray) -> np.ndarray:
    """Return the mean step on the move, in km."""
    return 1.5 * np.exp(-0.5 * np.cos(4 * np.pi * hours / 24))


def main() -> None:
    rng, hours = np.random.default_rng(0), np.arange(24 * DAYS) % 24
    moving = np.cumsum(rng.random(len(hours)) < 0.1) % 2 == 1
    steps = np.where(moving, rng.gamma(4, true_mean(hours) / 4), rng.gamma(2, 0.05, len(hours)))

    # Every field has an intercept already, so the formula has none, and the basis is centred.
    formula = "0 + cc(hour, df=7, lower_bound=0, upper_bound=24, constraints='center')"
    spline = model_matrix(formula, pd.DataFrame({"hour": hours}))
    data = jhmm.sequence(steps, covariates=pd.DataFrame(spline))
    family = emissions.Regression.spec(emissions.Gamma, means=list(spline.columns))
    fit = jhmm.fit(jax.random.key(0), family, data, 2, num_restarts=3)

    day = pd.DataFrame({"hour": np.arange(24)})
    means = np.asarray(fit.model.emission.at(pd.DataFrame(spline.model_spec.get_model_matrix(day))).means[:, 1])
    for hour in (0, 6, 12, 18):
        print(f"Mean step on the move at {hour} h: {means[hour]:.2f} km, and in truth {true_mean(hour):.2f}")
    print(f"Largest relative error over the day: {abs(means / true_mean(np.arange(24)) - 1).max():.3f}")


if __name__ == "__main__":
    main()
