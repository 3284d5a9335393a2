import functools

import jax
import numpy as np
import pytest

import jhmm
from tests import reference
from tests.models import assert_log_close, assert_probs_close, left_to_right, misfit, random_model


def cases():
    rng = np.random.default_rng(0)
    yield left_to_right(40), np.array([0, 40] + [0] * 18, float)  # the state that matters is e^-800 behind
    for harsh in (False, True):
        model = random_model(rng, size=2, harsh=harsh)
        yield model, misfit(rng, model, 20)


def fixed_lag(model, x, lag):
    return [reference.solve(*reference.chain_of(model, x[: t + lag + 1])).marginals[t] for t in range(len(x))]


@pytest.mark.parametrize(("model", "x"), list(cases()))
def test_parts_and_single_steps_give_the_one_pass_result(model, x):
    expected = reference.solve(*reference.chain_of(model, x))
    state, parts = jhmm.filter_start(model, lag=3), []
    for part in np.split(x, [2, 2, 3, 11]):
        state, update = jhmm.filter_update(model, state, part)
        parts.append(update)
    joined = jax.tree.map(lambda *leaves: np.hstack([leaf.T for leaf in leaves]).T, *parts)
    last, steps = jax.lax.scan(functools.partial(jhmm.filter_step, model), jhmm.filter_start(model, lag=3), x)
    for end, result in ((state, joined), (last, steps)):
        assert_log_close(end.log_likelihood, expected.log_likelihood)
        assert_probs_close(result.filtered, np.exp(expected.log_filtered))
        assert_probs_close(result.predicted, expected.predicted)
        assert_probs_close(result.lagged[3:], fixed_lag(model, x, 3)[:-3])
        assert not result.lagged[:3].any()


@pytest.mark.parametrize(("model", "x"), list(cases()))
def test_fixed_lag_smoothing_stays_within_each_sequence(model, x):
    result = jhmm.fixed_lag_marginals(model, [x, x[:2]], 3)
    assert_probs_close(result[0], fixed_lag(model, x, 3))
    assert_probs_close(result[1], fixed_lag(model, x[:2], 3))


def test_a_filter_refuses_many_sequences():
    model = left_to_right(1)
    with pytest.raises(ValueError, match="follows one sequence"):
        jhmm.filter_update(model, jhmm.filter_start(model), [np.zeros(2), np.zeros(2)])
