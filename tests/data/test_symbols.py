"""Text and categorical observations are symbols, which a model remembers and gives back."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import jhmm
from jhmm import emissions
from tests.models import KEY, assert_log_close, categorical_pair


def named(symbols):
    model = categorical_pair()
    return model.replace(emission=model.emission.replace(symbols=symbols))


WEATHER, DICE = named(["sun", "fog", "rain"]), named([6, 1, 2])
TOTALS = [-3.885478, -1.203973]  # of the symbols 0, 2, 1 and of 2 alone


def test_every_form_of_text_gives_the_result_of_its_numbers():
    words = ["rain", None, "sun", "rain"]  # which lacks a symbol
    expected = jhmm.log_likelihood(categorical_pair(), [2, np.nan, 0, 2])
    forms = [words, tuple(words), np.array(words), ["rain", np.nan, "sun", "rain"], [2, np.nan, 0, 2]]
    forms += [np.ma.array(["rain", "?", "sun", "rain"], mask=[0, 1, 0, 0]), pd.DataFrame({"sky": words})]
    forms += [pd.Series(words, dtype=dtype) for dtype in (object, "string", "category")]
    forms += [pd.Categorical(words, ["snow", "sun", "rain"]), pa.array(words), pa.array(words).dictionary_encode()]
    forms += [pl.Series(words, dtype=dtype) for dtype in (pl.String, pl.Categorical, pl.Enum(["sun", "hail", "rain"]))]
    forms += [jhmm.sequence(["rain", "?", "sun", "rain"], observed=[1, 0, 1, 1])]
    for form in forms:
        assert jhmm.log_likelihood(WEATHER, form) == expected, form


@pytest.mark.parametrize("model", [WEATHER, DICE], ids=["text", "numbers"])
def test_sequences_with_different_symbols_under_transforms(model):
    first, second, third = model.emission.symbols
    sequences = [pd.Series([first, third, second]), pd.Series([third])]
    for each in (sequences, [column.astype("category") for column in sequences]):
        assert_log_close(jhmm.log_likelihood(model, each), TOTALS)
        assert_log_close(jhmm.log_likelihood(model, jhmm.batch(each)), TOTALS)
        assert_log_close(jhmm.log_likelihood(model, jhmm.batch(each)[1]), TOTALS[1])
        assert_log_close(jax.jit(jhmm.log_likelihood)(model, jhmm.batch(each)), TOTALS)
    assert_log_close(jax.vmap(jhmm.log_likelihood, (None, 0))(model, jhmm.stack(sequences)), TOTALS)
    state = jhmm.filter_start(model)
    for symbol in sequences[0]:
        state = jhmm.filter_step(model, state, symbol)[0]
    assert_log_close(state.log_likelihood, TOTALS[0])


def test_sharded_text():
    data = jhmm.shard([np.array(["sun", "rain", "fog"]), np.array(["rain"])] * 2, jax.make_mesh((4,), ("data",)))
    assert_log_close(jhmm.e_step(WEATHER, data).log_likelihood, 2 * sum(TOTALS))


def test_an_unseen_symbol_is_named_or_gives_nan():
    data = jhmm.batch([["sun", "hail", "fog"], ["rain"]])
    with pytest.raises(ValueError, match=r"sequence 0, step 1 is 'hail'.*'sun', 'fog', 'rain'.*symbols="):
        jhmm.log_likelihood(WEATHER, data)
    totals = jax.jit(jhmm.log_likelihood)(WEATHER, data)
    assert np.isnan(totals[0])
    assert_log_close(totals[1], TOTALS[1])
    with pytest.raises(ValueError, match="step 0 is 0, but the model knows only 6, 1, 2"):
        jhmm.log_likelihood(DICE, [0])


@pytest.mark.parametrize("model", [WEATHER, DICE], ids=["text", "numbers"])
def test_samples_hold_the_symbols(model):
    numbers = jhmm.sample(KEY, categorical_pair(), 4).observations
    drawn = jhmm.sample(KEY, model, 4).observations
    assert drawn.tolist() == [model.emission.symbols[number] for number in numbers]
    for x in (drawn, jax.jit(jhmm.sample, static_argnums=2)(KEY, model, 4).observations):
        assert jhmm.log_likelihood(model, x) == jhmm.log_likelihood(categorical_pair(), numbers)


def test_symbols_in_channels_and_mixtures(tmp_path):
    table = pd.DataFrame({"sky": ["sun", "rain", "sun", "fog"], "n": [1, 2, 0, 1]})
    family = {"sky": emissions.Mixture.spec(emissions.Categorical, 2), "n": emissions.Poisson}
    model = jhmm.initialize(KEY, family, table, 2)
    jhmm.save(tmp_path / "model.npz", model)
    model = jhmm.load(tmp_path / "model.npz")
    sky = model.emission.parts["sky"]
    assert sky.components.symbols == ("fog", "rain", "sun")
    probs = (np.asarray(sky.weights)[..., None] * np.asarray(sky.components.probs).reshape(2, 2, 3)).sum(1)
    assert_log_close(model.emission.log_prob({"sky": ["sun", "rain"], "n": [None] * 2}), np.log(probs.T[[2, 1]]))
    assert set(jhmm.sample(KEY, model, 4).observations["sky"]) <= set(table.sky)


def test_the_alphabet_of_a_fit():
    def alphabet(x, **options):
        emission = emissions.Categorical.template(jhmm.sequence(x).steps, 1, **options)
        return emission.symbols, emission.num_symbols

    assert alphabet(["b", "a", None]) == (("a", "b"), 2)
    assert alphabet(["b", "a"], symbols=["b", "c", "a"]) == (("b", "c", "a"), 3)
    assert alphabet(pd.Categorical(["b"], ["b", "a"])) == (("b", "a"), 2)
    assert alphabet(pd.Categorical([30, 10])) == ((10, 30), 2)
    assert alphabet(pd.Categorical([0], [0, 1])) == (None, 2)
    assert alphabet(pd.Categorical([1, 2]), num_symbols=4) == (None, 4)
    assert alphabet(pd.cut(pd.Series([1, 3]), [0, 2, 4])) == (("(0, 2]", "(2, 4]"), 2)
    with pytest.raises(ValueError, match="symbols="):
        alphabet(["a"], num_symbols=2)
    with pytest.raises(ValueError, match="different strings or numbers"):
        named(["a", "a", "b"])


def test_a_markov_chain_of_text(tmp_path):
    jhmm.save(tmp_path / "chain.npz", jhmm.fit_markov_chain([np.array(list("abab")), np.array(list("bcba"))]))
    chain = jhmm.load(tmp_path / "chain.npz")
    assert chain.symbols == chain.to_hmm().emission.symbols == ("a", "b", "c")
    assert chain.probs_after(["c", "b"]).tolist() == pytest.approx([2 / 3, 0, 1 / 3])
    assert_log_close(jhmm.log_likelihood(chain, list("bc")), np.log(1 / 2 * 1 / 3))
    assert "P(c | b)" in jhmm.summary(chain)
    assert set(jhmm.sample(KEY, chain, 4).observations) <= set("abc")


def test_the_bootstrap_keeps_the_order_of_numeric_symbols():
    rolls = pd.Series(pd.Categorical([2] * 80 + [1] * 15 + [3] * 5, categories=[2, 1, 3]))
    model = jhmm.HMM([1], [[1]], emissions.Categorical([[0.8, 0.15, 0.05]], symbols=[2, 1, 3]))
    fits = jhmm.bootstrap(KEY, model, rolls, 20)
    np.testing.assert_allclose(np.mean(fits.model.emission.probs, 0), [[0.8, 0.15, 0.05]], atol=0.03)
