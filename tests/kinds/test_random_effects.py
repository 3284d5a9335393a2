"""Random effects, against statsmodels' mixed models, quadrature and the scales of a simulation."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit, gammaln, logit, logsumexp
from statsmodels.regression.mixed_linear_model import MixedLM
from statsmodels.tools.numdiff import approx_hess

import jhmm
from jhmm import emissions, priors
from tests.models import KEY, unit

VARY = "emission.rates[1]", "transition.matrix[0]"


@pytest.fixture(scope="module")
def visits():
    """Twelve clinics have one to three patients each."""
    rng = np.random.default_rng(0)
    clinics = np.repeat(np.arange(12), 1 + np.arange(12) % 3)
    patients = np.repeat(np.arange(len(clinics)), rng.integers(2, 6, len(clinics)))
    table = pd.DataFrame({"patient": patients, "clinic": clinics[patients], "dose": rng.normal(3, 1, len(patients))})
    table["y"] = 100 + 20 * table["dose"] + rng.normal(0, 15, 12)[table["clinic"]] + rng.normal(0, 10, len(table))
    data = jhmm.split(table.drop(columns="clinic"), by="patient", covariates=["dose"])
    start = jhmm.HMM([1], [[1]], emissions.LinearRegression([[0]], [0], [1]))
    groups = table.groupby("patient")["clinic"].first()[::-1]  # matched by id, and not by position
    return table, data, groups, jhmm.fit_random_effects(start, data, "emission.intercepts", groups)


def test_random_intercepts_agree_with_a_linear_mixed_model(visits):
    table, data, _, fit = visits
    mixed = MixedLM.from_formula("y ~ dose", table, groups="clinic")
    expected, found = mixed.fit(reml=False, gtol=1e-9), fit.model.emission
    assert fit.converged
    assert float(fit.log_likelihood) == pytest.approx(expected.llf, abs=1e-4)
    assert [jhmm.aic(fit), jhmm.bic(fit, data)] == pytest.approx([expected.aic, expected.bic], abs=1e-3)
    actual = [found.intercepts[0], found.weights[0, 0], found.scales[0] ** 2, fit.scales["emission.intercepts"][0] ** 2]
    assert actual == pytest.approx([*expected.fe_params, expected.scale, expected.cov_re.iloc[0, 0]], rel=1e-3)
    effects = [expected.random_effects[clinic].iloc[0] for clinic in fit.groups]
    np.testing.assert_allclose(fit.models.emission.intercepts[:, 0] - found.intercepts[0], effects, atol=0.01)
    assert fit.model_of(3).emission.intercepts == found.intercepts + fit.deviations["emission.intercepts"][3]
    errors = jhmm.standard_errors(fit, data).emission
    assert [errors.intercepts[0], errors.weights[0, 0]] == pytest.approx(list(expected.bse_fe), rel=2e-3)


def test_the_interval_of_a_scale_follows_the_curvature_of_the_exact_likelihood(visits):
    table, data, _, fit = visits
    found, same = fit.model.emission, table["clinic"].to_numpy()[:, None] == table["clinic"].to_numpy()[None]
    top = np.array(
        [found.intercepts[0], found.weights[0, 0], *np.log([found.scales[0], fit.scales["emission.intercepts"][0]])],
        float,
    )

    def exact(point):
        covariance = np.exp(2 * point[2]) * np.eye(len(table)) + np.exp(2 * point[3]) * same
        return stats.multivariate_normal.logpdf(table["y"], point[0] + point[1] * table["dose"], covariance)

    error = np.linalg.inv(-approx_hess(top, exact))[3, 3] ** 0.5
    ends = [each["emission.intercepts"][0] for each in jhmm.scale_intervals(fit, data, 0.9)]
    assert ends == pytest.approx(np.exp(top[3] + stats.norm.ppf([0.05, 0.95]) * error), rel=1e-3)


def test_a_population_is_saved_and_loaded(visits, tmp_path):
    _, data, _, fit = visits
    jhmm.save(tmp_path / "fit.npz", fit)
    loaded = jhmm.load(tmp_path / "fit.npz")
    assert jax.tree.structure(loaded) == jax.tree.structure(fit)
    jax.tree.map(np.testing.assert_array_equal, loaded, fit)
    assert jhmm.summary(loaded, data) == jhmm.summary(fit, data)
    assert "scale of emission." in jhmm.summary(fit)


def test_constraints_and_a_prior_hold_for_the_population(visits):
    table, data, groups, fit = visits
    options = {"freeze": "emission.scales", "prior": {"emission.weights": priors.Normal(0, 1)}}
    held = jhmm.fit_random_effects(fit, data, "emission.intercepts", groups, **options)
    found, same = held.model.emission, table["clinic"].to_numpy()[:, None] == table["clinic"].to_numpy()[None]
    covariance = found.scales[0] ** 2 * np.eye(len(table)) + held.scales["emission.intercepts"][0] ** 2 * same
    design = np.column_stack([np.ones(len(table)), table["dose"]])
    weighted = np.linalg.solve(covariance, design).T
    expected = np.linalg.solve(weighted @ design + np.diag([0, 1]), weighted @ table["y"])
    assert [found.intercepts[0], found.weights[0, 0]] == pytest.approx(expected, rel=1e-3)
    assert found.scales == fit.model.emission.scales
    assert jhmm.num_parameters(held) == 3


def test_tied_entries_share_a_deviation_and_lengths_may_differ_widely(monkeypatch):
    """With both means tied the states emit alike, so each sequence is one normal vector."""
    monkeypatch.setattr("jhmm.learning.groups.MOST_AT_ONCE", 2)
    rng = np.random.default_rng(2)
    x = [rng.normal(rng.normal(0, 2), 1, length) for length in (150, 0, 1, 3, 3, 3, 2)]
    x[3][1] = np.nan
    model = jhmm.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], unit(0, 0))
    options = {"tie": "emission.means", "scales": {"emission.means": 2}, "max_steps": 0}
    fit = jhmm.fit_random_effects(model, jhmm.batch(x), "emission.means[0]", **options)
    seen = [each[~np.isnan(each)] for each in x if len(each)]
    exact = sum(stats.multivariate_normal.logpdf(each, 0 * each, 4 + np.eye(len(each))) for each in seen)
    assert float(fit.log_likelihood) == pytest.approx(exact, abs=1e-3)
    shrunk = [np.nansum(each) / (np.isfinite(each).sum() + 1 / 4) for each in x]
    np.testing.assert_allclose(fit.models.emission.means, np.transpose([shrunk, shrunk]), atol=1e-4)
    assert jhmm.num_parameters(fit) == 3 + 3 + 1


def simulate(count, length, seed):
    """Two Poisson states. The higher rate has a scale of 0.2, and the logit of entering it one of 0.5."""
    rng = np.random.default_rng(seed)
    first, second = stats.zscore(rng.normal(size=(2, count)), 1)
    rates, enter = 8 * np.exp(0.2 * first), expit(logit(0.15) + 0.5 * second)
    states = [rng.random(count) < 0.5]
    for chances in rng.random((length - 1, count)):
        states.append(chances < np.where(states[-1], 0.8, enter))
    return rng.poisson(np.where(np.transpose(states), rates[:, None], 1))


def by_quadrature(model, scales, x, modes):
    """Return each sequence's marginal log-likelihood, by a sum over a fine grid about its mode."""
    grid = np.stack(np.meshgrid(np.linspace(-1.4, 1.4, 17), np.linspace(-0.2, 0.2, 17)), -1).reshape(-1, 2)
    points, matrix = modes[:, None] + grid[None], np.float64(model.transition.matrix)
    enter, rates = expit(logit(matrix[0, 1]) + points[..., 0]), model.emission.rates[1] * np.exp(points[..., 1])
    total, high = stats.norm.logpdf(points, 0, scales).sum(2), np.full(enter.shape, float(model.initial[1]))
    for counts in x.T[..., None]:
        low = stats.poisson.pmf(counts, model.emission.rates[0]) * (1 - high)
        high = np.exp(counts * np.log(rates) - rates - gammaln(counts + 1)) * high
        total, high = total + np.log(low + high), (low * enter + high * matrix[1, 1]) / (low + high)
    return logsumexp(total, 1) + np.log(2.8 / 16 * 0.4 / 16)


@pytest.fixture(scope="module")
def two_states():
    x, start = simulate(100, 400, 1), jhmm.HMM([0.5, 0.5], [[0.7, 0.3], [0.3, 0.7]], emissions.Poisson([2, 6]))
    return x, jhmm.fit_random_effects(start, jhmm.batch(x), VARY)


def flat(fields):
    return np.stack([fields["transition.matrix"][..., 0, 1], fields["emission.rates"][..., 1]], -1).astype(float)


def test_the_likelihood_of_long_sequences_agrees_with_quadrature(two_states):
    x, fit = two_states
    exact = by_quadrature(fit.model, flat(fit.scales), x, flat(fit.deviations))
    assert float(fit.log_likelihood) == pytest.approx(exact.sum(), abs=0.003 * len(x))
    # A sequence of weight 2 is two groups.
    weights = np.arange(len(x)) % 3
    again = jhmm.fit_random_effects(fit, jhmm.batch(x, weights=weights), VARY, scales=fit.scales, max_steps=0)
    assert float(again.log_likelihood) == pytest.approx(weights @ exact, abs=0.003 * len(x))


def test_simulated_scales_are_recovered_at_the_top_of_that_likelihood(two_states):
    x, fit = two_states
    data = jhmm.batch(x)
    lower, upper = map(flat, jhmm.scale_intervals(fit, data))
    assert fit.converged
    assert np.all((lower < [0.5, 0.2]) & (upper > [0.5, 0.2]) & (upper < 1.5 * lower))
    assert [np.count_nonzero(each) for each in fit.scales.values()] == [1, 1]
    assert jhmm.num_parameters(fit) == 7
    # A determinant that was left out of the gradient would put the top elsewhere.
    free, rebuild = jhmm.unconstrain(fit.model)
    for side in (-0.002, 0.002):
        moved = rebuild(free | {"transition.matrix": np.array([[0, side], [0, 0]])})
        nearby = jhmm.fit_random_effects(moved, data, VARY, scales=fit.scales, max_steps=0)
        assert nearby.log_likelihood <= fit.log_likelihood


def test_groups_that_are_alike_have_a_scale_of_zero(two_states):
    x, fit = two_states
    alike = jhmm.batch(np.tile(x[:1], (len(x), 1)))
    found = jhmm.fit_random_effects(fit, alike, VARY)
    assert found.converged
    assert flat(found.scales).max() < 0.005
    assert float(found.log_likelihood) == pytest.approx(float(jhmm.log_likelihood(found.model, alike).sum()), abs=0.05)
    assert np.isnan(flat(jhmm.scale_intervals(found, alike).upper)).all()


MODEL, DATA = jhmm.HMM([1, 0], [[0.9, 0.1], [0.1, 0.9]], unit(0, 3)), jhmm.batch([[0.0, 3.0], [1.0, 2.0]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vary": "emission.mean"}, "vary names 'emission.mean', which is no field.*Did you mean"),
        ({"vary": ()}, "vary names 'nothing'"),
        ({"vary": "initial"}, "vary names 'initial', in which no entry can vary"),
        ({"groups": ["a"]}, "groups has 1 entries, but data has 2"),
        ({"groups": ["a", None]}, "groups is missing .* at sequence 1"),
        ({"groups": ["a", "a"]}, "data is one group"),
        ({"scales": {"transition.matrix": 1}}, r"keys among \['emission.means'\]"),
        ({"scales": {"emission.means": [1, 0]}}, r"scales\['emission.means'\].* must be positive"),
        ({"scales": {"emission.means": [1, 1, 1]}}, r"has shape \(3,\)"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        jhmm.fit_random_effects(MODEL, DATA, **{"vary": "emission.means", **options})


def test_what_has_no_meaning_for_a_population_is_refused(visits):
    _, data, _, fit = visits
    with pytest.raises(ValueError, match="draws no random effects"):
        jhmm.bootstrap(KEY, fit, data)
    with pytest.raises(ValueError, match="data has 3 sequences, but the fit has groups for 24"):
        jhmm.aic(fit, data[:3])
    with pytest.raises(ValueError, match="outside jit"):
        jax.jit(lambda model: jhmm.fit_random_effects(model, DATA, "emission.means"))(MODEL)
