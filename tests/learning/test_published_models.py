"""Published fits of regressions, mixtures and channels: Stata, EViews, Zucchini et al., mixtools, poLCA, seqHMM."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest

import jhmm
from examples.earthquakes import COUNTS
from jhmm import emissions, transitions
from tests.models import KEY, assert_probs_close


def two_regimes(stay, enter):
    return np.array([[stay, 1 - stay], [enter, 1 - enter]])


@pytest.mark.parametrize(
    ("file", "moves", "intercepts", "slopes", "scales", "total"),
    [
        (
            "fedfunds",
            (0.6378175, 0.1306295),
            [0.724457, -0.0988764],
            [0.7631424, 1.061174],
            [0.6915759] * 2,
            -264.71069,
        ),
        (
            "sp500_weekly_abs",
            (0.7530865, 0.6825357),
            [0.7641424, 1.972771],
            [0.0790744, 0.527953],
            [0.5895792, 1.605333],
            -745.7977,
        ),
    ],
)
def test_switching_regressions(file, moves, intercepts, slopes, scales, total, data_dir):
    x = pd.read_csv(data_dir / "markov_switching" / f"{file}.csv").iloc[:, -1].to_numpy()
    data, tied, slopes = jhmm.sequence(x[1:], covariates=x[:-1]), scales[0] == scales[1], np.array(slopes)[:, None]
    model = jhmm.HMM(jhmm.Stationary(), two_regimes(*moves), emissions.LinearRegression(slopes, intercepts, scales))
    lagged = model.replace(emission=emissions.Autoregression(slopes, intercepts, np.square(scales)))
    assert_probs_close([jhmm.log_likelihood(model, data), jhmm.log_likelihood(lagged, x)], total, atol=1e-3)
    for key in jax.random.split(KEY, 5):
        fit = jhmm.fit(key, emissions.LinearRegression, data, 2, initial=jhmm.Stationary(), tied=tied)
        assert fit.converged
        assert_probs_close(fit.log_likelihood, total, atol=2e-3)
    assert_probs_close(fit.model.emission.weights, slopes, atol=5e-3)


def test_hamilton_s_autoregression_around_a_switching_mean(data_dir):
    growth = pd.read_csv(data_dir / "markov_switching" / "hamilton_gnp.csv").growth
    means = np.array([-0.358811, 1.163516])[list(itertools.product((0, 1), repeat=5))]  # the oldest regime first
    slopes = np.array([0.013486, -0.057521, -0.246983, -0.212923])
    lines = emissions.Autoregression(
        [slopes] * 32, means[:, 4] - means[:, 3::-1] @ slopes, [np.exp(2 * -0.262658)] * 32
    )
    model = jhmm.HMM(
        jhmm.Stationary(), transitions.HigherOrder(two_regimes(0.754673, 0.095915), emission_order=5), lines
    )
    assert_probs_close(jhmm.log_likelihood(model, growth), -181.26339, atol=2e-4)

    fit = jhmm.fit(KEY, emissions.SwitchingMean, growth, 2, order=4, initial=jhmm.Stationary())
    assert (fit.status, jhmm.num_parameters(fit)) == (jhmm.Status.CONVERGED, 9)
    assert_probs_close(fit.log_likelihood, -181.26339, atol=1e-3)
    assert_probs_close(fit.model.emission.means, [-0.358811, 1.163516], atol=5e-3)
    assert_probs_close(fit.model.emission.weights, [slopes] * 2, atol=5e-3)
    level = fit.model.initial_probs @ fit.model.emission.means
    assert_probs_close(jhmm.forecast(fit.model, growth, 40).mean[-1], level, atol=1e-3)


def test_a_shared_slope_agrees_with_statsmodels(data_dir):
    from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression

    rate = pd.read_csv(data_dir / "markov_switching" / "fedfunds.csv").fedfunds.to_numpy()
    data = jhmm.sequence(rate[1:], covariates=rate[:-1])
    fit = jhmm.fit(KEY, emissions.LinearRegression, data, 2, initial=jhmm.Stationary(), tie="emission.weights")

    def as_theirs(model, variances):
        return np.r_[model.transition.matrix[:, 0], model.emission.intercepts, model.emission.weights[0], variances]

    scales, errors = fit.model.emission.scales, jhmm.standard_errors(fit, data)
    peer = MarkovRegression(rate[1:], 2, exog=rate[:-1], switching_exog=False, switching_variance=True)
    theirs = peer.fit(as_theirs(fit.model, scales**2), em_iter=0)
    assert jhmm.num_parameters(fit) == len(theirs.params) == 7
    assert_probs_close(fit.log_likelihood, max(theirs.llf, peer.fit().llf), atol=1e-3)
    assert_probs_close(as_theirs(fit.model, scales**2), theirs.params, atol=2e-3)
    np.testing.assert_allclose(as_theirs(errors, 2 * scales * errors.emission.scales), theirs.bse, rtol=0.01)


@pytest.mark.parametrize(
    ("weights", "rates", "total"),
    [([0.676, 0.324], [15.777, 26.840], -360.3690), ([0.278, 0.593, 0.130], [12.736, 19.785, 31.629], -356.8489)],
)
def test_poisson_mixtures_of_the_earthquakes(weights, rates, total):
    published = jhmm.Mixture(jhmm.normalize(weights), emissions.Poisson(rates))
    fit = jhmm.fit_mixture(KEY, emissions.Poisson, COUNTS, len(rates))
    assert_probs_close([jhmm.log_likelihood(published, COUNTS), fit.log_likelihood], total, atol=1e-3)
    assert_probs_close(fit.model.emission.rates, rates, atol=0.05)


def test_mixture_of_regressions_of_co2(data_dir):
    table = pd.read_csv(data_dir / "regression_mixtures" / "co2data.csv")
    data = jhmm.sequence(table.CO2, covariates=table[["GNP"]])
    lines = emissions.LinearRegression([[-0.023344], [0.676596]], [8.678987, 1.415150], [2.049315, 0.809389])
    start = jhmm.Mixture([0.25, 0.75], emissions.LinearRegression([[-1], [1]], [8, 1], [2, 1]))
    totals = [
        jhmm.log_likelihood(jhmm.Mixture([0.754921, 0.245079], lines), data),
        jhmm.fit_em(start, data).log_likelihood,
    ]
    totals += [
        jhmm.fit_mixture(key, emissions.LinearRegression, data, 2).log_likelihood for key in jax.random.split(KEY, 10)
    ]
    assert_probs_close(totals, -66.93977, atol=1e-3)


@pytest.mark.parametrize(("file", "size", "total"), [("carcinoma", 3, -293.705), ("values", 2, -504.4677)])
def test_latent_classes(file, size, total, data_dir):
    table = pd.read_csv(data_dir / "latent_class" / f"{file}.csv") - 1
    fit = jhmm.fit_mixture(KEY, dict.fromkeys(table, emissions.Categorical), table, size)
    assert_probs_close(fit.log_likelihood, total, atol=1e-3)
    if file == "carcinoma":
        assert_probs_close(np.sort(fit.model.weights), [0.1817, 0.3736, 0.4447], atol=1e-3)
        assert_probs_close(jhmm.bic(fit.model, table[table.columns[::-1]].assign(note="unread")), 697.1357, atol=2e-3)


@pytest.mark.exhaustive
def test_biofam_s_five_states_from_left_to_right(data_dir):
    table = pd.read_csv(data_dir / "biofam" / "biofam.csv.gz")
    courses = table[["married", "children", "left"]].apply(lambda column: pd.factorize(column)[0]).to_numpy()
    distinct, counts = np.unique(courses.reshape(2000, 16, 3), axis=0, return_counts=True)
    data = jhmm.batch({name: distinct[..., i] for i, name in enumerate("mcl")}, weights=counts)
    forwards = jhmm.normalize(np.triu(np.ones((5, 5))) + 10 * np.eye(5))
    fit = jhmm.fit(KEY, dict.fromkeys("mcl", emissions.Categorical), data, transition=forwards)
    assert fit.log_likelihood > -14245.2
