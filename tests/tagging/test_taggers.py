"""The taggers, from strings to strings."""

import itertools
import re
import sys

import jax
import numpy as np
import pytest
from scipy.special import logsumexp

import jhmm
from benchmarks import tagging as benchmark
from examples import crf_layer
from examples import tagging as example
from jhmm import tagging


@pytest.fixture(scope="module")
def train(data_dir):
    return benchmark.read(data_dir, "train")


@pytest.fixture(scope="module")
def held_out(data_dir):
    return benchmark.read(data_dir, "test")


def test_the_hmm_reaches_92_percent(train, held_out):
    assert (len(train[0]), sum(map(len, train[0]))) == (12_544, 204_577)
    *found, empty, odd = tagging.tag(tagging.fit_hmm(*train), [*held_out[0], [], ["", "\N{SNOWMAN}", "7,654.3"]])
    assert tagging.accuracy(held_out[1], found) > 0.92
    assert (empty, odd[2]) == ([], "NUM")


def test_the_crf_reaches_the_objective_of_crfsuite(train, held_out):
    pytest.importorskip("pycrfsuite")
    features = list(map(benchmark.reference_features, train[0][::40]))
    job = features, train[1][::40], list(map(benchmark.reference_features, held_out[0][:100]))
    (ours, found), (theirs, expected) = benchmark.with_jhmm(*job), benchmark.with_crfsuite(*job)
    assert ours[0] == pytest.approx(theirs[0], rel=1e-3)
    assert ours[2] == theirs[2]  # the number of weights
    assert tagging.accuracy(expected, found) > 0.99


def test_a_crf_with_values_spans_unknown_tags_and_one_long_list(tmp_path):
    many = {f"many{i}": 0.02 * (i % 5) for i in range(3000)}
    features = [[{"a": 2.0}, {"b": True, "a": -1}, {}], [], [{"c": "x"}, many, {"b": 1}], [{"b": 0.5}]] * 3
    tags = [["B-A", "I-A", "O"], [], ["O", None, "I-A"], ["O"]] * 3
    tagger = tagging.fit_crf(features, tags, l2=0.3, spans=True, forbidden=[("B-A", None)])
    jhmm.save(tmp_path / "tagger.npz", tagger)
    tagger = jhmm.load(tmp_path / "tagger.npz")
    assert tagger.converged
    weights, moves = (np.asarray(each, float) for each in (tagger.model.features.weights, tagger.model.transition))

    def log_weights(sentence):
        items = [{"c:x": 1} if "c" in item else item for item in sentence]
        scores = [np.array(list(item.values()), float) @ weights[tagger.features.encode(item)] for item in items]
        return {
            tuple(tagger.tags.decode(path)): sum(row[state] for row, state in zip(scores, path, strict=True))
            + sum(moves[move] for move in itertools.pairwise(path))
            for path in map(list, itertools.product(range(3), repeat=len(items)))
            if not re.search("^1|21|0$", "".join(map(str, path)))
        }

    loss = 0.3 * (np.sum(weights**2) + np.sum(moves**2))
    for paths, own in zip(map(log_weights, features), tags, strict=True):
        agreeing = [w for path, w in paths.items() if all(b in (a, None) for a, b in zip(path, own, strict=True))]
        loss += logsumexp(list(paths.values())) - logsumexp(agreeing)
    assert tagger.objective == pytest.approx(loss, rel=1e-5)
    # Each of the many features has one gradient, times its value, which the penalty balances.
    np.testing.assert_allclose(*weights[tagger.features.encode(["many1", "many2999"])] * [[4], [1]], atol=1e-4)
    assert weights[tagger.features.indices["many2999"], 0] > 0

    paths, unseen = log_weights(features[0]), [item | {"new": "feature"} for item in features[0]]
    assert tagging.tag(tagger, [unseen, []]) == [list(max(paths, key=paths.get)), []]
    outside = logsumexp([w for path, w in paths.items() if path[1] == "O"]) - logsumexp(list(paths.values()))
    assert tagging.tag_marginals(tagger, [unseen, []])[0][1]["O"] == pytest.approx(np.exp(outside), rel=1e-4)
    assert (tagging.tag(tagger, []), tagging.tag(tagger, [[]])) == ([], [[]])
    with pytest.raises(ValueError, match="must be a list of strings or a dict"):
        tagging.tag(tagger, [["plain", "words"]])


def test_a_crf_learns_iob1_from_vectors():
    vectors = dict(zip(["I-A", "B-A", "O"], np.eye(3), strict=True))
    tags = [["I-A", "B-A", "O"], ["O", "I-A", "I-A"], ["I-A", "O", "I-A", "B-A", "B-A"]] * 2
    features = [[{"vector": vectors[name]} for name in sentence] for sentence in tags]
    tagger = tagging.fit_crf(features, tags, spans=True)
    assert tagging.tag(tagger, features) == tags
    begin, outside = tagger.tags.encode(["B-A", "O"]).tolist()
    assert set(tagger.model.forbidden) == {(None, begin), (outside, begin)}


@pytest.mark.exhaustive
def test_unsupervised_states_follow_parts_of_speech(train, held_out):
    found = tagging.tag(tagging.fit_unsupervised(jax.random.key(0), train[0], 50), held_out[0])
    assert tagging.many_to_one_accuracy(held_out[1], found) > 0.65


def test_a_dictionary_is_obeyed_and_em_settles_the_rest():
    sentences = [s.split() for s in ["the dog runs", "the cat sleeps", "the walk ends", "cats walk", "cats sleep"]]
    dictionary = {"the": "DET", "walk": {"NOUN", "VERB"}, "owl": ["NOUN"]}
    dictionary |= dict.fromkeys(["dog", "cat", "cats"], "NOUN")
    dictionary |= dict.fromkeys(["runs", "sleeps", "sleep", "ends"], "VERB")
    tagger = tagging.fit_unsupervised(jax.random.key(0), sentences * 10, dictionary=dictionary)
    found = tagging.tag(tagger, [s.split() for s in ["The walk ends", "cats walk", "owl owl", "the yak runs"]])
    assert found == [["DET", "NOUN", "VERB"], ["NOUN", "VERB"], ["NOUN", "NOUN"], ["DET", "NOUN", "VERB"]]


@pytest.mark.exhaustive
def test_the_tagging_example(data_dir, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["tagging", str(data_dir / "ud_english_ewt"), "--sentences", "300"])
    example.main()
    output = capsys.readouterr().out
    assert min(map(float, re.findall(r"accuracy (.*)", output))) > 0.75
    assert output.count("The/DET zorbs/NOUN were/AUX glimbing/VERB quickly/ADV") == 2


def test_the_crf_layer_example(capsys):
    crf_layer.main()
    with_chain, without = map(float, re.findall(r": (.*)", capsys.readouterr().out))
    assert with_chain > max(0.6, without + 0.1)
