"""Pseudo-residuals and dwell times."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import jhmm
from jhmm import emissions, transitions
from jhmm.data.containers import Steps
from jhmm.emissions.tails import map_tails, tails_of
from tests import zoo
from tests.models import KEY, STICKY, gaussian_pair, simulate, unit


class Laplace(emissions.Density):
    centres: jax.Array = emissions.parameter("location")
    widths: jax.Array = emissions.parameter("scale")

    def logpdf(self, x):
        return -jnp.log(2 * self.widths) - abs(x - self.centres) / self.widths


class LaplaceWithTails(Laplace):
    def to_scipy(self):
        return stats.laplace(self.centres, self.widths)


def looks_normal(z):
    z = np.asarray(z)[~np.isnan(z)]
    return stats.kstest(z, "norm").pvalue > 1e-3 and abs(np.corrcoef(z[1:], z[:-1])[0, 1]) < 3.5 / np.sqrt(len(z))


def test_right_models_give_normal_residuals_and_wrong_ones_do_not():
    rng = np.random.default_rng(0)
    counts = jhmm.HMM([0.5, 0.5], STICKY, emissions.Poisson([0.5, 4]))
    for model, other in [(gaussian_pair(), unit(0.5, 2)), (counts, emissions.Poisson([1.5, 2]))]:
        x = simulate(rng, model, 2000, gaps=0.1)[0]
        z = jhmm.pseudo_residuals(model, x, key=KEY)
        np.testing.assert_array_equal(np.isnan(z), np.isnan(x))
        assert looks_normal(z)
        assert not looks_normal(jhmm.pseudo_residuals(model.replace(emission=other), x, key=KEY))
        memoryless = model.replace(transition=[[2 / 3, 1 / 3]] * 2)  # with the right histogram
        assert not looks_normal(jhmm.pseudo_residuals(memoryless, x, key=KEY))
    with pytest.raises(ValueError, match="pass key="):
        jhmm.pseudo_residuals(counts, x)


@pytest.mark.parametrize("name", ["covariates", "emission order 3", "HSMM", "factorial", "coupled", "network"])
def test_other_models(name):
    model = zoo.CASES[name].model
    x, covariates, _ = zoo.draw(model, 1000, gaps=0.1)
    z = jhmm.pseudo_residuals(model, jhmm.sequence(x, covariates=covariates), key=KEY)
    assert jax.tree.map(np.shape, z) == jax.tree.map(np.shape, x)
    assert all(looks_normal(column) for leaf in jax.tree.leaves(z) for column in np.reshape(leaf, (1000, -1)).T)


def test_a_markov_chain():
    rng, matrix, x = np.random.default_rng(0), np.array([[0.8, 0.2, 0], [0.1, 0.3, 0.6], [0.5, 0, 0.5]]), [0]
    for _ in range(999):
        x.append(rng.choice(3, p=matrix[x[-1]]))
    chain = jhmm.MarkovChain.from_matrix([1, 0, 0], matrix)
    assert looks_normal(jhmm.pseudo_residuals(chain, x, key=KEY))
    np.testing.assert_allclose(jhmm.dwell_times(chain), [5, 1 / 0.7, 2], rtol=1e-5)


def test_both_tails_many_sequences_and_named_columns():
    model = jhmm.HMM(
        [0.6, 0.4], STICKY, emissions.DiagonalGaussian([[0, 5], [3, 5]], [[1, 2]] * 2, features=["a", "b"])
    )
    frame = pd.DataFrame({"b": [7, -195, np.nan], "a": [1, 60, -60]})
    z = jhmm.pseudo_residuals(model, jhmm.split(frame, by=[2, 0, 1])).to_rows()
    far = [
        -special.ndtri_exp(np.log(0.4) + stats.norm.logsf(57)),
        special.ndtri_exp(np.log(0.6) + stats.norm.logsf(60)),
    ]
    near = stats.norm.ppf(0.6 * stats.norm.cdf(1) + 0.4 * stats.norm.cdf(-2))
    np.testing.assert_allclose(z, [[near, 1], [far[0], -100], [far[1], np.nan]], rtol=1e-5)


COUNTS, LINES = np.arange(80.0), ([[0.5], [-1]], [0.2, 1])
FAMILIES = [
    (emissions.Categorical([[0.2, 0, 0.8], [0.5, 0.3, 0.2]]), np.arange(3.0)),
    (emissions.Binomial([0.2, 0.7], 5), np.arange(6.0)),
    (emissions.NegativeBinomial([1, 4], [2, 9]), COUNTS),
    (emissions.ZeroInflated([0.3, 0], emissions.Poisson([2, 5])), COUNTS),
    (emissions.Mixture([[0.3, 0.7], [0.9, 0.1]], emissions.Poisson([1, 3, 5, 9])), COUNTS),
    (emissions.PoissonRegression(*LINES), COUNTS),
    (emissions.LogisticRegression(*LINES), np.arange(2.0)),
    (emissions.NoisyOrRegression([[0.5], [0.1]], [0.2, 0.3]), np.arange(2.0)),
    (emissions.Gamma([2, 5], [3, 9]), np.linspace(0.5, 9, 800)),
    (emissions.LogNormal([0, 1], [0.5, 1]), np.linspace(0.5, 9, 800)),
    (emissions.StudentT([0, 3], [1, 2], [3, 9]), np.linspace(0.5, 9, 800)),
    (emissions.VonMises([3, -1], [2, 0.5]), np.linspace(-3.1415, 3.1415, 800)),
    (emissions.Mixture([[0.3, 0.7], [0.9, 0.1]], unit(1, 4)), np.linspace(0.5, 9, 800)),
    (emissions.ZeroInflated([0.3, 0.1], emissions.Gamma([2, 5], [3, 9])), np.linspace(0.5, 9, 800)),
    (LaplaceWithTails([1, 4], [1, 2]), np.linspace(0.5, 9, 800)),
]


@pytest.mark.parametrize(("family", "grid"), FAMILIES, ids=[type(family).__name__ for family, _ in FAMILIES])
def test_distribution_functions_add_up_the_densities(family, grid):
    steps = Steps(grid, None, np.ones((len(grid), 1)))
    densities = np.exp(jax.jit(type(family).scores)(family, steps))
    with np.errstate(divide="ignore"):
        below, equal, above = map(np.exp, tails_of(family, family.read(steps)))
    np.testing.assert_allclose(below + equal + above, 1, rtol=1e-6)
    if family.is_discrete:
        np.testing.assert_allclose(equal, densities, atol=1e-6)
        np.testing.assert_allclose(below, densities.cumsum(0) - densities, atol=1e-5)
    else:
        slopes = np.diff(below, axis=0) / np.diff(grid)[:, None]
        np.testing.assert_allclose(slopes, (densities[1:] + densities[:-1]) / 2, atol=1e-3)


def test_a_multinomial_count_is_binomial_given_the_counts_seen():
    family, x = emissions.Multinomial([[0.2, 0.3, 0.5]]), np.array([[1, 2, 3], [1, 2, np.nan]])
    equal = map_tails(lambda tails: np.exp(tails.equal[:, 0, 0]), tails_of(family, family.read(Steps(x))))
    np.testing.assert_allclose(equal, stats.binom.pmf(1, [6, 3], [0.2, 0.4]), rtol=1e-6)


def test_what_has_no_residuals_says_why():
    with pytest.raises(ValueError, match=r"Laplace has no distribution function.*to_scipy"):
        jhmm.pseudo_residuals(jhmm.Mixture([1], Laplace([0], [1])), [0.0])
    with pytest.raises(ValueError, match="outside jit"):
        jax.eval_shape(jhmm.pseudo_residuals, gaussian_pair(), np.zeros(3))


def test_dwell_times_by_their_definitions():
    def check(model, expected, *covariates):
        np.testing.assert_allclose(jhmm.dwell_times(model, *covariates), expected, rtol=1e-5)

    check(gaussian_pair().replace(transition=[[1, 1e-9], [0.2, 0.8]]), [1e9, 5])
    check(gaussian_pair().replace(transition=transitions.Switch(2, 0.1)), [10, 10])
    check(gaussian_pair().replace(transition=transitions.Banded.left_to_right(2)), [2, np.inf])
    check(gaussian_pair().replace(transition=transitions.HigherOrder([STICKY] * 2)), [10, 5])
    check(jhmm.HSMM([1, 0], [[0, 1], [1, 0]], [[0.5, 0, 0.5], [0, 0, 1]], unit(0, 1)), [2, 3])
    check(jhmm.Mixture([0.75, 0.25], unit(0, 1)), [4, 4 / 3])
    check(jhmm.HMMMixture([1], [[1, 0]], [STICKY], unit(0, 1)), [[10, 5]])
    check(jhmm.FactorialHMM([[1, 0]] * 2, [STICKY, transitions.Switch(2, 0.5)], unit(0, 1, 2, 3)), [[10, 5], [2, 2]])
    varying = gaussian_pair().replace(transition=transitions.Logistic([[[0], [1]], [[0], [0]]], np.zeros((2, 2))))
    check(varying, [1 + np.exp(-2), 2], [2.0])
    with pytest.raises(ValueError, match="depend on covariates"):
        jhmm.dwell_times(varying)


@pytest.mark.parametrize("name", ["coupled", "network"])
def test_dwell_times_of_chains_that_move_each_other(name):
    model = zoo.CASES[name].model
    states, expected = zoo.draw(model, 1000)[2], jhmm.dwell_times(model)
    for chain in expected if isinstance(expected, dict) else range(len(expected)):
        runs = np.array(jhmm.to_segments(states[chain]))
        means = np.bincount(runs[:, 2], runs[:, 1] - runs[:, 0]) / np.bincount(runs[:, 2])
        np.testing.assert_allclose(expected[chain], means, rtol=0.15)
