"""Covariates that are text or categorical, that say nothing new, or that are missing where nothing reads them."""

import chex
import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import statsmodels.formula.api as smf

import jhmm
from jhmm import emissions, transitions
from tests.models import KEY, STICKY, assert_log_close, unit

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame({"site": np.resize([1, 2, 3], 30), "temp": RNG.normal(size=30)})
TABLE["y"] = np.array([0, 0, 4, 1])[TABLE.site] + TABLE.temp + RNG.normal(size=30)
TEXT = TABLE.assign(site=TABLE.site.map({1: "a", 2: "b", 3: "c"}))
LINES = jhmm.HMM([1], [[1]], emissions.LinearRegression([[4, 1]], [0], [1], factors={"site": ["a", "b", "c"]}))
MOVES = transitions.Logistic([[[0], [1]], [[-1], [0]]], np.zeros((2, 2)))
SWITCHING = jhmm.HMM([0.5, 0.5], MOVES, unit(0, 3))


def fit_lines(table, covariates, **options):
    return jhmm.fit(KEY, emissions.LinearRegression, jhmm.sequence(table.y, covariates=covariates), 1, **options)


def test_a_factor_gives_least_squares(tmp_path):
    peer = smf.ols("y ~ C(site)", TABLE).fit()
    categories = pd.Categorical(TABLE.site, [0, 1, 2, 3])  # of which one does not occur
    forms = [
        TABLE.assign(site=categories)[["site"]],
        TEXT.site,
        {"site": list(TEXT.site)},
        pl.from_pandas(TEXT)["site"],
    ]
    for covariates in forms:
        fit = fit_lines(TABLE, covariates, num_restarts=1)
        assert_log_close(fit.log_likelihood, peer.llf)
        assert fit.model.emission.weights[0].tolist() == pytest.approx(peer.params.iloc[1:].tolist(), abs=1e-4)
    assert fit.model.emission.columns == ("site[b]", "site[c]")

    jhmm.save(tmp_path / "model.npz", fit_lines(TABLE, forms[0], num_restarts=1).model)
    model = jhmm.load(tmp_path / "model.npz")
    assert model.emission.factors == (("site", (1, 2, 3)),)
    data = jhmm.batch([TABLE.y[:29]], covariates=[TABLE[:29]])  # plain numbers, beside padding
    for query in (jhmm.log_likelihood, jax.jit(jhmm.log_likelihood)):
        assert_log_close(
            query(model, data),
            [peer.llf + 0.5 * (np.log(2 * np.pi * peer.ssr / 30) + 30 * peer.resid[29] ** 2 / peer.ssr)],
        )


def test_data_may_lack_levels_or_hold_them_in_another_order():
    y, site, exact = [1.0, 4.0, 1.0], ["c", "b", "c"], -1.5 * np.log(2 * np.pi)
    forms = [site, np.array(site), pd.Categorical(site, ["c", "z", "b"]), pa.array(site).dictionary_encode()]
    forms += [pl.DataFrame({"other": list("xyz"), "site": site}), {"site[b]": [0, 1, 0], "site[c]": [1, 0, 1]}]
    unaware = LINES.replace(emission=LINES.emission.replace(factors=None))
    for covariates in [*forms, np.array([[0, 1], [1, 0], [0, 1]])]:
        assert_log_close(jhmm.log_likelihood(LINES, jhmm.sequence(y, covariates=covariates)), exact)
    assert_log_close(jhmm.log_likelihood(unaware, jhmm.sequence(y, covariates={"site": site})), exact)
    data = jhmm.batch([y, [0.0]], covariates=[{"site": forms[2]}, {"site": ["a"]}])
    for query in (jhmm.log_likelihood, jax.jit(jhmm.log_likelihood)):
        assert_log_close(query(LINES, data), [exact, exact / 3])
    ahead = jhmm.forecast(LINES, data, covariates=[pd.DataFrame({"site": ["b"]}), pl.DataFrame({"site": ["c"]})])
    assert ahead.mean.tolist() == [[4], [1]]


def test_a_trainer_records_the_levels():
    model = LINES.replace(emission=emissions.LinearRegression([[4, 1]], [0], [1]))
    trained = jhmm.em_step(model, jhmm.sequence(TEXT.y, covariates=TEXT[["site"]]))[0].emission
    assert (trained.columns, trained.factors) == (LINES.emission.columns, LINES.emission.factors)


def test_moves_at_a_level():
    moves = transitions.Logistic(MOVES.weights, MOVES.intercepts, factors={"light": ["night", "day"]})
    for row in ({"light": "day"}, pd.Series({"light": "day", "temp": 3})):
        chex.assert_trees_all_equal(moves.matrix_at(row), MOVES.matrix_at([1.0]))
    chex.assert_trees_all_equal(moves.matrix_at(pl.Series("light", ["night"])), MOVES.matrix_at([[0.0]]))
    with pytest.raises(ValueError, match="levels of 'dose' or their indicator"):
        transitions.Logistic(MOVES.weights, MOVES.intercepts, factors={"dose": [1, 2]}).matrix_at([1])


def test_an_unseen_level_is_named_or_gives_nan():
    data = jhmm.batch([[1.0, 4.0, 1.0], [0.0]], covariates=[{"site": ["c", "d", "c"]}, {"site": ["a"]}])
    with pytest.raises(ValueError, match=r"column 'site', at sequence 0, step 1 is 'd'.*'a', 'b', 'c'"):
        jhmm.log_likelihood(LINES, data)
    assert np.isnan(jax.jit(jhmm.log_likelihood)(LINES, data)).tolist() == [True, False]
    with pytest.raises(ValueError, match="step 0 is 'd'"):
        jhmm.sample(KEY, LINES, covariates={"site": ["d"]})


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (7.3, "'extra', is constant"),
        (0, "'extra', is constant"),
        ("text", "'extra', is constant"),
        (TEXT.temp, "'extra', follows from 'temp'"),
        (2000 + 0.3 * TEXT.temp, "'extra', follows from 'temp'"),
        (TEXT.site == "a", r"'extra', follows from 'site\[b\]' and 'site\[c\]'"),
    ],
)
def test_a_covariate_that_says_nothing_new_is_named(extra, message):
    with pytest.raises(ValueError, match=message):
        fit_lines(TEXT, TEXT[["site", "temp"]].assign(extra=extra))


def test_every_trainer_names_a_constant_covariate():
    covariates = np.r_[5.0, np.ones(29)]  # no move reads the first
    data = jhmm.sequence(TABLE.y, labels=np.arange(30) % 2, covariates=covariates)
    for train in (
        lambda: jhmm.fit_em(SWITCHING, data),
        lambda: jhmm.fit_gradient(SWITCHING, data),
        lambda: jhmm.refit(KEY, SWITCHING, data),
        lambda: jhmm.fit_supervised(emissions.Normal, data, transition=transitions.Logistic),
    ):
        with pytest.raises(ValueError, match="column 0, is constant in the rows that Logistic reads"):
            train()


def test_covariates_far_from_zero_and_a_constant_for_frozen_intercepts_are_accepted():
    years = 2000.0 + np.arange(30)
    peer = smf.ols("y ~ t + I(t ** 2)", TABLE.assign(t=years - 2000)).fit()
    fit = fit_lines(TABLE, {"site[b]": years, "site[c]": (years - 1900) ** 2}, num_restarts=1)
    assert float(fit.log_likelihood) == pytest.approx(peer.llf, abs=0.01)
    model = LINES.replace(emission=emissions.LinearRegression([[0.0]], [0], [1]))
    fit = jhmm.fit_em(model, jhmm.sequence(TABLE.y, covariates=np.ones(30)), freeze="emission.intercepts")
    assert fit.model.emission.weights[0, 0] == pytest.approx(TABLE.y.mean(), rel=1e-4)


def test_no_move_reads_the_covariate_of_a_first_step():
    y, ids = [0.0, 3.0, 3.0, 0.0], [0, 1, 0, 1]
    gappy, whole = (jhmm.split(y, by=ids, covariates=[first, first, 1, 2]) for first in (np.nan, 9))
    chex.assert_trees_all_close(jhmm.log_likelihood(SWITCHING, gappy), jhmm.log_likelihood(SWITCHING, whole))
    slope = jax.jit(jax.grad(lambda model, data: jhmm.log_likelihood(model, data).sum()))
    chex.assert_trees_all_close(slope(SWITCHING, gappy), slope(SWITCHING, whole))
    assert np.isfinite(jhmm.sample(KEY, SWITCHING, covariates=[np.nan, 1]).observations).all()

    state = jhmm.filter_step(SWITCHING, jhmm.filter_start(SWITCHING), 0.0, np.nan)[0]
    assert_log_close(
        jhmm.filter_step(SWITCHING, state, 3.0, 1.0)[0].log_likelihood, jhmm.log_likelihood(SWITCHING, whole)[0]
    )
    for call in (
        lambda: jhmm.filter_step(SWITCHING, state, 3.0, np.nan),
        lambda: jhmm.forecast(SWITCHING, whole, covariates=[np.nan]),
        lambda: jhmm.log_likelihood(SWITCHING, jhmm.split(y, by=ids, covariates=[1, 1, np.nan, 2])),
    ):
        with pytest.raises(ValueError, match="cannot be missing"):
            call()


def test_other_parts_need_covariates_only_where_they_read_them():
    initial = jhmm.Softmax([[0], [1]], [0, 0], columns="age")
    model = jhmm.HMM(initial, STICKY, emissions.LinearRegression([[1], [-1]], [0, 0], [1, 1], columns="temp"))

    def total(age, temp):
        return jhmm.log_likelihood(
            model, jhmm.sequence([1, np.nan, 2], covariates=pd.DataFrame({"age": age, "temp": temp}))
        )

    assert total([1, np.nan, np.nan], [1, np.nan, 2]) == total([1, 5, 6], [1, 7, 2])
    with pytest.raises(ValueError, match="step 0, column 'age'"):
        total([np.nan, 1, 1], [1, 1, 1])
    with pytest.raises(ValueError, match="step 0, column 'temp'"):
        total([1, 1, 1], [np.nan, 1, 1])
