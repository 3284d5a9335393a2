"""A user's family, transition and model get every query and trainer."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jhmm
from jhmm import emissions, testing, transitions
from tests import reference
from tests.extending.cycle import Cycle
from tests.extending.restless import Restless
from tests.models import KEY, assert_log_close, assert_probs_close, unit

MODELS = {
    "transition": jhmm.HMM([0.2, 0.3, 0.5], Cycle([0.1, 0.2, 0.3]), unit(0, 4, 8)),
    "model": Restless([0.2, 0.3, 0.5], 0.25, unit(0, 4, 8)),
}
MATRICES = {
    "transition": [[0.9, 0.1, 0], [0, 0.8, 0.2], [0.3, 0, 0.7]],
    "model": 0.75 * np.eye(3) + 0.25 * np.array([0.2, 0.3, 0.5]),
}


def draws(name):
    return np.asarray(jhmm.sample(KEY, MODELS[name], 512).observations)


@pytest.mark.parametrize("name", MODELS)
def test_queries_are_those_of_the_same_matrix(name):
    model, plain, x = MODELS[name], jhmm.HMM([0.2, 0.3, 0.5], MATRICES[name], unit(0, 4, 8)), draws(name)
    queries = [
        jhmm.log_likelihood,
        jhmm.surprise,
        jhmm.pair_marginals,
        jhmm.pseudo_residuals,
        lambda model, x: jhmm.smooth(model, x).marginals,
        lambda model, x: jax.tree.leaves(jhmm.forward(model, x)),
        lambda model, x: jhmm.viterbi(model, x).states,
        lambda model, x: jhmm.best_paths(model, x, 2).log_prob,
        lambda model, x: jhmm.forecast(model, x, 3).mean,
        lambda model, x: jhmm.sample_posterior(KEY, model, x),
        lambda model, x: jhmm.dwell_times(model),
    ]
    for query in queries:
        chex.assert_trees_all_close(query(model, x), query(plain, x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_trainers_agree_and_the_result_is_saved(name, tmp_path):
    model, x = MODELS[name], draws(name)
    fit = jhmm.fit_em(model, x)
    options = {"transition": Cycle} if name == "transition" else {"model": Restless}
    others = [
        jhmm.fit_gradient(model, x),
        jhmm.fit_em_batches(model, [x]),
        jhmm.fit(KEY, emissions.Normal, x, 3, **options),
    ]
    assert_probs_close([other.log_likelihood for other in others], fit.log_likelihood, atol=0.01)
    state = jhmm.online_em_step(jhmm.online_em_start(model), x)[0]
    assert jhmm.log_likelihood(state.model, x) > jhmm.log_likelihood(model, x)
    assert jhmm.num_parameters(fit) == {"transition": 2 + 3 + 6, "model": 2 + 1 + 6}[name]
    errors = jhmm.standard_errors(fit, x)
    assert 0.01 < np.max(errors.transition.chances if name == "transition" else errors.rate) < 0.06

    jhmm.save(tmp_path / "fit.npz", fit)
    chex.assert_trees_all_equal(jhmm.load(tmp_path / "fit.npz"), fit)


def test_rules_reach_their_fields():
    prior = {"transition.chances": jhmm.priors.Normal(0, 1e-3)}
    fit = jhmm.fit_em(MODELS["transition"], draws("transition"), freeze="transition.chances[0]", prior=prior)
    assert_probs_close(fit.model.transition.chances, [0.1, 0.5, 0.5], atol=1e-3)


def test_the_checks_pass_them_and_find_faults():
    class Leaky(Cycle):
        def operator(self):
            return jhmm.chain.Matrix.of(jnp.diag(self.chances))

    class Renumbered(Cycle):
        exchangeable = True

    testing.check_transition(MODELS["transition"].transition)
    testing.check_model(MODELS["model"])
    for structure, message in ((Leaky, "add up to 1"), (Renumbered, "permute")):
        with pytest.raises(AssertionError, match=message):
            testing.check_transition(structure([0.1, 0.2, 0.3]))
    with pytest.raises(ValueError, match="disagree on the number of states"):
        Restless([0.5, 0.5], 0.1, unit(0, 1, 2))


@pytest.mark.parametrize(
    "structure",
    [
        transitions.Banded([[0.8, 0.2], [0.7, 0.3], [1, 0]]),
        transitions.HigherOrder(np.array([[[0.9, 0.1], [0.3, 0.7]], [[0.6, 0.4], [0.2, 0.8]]])),
        transitions.Logistic([[[0], [1]], [[-1], [0]]], [[0, -1], [-2, 0]]),
    ],
    ids=lambda structure: type(structure).__name__,
)
def test_built_in_structures_pass_the_check(structure):
    testing.check_transition(structure, covariates=np.random.default_rng(0).normal(size=(512, 1)))


class Waits(emissions.Emission):
    means: jax.Array = jhmm.parameter("positive", axes="K")
    support = "positive"

    def log_density(self, x):
        seen = ~jnp.isnan(x[:, None])
        return jnp.where(seen, -jnp.where(seen, x[:, None], 0) / self.means[None] - jnp.log(self.means[None]), 0)

    def statistics(self, x, weights):
        return jnp.stack([~jnp.isnan(x), jnp.nan_to_num(x)]) @ weights

    def update(self, statistics, rules):
        return self.replace_unchecked(means=statistics[1] / statistics[0])


def test_a_closed_form_of_ones_own_gives_way_to_newton_under_rules():
    x, labels = np.random.default_rng(0).exponential([1, 5, 9], (40, 3)).ravel(), np.arange(120) % 3
    model, data = jhmm.Mixture([0.2, 0.3, 0.5], Waits([2, 2, 2])), jhmm.sequence(x, labels=labels)
    assert_log_close(jhmm.em_step(model, data)[0].emission.means, x.reshape(40, 3).mean(0))
    tied = jhmm.em_step(model, data, freeze="emission.means[0]", tie="emission.means[1:]")[0]
    assert_log_close(tied.emission.means, [2, *2 * [reference.f64(x[labels > 0]).mean()]])
    with pytest.raises(ValueError, match="does not define objective"):
        jhmm.m_step(model, jhmm.e_step(model, data), freeze="emission.means[0]")
