import chex
import jax
import numpy as np
import pytest

import jhmm
from tests.models import by_default, categorical_pair, random_model, simulate


def problem(family, count):
    rng = np.random.default_rng(0)
    truth = random_model(rng, family, size=2)
    xs = np.array([simulate(rng, truth, 50)[0] for _ in range(count)])
    free, rebuild = jhmm.unconstrain(truth)
    return rebuild(jax.tree.map(lambda leaf: 0.3 * rng.normal(size=leaf.shape), free)), xs


def test_em_over_batches_equals_em_over_all():
    start, xs = problem("DiagonalGaussian", 12)
    whole = jhmm.fit_em(start, jhmm.batch(xs), tol=1e-5)
    parts = jhmm.fit_em_batches(start, lambda: map(jhmm.batch, np.split(xs, 3)), tol=1e-5)
    assert (parts.status, parts.num_steps) == (whole.status, whole.num_steps)
    chex.assert_trees_all_close(parts.model, whole.model, rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(parts.history, whole.history, rtol=1e-6)


def test_batches_must_come_again_and_errors_name_the_batch():
    model, batches = categorical_pair(), iter([[0, 1], [2]])
    with pytest.raises(ValueError, match="iterator"):
        jhmm.fit_em_batches(model, batches)
    with pytest.raises(ValueError, match="2 batches at first, but now 0"):
        jhmm.fit_em_batches(model, lambda: batches)
    with pytest.raises(ValueError, match=r"batch 1.*step 0 is 7"):
        jhmm.fit_em_batches(model, [[0, 1], [7]])


@pytest.mark.parametrize("family", by_default(["Poisson", "DiagonalGaussian", "Gaussian"], "Gaussian"))
def test_one_online_pass_comes_close_to_the_optimum(family):
    start, xs = problem(family, 400)
    batches = xs.reshape(100, 4, *xs.shape[1:])
    state, _ = jax.lax.scan(
        lambda state, x: jhmm.online_em_step(state, jhmm.batch(x)), jhmm.online_em_start(start), batches
    )
    best = jhmm.fit_em(start, jhmm.batch(xs))
    gap = best.log_likelihood - jhmm.log_likelihood(state.model, jhmm.batch(xs)).sum()
    assert 0 < gap < 0.03 * (best.log_likelihood - best.history[0])


def test_online_em_rules_out_nothing_that_early_batches_lack():
    state = jhmm.online_em_start(categorical_pair())
    for x in ([0, 0], [0], [2, 1, 2]):
        state, total = jhmm.online_em_step(state, x)
    assert np.isfinite(total)
