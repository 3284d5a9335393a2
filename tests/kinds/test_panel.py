"""Panel data: LMest's published fits of the PSID, and covariates on the clusters of sequences."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import logsumexp
from statsmodels.discrete.discrete_model import Logit

import jhmm
from jhmm import emissions, transitions
from tests import reference
from tests.models import KEY, unit

RESPONSES = {"Y2Employment": emissions.Bernoulli, "Y1Fertility": emissions.Bernoulli}


@pytest.fixture(scope="module")
def psid(data_dir):
    return pd.read_csv(data_dir / "panel" / "psid.csv.gz")


def test_covariates_on_the_first_state_and_the_moves(psid):
    covariates = [name for name in psid if name.startswith("X")]
    data = jhmm.split(psid.drop(columns="time"), by="id", covariates=covariates)
    fit = jhmm.fit(KEY, RESPONSES, data, 2, initial=jhmm.Softmax, transition=transitions.Logistic, num_restarts=2)
    assert float(fit.log_likelihood) == pytest.approx(-6782.13, abs=0.02)
    model, errors, education = fit.model, jhmm.standard_errors(fit, data), covariates.index("X4Education")
    found = [(each.initial.weights[1, education], each.transition.weights[0, 1, education]) for each in (model, errors)]
    np.testing.assert_allclose(found, [[0.2170, 0.1658], [0.0376, 0.0407]], rtol=0.02)


def test_a_matrix_for_each_wave_and_a_bic_that_counts_people(psid):
    waves = psid.assign(wave=pd.Categorical(psid["time"].where(psid["time"] > 1)))  # no move enters the first
    data = jhmm.split(waves[["id", "wave", *RESPONSES]], by="id", covariates=["wave"])
    fit = jhmm.fit(KEY, RESPONSES, data, 2, transition=transitions.Logistic, num_restarts=2)
    assert float(fit.log_likelihood) == pytest.approx(-6900.447, abs=0.01)
    assert jhmm.num_parameters(fit) == 17
    assert float(jhmm.bic(fit, data, count="sequences")) == pytest.approx(13924.6, abs=0.05)
    with pytest.raises(ValueError, match="needs the data to count"):
        jhmm.bic(fit, count="sequences")
    with pytest.raises(ValueError, match="'people', but must be 'steps' or 'sequences'"):
        jhmm.bic(fit, data, count="people")


def test_covariates_tell_the_clusters_of_sequences():
    """The clusters are so far apart that their weights are a logistic regression of the true ones."""
    rng = np.random.default_rng(0)
    ages = rng.normal(50, 10, 300)
    clusters = rng.random(300) < 1 / (1 + np.exp(4 - 0.08 * ages))
    x = 30 * clusters[:, None] + 5 * rng.integers(0, 2, (300, 8)) + rng.normal(size=(300, 8))
    at_entry = np.where(np.arange(8) == 0, ages[:, None], np.nan)  # no later step is read
    data = jhmm.batch([jhmm.sequence(own, covariates={"age": age}) for own, age in zip(x, at_entry, strict=True)])
    start = jhmm.HMMMixture(
        jhmm.Softmax([[0], [0]], [0, 0], "age"), np.full((2, 2), 0.5), np.full((2, 2, 2), 0.5), unit(0, 5, 30, 35)
    )
    drawn = jhmm.initialize(KEY, emissions.Normal, data, 2, num_clusters=2, weights=jhmm.Softmax)
    assert drawn.weights.columns == ("age",)

    fit, expected = jhmm.fit_em(start, data), Logit(clusters, np.column_stack([ages, np.ones(300)])).fit(disp=0)
    weights = fit.model.weights
    np.testing.assert_allclose([weights.weights[1, 0], weights.intercepts[1]], expected.params, rtol=1e-3)
    each = [reference.solve(*reference.chain_of(fit.model.component(c), x[0])).log_likelihood for c in range(2)]
    joint = np.log(weights.probs_at({"age": ages[0]})) + each
    assert float(jhmm.log_likelihood(fit.model, data)[0]) == pytest.approx(logsumexp(joint), abs=1e-4)
    np.testing.assert_array_equal(jhmm.cluster_marginals(fit.model, data).argmax(1), clusters)
