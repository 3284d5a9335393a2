"""Markov chains over observed symbols."""

import collections

import chex
import numpy as np
import pytest

import jhmm
from tests import reference
from tests.models import KEY, assert_log_close, assert_probs_close

RNG = np.random.default_rng(0)
TRAINING, NEW = ([RNG.choice(4, size, p=[0.6, 0.3, 0.1, 0]) for size in sizes] for sizes in ((40, 1, 25), (30, 2, 9)))


def grams(xs, order):
    return [tuple(np.r_[[-1] * order, x][t : t + order + 1].astype(int)) for x in xs for t in range(len(x))]


def test_order_one_is_the_hmm_with_identity_emissions():
    data = jhmm.batch(TRAINING, labels=TRAINING, weights=[1, 3, 2])
    hmm = jhmm.fit_supervised(jhmm.emissions.Categorical(np.eye(4)), data, prior=0.5).model
    chain = jhmm.fit_markov_chain(jhmm.batch(TRAINING, weights=[1, 3, 2]), num_symbols=4, prior=0.5)
    assert_log_close(jhmm.log_likelihood(chain, NEW), jhmm.log_likelihood(hmm, NEW))
    assert_probs_close(chain.stationary(), reference.stationary(reference.f64(hmm.transition.matrix)))
    gappy = [0, np.nan, np.nan, 2]
    assert_log_close(jhmm.log_likelihood(chain.to_hmm(), gappy), jhmm.log_likelihood(hmm, gappy))
    with pytest.raises(ValueError, match=r"step 3 follows a gap.*to_hmm"):
        jhmm.log_likelihood(chain, gappy)


@pytest.mark.parametrize(("order", "prior"), [(0, 1), (3, 0.5), (3, 0)])
def test_counts_with_smoothing(order, prior):
    counts = collections.Counter(grams(TRAINING, order))
    totals = collections.Counter(gram[:-1] for gram in counts.elements())

    def prob(gram):
        return (counts[gram] + prior) / (totals[gram[:-1]] + 4 * prior) if totals[gram[:-1]] else 1 / 4

    chain = jhmm.fit_markov_chain(TRAINING, order, num_symbols=4, prior=prior)
    for xs in (TRAINING, NEW):
        expected = [reference.log(list(map(prob, grams([x], order)))).sum() for x in xs]
        assert_log_close(jhmm.log_likelihood(chain, xs), expected)
        assert_log_close(jhmm.log_likelihood(chain.to_hmm(), xs), expected)
    assert jhmm.num_parameters(chain) == 3 * len(totals)
    chex.assert_trees_all_close(jhmm.em_step(chain, TRAINING, prior=prior)[0], chain, atol=1e-6)


def test_draws_have_the_stationary_shares():
    chain = jhmm.fit_markov_chain(TRAINING, 2, num_symbols=4, prior=0.2)
    x = np.asarray(jhmm.sample(KEY, chain, 20_000).observations)
    assert_probs_close(np.bincount(x) / len(x), chain.stationary(), atol=0.015)
    assert_probs_close(jhmm.fit_markov_chain(x, 2).probs_after([0, 0]), chain.probs_after([3, 0, 0]), atol=0.03)
    assert jhmm.fit_markov_chain(np.arange(4000) % 2000).stationary()[7] == pytest.approx(1 / 2000)
    with pytest.raises(ValueError, match="no unique stationary"):
        jhmm.MarkovChain.from_matrix([0.5, 0.5], np.eye(2)).stationary()


def test_storage_follows_the_contexts_seen():
    x = np.random.default_rng(1).integers(0, 50_000, 1000)
    chain = jhmm.fit_markov_chain(x, 8, prior=1e-3)
    assert chain.emission.grams.size <= 2 * 1000 * 9
    assert_log_close(jhmm.log_likelihood(chain, x), 1000 * np.log(1.001 / (1 + 1e-3 * chain.num_symbols)))
