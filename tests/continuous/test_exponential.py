"""exp(Q t) in float32, entry by entry."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import logsumexp

import jhmm
from jhmm.chain.exponential import Generator, exponential, log_exponential
from jhmm.transitions import Continuous
from tests.reference import f64, over_time

RATES = {
    "mild": [[0, 0.3, 0.1, 0], [0.2, 0, 0.5, 0.1], [0, 0.7, 0, 0.2], [0.4, 0, 0, 0]],
    "stiff": [[0, 1e3, 0, 0], [2e3, 0, 1e-3, 0], [0, 0, 0, 2e-3], [1e-3, 0, 0, 0]],
    "chain": np.eye(4, k=1) + np.eye(4, k=-1) / 100,
}


@pytest.mark.parametrize("name", RATES)
def test_small_entries_are_as_accurate_as_large_ones(name):
    rates = f64(np.float32(RATES[name]))
    stays = 1 / rates.sum(1)
    elapsed = np.float32(np.geomspace(1e-4 * stays.min(), 1e3 * stays.max(), 16))
    expected = np.stack([over_time(rates, each) for each in f64(elapsed)])
    assert expected.min() < 1e-9
    np.testing.assert_allclose(Continuous(rates).matrix_over(elapsed), expected, rtol=1e-5)
    one_each = jax.jit(exponential)(Generator(jnp.repeat(rates[..., None], 16, -1)), elapsed)
    np.testing.assert_allclose(np.moveaxis(one_each, -1, 0), expected, rtol=1e-5)


def test_entries_and_slopes_beyond_the_range_of_floats():
    """From 0 to 1 to 2, at the rates a and b, state 1 has the probability a (exp(-a t) - exp(-b t)) / (b - a)."""
    a, b, elapsed = 1.0, 30.0, np.array([1e-4, 1, 50, 1e3])

    def logs(a):
        rates = jnp.zeros((3, 3, 1)).at[0, 1].set(a).at[1, 2].set(b)
        return log_exponential(Generator(rates), jnp.asarray(elapsed))[:2, :2]

    found, slopes = jax.jit(lambda a: (logs(a), jax.jacrev(lambda a: logs(a)[0, 1])(a)))(a)
    passing = logsumexp([-a * elapsed, -b * elapsed], 0, b=[[1], [-1]]) + np.log(a / (b - a))
    np.testing.assert_allclose(found, [[-a * elapsed, passing], [-np.inf * elapsed, -b * elapsed]], 1e-5, 3e-7)
    np.testing.assert_allclose(slopes, 1 / a + 1 / (b - a) + elapsed / np.expm1((a - b) * elapsed), 1e-4, 1e-5)


def test_a_stay_of_a_thousand_means_has_a_likelihood():
    model = jhmm.HMM([1, 0], Continuous([[0, 2], [0, 0]], exact=[1]), jhmm.emissions.Categorical(np.eye(2)))
    data = jhmm.sequence([0, 0, 1], times=[0, 500, 750])
    assert jhmm.log_likelihood(model, data) == pytest.approx(np.log(2) - 1500, rel=1e-5)


def test_shapes_of_matrix_over():
    rates, weights = f64(RATES["mild"]), np.linspace(-1, 1, 16).reshape(4, 4, 1)
    moves = Continuous(rates - np.diag(rates.sum(1)), weights, "dose")
    np.testing.assert_allclose(moves.generator, rates - np.diag(rates.sum(1)), rtol=1e-6)
    np.testing.assert_allclose(moves.matrix_over(0), np.eye(4), atol=0)
    expected = [over_time(rates * np.exp(weights[..., 0] * dose), elapsed) for dose, elapsed in ((0.5, 2), (-1, 3))]
    np.testing.assert_allclose(moves.matrix_over([2, 3], {"dose": [0.5, -1]}), expected, rtol=1e-5)
    model = jhmm.HMM([1, 0, 0, 0], moves, jhmm.emissions.Poisson([1, 2, 3, 4]))
    np.testing.assert_allclose(jhmm.dwell_times(model, [2]), 1 / (rates * np.exp(2 * weights[..., 0])).sum(1), 1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0.9, 0.1], [0.2, 0.8]],), "row 0, column 0 is 0.9, but the diagonal must be 0"),
        (([[0, -1], [1, 0]],), "row 0, column 1 is -1, but must not be negative"),
        (([[0, 1, 1], [1, 0, 1]],), "must be square"),
        (([[0, 1], [1, 0]], None, None, [1]), "row 1, column 0 is 1, but a state in exact is never left"),
        (([[0, 1], [0, 0]], None, None, [2]), "exact holds 2"),
        (([[0, 1], [0, 0]], None, ["age"]), "there are no weights"),
        (([[0, 1], [0, 0]], np.zeros((3, 3, 1))), "K must agree"),
    ],
)
def test_bad_parameters_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        Continuous(*arguments)
