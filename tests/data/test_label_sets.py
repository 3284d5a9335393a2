"""Labels as sets of states. The suite over every model holds the queries to enumeration."""

import jax
import numpy as np
import pytest

import jhmm
from jhmm import tagging
from tests import reference
from tests.models import KEY, assert_log_close, unit

MODEL = jhmm.HMM([0.5, 0.3, 0.2], [[0.8, 0.1, 0.1], [0.2, 0.6, 0.2], [0.1, 0.3, 0.6]], unit(0, 2, 4))
X = np.array([0.3, 2.5, np.nan, 3.0])
SETS = np.array([[1, 1, 1], [1, 0, 1], [0, 1, 1], [0, 1, 0]], bool)
LOGS = reference.log(MODEL.initial), reference.log(MODEL.transition.matrix), reference.scores(MODEL.emission, X)
EXPECTED = reference.solve(*LOGS[:2], LOGS[2] + reference.log(SETS)).log_likelihood


def test_sets_in_every_form_of_data():
    padded = np.concatenate([SETS, np.zeros((1, 3), bool)])
    assert_log_close(jhmm.log_likelihood(MODEL, jhmm.sequence(X, labels=SETS.tolist())), EXPECTED)
    assert_log_close(jhmm.log_likelihood(MODEL, jhmm.split(X, by=[1] * 4, labels=SETS)[0]), EXPECTED)
    assert_log_close(jhmm.chain.log_partition(*LOGS, labels=SETS), EXPECTED)

    @jax.jit
    def traced(labels, lengths):
        return jhmm.log_likelihood(MODEL, jhmm.batch(np.array([[*X, 0]]), lengths, labels=labels))

    assert_log_close(traced(padded[None], np.array([4])), [EXPECTED])
    assert jhmm.path_log_prob(MODEL, jhmm.sequence(X, labels=SETS), [0, 1, 1, 1]) == -np.inf


def test_a_crf_learns_from_sets_alone():
    """Each feature occurs with two sets, which share one state."""
    features, sets = np.eye(3)[[0, 0, 1, 1, 2, 2]], ~np.eye(3, dtype=bool)[[1, 2, 0, 2, 0, 1]]
    data = jhmm.batch(features[:, None], labels=sets[:, None])
    fit = jhmm.fit_gradient(jhmm.CRF.zeros(jhmm.DenseFeatures(np.zeros((3, 3)))), data, l2=0.01)
    assert np.argmax(fit.model.features.weights, 1).tolist() == [0, 1, 2]


def test_a_mixture_counts_rows_that_have_only_a_set():
    data = jhmm.sequence([np.nan, np.nan, 0.0], labels=np.array([[0, 1, 1], [1, 1, 1], [1, 0, 0]], bool))
    model = jhmm.em_step(jhmm.Mixture([0.5, 0.3, 0.2], MODEL.emission), data, freeze="emission")[0]
    np.testing.assert_allclose(model.weights, [0.5, 0.3, 0.2], rtol=1e-5)


def test_the_bootstrap_reveals_which_side_of_a_set_a_state_is_on():
    model = jhmm.Mixture([0.5, 0.25, 0.25], MODEL.emission)
    data = jhmm.sequence(np.append(0, np.full(99, np.nan)), labels=np.tile([False, True, True], (100, 1)))
    shares = jhmm.bootstrap(KEY, model, data, 200, freeze="emission").model.weights[:, 0]
    assert shares.mean() == pytest.approx(0.5, abs=0.015)
    assert shares.std() == pytest.approx(0.05, abs=0.01)


def test_a_dictionary_restricts_a_tagger():
    tagger = tagging.fit_hmm([["dogs", "bark", "."]] * 3, [["NOUN", "VERB", "STOP"]] * 3, order=1)
    (free,) = tagging.tag_marginals(tagger, [["dogs", "Bark"]])
    (held,) = tagging.tag_marginals(tagger, [["dogs", "Bark"]], dictionary={"bark": ["NOUN", "STOP"]})
    total = free[1]["NOUN"] + free[1]["STOP"]
    assert held[1] == pytest.approx({"NOUN": free[1]["NOUN"] / total, "STOP": free[1]["STOP"] / total, "VERB": 0}, 1e-4)
    with pytest.raises(ValueError, match="gives 'bark' the tag 'TREE'"):
        tagging.tag(tagger, [["bark"]], dictionary={"bark": "TREE"})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jhmm.sequence(X, labels=SETS & [True, False, True]), "labels at step 3 is false for every state"),
        (lambda: jhmm.sequence(X, labels=1 * SETS), r"astype\(bool\)"),
        (lambda: jhmm.smooth(MODEL, jhmm.sequence(X, labels=SETS[:, :2])), "2 columns, but needs one for each of"),
        (lambda: jhmm.fit_supervised(MODEL.emission, jhmm.sequence(X, labels=SETS)), "step 0 .* sets of several"),
    ],
)
def test_bad_sets_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
