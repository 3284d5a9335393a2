"""One suite over structures x families x trainers."""

import chex
import jax
import numpy as np
import optax
import pytest

import jhmm
from tests import reference
from tests.models import (
    DIAGONAL,
    FAMILIES,
    KEY,
    STRUCTURES,
    assert_log_close,
    by_default,
    misfit,
    random_model,
    simulate,
)

GRID = [(structure, family) for structure in STRUCTURES for family in FAMILIES]
# A structure and a family meet only in the E-step, so the costlier trainers take only the `DIAGONAL`.


def problem(structure, family, seed=0):
    rng = np.random.default_rng(seed)
    model = random_model(rng, family, structure)
    xs, states = zip(*(simulate(rng, model, length, gaps=0.1) for length in (120, 110, 128)), strict=True)
    return model, list(xs), list(states)


def expected_step(model, xs, labels, weights=(1, 1, 1), pseudo_count=0.0):
    """Return a step of EM in float64: (initial, matrix, the emission's fields, log-likelihood)."""
    solved = [reference.solve(*reference.chain_of(model, x, known)) for x, known in zip(xs, labels, strict=True)]
    pairs = list(zip(weights, solved, strict=True))
    starts = sum(w * each.marginals[0] for w, each in pairs) + pseudo_count
    counts = sum(w * each.counts for w, each in pairs)
    if isinstance(model.transition, jhmm.transitions.Switch):
        rate = (counts.sum() - counts.trace() + pseudo_count) / (counts.sum() + 2 * pseudo_count)
        counts = np.where(np.eye(3), 1 - rate, rate / 2)
    else:
        counts += pseudo_count * (reference.dense(model.transition) > 0)
    fields = reference.fit_emission(model.emission, np.concatenate(xs), np.vstack([w * e.marginals for w, e in pairs]))
    return (
        starts / starts.sum(),
        counts / counts.sum(1, keepdims=True),
        fields,
        sum(w * e.log_likelihood for w, e in pairs),
    )


def assert_model_is(model, initial, matrix, fields, *_):
    assert_log_close(model.initial, initial, rtol=1e-4)
    assert_log_close(reference.dense(model.transition), matrix, rtol=1e-4)
    for name, value in fields.items():
        assert_log_close(getattr(model.emission, name), value, rtol=1e-4)


@pytest.mark.parametrize(("structure", "family"), by_default(GRID, *DIAGONAL))
def test_em_steps_agree_with_float64_and_never_lower_the_likelihood(structure, family):
    model, xs, states = problem(structure, family)
    weights, prior = [2, 0.5, 1], {"initial": 0.5, "transition": 0.5}
    for known in (0, 0.2, 1):
        labels = [np.where(np.random.default_rng(0).random(len(z)) < known, z, -1) for z in states]
        fitted, total = jhmm.em_step(model, jhmm.batch(xs, labels=labels, weights=weights), prior=prior)
        expected = expected_step(model, xs, labels, weights, 0.5)
        assert_model_is(fitted, *expected)
        assert_log_close(total, expected[-1])

    rng, no_prior = np.random.default_rng(1), {"initial": 0.0, "transition": 0.0}
    for _ in range(4):  # from harsh models, on data that they did not make
        model = random_model(rng, family, structure, harsh=True)
        xs = [misfit(rng, model, len(x)) for x in xs]
        data = jhmm.batch(xs, labels=[np.full(len(x), -1) for x in xs], weights=weights)
        if sum(reference.solve(*reference.chain_of(model, x)).log_likelihood for x in xs) == -np.inf:
            continue
        fitted, history = model, []
        for _ in range(12):
            fitted, total = jhmm.em_step(fitted, data, prior=no_prior)
            history.append(total)
        assert np.all(np.diff(history) >= 2e-6 * np.array(history[1:])), history
        assert not reference.dense(fitted.transition)[reference.dense(model.transition) == 0].any()
        assert not fitted.initial[model.initial == 0].any()
        if family == "Categorical":
            assert not fitted.emission.probs[model.emission.probs == 0].any()


@pytest.mark.parametrize(("structure", "family"), by_default(DIAGONAL, *DIAGONAL[::2]))
def test_supervised_fits_are_the_counts(structure, family):
    model, xs, states = problem(structure, family)
    fit = jhmm.fit_supervised(type(model.emission), jhmm.batch(xs, labels=states), transition=model.transition)
    assert fit.converged
    # With gaps, a full covariance has no closed form. It is then the point that a further step leaves alone.
    expected = expected_step(fit.model, xs, states)
    assert_model_is(fit.model, *expected)
    assert_log_close(fit.log_likelihood, expected[-1])


@pytest.mark.parametrize(("structure", "family"), by_default(DIAGONAL, *DIAGONAL[1::2]))
def test_hard_em_counts_along_the_best_path_and_never_lowers_it(structure, family):
    model, xs, _ = problem(structure, family)
    best = jhmm.viterbi(model, xs)
    assert_model_is(jhmm.fit_em(model, xs, hard=True, tol=1e9).model, *expected_step(model, xs, list(best.states)))
    fit = jhmm.fit_em(model, xs, hard=True)
    history = np.asarray(fit.history[: fit.num_steps + 1])
    assert fit.converged
    assert np.all(np.diff(history) >= 2e-6 * history[1:])
    solved = [reference.solve(*reference.chain_of(fit.model, x)) for x in xs]
    assert_log_close(history[[0, -1]], [best.log_prob.sum(), sum(each.best for each in solved)])
    assert_log_close(fit.log_likelihood, sum(each.log_likelihood for each in solved))


@pytest.mark.parametrize(("structure", "family"), by_default(DIAGONAL[::2], DIAGONAL[2]))
def test_gradients_reach_the_optimum_of_em_under_the_same_constraints(structure, family):
    model, xs, states = problem(structure, family)
    labels = [np.where(np.arange(len(z)) % 5 == 4, z, -1) for z in states]
    data, options = jhmm.batch(xs, labels=labels, weights=[1, 2, 1]), {"freeze": "initial", "prior": 0.5}
    by_em, by_gradient = jhmm.fit_em(model, data, **options), jhmm.fit_gradient(model, data, **options)
    assert by_em.converged
    assert by_gradient.converged
    assert abs(by_gradient.history[by_gradient.num_steps] - by_em.history[by_em.num_steps]) < 5e-3
    chex.assert_trees_all_close(by_gradient.model, by_em.model, rtol=0.01, atol=0.02)
    for fit in (by_em, by_gradient):
        assert np.array_equal(fit.model.initial, model.initial)


@pytest.mark.parametrize(("structure", "family"), DIAGONAL)
def test_unconstrain_round_trips_and_keeps_zeros_under_weight_decay(structure, family):
    model = random_model(np.random.default_rng(3), family, structure, harsh=True)
    free, rebuild = jhmm.unconstrain(model)
    chex.assert_trees_all_close(rebuild(free), model, rtol=1e-5, atol=1e-6 if family == "Gaussian" else 0)
    optimizer = optax.adamw(0.5)
    noise = optax.tree.random_like(KEY, free)
    moved = rebuild(optax.apply_updates(free, optimizer.update(noise, optimizer.init(free), free)[0]))
    chex.assert_tree_all_finite(moved)
    tables = [model.initial, model.transition.table()], [moved.initial, moved.transition.table()]
    chex.assert_trees_all_equal(*jax.tree.map(lambda table: table == 0, tables))
    moved.emission.replace()  # the constructors accept the result
    moved.transition.replace()
