"""Tables, intervals for any function, and decoded rows."""

import copy
from html.parser import HTMLParser

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from scipy.special import expit

import jhmm
from jhmm import emissions, transitions
from tests.models import BASE, KEY, STICKY, unit

Z = 1.959964
ODD = "<b>$x$</b>\n"


def close(actual, expected, rtol=2e-3):
    np.testing.assert_allclose(actual, expected, rtol=rtol, equal_nan=False)


@pytest.fixture(scope="module")
def apart():
    """States so far apart that they are as good as seen, so that every estimate has a closed form."""
    states = np.repeat([0, 1, 0, 1, 0], [60, 2, 70, 1, 67])
    x = np.random.default_rng(0).normal(size=200) + 100 * states
    return jhmm.fit_em(jhmm.HMM([0.5, 0.5], STICKY, unit(0, 100)), x), x, states


def test_intervals_have_their_closed_forms_and_stay_in_range(apart):
    fit, x, states = apart
    first, second = x[states == 0], x[states == 1]

    def function(model):
        means, stays = model.emission.means, jhmm.dwell_times(model)
        return {
            "gap": means[1] - means[0] - 100,
            "stay": stays[1],
            "size": abs(means[0]),
            "first": model.initial[0],
            "jump": jnp.floor(100 * means[0]),
            "sum": model.transition.matrix[0].sum(),
            "huge": 1e25 * means[0],
        }

    value, error, lower, upper = jhmm.estimate(function, fit, x)
    gap = np.hypot(first.std() / len(first) ** 0.5, second.std() / len(second) ** 0.5)
    close([error["gap"], value["gap"] - lower["gap"], upper["gap"] - value["gap"]], [gap, Z * gap, Z * gap])
    # The second state is left twice and kept once. A stay is 1 plus the odds of staying.
    close([lower["stay"], upper["stay"]], 1 + 0.5 * np.exp(np.array([-Z, Z]) * 1.5**0.5), 5e-3)
    assert 0 <= lower["size"] < 0.01 < upper["size"]
    assert np.isnan([each[name] for each in (error, lower, upper) for name in ("first", "jump")]).all()
    assert (error["sum"], lower["sum"], upper["sum"]) == (0, value["sum"], value["sum"])
    close(error["huge"], 1e25 * first.std() / len(first) ** 0.5)


def test_a_function_is_read_afresh_and_many_results_are_taken_in_turns(apart):
    fit, x, _ = apart
    expected = jhmm.standard_errors(fit, x).emission.means[0]

    def scaled(model):
        return jnp.clip(factors, 0, 9) * model.emission.means[0]

    for factors in (2.0, 3.0, jnp.linspace(1, 2, 3000), jnp.linspace(2, 3, 3000)):
        found = jhmm.estimate(scaled, fit, x)
        close([found.standard_error, (found.upper - found.lower) / (2 * Z)], [factors * expected] * 2)


def test_frozen_and_tied_entries(apart):
    _, x, states = apart
    start = jhmm.HMM([1, 0], STICKY, unit(0, 100))
    fit = jhmm.fit_em(start, x, freeze="emission.means[0]", tie="emission.scales")
    found = jhmm.estimate(
        lambda m: jnp.stack([m.emission.means[0], *jnp.diff(m.emission.scales), m.initial[1]]), fit, x
    )
    assert not np.any(found)
    table = jhmm.parameter_table(fit, x)
    assert "initial[1]" not in table.index
    assert table.loc["emission.means[0]"].tolist() == [0, 0, 0, 0]
    scale = np.where(states, x - x[states == 1].mean(), x)
    scale = np.mean(scale**2) ** 0.5
    close(table.loc["emission.scales[1]"], [scale, scale / 20, *scale * np.exp(np.array([-Z, Z]) / 20)])


def test_a_fit_serves_in_place_of_its_model(apart):
    fit, x, states = apart
    assert jhmm.annotate(fit, x).state.tolist() == states.tolist()
    np.testing.assert_array_equal(jhmm.forecast(fit, x).mean, jhmm.forecast(fit.model, x).mean)
    np.testing.assert_array_equal(jhmm.dwell_times(fit), jhmm.dwell_times(fit.model))
    above, _ = jhmm.plot.series(fit, jhmm.sequence(x, times=np.arange(200) ** 2), axes=Figure().subplots(2))
    assert above.lines[0].get_xdata()[-1] == 199**2


def test_what_cannot_be_estimated_is_refused(apart):
    fit, x, _ = apart
    for arguments, cause in [
        ((fit, x, len), "function is a Fit"),
        ((lambda model: {"best": model.emission.means.argmax()}, fit, x), r"\['best'\] is of type int"),
        ((lambda model: np.diff(model.emission.means), fit, x), "write it with jax.numpy"),
        ((lambda model: None, fit, x), "must return numbers"),
        ((lambda model: np.zeros(40_000), fit, x), "limited to 32,768"),
        ((jhmm.dwell_times, fit, x, 95), "level is 95"),
    ]:
        with pytest.raises(ValueError, match=cause):
            jhmm.estimate(*arguments)


@pytest.mark.exhaustive
def test_intervals_cover_the_truth():
    truth = jhmm.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], emissions.Poisson([2, 7]))

    def function(model):
        rates, shares = model.emission.rates, model.transition.stationary()
        return jnp.stack([*jhmm.dwell_times(model), shares[0], rates[1] / rates[0], shares @ rates])

    def covers(key):
        x = jhmm.sample(key, truth, 500).observations
        found = jhmm.estimate(function, jhmm.fit_em(truth, x, freeze="initial"), x)
        return (found.lower < function(truth)) & (function(truth) < found.upper)

    shares = jax.jit(jax.vmap(covers))(jax.random.split(KEY, 1000)).mean(0)
    np.testing.assert_allclose(shares, 0.95, atol=0.021)  # three standard errors


class Cells(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_the_summary_uses_names_and_keeps_them_text():
    moves = transitions.Logistic(np.zeros((2, 2, 1)), [[0, -1], [-np.inf, 0]], columns=[ODD])
    channels = {
        "sky": emissions.Categorical([[0.5, 0.5], [0.1, 0.9]], symbols=["rain", "sun"]),
        "air": emissions.DiagonalGaussian(np.eye(2), np.ones((2, 2)), features=["wet", "warm"]),
    }
    text = jhmm.summary(jhmm.HMM([0.5, 0.5], moves, emissions.Independent(channels)))
    rows = [line.rsplit(maxsplit=1)[0] for line in text.splitlines() if "[" in line]
    weight = r"transition.weights[0, 1, <b>$x$</b>\n]"
    assert [row for row in rows if row.startswith("transition")] == [weight, "transition.intercepts[0, 1]"]
    assert {"emission.sky.probs[1, sun]", "emission.air.means[0, warm]"} <= set(rows)
    cells = Cells(copy.deepcopy(text)._repr_html_())
    assert set(rows) <= set(cells.texts)
    assert cells.tags == {"div", "p", "table", "tr", "th", "td"}


def test_annotate_follows_the_callers_rows():
    model, rng = jhmm.HMM([0.5, 0.5], STICKY, unit(0, 5)), np.random.default_rng(0)
    table = pd.DataFrame({"id": rng.choice(["b", "a"], 200), "x": BASE}, pd.Index(rng.permutation(200) * 2, name="row"))
    parts = [table.x[table.id == name] for name in table.id.unique()]
    states, marginals = jhmm.viterbi(model, parts).states, jhmm.smooth(model, parts).marginals
    expected = pd.concat(
        pd.DataFrame(
            {"state": np.array(z, int), "posterior_0": p[:, 0].tolist(), "posterior_1": p[:, 1].tolist()}, part.index
        )
        for part, z, p in zip(parts, states.to_list(), marginals.to_list(), strict=True)
    )
    in_order, data = expected.loc[table.index], jhmm.split(table, by="id")
    pd.testing.assert_frame_equal(jhmm.annotate(model, data), in_order)
    pd.testing.assert_frame_equal(jhmm.annotate(model, data[::-1]), in_order)
    plain = jhmm.annotate(model, jhmm.split(BASE, by=list(table.id)))
    pd.testing.assert_frame_equal(plain, in_order.reset_index(drop=True))
    listed = jhmm.annotate(model, parts)
    assert listed.index.names == ["sequence", "row"]
    pd.testing.assert_frame_equal(listed.loc[1], expected.loc[parts[1].index])
    assert jhmm.annotate(model, BASE).index.equals(pd.RangeIndex(200))

    in_polars = jhmm.annotate(model, jhmm.split(pl.DataFrame({"id": list(table.id), "x": BASE}), by="id"))
    assert isinstance(in_polars, pl.DataFrame)
    np.testing.assert_array_equal(in_polars, in_order)
    listed = jhmm.annotate(model, [pl.Series(part.to_numpy()) for part in parts])
    np.testing.assert_array_equal(listed, np.column_stack([np.repeat([0, 1], list(map(len, parts))), expected]))


def bands_of(ax, x):
    """Return the lowest and the highest point of each band at a position."""
    vertices = [each.get_paths()[0].vertices for each in ax.collections]
    return [(points[points[:, 0] == x, 1].min(), points[points[:, 0] == x, 1].max()) for points in vertices]


@pytest.mark.exhaustive
def test_effects_agree_with_logistic_regressions():
    """The states are as good as seen, so the moves out of each are a logistic regression."""
    import statsmodels.api as sm

    rng = np.random.default_rng(0)
    table = pd.DataFrame({ODD: rng.uniform(10, 20, 600), "site": rng.choice(["_a", "$b$"], 600, p=[0.3, 0.7])})
    states = (rng.random(600) < expit((table[ODD] - 15) / 3 + (table.site == "_a"))).to_numpy()
    design = np.column_stack([np.ones(600), table[ODD], table.site == "_a"])
    peers = [
        sm.GLM(1.0 * (states[1:] != k)[states[:-1] == k], design[1:][states[:-1] == k], sm.families.Binomial()).fit()
        for k in (0, 1)
    ]
    table.loc[0, ODD] = np.nan  # which no move reads
    data = jhmm.sequence(100 * states + rng.normal(size=600), covariates=table)
    moves = transitions.Logistic(np.zeros((2, 2, 2)), np.zeros((2, 2)), [ODD, "site"], {"site": ["$b$", "_a"]})
    fit = jhmm.fit_em(jhmm.HMM([0.5, 0.5], moves, unit(0, 100)), data)

    row = jhmm.parameter_table(fit, data).loc["transition.weights[0, 1, site[_a]]"]
    close(row, [peers[0].params[2], peers[0].bse[2], *peers[0].conf_int()[2]])

    ax = jhmm.plot.effects(fit, data, ODD, names=["_low", "$\\up$"], ax=Figure().subplots())
    ax.figure.draw_without_rendering()  # which fails on bad mathtext
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["_low → $\\up$", "$\\up$ → _low"]
    x = ax.lines[0].get_xdata()
    close(x[[0, -1]], [table[ODD].min(), table[ODD].max()])
    ends = [peer.get_prediction([1, x[0], 0]) for peer in peers]
    close([line.get_ydata()[0] for line in ax.lines], [each.predicted_mean[0] for each in ends])
    close(bands_of(ax, x[0]), [each.conf_int()[0] for each in ends])

    ax = jhmm.plot.effects(fit, data, "site", "shares", at={ODD: 12}, ax=Figure().subplots())
    assert [text.get_text() for text in ax.get_xticklabels()] == ["$b$", "_a"]
    up, down = (peer.predict([[1, 12, 0], [1, 12, 1]]) for peer in peers)
    close(ax.lines[1].get_ydata(), up / (up + down))
    for arguments, options, cause in [
        (["rain"], {}, "reads only the covariates"),
        (["site", "emission"], {}, r"acts only on \['transitions', 'shares'\]"),
        ([ODD], {"at": {"site": "c"}}, "knows only"),
        (["site"], {"at": {ODD: [1, 2, 3]}}, "3 values"),
    ]:
        with pytest.raises(ValueError, match=cause):
            jhmm.plot.effects(fit, data, *arguments, **options)
