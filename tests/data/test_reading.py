"""Data as people have them give the result of a clean array, or an error that names the place and the cause."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jhmm
from jhmm import emissions
from jhmm.engine.layout import plan_layout
from tests.models import BASE, KEY, STICKY, assert_log_close, categorical_pair, gaussian_pair

CLEAN = np.array([0.0, 1, 1, 0, 1])
GAPPY = np.array([0.0, 1, np.nan, 0, 1])
POISSON = jhmm.HMM([0.6, 0.4], STICKY, emissions.Poisson([1, 5]))
VECTOR = jhmm.HMM([0.6, 0.4], STICKY, emissions.DiagonalGaussian([[0, 5], [3, 1]], np.ones((2, 2))))
SCALAR_MODELS = [categorical_pair(), gaussian_pair(), POISSON]


def forms_of_clean():
    frozen = CLEAN.copy()
    frozen.flags.writeable = False
    yield from (CLEAN.astype(dtype) for dtype in ("int8", "uint8", "int64", "uint64", "float16", ">f8", bool, object))
    yield from (
        pd.Series(CLEAN, index=list("edcba")).astype(dtype) for dtype in ("Int64", "Float32", "boolean", "category")
    )
    yield from (CLEAN.tolist(), tuple(CLEAN), list(CLEAN), frozen, np.repeat(CLEAN, 2)[::2], np.ma.array(CLEAN))
    yield from (CLEAN[:, None], pd.DataFrame({"x": CLEAN}), jnp.asarray(CLEAN, jnp.bfloat16), list(jnp.asarray(CLEAN)))
    yield jhmm.sequence([*CLEAN, 99, np.inf], length=5)


def forms_of_gappy():
    yield np.ma.array([0, 1, -99, 0, 1], mask=np.isnan(GAPPY))
    yield from (pd.Series([0, 1, None, 0, 1]).astype(dtype) for dtype in ("Int64", "Float64", "boolean", "category"))
    yield pd.DataFrame({"x": pd.array([0, 1, None, 0, 1], "Int8")})
    yield from ([0, 1, None, 0, 1], [0, 1, pd.NA, 0, 1])
    yield jhmm.sequence([0, 1, -99, 0, 1], observed=~np.isnan(GAPPY))


@pytest.mark.parametrize("model", SCALAR_MODELS, ids=["symbols", "reals", "counts"])
def test_every_form_gives_the_result_of_a_clean_array(model):
    for clean, forms in ((CLEAN, forms_of_clean()), (GAPPY, forms_of_gappy())):
        expected = jhmm.log_likelihood(model, clean)
        for form in forms:
            assert jhmm.log_likelihood(model, form) == expected, form
            assert jhmm.log_likelihood(model, [form, clean]).tolist() == pytest.approx([float(expected)] * 2), form


def test_later_changes_to_an_array_do_not_reach_what_was_made_from_it():
    x, rates = np.zeros(64, np.float32), np.ones(64, np.float32)
    made = jhmm.sequence(x), jhmm.batch([x]), jhmm.stack([x]), emissions.Poisson(rates)
    before = jax.tree.map(np.array, made)
    x += 1
    rates += 1
    assert jax.tree.all(jax.tree.map(np.array_equal, before, made))


def test_one_feature_may_come_flat():
    model = gaussian_pair().replace(emission=emissions.Gaussian([[0], [3]], np.ones((2, 1, 1))))
    assert_log_close(jhmm.log_likelihood(model, CLEAN), jhmm.log_likelihood(gaussian_pair(), CLEAN))


def test_split_follows_the_rows_of_the_table():
    table = pd.DataFrame({"who": list("babcab"), "x": [3.0, 0, 3, 0, 0, 0], "known": [None, None, None, 1, None, None]})
    data = jhmm.split(table["x"], by=table["who"], labels=table["known"])
    assert data.ids == ("b", "a", "c")
    states = jax.jit(jhmm.viterbi)(gaussian_pair(), data).states
    assert [path.tolist() for path in states] == [[1, 1, 0], [0, 0], [1]]
    assert states.to_rows().tolist() == [1, 0, 1, 1, 0, 0]
    assert states.padded().tolist() == [[1, 1, 0], [0, 0, -1], [1, -1, -1]]
    assert states.mask.sum(1).tolist() == states.lengths.tolist() == [3, 2, 1]
    assert jhmm.viterbi(gaussian_pair(), jhmm.split(table["x"], lengths=[3, 2, 1])).states[-1].tolist() == [0]


def test_batches_of_other_lengths_share_a_trace_and_keep_their_own_width():
    widths = []

    @jax.jit
    def decode(data):
        states = jhmm.viterbi(gaussian_pair(), data).states
        widths.append(states.padded().shape[1])
        return states

    for length in (3, 5):
        states = decode(jhmm.batch([np.full(length, 3.0), np.zeros(1)]))
        assert states.padded().tolist() == [[1] * length, [0] + [-1] * (length - 1)]
        assert [path.tolist() for path in states.to_list()] == [[1] * length, [0]]
    decode(jhmm.batch(np.zeros((2, 5)), [5, 1]))
    assert widths == [32, 5]


def test_a_ragged_list_may_be_traced():
    xs = [np.zeros(length) for length in (3, 40, 0, *[2] * 30)]
    assert_log_close(jax.jit(jhmm.log_likelihood)(gaussian_pair(), xs), jhmm.log_likelihood(gaussian_pair(), xs))


def test_named_columns_are_matched_by_name():
    frame = pd.DataFrame({"a": BASE, "b": BASE[::-1] * 3})
    model = jhmm.fit_em(VECTOR, frame).model
    expected, swapped = jhmm.log_likelihood(model, frame.to_numpy()), frame[["b", "a"]]
    assert jhmm.log_likelihood(model, swapped.assign(extra=1.0)) == expected
    assert_log_close(jhmm.log_likelihood(model, [swapped, frame]), [expected] * 2)
    assert np.array_equal(model.emission.log_prob(swapped), model.emission.log_prob(frame))
    with pytest.raises(ValueError, match=r"lacks the columns \['b'\]"):
        jhmm.log_likelihood(model, frame.rename(columns={"b": "c"}))


@pytest.mark.parametrize(
    "lengths",
    [[100] * 3000 + [100_000], [50] * 200 + [50_000], range(100, 400), [1_000_003], np.arange(12_000) % 37 + 1],
    ids=["one long", "mostly one", "varied", "single", "sentences"],
)
def test_lanes_hold_little_padding_and_no_overlap(lengths):
    lengths = np.array(lengths)
    layout = plan_layout(lengths, traced=False)
    order = np.argsort(layout.offsets)
    assert np.all(np.diff(layout.offsets[order], append=np.prod(layout.shape)) >= lengths[order])
    assert np.prod(layout.shape) <= 1.3 * lengths.sum()
    assert layout.shape[1] >= 32


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (categorical_pair(), [0, -1], "step 1 is -1.*negative"),
        (categorical_pair(), [0, 1.00000001], "step 1 is 1.00000001.*whole"),
        (categorical_pair(), [np.zeros(2), np.array([0, 1, 3])], "sequence 1, step 2 is 3.*alphabet"),
        (categorical_pair(), np.array([2**32 + 1]), "step 0 is 4294967297.*alphabet"),
        (categorical_pair(), jhmm.batch([[0], [0, 7]]), "sequence 1, step 1 is 7"),
        (categorical_pair(), jhmm.split([0, 0, 7], by=["a", "b", "a"]), r"row 2, sequence 0 \(id 'a'\), step 1 is 7"),
        (categorical_pair(), ["a", "b"], "real numbers.*'a'"),
        (categorical_pair(), jhmm.sequence([0, 1], labels=[0, 2]), "labels at step 1 is 2"),
        (POISSON, [1, -2], "step 1 is -2.*negative"),
        (POISSON, [1.5], "step 0 is 1.5.*whole"),
        (gaussian_pair(), [0, np.inf], "step 1 is inf"),
        (gaussian_pair(), [0, 1e300], "step 1.*too large for float32"),
        (gaussian_pair(), BASE + 1e10, "float32 cannot hold.*jax_enable_x64"),
        (gaussian_pair(), np.zeros((4, 9)), r"shape \(4, 9\).*jhmm.batch"),
        (gaussian_pair(), np.zeros((1, 9)), "transposed"),
        (gaussian_pair(), [[0, 1], [2, 3]], "ambiguous.*np.array.*jhmm.batch"),
        (gaussian_pair(), 1.0, "single value"),
        (gaussian_pair(), {"a": [1.0]}, "data is a dict"),
        (gaussian_pair(), pd.Series(pd.date_range("2020", periods=2)), "real numbers"),
        (gaussian_pair(), np.array([1j]), "real numbers"),
        (VECTOR, np.array([[0, 0], [0, -np.inf]]), "step 1, feature 1 is -inf"),
        (VECTOR, np.zeros((2, 9)), "2 features.*transposed"),
        (VECTOR, np.zeros((4, 9, 2)), "jhmm.batch"),
        (VECTOR, jhmm.batch(np.zeros((4, 9, 3))), "2 features"),
        (VECTOR, [np.zeros((4, 2)), np.zeros((4, 3))], "sequence 1 has shape"),
        (VECTOR, pd.DataFrame({"a": [1.0], "name": ["x"]}), "column 'name'"),
    ],
)
def test_bad_observations(model, data, message):
    with pytest.raises(ValueError, match=message):
        jhmm.log_likelihood(model, data)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jhmm.split(CLEAN, lengths=[2, 2]), "add up to 4.*5 rows"),
        (lambda: jhmm.split(CLEAN, by=[1, 1, np.nan, 2, 2]), "missing.*row 2"),
        (lambda: jhmm.split(CLEAN, by=pd.array([1, 1, 1, None, 2], "Int64")), "missing.*row 3"),
        (lambda: jhmm.split(CLEAN), "exactly one"),
        (lambda: jhmm.batch(np.zeros((2, 3)), lengths=[3, 4]), "sequence 1 is 4"),
        (lambda: jhmm.batch(np.zeros((2, 3)), lengths=[3]), "one length for each"),
        (lambda: jhmm.stack([BASE, BASE + 1e10]), "sequence 1.*float32 cannot hold"),
        (lambda: jhmm.fit(KEY, emissions.Gaussian, BASE * 1e-19, 2), "variance that float32 cannot hold"),
        (lambda: jhmm.num_parameters(jax.tree.map(lambda leaf: leaf[None], POISSON)), "several models"),
        (lambda: jhmm.fit_classifier(KEY, emissions.Normal, [CLEAN], {0: "a"}, 1), "flat list"),
        (lambda: jhmm.batch([]), "no data"),
        (lambda: jhmm.batch(CLEAN), "list of sequences"),
        (lambda: jhmm.batch([CLEAN], weights=[-1]), "weights at sequence 0 is -1"),
        (lambda: jhmm.batch([CLEAN], labels=[[0, 1]]), "labels has shape"),
        (lambda: jhmm.sequence(CLEAN, labels=[0, 0.5, 0, 0, 0]), "step 1 is 0.5"),
        (lambda: jhmm.sequence(CLEAN, observed=[True]), "observed has shape"),
        (lambda: jhmm.sequence({"a": [1, 2], "b": [1]}), "one entry a step"),
        (lambda: jhmm.fit(KEY, emissions.Normal, [], 2), "no data"),
        (lambda: jhmm.fit(KEY, emissions.Normal, [np.nan] * 5, 2), "no data"),
        (lambda: jhmm.fit_em(gaussian_pair(), []), "no data"),
        (lambda: jhmm.fit(KEY, emissions.Normal, GAPPY, 5), r"more states \(5\) than observations \(4\)"),
        (lambda: jhmm.fit(KEY, emissions.Gaussian, np.zeros((3, 50)), 2), "more features.*transposed.*jhmm.batch"),
        (lambda: jhmm.fit(KEY, emissions.Normal, CLEAN, 2, num_symbols=2), "no option 'num_symbols'"),
        (lambda: jhmm.fit(KEY, emissions.Normal, CLEAN, 0), "num_states is 0"),
        (lambda: jhmm.fit(KEY, "gaussian", CLEAN, 2), "family is 'gaussian'"),
        (lambda: jhmm.fit(KEY, emissions.Categorical, [0, 10**9], 2), "Number them from 0"),
        (lambda: jax.jit(lambda x: jhmm.fit(KEY, emissions.Categorical, x, 2))(CLEAN), "num_symbols="),
        (lambda: jhmm.fit_em(gaussian_pair(), CLEAN, freeze="emission.mean"), "'emission.mean'.*emission.means"),
        (lambda: jhmm.fit_em(gaussian_pair(), CLEAN, prior=-1), "must not be negative"),
        (lambda: jhmm.fit_em(gaussian_pair(), CLEAN, prior={"emission": 1}), "NormalInverseGamma"),
        (lambda: jhmm.fit_em(gaussian_pair(), CLEAN, prior={"transitions": 1}), "keys among"),
        (lambda: jhmm.fit_supervised(emissions.Normal, CLEAN), "needs labels"),
        (lambda: jhmm.fit_supervised(emissions.Normal, jhmm.sequence([1, 2], labels=[0, -1])), "step 1 is -1"),
        (lambda: jhmm.path_log_prob(gaussian_pair(), CLEAN, [0, 1]), "has 2 steps"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_columns_that_a_model_does_not_read_change_nothing():
    frame = pd.DataFrame({"a": GAPPY, "b": 3 * GAPPY + CLEAN[::-1]})
    model = VECTOR.replace(emission=VECTOR.emission.replace(features=["a", "b"]))
    expected = jhmm.anomaly_score(model, frame)
    assert_log_close(jhmm.anomaly_score(model, [frame.assign(who="x"), frame.assign(c=np.inf)]), [expected] * 2)
    assert_log_close(jhmm.anomaly_score(model, jhmm.batch([frame.assign(c=1.0)])), [expected])
    step = jhmm.filter_step(model, jhmm.filter_start(model), frame[["b", "a"]].assign(who="x").iloc[0])[1]
    assert_log_close(step.log_likelihood, jhmm.log_likelihood(model, frame[:1]))
    assert jhmm.em_step(VECTOR, frame)[0].emission.features == ("a", "b")


def test_concrete_padding_with_a_traced_length():
    def total(length):
        return jhmm.log_likelihood(
            categorical_pair(), jhmm.sequence([0, 2, 1, -1], length=length, labels=[-1] * 3 + [-100])
        )

    assert_log_close(jax.jit(total)(3), -3.885478)
    assert np.isnan(jax.jit(total)(4))
