import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from scipy import stats

import jhmm
from jhmm import emissions, plot
from tests import zoo
from tests.models import BASE, BASE_STATES, STICKY, unit

matplotlib.use("Agg")

MODEL = jhmm.HMM([0.5, 0.5], STICKY, unit(0, 5))
NAMES = ["_calm", r"$\oops$ & $5"]


def panels(*count):
    return Figure(dpi=30).subplots(*count)


def legend_of(ax):
    ax.figure.draw_without_rendering()  # which fails on bad mathtext
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_series():
    days, axes = pd.date_range("2020-01-01", periods=200, name=NAMES[1]), panels(2)
    assert plot.series(MODEL, pd.Series(BASE, days, name=NAMES[1]), names=NAMES, axes=axes) is axes
    assert legend_of(axes[0]) == NAMES
    path = np.asarray(jhmm.viterbi(MODEL, BASE).states)
    for state, line in enumerate(axes[0].lines[1:]):
        np.testing.assert_array_equal(line.get_xdata(), days[path == state])
        np.testing.assert_allclose(line.get_ydata(), BASE[path == state], rtol=1e-6)
    band = axes[1].collections[0].get_paths()[0]
    inside = band.contains_points([(day, 0.5) for day in matplotlib.dates.date2num(days[1:-1])])
    np.testing.assert_array_equal(inside, jhmm.smooth(MODEL, BASE).marginals[1:-1, 0] > 0.5)


def test_choices_are_checked_and_axes_made():
    from matplotlib import pyplot

    pyplot.close("all")  # the manual's code leaves figures open
    many = jhmm.split(BASE, by=np.repeat(["a", "b"], 100))
    above, _ = plot.series(MODEL, many, sequence="b")
    np.testing.assert_allclose(above.lines[0].get_ydata(), BASE[100:], rtol=1e-6)
    pyplot.close(above.figure)
    for data, options, cause in [
        (many, {}, "sequence="),
        (BASE, {"names": ["one"]}, "each of the 2 states"),
        (BASE, {"feature": "y"}, "feature is 'y'"),
        (BASE, {"chain": 1}, "chain is 1"),
        (BASE, {"time": [1, 2]}, "200 steps"),
        (BASE, {"axes": panels()}, "pair"),
    ]:
        with pytest.raises(ValueError, match=cause):
            plot.series(MODEL, data, **options)
    assert not pyplot.get_fignums()


def test_densities_are_weighted_marginals():
    family = emissions.Gaussian([[0, 0], [5, 9]], [[[1, 0.5], [0.5, 4]]] * 2, features=["a", "b"])
    frame = pd.DataFrame({"b": 1.8 * BASE, "a": BASE})[:150]
    ax = plot.densities(MODEL.replace(emission=family), frame, feature="b", names=NAMES, ax=panels())
    assert legend_of(ax) == [*NAMES, "All"]
    grid, heights = ax.lines[1].get_data()
    np.testing.assert_allclose(heights, BASE_STATES[:150].mean() * stats.norm.pdf(grid, 9, 2), atol=2e-3)
    assert sum(bar.get_height() * bar.get_width() for bar in ax.patches) == pytest.approx(1)


def test_densities_average_over_covariates():
    rng = np.random.default_rng(0)
    covariates = 3 * rng.normal(size=3000)
    data = jhmm.sequence(covariates + 4 * rng.normal(size=3000), covariates=covariates)
    ax = plot.densities(jhmm.Mixture([1], emissions.LinearRegression([[1]], [0], [4])), data, ax=panels())
    grid, heights = ax.lines[0].get_data()
    np.testing.assert_allclose(heights, stats.norm.pdf(grid, 0, 5), atol=3e-3)


def test_a_channel_of_coupled_chains():
    model = zoo.CASES["coupled"].model
    x = (BASE, 8 * BASE_STATES)
    assert len(legend_of(plot.series(model, x, feature=1, chain=1, axes=panels(2))[0])) == 3
    grid, heights = plot.densities(model, x, feature=1, ax=panels()).lines[-1].get_data()
    shares = np.mean(jhmm.smooth(model, x).marginals[1], 0)
    np.testing.assert_allclose(heights, stats.poisson.pmf(grid[:, None], [1, 8, 25]) @ np.asarray(shares), atol=1e-5)


def test_transition_matrices():
    ax = plot.transition_matrix(MODEL, names=NAMES, ax=panels())
    ax.figure.draw_without_rendering()
    assert [text.get_text() for text in ax.texts] == ["0.90", "0.10", "0.20", "0.80"]
    assert [text.get_text() for text in ax.get_yticklabels()] == NAMES
    shapes = {"covariates": (2, 2), "order 2": (4, 2), "HSMM": (3, 3), "clusters": (2, 2), "coupled": (6, 2)}
    for name, shape in (shapes | {"factorial": (2, 2), "network": (4, 2)}).items():
        drawn = plot.transition_matrix(zoo.CASES[name].model, covariates=[0.5], ax=panels()).images[0].get_array()
        assert drawn.shape == shape
        np.testing.assert_allclose(drawn.sum(1), 1, rtol=1e-5)
    chain = jhmm.MarkovChain.from_matrix([1, 0], STICKY)
    np.testing.assert_allclose(plot.transition_matrix(chain, ax=panels()).images[0].get_array(), STICKY, rtol=1e-6)
    with pytest.raises(ValueError, match="no matrix"):
        plot.transition_matrix(zoo.CASES["experts"].model)


def test_curves():
    fit = jhmm.Fit(MODEL, -3.0, np.array([-9, -4, -3, np.nan]), 2, 0)
    assert plot.training_curve(fit, ax=panels()).lines[0].get_ydata().tolist() == [-9, -4, -3]
    ax = plot.selection_scores(jhmm.Selection(2, (3, 1, 2), np.array([np.inf, 9, 5]), fit), ax=panels())
    assert legend_of(ax) == ["Chosen", "Failed"]
    np.testing.assert_array_equal(ax.lines[0].get_xydata(), [[1, 9], [2, 5], [3, np.nan]])
    assert [line.get_xdata().tolist() for line in ax.lines[1:]] == [[2], [3]]


def test_residuals():
    from statsmodels.tsa.stattools import acf

    left, right = plot.residuals({name: np.append(BASE, np.nan) for name in NAMES}, max_lag=5, axes=panels(1, 2))
    assert sorted(legend_of(left)) == sorted(NAMES)
    expected = np.stack([stats.norm.ppf((np.arange(200) + 0.5) / 200), np.sort(BASE)], 1)
    np.testing.assert_allclose(left.lines[0].get_xydata(), expected)
    np.testing.assert_allclose(right.lines[0].get_ydata(), acf(BASE, nlags=5)[1:])

    apart = jhmm.Ragged(np.array([1.0, 1, -1, -1]), np.array([0, 2]), np.array([2, 2]), None, 2)
    assert plot.residuals(apart, max_lag=2, axes=panels(1, 2))[1].lines[0].get_ydata().tolist() == [0.5, 0]
