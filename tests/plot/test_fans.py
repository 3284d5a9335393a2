import matplotlib
import numpy as np
import pandas as pd
import pytest

import jhmm
from jhmm import emissions, plot
from tests.inference.test_forecasts import COUNTS, LAGGED, PAST
from tests.plot.test_pictures import NAMES, legend_of, panels


def edges_of(band, position):
    vertices = band.get_paths()[0].vertices
    return np.unique(vertices[np.isclose(vertices[:, 0], position, rtol=0), 1])


@pytest.mark.parametrize("frequency", ["ME", "QS", "B", "h"])
def test_the_bands_are_quantiles_at_the_dates_that_follow(frequency):
    dates = pd.date_range("2020-01-01", periods=36, freq=frequency, name=NAMES[1])
    ax = plot.forecast(LAGGED, pd.Series(PAST, dates[:6], name=NAMES[1]), 30, levels=(0.8, 0.98), ax=panels())
    assert legend_of(ax) == ["Median", "80%", "98%"]
    expected = jhmm.forecast(LAGGED, PAST, 30).quantile([0.01, 0.1, 0.5, 0.9, 0.99])[..., 0]
    np.testing.assert_array_equal(ax.lines[1].get_xdata(), dates[5:])
    np.testing.assert_allclose(ax.lines[1].get_ydata(), [PAST[-1], *expected[2]], rtol=1e-5)
    found = np.concatenate([edges_of(band, matplotlib.dates.date2num(dates[8])) for band in ax.collections])
    np.testing.assert_allclose(found, expected[np.array([0, 4, 1, 3]), 2], rtol=1e-5)


def test_counts_of_one_sequence_among_many():
    x = np.array([1, 3, 14, 12, 8, 13])
    many = jhmm.split(np.r_[np.zeros(6), x], by=np.repeat(["a", "b"], 6))
    ax = plot.forecast(COUNTS, many, 12, sequence="b", time=range(1990, 2002, 2), history=4, line="mean", ax=panels())
    assert ax.lines[0].get_xydata().tolist() == [[1994, 14], [1996, 12], [1998, 8], [2000, 13]]
    assert ax.lines[1].get_xdata()[:4].tolist() == [2001, 2003, 2003, 2005]
    np.testing.assert_allclose(ax.lines[1].get_ydata()[::2], jhmm.forecast(COUNTS, x, 12).mean, rtol=1e-5)
    text = COUNTS.replace(emission=emissions.Categorical(np.eye(2), "ab"))
    for model, data, options, cause in [
        (COUNTS, many, {}, "sequence="),
        (COUNTS, x, {"levels": 95}, "between 0 and 1"),
        (COUNTS, x, {"time": list("abcdef")}, "each step ahead too"),
        (text, ["a"], {}, "are text"),
    ]:
        with pytest.raises(ValueError, match=cause):
            plot.forecast(model, data, 12 if model is COUNTS else 1, **options)
