"""Reading times, and the queries that take them."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jhmm
from jhmm.data.times import between, to_times
from jhmm.transitions import Continuous
from tests import reference
from tests.models import KEY, assert_log_close, unit
from tests.reference import over_time

RATES = np.array([[0, 0.6, 0.1], [0.3, 0, 4.0], [0, 0, 0]])
MODEL = jhmm.HMM([0.7, 0.3, 0], Continuous(RATES, exact=[2]), unit(0, 2, 4))
DOSED = MODEL.replace(transition=Continuous(RATES, np.full((3, 3, 1), 0.5), "dose"))
X, TIMES = np.array([0.1, 1.5, 0.4, 3.9]), np.array([0, 0.25, 1.5, 1.75])


def weights_at_end(x, times):
    """Return the joint density of the observations and the last state."""
    scores = np.exp(reference.scores(MODEL.emission, x))
    alpha = reference.f64(MODEL.initial) * scores[0]
    for elapsed, own in zip(np.diff(times), scores[1:], strict=True):
        alpha = alpha @ over_time(RATES, elapsed, [2]) * own
    return alpha


EXPECTED = np.log(weights_at_end(X, TIMES).sum())


def test_differences_are_those_of_float64():
    rng = np.random.default_rng(0)
    earlier = np.round(rng.normal(size=4000) * 10.0 ** rng.integers(0, 12, 4000), 3)
    later = earlier + np.maximum(abs(earlier), 1) * 10.0 ** rng.uniform(-15, 1, 4000)
    found = jax.jit(between)(to_times(earlier, "times"), to_times(later, "times"))
    np.testing.assert_allclose(found, later - earlier, rtol=2e-7)


def test_every_form_of_data_keeps_gaps_far_from_zero():
    times = TIMES + 1.7e9
    table = pd.DataFrame({"id": [5, 7] * 4, "x": np.repeat(X, 2), "when": np.repeat(times, 2)})
    both = jhmm.split(table, by="id", times="when")
    forms = [
        jhmm.sequence(X, times=times),
        jhmm.sequence(pd.Series(X), times=pd.Series(times)[::-1]),
        jhmm.sequence([*X, 0], times=[*times, np.nan], length=4),
        both[1],
        both,
        both[[1, 0]],
        jhmm.split(table, by=table.id, times=table.when),
        jhmm.batch([X, X], times=[times, TIMES]),
    ]
    for data in forms:
        assert_log_close(jhmm.log_likelihood(MODEL, data).mean(), EXPECTED)

    @jax.jit
    def traced(stacked, times, lengths):
        padded = jhmm.batch(np.tile([*X, 0], (2, 1)), lengths, times=times)
        return jax.vmap(jhmm.log_likelihood, (None, 0))(MODEL, stacked), jhmm.log_likelihood(MODEL, padded)

    stacked = jhmm.stack([forms[0], jhmm.sequence(X[:2], times=times[:2])])
    mapped, padded = traced(stacked, np.array([[*TIMES, 0], [0, 1, 1, 2, 3]]), np.array([4, 4]))
    assert_log_close(mapped, [EXPECTED, np.log(weights_at_end(X[:2], TIMES[:2]).sum())])
    np.testing.assert_allclose(padded, [EXPECTED, np.nan], rtol=1e-5)


def test_forecasts_and_streams_go_on_from_the_last_time():
    times = TIMES + 1.7e9
    last = weights_at_end(X[:3], TIMES[:3])
    expected = np.array([last / last.sum() @ over_time(RATES, elapsed) for elapsed in (0.125, 2)])
    ahead = jhmm.forecast(MODEL, jhmm.sequence(X[:3], times=times[:3]), times=times[2] + np.array([0.125, 2]))
    np.testing.assert_allclose(ahead.marginals, expected, rtol=1e-5)
    np.testing.assert_allclose(ahead.mean, expected @ [0, 2, 4], rtol=1e-5)
    both = jhmm.split(np.tile(X[:3], 2), by=[*"aaabbb"], times=[*times[:3], *TIMES[:3]])
    each = jhmm.forecast(MODEL, both, times={"b": [3.5], "a": [times[2] + 0.125]})
    np.testing.assert_allclose(each.marginals[:, 0], expected, rtol=1e-5)

    state = jhmm.filter_start(MODEL)
    for x, time in zip(X, times, strict=True):
        state, _ = jhmm.filter_step(MODEL, state, x, time=time)
    assert_log_close(state.log_likelihood, EXPECTED)
    with pytest.raises(ValueError, match=r"step 0 of this part is 1700000001\.75, but must be later"):
        jhmm.filter_step(MODEL, state, 0.0, time=times[-1])


def test_samples_enter_an_exact_state_at_its_own_time():
    drawn = jax.vmap(lambda key: jhmm.sample(key, MODEL, times=TIMES))(jax.random.split(KEY, 4000))
    dead, times = np.asarray(drawn.states) == 2, np.asarray(drawn.times)

    def dead_by(time):
        return (reference.f64(MODEL.initial) @ over_time(RATES, time))[2]

    np.testing.assert_allclose(dead.mean(0), list(map(dead_by, TIMES)), atol=0.025)
    np.testing.assert_array_equal(times[~dead], np.broadcast_to(TIMES, dead.shape)[~dead])
    deaths = times[np.arange(4000), dead.argmax(1)][dead[:, -1]]
    assert stats.kstest(deaths, np.vectorize(lambda time: dead_by(time) / dead_by(TIMES[-1]))).pvalue > 0.01


def test_only_a_last_step_may_lack_its_covariates():
    data = jhmm.sequence(X, times=TIMES, covariates={"dose": [0, 0, 0, np.nan]})
    plain = MODEL.replace(transition=Continuous(RATES))
    assert_log_close(jhmm.log_likelihood(DOSED, data), jhmm.log_likelihood(plain, data))
    with pytest.raises(ValueError, match="gap at the step before the first step ahead"):
        jhmm.forecast(DOSED, data, times=[2], covariates={"dose": [0]})
    with pytest.raises(ValueError, match="covariates at step 0, column 'dose' is nan"):
        jhmm.log_likelihood(DOSED, jhmm.sequence(X, times=TIMES, covariates={"dose": [np.nan, 0, 0, 0]}))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jhmm.sequence(X, times=[0, 1, 1, 2]), "times at step 2 is 1, but must be later than .* 1"),
        (lambda: jhmm.sequence(X, times=[0, 1, np.nan, 2]), "times at step 2 is nan"),
        (lambda: jhmm.sequence(X, times=[0, 1]), r"times has shape \(2,\)"),
        (lambda: jhmm.sequence(X, times=np.arange(4).astype("datetime64[D]")), "count from a start in some unit"),
        (lambda: jhmm.split(X, by=[*"abab"], times=[0, 3, 1, 2]), r"row 3, sequence 1 \(id 'b'\), step 1 is 2"),
        (lambda: jhmm.batch([X, X], times=[TIMES, None]), "sequence 1 has no times"),
        (lambda: jhmm.log_likelihood(MODEL, X), "transition is Continuous, so it needs the time of each step"),
        (lambda: jax.jit(jhmm.smooth)(MODEL, jhmm.batch([X])), "pass them with times="),
        (lambda: jhmm.sample(KEY, MODEL, 3), "pass them with times="),
        (lambda: jhmm.fit(KEY, jhmm.emissions.Normal, X, 2, transition=Continuous), "pass them with times="),
        (lambda: jhmm.forecast(MODEL, jhmm.sequence(X, times=TIMES), 2), "pass them with times="),
        (lambda: jhmm.forecast(MODEL, jhmm.sequence(X, times=TIMES), times=[1]), "first step ahead is 1, but"),
        (lambda: jhmm.HSMM(MODEL.initial, MODEL.transition, np.ones((3, 1)), MODEL.emission), "cannot be Continuous"),
    ],
)
def test_bad_times_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
