import jax
import numpy as np
import pytest
from scipy.special import log_softmax

import jhmm
from examples.speakers import read_utterances
from jhmm import emissions, transitions
from tests import reference
from tests.models import KEY, STRUCTURES, assert_log_close, gaussian_pair, random_model, simulate, unit


def test_classes_keep_their_labels_and_posteriors_follow_bayes():
    rng, labels = np.random.default_rng(0), ["slow", "fast", "slow", "slow"] * 5
    truths = {"slow": gaussian_pair(), "fast": gaussian_pair().replace(transition=[[0.1, 0.9], [0.9, 0.1]])}
    xs = [simulate(rng, truths[label], rng.integers(20, 40))[0] for label in labels]
    for given, priors in ((None, [0.25, 0.75]), ({"slow": 0.4, "fast": 0.6}, [0.6, 0.4])):
        classifier = jhmm.fit_classifier(KEY, emissions.Normal, xs, labels, 2, class_priors=given)
        result = jax.jit(jhmm.classify)(classifier, jhmm.batch(xs))
        assert classifier.classes == ("fast", "slow")
        assert result.classes.tolist() == labels
        models = [classifier.model_of(label) for label in classifier.classes]
        totals = np.array(
            [[reference.solve(*reference.chain_of(model, x)).log_likelihood for model in models] for x in xs]
        )
        assert_log_close(result.log_posterior, log_softmax(totals + np.log(priors), 1), atol=1e-4)
    assert_log_close(classifier.fits.log_likelihood[0], totals[1::4, 0].sum())
    assert jhmm.classify(classifier, xs[1]).classes == "fast"
    with pytest.raises(ValueError, match=r"3 entries.*20 sequences"):
        jhmm.fit_classifier(KEY, emissions.Normal, xs, labels[:3], 2)


def test_a_sequence_that_no_class_can_make_gets_no_class():
    classifier = jhmm.fit_classifier(
        KEY, emissions.Categorical, jhmm.batch([[0, 0], [1, 1]]), [7, 3], 1, num_restarts=1
    )
    result = jhmm.classify(classifier, jhmm.batch([[1, 1], [0, 1]]))
    assert result.index.tolist() == [0, -1]
    with pytest.raises(ValueError, match="Sequence 1 is impossible"):
        _ = result.classes


def test_a_constant_feature_cannot_let_one_class_take_over_another():
    rng, classes = np.random.default_rng(0), ["low"] * 6 + ["high"] * 6
    xs = [rng.normal(3 * (name == "high"), size=(8, 2)) * [1, 0] + 7 for name in classes]
    xs[0][0, 1] = 8  # so only the other class's variance is zero
    classifier = jhmm.fit_classifier(KEY, emissions.DiagonalGaussian, xs, classes, 1)
    assert classifier.fits.status.tolist() == [jhmm.Status.COLLAPSED, jhmm.Status.CONVERGED]
    assert jhmm.classify(classifier, xs).classes.tolist() == classes


def test_digits_as_rows_of_pixels_of_which_many_are_blank():
    digits = pytest.importorskip("sklearn.datasets").load_digits()
    train, test, band = (
        jhmm.batch(digits.images[::2]),
        jhmm.batch(digits.images[1::2]),
        transitions.Banded.left_to_right(8, 1),
    )
    classifier = jhmm.fit_classifier(KEY, emissions.DiagonalGaussian, train, digits.target[::2], transition=band)
    assert np.mean(jhmm.classify(classifier, test).classes == digits.target[1::2]) > 0.85


def test_left_to_right_speaker_models_survive_stretching_in_time(data_dir):
    (train, speakers), (test, truth) = (
        read_utterances(data_dir / "japanese_vowels" / f"{part}.csv.gz") for part in ("train", "test")
    )
    band = transitions.Banded.left_to_right(5, 1)
    classifier = jhmm.fit_classifier(KEY, emissions.DiagonalGaussian, train, speakers, transition=band, num_restarts=2)
    stretched = [x[(np.arange(int(stretch * len(x))) / stretch).astype(int)] for stretch in (1, 1.5, 3) for x in test]
    accuracies = np.mean(jhmm.classify(classifier, stretched).classes.reshape(3, -1) == truth, 1)
    assert min(accuracies) >= 0.96
    assert min(accuracies) >= accuracies[0] - 0.01


def test_thresholds_hold_their_false_alarm_rate():
    rng, model = np.random.default_rng(1), gaussian_pair()
    normal, new = ([simulate(rng, model, 20, gaps=0.3)[0] for _ in range(1000)] for _ in range(2))
    surprises = np.asarray(jhmm.surprise(model, new).to_rows())[~np.isnan(np.concatenate(new))]
    assert np.mean(surprises > jhmm.anomaly_threshold(model, normal, 0.05)) == pytest.approx(0.05, abs=0.008)
    scores, threshold = jhmm.anomaly_score(model, new), jhmm.anomaly_threshold(model, normal, 0.1, per="sequence")
    assert np.mean(scores > threshold) == pytest.approx(0.1, abs=0.04)
    assert_log_close(
        scores[0], -reference.solve(*reference.chain_of(model, new[0])).log_likelihood / np.isfinite(new[0]).sum()
    )
    assert jhmm.anomaly_score(model, [0, 3] * 10) > threshold
    with pytest.raises(ValueError, match="at least 99 normal steps, but data has 20"):
        jhmm.anomaly_threshold(model, np.zeros(20), 0.01)


def test_segments_round_trip():
    path = [0, 0, 2, -1, -1, 2, 2]
    assert jhmm.to_segments(path) == [(0, 2, 0), (2, 3, 2), (5, 7, 2)]
    assert jhmm.from_segments(jhmm.to_segments(path)).tolist() == path
    assert jhmm.to_segments(jhmm.viterbi(gaussian_pair(), jhmm.batch([[0, 4, 4], []])).states) == [
        [(0, 1, 0), (1, 3, 1)],
        [],
    ]
    touching = [(0, 2, 1), (2, 3, 1), (4, 6, 0)]
    assert jhmm.to_begin_inside(touching, 7).tolist() == [2, 3, 2, -1, 0, 1, -1]
    assert jhmm.from_begin_inside(jhmm.to_begin_inside(touching, 7)) == touching
    assert jhmm.to_begin_inside([], 2).tolist() == [-1, -1]
    with pytest.raises(ValueError, match=r"Segment 1.*overlaps"):
        jhmm.from_segments([(0, 2, 0), (1, 3, 1)])


@pytest.mark.parametrize("structure", STRUCTURES)
def test_matching_undoes_a_permutation(structure):
    model, order = (
        random_model(np.random.default_rng(2), "Poisson", structure, size=4).replace(final=[1, 2, 3, 4]),
        [2, 0, 3, 1],
    )
    shuffled = jhmm.permute(model, order)
    assert_log_close(shuffled.transition.matrix, reference.dense(model.transition)[np.ix_(order, order)])
    x = [1, 9, 20, 3]
    assert_log_close(*(reference.solve(*reference.chain_of(each, x)).log_likelihood for each in (shuffled, model)))
    assert jhmm.match_states(shuffled, model).tolist() == order


def test_matching_by_spread_and_by_labels():
    model = gaussian_pair().replace(emission=emissions.Normal([0, 0.1], [1, 3]))
    assert jhmm.match_states(model, model.replace(emission=emissions.Normal([0, 0.1], [2.8, 1.1]))).tolist() == [1, 0]
    assert jhmm.match_states(model.replace(emission=unit(0, 5)), model.replace(emission=unit(10, 5))).tolist() == [1, 0]
    assert jhmm.match_states([[0, 0, 1], [1, -1, 2]], [[1, 1, 2], [2, 1, 0]]).tolist() == [1, 2, 0]
    with pytest.raises(ValueError, match="each state from 0 to 1 once"):
        jhmm.permute(model, [0, 0])
