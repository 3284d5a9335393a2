"""Covariates, lags and channels as users have them."""

import chex
import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import jhmm
from jhmm import emissions, transitions
from tests.models import KEY, STICKY, assert_log_close, assert_probs_close


def test_each_part_picks_its_columns_by_name():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(30, 4)), columns=["y", "wind", "rain", "sun"])
    moves, lines = rng.normal(size=(2, 2, 2)), ([[1.0], [-1.0]], [0, 1], [1, 2])
    named = jhmm.HMM(
        [0.5, 0.5],
        transitions.Logistic(moves, np.zeros((2, 2)), columns=["sun", "wind"]),
        emissions.LinearRegression(*lines, columns="rain"),
    )
    by_position = jhmm.HMM(
        [0.5, 0.5],
        transitions.Logistic(np.pad(moves, ((0, 0), (0, 0), (0, 1))), np.zeros((2, 2))),
        emissions.LinearRegression(np.pad(lines[0], ((0, 0), (2, 0))), *lines[1:]),
    )
    expected = jhmm.log_likelihood(
        by_position, jhmm.sequence(table.y, covariates=table[["sun", "wind", "rain"]].to_numpy())
    )
    table.loc[3, "y"], y = np.nan, table.y.copy()  # a gap in a column that no part reads
    for covariates in (table, dict(table.items())):
        assert_log_close(jhmm.log_likelihood(named, jhmm.sequence(y, covariates=covariates)), expected)
    chex.assert_trees_all_equal(
        named.transition.matrix_at(table)[5], named.transition.matrix_at([table.sun[5], table.wind[5]])
    )

    table.loc[17, "wind"] = np.nan
    with pytest.raises(ValueError, match=r"row 17, sequence 1 \(id 1\), step 8, column 'wind' is nan"):
        jhmm.fit_em(named, jhmm.split(y, by=np.arange(30) % 2, covariates=table))
    with pytest.raises(ValueError, match="step 17, column 'wind'"):
        jhmm.sample(KEY, named, covariates=table)
    with pytest.raises(ValueError, match=r"lacks the columns \['sun'\]"):
        jhmm.smooth(named, jhmm.sequence(y, covariates=table[["wind", "rain"]]))
    with pytest.raises(ValueError, match="needs covariates"):
        jhmm.forecast(named, jhmm.sequence(y, covariates=table.fillna(0)))


def test_labelled_fits_are_plain_regressions_wherever_the_covariates_lie():
    rng = np.random.default_rng(1)
    years, states = 2000 + 10 * rng.normal(size=400).astype(np.float32), [0]
    for year in years[1:]:
        states.append(states[-1] ^ (rng.random() < 1 / (1 + np.exp(-0.1 * (year - 2005)))))
    states, covariates = np.array(states), years[:, None]
    y = np.where(states, 3 - 0.2 * (years - 2000), 0.1 * (years - 2000)) + rng.normal(size=400)
    data = jhmm.sequence(y, labels=states, covariates=covariates)
    model = jhmm.fit_supervised(emissions.LinearRegression, data, transition=transitions.Logistic).model
    assert not np.any(np.diagonal(model.transition.weights)) and not np.any(np.diagonal(model.transition.intercepts))
    for k in range(2):
        slope = np.polyfit(years[states == k].astype(float), y[states == k], 1)[0]
        assert model.emission.weights[k, 0] == pytest.approx(slope, rel=1e-4)
        before, centred = states[:-1] == k, years[1:, None] - 2000.0
        peer = LogisticRegression(tol=1e-8).fit(centred[before], states[1:][before], sample_weight=1e9)  # no penalty
        assert_probs_close(model.transition.matrix_at(covariates[1:])[:, k], peer.predict_proba(centred), atol=1e-3)


def test_lags_stay_inside_their_sequences_however_those_are_packed():
    rng = np.random.default_rng(2)
    model = jhmm.HMM([0.5, 0.5], STICKY, emissions.Autoregression([[0.5, 0.2], [-0.4, 0.1]], [0, 2], [1, 2]))
    xs = [rng.normal(size=length) for length in [1, 2, 30, *rng.integers(3, 12, 60)]]
    together = jhmm.log_likelihood(model, xs)
    assert together[:2].tolist() == [0, 0]
    assert_log_close(jhmm.bic(model, xs), (3 + 8) * np.log(sum(max(len(x) - 2, 0) for x in xs)) - 2 * together.sum())
    assert_log_close(together, [jhmm.log_likelihood(model, x) for x in xs])


def test_forecasts_of_an_autoregression_follow_every_path():
    slopes, intercepts, x = np.array([[0.5, 0.2], [-0.4, 0.1]]), np.array([0.0, 2.0]), [0.3, 1.0, -0.5, 2.0]
    model = jhmm.HMM([0.5, 0.5], STICKY, emissions.Autoregression(slopes, intercepts, [1, 2]))
    branches, expected = [(p, k, x[:-3:-1]) for k, p in enumerate(jhmm.forward(model, x).filtered[-1])], []
    for _ in range(4):
        branches = [
            (p * STICKY[i][j], j, [intercepts[j] + slopes[j] @ lags, lags[0]])
            for p, i, lags in branches
            for j in (0, 1)
        ]
        expected.append(sum(p * lags[0] for p, _, lags in branches))
    ahead = jhmm.forecast(model, x, 4)
    assert_probs_close(ahead.mean[:, 0], expected)
    with pytest.raises(ValueError, match="only one step ahead"):
        ahead.log_prob([0.0])


def test_the_forecast_of_an_angle_goes_the_short_way_round():
    model = jhmm.HMM([0.5, 0.5], [[0.5, 0.5]] * 2, emissions.VonMises([3, -3.1], [5, 5]))
    assert jhmm.forecast(model, [3.0]).mean[0] == pytest.approx((3 + 2 * np.pi - 3.1) / 2, abs=1e-5)


def test_kept_rows_join_across_batches_and_devices():
    rng = np.random.default_rng(3)
    model = jhmm.HMM([0.5, 0.5], STICKY, emissions.LogisticRegression([[2.0], [-1.0]], [0, 1]))
    parts = [jhmm.sequence(rng.integers(0, 2, 32), covariates=rng.normal(size=32)) for _ in range(4)]
    whole = jhmm.em_step(model, parts)[0]
    joined = jhmm.m_step(model, sum(jhmm.e_step(model, half) for half in (parts[:2], parts[2:])))
    sharded = jhmm.em_step(model, jhmm.shard(parts, jax.make_mesh((4,), ("data",))))[0]
    chex.assert_trees_all_close(whole, joined, jax.device_get(sharded), atol=1e-4)
    with pytest.raises(ValueError, match="fixed size"):
        jhmm.online_em_step(jhmm.online_em_start(model), parts[:2])


@pytest.mark.parametrize("name", ["Gamma", "VonMises", "LinearRegression", "Autoregression", "AdditiveGaussian"])
def test_statistics_add_across_models(name):
    from tests.emissions.test_conformance import COVARIATES, EXAMPLES, draws

    emission, data = EXAMPLES[name], jhmm.sequence(draws(name, gaps=0), covariates=COVARIATES)
    model = jhmm.Mixture(np.full(emission.num_states, 1 / emission.num_states), emission)
    data = data.replace(steps=data.steps.replace(labels=np.arange(512) % emission.num_states))
    free, rebuild = jhmm.unconstrain(model)
    other = rebuild(jax.tree.map(lambda values: values + 0.3, free))
    own = jhmm.e_step(other, data)
    restated, expected = jhmm.e_step(model, data) + own, own + own
    chex.assert_trees_all_close(restated.emission, expected.emission, rtol=1e-3, atol=1e-2)


def test_a_move_that_one_group_never_makes_is_unbounded_after_a_stationary_start():
    states, dosed = np.arange(200) // 10 % 2, 1.0 * (np.arange(200) >= 100)
    moves = transitions.Logistic(np.zeros((2, 2, 1)), np.zeros((2, 2)))
    model = jhmm.HMM(jhmm.Stationary(), moves, emissions.Categorical(np.eye(2)))
    fits = [jhmm.fit_em(model, jhmm.sequence(x, covariates=dosed)) for x in (states, np.maximum(states, dosed))]
    assert [fit.status for fit in fits] == [jhmm.Status.CONVERGED, jhmm.Status.UNBOUNDED]
