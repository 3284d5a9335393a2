"""A table means what it means in its own library: columns go by name, rows by index, and sequences by id."""

import subprocess
import sys

import chex
import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr
from scipy import stats

import jhmm
from jhmm import emissions, transitions
from tests.models import KEY, assert_log_close, categorical_pair, gaussian_pair

LIBRARIES = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "arrow": pa.table, "record batch": pa.record_batch}
NAMED = jhmm.HMM([1], [[1]], emissions.DiagonalGaussian([[0, 10]], [[1, 1]], features=("a", "b")))
LINE = jhmm.HMM([1], [[1]], emissions.LinearRegression([[1.0, 0.0]], [0], [1], columns=("a", "b")))
SWAPPED = {"b": [10.0, 10.0], "a": [0.0, 0.0]}
AT_THE_MEAN = stats.norm.logpdf(0)
LONG = pd.DataFrame(
    {
        "id": ["u3", "u1", "u3", "u4", "u1", "u2", "u4", "u2"],
        "number": [3, 1, 3, 4, 1, 2, 4, 2],
        "x": [3.1, 0.2, 2.8, -0.4, 0.3, 3.3, 0.1, 2.5],
        "temp": [0.5, 1.5, 2.5, 3.5, 4.5, 5.5, 6.5, 7.5],
        "state": [1, 0, 1, 0, 0, 1, 1, 0],
    },
    index=[70, 60, 10, 20, 30, 50, 40, 0],
)
SHUFFLED = LONG.iloc[[5, 2, 7, 0, 3, 6, 1, 4]]

each_library = pytest.mark.parametrize("table", LIBRARIES.values(), ids=LIBRARIES)


def assert_same_data(found, expected):
    chex.assert_trees_all_equal(jax.tree.leaves(found), jax.tree.leaves(expected))


@each_library
def test_columns_are_read_by_name(table):
    data = table(SWAPPED | {"note": ["x", "y"]})
    assert_log_close(jhmm.log_likelihood(NAMED, data), -3.675754)
    assert_log_close(jhmm.log_likelihood(NAMED, [data, table(dict(sorted(SWAPPED.items())))]), [-3.675754] * 2)
    assert_log_close(jhmm.log_likelihood(NAMED, jhmm.batch([data, data])), [-3.675754] * 2)
    assert_log_close(jhmm.log_likelihood(LINE, jhmm.sequence([0.0, 0.0], covariates=data)), 2 * AT_THE_MEAN)
    assert_log_close(NAMED.emission.log_prob(data), [[2 * AT_THE_MEAN]] * 2)
    ahead = jhmm.forecast(LINE, jhmm.sequence([0.0, 0.0], covariates=data), covariates=table({"b": [1], "a": [7]}))
    assert ahead.mean.tolist() == [7]
    assert_log_close(jhmm.forecast(NAMED, data).log_prob(data), [[2 * AT_THE_MEAN] * 2])


def test_one_row_is_read_by_name():
    wide = SWAPPED | {"note": ["x", "y"], "day": np.array(["2020-01-01", "2020-01-02"], "datetime64[D]")}
    frame = pl.DataFrame(wide)
    rows = [pd.DataFrame(wide).iloc[1], pd.DataFrame(wide)[1:], frame[1], frame.row(1, named=True), pa.table(wide)[1:]]
    moves = transitions.Logistic([[[0, 0], [1, 0.1]], [[0, 0], [0, 0]]], np.zeros((2, 2)), columns=("a", "b"))
    for row in rows:
        assert_log_close(jhmm.filter_step(NAMED, jhmm.filter_start(NAMED), row)[1].log_likelihood, 2 * AT_THE_MEAN)
        assert_log_close(jhmm.filter_step(LINE, jhmm.filter_start(LINE), 0.0, row)[1].log_likelihood, AT_THE_MEAN)
        assert moves.matrix_at(row).reshape(2, 2)[0, 1] == pytest.approx(1 / (1 + np.exp(-1)))
    with pytest.raises(ValueError, match="table of 2 rows"):
        jhmm.filter_step(NAMED, jhmm.filter_start(NAMED), frame)


def test_labelled_arrays_are_read_by_name():
    array = xr.DataArray(pd.DataFrame(SWAPPED), dims=("time", "feature"))
    for data in (array, array.to_dataset("feature")):
        assert_log_close(jhmm.log_likelihood(NAMED, data), -3.675754)
    assert_log_close(jhmm.log_likelihood(LINE, jhmm.sequence([0.0, 0.0], covariates=array)), 2 * AT_THE_MEAN)
    with pytest.raises(ValueError, match=r"labels of 'feature'.*list\(array\)"):
        jhmm.batch(xr.concat([array, array], "run"))
    assert_log_close(jhmm.log_likelihood(NAMED, list(xr.concat([array, array], "run"))), [-3.675754] * 2)


def test_columns_of_every_library_keep_their_gaps():
    expected = jhmm.log_likelihood(categorical_pair(), [0, 1, np.nan, 0, 1])
    values = [0, 1, None, 0, 1]
    flags = [None if value is None else bool(value) for value in values]
    arrow = [pa.array(values), pa.chunked_array([flags[:2], flags[2:]]), pa.array(values).dictionary_encode()]
    for column in (*arrow, pl.Series(values), pl.Series(flags), pl.Series(values).cast(pl.Decimal(5, 1))):
        assert jhmm.log_likelihood(categorical_pair(), column) == expected
        assert_log_close(jhmm.log_likelihood(categorical_pair(), [column, column]), [expected] * 2)


def test_a_list_of_masked_rows_has_gaps():
    masked = np.ma.array([[0, -99], [0, 10]], mask=[[False, True], [False, False]])
    assert_log_close(jhmm.log_likelihood(NAMED, jhmm.sequence(list(masked))), 3 * AT_THE_MEAN)
    assert_log_close(jhmm.log_likelihood(NAMED, jhmm.sequence([list(row) for row in masked])), 3 * AT_THE_MEAN)
    assert_log_close(jhmm.log_likelihood(NAMED, jhmm.batch([list(masked)] * 2, [2, 1])), [3 * AT_THE_MEAN, AT_THE_MEAN])


def test_rows_are_aligned_on_their_index():
    def parts(table):
        return {"labels": table.state, "covariates": {"temp": table.temp}}

    plain = {"labels": LONG.state.to_numpy(), "covariates": LONG.temp.to_numpy()}
    x = LONG.x.to_numpy()
    assert_same_data(jhmm.split(LONG.x, by=SHUFFLED.id, **parts(SHUFFLED)), jhmm.split(x, by=list(LONG.id), **plain))
    assert_same_data(jhmm.sequence(LONG.x, **parts(SHUFFLED)), jhmm.sequence(x, **plain))
    assert_same_data(
        jhmm.batch([LONG.x], labels=[SHUFFLED.state], covariates=[SHUFFLED[["temp"]].squeeze().rename(None)]),
        jhmm.batch([jhmm.sequence(x, **plain)]),
    )
    hidden = jhmm.sequence(LONG[["x", "temp"]], observed=SHUFFLED[["temp", "x"]] > 1)
    np.testing.assert_array_equal(jax.tree.leaves(hidden)[0], LONG[["x", "temp"]].where(lambda table: table > 1))
    ordered = LONG.sort_index()
    assert_same_data(
        jhmm.sequence({"a": ordered.x, "b": SHUFFLED.temp}),
        jhmm.sequence({"a": ordered.x.to_numpy(), "b": ordered.temp.to_numpy()}),
    )


def test_paths_are_aligned_on_their_index():
    model, groups = gaussian_pair(), dict(list(SHUFFLED.groupby("id").state))
    expected = jhmm.path_log_prob(model, LONG.x.to_numpy(), LONG.state.to_numpy())
    for data in (LONG.x, jhmm.sequence(LONG.x)):
        assert jhmm.path_log_prob(model, data, SHUFFLED.state) == expected
    data = jhmm.split(LONG.x, by=LONG.id)
    expected = jhmm.log_likelihood(model, jhmm.split(LONG.x, by=LONG.id, labels=LONG.state))
    assert_log_close(jhmm.path_log_prob(model, data, groups), expected)
    assert_log_close(jhmm.path_log_prob(model, data[::-1], groups), expected[::-1])
    with pytest.raises(ValueError, match=r"index of states\[0\] differs"):
        jhmm.path_log_prob(model, data, list(groups.values()))


def test_weights_are_matched_by_id():
    by_id = LONG.groupby("id").number.first()
    polars = pl.from_pandas(LONG).group_by("id").agg(pl.col("number").first())
    for weights in (by_id, by_id.to_dict(), by_id.to_frame(), by_id.reset_index(), polars, [3, 1, 4, 2]):
        assert jhmm.split(LONG.x, by=LONG.id, weights=weights).weights.tolist() == [3, 1, 4, 2]


def test_classes_and_their_priors_are_matched_by_id():
    table = LONG.assign(kind=np.where(LONG.id == "u3", "high", "low"))
    classes, priors = table.groupby("id").kind.first(), pd.Series({"low": 0.9, "high": 0.1})
    data = jhmm.split(table.x, by=table.id)
    classifier = jhmm.fit_classifier(KEY, emissions.Normal, data, classes, 1, class_priors=priors, num_restarts=1)
    assert classifier.fits.model.emission.means[:, 0].tolist() == pytest.approx(table.groupby("kind").x.mean().tolist())
    assert classifier.class_priors.tolist() == pytest.approx([0.1, 0.9])


@pytest.mark.parametrize("column", ["id", "number"])
def test_a_column_of_ids_or_labels_is_no_observation(column):
    table = LONG[[column, "x", "state"]]
    ids = table[column]
    expected = jhmm.split(LONG[["x"]], by=ids.to_numpy(), labels=LONG.state.to_numpy())
    for by in (column, ids, ids.values, ids.astype(str), list(ids.astype(str)), pd.factorize(ids)[0], SHUFFLED[column]):
        for labels in ("state", table.state, table.state.values, table.state.astype("category")):
            assert_same_data(jhmm.split(table, by=by, labels=labels), expected)
    for other in (pl.from_pandas(table), pa.table(table.reset_index(drop=True))):
        assert_same_data(jhmm.split(other, by=other[column], labels=other["state"]), expected)


def test_only_the_columns_that_serve_are_left_out():
    def observed(data):
        return (data if isinstance(data, jhmm.Sequence) else data[0]).steps.observations.names

    table, words = LONG[["x", "state"]], LONG[["x"]].assign(state=LONG.state.map({0: "dry", 1: "wet"}))
    assert observed(jhmm.sequence(table, labels=table.state.where(table.x > 1))) == ("x",)
    assert observed(jhmm.batch([table[:2], table[2:]], labels=[table.state[:2], table.state[2:]])) == ("x",)
    assert observed(jhmm.sequence(words, labels=words.state.map({"dry": 0, "wet": 1}))) == ("x",)
    assert observed(jhmm.sequence(table, labels=(table.x > 1).astype(int))) == ("x", "state")
    assert observed(jhmm.split(LONG[["x", "temp"]], by=LONG.temp // 2)) == ("x", "temp")
    assert observed(jhmm.split(LONG[["x", "temp"]], by=np.arange(8))) == ("x", "temp")
    named = jhmm.split(LONG, by="id", labels="state", covariates=["temp", "number"])
    assert observed(named) == ("x",) and named[0].steps.covariates.values.tolist() == [[0.5, 3], [2.5, 3]]


def test_columns_that_nothing_reads_are_ignored():
    model, data = gaussian_pair(), jhmm.split(LONG.x, by=LONG.id)
    table = LONG[["id", "x"]].assign(note=list("abcdefgh"), day=pd.date_range("2020", periods=8))
    wide = jhmm.split(table, by="id")
    assert_log_close(jhmm.log_likelihood(model, wide), jhmm.log_likelihood(model, data))
    assert_log_close(jax.jit(jhmm.log_likelihood)(model, wide), jhmm.log_likelihood(model, data))


def test_a_batch_can_be_indexed():
    model = gaussian_pair()
    data = jhmm.split(LONG[["id", "x", "state"]], by="id", labels="state", weights=[1, 2, 3, 4])
    totals = np.asarray(jhmm.log_likelihood(model, data))
    assert_log_close([jhmm.log_likelihood(model, each) for each in data], totals)
    assert_log_close(jhmm.log_likelihood(model, data[-1]), totals[-1])
    mask = LONG.groupby("id").number.first() % 2 == 0
    for chosen, numbers in (([3, 0], [3, 0]), (slice(1, 3), [1, 2]), (totals < 0, [0, 1, 2, 3]), (mask, [2, 3])):
        some = data[chosen]
        assert some.ids == tuple(data.ids[i] for i in numbers) and some.weights.tolist() == [i + 1 for i in numbers]
        assert_log_close(jhmm.log_likelihood(model, some), totals[numbers])
    assert jhmm.viterbi(model, data[[3, 0]]).states.to_rows().tolist() == list(LONG.state[LONG.id.isin(["u2", "u3"])])
    with pytest.raises(IndexError):
        data[4]


def test_every_library_gives_the_same_fit_and_the_same_rows():
    rng = np.random.default_rng(0)
    states = np.tile(np.repeat([0, 1], 15), 4)
    site = rng.choice(["a", "b", "c"], 120)
    frame = pd.DataFrame(
        {
            "id": np.repeat(["u3", "u1", "u4", "u2"], 30),
            "y": 10 * states + (site == "b") + rng.normal(size=120) / 2,
            "act": np.where(rng.random(120) < 0.1 + 0.8 * states, "run", "rest"),
            "site": site,
            "note": "unread",
        }
    ).assign(state=states)
    frame = frame.iloc[np.argsort(np.arange(120) % 30, kind="stable")]  # the sequences take turns
    shuffled, turned = frame.sample(frac=1, random_state=0), frame[frame.columns[::-1]].reset_index(drop=True)
    weights = frame.groupby("id").size() / 30 + [0, 1, 2, 3]
    forms = [jhmm.split(frame[["y", "act"]], by=shuffled.id, covariates=shuffled.site, weights=weights)] + [
        jhmm.split(table, by="id", covariates=["site"], weights=weights)
        for table in (frame, pl.from_pandas(turned), pa.table(turned))
    ]
    family = {"y": emissions.LinearRegression, "act": emissions.Categorical}
    fits = [jhmm.fit(KEY, family, data, 2, num_restarts=3) for data in forms]
    chex.assert_trees_all_equal(*(fit.model for fit in fits))
    for data in forms:
        assert jhmm.viterbi(fits[0].model, data).states.to_rows().tolist() == frame.state.tolist()
    assert fits[0].model.emission.parts["y"].columns == ("site[b]", "site[c]")
    assert fits[0].model.emission.parts["act"].symbols == ("rest", "run")
    text = jhmm.summary(fits[0])
    assert "emission.y.weights[1, site[b]]" in text and "emission.act.probs[0, run]" in text


DURATIONS = np.array([1, "NaT"], "timedelta64[s]")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (DURATIONS, r"/ np.timedelta64\(1, 's'\)"),
        (list(DURATIONS), "Divide durations"),
        (np.ma.array(DURATIONS), "Divide durations"),
        (pd.Series(DURATIONS), "Divide durations"),
        (pa.array(DURATIONS), "Divide durations"),
        (pl.DataFrame({"wait": DURATIONS.astype("timedelta64[ms]")}), "column 'wait'.*Divide durations"),
        ({"u1": [1.0, 2.0], "u2": [1.0]}, r"list\(data.values\(\)\)"),
        ({"u1": [1.0], "u2": [1.0]}, r"list\(data.values\(\)\)"),
        (pd.factorize(pd.Series(["a", None]))[0], r"step 1 is -1.*pd.factorize.*np.where"),
        (pd.DataFrame([[0, 1]], columns=pd.MultiIndex.from_product([["x"], ["a", "b"]])), "nested column names"),
        (pd.DataFrame([[0, 1]], columns=["a", "a"]), "same name"),
        (pl.LazyFrame({"a": [0]}), "collect"),
        (pd.Series([0, "1"]), "real numbers.*'1' at index 1"),
        ("ACGT", r"list\(text\)"),
    ],
)
def test_data_that_cannot_be_read(data, message):
    with pytest.raises(ValueError, match=message):
        jhmm.log_likelihood(categorical_pair(), data)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: jhmm.sequence(LONG.x, labels=LONG.state.reset_index(drop=True)),
            "index of labels.*label 70.*to_numpy",
        ),
        (lambda: jhmm.sequence(LONG.x.set_axis(LONG.id), labels=LONG.state.set_axis(SHUFFLED.id)), "labels repeat"),
        (lambda: jhmm.sequence({"a": SHUFFLED.x, "b": LONG.temp}), "order of the steps cannot be told"),
        (lambda: jhmm.split(np.zeros(8), by=LONG.id, labels=SHUFFLED.state), "indexes in by and labels differ"),
        (lambda: jhmm.split(LONG.x, by=LONG.id, weights=pd.Series([1, 2, 3, 4])), "no entry for the id 'u3'"),
        (lambda: jhmm.split(LONG.x, by=LONG.number, weights=pd.Series(np.ones(8))), "8 entries"),
        (lambda: jhmm.split(LONG.x, by=LONG.id, weights=LONG.set_index("id").temp), "several entries for one id"),
        (lambda: jhmm.split(LONG, by="who"), "by names the column 'who'"),
        (lambda: jhmm.split(LONG, by="id", covariates=["rain"]), "covariates names the column 'rain'"),
        (lambda: jhmm.split(LONG[["id", "x"]], by="id", covariates="x"), "no column left"),
        (lambda: jhmm.split(LONG, by="number", labels="id"), "'u1', but a label is the number of a state"),
        (lambda: jhmm.batch({"u1": [1.0, 2.0], "u2": [1.0]}), r"list\(data.values\(\)\)"),
        (lambda: jhmm.batch([LONG, LONG], [8, 8]), "list of tables"),
        (lambda: jhmm.sequence([LONG.iloc[0, 2:4], LONG.iloc[1, 3:1:-1]]), "list of tables or of their rows"),
        (lambda: jhmm.split(LONG.x, by=LONG.id)["u1"], r"batch.ids.index"),
        (lambda: jhmm.log_likelihood(NAMED, pd.DataFrame([[0, 10]], columns=["b", 0])), r"lacks the columns \['a'\]"),
        (lambda: jhmm.fit(KEY, emissions.Gaussian, LONG, 2), "column 'id'.*leave it out"),
    ],
)
def test_what_cannot_be_told_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_arrays_do_not_load_narwhals():
    code = (
        "import sys, numpy as np, jhmm; x = np.zeros(3); jhmm.HMM([1], [[1]], jhmm.emissions.Poisson([1]));"
        "jhmm.batch([x, [1, None]], labels=[x, (0, 0)], weights=[1, 2])[0];"
        "jhmm.split(x, by=list('aab'), covariates=x); print('narwhals' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "False\n"


def test_a_named_tuple_is_a_row_of_a_table():
    row = next(pd.DataFrame(SWAPPED).itertuples())
    assert_log_close(jhmm.filter_step(NAMED, jhmm.filter_start(NAMED), row)[1].log_likelihood, 2 * AT_THE_MEAN)


def test_a_constant_feature_is_not_taken_for_constant_labels():
    data = jhmm.sequence(pd.DataFrame(SWAPPED), labels=np.zeros(2, int))
    assert_log_close(jhmm.log_likelihood(NAMED, data), 4 * AT_THE_MEAN)
