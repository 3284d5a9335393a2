"""Standard errors against statsmodels, closed forms and the bootstrap."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, logit

import jhmm
from examples.earthquakes import COUNTS
from jhmm import emissions, transitions
from tests.models import KEY, STICKY, simulate, unit

Z = 1.959964


def close(actual, expected, rtol=2e-3):
    np.testing.assert_allclose(actual, expected, rtol=rtol, equal_nan=False)


def poisson(rates, initial=(1 / 3,) * 3):
    return jhmm.HMM(initial, 0.1 + 0.7 * np.eye(3), emissions.Poisson(rates))


@pytest.fixture(scope="module")
def quakes():
    return jhmm.fit_em(poisson([10, 20, 30]), COUNTS)


def test_federal_funds_agree_with_statsmodels_at_any_scale_and_origin(data_dir):
    from statsmodels.tsa.regime_switching.markov_regression import MarkovRegression

    rate = pd.read_csv(data_dir / "markov_switching" / "fedfunds.csv")["fedfunds"].to_numpy()
    y, lag = rate[1:], rate[:-1]
    published = np.array([0.6378175, 0.1306295, 0.724457, -0.0988764, 0.7631424, 1.061174, 0.6915759**2])
    peer = MarkovRegression(y, 2, exog=lag).smooth(published, cov_type="approx").bse
    (stay, enter), intercepts, slopes, scale = published[:2], published[2:4], published[4:6], published[6] ** 0.5

    for factor, origin in [(1, 0), (1e-12, 0), (1e12, 0), (1, 2000)]:
        lines = emissions.LinearRegression(
            slopes[:, None], factor * (intercepts - origin * slopes), [factor * scale] * 2, tied=True
        )
        model = jhmm.HMM(jhmm.Stationary(), [[stay, 1 - stay], [enter, 1 - enter]], lines)
        errors = jhmm.standard_errors(model, jhmm.sequence(factor * y, covariates=factor * (lag + origin)))
        close(errors.transition.matrix, peer[:2, None].repeat(2, 1))
        close(errors.emission.weights[:, 0], peer[4:6])
        close(errors.emission.scales, [factor * peer[6] / (2 * scale)] * 2)
        close(errors.emission.intercepts, origin * peer[4:6] if origin else factor * peer[2:4], 0.01)


def test_a_boundary_is_marked_and_spoils_nothing_else(quakes):
    errors = jhmm.standard_errors(quakes.model, COUNTS)
    assert 0 < quakes.model.transition.matrix[2, 0] < 1e-6  # only driven close
    assert np.isnan(errors.initial).all()
    assert np.argwhere(np.isnan(errors.transition.matrix)).tolist() == [[2, 0]]

    matrix = np.array(quakes.model.transition.matrix)
    matrix[2, 0] = 0
    exact = jhmm.standard_errors(quakes.model.replace(initial=[1, 0, 0], transition=matrix), COUNTS)
    early = jhmm.fit_em(poisson([10, 20, 30]), COUNTS, tol=1e-4).model
    assert early.transition.matrix[2, 0] > 1e-6
    for other in (exact, jhmm.standard_errors(early, COUNTS)):
        for ours, theirs in zip(jax.tree.leaves(errors), jax.tree.leaves(other), strict=True):
            np.testing.assert_allclose(ours, theirs, rtol=0.01)


def test_intervals_go_through_the_links(quakes):
    model, errors = quakes.model, jhmm.standard_errors(quakes.model, COUNTS)
    lower, upper = jhmm.confidence_intervals(model, COUNTS)
    probs, rates = np.asarray(model.transition.matrix[:2]), np.asarray(model.emission.rates)
    reach = Z * errors.transition.matrix[:2] / (probs * (1 - probs))
    assert (probs + Z * errors.transition.matrix[:2]).max() > 1  # as a plain interval would
    close(lower.transition.matrix[:2], expit(logit(probs) - reach), 0.01)
    close(upper.transition.matrix[:2], expit(logit(probs) + reach), 0.01)
    close(upper.emission.rates, rates * np.exp(Z * errors.emission.rates / rates))
    assert np.isnan(lower.initial).all()
    assert (jhmm.confidence_intervals(model, COUNTS, 0.5).upper.emission.rates < upper.emission.rates).all()
    with pytest.raises(ValueError, match="level is 95"):
        jhmm.confidence_intervals(model, COUNTS, 95)


def test_no_maximum_gets_no_numbers():
    start = poisson([10, 20, 30])
    assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(jhmm.standard_errors(start, COUNTS)))
    assert "at no maximum" in jhmm.summary(start, COUNTS)


def test_a_state_never_visited_is_marked():
    errors = jhmm.standard_errors(jhmm.fit_em(poisson([15, 26, 900]), COUNTS).model, COUNTS)
    assert np.isnan(errors.emission.rates).tolist() == [False, False, True]
    assert np.isnan(errors.transition.matrix).tolist() == [[False, False, True]] * 2 + [[True] * 3]


def test_twin_states_are_not_identified_but_the_third_is():
    x = np.repeat([3, 60, 3, 60], [30, 20, 30, 27])
    errors = jhmm.standard_errors(jhmm.fit_em(poisson([3, 3, 60]), x).model, x)
    assert np.isnan(errors.transition.matrix[:, :2]).all()
    close(errors.emission.rates[2], np.sqrt(60 / 47))
    close(errors.transition.matrix[2, 2], np.sqrt(45 / 46**3))


def test_under_a_trace(quakes):
    traced = jax.jit(jhmm.standard_errors)(quakes.model, np.array(COUNTS))
    plain = jhmm.standard_errors(quakes.model, COUNTS)
    for ours, theirs in zip(jax.tree.leaves(traced), jax.tree.leaves(plain), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=2e-3)


def test_closed_forms_with_weights_gaps_a_ridge_and_a_frozen_field():
    """Labels decide the state, so each estimate is a plain average. Within a state, a mixture of coins is one coin."""
    rng = np.random.default_rng(0)
    states = np.arange(120) % 2
    x, coin = rng.normal(size=(120, 2)) @ [[1, 0.5], [0, 2]], rng.integers(0, 2, 120)
    x[:20] = np.nan
    data = jhmm.split({"x": x, "coin": coin}, [60, 60], labels=states, weights=[3, 3])
    means = np.array([x[20:][states[20:] == k].mean(0) for k in range(2)])
    covariances = np.array([np.cov(x[20:][states[20:] == k].T, bias=True) for k in range(2)])
    heads = np.array([coin[states == k].mean() for k in range(2)])
    coins = emissions.Mixture([[0.5, 0.5]] * 2, emissions.Bernoulli((heads[:, None] + [-0.2, 0.201]).ravel()))
    model = jhmm.Mixture(
        [0.5, 0.5], emissions.Independent({"x": emissions.Gaussian(means, covariances), "coin": coins})
    )

    errors = jhmm.standard_errors(model, data, freeze="weights")
    variances = np.diagonal(covariances, axis1=1, axis2=2)
    close(errors.emission.parts["x"].means, np.sqrt(variances / 150))
    products = variances[:, None] * variances[..., None]
    close(errors.emission.parts["x"].covariances, np.sqrt((covariances**2 + products) / 150))
    assert all(np.isnan(leaf).all() for leaf in jax.tree.leaves(errors.emission.parts["coin"]))
    assert errors.weights.tolist() == [0, 0]
    lower = jhmm.confidence_intervals(model, data, freeze="weights").lower.emission.parts["x"].covariances
    close(np.diagonal(lower, axis1=1, axis2=2), variances * np.exp(-Z * np.sqrt(2 / 150)))


def test_what_the_structure_sets_has_no_error_and_a_prior_counts():
    path = np.repeat([0, 1, 2], [10, 20, 10])
    band = transitions.Banded([[11 / 14, 3 / 14], [21 / 24, 3 / 24], [1, 0]])
    model = jhmm.HMM([1, 0, 0], band, unit(0, 50, 100), final=[0, 0, 1])
    errors = jhmm.standard_errors(model, 50.0 * path, freeze=("initial", "emission"), prior={"transition": 2})
    close(errors.transition.probs[:2, 1], np.sqrt([11 * 3 / 14**3, 21 * 3 / 24**3]))
    assert errors.transition.probs[2].tolist() == [0, 0]
    assert not np.any([errors.final, errors.initial, errors.emission.means])


def test_too_many_parameters_are_refused():
    model = jhmm.HMM([1], [[1]], emissions.Categorical(np.full((1, 5000), 1 / 5000)))
    with pytest.raises(ValueError, match="limited to 2,048"):
        jhmm.standard_errors(model, [0, 1])


def test_summary(quakes):
    text = jhmm.summary(quakes, COUNTS)
    lines = {line.split("  ")[0]: line.split("  ", 1)[1].split() for line in text.splitlines() if "  " in line}
    assert text.startswith("HMM with 3 states: CONVERGED")
    assert repr(text) == text
    figures = [float(lines[name][0]) for name in ("Parameters", "Log-likelihood", "AIC", "BIC")]
    assert figures == pytest.approx([11, -328.527, 679.055, 708.456], abs=2e-3)  # Zucchini and MacDonald's
    error = jhmm.standard_errors(quakes.model, COUNTS).emission.rates[0]
    assert list(map(float, lines["emission.rates[0]"][:2])) == pytest.approx([13.134, float(error)], abs=2e-3)
    assert lines["transition.matrix[2, 0]"][1] == "n/a"
    brief = jhmm.summary(quakes, max_rows=4)
    assert "679.05" in brief
    assert "708.45" in brief
    assert "... and 5 more" in brief
    assert "Std. error" not in brief
    chain = jhmm.summary(jhmm.MarkovChain.from_matrix([1, 0], STICKY))
    assert ["P(0", "|", "1)", "0.2"] in map(str.split, chain.splitlines())


def test_the_bootstrap_follows_lengths_gaps_labels_covariates_and_weights():
    """State 1 lies far away, so each line is a least-squares fit of its own steps."""
    rng = np.random.default_rng(0)
    lines = emissions.LinearRegression([[1], [-1]], [0, 100], [2, 2])
    model = jhmm.HMM([0.5, 0.5], transitions.Switch(2, 0.5), lines)
    covariates, y = 3 * rng.normal(size=212), np.where(np.arange(212) % 2, np.nan, 0)
    labels = np.where(np.isnan(y), 0, -1)
    data = jhmm.split(y, [8, 104, 100], covariates=covariates, labels=labels, weights=[1, 3, 0])
    fits = jhmm.bootstrap(KEY, model, data, 400, max_steps=2, freeze="initial")
    assert fits.model.emission.weights.shape == (400, 2, 1)
    squares = np.sum(covariates[:8:2] ** 2) + 3 * np.sum(covariates[8:112:2] ** 2)
    close(np.std(fits.model.emission.weights[..., 0], 0), [2 / np.sqrt(squares / 2)] * 2, 0.12)
    close(np.mean(fits.model.emission.weights[..., 0], 0), [1, -1], 0.02)
    close(np.std(fits.model.transition.rate), np.sqrt(0.25 / (7 + 3 * 103)), 0.12)  # labels fill the gaps
    assert (fits.model.initial == 0.5).all()


def test_the_bootstrap_draws_each_sequence_to_its_own_end():
    model = jhmm.HMM([1, 0], STICKY, unit(0, 3), final=[0, 1])
    x = simulate(np.random.default_rng(0), model, 5)[0]
    data = jhmm.split(x, [2, 3], labels=[0, 1, 0, 0, 1])
    assert np.isfinite(jhmm.bootstrap(KEY, model, data, 50, max_steps=0).log_likelihood).all()
