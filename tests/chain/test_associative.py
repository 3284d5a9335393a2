"""The strategies of a GPU, forced on any back end: they give the same answers, and nothing long is serial."""

import jax
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params

import jhmm
from jhmm import chain, transitions
from jhmm.engine import calls, layout, strategy
from tests import reference
from tests.models import KEY, assert_log_close, assert_probs_close, gaussian_pair, misfit, random_model, unit


@pytest.fixture(autouse=True, scope="module")
def _as_on_a_gpu():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "on_cpu", lambda: False)
        calls.kept.cache_clear()
        yield
    calls.kept.cache_clear()


def check(model, xs):
    data = jhmm.batch(xs)
    smoothed, best, counts = jhmm.smooth(model, data), jhmm.viterbi(model, data), 0
    for i, x in enumerate(xs):
        weights = reference.chain_of(model, x)
        expected = reference.solve(*weights)
        counts += expected.counts
        assert_log_close(smoothed.log_likelihood[i], expected.log_likelihood)
        assert_probs_close(smoothed.marginals[i], expected.marginals)
        assert_log_close(best.log_prob[i], expected.best)
        assert reference.path_weight(*weights, best.states[i]) == pytest.approx(expected.best, rel=1e-6)
    assert_log_close(smoothed.transition_counts, counts, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("structure", ["Dense", "Banded"])
def test_sequences_that_share_lanes(structure):
    rng = np.random.default_rng(0)
    for harsh in (False, True, True, True):
        model = random_model(rng, structure=structure, harsh=harsh)
        check(model, [misfit(rng, model, length) for length in (150, 1, 7, *[20] * 20)])


def test_a_state_that_cannot_be_reached_costs_no_precision_however_well_it_fits(fresh_programs, monkeypatch):
    monkeypatch.setattr(strategy, "MOST_TRANSFERRED", 9 * 1024)  # so that it takes several blocks
    model = jhmm.HMM([0.5, 0.5, 0], [[0.999, 0.001, 0], [0.001, 0.999, 0], [0, 0, 1]], unit(-8, 8, 0))
    check(model, [np.random.default_rng(0).normal(scale=0.005, size=3000).astype(np.float32)])


def test_many_states_are_cut_into_short_pieces():
    rng = np.random.default_rng(0)
    model = random_model(rng, size=9)
    xs = [misfit(rng, model, 2000)]
    assert jhmm.batch(xs).packed.shape[0] <= 256
    check(model, xs)


def test_a_flawed_sequence_leaves_the_others_in_its_lane_alone():
    model = jhmm.HMM([1, 0], np.eye(2), jhmm.emissions.Categorical([[0.5, 0.5, 0], [0, 0, 1]]))
    lengths = np.array([150, 1, 7, *[20] * 20])
    xs = [np.zeros(length) for length in lengths]
    xs[3][5] = xs[8][0] = 2
    expected = np.where(np.isin(np.arange(len(xs)), (3, 8)), -np.inf, lengths * np.log(0.5))
    assert_log_close(jhmm.log_likelihood(model, xs), expected)


def test_varying_moves_beta_and_derivatives():
    rng = np.random.default_rng(0)
    weights = [3 * rng.normal(size=shape).astype(np.float32) for shape in ((3,), (20, 3, 3), (21, 3))]
    expected, beta = reference.solve(*map(reference.f64, weights)), chain.backward(*weights)
    log_beta = beta.log_beta + np.cumsum(beta.log_normalizers[::-1])[::-1, None]
    assert_log_close(log_beta, expected.log_beta, atol=1e-4)
    assert_probs_close(jax.jit(jax.grad(chain.log_partition, 2))(*weights), expected.marginals)

    change = rng.normal(size=(21, 3))
    ends = [reference.solve(*map(reference.f64, weights[:2]), weights[2] + h * change).marginals for h in (1e-5, -1e-5)]
    slope = jax.jit(jax.grad(lambda scores: (chain.smooth(*weights[:2], scores).marginals * change).sum()))(weights[2])
    assert_probs_close(slope, (ends[0] - ends[1]) / 2e-5)


def test_draws_are_those_of_the_steps_in_turn(fresh_programs, monkeypatch):
    def draws():
        fresh_programs()
        drawn = jhmm.sample(KEY, gaussian_pair(), 64)
        return drawn.states, jhmm.sample_posterior(KEY, gaussian_pair(), drawn.observations, 3)

    at_once = draws()
    monkeypatch.setattr(strategy, "WORK_OF_A_STEP", 0)
    for ours, theirs in zip(at_once, draws(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize(("platform", "size"), [("cuda", 3), ("tpu", 3), ("cuda", 20)])
def test_it_lowers_with_full_precision_and_nothing_meant_for_a_cpu(platform, size):
    model = random_model(np.random.default_rng(0), "DiagonalGaussian", size=size)
    text = jax.export.export(jax.jit(jhmm.em_step), platforms=[platform])(
        model, np.zeros((16, 3), np.float32)
    ).mlir_module()
    assert 0 < text.count("stablehlo.dot_general") == text.count("precision = [HIGHEST, HIGHEST]")
    assert "callback" not in text and "inlineable" not in text


def depth(jaxpr, passes=2):
    """The most operations that wait for one another. A loop of unknown length is a join, which takes two passes."""
    ready = {}
    for equation in jaxpr.eqns:
        inner = max((depth(each) for each in jaxprs_in_params(equation.params)), default=1)
        trips = {"scan": equation.params.get("length"), "while": passes}.get(equation.primitive.name, 1)
        start = max((ready.get(id(value), 0) for value in equation.invars), default=0)
        ready |= dict.fromkeys(map(id, equation.outvars), start + trips * inner)
    return max(ready.values(), default=0)


@pytest.mark.parametrize(
    "query",
    [
        jhmm.em_step,
        jhmm.viterbi,
        jhmm.backward,
        lambda model, x: jhmm.sample(KEY, model, len(x)),
        jax.grad(lambda model, x: jhmm.smooth(model, x).marginals[0, 0]),
    ],
)
def test_depth_grows_with_the_logarithm_of_the_length(query):
    model = jhmm.HMM([1, 0, 0], transitions.Banded.left_to_right(3), unit(0, 1, 2))
    short, long = (depth(jax.make_jaxpr(query)(model, np.zeros(steps, np.float32)).jaxpr) for steps in (64, 4096))
    assert long < 2.2 * short
    assert long < 4096
