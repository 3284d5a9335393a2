import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

import jhmm
from jhmm import emissions, priors
from jhmm.parameters.reading import read_rules
from jhmm.parameters.space import log_prior
from tests import reference
from tests.models import FAMILIES, KEY, assert_log_close, assert_probs_close, emit, random_emission, random_table


@jax.jit
def refit(emission, x, weights):
    return emission.update(emission.statistics(x, weights), read_rules(emission))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("gaps", [0, 0.02, 0.4])
def test_density_and_m_step_agree_with_float64(family, gaps):
    rng = np.random.default_rng(0)
    emission = random_emission(rng, family, 3, harsh=False)
    x, weights = emit(rng, emission, rng.integers(0, 3, 150), gaps), rng.dirichlet(np.ones(3), 150)
    assert_log_close(emission.log_prob(x), reference.scores(emission, x))
    fitted = refit(emission, x, weights)
    for name, expected in reference.fit_emission(emission, x, weights).items():
        assert_log_close(getattr(fitted, name), expected)


@pytest.mark.parametrize("family", FAMILIES)
def test_samples_give_the_parameters_back(family):
    emission, states = random_emission(np.random.default_rng(1), family, 3, harsh=False), np.arange(30_000) % 3
    x = emission.sample(KEY, jnp.asarray(states))
    assert_log_close(emission.mean(), [np.mean(x[states == k], 0) for k in range(3)], rtol=0.03, atol=0.05)
    for name, value in reference.fit_emission(emission, x, np.eye(3)[states]).items():
        assert_log_close(getattr(emission, name), value, rtol=0.05, atol=0.02 if family == "Categorical" else 0.05)


def test_a_large_alphabet_with_zeros():
    rng, states = np.random.default_rng(2), np.arange(20_000) % 2
    emission = emissions.Categorical(random_table(rng, (2, 100), harsh=True))
    x = np.asarray(emission.sample(KEY, jnp.asarray(states)))
    assert np.all(np.asarray(emission.probs)[states, x] > 1e-6)
    fitted = refit(emission, np.where(np.arange(20_000) < 10, np.nan, x), np.eye(2)[states])
    assert_probs_close(fitted.probs, reference.fit_emission(emission, x[10:], np.eye(2)[states[10:]])["probs"], 1e-6)
    assert_probs_close(fitted.probs, emission.probs, 0.01)


@pytest.mark.parametrize(("size", "full"), [(50, False), (20, True), (21, True)])
def test_many_features(size, full):
    """Sums over few features are written out, and those over many are not."""
    rng = np.random.default_rng(3)
    means, factors = rng.normal(size=(2, size)), rng.normal(size=(2, size, 2 * size))
    if full:
        emission = emissions.Gaussian(means, factors @ factors.swapaxes(1, 2))
    else:
        emission = emissions.DiagonalGaussian(means, 1 + rng.random((2, size)))
    x = np.concatenate([emit(rng, emission, np.arange(6) % 2, gaps) for gaps in (0, 0.1)])
    assert_log_close(emission.log_prob(x), reference.scores(emission, x))


def test_poisson_is_accurate_from_zero_to_millions():
    emission = emissions.Poisson([0, 1e-20, 0.5, 15.5, 1000, 5e6])
    x = np.array([0, 1, 2, 15, 16, 17, 990, 4_999_000, 5_000_000])
    assert_log_close(emission.log_prob(x), reference.scores(emission, x), atol=1e-4)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize(
    ("family", "prior", "freeze"),
    [
        ("Categorical", np.array([0.5, 1, 2, 3]), ()),
        ("Poisson", priors.Gamma([2, 5, 9], 0.5), ()),
        ("Normal", None, "emission.means"),
        ("DiagonalGaussian", priors.NormalInverseGamma([1, 0, -1], 3, 2, 5), ()),
        ("Gaussian", priors.NormalInverseWishart([1, 0, -1], 3, 5, np.eye(3) + 1), ()),
        ("Gaussian", priors.NormalInverseWishart(0, 0, 5, np.eye(3)), "emission.means"),
    ],
)
def test_m_steps_with_priors_ties_and_frozen_means_are_optimal(family, prior, freeze, tied, float64):
    """The gradient of an objective built from JAX's own densities vanishes there."""
    rng = np.random.default_rng(4)
    emission, states = random_emission(rng, family, 3, harsh=False), rng.integers(0, 3, 30)
    x = emit(rng, emission, states)
    if tied and family in FAMILIES[2:]:
        name = "covariances" if family == "Gaussian" else "scales"
        emission = emission.replace(tied=True, **{name: getattr(emission, name)[np.zeros(3, int)]})
    model, data = jhmm.HMM(np.full(3, 1 / 3), np.full((3, 3), 1 / 3), emission), jhmm.sequence(x, labels=states)
    fitted = jhmm.em_step(model, data, prior={"emission": prior}, freeze=freeze)[0]
    free, rebuild = jhmm.unconstrain(fitted, freeze=("initial", "transition", *([freeze] if freeze else [])))

    def objective(free):
        with jax.numpy_rank_promotion("allow"):
            return log_joint(rebuild(free).emission, x, states, prior)

    assert np.abs(ravel_pytree(jax.jit(jax.grad(objective))(free))[0]).max() < 1e-5
    if prior is not None:  # the objective that EM reports holds the same prior
        read, moved = (
            read_rules(fitted.emission, prior=prior),
            rebuild(jax.tree.map(lambda v: v + 0.1, free)).emission,
        )
        with jax.numpy_rank_promotion("allow"):
            change = log_joint(moved, x[:0], states[:0], prior) - log_joint(fitted.emission, x[:0], states[:0], prior)
        assert_log_close(log_prior(moved, read) - log_prior(fitted.emission, read), change)
    if freeze:
        assert np.array_equal(fitted.emission.means, emission.means)


def log_joint(emission, x, states, prior):
    stats = jax.scipy.stats
    if isinstance(emission, emissions.Categorical):
        return (
            jnp.log(emission.probs[states, x.astype(int)]).sum()
            + stats.dirichlet.logpdf(emission.probs.T, prior + 1).sum()
        )
    if isinstance(emission, emissions.Poisson):
        of_prior = stats.gamma.logpdf(emission.rates, reference.f64(prior.shape), scale=1 / prior.rate).sum()
        return stats.poisson.logpmf(reference.f64(x), emission.rates[states]).sum() + of_prior
    if isinstance(emission, emissions.Gaussian):
        means, covariances = emission.means, emission.covariances
        total = stats.multivariate_normal.logpdf(x, means[states], covariances[states]).sum()
        if prior.mean_count:
            total += stats.multivariate_normal.logpdf(means, prior.mean, covariances / prior.mean_count).sum()
        traces = jnp.trace(prior.scale @ jnp.linalg.inv(covariances), axis1=1, axis2=2)
        return total - 0.5 * jnp.sum((prior.degrees + 4) * jnp.linalg.slogdet(covariances)[1] + traces)
    total = stats.norm.logpdf(x, emission.means[states], emission.scales[states]).sum()
    if prior is None:
        return total
    variances = emission.scales**2
    total += stats.norm.logpdf(emission.means, prior.mean, jnp.sqrt(variances / prior.mean_count)).sum()
    return total + jnp.sum(
        stats.gamma.logpdf(1 / variances, prior.shape, scale=1 / prior.scale) - 2 * jnp.log(variances)
    )


def test_poisson_draws_keep_their_spread_at_large_rates():
    rates, states = np.array([9e3, 2e4, 1e8, 2e9]), np.arange(80_000) % 4
    x = reference.f64(emissions.Poisson(rates).sample(KEY, jnp.asarray(states))).reshape(-1, 4)
    assert_probs_close((x.mean(0) - rates) / np.sqrt(rates), 0, atol=0.03)
    assert_log_close(x.var(0), rates, rtol=0.04)


@pytest.mark.parametrize("shape", [(3,), (3, 20)])
def test_many_small_counts_are_scored_by_products(shape):
    rng = np.random.default_rng(4)
    rates = rng.gamma(1, 3, shape).clip(max=12)
    rates.flat[:2] = 0, 1e-30
    emission = emissions.Poisson(rates)
    x = emit(rng, emission, rng.integers(0, 3, 3000 // rates[0].size), gaps=0.1)
    x[0] = np.nan
    for largest in (32, 1e5):  # the second is too large for products
        x.flat[-1] = largest
        scores = emission.log_prob(x)
        assert_log_close(scores, reference.scores(emission, x), rtol=1e-6)
        assert not scores[0].any()
    x.flat[-1] = 0
    weights = rng.random(scores.shape) * np.isfinite(reference.scores(emission, x))
    slopes = jax.jit(jax.grad(lambda own: jnp.sum(weights * jnp.where(weights > 0, own.log_density(x), 0))))(emission)
    events, steps = weights.T @ np.nan_to_num(x), weights.T @ ~np.isnan(x)
    assert_log_close(slopes.rates, events / np.maximum(rates, 1e-30) - steps, rtol=1e-4, atol=1e-3)


def test_like_channels_are_mapped_and_keep_their_own_values():
    rng = np.random.default_rng(5)
    names = {"z": "Poisson", "a": "Normal", "y": "Poisson", "b": "Poisson", "c": "Poisson"}
    parts = {name: random_emission(rng, family, 3, harsh=False) for name, family in names.items()}
    x = {name: emit(rng, part, rng.integers(0, 3, 40), gaps=0.1) for name, part in parts.items()}
    emission, weights = emissions.Independent(parts), rng.random((40, 3), np.float32)
    assert_log_close(emission.log_prob(x), sum(reference.scores(parts[name], x[name]) for name in names))
    statistics, invalid = jax.jit(lambda x: (emission.statistics(x, weights), emission.invalid(x)))(
        x | {"c": x["c"] - 1}
    )
    np.testing.assert_array_equal(invalid, x["c"] == 0)
    for name in "zyb":
        steps, events = statistics[name]
        assert_log_close(events / steps, reference.fit_emission(parts[name], x[name], weights)["rates"])


def test_gaps_among_too_many_features_to_list_their_patterns():
    rng = np.random.default_rng(6)
    factors = rng.normal(size=(2, 5, 10))
    emission = emissions.Gaussian(rng.normal(size=(2, 5)), factors @ factors.swapaxes(1, 2))
    x, weights = emit(rng, emission, np.arange(150) % 2, gaps=0.3), rng.dirichlet(np.ones(2), 150)
    fitted = refit(emission, x, weights)
    for name, expected in reference.fit_emission(emission, x, weights).items():
        assert_log_close(getattr(fitted, name), expected)
