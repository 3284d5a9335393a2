"""The figures of the manual and the tests of the R package msm. They are -2 log L."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jhmm
from jhmm.emissions import Categorical, LinearRegression, Normal
from jhmm.transitions import Continuous
from tests.models import KEY

FIRST, SEEN = [1, 0, 0, 0], Categorical(np.eye(4))
TWO_WAY = np.array([[0, 0.25, 0, 0.25], [0.166, 0, 0.166, 0.166], [0, 0.25, 0, 0.25], [0, 0, 0, 0]])
ONE_WAY = np.array([[0, 0.148, 0, 0.0171], [0, 0, 0.202, 0.081], [0, 0, 0, 0.126], [0, 0, 0, 0]])
MISREAD = Categorical([[0.9, 0.1, 0, 0], [0.1, 0.8, 0.1, 0], [0, 0.1, 0.9, 0], [0, 0, 0, 1]])
HIDDEN = jhmm.HMM(FIRST, Continuous(ONE_WAY, exact=[3]), MISREAD)


def deviance(model, data):
    return -2 * np.asarray(jhmm.log_likelihood(model, data), float).sum()


@pytest.fixture(scope="module")
def cav(data_dir):
    table = pd.read_csv(data_dir / "multi_state/cav.csv")
    return table.assign(state=table.state - 1)


def visits(cav, state=None, **more):
    return jhmm.split(cav.state if state is None else state, by=cav.PTNUM, times=cav.years, **more)


def test_cav_at_given_rates(cav):
    data = visits(cav)
    assert deviance(jhmm.HMM(FIRST, Continuous(TWO_WAY), SEEN), data) == pytest.approx(4833.006406, abs=2e-3)
    assert deviance(jhmm.HMM(FIRST, Continuous(TWO_WAY, exact=[3]), SEEN), data) == pytest.approx(4908.816768, abs=2e-3)
    assert deviance(HIDDEN, data) == pytest.approx(4296.915600, abs=2e-3)


def test_cav_with_censored_states(cav):
    censored = (cav.state == 3) & ((cav.state == 3).cumsum() <= 50)
    alive = np.where(censored.to_numpy()[:, None], [True, True, True, False], True)
    assert deviance(HIDDEN, visits(cav, cav.state.mask(censored), labels=alive)) == pytest.approx(4025.42265, abs=2e-3)


def test_cav_fitted(cav):
    data = visits(cav)
    fit = jhmm.fit(KEY, SEEN, data, 4, transition=Continuous.spec(allowed=TWO_WAY > 0, exact=[3]), num_restarts=2)
    assert fit.converged
    assert -2 * fit.log_likelihood == pytest.approx(3968.798, abs=3e-3)
    rates = [0.12787, 0.04250, 0.22512, 0.34261, 0.04021, 0.13062, 0.30648]
    np.testing.assert_allclose(np.asarray(fit.model.transition.rates)[TWO_WAY > 0], rates, rtol=0.02)
    np.testing.assert_allclose(jhmm.dwell_times(fit.model), [5.8696, 1.6449, 2.2878, np.inf], rtol=2e-3)

    # msm's intervals for the stays are symmetric in their logarithms. The test of the example has that of a rate.
    stays, errors = np.array([5.8696, 1.6449, 2.2878]), np.array([0.3308, 0.1288, 0.2744])
    expected = [stays, errors, *(stays * np.exp(z * errors / stays) for z in (-1.96, 1.96))]
    np.testing.assert_allclose(np.array(jhmm.estimate(jhmm.dwell_times, fit, data))[:, :3], expected, rtol=0.01)


def test_cav_with_sex_on_every_rate(cav):
    data = visits(cav, covariates=cav[["sex"]])
    fit = jhmm.fit_markov_chain(data, transition=Continuous.spec(allowed=TWO_WAY, exact=3, columns="sex"))
    assert -2 * fit.log_likelihood == pytest.approx(3954.777, abs=0.02)
    assert jhmm.num_parameters(fit) == 14
    assert fit.status == jhmm.Status.UNBOUNDED  # the effect on the move from 2 to 4 runs to minus infinity
    found = np.array(jhmm.estimate(lambda model: jnp.exp(model.transition.weights[..., 0]), fit, data))
    np.testing.assert_allclose(found[[0, 2, 3], 0, 1], [0.5633, 0.3333, 0.9518], rtol=0.01)
    assert np.isnan(found[1:, 1, 3]).all()


def test_cav_with_first_visits_taken_as_true(cav):
    first = cav.firstobs == 1
    data = visits(cav, cav.state.mask(first), labels=np.where(first, cav.state, -1))
    assert deviance(HIDDEN, data) == pytest.approx(4165.847118, abs=2e-3)
    assert -2 * jhmm.fit_em(HIDDEN, data).log_likelihood == pytest.approx(3933.738, abs=0.01)


def test_fev(data_dir):
    table = pd.read_csv(data_dir / "multi_state/fev.csv")
    dead = (table.fev == 999).to_numpy()
    data = jhmm.split(
        table.fev.mask(dead),
        by=table.ptnum,
        times=table.days,
        covariates=table[["acute"]],
        labels=dead[:, None] == [False, False, True],
    )
    moves = Continuous(np.exp([[-np.inf, -6, -9], [-np.inf, -np.inf, -6], [-np.inf] * 3]), exact=[2])
    assert deviance(jhmm.HMM([1, 0, 0], moves, Normal([100, 54, 0], [16, 18, 1])), data) == pytest.approx(
        52388.738194, abs=0.02
    )
    model = jhmm.HMM([1, 0, 0], moves, LinearRegression([[-8], [-8], [-8]], [100, 54, 0], [16, 18, 1]))
    assert deviance(model, data) == pytest.approx(52134.237236, abs=0.02)
    fit = jhmm.fit_em(model, data, tie="emission.weights")
    assert -2 * fit.log_likelihood == pytest.approx(51598, abs=0.5)
    emission = fit.model.emission
    means = emission.intercepts[:2] + emission.weights[0, 0] * table.acute.mean()  # msm centres covariates
    found = np.concatenate([means, emission.scales[:2], emission.weights[0]])
    np.testing.assert_allclose(found, [97.9, 51.8, 16.2, 17.7, -8.8], rtol=5e-3)


def test_psor_with_tied_effects(data_dir):
    table = pd.read_csv(data_dir / "multi_state/psor.csv").dropna()
    table = table[table.groupby("ptnum").state.transform("size") > 1].assign(state=lambda rows: rows.state - 1)
    data = jhmm.split(table, by="ptnum", times="months", covariates=["hieffusn", "ollwsdrt"])
    tie = [
        ("transition.weights[0, 1, 0]", "transition.weights[1, 2, 0]", "transition.weights[2, 3, 0]"),
        ("transition.weights[0, 1, 1]", "transition.weights[1, 2, 1]"),
    ]
    moves = Continuous.spec(allowed=np.eye(4, k=1), columns=["hieffusn", "ollwsdrt"])
    fit = jhmm.fit_markov_chain(data, transition=moves, tie=tie)
    assert fit.converged
    firsts = table.groupby("ptnum").state.first().to_numpy()
    given_firsts = fit.log_likelihood - np.log(np.asarray(fit.model.initial, float)[firsts]).sum()
    assert -2 * given_firsts == pytest.approx(1114.89946, abs=3e-3)
