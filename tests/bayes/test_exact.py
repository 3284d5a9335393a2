"""Both trainers against posteriors that are known exactly."""

import itertools

import jax
import numpy as np
import pytest
from scipy import special, stats

import jhmm
from jhmm import emissions, priors
from jhmm.learning.conjugate import gammas
from tests.bayes import closed_forms as exact

KEY, NAN = jax.random.key(0), np.nan
SCALE = np.array([[2, 0.5], [0.5, 1]])
EYES = np.stack([np.eye(2)] * 2)


def assert_means(draws, expected, errors=4.5):
    """Compare the means of independent draws, [n, ...], by path."""
    for path, field in draws.fields():
        if path in expected:
            values = np.asarray(field.value, float) ** (2 if path.endswith("scales") else 1)
            allowed = errors * values.std(0) / np.sqrt(len(values)) + 1e-6
            assert np.all(abs(values.mean(0) - expected[path]) <= allowed), path


def assert_values(model, expected):
    found = {path: field.value ** (2 if path.endswith("scales") else 1) for path, field in model.fields()}
    for path, values in expected.items():
        np.testing.assert_allclose(found[path], values, rtol=1e-9, atol=1e-12, err_msg=path)


def by_state(function, path):
    """Return `function(rows of the state)` for two states, with the evidence summed and the rest stacked."""
    evidence, *rest = map(np.array, zip(*(function(path == k) for k in range(2)), strict=True))
    return evidence.sum(), *rest


def with_chain(families):
    return jhmm.HMM([0.5, 0.5], [[0.7, 0.3], [0.4, 0.6]], emissions.Independent(families))


def of_chain(path):
    (first, initial), (rest, matrix) = map(exact.dirichlet, (0.5, 0.3 + 2 * np.eye(2)), exact.moves(path, 2))
    return first + rest, {"initial": initial, "transition.matrix": matrix}


def test_with_every_label_both_give_the_closed_form(float64):
    rng = np.random.default_rng(0)
    path, inputs, y = rng.integers(0, 2, 30), rng.normal(3, 1, (30, 2)), rng.normal(1, 2, (30, 2))
    symbols, counts, trials = rng.integers(0, 3, 30), rng.poisson(3, 30) * 1.0, rng.multinomial(4, [0.2, 0.8], 30)
    gapped = np.where(rng.random((30, 2)) < 0.2, NAN, y)
    counts[3] = NAN
    channels = {
        "symbols": (emissions.Categorical(np.full((2, 3), 1 / 3)), priors.Dirichlet([0.1, 1, 2]), symbols),
        "trials": (emissions.Multinomial(np.full((2, 2), 0.5)), 1, trials),
        "hits": (emissions.Binomial([0.5, 0.5], 4), priors.Dirichlet([0.5, 3]), trials[:, 1]),
        "counts": (emissions.Poisson([1, 2]), priors.Gamma(0.4, 0.7), counts),
        "apart": (emissions.DiagonalGaussian(EYES[0], 1 + EYES[0]), priors.NormalInverseGamma(1, 0.3, 2, 3), gapped),
        "full": (emissions.Gaussian(EYES[0], EYES), priors.NormalInverseWishart(-1, 0.3, 2.5, SCALE), y),
        "line": (
            emissions.LinearRegression(EYES[0], [0, 1], [1, 2]),
            priors.NormalInverseGamma(1, 0.3, 2, 3, weights=[1, -1], weight_count=[2, 5]),
            y[:, 0],
        ),
        "lags": (
            emissions.Autoregression(np.zeros((2, 2, 2, 2)), EYES[0], EYES),
            priors.NormalInverseWishart(0, 0.3, 4, SCALE, weights=0.1 * np.arange(8).reshape(2, 2, 2)),
            y,
        ),
    }
    families, given, x = ({name: each[i] for name, each in channels.items()} for i in range(3))
    model, data = with_chain(families), jhmm.sequence(x, labels=path, covariates=inputs)

    evidence, expected = of_chain(path)
    ones, lagged = np.ones((30, 1)), np.column_stack([y[1:-1], y[:-2], np.ones(28)])
    of_lags = np.vstack([*(0.1 * np.arange(8).reshape(2, 2, 2).mT), [0, 0]]), 0.3 * np.eye(5), 4, SCALE
    of_line = np.array([[1], [-1], [1]]), np.diag([2, 5, 0.3]), 4, 6
    found = [
        by_state(lambda own: exact.dirichlet(np.array([0.1, 1, 2]), np.bincount(symbols[own], minlength=3)), path),
        by_state(lambda own: exact.dirichlet(2, trials[own].sum(0)), path),
        by_state(lambda own: exact.dirichlet(np.array([0.5, 3]), trials[own].sum(0)), path),
        by_state(lambda own: exact.poisson(0.4, 0.7, counts[own]), path),
        *(by_state(lambda own, d=d: exact.gaussian(1, 0.3, 4, 6, gapped[own, d, None]), path) for d in range(2)),
        by_state(lambda own: exact.gaussian(-1, 0.3, 2.5, SCALE, y[own]), path),
        by_state(lambda own: exact.regression(*of_line, np.hstack([inputs, ones])[own], y[own, :1]), path),
        by_state(lambda own: exact.regression(*of_lags, lagged[own], y[2:][own]), path[2:]),
    ]
    evidence += sum(each[0] for each in found) + 2 * np.log(special.comb(4, trials[:, 0])).sum()
    of_symbols, of_trials, of_hits, of_counts, first, second, full, line, lags = (each[1:] for each in found)
    expected |= {
        "emission.symbols.probs": of_symbols[0],
        "emission.trials.probs": of_trials[0],
        "emission.hits.probs": of_hits[0][:, 1],
        "emission.counts.rates": of_counts[0],
        "emission.apart.means": np.hstack([first[0], second[0]]),
        "emission.apart.scales": np.hstack([first[1][..., 0], second[1][..., 0]]),
        "emission.full.means": full[0],
        "emission.full.covariances": full[1],
        "emission.line.weights": line[0][:, :2, 0],
        "emission.line.intercepts": line[0][:, 2, 0],
        "emission.line.scales": line[1][:, 0, 0],
        "emission.lags.weights": lags[0][:, :4].reshape(2, 2, 2, 2).mT,
        "emission.lags.intercepts": lags[0][:, 4],
        "emission.lags.covariances": lags[1],
    }
    prior = {"transition": priors.Dirichlet(0.3, stickiness=2), "emission": given}
    fit = jhmm.fit_variational(model, data, prior=prior)
    assert fit.converged
    assert fit.lower_bound == pytest.approx(evidence, rel=1e-11)
    assert_values(fit.model, expected)
    assert_means(jhmm.sample_parameters(KEY, model, data, prior=prior, num_samples=4000, num_warmup=0), expected)


def test_frozen_entries_zeros_and_ties_give_the_closed_form_of_the_rest(float64):
    rng = np.random.default_rng(1)
    path, inputs, y = rng.integers(0, 2, 24), rng.normal(3, 1, (24, 2)), rng.normal(1, 2, (24, 2))
    symbols, counts = rng.integers(1, 4, 24), rng.poisson(3, 24) * path * 1.0
    line = emissions.LinearRegression([[0.5, 0], [0.5, 0]], [2, 2], [1, 1])
    model = with_chain(
        {
            "symbols": emissions.Categorical([[0, 0.2, 0.4, 0.4]] * 2),
            "counts": emissions.Poisson([0, 2]),
            "tied": emissions.Gaussian(EYES[0], EYES, tied=True),
            "known": emissions.Normal([0, 7], [2, 2]),
            "line": line,
        }
    )
    x = {"symbols": symbols, "counts": counts, "tied": y, "known": y[:, 0], "line": y[:, 1]}
    given = {
        "symbols": 0,
        "counts": priors.Gamma(2, 1),
        "tied": priors.NormalInverseWishart(1, 0.5, 4, SCALE),
        "known": priors.NormalInverseGamma(1, 0.5, 2, 3),
        "line": priors.NormalInverseGamma(1, 0.5, 2, 3, [1, -1], centre=[3, 2], weight_precision=SCALE),
    }
    held = "symbols.probs[:, 1]", "known.scales", "known.means[1]", "line.intercepts", "line.weights[:, 0]"
    options = {"prior": {"transition": priors.Dirichlet(0.3, stickiness=2), "emission": given}}
    options["freeze"] = [f"emission.{name}" for name in held]

    evidence, expected = of_chain(path)
    of_symbols, shares = by_state(lambda own: exact.dirichlet(1, np.bincount(symbols[own], minlength=4)[2:]), path)
    of_counts, rate = exact.poisson(2, 1, counts[path == 1])
    of_tied, means, covariance = exact.regression(np.ones((2, 2)), np.eye(2) / 2, 4, SCALE, np.eye(2)[path], y)
    first, second = (y[path == k, 0] for k in range(2))
    of_known = stats.multivariate_normal.logpdf(first, np.ones(len(first)), 4 * (np.eye(len(first)) + 2))
    of_known += stats.norm.logpdf(second, 7, 2).sum()
    # The line's prior over its two weights and its intercept, given the first and the last.
    level, mean = np.array([3, 2, 1]), np.array([1, -1, 1 - 3 + 2])
    precision = np.pad(SCALE, (0, 1)) + 0.5 * np.outer(level, level)
    offsets = np.array([0.5, 0, 2 - mean[2]]) - [1, 0, 0]
    offsets[1] = -precision[1] @ offsets / precision[1, 1]
    of_line = np.array([[mean[1] + offsets[1]]]), precision[1:2, 1:2], 4 + 2, 6 + offsets @ precision @ offsets
    rest = y[:, 1:] - 2 - 0.5 * inputs[:, :1]
    of_line, slopes, variances = by_state(lambda own: exact.regression(*of_line, inputs[own, 1:], rest[own]), path)
    evidence += of_symbols + np.log(np.where(symbols == 1, 0.2, 0.8)).sum() + of_counts + of_tied + of_known + of_line
    expected |= {
        "emission.symbols.probs": np.hstack([[[0, 0.2]] * 2, 0.8 * shares]),
        "emission.counts.rates": [0, rate],
        "emission.tied.means": means,
        "emission.tied.covariances": [covariance] * 2,
        "emission.known.means": [(0.5 + first.sum()) / (0.5 + len(first)), 7],
        "emission.known.scales": [4, 4],
        "emission.line.weights": np.hstack([[[0.5]] * 2, slopes[..., 0]]),
        "emission.line.intercepts": [2, 2],
        "emission.line.scales": variances[:, 0, 0],
    }
    data = jhmm.sequence(x, labels=path, covariates=inputs)
    fit = jhmm.fit_variational(model, data, **options)
    assert fit.lower_bound == pytest.approx(evidence, rel=1e-11)
    assert_values(fit.model, expected)
    draws = jhmm.sample_parameters(KEY, model, data, num_samples=4000, num_warmup=0, **options)
    assert_means(draws, expected)
    found = draws.emission.parts
    assert np.all(found["symbols"].probs[..., :2] == np.array([[[0, 0.2]]])) and np.all(
        found["counts"].rates[:, 0] == 0
    )
    assert np.array_equal(*np.moveaxis(found["tied"].covariances, 1, 0))


def test_without_labels_gibbs_agrees_with_enumeration_and_the_bound_lies_below_it():
    counts, y = np.array([0, 1, 6, NAN, 4, 0, 2]), np.array([0.1, -0.5, 2, NAN, NAN, 0.3, 1.5])
    labels = np.array([-1, -1, 1, -1, -1, -1, -1])
    model = with_chain({"counts": emissions.Poisson([1, 2]), "y": emissions.Normal([0, 1], [1, 1])})
    given = {"counts": priors.Gamma([1, 4], 1), "y": priors.NormalInverseGamma(0, 0.5, 4, 3)}
    prior = {"transition": priors.Dirichlet(0.3, stickiness=2), "emission": given}
    logs, means = [], []
    for path in map(np.array, itertools.product(range(2), repeat=7)):
        if path[2] == 1:
            evidence, expected = of_chain(path)
            of_counts, rates = np.transpose([exact.poisson((1, 4)[k], 1, counts[path == k]) for k in range(2)])
            of_y, centres, variances = by_state(lambda own: exact.gaussian(0, 0.5, 8, 6, y[own, None]), path)
            of_emission = {"counts.rates": rates, "y.means": centres[:, 0], "y.scales": variances[:, 0, 0]}
            logs.append(evidence + of_counts.sum() + of_y)
            means.append(expected | {f"emission.{name}": values for name, values in of_emission.items()})
    expected = jax.tree.map(lambda *each: np.tensordot(special.softmax(logs), each, 1), *means)

    data = jhmm.sequence({"counts": counts, "y": y}, labels=labels)
    chains = jax.vmap(lambda key: jhmm.sample_parameters(key, model, data, prior=prior, num_samples=1, num_warmup=40))
    assert_means(jax.tree.map(lambda leaf: leaf[:, 0], chains(jax.random.split(KEY, 10_000))), expected)
    fit = jhmm.fit_variational(model, data, prior=prior)
    assert special.logsumexp(logs) - 2 < fit.lower_bound < special.logsumexp(logs)
    assert fit.lower_bound > max(logs)  # which is the bound of the best single path


def test_the_gamma_distribution_over_all_shapes_in_float32():
    shapes = np.float32([1e-20, 1e-4, 0.02, 0.5, 1, 3, 15.9, 16.1, 300, 1e6])
    wide = shapes.astype(float)
    np.testing.assert_allclose(jax.jit(gammas.log_shortfall)(shapes), special.digamma(wide) - np.log(wide), rtol=3e-5)
    divergences = (wide - 2) * (special.digamma(wide) - 1) - special.gammaln(wide)
    np.testing.assert_allclose(jax.jit(gammas.shape_divergence)(shapes, 2.0), divergences, rtol=1e-5, atol=1e-5)
    logs = np.asarray(jax.jit(gammas.draw_log_gamma)(KEY, np.tile(shapes[:, None], 20_000)), float)
    assert np.isfinite(logs).all()
    assert logs[0].mean() == pytest.approx(-1e20, rel=0.03)
    for shape, own in zip(wide[1:], logs[1:], strict=True):
        assert stats.kstest(own, stats.loggamma(shape).cdf).pvalue > 1e-3, shape
