"""A gap under an autoregression never counts as certainty."""

import jax
import numpy as np
import pytest
from scipy import stats

import jhmm
from jhmm import emissions
from tests import reference
from tests.models import KEY, STICKY, assert_log_close, assert_probs_close

NAN = np.nan
LAGGED = emissions.Autoregression([[0.5, 0.2], [-0.4, 0.1]], [0, 2], [1, 2])
MODEL = jhmm.HMM([0.5, 0.5], STICKY, LAGGED)
WHOLE = np.array([0.3, 1.0, -0.5, 2.0, 0.7, 1.1, -0.2, 0.4, 1.5])
THIRDS = np.where(np.arange(9) % 3 == 2, NAN, 1000 * WHOLE)
ONE_GAP = np.where(np.arange(9) == 4, NAN, WHOLE)


def solved(x):
    return reference.solve(*reference.chain_of(MODEL, x))


@pytest.mark.parametrize(
    "query",
    [
        *(jhmm.log_likelihood, jhmm.forward, jhmm.backward, jhmm.smooth, jhmm.pair_marginals, jhmm.viterbi),
        *(jhmm.surprise, jhmm.anomaly_score, jhmm.aic, jhmm.bic, jhmm.forecast),
        lambda model, x: jhmm.anomaly_threshold(model, x, 0.5),
        lambda model, x: jhmm.sample_posterior(KEY, model, x),
        lambda model, x: jhmm.filter_update(model, jhmm.filter_start(model), x),
        lambda model, x: model.emission.log_prob(x),
    ],
)
def test_queries_refuse_a_step_after_a_gap(query):
    with pytest.raises(ValueError, match=r"step 3 follows a gap.*condition_after_gaps"):
        query(MODEL, THIRDS)


def test_the_refusal_names_the_row_and_reaches_inside_other_families():
    with pytest.raises(ValueError, match=r"row 14, sequence 1 \(id 'b'\), step 5 follows a gap"):
        jhmm.log_likelihood(MODEL, jhmm.split(np.r_[WHOLE, ONE_GAP], by=["a"] * 9 + ["b"] * 9))
    mixed = emissions.Mixture([[0.3, 0.7], [0.6, 0.4]], LAGGED)
    channels = emissions.Independent({"x": mixed, "n": emissions.Poisson([1, 2])})
    counts = np.where(np.arange(9) == 1, NAN, 1)  # a gap in another channel does no harm
    with pytest.raises(ValueError, match="step 5 follows a gap"):
        channels.log_prob({"x": ONE_GAP, "n": counts})
    data = {"x": ONE_GAP, "n": counts}
    assert_log_close(jhmm.condition_after_gaps(channels).log_prob(data), reference.scores(channels, data))


def test_under_a_transform_only_the_sequence_with_the_gap_is_nan():
    def queries(x):
        return jhmm.log_likelihood(MODEL, x), jhmm.viterbi(MODEL, x).states, jhmm.anomaly_score(MODEL, x)

    totals, paths, scores = jax.jit(jax.vmap(queries))(np.stack([WHOLE, THIRDS]))
    assert_log_close(totals[0], solved(WHOLE).log_likelihood)
    assert_log_close(scores[0], -solved(WHOLE).log_likelihood / 7)
    assert np.isnan([totals[1], scores[1]]).all()
    assert paths[1].tolist() == [-1] * 9


def test_gaps_at_either_end_and_gaps_that_are_conditioned_on():
    ends = np.r_[NAN, NAN, WHOLE[:6], NAN]
    for model, x in ((MODEL, ends), (jhmm.condition_after_gaps(MODEL), ONE_GAP)):
        smoothed = jhmm.smooth(model, x)
        assert_log_close(smoothed.log_likelihood, solved(x).log_likelihood)
        assert_probs_close(smoothed.marginals, solved(x).marginals)
    with pytest.raises(ValueError, match="sequence 2, step 3 follows"):  # each sequence begins anew
        jhmm.log_likelihood(MODEL, [WHOLE, ends, [NAN, 1, NAN, 1]])


def test_a_stream_remembers_a_gap_between_its_parts():
    state, x = jhmm.filter_start(MODEL), np.r_[NAN, WHOLE[:4], NAN]
    for value in x:
        state, _ = jhmm.filter_step(MODEL, state, value)
    assert_log_close(state.log_likelihood, solved(x).log_likelihood)
    with pytest.raises(ValueError, match="follows a gap"):
        jhmm.filter_step(MODEL, state, 1.0)


def test_nothing_scored_has_no_anomaly_score_and_no_criterion():
    model = jhmm.condition_after_gaps(MODEL)
    assert np.isnan(jhmm.anomaly_score(model, THIRDS))
    for criterion in (jhmm.aic, jhmm.bic):
        with pytest.raises(ValueError, match="scored steps in data is 0"):
            criterion(model, THIRDS)
        assert np.isnan(jax.jit(criterion)(model, THIRDS))
    with pytest.raises(ValueError, match="leaves 0 of 4"):
        jhmm.em_step(MODEL, THIRDS)


def test_a_forecast_from_lags_with_a_gap_knows_only_the_states():
    x = np.r_[WHOLE[:7], NAN, 1]
    ahead = jhmm.forecast(jhmm.condition_after_gaps(MODEL), x)
    assert_probs_close(ahead.marginals[0], solved(x).marginals[-1] @ STICKY)
    for ask in (lambda: ahead.log_prob([0.0]), lambda: ahead.mean, lambda: ahead.quantile(0.5)):
        with pytest.raises(ValueError, match=r"last 2 steps of the data.*lengthen the horizon"):
            ask()
    assert np.isnan(jax.jit(lambda ahead: (ahead.mean, ahead.log_prob([0.0]), ahead.sample(KEY, 1)[0]))(ahead)).all()
    with pytest.raises(ValueError, match="do not end in a gap"):
        jhmm.forecast(MODEL, np.r_[WHOLE[:8], NAN]).log_prob([0.0])
    with pytest.raises(ValueError, match="sequence 1, which have a gap or are too few"):
        jhmm.forecast(MODEL, [WHOLE, [1.0]]).log_prob([0.0])


def test_training_conditions_on_the_step_after_a_gap():
    x = np.random.default_rng(0).normal(size=100).cumsum()
    x[[20, 21, 60]] = NAN
    before, after = (values[~np.isnan(x[:-1] + x[1:])] for values in (x[:-1], x[1:]))
    line = stats.linregress(before, after)
    residuals = after - line.intercept - line.slope * before
    total = stats.norm.logpdf(residuals, scale=residuals.std()).sum()

    chosen = jhmm.select(KEY, emissions.Autoregression, x, [1], num_restarts=1)
    model = chosen.fit.model
    assert_log_close(model.emission.weights.ravel(), [line.slope])
    assert_log_close(chosen.scores, [3 * np.log(94) - 2 * total])
    assert f"{total:.3f}" in jhmm.summary(chosen.fit, x)
    assert_log_close(jhmm.standard_errors(model, x).emission.weights.ravel(), [line.stderr * (92 / 94) ** 0.5], 1e-3)
    with pytest.raises(ValueError, match="step 22 follows a gap"):
        jhmm.log_likelihood(model, x)
    assert_log_close(jhmm.log_likelihood(jhmm.condition_after_gaps(chosen.fit).model, x), total)

    classifier = jhmm.Classifier(("a",), np.ones(1), jax.tree.map(lambda leaf: leaf[None], chosen.fit))
    with pytest.raises(ValueError, match="step 22 follows a gap"):
        jhmm.classify(classifier, x)
    assert jhmm.classify(jhmm.condition_after_gaps(classifier), x).classes == "a"


def test_a_markov_chain_has_no_later_start():
    chain = jhmm.MarkovChain.from_matrix([0.6, 0.4], STICKY)
    with pytest.raises(ValueError, match=r"step 1 follows a gap.*to_hmm"):
        jhmm.log_likelihood(chain, [NAN, 1])
    with pytest.raises(ValueError, match="to_hmm"):
        jhmm.forecast(chain, [1, NAN]).log_prob([0])
    assert_log_close(
        jhmm.forecast(chain, jhmm.batch([[], [1]])).log_prob([0, 1])[:, 0], np.log([[0.6, 0.4], STICKY[1]])
    )
