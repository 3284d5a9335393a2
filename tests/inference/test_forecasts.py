"""Forecasts against enumeration, SciPy and simulation in NumPy, and draws like the data."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import jhmm
from jhmm import emissions as e
from jhmm import transitions
from tests import reference, zoo
from tests.models import KEY, STICKY, assert_log_close, by_default

NAN = np.nan
LEVELS = np.array([0.01, 0.1, 0.5, 0.9, 0.99])
COUNTS = jhmm.HMM([0.6, 0.4], STICKY, e.Poisson([2, 15]))
SLOPES, INTERCEPTS, SCALES = np.array([[0.7, 0.2], [0.3, -0.4]]), np.array([0.0, 4.0]), np.array([0.3, 1.5])
LAGGED = jhmm.HMM([0.6, 0.4], STICKY, e.Autoregression(SLOPES, INTERCEPTS, SCALES**2))
PAST = np.array([0.3, 1.0, -0.5, 2.0, 1.4, 1.1])


def last_filtered(model, x):
    return reference.solve(*reference.chain_of(model, x)).marginals[-1]


def paths(model, x, horizon, count):
    """Return states drawn after some data, [horizon, count]."""
    rng, matrix = np.random.default_rng(0), reference.dense(model.transition)
    states = [rng.choice(2, count, p=last_filtered(model, x))]
    for _ in range(horizon):
        states.append(1 * (rng.random(count) < matrix[states[-1], 1]))
    return np.array(states[1:]), rng


def autoregress(x, horizon, count):
    states, rng = paths(LAGGED, x, horizon, count)
    values = [np.full(count, x[-2]), np.full(count, x[-1])]
    for z in states:
        values.append(rng.normal(INTERCEPTS[z] + SLOPES[z, 0] * values[-1] + SLOPES[z, 1] * values[-2], SCALES[z]))
    return np.array(values[2:]).T


def summaries(ahead):
    return ahead.mean, ahead.variance, ahead.quantile(LEVELS)


def assert_follows(draws, *summarized):
    """Hold a forecast's moments and quantiles to draws [n, ...], within 4.5 of their standard errors."""
    count, discrete, draws = len(draws), draws.dtype.kind == "i", reference.f64(draws)
    (mean, variance, quantiles), squares = map(reference.f64, summarized), (draws - draws.mean(0)) ** 2
    assert np.all(abs(mean - draws.mean(0)) < 4.5 * draws.std(0) / count**0.5)
    assert np.all(abs(variance - squares.mean(0)) < 4.5 * squares.std(0) / count**0.5)
    for level, x in zip(LEVELS, quantiles, strict=True):
        error = 4.5 * np.sqrt(level * (1 - level) / count)
        assert np.all((draws <= x).mean(0) > level - error)
        assert np.all((draws <= x - discrete).mean(0) < level + error)


def test_counts_agree_with_a_simulation():
    x = np.array([1, 3, 14, 12, 8, NAN])
    states, rng = paths(COUNTS, x, 12, 400_000)
    draws, ahead = rng.poisson(np.array([2, 15])[states]).T, jhmm.forecast(COUNTS, x, 12)
    assert_follows(draws, *summaries(ahead))
    assert np.all(ahead.quantile(LEVELS) % 1 == 0)
    np.testing.assert_array_equal(ahead.quantile(0.9), ahead.quantile(LEVELS)[3])
    own = np.asarray(ahead.sample(KEY, 20_000))
    assert_follows(own, *summaries(ahead))
    assert own.sum(1).var() == pytest.approx(draws.sum(1).var(), rel=0.04)  # independent steps would give a fifth


def test_a_normal_far_from_zero_keeps_its_variance():
    model = jhmm.HMM([0.6, 0.4], STICKY, e.Normal([100_000, 100_004], [1, 2]))
    x = 100_000 + PAST.round()
    states, rng = paths(model, x, 12, 400_000)
    ahead = jhmm.forecast(model, x, 12)
    probs = np.array([last_filtered(model, x) @ np.linalg.matrix_power(STICKY, h + 1) for h in range(12)])
    assert_log_close(ahead.variance, probs @ [1, 4] + 16 * probs.prod(1), rtol=1e-4)
    draws = rng.normal(4 * states, 1 + states)
    np.testing.assert_allclose(ahead.quantile(LEVELS) - 100_000, np.quantile(draws, LEVELS, 1), atol=0.07)


def test_an_autoregression_agrees_with_every_path_and_with_a_simulation():
    ahead = jhmm.forecast(LAGGED, PAST, 30)
    assert ahead.quantile(LEVELS).shape == (5, 30, 1)
    probs, states = last_filtered(LAGGED, PAST), np.arange(2)
    means, covariances = np.tile(PAST[:-3:-1], (2, 1)), np.zeros((2, 2, 2))
    for step, x in enumerate(np.asarray(ahead.quantile(LEVELS))[:, :14, 0].T):
        probs, states = (probs[:, None] * np.array(STICKY)[states]).ravel(), np.tile([0, 1], len(states))
        companions = np.stack([SLOPES[states], np.tile([1, 0], (len(states), 1))], 1)
        means = np.einsum("nij,nj->ni", companions, means.repeat(2, 0)) + np.outer(INTERCEPTS[states], [1, 0])
        covariances = companions @ covariances.repeat(2, 0) @ companions.mT
        covariances[:, 0, 0] += SCALES[states] ** 2
        centres, variances = means[:, 0], covariances[:, 0, 0]
        assert_log_close(ahead.variance[step, 0], probs @ (variances + (centres - probs @ centres) ** 2))
        np.testing.assert_allclose(stats.norm.cdf(x[:, None], centres, variances**0.5) @ probs, LEVELS, atol=3e-4)
    draws, own = autoregress(PAST, 30, 400_000)[..., None], np.asarray(ahead.sample(KEY, 20_000))
    assert_follows(draws, *summaries(ahead))
    assert_follows(own, *summaries(ahead))
    assert own.sum(1).var() == pytest.approx(draws.sum(1).var(), rel=0.04)


@pytest.mark.exhaustive
def test_many_sequences_each_go_on_from_their_last_observation():
    together = jhmm.forecast(LAGGED, [np.r_[PAST, NAN, NAN], PAST[::-1], np.r_[PAST, NAN]], 28)
    alone, reverse = jhmm.forecast(LAGGED, PAST, 30), jhmm.forecast(LAGGED, PAST[::-1], 30)
    for ask in (lambda own: own.marginals, lambda own: own.variance, lambda own: own.quantile(LEVELS)[3]):
        assert_log_close(ask(together), [ask(alone)[2:], ask(reverse)[:28], ask(alone)[1:29]], atol=1e-4)
    draws = together.sample(KEY, 20_000)
    assert draws.shape == (20_000, 3, 28, 1)
    assert_follows(draws, *summaries(together))


@pytest.mark.exhaustive
def test_moments_have_derivatives_and_forecasts_come_out_of_vmap():
    def spread(slopes):
        return jhmm.forecast(LAGGED.replace(emission=e.Autoregression(slopes, INTERCEPTS, SCALES**2)), PAST, 3).variance

    direction = np.array([[1, -0.5], [0.3, 1]])
    slope = jax.jit(jax.grad(lambda step: spread(SLOPES + step * direction)[-1, 0]))(0.0)
    up, down = (spread(SLOPES + step * direction)[-1, 0] for step in (3e-3, -3e-3))
    assert slope == pytest.approx(float(up - down) / 6e-3, rel=5e-3)

    x, models = np.arange(6), [COUNTS, COUNTS.replace(emission=e.Poisson([4, 40]))]
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *models)
    both, each = jax.vmap(lambda own: jhmm.forecast(own, x, 12))(stacked), [jhmm.forecast(own, x, 12) for own in models]
    assert_log_close(both.variance, [own.variance for own in each])
    np.testing.assert_array_equal(both.quantile(LEVELS), [own.quantile(LEVELS) for own in each])


@pytest.mark.parametrize("name", by_default(["covariates", "HSMM", "factorial", "network", "continuous"]))
def test_draws_moments_and_quantiles_agree_in_every_kind_of_model(name):
    """The draws come from the samplers, which share no code with the other two."""
    model = zoo.CASES[name].model
    x, covariates, _ = zoo.draw(model, 12)
    ahead = jhmm.forecast(
        model, jhmm.sequence(zoo.head(x, 8), **zoo.given(covariates[:8])), **zoo.given(covariates[8:])
    )
    jax.tree.map(assert_follows, ahead.sample(KEY, 20_000), *summaries(ahead))


class Gumbel(e.Density):
    modes: jax.Array = jhmm.parameter("location")
    widths: jax.Array = jhmm.parameter("scale")

    def logpdf(self, x):
        z = (x - self.modes) / self.widths
        return -z - jnp.exp(-z) - jnp.log(self.widths)


class Geometric(e.Density):
    chances: jax.Array = jhmm.parameter("probability")
    support = "count"

    def logpdf(self, x):
        return x * jnp.log1p(-self.chances) + jnp.log(self.chances)


FAMILIES = {
    "negative binomial": (e.NegativeBinomial([8], [2]), stats.nbinom(2, 0.2)),
    "binomial": (e.Binomial([0.3], "tries"), stats.binom(20, 0.3)),
    "symbols": (
        e.Categorical([[0.5, 0.25, 0.25]], [7, -1, 2]),
        stats.rv_discrete(values=([-1, 2, 7], [0.25, 0.25, 0.5])),
    ),
    "gamma": (e.Regression(e.Gamma([2], [3]), {"means": [[0.05]]}, "tries"), stats.gamma(3, scale=2 * np.e / 3)),
    "log-normal": (e.LogNormal([1], [0.5]), stats.lognorm(0.5, scale=np.e)),
    "narrow Weibull": (e.Weibull([300], [2]), stats.weibull_min(300, scale=2)),
    "wide Weibull": (e.Weibull([0.7], [2]), stats.weibull_min(0.7, scale=2)),
    "beta": (e.Beta([2], [5]), stats.beta(2, 5)),
    "t": (e.StudentT([1], [2], [5]), stats.t(5, 1, 2)),
    "heavy t": (e.StudentT([1], [2], [1.5]), stats.t(1.5, 1, 2)),
    "line": (e.LinearRegression([[0.5]], [1], [2]), stats.norm(11, 2)),
    "log-linear": (e.PoissonRegression([[0.1]], [0]), stats.poisson(np.e**2)),
    "logistic": (e.LogisticRegression([[0.05]], [-1]), stats.bernoulli(0.5)),
    "own": (Gumbel([500], [0.5]), stats.gumbel_r(500, 0.5)),
    "own counts": (Geometric([0.2]), stats.geom(0.2, -1)),
}


def at_twenty(family, missing):
    data = jhmm.sequence(missing, covariates={"tries": [1]})
    return jhmm.forecast(jhmm.Mixture([1], family), data, covariates={"tries": [20]})


@pytest.mark.exhaustive
def test_families_agree_with_scipy():
    family = e.Independent({name: own for name, (own, _) in FAMILIES.items()})
    ahead = at_twenty(family, dict.fromkeys(FAMILIES, np.array([NAN])))
    means, variances, quantiles = ahead.mean, ahead.variance, ahead.quantile(LEVELS)
    for name, (_, expected) in FAMILIES.items():
        found = np.r_[means[name], variances[name], quantiles[name][:, 0]]
        np.testing.assert_allclose(found, np.r_[expected.stats(), expected.ppf(LEVELS)], rtol=1e-4, err_msg=name)


@pytest.mark.exhaustive
def test_zeros_mixtures_angles_and_text_side_by_side():
    channels = {
        "rain": e.ZeroInflated([0.3], e.Mixture([[0.5, 0.5]], e.Gamma([1, 6], [1, 1]))),
        "heading": e.VonMises([3], [4]),
        "sky": e.Categorical([[0.2, 0.8]], ["clear", "grey"]),
    }
    ahead = at_twenty(e.Independent(channels), dict.fromkeys(channels, np.array([NAN])))
    variances, quantiles = ahead.variance, ahead.quantile(LEVELS)
    rain = np.asarray(quantiles["rain"][:, 0])
    assert rain[:2].tolist() == [0, 0]
    assert_log_close(1 - 0.35 * (np.exp(-rain[2:]) + np.exp(-rain[2:] / 6)), LEVELS[2:])
    assert_log_close(variances["rain"], [0.35 * (2 + 72) - (0.35 * 7) ** 2])
    assert_log_close(quantiles["heading"][:, 0], 3 + stats.vonmises.ppf(LEVELS, 4))
    assert_log_close(variances["heading"], [1 - stats.vonmises.expect(np.cos, (4,)).real])
    assert np.isnan(np.r_[variances["sky"], quantiles["sky"][:, 0]]).all()
    assert np.mean(ahead.sample(KEY, 4000)["sky"] == "grey") == pytest.approx(0.8, abs=0.03)


def test_what_has_no_answer_says_why():
    ahead = jhmm.forecast(COUNTS, np.arange(6), 12)
    text = jhmm.forecast(COUNTS.replace(emission=e.Categorical(STICKY, "ab")), ["a"])
    for ask, cause in [
        (lambda: ahead.quantile([0.5, 95]), "q at entry 1 is 95.*0.95"),
        (lambda: ahead.quantile(0), "q is 0"),
        (lambda: jax.jit(jhmm.Forecast.quantile)(ahead, 0.5), "outside jit"),
        (lambda: ahead.sample(KEY, 0), "num_samples is 0"),
        (lambda: text.variance, "'a', are text.*log_prob"),
        (lambda: text.quantile(0.5), "'a', are text"),
        (lambda: jhmm.sample(KEY, COUNTS, 3, like=[1, 2, 3]), "leave out num_steps"),
    ]:
        with pytest.raises(ValueError, match=cause):
            ask()


def test_draws_like_a_table_keep_its_design_and_its_words():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"id": list("ab" * 30 + "c" * 20), "site": rng.choice(["x", "y"], 80), "day": 1e6 + np.arange(80) / 7}
    )
    table["seen"] = np.where(np.arange(80) % 7 == 3, None, "no")
    words = e.Regression(e.Categorical([[0.5, 0.5]] * 2, ["no", "yes"]), {"probs": [[[0], [30]]] * 2}, ["site[y]"])
    model = jhmm.HMM([0.6, 0.4], transitions.Continuous([[0, 1], [2, 0]]), words)
    data = jhmm.split(table, by="id", covariates=["site"], times="day", weights=[1, 2, 3])
    drawn = jhmm.sample(KEY, model, like=data)
    seen = pd.Series(drawn.observations.to_rows())
    np.testing.assert_array_equal(seen.isna(), table.seen.isna())
    assert set(seen[table.site == "y"].dropna()) == {"yes"}
    assert set(seen[table.site == "x"].dropna()) == {"no", "yes"}
    np.testing.assert_allclose(drawn.times[2], table.day[60:], rtol=1e-15)
    assert (drawn.data.ids, drawn.data.weights.tolist()) == (("a", "b", "c"), [1, 2, 3])
    by_hand = jhmm.split(table.assign(seen=seen), by="id", covariates=["site"], times="day")
    assert_log_close(jhmm.log_likelihood(model, drawn.data), jhmm.log_likelihood(model, by_hand))


def test_draws_like_an_autoregression_start_from_its_first_values():
    x = np.r_[NAN, 30, 31, PAST, NAN]
    keys = jax.random.split(KEY, 4000)
    drawn = jax.jit(jax.vmap(lambda key: jhmm.sample(key, LAGGED, like=x)))(keys)
    values, states = np.asarray(drawn.observations), np.asarray(drawn.states)
    np.testing.assert_array_equal(values[:, [0, 1, 2, 9]], np.tile(x[[0, 1, 2, 9]], (4000, 1)))
    for t in (3, 8):
        z = states[:, t]
        shocks = (values[:, t] - INTERCEPTS[z] - (SLOPES[z] * values[:, [t - 1, t - 2]]).sum(1)) / SCALES[z]
        assert stats.kstest(shocks, "norm").pvalue > 1e-3
    assert_log_close(jhmm.log_likelihood(LAGGED, drawn.data)[7], jhmm.log_likelihood(LAGGED, values[7]))


def test_covariates_ahead_come_from_a_long_table_or_as_single_values():
    lines = jhmm.emissions.LinearRegression([[2]], [10], [1], columns=["temp"])
    model = jhmm.HMM([1], jhmm.transitions.Continuous([[0]]), lines)
    table = pd.DataFrame({"id": [1, 1, 2, 2], "y": [30, 31, 50, 51], "temp": [10, 11, 20, 21], "day": [0, 1, 5, 6]})
    data = jhmm.split(table, by="id", covariates=["temp"], times="day")
    ahead = pd.DataFrame({"id": [2, 1, 1, 2, 3], "temp": [100, 0, 1, 101, 7], "day": [7, 2, 3, 8, 0]})
    for form in (ahead, ahead.to_dict("list")):
        assert jhmm.forecast(model, data, covariates=form, times=ahead.day).mean.tolist() == [[10, 12], [210, 212]]
    assert jhmm.forecast(model, data, covariates={"temp": 5}, times=[7, 8]).mean.tolist() == [[20, 20]] * 2
    for given, covariates, cause in [
        (data, ahead[ahead.id == 1], "no entry for the id 2"),
        (data[0], ahead, "several ids"),
        (data, None, "at the steps ahead"),
    ]:
        with pytest.raises(ValueError, match=cause):
            jhmm.forecast(model, given, covariates=covariates, times=[7, 8])
