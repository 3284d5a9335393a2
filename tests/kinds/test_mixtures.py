"""Mixtures of rows and of HMMs, and naive Bayes."""

import numpy as np
import pytest
from sklearn.mixture import GaussianMixture
from sklearn.naive_bayes import CategoricalNB

import jhmm
from jhmm import emissions
from tests.models import KEY, assert_log_close, assert_probs_close, simulate, unit


def test_a_gaussian_mixture_is_scikit_learn_s():
    rng = np.random.default_rng(0)
    x = np.vstack([rng.normal(size=(150, 2)) @ [[1, 0.6], [0, 0.5]], rng.normal([3, 0], 0.8, (100, 2))])
    fit, peer = (
        jhmm.fit_mixture(KEY, emissions.Gaussian, x, 2),
        GaussianMixture(2, tol=1e-9, reg_covar=0, random_state=0).fit(x),
    )
    order = peer.means_[:, 0].argsort()
    assert_log_close(fit.log_likelihood, 250 * peer.score(x))
    assert_probs_close(fit.model.emission.covariances, peer.covariances_[order], atol=2e-3)
    assert_probs_close(jhmm.smooth(fit.model, x).marginals, peer.predict_proba(x)[:, order], atol=3e-3)


def test_naive_bayes_with_all_labels_and_with_few():
    rng = np.random.default_rng(1)
    classes = rng.integers(0, 2, 300)
    x = np.where(rng.random((300, 4)) < 0.7, 2 - 2 * classes[:, None], rng.integers(0, 3, (300, 4)))
    channels, family = dict(zip("abcd", x.T, strict=True)), dict.fromkeys("abcd", emissions.Categorical)
    fit = jhmm.fit_supervised(
        family, jhmm.sequence(channels, labels=classes), model=jhmm.Mixture, prior={"emission": 1}
    )
    assert_probs_close(jhmm.smooth(fit.model, channels).marginals, CategoricalNB().fit(x, classes).predict_proba(x))
    few = jhmm.fit_mixture(KEY, family, jhmm.sequence(channels, labels=np.where(np.arange(300) < 6, classes, -1)), 2)
    by_all, by_few = (np.mean(jhmm.viterbi(each.model, channels).states == classes) for each in (fit, few))
    assert by_few > by_all - 0.02


@pytest.mark.exhaustive
def test_a_mixture_of_logistic_regressions_learns_a_boundary_that_one_cannot():
    covariates = np.random.default_rng(2).normal(size=(400, 2))
    answers = covariates.prod(1) > 0
    data, unseen = (jhmm.sequence(y, covariates=covariates) for y in (answers, np.full(400, np.nan)))
    peer = emissions.LogisticRegression
    for size, low, high in ((1, 0.4, 0.7), (2, 0.97, 1)):
        model = jhmm.fit_mixture(KEY, peer, data, size, weights=jhmm.Softmax, max_steps=100, num_restarts=4).model
        chances = jhmm.forecast(model, unseen, covariates=covariates).mean
        assert low <= np.mean((chances > 0.5) == answers) <= high


def test_gaussian_mixtures_in_each_state_are_recovered():
    truth = jhmm.HMM(
        [0.5, 0.5], [[0.95, 0.05], [0.05, 0.95]], emissions.Mixture([[0.3, 0.7], [0.5, 0.5]], unit(0, 10, 5, 15))
    )
    drawn = jhmm.sample(KEY, truth, 2000)
    model = jhmm.fit(KEY, emissions.Mixture.spec(emissions.Normal, num_components=2), drawn.observations, 2).model
    assert_probs_close(np.sort(model.emission.components.means.reshape(2, 2)), [[0, 10], [5, 15]], atol=0.2)
    assert np.mean(jhmm.viterbi(model, drawn.observations).states == drawn.states) > 0.98


def test_sequences_are_clustered_by_their_pace_alone():
    rng = np.random.default_rng(3)
    kinds = [jhmm.HMM([0.5, 0.5], [[stay, 1 - stay], [1 - stay, stay]], unit(0, 3)) for stay in (0.95, 0.4)]
    clusters = (np.arange(30) % 3 == 0).astype(int)
    xs = [simulate(rng, kinds[c], rng.integers(40, 80))[0] for c in clusters]
    model = jhmm.fit(KEY, emissions.Normal, xs, 2, num_clusters=2).model
    posterior = jhmm.cluster_marginals(model, xs)
    assert np.mean(posterior.argmax(1) == clusters) in (0, 1)
    each = np.stack([np.log(model.weights[c]) + jhmm.log_likelihood(model.component(c), xs) for c in range(2)], 1)
    assert_probs_close(posterior, np.exp(each - np.logaddexp.reduce(each, 1)[:, None]))


def test_a_line_through_all_its_rows_is_a_collapse():
    x = np.arange(20.0)
    y = np.where(x < 2, 50 + x, np.random.default_rng(4).normal(size=20))
    start = jhmm.Mixture([0.5, 0.5], emissions.LinearRegression([[0], [0]], [0, 50], [1, 1]))
    assert jhmm.fit_em(start, jhmm.sequence(y, covariates=x)).status == jhmm.Status.COLLAPSED


@pytest.mark.parametrize(
    "family", [emissions.Gamma([1, 5], [2, 9]), emissions.StudentT([1, 5], [1, 0.3], [5, 5])], ids=["Gamma", "t"]
)
def test_a_component_on_repeated_values_is_a_collapse(family):
    x = np.append(np.random.default_rng(5).gamma(4, 0.25, 40), [5] * 20)
    fit = jhmm.fit_em(jhmm.Mixture([0.5, 0.5], family), x)
    assert fit.status == jhmm.Status.COLLAPSED
    assert np.isfinite(fit.log_likelihood)
