"""Published fits: earthquakes and geyser (Zucchini et al.), federal funds (Stata), ice cream (Eisner)."""

import jax
import numpy as np
import pandas as pd
import pytest

import jhmm
from examples.earthquakes import COUNTS
from jhmm import emissions
from tests.models import KEY, assert_probs_close


@pytest.mark.parametrize(
    ("rates", "totals", "after_one"),
    [
        ([10, 30], [413.27542, 343.76023, 343.13618], [13.742, 24.169]),
        ([10, 20, 30], [342.90781, 332.12143, 330.63689], [11.699, 19.030, 29.741]),
    ],
)
def test_earthquakes_step_by_step_to_every_digit(rates, totals, after_one, float64):
    size = len(rates)
    model = jhmm.HMM(np.full(size, 1 / size), 0.1 + (1 - 0.1 * size) * np.eye(size), emissions.Poisson(rates))
    assert_probs_close(-jhmm.fit_em(model, COUNTS, max_steps=2).history, totals, atol=5e-6)
    assert_probs_close(jhmm.em_step(model, COUNTS)[0].emission.rates, after_one, atol=5e-4)


def test_earthquakes_from_twenty_keys():
    for seed in range(20):
        fit = jhmm.fit(jax.random.key(seed), emissions.Poisson, COUNTS, num_states=3)
        assert fit.converged
        assert_probs_close(fit.log_likelihood, -328.52748, atol=1e-3)
        assert_probs_close(fit.model.emission.rates, [13.13374, 19.71312, 29.70964], atol=0.01)
    matrix = [[0.9393, 0.0321, 0.0286], [0.0404, 0.9064, 0.0532], [0, 0.1903, 0.8097]]
    assert_probs_close(fit.model.transition.matrix, matrix, atol=1e-3)
    assert_probs_close([jhmm.aic(fit.model, COUNTS), jhmm.bic(fit.model, COUNTS)], [679.055, 708.4561], atol=2e-3)


def test_earthquakes_with_two_and_four_states():
    assert_probs_close(jhmm.fit(KEY, emissions.Poisson, COUNTS, 2).log_likelihood, -341.87870, atol=1e-3)
    assert jhmm.fit(KEY, emissions.Poisson, COUNTS, 4).log_likelihood > -326.675  # the published local optimum


def test_bic_picks_three_stationary_states_for_the_earthquakes():
    chosen = jhmm.select(KEY, emissions.Poisson, COUNTS, [2, 3, 4], "bic", initial=jhmm.Stationary())
    assert chosen.num_states == 3
    assert_probs_close(chosen.scores[:2], [703.3278, 700.976], atol=2e-3)
    assert_probs_close(chosen.fit.log_likelihood, -329.46028, atol=1e-3)
    assert_probs_close(chosen.fit.model.initial_probs, [0.4436, 0.4045, 0.1519], atol=2e-3)
    two = jhmm.fit(KEY, emissions.Poisson, COUNTS, 2, initial=jhmm.Stationary())
    assert_probs_close(two.log_likelihood, -342.31827, atol=1e-3)


@pytest.fixture
def geyser(data_dir):
    return pd.read_csv(data_dir / "geyser" / "geyser.csv")


@pytest.mark.parametrize(
    ("size", "initial", "expected"),
    [(2, None, 1092.3995), (3, None, 1050.3262), (2, jhmm.Stationary(), 1092.794), (3, jhmm.Stationary(), 1051.138)],
)
def test_geyser_waiting_times(geyser, size, initial, expected):
    fit = jhmm.fit(KEY, emissions.Normal, geyser["waiting"], size, initial=initial)
    assert_probs_close(-fit.log_likelihood, expected, atol=2e-3)


@pytest.mark.parametrize("size", [3, 4])
@pytest.mark.exhaustive
def test_geyser_durations_prefer_a_start_that_did_not_collapse(geyser, size):
    fits = [jhmm.fit(jax.random.key(seed), emissions.Normal, geyser["duration"], size) for seed in range(5)]
    for fit in fits:
        assert (fit.status is jhmm.Status.COLLAPSED) == (fit.model.emission.scales.min() < 0.01), fit
    assert sum(bool(fit.converged) for fit in fits) >= 4


def test_federal_funds_with_a_tied_variance(data_dir):
    rate = pd.read_csv(data_dir / "markov_switching" / "fedfunds.csv")["fedfunds"]
    fit = jhmm.fit(KEY, emissions.Normal, rate, 2, tied=True, initial=jhmm.Stationary())
    assert_probs_close(fit.log_likelihood, -508.63592, atol=1e-3)
    assert_probs_close(fit.model.emission.means, [3.70877, 9.556793], atol=5e-3)
    assert_probs_close(fit.model.emission.scales, 2.107562, atol=1e-3)
    assert jhmm.num_parameters(fit.model) == 5


def test_ice_cream_through_an_absorbing_state(data_dir):
    x = [*pd.read_csv(data_dir / "worked_examples" / "ice_cream.csv")["ice_creams"] - 1, 3]
    emission = emissions.Categorical([[0.7, 0.2, 0.1, 0], [0.1, 0.2, 0.7, 0], [0, 0, 0, 1]])
    model = jhmm.HMM([0.5, 0.5, 0], [[0.8, 0.1, 0.1], [0.1, 0.8, 0.1], [0, 0, 1]], emission)
    assert np.exp(jhmm.log_likelihood(model, x)) == pytest.approx(9.12756e-19, rel=1e-4, abs=0)
    once = jhmm.em_step(model.replace(initial=[0.3, 0.7, 0]), x)[0]
    assert_probs_close(once.initial[:2], [0.0597, 0.9403])
    assert_probs_close(once.transition.matrix[:2, :2], [[0.8797, 0.1049], [0.0921, 0.8658]])
    for _ in range(10):
        model = jhmm.em_step(model, x)[0]
    assert_probs_close(model.transition.matrix[:2], [[0.9337, 0.0663, 0], [0.0718, 0.865, 0.0632]])
    assert_probs_close(model.emission.probs[:2, :3], [[0.6407, 0.1481, 0.2112], [0.00015, 0.5341, 0.4657]])
