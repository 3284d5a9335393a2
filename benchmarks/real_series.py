"""Small real data sets, whose likelihoods have many optima of nearly one height."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import jhmm
from jhmm import emissions


class Series(NamedTuple):
    """The arguments of a fit, but for the key and the number of states."""

    family: Any
    data: Any
    model: Any = None


def load(folder: Path) -> dict[str, Series]:
    """Return the series of the public data folder, of statsmodels and of scikit-learn."""
    from sklearn.datasets import load_iris
    from statsmodels import datasets

    def column(file: str, name: str | list[str]) -> np.ndarray:
        return pd.read_csv(folder / file)[name].to_numpy()

    def packaged(module: Any, name: str) -> np.ndarray:
        return module.load_pandas().data[name].to_numpy()

    return {
        "earthquakes": Series(emissions.Poisson, column("earthquakes/earthquakes.csv", "count")),
        "geyser": Series(emissions.Normal, column("geyser/geyser.csv", "waiting")),
        "federal funds": Series(emissions.Normal, column("markov_switching/fedfunds.csv", "fedfunds")),
        "GNP": Series(emissions.Normal, column("markov_switching/hamilton_gnp.csv", "growth")),
        "carcinoma": Series(
            emissions.Bernoulli, column("latent_class/carcinoma.csv", list("ABCDEFG")) - 1, jhmm.Mixture
        ),
        "Nile": Series(emissions.Normal, packaged(datasets.nile, "volume")),
        "sunspots": Series(emissions.Poisson, packaged(datasets.sunspots, "SUNACTIVITY").round()),
        "strikes": Series(emissions.Poisson, packaged(datasets.strikes, "duration")),
        "iris": Series(emissions.DiagonalGaussian, load_iris().data, jhmm.Mixture),
    }
