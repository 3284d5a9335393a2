"""Fitting on awkward data."""

import chex
import jax
import numpy as np
import optax
import pytest

import jhmm
from jhmm import Status, emissions, transitions
from tests import reference
from tests.models import (
    BASE,
    BASE_NOISE,
    BASE_STATES,
    KEY,
    STICKY,
    assert_log_close,
    assert_probs_close,
    categorical_pair,
    gaussian_pair,
    simulate,
    unit,
)

ADAM = optax.adam(0.05)


def decodes_base(fit, x):
    return jhmm.viterbi(fit.model, x).states.tolist() == BASE_STATES.tolist()


@pytest.mark.parametrize("scale", [1, 1e-4, 1e6, 1e-25, 1e25])
def test_parameters_scale_with_the_data(scale):
    fit = jhmm.fit(KEY, emissions.Normal, BASE * scale, num_states=2)
    assert fit.status is Status.CONVERGED
    assert decodes_base(fit, BASE * scale)
    assert_log_close(fit.log_likelihood, -290.6804 - 200 * np.log(scale))
    assert_probs_close(fit.model.emission.means / scale, [0.0780, 4.9525])
    assert_probs_close((fit.model.emission.scales / scale) ** 2, [0.8697, 0.9708])


@pytest.mark.parametrize("family", [emissions.Normal, emissions.Gaussian])
@pytest.mark.parametrize("x", [BASE + 1e6, 1e4 * BASE_STATES + BASE_NOISE], ids=["far from zero", "far apart"])
def test_variances_do_not_cancel(family, x):
    fit = jhmm.fit(KEY, family, x, num_states=2)
    emission = fit.model.emission
    assert fit.converged
    assert decodes_base(fit, x)
    variances = emission.scales**2 if family is emissions.Normal else emission.covariances.ravel()
    assert_log_close(variances, [0.8695, 0.9704], rtol=0.01)


def test_what_float32_cannot_hold_is_fitted_in_float64(float64):
    assert_probs_close(jhmm.fit(KEY, emissions.Normal, BASE + 1e10, 2).model.emission.scales ** 2, [0.8697, 0.9708])


@pytest.mark.parametrize("family", [emissions.DiagonalGaussian, emissions.Gaussian])
@pytest.mark.parametrize(
    "column", [0 * BASE, 0 * BASE + 7.3, BASE, 3 * BASE + 1], ids=["zeros", "constant", "copy", "line"]
)
def test_a_column_that_says_nothing_new(family, column):
    x = np.column_stack([BASE, column])
    fit = jhmm.fit(KEY, family, x, num_states=2)
    assert fit.status is Status.CONVERGED
    assert decodes_base(fit, x)
    assert_probs_close(fit.model.emission.means[:, 0], [0.0780, 4.9525], atol=1e-3)
    fit.model.emission.replace()  # the constructor accepts the result


@pytest.mark.parametrize(
    ("initial", "matrix", "mean"),
    [
        (np.full(3, 1 / 3), np.full((3, 3), 1 / 3), 1000),
        ([0.5, 0.5, 0], [[0.9, 0.1, 0], [0.1, 0.9, 0], [0.2, 0.3, 0.5]], 2),
    ],
    ids=["far away", "unreachable"],
)
def test_a_state_never_visited_keeps_its_parameters(initial, matrix, mean):
    start = jhmm.HMM(initial, matrix, unit(0, 5, mean))
    fit = jhmm.fit_em(start, BASE)
    assert fit.converged
    assert_log_close(fit.log_likelihood, -290.6804)
    assert (fit.model.emission.means[2], fit.model.emission.scales[2]) == (mean, 1)
    assert np.array_equal(fit.model.transition.matrix[2], start.transition.matrix[2])
    assert not fit.model.transition.matrix[:2, 2].any()


@pytest.mark.parametrize("data", [[0, 0.1, -0.1, 50], list(BASE[::10, None])], ids=["last step only", "single steps"])
def test_states_that_are_never_left_keep_valid_rows(data):
    model = jhmm.fit_em(gaussian_pair(), data).model
    chex.assert_tree_all_finite(model)
    assert_probs_close(model.transition.matrix.sum(1), 1)


def test_running_out_of_steps_is_not_convergence():
    start = jhmm.HMM([0.5, 0.5], STICKY, unit(1, 1.5))
    fit = jhmm.fit_em(start, BASE, max_steps=2)
    assert (fit.status, bool(fit.converged), int(fit.num_steps)) == (Status.OUT_OF_STEPS, False, 2)
    assert "OUT_OF_STEPS" in repr(fit)
    assert_log_close(fit.log_likelihood, reference.solve(*reference.chain_of(fit.model, BASE)).log_likelihood)
    assert_log_close(fit.history[::2], [jhmm.log_likelihood(start, BASE), fit.log_likelihood])

    fit = jhmm.fit_em(start, BASE, tol=1e-2)
    gains = np.diff(fit.history)[: fit.num_steps] / 200
    assert gains[-1] < 1e-2 <= gains[:-1].min()
    assert np.isnan(fit.history[fit.num_steps + 1 :]).all()


@pytest.mark.parametrize("family", [emissions.Normal, emissions.Gaussian])
def test_collapse_is_reported(family):
    assert jhmm.fit(KEY, family, np.where(BASE_STATES, BASE, 0), num_states=2).status is Status.COLLAPSED


def test_collapse_onto_a_line_is_reported():
    x = np.column_stack([BASE, np.where(BASE_STATES, BASE, BASE_NOISE[::-1])])
    assert jhmm.fit(KEY, emissions.Gaussian, x, num_states=2).status is Status.COLLAPSED


@pytest.mark.exhaustive
def test_rounding_does_not_stop_em_on_a_million_observations():
    x = simulate(np.random.default_rng(0), gaussian_pair().replace(emission=unit(0, 1)), 10**6)[0]
    start = jhmm.HMM([0.5, 0.5], [[0.8, 0.2], [0.2, 0.8]], unit(-0.2, 1.2))
    single = jhmm.fit_em(start, x)
    with jax.enable_x64():
        # Going on in float64 shows what was left to gain.
        double = jhmm.fit_em(single.model, x, max_steps=40, tol=-np.inf)
        assert single.converged
        assert 0 <= double.log_likelihood - double.history[0] + 0.2 < 1


def test_a_declared_symbol_that_never_occurs():
    x = BASE_STATES * (np.arange(200) % 3 > 0)
    plain = jhmm.fit(KEY, emissions.Categorical, x, 2, num_symbols=3).model
    smoothed = jhmm.fit(KEY, emissions.Categorical.spec(num_symbols=3), x, 2, prior=0.5).model
    assert plain.emission.probs[:, 2].tolist() == [0, 0]
    assert jhmm.log_likelihood(plain, [2]) == -np.inf
    assert np.all((smoothed.emission.probs[:, 2] > 0) & (smoothed.emission.probs[:, 2] < 0.01))


def test_regimes_that_differ_only_in_spread():
    x = np.where(BASE_STATES, 4, 1) * BASE_NOISE
    assert_log_close(np.sort(jhmm.fit(KEY, emissions.Normal, x, 2).model.emission.scales), [1, 4], rtol=0.15)


def test_labels_and_given_values_fix_the_order_of_states():
    labels = np.full(200, -1)
    labels[[3, 60]] = 1, 0
    assert_probs_close(
        jhmm.fit(KEY, emissions.Normal, jhmm.sequence(BASE, labels=labels), 2).model.emission.means, [4.9525, 0.0780]
    )
    fit = jhmm.fit(KEY, unit(5, 0), BASE, transition=transitions.Switch, freeze="emission.means")
    assert fit.model.emission.means.tolist() == [5, 0]
    assert_probs_close(fit.model.transition.rate, 3 / 199, atol=1e-3)


@pytest.mark.parametrize("train", [jhmm.em_step, jhmm.fit_em, jhmm.fit_gradient])
def test_training_on_impossible_data_names_the_place(train):
    model = jhmm.HMM([1, 0], [[0.5, 0.5], [0, 1]], emissions.Categorical([[1, 0], [0, 1]]))
    with pytest.raises(ValueError, match="sequence 1, step 2"):
        train(model, [np.array([0, 1]), np.array([0, 1, 0, 0])])


def test_statistics_add_and_weights_repeat_sequences():
    model, parts = gaussian_pair(), [BASE[:100], BASE[100:]]
    added = jhmm.e_step(model, parts[0]) + sum(jhmm.e_step(model, parts[1]) for _ in range(2))
    weighted = jhmm.em_step(model, jhmm.batch(parts, weights=[1, 2]))
    chex.assert_trees_all_close((jhmm.m_step(model, added), added.log_likelihood), weighted, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-4, 0), (1e6, 0), (1, 1e4)])
def test_gradients_reach_the_optimum_at_any_scale(scale, shift):
    start = jhmm.HMM([0.5, 0.5], STICKY, emissions.Normal(np.array([1, 3]) * scale + shift, [2 * scale] * 2))
    fit = jhmm.fit_gradient(start, BASE * scale + shift)
    assert fit.converged
    assert float(fit.log_likelihood) + 200 * np.log(scale) == pytest.approx(-290.6804, abs=0.01)


def test_gradients_recover_from_a_start_at_the_wrong_scale():
    fit = jhmm.fit_gradient(jhmm.HMM([1], [[1]], unit(0)), BASE * 1e6)
    assert fit.converged
    assert_log_close(
        [fit.model.emission.means[0], fit.model.emission.scales[0]], [1e6 * BASE.mean(), 1e6 * BASE.std()], 1e-2
    )


def test_minibatches_approach_the_optimum():
    rng = np.random.default_rng(0)
    xs = [simulate(rng, gaussian_pair(), length)[0] for length in rng.integers(10, 40, 60)]
    start = jhmm.HMM([0.5, 0.5], STICKY, unit(-1, 1))
    fit = jhmm.fit_gradient(
        start, xs, optax.adam(optax.cosine_decay_schedule(0.03, 2000)), max_steps=2000, batch_size=8, key=KEY
    )
    assert abs(fit.log_likelihood - jhmm.fit_em(start, xs).log_likelihood) < 0.5
    assert_log_close(fit.log_likelihood, jhmm.log_likelihood(fit.model, xs).sum())


def test_zeros_survive_optax_steps_and_priors():
    model = categorical_pair().replace(initial=[1, 0], transition=[[0.5, 0.5], [0, 1]])
    model = model.replace(emission=emissions.Categorical([[0.5, 0.5, 0], [0.1, 0.3, 0.6]]))
    x = [0, 0, 1, 2, 2, 1, 2]
    for fit in (jhmm.fit_gradient(model, x, ADAM, max_steps=100, prior=1), jhmm.fit_em(model, x, prior=1)):
        chex.assert_trees_all_equal(*jax.tree.map(lambda leaf: leaf == 0, (model, fit.model)))
        assert fit.history[fit.num_steps] > fit.history[0]


@pytest.mark.parametrize("scale", [1e-2, 100, 1e6])
def test_gradients_reach_the_optimum_from_a_start_for_other_units(scale):
    by_gradient, by_em = (train(gaussian_pair(), BASE * scale) for train in (jhmm.fit_gradient, jhmm.fit_em))
    assert by_gradient.log_likelihood > by_em.log_likelihood - 0.01
    assert by_gradient.history[0] == by_em.history[0]


def test_an_optimiser_that_pauses_has_not_converged():
    late = optax.adam(optax.linear_schedule(0, 0.05, 100, transition_begin=20))
    assert_probs_close(jhmm.fit_gradient(gaussian_pair(), BASE, late).log_likelihood, -290.6804, atol=0.05)
    assert jhmm.fit_gradient(gaussian_pair(), BASE, freeze=("initial", "transition", "emission")).converged


def test_a_constant_first_column_does_not_leave_the_order_to_chance():
    for seed in range(4):
        x = np.column_stack([np.ones(200), BASE])
        assert decodes_base(jhmm.fit(jax.random.key(seed), emissions.DiagonalGaussian, x, 2), x)
