"""One suite over models x queries x transforms. Each agrees with enumeration, or says why it has no meaning."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jhmm
from tests.models import KEY, assert_log_close
from tests.zoo import CASES, draw, given, head, solve

LENGTH = 64  # of what is drawn, so that all tests share one compiled sampler
# The others differ from one of these only in their operator, which the first test covers.
DISTINCT = [name for name in CASES if name not in ("emission order 3", "HSMM by formula")]


def close(actual, expected, atol=1e-4):
    chex.assert_trees_all_close(jax.tree.map(np.float64, actual), expected, rtol=0, atol=atol)


def short(case, seed=0):
    """Return a few steps with a gap, and labels that tell one state."""
    count = 3 if isinstance(case.model, jhmm.DBN) else 5
    x, covariates, states = head(draw(case.model, LENGTH, seed), count)
    first = jax.tree.leaves(x)[0]
    first[(1, 0)[: first.ndim]] = np.nan
    return x, covariates, jax.tree.map(lambda z: np.where(np.arange(count) == 1 + seed, z, -1), states)


def as_sets(model, labels):
    """Return sets that allow all but the state after each label, which among two states is the label itself."""

    def widened(known, size):
        ruled_out = (known[:, None] + 1) % size == np.arange(size)
        return ~ruled_out | (known < 0)[:, None]

    return jax.tree.map(widened, labels, model.view.sizes())


@pytest.mark.parametrize("name", CASES)
def test_posteriors_and_best_paths(name):
    case = CASES[name]
    x, covariates, labels = short(case)
    parts = [(x, covariates, as_sets(case.model, labels)), head(short(case, 1), 2)]
    data = jhmm.batch([jhmm.sequence(x, **given(c), labels=labels) for x, c, labels in parts], weights=[2, 1])
    solved = [solve(case, *part) for part in parts]
    smoothed, pairs, best = (query(case.model, data) for query in (jhmm.smooth, jhmm.pair_marginals, jhmm.viterbi))

    def of(i, result):
        return jax.tree.map(lambda ragged: ragged[i], result, is_leaf=lambda node: isinstance(node, jhmm.Ragged))

    def linking(expected):  # a network gives pairs for the variables that link slices
        return {name: expected[name] for name in pairs} if isinstance(pairs, dict) else expected

    for i, each in enumerate(solved):
        assert_log_close(smoothed.log_likelihood[i], each.log_likelihood)
        assert_log_close(best.log_prob[i], each.weights.max())
        close(of(i, smoothed.marginals), each.marginals)
        close(of(i, pairs), linking(each.pairs))
        close(of(i, best.states), jax.tree.map(lambda z, each=each: z[each.weights.argmax()], each.paths))
    counts = jax.tree.map(lambda a, b: 2 * a.sum(0) + b.sum(0), solved[0].pairs, solved[1].pairs)
    close(smoothed.transition_counts, linking(counts))


@pytest.mark.parametrize("name", DISTINCT)
def test_streams_forecasts_and_other_paths(name):
    case = CASES[name]
    x, covariates, _ = short(case)
    count, model, data = len(covariates), case.model, jhmm.sequence(x, **given(covariates))
    so_far = [solve(case, head(x, t + 1), covariates[: t + 1]) for t in range(count)]

    def at(back):
        return jax.tree.map(
            lambda *rows: np.stack([own[back] for own in rows[-back - 1 :]]), *(s.marginals for s in so_far)
        )

    state, updates = jhmm.filter_start(model, lag=1), []
    for part in (slice(0, 2), slice(2, None)):
        piece = jax.tree.map(lambda values, part=part: values[part], (x, covariates))
        state, update = jhmm.filter_update(model, state, jhmm.sequence(piece[0], **given(piece[1])))
        updates.append((update.filtered, update.lagged, update.log_normalizers))
    filtered, lagged, normalizers = jax.tree.map(lambda *parts: np.concatenate(parts), *updates)
    close(filtered, at(-1))
    close(jax.tree.map(lambda values: values[1:], lagged), at(-2))
    assert_log_close(normalizers.cumsum(), [each.log_likelihood for each in so_far])

    past, last = jhmm.sequence(head(x, -1), **given(covariates[:-1])), jax.tree.map(lambda values: values[-1:], x)
    ahead = jhmm.forecast(model, past, **given(covariates[-1:]))
    unseen = jax.tree.map(lambda values: np.concatenate([values[:-1], np.nan * values[-1:]]), x)
    close(ahead.marginals, jax.tree.map(lambda values: values[-1:], solve(case, unseen, covariates).marginals))
    assert_log_close(ahead.log_prob(last)[0, 0], so_far[-1].log_likelihood - so_far[-2].log_likelihood, atol=1e-4)

    whole = so_far[-1]
    drawn = jhmm.sample_posterior(KEY, model, data, 4000)
    close(jax.tree.map(lambda z, k: np.eye(k)[z].mean(1), drawn, model.view.sizes()), whole.marginals, atol=0.035)
    second = np.argsort(-whole.weights)[1]
    assert_log_close(
        jhmm.path_log_prob(model, data, jax.tree.map(lambda z: z[second], whole.paths)), whole.weights[second]
    )
    if name == "network":
        with pytest.raises(ValueError, match="only variables that link"):
            jhmm.best_paths(model, data, 3)
    else:
        assert_log_close(jhmm.best_paths(model, data, 3).log_prob, -np.sort(-whole.weights)[:3])


@pytest.mark.parametrize("name", [*DISTINCT, "HSMM by formula"])
def test_gradients_under_jit_and_vmap_and_em_to_their_zero(name):
    case, rng = CASES[name], np.random.default_rng(1)
    free, rebuild = jhmm.unconstrain(case.model)
    flat, unravel = ravel_pytree(free)

    @jax.jit
    def slopes(model, series):
        def total(flat, data):
            return jhmm.log_likelihood(jhmm.unconstrain(model)[1](unravel(flat)), data)

        return jax.vmap(jax.value_and_grad(total), (None, 0))(flat, series)

    drawn = [draw(case.model, LENGTH, seed, gaps=0.05) for seed in range(24)]
    sequences = [jhmm.sequence(x, **given(covariates)) for x, covariates, _ in drawn]
    x, covariates, _ = short(case)
    values, gradients = slopes(case.model, jhmm.stack([jhmm.sequence(x, **given(covariates)), *sequences[1:]]))
    assert_log_close(values[0], solve(case, x, covariates).log_likelihood)
    direction = rng.normal(size=len(flat))
    up, down = (
        solve(case, x, covariates, model=rebuild(unravel(step * direction))).log_likelihood for step in (3e-3, -3e-3)
    )
    assert gradients[0] @ direction == pytest.approx((up - down) / 6e-3, rel=2e-3, abs=2e-3)

    fit = jhmm.fit_em(case.model, sequences, max_steps=3000)
    history = np.asarray(fit.history[: fit.num_steps + 1])
    assert fit.converged
    assert np.all(np.diff(history) >= 2e-6 * history[1:])
    values, gradients = slopes(fit.model, jhmm.stack(sequences))
    assert_log_close(values.sum(), fit.log_likelihood)
    assert abs(gradients.sum(0)).max() < 0.1
    # Twice the gain over the truth is chi-squared, if the draws follow the model.
    assert 0 < 2 * (history[-1] - history[0]) < 3 * jhmm.num_parameters(case.model) + 10
    fit.model.replace()


@pytest.mark.parametrize("name", DISTINCT)
def test_every_query_and_trainer_traces_under_vmap(name):
    """Values are tested above. Tracing shows that nothing needs concrete ones, and costs no compiling."""
    model = CASES[name].model
    x, covariates, labels = short(CASES[name])

    def work(model, data):
        ahead = jhmm.forecast(model, data, **given(covariates[:2] + 100))
        queries = (jhmm.forward, jhmm.backward, jhmm.viterbi, jhmm.bic)
        return (
            [query(model, data) for query in queries],
            (ahead.mean, jhmm.sample(KEY, model, **given(covariates)), jhmm.fixed_lag_marginals(model, data, 1)),
            jhmm.em_step(model, data, hard=True, prior=0.1 if name not in ("covariates", "experts") else None)[0],
        )

    both = jax.tree.map(lambda leaf: jnp.stack([leaf, leaf]), model)
    series = jhmm.stack([jhmm.sequence(x, **given(covariates), labels=as_sets(model, labels))] * 2)
    chex.assert_trees_all_equal_shapes(jax.eval_shape(jax.vmap(work), both, series)[2], both)
