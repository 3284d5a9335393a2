"""Conjugate posteriors as textbooks give them, in float64. Each function returns the log evidence first."""

import numpy as np
from scipy import special, stats


def dirichlet(concentrations, counts):
    """Return also the mean, for distributions along the last axis."""

    def log_beta(values):
        return (special.gammaln(values).sum(-1) - special.gammaln(values.sum(-1))).sum()

    after = np.asarray(concentrations + counts, float)
    return log_beta(after) - log_beta(after - counts), after / after.sum(-1, keepdims=True)


def poisson(shape, rate, x):
    """Return also the mean. The evidence is the product of each count's negative binomial prediction."""
    x = x[~np.isnan(x)]
    shapes, rates = shape + np.cumsum(x) - x, rate + np.arange(len(x))
    return stats.nbinom.logpmf(x, shapes, rates / (rates + 1)).sum(), (shape + x.sum()) / (rate + len(x))


def regression(mean, precision, degrees, scale, inputs, y):
    """Return also the means of the coefficients [Q, D] and of the covariance, for inputs [n, Q] and y [n, D]."""
    (count, size), scale = y.shape, np.atleast_2d(scale)
    precision_after = precision + inputs.T @ inputs
    mean_after = np.linalg.solve(precision_after, precision @ mean + inputs.T @ y)
    scale_after = scale + y.T @ y + mean.T @ precision @ mean - mean_after.T @ precision_after @ mean_after

    def log_normalizer(precision, degrees, scale):
        determinants = size * np.linalg.slogdet(precision)[1] + degrees * np.linalg.slogdet(scale)[1]
        return special.multigammaln(degrees / 2, size) - determinants / 2

    evidence = log_normalizer(precision_after, degrees + count, scale_after) - log_normalizer(precision, degrees, scale)
    return evidence - count * size / 2 * np.log(np.pi), mean_after, scale_after / (degrees + count - size - 1)


def gaussian(mean, mean_count, degrees, scale, y):
    """As `regression`, on a constant alone."""
    y = y[~np.isnan(y).any(1)]
    prior = np.full((1, y.shape[1]), mean, float), np.full((1, 1), mean_count), degrees, scale
    evidence, means, covariance = regression(*prior, np.ones((len(y), 1)), y)
    return evidence, means[0], covariance


def moves(path, size):
    """Count a path's start and its moves."""
    counts = np.zeros((size, size))
    np.add.at(counts, (path[:-1], path[1:]), 1)
    return np.eye(size)[path[0]], counts
