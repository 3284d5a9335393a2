"""Plain float64 answers to test against. Nothing here runs any of jhmm's arithmetic."""

import itertools
from types import SimpleNamespace

import jax
import numpy as np
from scipy import stats
from scipy.linalg import expm
from scipy.special import expit, logit, logsumexp, softmax

import jhmm
from jhmm import emissions, transitions


def f64(values):
    return np.asarray(values, np.float64)


def log(values):
    with np.errstate(divide="ignore"):
        return np.log(f64(values))


def dense(transition):
    size = transition.num_states
    if isinstance(transition, transitions.Dense):
        return f64(transition.matrix)
    if isinstance(transition, transitions.Switch):
        return np.where(np.eye(size), 1 - f64(transition.rate), f64(transition.rate) / (size - 1))
    matrix = np.zeros((size, size))
    for (i, c), prob in np.ndenumerate(f64(transition.probs)):
        if prob:
            j = i + transition.offset + c if isinstance(transition, transitions.Banded) else transition.successors[i, c]
            matrix[i, j] += prob
    return matrix


def stationary(matrix):
    values, vectors = np.linalg.eig(matrix.T)
    vector = np.abs(vectors[:, np.argmin(np.abs(values - 1))])
    return vector / vector.sum()


def as_float64(part):
    return SimpleNamespace(
        **{name: f64(value) if hasattr(value, "shape") else value for name, value in vars(part).items()}
    )


TERMS = {
    "Normal": lambda e, x: stats.norm.logpdf(x, e.means, e.scales),
    "DiagonalGaussian": lambda e, x: stats.norm.logpdf(x, e.means, e.scales),
    "Bernoulli": lambda e, x: stats.bernoulli.logpmf(x, e.probs),
    "Binomial": lambda e, x: stats.binom.logpmf(x, e.num_trials, e.probs),
    "NegativeBinomial": lambda e, x: stats.nbinom.logpmf(x, e.dispersions, e.dispersions / (e.dispersions + e.means)),
    "Gamma": lambda e, x: stats.gamma.logpdf(x, e.shapes, scale=e.means / e.shapes),
    "LogNormal": lambda e, x: stats.lognorm.logpdf(x, e.log_scales, scale=np.exp(e.log_means)),
    "VonMises": lambda e, x: stats.vonmises.logpdf(x, e.concentrations, e.means),
    "StudentT": lambda e, x: stats.t.logpdf(x, e.degrees, e.means, e.scales),
    "Weibull": lambda e, x: stats.weibull_min.logpdf(x, e.shapes, scale=e.scales),
    "Beta": lambda e, x: stats.beta.logpdf(x, e.alphas, e.betas),
    "WrappedCauchy": lambda e, x: stats.wrapcauchy.logpdf(
        (x - e.means) % (2 * np.pi), np.maximum(e.concentrations, 1e-300)
    ),
    "Poisson": lambda e, x: stats.poisson.logpmf(x, e.rates),
    "Laplace": lambda e, x: stats.laplace.logpdf(x, e.centres, e.widths),
}


def _regression(density):
    def score(emission, x, covariates):
        e, x = as_float64(emission), f64(x)[:, None]
        return np.where(np.isnan(x), 0, density(e, np.nan_to_num(x), f64(covariates)))

    return score


def _multinomial(emission, x, covariates):
    result = np.zeros((len(x), emission.num_states))
    for t, row in enumerate(f64(x)):
        seen = ~np.isnan(row)
        for k, probs in enumerate(f64(emission.probs) if seen.any() else ()):
            counts, shares = row[seen], probs[seen]
            if emission.num_trials:
                counts, shares = (
                    np.append(counts, emission.num_trials - counts.sum()),
                    np.append(shares, probs[~seen].sum()),
                )
            result[t, k] = stats.multinomial.logpmf(counts, counts.sum(), shares / shares.sum())
    return result


def _zero_inflated(emission, x, covariates):
    x, zero_probs = f64(x), f64(emission.zero_probs)
    drawn = log(1 - zero_probs) + scores(emission.base, x, covariates)
    at_zero = np.logaddexp(drawn if emission.base.is_discrete else -np.inf, log(zero_probs))
    return np.where(np.isnan(x)[:, None], 0, np.where(x[:, None] == 0, at_zero, drawn))


def _mixture(emission, x, covariates):
    each = scores(emission.components, x, covariates)
    return logsumexp(log(emission.weights) + each.reshape(len(each), -1, emission.weights.shape[1]), -1)


def _autoregression(emission, x, covariates):
    e, x, order = as_float64(emission), f64(x).reshape(len(x), -1), emission.weights.shape[1]
    result = np.zeros((len(x), emission.num_states))
    for t in range(order, len(x)):
        if not np.isnan(lags := x[t - order : t][::-1]).any():
            means = e.intercepts + np.einsum("kpij,pj->ki", e.weights, lags)
            result[t] = scores(emissions.Gaussian.unchecked(means=means, covariances=e.covariances), x[t : t + 1])
    return result


def _additive(emission, x, covariates):
    means = np.array([sum(rows) for rows in itertools.product(*map(f64, emission.weights))])
    return scores(emissions.Gaussian.unchecked(means=means, covariances=[emission.covariance] * len(means)), x)


def _noisy_or(weights, leak, causes):
    return 1 - (1 - f64(leak)) * np.prod((1 - f64(weights)) ** f64(causes)[..., None], -2)


def _joint_noisy_or(emission, x, covariates):
    probs = _noisy_or(emission.weights, emission.leak, list(itertools.product((0, 1), repeat=len(emission.weights))))
    return scores(emissions.Bernoulli.unchecked(probs=probs), x)


def shifted(kind, values, change):
    """A field of some kind, moved on the scale of its link."""
    if kind == "distribution":
        return softmax(log(values) + change, -1)
    if kind == "covariance":
        mixing = np.tril(change, -1) + np.exp(change / 2) * np.eye(change.shape[-1])
        return mixing @ values @ mixing.mT
    if kind == "probability":
        return expit(logit(values) + change)
    return values * np.exp(change) if kind in ("positive", "scale", "nonnegative") else values + change


def family_at(emission, row):
    """A `Regression`'s plain family, at one row of covariates."""
    base = jax.tree.map(f64, emission.base)
    return base.with_fields(
        {
            path: shifted(field.declared.name, field.value, f64(emission.weights[path]) @ row)
            for path, field in base.fields()
            if path in emission.weights
        }
    )


def _any_regression(emission, x, covariates):
    back = emission.base.weights.shape[1] if isinstance(emission.base, emissions.Autoregression) else 0
    rows = [slice(max(t - back, 0), t + 1) for t in range(len(covariates))]
    return np.array(
        [
            scores(family_at(emission, row), x[own], covariates[own])[-1]
            for row, own in zip(f64(covariates), rows, strict=True)
        ]
    )


COMPOSED = {
    "Regression": _any_regression,
    "Multinomial": _multinomial,
    "Independent": lambda e, x, c: sum(scores(part, x[name], c) for name, part in e.parts.items()),
    "Mixture": _mixture,
    "ZeroInflated": _zero_inflated,
    "Autoregression": _autoregression,
    "AdditiveGaussian": _additive,
    "NoisyOr": _joint_noisy_or,
    "LinearRegression": _regression(lambda e, x, c: stats.norm.logpdf(x, e.intercepts + c @ e.weights.T, e.scales)),
    "LogisticRegression": _regression(lambda e, x, c: stats.bernoulli.logpmf(x, expit(e.intercepts + c @ e.weights.T))),
    "PoissonRegression": _regression(lambda e, x, c: stats.poisson.logpmf(x, np.exp(e.intercepts + c @ e.weights.T))),
    "NoisyOrRegression": _regression(lambda e, x, c: stats.bernoulli.logpmf(x, _noisy_or(e.weights.T, e.leak, c))),
}


def scores(emission, x, covariates=None):
    if type(emission).__name__ in COMPOSED:
        return COMPOSED[type(emission).__name__](emission, x, covariates)
    x = f64(x)
    if isinstance(emission, emissions.Gaussian):
        result = np.zeros((len(x), emission.num_states))
        for t, row in enumerate(x):
            seen = ~np.isnan(row)
            for k, (mean, covariance) in enumerate(zip(f64(emission.means), f64(emission.covariances), strict=True)):
                if seen.any():
                    result[t, k] = stats.multivariate_normal(mean[seen], covariance[seen][:, seen]).logpdf(row[seen])
        return result
    missing = np.isnan(x)[:, None]
    x = np.nan_to_num(x)
    if isinstance(emission, emissions.Categorical):
        terms = log(emission.probs).T[x.astype(int)]
    else:
        terms = TERMS[type(emission).__name__](as_float64(emission), np.where(missing, 1, x[:, None]))
    terms = np.where(missing, 0, terms)
    return terms.sum(2) if terms.ndim == 3 else terms


def chain_of(model, x, labels=None, final=True):
    """Return (log initial, log matrix, scores), with labels and final weights folded into the scores."""
    matrix, result = dense(model.transition), scores(model.emission, x)
    if labels is not None:
        labels = np.asarray(labels)[:, None]
        result = np.where((labels < 0) | (labels == np.arange(model.num_states)), result, -np.inf)
    if final and model.final is not None and len(result):
        result[-1] += log(model.final)
    initial = stationary(matrix) if isinstance(model.initial, jhmm.Stationary) else model.initial
    return log(initial), log(matrix), result


def solve(log_initial, log_matrix, scores):
    """The textbook recursions in log space. The matrix may vary, [T - 1, K, K]."""
    steps, size = scores.shape
    moves = np.broadcast_to(log_matrix, (steps - 1, size, size))
    predicted, beta, best = np.empty((steps, size)), np.zeros((steps, size)), log_initial + scores[0]
    predicted[0] = log_initial
    for t in range(1, steps):
        predicted[t] = np.logaddexp.reduce((predicted[t - 1] + scores[t - 1])[:, None] + moves[t - 1], 0)
        best = (best[:, None] + moves[t - 1]).max(0) + scores[t]
        beta[-t - 1] = np.logaddexp.reduce(moves[-t] + scores[-t] + beta[-t], 1)
    alpha = predicted + scores
    totals = np.logaddexp.reduce(alpha, 1)
    with np.errstate(invalid="ignore"):
        pairs = np.exp(alpha[:-1, :, None] + moves + (scores + beta)[1:, None] - totals[-1])
        return SimpleNamespace(
            log_likelihood=totals[-1],
            log_normalizers=np.diff(totals, prepend=0),
            log_filtered=alpha - totals[:, None],
            predicted=np.exp(predicted - np.logaddexp.reduce(predicted, 1)[:, None]),
            log_beta=beta,
            marginals=np.exp(alpha + beta - totals[-1]),
            pairs=pairs,
            counts=pairs.sum(0),
            best=best.max(),
        )


def path_weight(log_initial, log_matrix, scores, path):
    path, steps = np.asarray(path), np.arange(len(scores))
    moves = np.broadcast_to(log_matrix, (len(scores) - 1, *log_matrix.shape[-2:]))
    return log_initial[path[0]] + moves[steps[:-1], path[:-1], path[1:]].sum() + scores[steps, path].sum()


def enumerate_paths(log_initial, log_matrix, scores):
    """The same answers from every path in turn."""
    steps, size = scores.shape
    paths = np.array(list(itertools.product(range(size), repeat=steps)))
    weights = np.array([path_weight(log_initial, log_matrix, scores, path) for path in paths])
    total, members = logsumexp(weights), np.eye(size)[paths]
    with np.errstate(invalid="ignore"):
        probs = np.exp(weights - total)
    pairs = np.einsum("p,pti,ptj->tij", probs, members[:, :-1], members[:, 1:])
    return SimpleNamespace(
        paths=paths,
        weights=weights,
        log_likelihood=total,
        marginals=np.einsum("p,ptk->tk", probs, members),
        pairs=pairs,
        counts=pairs.sum(0),
        best=weights.max(),
    )


def fit_emission(emission, x, weights):
    """The M-step's fields, for rows with weights [n, K]."""
    x = f64(x)
    if isinstance(emission, emissions.Gaussian):
        means, covariances = [], []
        for mean, covariance, weight in zip(f64(emission.means), f64(emission.covariances), weights.T, strict=True):
            weight = weight * ~np.isnan(x).all(1)
            rows, extra = x.copy(), np.zeros_like(covariance)
            for row, share in zip(rows, weight, strict=True):
                gap, seen = np.isnan(row), ~np.isnan(row)
                slopes = covariance[gap][:, seen] @ np.linalg.inv(covariance[seen][:, seen])
                row[gap] = mean[gap] + slopes @ (row[seen] - mean[seen])
                extra[np.ix_(gap, gap)] += share * (covariance[gap][:, gap] - slopes @ covariance[seen][:, gap])
            means.append(weight @ rows / weight.sum())
            covariances.append(((rows - means[-1]).T * weight @ (rows - means[-1]) + extra) / weight.sum())
        return {"means": np.array(means), "covariances": np.array(covariances)}
    if isinstance(emission, emissions.Categorical):
        counts = weights.T @ (x[:, None] == np.arange(emission.num_symbols))
        return {"probs": counts / counts.sum(1, keepdims=True)}
    seen, x = ~np.isnan(x), np.nan_to_num(x)
    means = weights.T @ x / (weights.T @ seen)
    if isinstance(emission, emissions.Poisson):
        return {"rates": means}
    squares = np.einsum("nk,nk...->k...", weights, seen[:, None] * (x[:, None] - means) ** 2)
    return {"means": means, "scales": np.sqrt(squares / (weights.T @ seen))}


def over_time(rates, elapsed, exact=()):
    """Return the weights of moving over an interval. Entering an exact state is surviving, and then jumping."""
    rates = f64(rates)
    matrix = np.maximum(expm((rates - np.diag(rates.sum(1))) * elapsed), 0)
    weights = matrix.copy()
    for state in exact:
        weights[:, state] = matrix @ rates[:, state] + (np.arange(len(rates)) == state)
    return weights
