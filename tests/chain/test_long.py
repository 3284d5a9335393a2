"""Long sequences are cut into lanes. The answers must not show it, even for chains that never forget."""

import jax
import numpy as np
import pytest

import jhmm
from jhmm.chain.semirings import LINEAR, MAX
from jhmm.engine import filtering, strategy
from tests import reference
from tests.models import KEY, assert_log_close, assert_probs_close, simulate, unit

LENGTH, NUM_DRAWS = 20_000, 200
THIRD = np.full(3, 1 / 3)
MIXING = [[0.9, 0.1, 0], [0, 0.9, 0.1], [0.1, 0, 0.9]]
MODELS = {
    "mixing": (THIRD, MIXING, (0, 2, 4)),
    "slow to forget": (THIRD, 0.9997 * np.eye(3) + 1e-4, (0, 0.2, 0.4)),
    "identity": (THIRD, np.eye(3), (0, 0.01, 0.02)),
    "left to right": ([1, 0, 0], [[0.9998, 0.0002, 0], [0, 0.9998, 0.0002], [0, 0, 1]], (0, 1, 0)),
    "periodic": ([0.5, 0.3, 0.2], np.roll(np.eye(3), 1, 1), (0, 0.01, 0.02)),
    "absorbing": (THIRD, [[0.9, 0.1, 0], [0, 0.9, 0.1], [0, 0, 1]], (0, 2, 4)),
    "unreachable twin": ([0.5, 0.5, 0], [[0.9, 0.1, 0], [0.1, 0.9, 0], [0.1, 0.1, 0.8]], (0, 2, 2)),
}


def make(name):
    initial, matrix, means = MODELS[name]
    model = jhmm.HMM(initial, matrix, unit(*means))
    return model, simulate(np.random.default_rng(0), model, LENGTH, gaps=0.05)[0]


def check(model, xs):
    data = jhmm.batch(xs)
    assert data.packed.joined
    smoothed, best, counts = jhmm.smooth(model, data), jhmm.viterbi(model, data), 0
    for i, x in enumerate(xs):
        chain = reference.chain_of(model, x)
        expected = reference.solve(*chain)
        counts += expected.counts
        assert_log_close(smoothed.log_likelihood[i], expected.log_likelihood, rtol=1e-6)
        assert_probs_close(smoothed.marginals[i], expected.marginals)
        assert not np.asarray(smoothed.marginals[i])[:, ~expected.marginals.any(0)].any()
        assert_log_close(best.log_prob[i], expected.best, rtol=1e-6)
        assert reference.path_weight(*chain, best.states[i]) == pytest.approx(expected.best, abs=2e-3)
    assert_log_close(smoothed.transition_counts, counts, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("name", MODELS)
def test_one_long_sequence(name):
    model, x = make(name)
    check(model, [x])


def test_evidence_at_the_very_end_reaches_the_start():
    x = np.full(LENGTH, np.nan)
    x[-1] = 2
    check(jhmm.HMM(THIRD, np.eye(3), unit(0, 2, 4)), [x])


def test_a_state_that_is_lost_across_a_join_comes_back():
    x = np.zeros(LENGTH)
    x[500:1000] = 1.5
    check(jhmm.HMM([1, 0, 0], [[0.999, 0.001, 0], [0, 1, 0], [0, 0, 1]], unit(0, 1.5, 9)), [x])


@pytest.mark.parametrize("name", ["mixing", "left to right"])
def test_one_long_sequence_among_short_ones(name):
    model, x = make(name)
    check(model, [x[:700], x, *np.split(x[:600], 60)])


@pytest.mark.parametrize("name", ["mixing", "absorbing", "unreachable twin"])
def test_chains_that_forget_stay_on_the_fast_path(name):
    model, x = make(name)
    for semiring in (LINEAR, MAX):
        assert proved(semiring, model, jhmm.batch([x]).packed)


@jax.jit(static_argnums=0)
def proved(semiring, model, packed):
    return filtering.run_filter(semiring, model.chain(packed.inputs), packed, "nothing").proved


@pytest.mark.parametrize("name", ["mixing", "periodic"])
def test_filter_gradient_and_draws(name):
    model, x = make(name)
    expected = reference.solve(*reference.chain_of(model, x))
    assert_probs_close(jhmm.forward(model, x).filtered, np.exp(expected.log_filtered))
    pull = np.nansum(expected.marginals * (x[:, None] - reference.f64(model.emission.means)), 0)
    assert_log_close(jax.grad(jhmm.log_likelihood)(model, x).emission.means, pull, atol=0.02)
    paths = np.asarray(jhmm.sample_posterior(KEY, model, x, NUM_DRAWS))
    assert np.isfinite(reference.path_weight(*reference.chain_of(model, x), paths[:, 0]))
    # At every step, each state is drawn as often as its marginal says: a right sampler fails once in 1,000 keys.
    visits = np.stack([(paths == state).sum(1) for state in range(3)], 1)
    low, high = reference.stats.binom.interval(1 - 1e-3 / visits.size, NUM_DRAWS, expected.marginals.clip(0, 1))
    assert ((low <= visits) & (visits <= high)).all()
    moves = np.array([np.bincount(3 * path[:-1] + path[1:], minlength=9) for path in paths.T])
    assert (abs(moves.mean(0) - expected.counts.ravel()) <= 4 * moves.std(0) / NUM_DRAWS**0.5 + 1e-3).all()


@pytest.mark.parametrize("name", ["mixing", "identity"])
def test_recomputing_from_checkpoints_changes_nothing(name, monkeypatch):
    monkeypatch.setattr(strategy, "MAX_KEPT", 0)
    model, x = make(name)
    check(model, [x[:-3], x[3:]])  # a shape that nothing has compiled with the usual limit


@pytest.mark.parametrize("function", [jhmm.em_step, jax.grad(jhmm.log_likelihood)], ids=["EM step", "gradient"])
def test_a_hundred_million_symbols_need_little_memory(function):
    model = jhmm.HMM(np.full(4, 0.25), np.eye(4), jhmm.emissions.Categorical(np.eye(4)))
    compiled = jax.jit(function).lower(model, jax.ShapeDtypeStruct((10**8,), np.int8)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1.5e9
