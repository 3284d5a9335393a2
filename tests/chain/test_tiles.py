"""Large calls run in tiles, on threads and in native loops. None of that may show in a result."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import chex
import jax
import numpy as np
import pytest

import jhmm
from jhmm import emissions
from jhmm.engine import calls, compiler, strategy, threads, tiles
from tests import reference
from tests.compilations import compilations
from tests.models import KEY, assert_log_close, assert_probs_close, misfit, random_model, simulate, unit

COUNT, LENGTH = 72, 48  # two tiles of 40 lanes, which overlap
LENGTHS = {"equal": [LENGTH] * COUNT, "ragged": [1 + 7 * i % 24 for i in range(200)], "cut": [20_000, 19_000]}
ONWARD = jhmm.HMM([1, 0, 0], [[0.9, 0.1, 0], [0, 0.9, 0.1], [0, 0, 1]], unit(0, 5, 10))


@pytest.fixture(autouse=True, scope="module")
def _small_data_count_as_large():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "FEWEST_NUMBERS", 1)
        patch.setattr(tiles, "STEP_NUMBERS", 700)
        patch.setattr(strategy, "BLOCK_ROOM", 4)
        calls.kept.cache_clear()
        yield
    calls.kept.cache_clear()


def problem(kind="equal"):
    rng = np.random.default_rng(0)
    model = random_model(rng)
    return model, [misfit(rng, model, length) for length in LENGTHS[kind]]


def one_against_the_order():
    xs = [simulate(np.random.default_rng(i), ONWARD, LENGTH)[0] for i in range(COUNT)]
    xs[50] = np.repeat([0, 5, 10, 0], [1, 1, 12, LENGTH - 14]).astype(np.float32)
    return xs


def check(model, xs, smooth=jhmm.smooth):
    weights = np.linspace(0, 2, len(xs))
    data = jhmm.batch(xs, weights=weights)
    assert tiles.tile_width(model.chain(data.packed.inputs), data.packed) < data.packed.shape[1]
    smoothed, counts = smooth(model, data), 0
    for i, x in enumerate(xs):
        expected = reference.solve(*reference.chain_of(model, x))
        counts += weights[i] * expected.counts
        assert_log_close(smoothed.log_likelihood[i], expected.log_likelihood)
        assert_probs_close(smoothed.marginals[i], expected.marginals)
    assert_log_close(smoothed.transition_counts, counts, rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("kind", LENGTHS)
def test_tiles_agree_with_the_reference(kind):
    model, xs = problem(kind)
    check(model, xs)
    best = jhmm.viterbi(model, xs)
    for i in (0, len(xs) // 2, len(xs) - 1):
        weights = reference.chain_of(model, xs[i])
        assert_log_close(best.log_prob[i], reference.solve(*weights).best)
        assert reference.path_weight(*weights, best.states[i]) == pytest.approx(float(best.log_prob[i]), rel=1e-5)


def test_a_failed_proof_sends_only_its_tile_on(monkeypatch):
    runs, run = [], threads._Tile.run
    monkeypatch.setattr(threads._Tile, "run", lambda *args: runs.append(list(args[1])) or run(*args))
    check(ONWARD, one_against_the_order())
    assert runs == [[0, 1], [1]]


def test_tiles_inside_a_users_transform():
    check(ONWARD, one_against_the_order(), jax.jit(jhmm.smooth))


def test_any_number_of_cores_and_callers_gives_the_same_bits(monkeypatch):
    model, xs = problem()
    monkeypatch.setattr(threads, "_num_cores", lambda: 1)
    alone = jhmm.em_step(model, xs)
    monkeypatch.setattr(threads, "_num_cores", lambda: 3)
    with compilations() as names, ThreadPoolExecutor(4) as callers:
        for result in callers.map(lambda _: jhmm.em_step(model, xs), range(8)):
            chex.assert_trees_all_equal(result, alone)
    assert not names


def test_the_same_shapes_in_another_precision():
    model, xs = problem()
    expected = [reference.solve(*reference.chain_of(model, x)).log_likelihood for x in xs]
    assert_log_close(jhmm.log_likelihood(model, xs), expected)
    with jax.enable_x64():
        assert_log_close(jhmm.log_likelihood(model, xs), expected, rtol=1e-12, atol=0)


def test_the_same_shapes_on_a_mesh_and_off_it(fresh_programs):
    model, xs = problem()
    everywhere = jax.device_put(model, jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("all",)), jax.P()))
    assert_log_close(jhmm.log_likelihood(everywhere, xs), np.asarray(jhmm.log_likelihood(model, xs)))


def test_a_thread_that_outlives_the_main_one_gets_its_answer():
    code = """if True:
        import threading, numpy as np, jhmm
        def work():
            threading.main_thread().join()
            model = jhmm.HMM([1, 0], np.eye(2), jhmm.emissions.Poisson([1, 1]))
            print(round(float(jhmm.log_likelihood(model, jhmm.batch(np.zeros((512, 512)))).mean())))
        threading.Thread(target=work).start()
    """
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "-512\n"


def test_native_loops_in_blocks_change_nothing(fresh_programs, monkeypatch):
    model, xs = problem()
    native = jhmm.em_step(model, xs), jhmm.viterbi(model, xs)
    fresh_programs()
    monkeypatch.setattr(compiler, "FIRST_UNTESTED", (0,))
    chex.assert_trees_all_close((jhmm.em_step(model, xs), jhmm.viterbi(model, xs)), native, rtol=1e-5, atol=1e-6)


def test_restarts_that_keep_rows_fit_as_without_tiles(fresh_programs, monkeypatch):
    def history():
        fresh_programs()
        return jhmm.fit(KEY, emissions.StudentT, problem()[1], 3, num_restarts=2, max_steps=4).history

    tiled = history()
    monkeypatch.setattr(tiles, "MOST_TILES", 1)
    np.testing.assert_allclose(tiled, history(), rtol=1e-5)


def test_a_flaw_in_one_move_spoils_the_best_path():
    scores, moves = np.zeros((2000, 3), np.float32), np.zeros((3, 3), np.float32)
    moves[0, 1] = np.nan
    assert np.isnan(jax.jit(jhmm.chain.viterbi)(np.zeros(3), moves, scores).log_prob)


def test_a_library_call_that_may_wait_is_found():
    def waits(function, *shape):
        return compiler.may_wait_for_threads(jax.make_jaxpr(jax.jit(function))(np.ones(shape, np.float32)).jaxpr)

    assert waits(jax.numpy.linalg.eigh, 2, 3, 3) and waits(jax.numpy.linalg.cholesky, 500, 16, 16)
    assert not waits(emissions.Gaussian(np.zeros((8, 16)), np.tile(np.eye(16), (8, 1, 1))).log_density, 4096, 16)
