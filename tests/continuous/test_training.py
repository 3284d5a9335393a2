"""The M-step in continuous time, where it is known exactly."""

import numpy as np
import pandas as pd
import pytest

import jhmm
from jhmm.emissions import Categorical
from jhmm.transitions import Continuous
from tests import reference
from tests.models import assert_log_close, unit

# With one living state and exactly timed deaths nothing is hidden: a rate is the deaths over the time lived.
LIVES = pd.DataFrame(
    {
        "id": np.repeat(range(5), 2),
        "state": [0, 1, 0, 2, 0, 0, 0, 1, 0, 1],
        "day": [0, 100, 0, 300, 0, 400, 0, 50, 0, 150],
        "site": [*"aaaaaabbbb"],
    }
)
DATA = jhmm.split(LIVES, by="id", times="day", covariates="site")
RISKS = Continuous([[0, 0.1, 0.1], [0, 0, 0], [0, 0, 0]], exact=[1, 2])
MODEL = jhmm.HMM([1, 0, 0], RISKS, Categorical(np.eye(3)))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [3e-3, 1e-3]),
        ({"tie": [("transition.rates[0, 1]", "transition.rates[0, 2]")]}, [2e-3, 2e-3]),
        ({"freeze": "transition.rates[0, 2]"}, [3e-3, 0.1]),
        ({"prior": {"transition.rates": jhmm.priors.Gamma(2, 1000)}}, [2e-3, 1e-3]),
    ],
)
def test_rates_are_events_over_exposure(options, expected):
    model = jhmm.m_step(MODEL, jhmm.e_step(MODEL, DATA), **options)
    np.testing.assert_allclose(model.transition.rates, [[0, *expected], [0, 0, 0], [0, 0, 0]], rtol=1e-4)


def test_a_factor_by_gradient():
    start = Continuous([[0, 0.01], [0, 0]], np.zeros((2, 2, 1)), "site", exact=1, factors={"site": ["a", "b"]})
    data = jhmm.split(LIVES.assign(state=LIVES.state.clip(upper=1)), by="id", times="day", covariates="site")
    fit = jhmm.fit_gradient(jhmm.HMM([1, 0], start, Categorical(np.eye(2))), data, freeze="emission")
    np.testing.assert_allclose(jhmm.dwell_times(fit.model, {"site": ["a", "b"]})[:, 0], [400, 100], rtol=2e-3)


def test_a_stationary_start():
    rates = np.array([[0, 2, 0], [1, 0, 1e-3], [4, 0, 0]])
    model = jhmm.HMM(jhmm.Stationary(), Continuous(rates), unit(0, 2, 4))
    np.testing.assert_allclose(model.initial_probs, reference.stationary(reference.over_time(rates, 1)), rtol=1e-5)
    weights = np.zeros((3, 3, 1))
    weights[2, 0] = -8
    shares = reference.stationary(reference.over_time(rates * np.exp(weights[..., 0]), 1))
    data = jhmm.sequence([4.0], times=[3], covariates=[1.0])
    expected = np.log(shares @ np.exp(reference.scores(model.emission, np.array([4.0]))[0]))
    assert_log_close(jhmm.log_likelihood(model.replace(transition=Continuous(rates, weights)), data), expected)


def test_renumbering_moves_the_exact_states():
    model = MODEL.replace(transition=Continuous([[0, 1, 2], [3, 0, 4], [0, 0, 0]], exact=[2]))
    moved = model.permute(np.array([2, 0, 1])).transition
    assert moved.exact == (0,)
    assert moved.rates.tolist() == [[0, 0, 0], [2, 0, 1], [4, 3, 0]]
