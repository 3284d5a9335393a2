"""Frozen entries, ties and priors, under every trainer and in the counts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, stats
from scipy.special import logit, logsumexp

import jhmm
from jhmm import emissions, phylo, priors, transitions
from tests import reference
from tests.emissions.test_conformance import COVARIATES, EXAMPLES, covariates_of, draws
from tests.models import (
    BASE,
    BASE_STATES,
    KEY,
    STICKY,
    assert_log_close,
    assert_probs_close,
    by_default,
    gaussian_pair,
    unit,
)
from tests.reference import f64

THREE = [[0.8, 0.15, 0.05], [0.1, 0.8, 0.1], [0.2, 0.1, 0.7]]


def values_of(model):
    return {path: f64(field.value) for path, field in model.fields()}


def log_likelihood(model, x, covariates):
    total, matrix = 0, f64(model.transition.matrix)
    scores = reference.scores(model.emission, x, covariates)
    predicted, tops = f64(model.initial), scores.max(1)
    for row in np.exp(scores - tops[:, None]):
        joint = predicted * row
        total, predicted = total + np.log(joint.sum()), joint / joint.sum() @ matrix
    return total + tops.sum()


def best_by_scipy(model, objective, frozen, groups):
    """Maximise over the natural parameters, with ties and sums as linear conditions. Entries are (path, index)."""
    fields, start = dict(model.fields()), values_of(model)
    entries = [(path, index) for path in start if path != "initial" for index in np.ndindex(start[path].shape)]
    first = np.array([start[path][index] for path, index in entries])

    def row(*members):
        return np.array([entry in members for entry in entries], float)

    rows = [row(entry) for entry in frozen] + [row(group[0]) - row(other) for group in groups for other in group[1:]]
    for path, field in fields.items():
        shape = field.value.shape
        if field.declared.name == "distribution" and path != "initial":
            rows += [row(*((path, (*index, last)) for last in range(shape[-1]))) for index in np.ndindex(shape[:-1])]
        if field.declared.name == "covariance":
            rows += [row((path, (k, 0, 1))) - row((path, (k, 1, 0))) for k in range(shape[0])]
    directions = np.linalg.svd(rows)[2][np.linalg.matrix_rank(rows) :] * 0.02

    def loss(change):
        values = {path: each.copy() for path, each in start.items()}
        for (path, index), value in zip(entries, first + change @ directions, strict=True):
            values[path][index] = value
        with np.errstate(all="ignore"):
            valid = all(np.all(values[path] >= 0) for path in values if fields[path].declared.name == "distribution")
            try:
                return np.nan_to_num(-objective(model.with_fields(values)), nan=1e6, posinf=1e6) if valid else 1e6
            except ValueError:  # a covariance that is not definite
                return 1e6

    simplex = np.eye(len(directions) + 1, len(directions), -1)
    rough = optimize.minimize(
        loss, simplex[0], method="Nelder-Mead", options={"initial_simplex": simplex, "maxfev": 60}
    )
    return -optimize.minimize(loss, rough.x, method="BFGS", tol=1e-4).fun, len(directions)


def name_of(entry):
    return f"{entry[0]}[{', '.join(map(str, entry[1]))}]"


FAMILIES = {
    name: EXAMPLES[name]
    for name in """Normal Poisson Binomial Multinomial Gamma LogNormal VonMises Weibull Mixture LinearRegression
    LogisticRegression""".split()  # noqa: SIM905
} | {"Categorical": emissions.Categorical([[0.6, 0.3, 0.05, 0.05], [0.05, 0.15, 0.3, 0.5]])}


@pytest.mark.parametrize("name", by_default(list(FAMILIES), "Normal"))
def test_em_and_gradients_reach_scipys_optimum_under_random_rules(name):
    rng, count = np.random.default_rng(sum(map(ord, name))), 40 if name == "Multinomial" else 256
    truth = jhmm.HMM([0.5, 0.5], [[0.8, 0.2], [0.3, 0.7]], FAMILIES[name])
    x = np.asarray(jhmm.sample(KEY, truth, covariates=COVARIATES[:count]).observations)
    paths = [path for path in values_of(truth) if path.startswith("emission")][:: -1 if name == "Weibull" else 1]
    # Tie a spread or a slope, so that the states stay apart, and freeze another entry.
    shape, other = values_of(truth)[paths[-1]].shape, paths[rng.integers(len(paths))]
    place = tuple(rng.integers(size) for size in shape[1:])
    groups = [[("transition.matrix", (0, 0)), ("transition.matrix", (1, 1))]]
    groups += [[(paths[-1], (k, *place)) for k in (0, 1)]] if len(paths) > 1 or shape[1:] else []
    entries = [
        (other, index) for index in np.ndindex(values_of(truth)[other].shape) if (other, index) not in groups[-1]
    ]
    frozen = [entries[rng.integers(len(entries))]] if entries else []
    rules = {"freeze": ["initial", *map(name_of, frozen)], "tie": [tuple(map(name_of, group)) for group in groups]}

    data = jhmm.sequence(x, covariates=COVARIATES[:count])
    by_em, by_gradient = jhmm.fit_em(truth, data, **rules), jhmm.fit_gradient(truth, data, **rules)
    start = jhmm.fit_em(truth, data, **rules, tol=1e9).model
    best, size = best_by_scipy(start, lambda model: log_likelihood(model, x, COVARIATES[:count]), frozen, groups)
    assert np.nanmin(np.diff(by_em.history)) > -2e-6 * abs(best)
    for fit in (by_em, by_gradient):
        values = values_of(fit.model.replace())
        assert log_likelihood(fit.model, x, COVARIATES[:count]) == pytest.approx(best, abs=0.01)
        assert all(values[path][index] == values_of(truth)[path][index] for path, index in frozen)
        assert all(len({values[path][index] for path, index in group}) == 1 for group in groups)
        assert jhmm.num_parameters(fit) == size


@pytest.mark.parametrize(
    ("rules", "frozen", "groups"),
    [
        ({"freeze": "emission.covariances[:, 0, 1]"}, [(0, 0, 1), (1, 0, 1)], []),
        ({"tie": "emission.covariances[:, 1, 1]"}, [], [[(0, 1, 1), (1, 1, 1)]]),
    ],
)
@pytest.mark.exhaustive
def test_entries_of_covariances(rules, frozen, groups):
    truth = jhmm.HMM([0.5, 0.5], STICKY, EXAMPLES["Gaussian"])
    x = np.asarray(jhmm.sample(KEY, truth, 100).observations)

    def objective(model):
        each = zip(model.emission.means, model.emission.covariances, strict=True)
        scores = np.stack([stats.multivariate_normal(*map(f64, own)).logpdf(x) for own in each], 1)
        return logsumexp(scores + np.log([0.5, 0.5]), 1).sum()

    model = truth.replace(transition=np.full((2, 2), 0.5))
    fit = jhmm.fit_em(model, x, **rules | {"freeze": ("initial", "transition", *filter(None, [rules.get("freeze")]))})
    held = [("transition.matrix", (k, 0)) for k in (0, 1)] + [("emission.covariances", index) for index in frozen]
    best, size = best_by_scipy(fit.model, objective, held, [[("emission.covariances", i) for i in g] for g in groups])
    assert (float(fit.log_likelihood), jhmm.num_parameters(fit)) == (pytest.approx(best, abs=2e-3), size)


def test_the_rest_of_a_row_shares_what_a_frozen_entry_leaves():
    labels = np.random.default_rng(0).integers(0, 3, 200)
    counts = np.histogram2d(labels[:-1], labels[1:], 3)[0]
    model, data = jhmm.HMM(np.full(3, 1 / 3), THREE, unit(0, 1, 2)), jhmm.sequence(BASE, labels=labels)
    rules = {"freeze": ("transition.matrix[0, 0]", "emission.means[-1]"), "tie": "transition.matrix[1:]"}
    new = jhmm.m_step(model, jhmm.e_step(model, data), **rules)
    assert_probs_close(new.transition.matrix[0], [0.8, *0.2 * counts[0, 1:] / counts[0, 1:].sum()], atol=1e-6)
    assert_probs_close(new.transition.matrix[1:], [counts[1:].sum(0) / counts[1:].sum()] * 2, atol=1e-6)
    assert_log_close(new.emission.means, [BASE[labels == 0].mean(), BASE[labels == 1].mean(), 2])
    assert_log_close(new.emission.scales[2], np.sqrt(np.mean((BASE[labels == 2] - 2) ** 2)))


@pytest.mark.exhaustive
def test_ties_across_parts():
    channels = emissions.Independent({"a": emissions.Poisson([1, 5]), "b": emissions.Poisson([2, 3])})
    x = {name: np.random.default_rng(seed).poisson(2 + 3 * BASE_STATES) for seed, name in enumerate("ab")}
    data = jhmm.sequence(x, labels=BASE_STATES)
    fit = jhmm.fit_em(jhmm.HMM([0.5, 0.5], STICKY, channels), data, tie=[("emission.a.rates", "emission.b.rates")])
    means = [np.mean([x[name][k == BASE_STATES] for name in x]) for k in (0, 1)]
    assert_log_close([part.rates for part in fit.model.emission.parts.values()], [means] * 2)
    assert_probs_close(jhmm.standard_errors(fit, data).emission.parts["b"].rates, np.sqrt(np.divide(means, 200)))

    labels = (BASE_STATES, np.arange(200) // 7 % 2)
    chains = jhmm.FactorialHMM([[0.5, 0.5]] * 2, [STICKY, [[0.5, 0.5]] * 2], unit(0, 1, 2, 3))
    fit = jhmm.fit_em(chains, jhmm.sequence(BASE, labels=labels), tie=[("transitions.0", "transitions.1")])
    counts = sum(np.histogram2d(z[:-1], z[1:], 2)[0] for z in labels)
    assert_probs_close([each.matrix for each in fit.model.transitions], [counts / counts.sum(1, keepdims=True)] * 2)
    assert jhmm.num_parameters(fit) == 2 + 2 + 8


@pytest.mark.parametrize(
    ("name", "path", "link"),
    by_default(
        [
            ("Poisson", "emission.rates", np.log),
            ("Normal", "emission.scales", np.log),
            ("Binomial", "transition.matrix", logit),
            ("StudentT", "emission.degrees", np.log),
            ("LogisticRegression", "emission.weights", np.array),
            ("LinearRegression", "emission.weights", np.array),
        ],
        ("Poisson", "emission.rates", np.log),
    ),
)
def test_a_normal_prior_gives_the_posteriors_maximum(name, path, link):
    model, covariates = jhmm.HMM([0.5, 0.5], STICKY, EXAMPLES[name]), COVARIATES[:100]
    x = np.asarray(jhmm.sample(KEY, model, covariates=covariates).observations)

    def objective(model):
        return log_likelihood(model, x, covariates) - 0.5 * np.sum(((link(values_of(model)[path]) - 0.3) / 0.4) ** 2)

    fit = jhmm.fit_em(
        model, jhmm.sequence(x, covariates=covariates), freeze="initial", prior={path: priors.Normal(0.3, 0.4)}
    )
    assert np.nanmin(np.diff(fit.history)) > -1e-3
    assert_probs_close(
        [fit.history[fit.num_steps], best_by_scipy(fit.model, objective, [], [])[0]], objective(fit.model), atol=0.01
    )


@pytest.mark.exhaustive
def test_conjugate_priors_of_regressions_are_ridge_regression():
    y = draws("LinearRegression", gaps=0)[:30]
    lines = emissions.LinearRegression([[0, 0]], [0], [1]), emissions.Autoregression([[0, 0]], [0], [1])
    given = (
        priors.NormalInverseGamma(0.5, 2, 3, 4, weights=0.25, weight_count=7),
        priors.NormalInverseWishart(0.5, 2, 6, [[8]], weights=0.25, weight_count=7),
    )
    inputs = COVARIATES[:30], np.c_[y[1:-1], y[:-2]]
    for line, prior, x in zip(lines, given, inputs, strict=True):
        design, counts, means = np.c_[x, np.ones(len(x))], np.array([7, 7, 2]), np.array([0.25, 0.25, 0.5])
        own = y[-len(x) :]
        best = np.linalg.solve(design.T @ design + np.diag(counts), design.T @ own + counts * means)
        variance = (np.sum((own - design @ best) ** 2) + counts @ (best - means) ** 2 + 8) / (len(x) + 3 + 8)
        model, data = jhmm.HMM([1], [[1]], line), jhmm.sequence(y, covariates=COVARIATES[:30])
        for fit in (jhmm.fit_em(model, data, prior=prior), jhmm.fit_gradient(model, data, prior=prior)):
            *coefficients, spread = map(np.ravel, jax.tree.leaves(fit.model.emission))
            assert_probs_close(np.concatenate(coefficients), best, atol=1e-3)
            assert_probs_close(spread, variance ** (0.5 if line is lines[0] else 1), atol=1e-3)


@pytest.mark.exhaustive
def test_weights_that_run_to_infinity_are_not_converged_and_a_prior_holds_them():
    rng = np.random.default_rng(0)
    covariates, states = rng.normal(size=(360, 3)), np.arange(360) // 40 % 3
    weights = np.array([[6, 0.5, 0], [1, -6, 0.5], [0.3, 0.3, 6]])
    data = jhmm.sequence(rng.logistic(size=360) < (weights[states] * covariates).sum(1), covariates=covariates)
    free = jhmm.fit(KEY, emissions.LogisticRegression, data, 3)
    assert (free.status == jhmm.Status.UNBOUNDED) == (abs(free.model.emission.weights).max() > 30)
    held = jhmm.fit(KEY, emissions.LogisticRegression, data, 3, prior={"emission.weights": priors.Normal(0, 2)})
    assert held.converged
    assert abs(held.model.emission.weights).max() < 8

    line = jhmm.HMM([1], [[1]], emissions.LogisticRegression(np.zeros((1, 3)), [0]))
    level = np.c_[covariates[:, :2], covariates[:, 2] > 1]
    for x, y in ((covariates, covariates[:, 0] > 0), (level, (level[:, 2] > 0) | (rng.random(360) < 0.5))):
        assert jhmm.fit_em(line, jhmm.sequence(y, covariates=x)).status == jhmm.Status.UNBOUNDED
    assert jhmm.fit_em(
        line, jhmm.sequence(rng.logistic(size=360) < 6 * covariates[:, 0], covariates=covariates)
    ).converged


@pytest.mark.exhaustive
def test_collapse_and_divergence_are_judged_entry_by_entry():
    rng = np.random.default_rng(0)
    covariates = np.c_[rng.lognormal(0, 1.5, 360), rng.normal(size=360)]
    model = jhmm.HMM([0.5, 0.5], STICKY, emissions.LogisticRegression(np.zeros((2, 2)), [0, 0]))

    def status(y, **rules):
        return jhmm.fit_em(model, jhmm.sequence(y, covariates=covariates, labels=np.arange(360) % 2), **rules).status

    assert status(rng.logistic(size=360) < covariates[:, 0] - 1) == jhmm.Status.CONVERGED  # despite the outliers
    for rules in ({"tie": "emission.weights[:, 0]"}, {"prior": {"emission.weights": priors.Normal(0, [1, np.inf])}}):
        assert status(covariates[:, 1] > 0, **rules) == jhmm.Status.UNBOUNDED

    data = jhmm.sequence(np.where(BASE_STATES, 5, BASE), labels=BASE_STATES)
    fits = [
        jhmm.fit_em(gaussian_pair(), data, prior={"emission.scales": priors.Normal(0, scale)}) for scale in (0.3, 0.05)
    ]
    assert [fit.status for fit in fits] == [jhmm.Status.COLLAPSED, jhmm.Status.CONVERGED]


@pytest.mark.exhaustive
def test_a_prior_sets_what_the_likelihood_leaves_open():
    sums = emissions.AdditiveGaussian([[[3], [4]], [[-3], [-0.5]]], [[1]])
    tree = phylo.Tree(["a", "b", "c"], [3, 3, 4, 4], [0.1, 0.2, 0.3, 0.1])
    models = {
        "emission": jhmm.FactorialHMM([[0.5, 0.5]] * 2, [STICKY] * 2, sums),
        "emission.rates": jhmm.HMM([0.5, 0.5], STICKY, phylo.Columns(tree, phylo.JC69(), [0.3, 2])),
    }
    for path, model in models.items():
        x, held = jhmm.sample(KEY, model, 300).observations, set(vars(model)) - {"emission"}
        fits = [
            train(model, x, freeze=held, prior={path: priors.Normal(1, 0.2)})
            for train in (jhmm.fit_em, jhmm.fit_gradient)
        ]
        assert_probs_close(*(fit.history[fit.num_steps] for fit in fits), atol=0.05)


def test_a_fit_knows_how_it_was_made():
    fit = jhmm.fit_em(gaussian_pair(), BASE, freeze=("emission", "initial"))
    assert jhmm.num_parameters(fit) == 2
    assert_log_close(
        [jhmm.aic(fit), jhmm.aic(fit, BASE), jhmm.bic(fit) - 2 * np.log(200) + 4], 4 - 2 * fit.log_likelihood
    )
    assert "Parameters 2 " in " ".join(jhmm.summary(fit).split())
    assert np.all(jhmm.standard_errors(fit, BASE).emission.means == 0)

    moves = [[0.8, 0.1, 0, 0.1], [0, 0.8, 0.1, 0.1], [0, 0, 0.9, 0.1], [0, 0, 0, 1]]
    errors = [[0.9, 0.1, 0, 0], [0.1, 0.8, 0.1, 0], [0, 0.1, 0.9, 0], [0, 0, 0, 1]]
    model = jhmm.HMM([1, 0, 0, 0], moves, emissions.Categorical(errors))
    assert (jhmm.num_parameters(model), jhmm.num_parameters(jhmm.fit_em(model, [0, 0, 1, 2, 3]))) == (27, 9)

    intercepts = np.where([[0, 0, 1], [0, 0, 0], [1, 0, 0]], -np.inf, 0)
    model = jhmm.HMM([1, 0, 0], transitions.Logistic(np.zeros((3, 3, 1)), intercepts), unit(0, 1, 2))
    assert jhmm.num_parameters(model, ("initial", "emission")) == 8


@pytest.mark.exhaustive
def test_a_crfs_penalty_is_a_prior_that_gives_it_standard_errors():
    x, labels = COVARIATES[:6], np.array([0, 1, 1, 0, 1, 0])
    model, data = jhmm.CRF.zeros(jhmm.DenseFeatures(np.zeros((2, 2)))), jhmm.sequence(x, labels=labels)
    fit = jhmm.fit_gradient(model, data, l2=0.5)
    same = jhmm.fit_gradient(model, data, prior=priors.Normal(0, 1))
    assert_probs_close(same.model.features.weights, fit.model.features.weights, atol=1e-3)
    paths = np.array(list(np.ndindex((2,) * 6)))
    hot = np.eye(2)[paths]
    counts = [
        hot[:, 0],
        np.einsum("pti,ptj->pij", hot[:, :-1], hot[:, 1:]),
        np.einsum("tf,ptk->pfk", x, hot),
        hot[:, -1],
    ]
    counts = np.concatenate([each.reshape(64, -1) for each in counts], 1)
    scores = counts @ np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(fit.model)])
    information = np.cov(counts.T, aweights=np.exp(scores - logsumexp(scores)), ddof=0) + np.eye(12)
    errors = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(jhmm.standard_errors(fit, data))])
    assert_probs_close(errors, np.sqrt(np.diag(np.linalg.inv(information))), atol=1e-3)


@pytest.mark.parametrize(
    "name",
    by_default(
        [
            "StudentT",
            "Gamma",
            "VonMises",
            "Gaussian",
            "Autoregression",
            "LogisticRegression",
            "NoisyOr",
            "AdditiveGaussian",
            "Stationary",
        ],
        "StudentT",
    ),
)
def test_em_step_has_a_derivative(name, float64):
    family = "Normal" if name == "Stationary" else name
    emission, size = jax.tree.map(jnp.float64, EXAMPLES[family]), EXAMPLES[family].num_states
    initial = jhmm.Stationary() if name == "Stationary" else np.full(size, 1 / size)
    model = jhmm.HMM(initial, 0.5 * np.eye(size) + 0.5 / size, emission)
    with jax.enable_x64(False):
        data = jhmm.sequence(draws(family, gaps=0)[:200], covariates=covariates_of(family)[:200])
    free, rebuild = jhmm.unconstrain(model)

    @jax.jit
    @jax.value_and_grad
    def after(change):
        moved = rebuild(jax.tree.map(lambda zeros: change * jnp.cos(jnp.arange(zeros.size)).reshape(zeros.shape), free))
        return sum(jnp.arctan(leaf).sum() for leaf in jax.tree.leaves(jhmm.em_step(moved, data)[0]))

    assert float(after(0.0)[1]) == pytest.approx(float(after(1e-4)[0] - after(-1e-4)[0]) / 2e-4, rel=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"freeze": "emission.mean"}, "Did you mean 'emission.means'"),
        ({"freeze": "emission.means[2]"}, r"no index into the shape \(2,\)"),
        ({"freeze": "emission.means[a]"}, "no index"),
        ({"freeze": "emission[0]"}, "an index goes on one field"),
        ({"tie": "emission.means[0]"}, "lies in one state"),
        ({"tie": [("emission.means[0]", "emission.scales[0]")]}, "different ranges"),
        ({"tie": "emission.means", "freeze": "emission.means"}, "both tied and frozen"),
        ({"prior": {"emission.means": priors.Normal([0, 0, 0], 1)}}, r"has shape \(3,\)"),
        ({"prior": {"emission": priors.Gamma(1, 1)}}, "Normal takes a jhmm.priors.NormalInverseGamma"),
        ({"prior": {"transition": priors.Dirichlet(0.5)}}, "no maximum"),
    ],
)
def test_rules_that_cannot_be_meant(options, message):
    with pytest.raises(ValueError, match=message):
        jhmm.fit_em(gaussian_pair(), BASE, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_restart": 3}, "Did you mean 'num_restarts'"),
        ({"tide": True}, "Did you mean 'tie"),
        ({"parents": [[0]]}, "HMM has no option 'parents'"),
    ],
)
def test_a_stray_keyword_names_who_refuses_it(options, message):
    with pytest.raises(ValueError, match=message):
        jhmm.fit(KEY, emissions.Normal, BASE, 2, **options)
