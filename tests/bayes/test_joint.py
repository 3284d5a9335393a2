"""Geweke's test: to draw data given parameters, and then parameters given data, must leave the prior as it is.

Many short chains run side by side from the prior, so their ends are independent. SciPy and NumPy draw the rest.
"""

import jax
import numpy as np
import pytest
from scipy import stats

import jhmm
from jhmm import emissions, priors
from jhmm.learning import gibbs

N, T, NUM_ROUNDS, NAN = 4000, 5, 8, np.nan
SCALE, EYES = np.array([[4, 2.5], [2.5, 3]]), np.stack([np.eye(2)] * 2)
INPUTS = np.linspace(-1, 2, T)[:, None]
MOST_ERRORS = 4.5  # standard errors, in any of some 200 comparisons


def template():
    families = {
        "symbols": emissions.Categorical(np.full((2, 3), 1 / 3)),
        "trials": emissions.Multinomial(np.full((2, 3), 1 / 3), num_trials=3),
        "flags": emissions.Bernoulli([0.5, 0.5]),
        "hits": emissions.Binomial([0.5, 0.5], 3),
        "counts": emissions.ZeroInflated([0.5, 0.5], emissions.Poisson([1, 1])),
        "mixed": emissions.Mixture(np.full((2, 2), 0.5), emissions.Normal(np.zeros(4), np.ones(4))),
        "full": emissions.Gaussian(EYES[0], EYES),
        "line": emissions.LinearRegression([[0], [0]], [0, 0], [1, 1]),
        "lags": emissions.Autoregression(0 * EYES[:, None], EYES[0], EYES),
    }
    return jhmm.HMM([0.5, 0.5], np.full((2, 2), 0.5), emissions.Independent(families))


def prior_with(extra):
    """Return the prior, or that of a sampler whose every update counts `extra` too many."""
    table, diagonal = priors.Dirichlet(0.7 + extra), priors.NormalInverseGamma(1, 0.5, 3 + extra, 2)
    channels = dict.fromkeys(["symbols", "trials", "flags", "hits", "counts.zero_probs", "mixed.weights"], table) | {
        "counts.base": priors.Gamma(2 + extra, 1),
        "mixed.components": diagonal,
        "full": priors.NormalInverseWishart(1, 0.5, 6 + extra, SCALE),
        "line": diagonal,
        "lags": priors.NormalInverseWishart(1, 0.5, 6 + extra, SCALE, weight_count=20),
    }
    return {"initial": table, "transition": priors.Dirichlet(0.7 + extra, stickiness=1), "emission": channels}


def from_prior(rng):
    def table(*shape, more=0):
        weights = rng.gamma(0.7 + more, size=(N, *shape))
        return weights / weights.sum(-1, keepdims=True)

    def covariances():
        return stats.invwishart.rvs(6, SCALE, size=(N, 2), random_state=rng)

    def shaped(matrices, columns):
        return np.linalg.cholesky(matrices) @ rng.normal(size=(N, 2, 2, columns))

    mixed, line = (np.sqrt(2 / rng.gamma(3, size=(N, size))) for size in (4, 2))
    full, lags = covariances(), covariances()
    fields = {
        "symbols.probs": table(2, 3),
        "trials.probs": table(2, 3),
        **{name: rng.beta(0.7, 0.7, (N, 2)) for name in ("flags.probs", "hits.probs", "counts.zero_probs")},
        "counts.base.rates": rng.gamma(2, size=(N, 2)),
        "mixed.weights": table(2, 2),
        "mixed.components.means": rng.normal(1, mixed / 0.5**0.5),
        "mixed.components.scales": mixed,
        "full.means": 1 + shaped(full, 1)[..., 0] / 0.5**0.5,
        "full.covariances": full,
        "line.weights": rng.normal(0, line / 0.5**0.5)[..., None],
        "line.intercepts": rng.normal(1, line / 0.5**0.5),
        "line.scales": line,
        "lags.weights": shaped(lags, 2)[:, :, None] / 20**0.5,
        "lags.intercepts": 1 + shaped(lags, 1)[..., 0] / 0.5**0.5,
        "lags.covariances": lags,
    }
    moves = {"initial": table(2), "transition.matrix": table(2, 2, more=np.eye(2))}
    return moves | {f"emission.{name}": values for name, values in fields.items()}


def simulate(rng, fields):
    def choose(probs):
        return (rng.random((*probs.shape[:-1], 1)) > probs.cumsum(-1)[..., :-1]).sum(-1)

    def at(name, states=None):
        return fields[f"emission.{name}"][chains[:, None], path if states is None else states]

    def noise(name):
        return (np.linalg.cholesky(at(name)) @ rng.normal(size=(N, T, 2, 1)))[..., 0]

    chains, states = np.arange(N), [choose(fields["initial"])]
    for _ in range(1, T):
        states.append(choose(fields["transition.matrix"][chains, states[-1]]))
    path = np.stack(states, 1)
    sources = 2 * path + choose(at("mixed.weights"))
    lags = at("lags.intercepts") + noise("lags.covariances")
    lags[:, 0] = 1  # which is conditioned on
    for t in range(1, T):
        lags[:, t] += (at("lags.weights")[:, t, 0] @ lags[:, t - 1, :, None])[..., 0]
    x = {
        "symbols": choose(at("symbols.probs")),
        "trials": sum(np.eye(3)[choose(at("trials.probs"))] for _ in range(3)),
        "flags": rng.binomial(1, at("flags.probs")),
        "hits": rng.binomial(3, at("hits.probs")),
        "counts": rng.poisson(at("counts.base.rates")) * rng.binomial(1, 1 - at("counts.zero_probs")),
        "mixed": rng.normal(at("mixed.components.means", sources), at("mixed.components.scales", sources)),
        "full": at("full.means") + noise("full.covariances"),
        "line": rng.normal(at("line.intercepts") + at("line.weights")[..., 0] * INPUTS.T, at("line.scales")),
        "lags": lags,
    }
    x = {name: values.astype(np.float32) for name, values in x.items()}
    x["symbols"][:, 1] = x["mixed"][:, 2] = x["trials"][:, :3, 1:] = x["lags"][:, -1, 0] = NAN
    x["full"][:, :2, 0] = x["full"][:, 2, 1] = NAN
    return x


def sampler(channels):
    """Return one sweep of all chains, in which only some channels are seen."""
    whole = template()
    model = whole.replace(emission=emissions.Independent({name: whole.emission.parts[name] for name in channels}))

    def sweep(key, fields, x, extra):
        prior = prior_with(extra)
        prior["emission"] = {path: each for path, each in prior["emission"].items() if path.split(".")[0] in channels}
        data = jhmm.sequence({name: x[name] for name in channels}, covariates=INPUTS)
        after, _ = jhmm.gibbs_step(key, model.with_fields(fields), data, prior=prior)
        return {path: field.value for path, field in after.fields()}

    return jax.jit(jax.vmap(sweep, (0, 0, 0, None)))


def departures(sweep, extra=0.0):
    """Return, by path, the most standard errors by which a summary of the chains' ends differs from the prior's."""
    rng = np.random.default_rng(0)
    fields, fresh = from_prior(rng), from_prior(rng)
    start = dict(fields)
    for keys in jax.random.split(jax.random.key(0), (NUM_ROUNDS, N)):
        moved = sweep(keys, jax.tree.map(np.float32, fields), simulate(rng, fields), np.float32(extra))
        fields |= {path: np.asarray(values, float) for path, values in moved.items()}
    found = {}
    for path in moved:
        assert np.mean(fields[path] == np.float32(start[path])) < 0.01
        ranks = stats.rankdata(np.concatenate([fields[path], fresh[path]]).reshape(2 * N, -1), axis=0) / (2 * N)
        summaries = np.hstack([ranks, abs(ranks - 0.5)])  # which tell of location and of spread
        found[path] = abs(stats.ttest_ind(summaries[:N], summaries[N:]).statistic).max()
    return found


def test_each_family_keeps_its_prior_unless_its_update_miscounts():
    sweep = sampler(list(template().emission.parts))
    assert {path: z for path, z in departures(sweep).items() if not z < MOST_ERRORS} == {}
    broken = departures(sweep, extra=1.0)
    for part in ("initial", "transition", *(f"emission.{name}" for name in prior_with(0)["emission"])):
        assert max(z for path, z in broken.items() if path.startswith(part)) > MOST_ERRORS, part


@pytest.mark.usefixtures("fresh_programs")
def test_it_fails_if_components_are_averaged_over_and_not_drawn(monkeypatch):
    monkeypatch.setattr(gibbs._Drawing, "statistics", lambda self, x, weights: self.family.statistics(x, weights))
    assert max(departures(sampler(["mixed"])).values()) > MOST_ERRORS
