"""JAX as people use it: meshes, strict settings, other keys and precisions, and long loops."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jhmm
from jhmm import emissions
from jhmm.engine import calls
from tests import reference
from tests.compilations import compilations
from tests.models import STICKY, assert_log_close, assert_probs_close, gaussian_pair, left_to_right

X = np.random.default_rng(0).normal(1.5, 2, size=(8, 20)).astype(np.float32)
SOLVED = [reference.solve(*reference.chain_of(gaussian_pair(), x)) for x in X]
TOTALS = [solved.log_likelihood for solved in SOLVED]
MEANS = sum(solved.marginals.T @ x for solved, x in zip(SOLVED, X, strict=True)) / sum(
    s.marginals.sum(0) for s in SOLVED
)


@pytest.fixture
def mesh():
    return jax.make_mesh((4,), ("data",))


def spread(mesh, values):
    return jax.device_put(values, NamedSharding(mesh, PartitionSpec("data")))


def queries(model, x):
    return jhmm.log_likelihood(model, x), jhmm.viterbi(model, x).log_prob, jhmm.e_step(model, x).transition


def check(results):
    totals, best, counts = results
    assert_log_close(totals, TOTALS)
    assert_log_close(best, [solved.best for solved in SOLVED])
    assert_probs_close(counts, [solved.counts for solved in SOLVED])


@pytest.mark.parametrize("current", [False, True], ids=["mesh at hand", "mesh set"])
def test_a_batch_of_sharded_data(mesh, current):
    def work(model, x):
        data = jhmm.batch(x)
        return jhmm.log_likelihood(model, data), jhmm.em_step(model, data)[0].emission.means

    with jax.set_mesh(mesh if current else None):
        for run in (work, jax.jit(work)):
            totals, means = run(gaussian_pair(), spread(mesh, X))
            assert_log_close(totals, TOTALS)
            assert_probs_close(means, MEANS)


@pytest.mark.parametrize("current", [False, True], ids=["mesh at hand", "mesh set"])
def test_vmap_over_sharded_data(mesh, current):
    with jax.set_mesh(mesh if current else None):
        check(jax.jit(jax.vmap(queries, (None, 0)))(gaussian_pair(), spread(mesh, X)))


def test_shard_inside_a_mesh(mesh):
    with jax.set_mesh(mesh):
        model, total = jhmm.em_step(gaussian_pair(), jhmm.shard(list(X), mesh))
    assert_log_close(total, sum(TOTALS))
    assert_probs_close(model.emission.means, MEANS)


def test_queries_and_gradients_inside_shard_map(mesh):
    def on_device(model, x):
        gradient = jax.grad(lambda model: jhmm.log_likelihood(model, jhmm.batch(x)).sum())(model)
        return jax.vmap(queries, (None, 0))(model, x), gradient.transition.matrix

    specs = PartitionSpec(), PartitionSpec("data")
    run = jax.jit(jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=specs[::-1]))
    results, by_matrix = run(gaussian_pair(), spread(mesh, X))
    check(results)
    assert_probs_close(by_matrix * np.array(STICKY), sum(solved.counts for solved in SOLVED), atol=1e-3)


@pytest.mark.parametrize(
    "setting", [lambda: jax.debug_nans(True), lambda: jax.numpy_dtype_promotion("strict")], ids=["NaNs", "promotion"]
)
def test_strict_settings(setting):
    with setting():
        model = gaussian_pair()
        assert_log_close(jhmm.log_likelihood(model, jhmm.batch([X[0], X[1, :7]]))[0], TOTALS[0])
        assert_probs_close(jhmm.smooth(model, X[0]).marginals, SOLVED[0].marginals)
        assert_log_close(jhmm.log_likelihood(left_to_right(40), [0, 40, 0, 0]), -805.755196)
        assert jhmm.forecast(model, X[0], 2).mean.shape == (2,)
        assert jhmm.fit_em(model, X[0], max_steps=3).num_steps == 3

        def work(matrix, x, length, labels):
            model = jhmm.HMM([0.6, 0.4], matrix, gaussian_pair().emission)
            data = jhmm.sequence(x, length=length, labels=labels)
            return jhmm.em_step(model, data)[1], jax.grad(jhmm.log_likelihood)(model, data).transition.matrix

        total, by_matrix = jax.jit(work)(jnp.array(STICKY), X[0], 20, np.full(20, -1))
    assert_log_close(total, TOTALS[0])
    assert_probs_close(by_matrix * np.array(STICKY), SOLVED[0].counts)


def test_counts_are_drawn_with_any_kind_of_key():
    model = jhmm.HMM([1], [[1]], emissions.Poisson([7]))
    draws = np.asarray(jhmm.sample(jax.random.key(0, impl="rbg"), model, 4000).observations)
    assert (draws.mean(), draws.var()) == pytest.approx((7, 7), rel=0.07)


def test_a_float32_model_is_the_carry_of_a_scan_in_float64():
    model = gaussian_pair()
    with jax.enable_x64():
        last, totals = jax.lax.scan(lambda model, _: jhmm.em_step(model, X[0]), model, length=2)
        expected = jhmm.em_step(jhmm.em_step(model, X[0])[0], X[0])[0]
    assert_log_close(totals[0], TOTALS[0])
    assert_probs_close(last.emission.means, expected.emission.means)


def test_new_data_and_models_of_similar_shape_share_their_code():
    def work(seed):
        rng = np.random.default_rng(seed)
        model = jhmm.HMM(rng.dirichlet([1, 1]), rng.dirichlet([1, 1], 2), emissions.Normal(rng.normal(size=2), [1, 1]))
        table = jhmm.split(rng.normal(size=30), by=rng.permutation(np.arange(30) % 3) + 10 * seed)
        jhmm.viterbi(model, rng.normal(size=rng.integers(17, 33)))
        jhmm.em_step(model, table)

    work(0)
    with compilations() as compiled:
        for seed in range(1, 50):
            work(seed)
    assert not compiled


def test_old_programs_are_freed():
    double, backend = calls.compiled(lambda x: 2 * x), jax.devices()[0].client
    counts = []
    for size in range(calls.MOST_PROGRAMS + 20):
        double(np.zeros(size))
        counts.append(len(backend.live_executables()))
    assert counts[-1] <= counts[-15]
