"""Every family against SciPy, and through the check that users run on theirs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import optimize

import jhmm
from jhmm import emissions as e
from jhmm.parameters.maximizing import maximized
from jhmm.parameters.rules import Rules
from jhmm.testing import check_family
from tests import reference
from tests.models import KEY, assert_log_close, unit


class Laplace(e.Density):
    centres: jax.Array = e.parameter("location")
    widths: jax.Array = e.parameter("scale")

    def logpdf(self, x):
        return -jnp.log(2 * self.widths) - abs(x - self.centres) / self.widths


COVARIATES = np.random.default_rng(0).normal(size=(512, 2)).astype(np.float32)
CORRELATED = [[[1, 0.5], [0.5, 2]], [[0.5, -0.2], [-0.2, 1]]]
LINES = [[1, -0.5], [0.2, 0.7]], [0.5, -0.3]
EXAMPLES = {
    "Categorical": e.Categorical([[0.7, 0.2, 0.1], [0, 0.4, 0.6]]),
    "Poisson": e.Poisson([2, 9]),
    "Poisson vector": e.Poisson([[2, 0.5], [9, 4]]),
    "Weibull": e.Weibull([0.8, 4], [1, 6]),
    "Beta": e.Beta([[0.7, 40], [5, 2]], [[2, 60], [3, 2]]),
    "WrappedCauchy": e.WrappedCauchy([3, -1], [0.3, 0.9]),
    "Normal": unit(0, 3),
    "DiagonalGaussian": e.DiagonalGaussian([[0, 1], [3, 0]], [[1, 2], [1, 1]]),
    "Gaussian": e.Gaussian([[0, 1], [3, 0]], CORRELATED),
    "Bernoulli": e.Bernoulli([[0.2, 1, 0.5], [0.9, 0.3, 0]]),
    "Binomial": e.Binomial([0.2, 0.7], 12),
    "Multinomial": e.Multinomial([[0.5, 0.3, 0.2], [0.1, 0.3, 0.6]], 8),
    "NegativeBinomial": e.NegativeBinomial([2, 20], [0.8, 5]),
    "Gamma": e.Gamma([[1, 5], [30, 2]], [[0.6, 3], [40, 2]]),
    "LogNormal": e.LogNormal([0, 2], [1, 0.3]),
    "VonMises": e.VonMises([3, -1], [0.7, 50]),
    "StudentT": e.StudentT([0, 5], [1, 2], [3, 8]),
    "Independent": e.Independent({"step": e.ZeroInflated([0.3, 0.1], e.Gamma([1, 4], [2, 3])), "n": e.Poisson([1, 4])}),
    "Mixture": e.Mixture([[0.3, 0.7], [0.5, 0.5]], unit(0, 4, 9, 14)),
    "shared Mixture": e.Mixture([[0.3, 0.7, 0], [0.2, 0.2, 0.6]], e.Poisson([1, 9, 25])),
    "ZeroInflated": e.ZeroInflated([0.3, 0.1], e.PoissonRegression(LINES[0], [1.5, 1])),
    "LinearRegression": e.LinearRegression(*LINES, [1, 0.5]),
    "LogisticRegression": e.LogisticRegression(*LINES),
    "Autoregression": e.Autoregression(
        np.random.default_rng(1).uniform(-0.3, 0.3, (2, 2, 2, 2)), [[0, 1], [2, 0]], CORRELATED
    ),
    "AdditiveGaussian": e.AdditiveGaussian([[[0, 0], [3, 1]], [[0, 1], [1, 5], [-2, 2]]], CORRELATED[0]),
    "NoisyOr": e.NoisyOr([[0.8, 0.3, 0], [0.2, 0.7, 0.6]], [0.1, 0.2, 0.15]),
    "NoisyOrRegression": e.NoisyOrRegression([[0.8, 0.3], [0.2, 0.6]], [0.1, 0.3]),
}


def regressed(base, *paths):
    fields, rng = dict(base.fields()), np.random.default_rng(3)
    return e.Regression(base, {path: rng.normal(0, 0.3, (*fields[path].value.shape, 2)) for path in paths})


EXAMPLES |= {
    "Regression on Gamma": regressed(e.Gamma([1, 5], [0.8, 6]), "means", "shapes"),
    "Regression on Categorical": regressed(EXAMPLES["Categorical"], "probs"),
    "Regression on Autoregression": regressed(e.Autoregression([[0.5], [-0.3]], [0, 4], [1, 2]), "intercepts"),
}


def covariates_of(name):
    return 1.0 * (COVARIATES > 0) if name == "NoisyOrRegression" else COVARIATES


def draws(name, gaps=0.05):
    emission, rng = EXAMPLES[name], np.random.default_rng(2)
    x = jax.jit(type(emission).sample)(emission, KEY, jnp.arange(512) % emission.num_states, covariates_of(name))
    return jax.tree.map(lambda values: np.where(rng.random(values.shape) < gaps, np.nan, values), x)


@pytest.mark.parametrize("name", EXAMPLES)
def test_families_conform_and_agree_with_scipy(name):
    emission, covariates = EXAMPLES[name], covariates_of(name)
    check_family(emission, covariates=covariates)
    x, covariates = jax.tree.map(lambda values: values[:60], (draws(name), covariates))
    scores = jhmm.condition_after_gaps(emission).log_prob(jhmm.sequence(x, covariates=covariates))
    assert_log_close(scores, reference.scores(emission, x, covariates))


@pytest.mark.parametrize(
    ("emission", "x"),
    [
        (e.Gamma([1e-6, 1, 1e6], [0.01, 1e5, 3]), [1e-20, 1e-6, 0.999, 1, 1.004, 2e6]),
        (e.NegativeBinomial([1e-4, 1e5, 30], [1e-3, 50, 1e7]), [0, 1, 17, 31, 90_000, 100_000]),
        (e.StudentT([0, 0, 1e3], [1, 1e-3, 5], [0.05, 1e7, 5]), [0, 1e-3, -1, 1e3, 1e8, 7]),
        (e.VonMises([0, 3.1, -2], [1e-6, 1e4, 31]), [0, 3.1, 3.11, -3.14, 6, -2]),
        (e.Beta([0.01, 3e4, 2], [0.02, 1e4, 1e5]), [1e-20, 1e-5, 0.5, 0.75, 0.752, 0.9999]),
        (e.Weibull([0.05, 300, 2], [1, 5, 1e6]), [1e-20, 1e-3, 4.9, 5, 5.01]),
        (e.WrappedCauchy([0, 3.1, -2], [0, 0.9999, 0.5]), [0, 3.1, 3.11, -3.14, 6, -2]),
        (e.Binomial([0, 1e-6, 0.4, 1], 100_000), [0, 1, 39_900, 40_000, 99_999, 100_000]),
        (e.Multinomial([[0.2, 0.3, 0.5], [0, 0.5, 0.5]]), [[20_010, 29_990, 50_000], [0, 0, 0], [0, 3, np.nan]]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_densities_stay_accurate_at_extreme_parameters(emission, x):
    assert_log_close(emission.log_prob(np.float32(x)), reference.scores(emission, np.float32(x)), atol=1e-4)


@pytest.mark.parametrize(
    "name", ["NegativeBinomial", "Gamma", "VonMises", "StudentT", "LogisticRegression", "LinearRegression"]
)
def test_one_m_step_from_afar_finds_what_a_numerical_optimiser_finds(name):
    emission, x, weights = EXAMPLES[name], draws(name), 0.02 + np.eye(2)[np.arange(512) % 2]
    far = emission.permute(jnp.array([1, 0]))
    steps = jhmm.sequence(x, covariates=COVARIATES).steps
    fitted = jax.jit(lambda far, steps: maximized(far, far.statistics(far.read(steps), weights), Rules()))(far, steps)
    flat = ravel_pytree(emission)[0]
    leaves, structure = jax.tree.flatten(emission)
    edges = np.cumsum([leaf.size for leaf in leaves])[:-1]

    def loss(flat):
        parts = [part.reshape(leaf.shape) for part, leaf in zip(np.split(flat, edges), leaves, strict=True)]
        return np.nan_to_num(
            -np.sum(weights * reference.scores(jax.tree.unflatten(structure, parts), x, COVARIATES)), nan=1e9
        )

    found = reference.f64(ravel_pytree(fitted)[0])
    assert loss(found) < optimize.minimize(loss, found, method="Nelder-Mead", options={"maxfev": 400}).fun + 1e-3
    assert loss(found) < loss(reference.f64(flat))


def test_a_family_from_a_log_density_alone():
    rng = np.random.default_rng(3)
    states = np.repeat([0, 1, 0, 1], 100)
    x = 1e4 + 1e3 * rng.laplace(8 * states, 1 + states)
    fit = jhmm.fit(KEY, Laplace, x, 2, num_restarts=2)
    assert fit.converged
    for k, own in enumerate((x[states == 0], x[states == 1])):
        assert fit.model.emission.centres[k] == pytest.approx(np.median(own), abs=30)
        assert fit.model.emission.widths[k] == pytest.approx(np.mean(abs(own - np.median(own))), rel=0.01)
    with pytest.raises(ValueError, match="does not define draw"):
        jhmm.sample(KEY, fit.model, 3)


def test_the_check_passes_a_sound_family_and_finds_faults():
    class Unnormalised(Laplace):
        def logpdf(self, x):
            return super().logpdf(x) + 0.5

    class WrongDraws(Laplace):
        def draw(self, key):
            return self.centres + 2 * self.widths * jax.random.laplace(key, self.widths.shape)

    x = np.random.default_rng(4).laplace(np.arange(512) % 2 * 3)
    check_family(Laplace([0, 3], [1, 1]), x)
    for family, message in ((Unnormalised, "add up to 1"), (WrongDraws, "do not follow")):
        with pytest.raises(AssertionError, match=message):
            check_family(family([0, 3], [1, 1]), x)


@pytest.mark.parametrize(
    ("name", "x", "message"),
    [
        ("Bernoulli", np.array([[0, 1, 0], [0, 2, 0]]), "step 1, feature 1 is 2, but must be 0 or 1"),
        ("Binomial", [3, 13], "step 1 is 13.*only 12 trials"),
        ("Multinomial", np.array([[4, 4, 0], [4, 4, 1]]), "step 1.*add up to the 8"),
        ("NegativeBinomial", [1, 0.5], "step 1 is 0.5.*whole"),
        ("LogNormal", [1, 0], "step 1 is 0.*ZeroInflated"),
        ("VonMises", [0, 90], "step 1 is 90.*radians"),
        ("Independent", {"step": [0, 1, -2], "n": [0, 1, 2]}, "channel 'step'.*step 2 is -2"),
        ("Independent", {"step": [1], "m": [1]}, r"has the channels.*\['step', 'n'\]"),
        ("Independent", [1, 2], "one array"),
        ("LinearRegression", [1, 2], "needs covariates"),
        ("LinearRegression", jhmm.sequence([1, 2], covariates=[1, 2]), "1 covariates.*takes 2"),
        ("LinearRegression", jhmm.sequence([1, 2], covariates=[[1, 2], [3, np.nan]]), "step 1, column 1 is nan"),
        ("LinearRegression", jhmm.sequence([1], covariates={"a": [1], "b": [2]}), "columns="),
        ("NoisyOrRegression", jhmm.sequence([1], covariates=[[0, 2]]), "a cause is 0 or 1"),
    ],
)
def test_values_outside_the_support(name, x, message):
    with pytest.raises(ValueError, match=message):
        EXAMPLES[name].log_prob(x)
