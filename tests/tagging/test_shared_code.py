"""New sentences and vocabularies share compiled code, and the padding that allows it leaves no trace."""

import jax
import numpy as np
import pytest

import jhmm
from jhmm import tagging
from tests.compilations import compilations

TRAINERS = {
    "HMM": tagging.fit_hmm,
    "CRF": lambda sentences, tags: tagging.fit_crf([[[word] for word in each] for each in sentences], tags, l2=0),
    "unsupervised": lambda sentences, tags: tagging.fit_unsupervised(jax.random.key(0), sentences, 2),
}


def corpus(number):
    """Return text in which the sentences, the words and their spellings all differ with the number."""
    sentences = [[f"a{number}", f"noun{number}x{i % (5 + number)}"] * (1 + i % 2) for i in range(17 + number)]
    return sentences, [["DET", "NOUN"] * (len(each) // 2) for each in sentences]


@pytest.mark.parametrize("name", TRAINERS)
def test_new_text_compiles_nothing(name):
    def run(number):
        sentences, tags = corpus(number)
        tagger = TRAINERS[name](sentences, tags)
        sentences = [[[word] for word in each] for each in sentences] if name == "CRF" else sentences
        assert tagging.one_to_one_accuracy(tags, tagging.tag(tagger, sentences)) == 1
        return tagger

    run(0)
    with compilations() as later:
        taggers = [run(number) for number in range(1, 4)]
    assert later == []
    for tagger in taggers:
        if name == "CRF":
            assert tagger.model.features.weights.shape == (len(tagger.features), 2)
            assert tagger.status != jhmm.Status.FAILED
        elif name == "unsupervised":
            probs = np.asarray(tagger.model.emission.parts["word"].probs)
            assert probs.shape == (2, len(tagger.alphabets["word"]) + 1)
            np.testing.assert_allclose(probs.sum(1), 1, rtol=1e-6)
