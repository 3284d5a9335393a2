"""Parts that combine, against enumeration."""

import itertools
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from scipy import stats

import jhmm
from jhmm import emissions, testing, transitions
from tests import reference, zoo
from tests.models import BASE, BASE_STATES, KEY, STICKY, assert_log_close, assert_probs_close, unit
from tests.reference import f64, log

RNG = np.random.default_rng(0)
STAYS = [[0.2, 0.5, 0.3], [0.1, 0.3, 0.6], [0.5, 0.3, 0.2]]


def logistic(size):
    return transitions.Logistic(RNG.normal(size=(size, size, 1)), RNG.normal(size=(size, size)) + 2 * np.eye(size))


def matrices(transition, covariates):
    if isinstance(transition, transitions.Logistic):
        return np.exp(zoo.logits(transition, covariates))
    return np.broadcast_to(reference.dense(transition), (len(covariates), *2 * [transition.num_states]))


def moves(transition, z, covariates):
    return log(matrices(transition, covariates))[np.arange(1, z.shape[1]), z[:, :-1], z[:, 1:]].sum(1)


def stationary_weight(model, z, x, covariates):
    first = reference.stationary(matrices(model.transition, covariates)[0])
    return log(first)[z[:, 0]] + moves(model.transition, z, covariates) + zoo.emitted(model.emission, x, covariates, z)


def semi_markov_weight(model, z, x, covariates):
    table, jumps = np.pad(f64(model.durations), ((0, 0), (0, z.shape[1]))), matrices(model.transition, covariates)

    def stays(path):
        runs, weight, step = [(state, len(list(run))) for state, run in itertools.groupby(path)], 1, 0
        for (i, length), (j, _) in itertools.pairwise(runs):
            step += length
            weight *= table[i, length - 1] * jumps[step, i, j]
        return weight * (1 if jumps[0, path[-1], path[-1]] == 1 else table[path[-1], runs[-1][1] - 1 :].sum())

    return log(model.initial)[z[:, 0]] + log(list(map(stays, z))) + zoo.emitted(model.emission, x, covariates, z)


def clusters_weight(model, z, x, covariates):
    c, s = z["cluster"], z["state"]
    first = log(model.weights)[c[:, 0]] + log(model.initials)[c[:, 0], s[:, 0]] + log((c == c[:, :1]).all(1))
    own = np.choose(c[:, 0], [moves(each, s, covariates) for each in model.transitions])
    return first + own + zoo.emitted(model.emission, x, covariates, s if model.shares_emission else 2 * c + s)


CASES = {
    "stationary Logistic": (jhmm.HMM(jhmm.Stationary(), logistic(2), unit(0, 4)), stationary_weight),
    "absorbing HSMM": (
        jhmm.HSMM([0.7, 0.3, 0], transitions.Banded([[0, 1], [0, 1], [1, 0]]), STAYS, unit(0, 4, 8)),
        semi_markov_weight,
    ),
    "Logistic HSMM": (jhmm.HSMM([0.5, 0.3, 0.2], logistic(3), STAYS, unit(0, 4, 8)), semi_markov_weight),
    "shared clusters": (
        jhmm.HMMMixture([0.4, 0.6], STICKY, [logistic(2), transitions.Switch(2, 0.4)], unit(0, 4)),
        clusters_weight,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_queries_agree_with_enumeration_and_em_finds_a_maximum(name):
    model, weight = CASES[name]
    x, covariates, _ = zoo.draw(model, 7, seed=1)
    data, exact = (
        jhmm.sequence(x, covariates=covariates),
        zoo.solve(SimpleNamespace(model=model, weight=weight), x, covariates),
    )
    assert_log_close(jhmm.log_likelihood(model, data), exact.log_likelihood)
    assert_log_close(jhmm.viterbi(model, data).log_prob, exact.weights.max())
    jax.tree.map(assert_probs_close, jhmm.smooth(model, data).marginals, exact.marginals)
    testing.check_model(model, covariates=RNG.normal(size=(300, 1)))


def test_what_an_hsmm_does_not_estimate():
    assert jhmm.num_parameters(CASES["absorbing HSMM"][0]) == 2 + 0 + 4 + 6
    assert jhmm.num_parameters(CASES["Logistic HSMM"][0]) == 2 + 6 + 6 + 6
    assert_log_close(jhmm.dwell_times(CASES["absorbing HSMM"][0]), [2.1, 2.5, np.inf])


def test_standard_errors_of_an_hsmm_and_a_bootstrap_of_an_autoregression():
    model = jhmm.HSMM([1, 0], [[0, 1], [1, 0]], jhmm.durations.Poisson([45, 45], 80), unit(0, 5))
    fit = jhmm.fit_em(model, BASE)
    assert_probs_close(jhmm.standard_errors(fit, BASE).emission.means, fit.model.emission.scales / 10, atol=2e-3)

    x = np.random.default_rng(0).normal(size=200)
    fit = jhmm.fit_em(jhmm.HMM([1], [[1]], emissions.Autoregression([[0]], [0], [1])), x, freeze="emission.intercepts")
    again = jhmm.bootstrap(KEY, fit, x, 100).model.emission
    assert np.all(again.intercepts == 0)
    assert float(again.weights.std()) == pytest.approx(200**-0.5, rel=0.25)


def test_a_stationary_start_bears_covariates_that_make_moves_very_rare():
    moves = transitions.Logistic([[[0], [-1]], [[-1.1], [0]]], [[0, 0], [0, 0]])
    model, covariates = jhmm.HMM(jhmm.Stationary(), moves, unit(0, 5)), np.r_[100, np.arange(199) % 50 * 2.0]
    assert_log_close(
        jhmm.log_likelihood(model, jhmm.sequence([np.nan], labels=[0], covariates=[100])), -np.logaddexp(0, 10)
    )
    new, _ = jhmm.em_step(model, jhmm.sequence(BASE, covariates=covariates))
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(new))


def test_fit_builds_a_left_to_right_hsmm():
    rng = np.random.default_rng(1)
    paths = [np.repeat([0, 1, 2], [*rng.integers(4, 8, 2), 9]) for _ in range(12)]
    data = [np.array([5, 0, 9])[path] + 0.5 * rng.normal(size=len(path)) for path in paths]
    fit = jhmm.fit(
        KEY, emissions.Normal, data, longest=8, transition=transitions.Banded.left_to_right(3), num_restarts=3
    )
    assert_probs_close(fit.model.emission.means, [5, 0, 9], atol=0.2)
    assert_probs_close(fit.model.duration_probs[:2, 3:7].sum(1), 1, atol=1e-3)


def test_fit_finds_clusters_that_differ_only_in_their_moves():
    rng = np.random.default_rng(2)
    paths = [np.cumsum(rng.random(40) < (0.05, 0.6)[n % 2]) % 2 for n in range(30)]
    data = [4 * path + rng.normal(size=40) for path in paths]
    options = {"num_clusters": 2, "shared_emission": True, "transition": transitions.Switch, "num_restarts": 3}
    model = jhmm.fit(KEY, emissions.Normal, data, 2, **options).model
    assert_probs_close(sorted(float(each.rate) for each in model.transitions), [0.05, 0.6], atol=0.05)
    assert_probs_close(np.sort(model.component(1).emission.means), [0, 4], atol=0.15)


def test_clusters_of_a_higher_order_are_a_mixture_of_their_components():
    probs = RNG.dirichlet([1, 1], (2, 2, 2))
    model = jhmm.HMMMixture([0.4, 0.6], STICKY, list(map(transitions.HigherOrder, probs)), unit(0, 4, 1, 6))
    each = [jhmm.log_likelihood(model.component(c), BASE[45:55]) for c in (0, 1)]
    assert_log_close(jhmm.log_likelihood(model, BASE[45:55]), np.logaddexp(*(np.log([0.4, 0.6]) + each)))
    assert jhmm.log_likelihood(jhmm.em_step(model, BASE[45:55])[0], BASE[45:55]) > max(each)


@pytest.mark.parametrize(
    ("num_states", "options", "kind"),
    [
        (2, {"longest": 5, "transition": transitions.Dense}, jhmm.HSMM),
        (3, {"longest": 5, "transition": transitions.Logistic}, jhmm.HSMM),
        ((2, 2), {"initial": ([1, 0], [0.5, 0.5])}, jhmm.FactorialHMM),
        ((2, 2), {"initial": jhmm.Stationary()}, jhmm.FactorialHMM),
        ((2, 2), {"initial": jhmm.Softmax}, jhmm.FactorialHMM),
    ],
)
def test_fit_takes_the_keywords_of_the_model_that_they_imply(num_states, options, kind):
    data = jhmm.batch(BASE.reshape(10, 20), covariates=RNG.normal(size=(10, 20, 1)))
    fit = jhmm.fit(KEY, emissions.Normal, data, num_states, num_restarts=1, max_steps=5, **options)
    assert type(fit.model.replace()) is kind
    assert np.all(np.diff(fit.history) > -1e-3)


def test_hard_em_by_batches():
    model, data = jhmm.HMM([0.5, 0.5], STICKY, unit(1, 2)), BASE.reshape(2, 100)
    fit, whole = jhmm.fit_em_batches(model, list(data), hard=True), jhmm.fit_em(model, list(data), hard=True)
    assert_log_close(
        [fit.log_likelihood, *fit.model.emission.means], [whole.log_likelihood, *whole.model.emission.means]
    )


def test_trials_that_vary_by_row():
    rng = np.random.default_rng(3)
    trials = rng.integers(0, 30, 200)
    x = rng.binomial(trials, 0.2 + 0.5 * BASE_STATES)
    data = jhmm.sequence(x, covariates={"tries": trials})
    model = jhmm.fit(KEY, emissions.Binomial, data, 2, num_trials="tries", num_restarts=2).model
    assert_probs_close(
        model.emission.probs, [x[k == BASE_STATES].sum() / trials[k == BASE_STATES].sum() for k in (0, 1)], atol=2e-3
    )
    assert_log_close(
        model.emission.log_prob(data), stats.binom.logpmf(x[:, None], trials[:, None], f64(model.emission.probs))
    )
    assert np.all(jhmm.sample(KEY, model, covariates={"tries": trials}).observations <= trials)
    assert abs(jhmm.pseudo_residuals(model, data, key=KEY).std() - 1) < 0.2
    with pytest.raises(ValueError, match=r"step 1.* is 4.*more than the trials in 'tries'"):
        jhmm.log_likelihood(model, jhmm.sequence([1, 4], covariates={"tries": [3, 3]}))
