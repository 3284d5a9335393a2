"""Covariates on the fields of any family, against statsmodels, SciPy and the regressions that have names."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import optimize, stats

import jhmm
from jhmm import emissions as e
from jhmm import priors
from jhmm.emissions import Regression
from jhmm.emissions.tails import tails_of
from tests import reference
from tests.emissions.test_conformance import COVARIATES, EXAMPLES, Laplace, draws, regressed
from tests.models import KEY, assert_log_close, unit

RNG = np.random.default_rng(5)
TABLE = pd.DataFrame({"temp": RNG.normal(15, 4, 512), "site": RNG.choice(list("abc"), 512)})
DESIGN = np.column_stack([TABLE["temp"], TABLE["site"] == "b", TABLE["site"] == "c", np.ones(512)])
TREND = DESIGN @ [0.1, 0.5, -0.4, -1.5]
STICKY = [0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]]


def fit_one_state(family, x, covariates=TABLE, **options):
    """Begin at the template's placeholders, which are far from the answer."""
    data = jhmm.sequence(x, covariates=covariates)
    start = jhmm.Mixture([1], family.template(data.steps, 1))
    fit = jhmm.fit_em(start, data, **options)
    assert fit.converged
    return fit, fit.model.emission, data


def coefficients(weights, intercepts):
    return np.concatenate([weights[0], np.asarray(intercepts[0])[..., None]], -1)


def test_gamma_steps_agree_with_a_glm():
    x = RNG.gamma(3, np.exp(TREND) / 3)
    fit, found, _ = fit_one_state(Regression.spec(e.Gamma, means=["temp", "site"]), x)
    glm = sm.GLM(x, DESIGN, sm.families.Gamma(sm.families.links.Log()))
    expected = glm.fit().params
    assert found.columns == (("means", ("temp", "site[b]", "site[c]")),)
    np.testing.assert_allclose(coefficients(found.weights["means"], np.log(found.base.means)), expected, atol=2e-4)
    best = optimize.minimize_scalar(lambda shape: -glm.loglike(expected, 1 / shape), bounds=(1, 9))
    assert [found.base.shapes[0], fit.log_likelihood] == pytest.approx([best.x, -best.fun], rel=1e-4)
    at = found.at({"temp": 20, "site": "c"})
    assert at.means[0] == pytest.approx(np.exp(expected @ [20, 0, 1, 1]), rel=1e-3)
    np.testing.assert_allclose(found.at(TABLE).means[:, 0], np.exp(DESIGN @ expected), rtol=1e-3)


def test_many_neurons_agree_with_a_glm_each():
    x = RNG.poisson(np.exp(TREND[:, None] * [1, -1, 0.5])).astype(float)
    x[::7, 1] = np.nan
    fit, found, _ = fit_one_state(Regression.spec(e.Poisson, rates=["temp", "site"]), x)
    glms = [sm.GLM(each, DESIGN, sm.families.Poisson(), missing="drop").fit() for each in x.T]
    actual = coefficients(found.weights["rates"], np.log(found.base.rates))
    np.testing.assert_allclose(actual, [each.params for each in glms], atol=2e-4)
    assert_log_close(fit.log_likelihood, sum(each.llf for each in glms))


def test_successes_in_varying_trials_agree_with_a_glm():
    trials = RNG.integers(0, 20, 512)
    x = RNG.binomial(trials, 1 / (1 + np.exp(-TREND)))
    family = Regression.spec(e.Binomial, probs=["temp", "site"], num_trials="tries")
    fit, found, _ = fit_one_state(family, x, TABLE.assign(tries=trials))
    glm = sm.GLM(np.column_stack([x, trials - x])[trials > 0], DESIGN[trials > 0], sm.families.Binomial()).fit()
    logits = np.log(found.base.probs / (1 - found.base.probs))
    np.testing.assert_allclose(coefficients(found.weights["probs"], logits), glm.params, atol=2e-4)
    assert_log_close(fit.log_likelihood, glm.llf)


def test_a_choice_agrees_with_mnlogit_and_so_do_its_errors():
    chosen = (TREND[:, None] * [0, 1, -1] + RNG.gumbel(size=(512, 3))).argmax(1)
    family = Regression.spec(e.Categorical, probs=["temp", "site"])
    fit, found, data = fit_one_state(family, np.array(["bus", "car", "foot"])[chosen])
    expected = sm.MNLogit(chosen, DESIGN).fit(disp=0)
    actual = coefficients(found.weights["probs"], np.log(found.base.probs / found.base.probs[:, :1]))
    np.testing.assert_allclose(actual, np.pad(expected.params.T, ((1, 0), (0, 0))), atol=2e-4)
    assert_log_close(jhmm.aic(fit), expected.aic)
    errors = jhmm.standard_errors(fit, data).emission.weights["probs"][0]
    np.testing.assert_allclose(errors, np.pad(expected.bse.T[:, :3], ((1, 0), (0, 0))), rtol=1e-3)
    assert "emission.weights.probs[0, foot, site[b]]" in jhmm.summary(fit)


def test_an_autoregression_with_inputs_takes_one_step_to_least_squares():
    x = TREND[:, None] * [1, -2] + RNG.normal(size=(512, 2)).cumsum(0) / 4
    data = jhmm.sequence(x, covariates=TABLE)
    start = Regression.spec(e.Autoregression, intercepts=["temp", "site"], order=2).template(data.steps, 1)
    found = jhmm.em_step(jhmm.Mixture([1], start), data)[0].emission
    expected = sm.tsa.VAR(x, exog=DESIGN[:, :3]).fit(2)
    np.testing.assert_allclose(found.base.weights[0], expected.coefs, atol=1e-3)
    np.testing.assert_allclose(found.weights["intercepts"][0], expected.coefs_exog[:, 1:], atol=1e-3)
    np.testing.assert_allclose(found.base.covariances[0], expected.sigma_u_mle, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("own", "named"),
    [
        ({}, {}),
        (
            {"tie": ["emission.weights.means[:, 0]", "emission.base.scales"], "freeze": "emission.weights.means[0, 1]"},
            {"tie": ["emission.weights[:, 0]", "emission.scales"], "freeze": "emission.weights[0, 1]"},
        ),
        ({"prior": {"emission.weights": priors.Normal(0, 0.1)}},) * 2,
    ],
    ids=["free", "held", "prior"],
)
def test_a_normal_mean_is_a_linear_regression_under_any_rules(own, named):
    line = EXAMPLES["LinearRegression"]
    general = Regression(e.Normal(line.intercepts, line.scales), {"means": line.weights})
    data = jhmm.sequence(draws("LinearRegression"), covariates=COVARIATES)
    models = [jhmm.HMM(*STICKY, each) for each in (general, line)]
    found, expected = (
        jhmm.em_step(m, data, **rules)[0].emission for m, rules in zip(models, (own, named), strict=True)
    )
    np.testing.assert_allclose(found.weights["means"], expected.weights, atol=1e-4)
    np.testing.assert_allclose([found.base.means, found.base.scales], [expected.intercepts, expected.scales], atol=1e-4)


def test_a_users_density_is_fitted_from_random_starts():
    states = np.arange(512) // 64 % 2
    centres, widths = 10 * states + (1 - 2 * states) * 0.3 * (TABLE["temp"] - 15), np.exp(DESIGN[:, 1] - 1)
    covariates = TABLE.assign(temp=TABLE["temp"] - 15)
    data = jhmm.sequence(RNG.laplace(centres, widths), covariates=covariates)
    fit = jhmm.fit(KEY, Regression.spec(Laplace, centres="temp", widths="site"), data, 2, num_restarts=2)
    found = fit.model.emission
    assert fit.converged
    assert jhmm.num_parameters(fit) == 3 + 2 * (2 + 1 + 2)
    np.testing.assert_allclose(found.weights["centres"][:, 0], [0.3, -0.3], atol=0.03)
    np.testing.assert_allclose(found.weights["widths"], [[1, 0], [1, 0]], atol=0.4)


OTHERS = {
    "covariances": regressed(EXAMPLES["Gaussian"], "means", "covariances"),
    "angles": regressed(EXAMPLES["VonMises"], "means"),
    "zeros": regressed(e.ZeroInflated([0.3, 0.1], e.Gamma([1, 4], [2, 3])), "zero_probs", "base.means"),
    "certain": regressed(EXAMPLES["Bernoulli"], "probs"),
    "counts": regressed(EXAMPLES["Multinomial"], "probs"),
    "features": regressed(EXAMPLES["DiagonalGaussian"], "means"),
    "responses": regressed(EXAMPLES["Gaussian"], "means"),
}


@pytest.mark.parametrize("name", OTHERS)
def test_each_step_has_the_plain_family_at_its_covariates(name):
    emission, covariates = OTHERS[name], COVARIATES[:40]
    x = np.array(jax.jit(Regression.sample)(emission, KEY, np.arange(40) % 2, covariates), float)
    x.reshape(40, -1)[3, 0] = np.nan
    assert_log_close(emission.log_prob(x, covariates), reference.scores(emission, x, covariates))

    def below(family, rows):
        with np.errstate(all="ignore"):
            return tails_of(family, family.read(jhmm.sequence(x[rows], covariates=covariates[rows]).steps)).below

    expected = [below(reference.family_at(emission, covariates[t]), [t])[0] for t in (0, 39)]
    np.testing.assert_allclose(below(emission, slice(None))[[0, 39]], expected, rtol=1e-4, atol=1e-5)


def test_residuals_and_forecasts_follow_the_covariates():
    emission = EXAMPLES["Regression on Gamma"]
    model, x = jhmm.HMM([0, 1], np.eye(2), emission), draws("Regression on Gamma", 0)[:40]
    data = jhmm.sequence(x, covariates=COVARIATES[:40])
    means, shapes = (
        np.array([getattr(reference.family_at(emission, row), name)[1] for row in COVARIATES[:43]])
        for name in ("means", "shapes")
    )
    cdf = stats.gamma.cdf(x, shapes[:40], scale=(means / shapes)[:40])
    np.testing.assert_allclose(stats.norm.cdf(jhmm.pseudo_residuals(model, data)), cdf, atol=1e-5)
    np.testing.assert_allclose(jhmm.forecast(model, data, covariates=COVARIATES[40:43]).mean, means[40:], rtol=1e-5)


def test_a_state_whose_curve_passes_through_its_rows_has_collapsed():
    exact = np.arange(512) // 32 % 2 == 1
    x = np.where(exact, 3 * np.exp(0.3 * COVARIATES[:, 0]), np.random.default_rng(0).gamma(2, 1, 512))
    start = jhmm.HMM(*STICKY, Regression(e.Gamma([1, 3], [1, 20]), {"means": [[0], [0]]}))
    assert jhmm.fit_em(start, jhmm.sequence(x, covariates=COVARIATES[:, 0])).status == jhmm.Status.COLLAPSED


def test_separated_choices_are_unbounded_unless_a_prior_holds_them():
    data = jhmm.sequence(1 * (COVARIATES[:, 0] > 0), covariates=COVARIATES)
    start = jhmm.Mixture([1], Regression(e.Categorical([[0.5, 0.5]]), {"probs": np.zeros((1, 2, 2))}))
    assert jhmm.fit_em(start, data).status == jhmm.Status.UNBOUNDED
    assert jhmm.fit_em(start, data, prior={"emission.weights": priors.Normal(0, 5)}).converged


def test_logits_stay_exact_where_probabilities_would_round():
    binary = Regression(e.Bernoulli([0.5]), {"probs": [[1]]})
    assert_log_close(binary.log_prob([0, 1], [200, -200])[:, 0], [-200, -200])
    choice = Regression(e.Categorical([[0.5, 0.5]]), {"probs": [[[0], [1]]]})
    assert_log_close(choice.log_prob([0, 1], [200, -200])[:, 0], [-200, -200])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Regression(unit(0, 1), [[1], [1]]), r"must be a dict by field, such as \{'means'"),
        (
            lambda: Regression(unit(0, 1), {"mean": [[1], [1]]}),
            "'mean', which is no field of Normal.*Did you mean 'means'",
        ),
        (lambda: Regression(unit(0, 1), {"means": [1, 1]}), r"weights\['means'\] has shape \(2,\).*last axis"),
        (lambda: Regression(unit(0, 1), {"means": [[1], [np.nan]]}), r"weights\['means'\].*nan"),
        (lambda: Regression(e.Normal, {"means": [[1]]}), "base is .* but must be an instance"),
        (lambda: Regression(unit(0), {"means": [[1]]}, ["a", "b"]), "columns is .* must be 1 different"),
        (lambda: Regression(unit(0), {"means": [[1]]}, {"scales": "a"}), r"columns has the fields \['scales'\]"),
        (lambda: Regression(unit(0), {"means": [[1]]}, "a", {"b": "xy"}), "factors"),
        (lambda: Regression(e.Normal([0, 1], [1, 1], tied=True), {"scales": [[0], [1]]}), "tied=True"),
        (lambda: Regression(e.SwitchingMean([0], [[0.5]], [1]), {"means": [[1]]}), "several steps at once"),
        (lambda: Regression(unit(0), {"means": [[1]]}).log_prob([1]), "Regression needs covariates"),
        (lambda: Regression(unit(0), {"means": [[1]]}).log_prob([1, 2], [0, np.nan]), "step 1, column 0 is nan"),
        (
            lambda: fit_one_state(Regression.spec(e.Gamma, means="year"), np.ones(512), {"year": 2000 + DESIGN[:, 0]}),
            "'year', runs from 200.* Subtract a typical value",
        ),
        (lambda: Regression.spec(e.Gamma), "needs some, each with covariates"),
        (lambda: jhmm.fit(KEY, Regression, [1, 2, 3], 1), "needs a family and its fields"),
        (lambda: fit_one_state(Regression.spec(e.Gamma, rates="temp"), TREND), "'rates', which is no field of Gamma"),
        (
            lambda: fit_one_state(
                Regression.spec(e.Normal, scales=["temp", "f"]), TREND, TABLE.assign(f=DESIGN[:, 0] * 2)
            ),
            "'f', follows from 'temp' in the rows that Regression reads",
        ),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
