"""Programs stay few, and how they are built never shows in a result."""

import gc

import chex
import jax
import numpy as np
import pytest
from jax import lax

import jhmm
from jhmm import emissions
from jhmm.chain.semirings import LINEAR
from jhmm.engine import compiler, loops, strategy
from jhmm.learning.starts import read_blueprint
from tests.compilations import compilations
from tests.models import BASE, KEY, gaussian_pair


def test_a_fit_and_its_summary_compile_few_programs_and_each_once(fresh_programs):
    x = BASE[:190]
    with compilations() as names:
        jhmm.summary(jhmm.fit(KEY, emissions.Autoregression, x, 2), x)
    assert len(names) == len(set(names)) <= 7, names
    with compilations() as names:
        jhmm.summary(jhmm.fit(KEY, emissions.Autoregression, x[:-9], 2), x[:-9])
    assert not names


def test_native_loops_change_nothing(fresh_programs, monkeypatch):
    def results():
        fresh_programs()
        return [query(gaussian_pair(), BASE) for query in (jhmm.smooth, jhmm.viterbi, jhmm.em_step)]

    native = results()
    monkeypatch.setattr(strategy, "MOST_NATIVE_STATES", 0)
    chex.assert_trees_all_close(results(), native, rtol=1e-5, atol=1e-6)


def test_native_code_survives_an_unused_argument_and_a_large_result():
    x = np.ones((512, 512), np.float32)
    np.testing.assert_array_equal(jax.jit(compiler.native(lambda used, unused: used + 1))(x, x), 2)


def test_a_long_fit_goes_on_in_an_optimised_build(fresh_programs, monkeypatch):
    def history():
        fresh_programs()
        with compilations() as names:
            return jhmm.fit_em(gaussian_pair(), BASE, max_steps=12, tol=-np.inf).history, names.count("jit(loop)")

    quick, count = history()
    monkeypatch.setattr(loops, "FEWEST_QUICK_STEPS", 1)
    monkeypatch.setattr(loops, "effort_for", lambda *args: compiler.effort_for(*args)._replace(break_even=5))
    mixed, more = history()
    assert (count, more) == (1, 2)
    np.testing.assert_allclose(mixed, quick, rtol=1e-6)


@pytest.mark.parametrize(("size", "loop"), [(4, strategy.Loop.NATIVE), (40, strategy.Loop.IN_PLACE)])
@pytest.mark.parametrize("options", [{"longest": 3}, {"num_clusters": 2}, None])
def test_a_large_matrix_inside_a_structure_is_left_to_the_library(size, loop, options):
    sizes = size if options else (size, 2)
    blueprint, batch = read_blueprint(emissions.Normal, jhmm.batch([BASE] * 200), sizes, options or {})
    assert strategy.choose(LINEAR, blueprint.model.chain(batch.packed.inputs), batch.packed).loop is loop


class Looping(emissions.Density):
    centres: jax.Array = emissions.parameter("location")

    def logpdf(self, x):
        total = lax.scan(lambda total, _: (total + (x - self.centres) ** 2, None), 0 * x, length=100_000)[0]
        return -total / 200_000


def test_a_loop_in_a_users_family_is_not_unrolled():
    assert Looping([1.0]).log_prob([3.0])[0, 0] == pytest.approx(-2)


def test_the_garbage_collector_is_left_as_it_was(fresh_programs):
    jhmm.log_likelihood(gaussian_pair(), BASE)
    assert gc.isenabled()
    gc.disable()
    try:
        jhmm.viterbi(gaussian_pair(), BASE)
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_a_fit_can_be_debugged_without_jit():
    with jax.disable_jit():
        fit = jhmm.fit_em(jhmm.HMM([1], [[1]], emissions.Poisson([1])), [2, 4], max_steps=1)
    np.testing.assert_allclose(fit.model.emission.rates, [3], rtol=1e-5)
