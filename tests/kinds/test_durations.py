"""Explicit durations, and chains of higher order. Their queries are in the suite over every model."""

import numpy as np
import pytest

import jhmm
from jhmm import durations, emissions, transitions
from tests import reference
from tests.models import KEY, assert_log_close, assert_probs_close, unit

FLIP = [[0, 1], [1, 0]]


def test_a_last_stay_counts_as_far_as_it_went():
    """Of four stays in state 0, one ends after 1 step, one is cut after 2, and two end after 2 and 3."""
    paths = [[0, 1], [0, 0], [0, 0, 1], [0, 0, 0, 1]]
    fit = jhmm.fit_supervised(emissions.Poisson, jhmm.batch(paths, labels=paths), longest=3)
    assert_probs_close(fit.model.durations[0], [1 / 4, 3 / 8, 3 / 8])


@pytest.mark.parametrize("options", [{}, {"durations": durations.Poisson}], ids=["table", "Poisson"])
def test_durations_are_recovered(options):
    """Some 300 stays a state miss their true distribution by 0.03 to 0.1, so the fit is held to the stays drawn."""
    truth = jhmm.HSMM([1, 0], FLIP, durations.Poisson([3, 8], 20), unit(0, 2))
    drawn = jhmm.sample(KEY, truth, 4000)
    states, x = np.asarray(drawn.states), np.asarray(drawn.observations)
    changes = np.flatnonzero(np.diff(states))
    stays = [np.diff(changes, prepend=-1)[states[changes] == state] - 1 for state in (0, 1)]
    expected = [
        reference.stats.poisson.pmf(np.arange(20), own.mean()) if options else np.bincount(own, minlength=20) / len(own)
        for own in stays
    ]
    blurred, plain = (
        jhmm.fit(KEY, emissions.Normal, data, 2, longest=20, num_restarts=2, tol=1e-6, **options)
        for data in (x, x + 10 * states)
    )
    assert_probs_close(plain.model.duration_probs, expected, atol=0.001 if options else 0.004)  # one unfinished stay
    # Where the states overlap, the stays are hidden, but the fit must be at least as likely as their shares are.
    assert blurred.log_likelihood > jhmm.log_likelihood(truth.replace(durations=jhmm.normalize(expected)), x)
    assert jhmm.num_parameters(blurred.model) == 1 + 4 + (2 if options else 38)


def test_a_stay_far_in_the_tail_does_not_underflow():
    model = jhmm.HSMM([1, 0], FLIP, durations.Poisson([1, 1], 100), emissions.Categorical(np.eye(2)))
    assert_log_close(jhmm.log_likelihood(model, [0] * 80 + [1]), reference.stats.poisson.logpmf(79, 1))


def test_a_second_order_chain_is_recovered_from_a_stationary_start():
    probs = np.array([[[0.1, 0.9], [0.3, 0.7]], [[0.9, 0.1], [0.8, 0.2]]])
    truth = jhmm.HMM(jhmm.Stationary(), transitions.HigherOrder(probs), unit(0, 3))
    pairs = reference.stationary(np.einsum("ijk,jl->ijlk", probs, np.eye(2)).reshape(4, 4))
    assert_probs_close(truth.initial_probs, pairs.reshape(2, 2).sum(0))
    x = jhmm.sample(KEY, truth, 4000).observations
    fit = jhmm.fit(
        KEY, emissions.Normal, x, 2, initial=jhmm.Stationary(), transition=transitions.HigherOrder, num_restarts=2
    )
    assert_probs_close(fit.model.transition.probs, probs, atol=0.04)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: jhmm.HSMM([1, 0], [[0, 1], [0.1, 0.9]], np.eye(2), unit(0, 1)), "diagonal of transition at index 1"),
        (lambda: jhmm.HSMM([1, 0], FLIP, [[1], [1], [1]], unit(0, 1)), "durations has 3"),
        (lambda: jhmm.HSMM(jhmm.Stationary(), FLIP, np.eye(2), unit(0, 1)), "no Stationary"),
        (lambda: jhmm.fit(KEY, emissions.Normal, [1, 2, 3], 2, durations=durations.Poisson), "longest is None"),
        (lambda: transitions.HigherOrder(np.full((2, 3, 2), 0.5)), "k \\+ 1 axes"),
        (lambda: jhmm.HMM([1, 0], transitions.HigherOrder(FLIP, emission_order=2), unit(0, 1)), "2 states has 4"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(ValueError, match=message):
        build()
