"""One small model of every kind, each with the log weight of a path written out from its definition.

A path is an array [paths, T] for each hidden variable, in the form of the model's results.
"""

import functools
import itertools
from types import SimpleNamespace

import jax
import numpy as np
from scipy import stats
from scipy.special import log_softmax, logsumexp

import jhmm
from jhmm import emissions, transitions
from tests import reference
from tests.models import random_table, unit
from tests.reference import f64, log


def emitted(emission, x, covariates, states):
    return reference.scores(emission, x, covariates)[np.arange(states.shape[1]), states].sum(1)


def moved(table, before, after):
    return log(table)[(*(z[:, :-1] for z in before), *(z[:, 1:] for z in after))].sum(1)


def logits(part, covariates):
    return log_softmax(f64(part.intercepts) + np.einsum("...p,tp->t...", f64(part.weights), covariates), -1)


def covariate_weight(model, z, x, covariates):
    moves = logits(model.transition, covariates)[np.arange(1, z.shape[1]), z[:, :-1], z[:, 1:]].sum(1)
    return logits(model.initial, covariates)[0, z[:, 0]] + moves + emitted(model.emission, x, covariates, z)


def timed_weight(model, z, x, covariates):
    moves, (doses, times) = model.transition, covariates.T
    rates = f64(moves.rates) * np.exp(np.multiply.outer(doses[:-1], f64(moves.weights)[..., 0]))
    matrices = np.reshape(list(map(reference.over_time, rates, np.diff(times))), rates.shape)
    total = log(matrices)[np.arange(z.shape[1] - 1), z[:, :-1], z[:, 1:]].sum(1)
    return log(model.initial)[z[:, 0]] + total + emitted(model.emission, x, covariates, z)


def second_order_weight(model, z, x, covariates):
    padded = np.concatenate([z[:, :1], z[:, :1], z], 1)
    moves = log(model.transition.probs)[padded[:, 1:-2], padded[:, 2:-1], padded[:, 3:]].sum(1)
    runs = 4 * padded[:, :-2] + 2 * padded[:, 1:-1] + z if model.transition.emission_order == 3 else z
    return log(model.initial)[z[:, 0]] + moves + emitted(model.emission, x, covariates, runs)


def semi_markov_weight(model, z, x, covariates):
    table = model.durations
    if isinstance(table, jhmm.durations.NegativeBinomial):
        rates, sizes = f64(table.rates)[:, None], f64(table.dispersions)[:, None]
        table = stats.nbinom.pmf(np.arange(table.longest), sizes, sizes / (sizes + rates))
        table /= table.sum(1, keepdims=True)
    table, matrix = np.pad(f64(table), ((0, 0), (0, z.shape[1]))), f64(model.transition.matrix)

    def stays(path):
        runs = [(state, len(list(run))) for state, run in itertools.groupby(path)]
        ended = [table[i, length - 1] * matrix[i, j] for (i, length), (j, _) in itertools.pairwise(runs)]
        return np.prod(ended) * table[runs[-1][0], runs[-1][1] - 1 :].sum()

    return log(model.initial)[z[:, 0]] + log(list(map(stays, z))) + emitted(model.emission, x, covariates, z)


def mixture_weight(model, z, x, covariates):
    weights = logits(model.weights, covariates)[np.arange(z.shape[1]), z].sum(1)
    return weights + emitted(model.emission, x, covariates, z)


def clusters_weight(model, z, x, covariates):
    c, s = z["cluster"], z["state"]
    shares = logits(model.weights, covariates)[0] if isinstance(model.weights, jhmm.Softmax) else log(model.weights)
    first = shares[c[:, 0]] + log(model.initials)[c[:, 0], s[:, 0]] + log((c == c[:, :1]).all(1))
    return first + moved(model.transitions, (c, s), (s,)) + emitted(model.emission, x, covariates, 2 * c + s)


def factorial_weight(model, z, x, covariates):
    chains = zip(model.initials, model.transitions, z, strict=True)
    total = sum(log(first)[s[:, 0]] + moved(reference.dense(each), (s,), (s,)) for first, each, s in chains)
    return total + emitted(model.emission, x, covariates, np.ravel_multi_index(z, model.chain_sizes))


def coupled_weight(model, z, x, covariates):
    return sum(
        log(model.initials[m])[s[:, 0]]
        + moved(model.transitions[m], [z[parent] for parent in model.parents[m]], (s,))
        + emitted(model.emissions[m], x[m], covariates, s)
        for m, s in enumerate(z)
    )


def network_weight(model, z, x, covariates):
    parents, previous, total = dict(model.parents), dict(model.previous), 0
    for name, table in model.tables.items():
        now = [z[each] for each in (*parents[name], name)]
        total += log(model.initials.get(name, table))[tuple(s[:, 0] for s in now)]
        total += moved(table, [z[each] for each in previous[name]], now)
    for name, emission in model.emissions.items():
        joint = np.ravel_multi_index([z[p] for p in parents[name]], [model.tables[p].shape[-1] for p in parents[name]])
        total += emitted(emission, x[name], covariates, joint)
    return total


def build():
    rng = np.random.default_rng(0)

    def table(*shape, allowed=True):
        return random_table(rng, shape, False, allowed)

    def softmax(*shape):
        return rng.normal(size=(*shape, 1)), rng.normal(size=shape)

    others, sums = (
        1 - np.eye(3),
        emissions.AdditiveGaussian([[[0, 0], [3, 1]], [[0, 1], [1, 5], [-2, 2]]], [[1, 0.5], [0.5, 2]]),
    )
    lagged = emissions.Autoregression([[0.5], [-0.3]], [0, 4], [1, 2], condition_after_gaps=True)
    channels = {"x": lagged, "n": emissions.Poisson([1, 6])}
    network = jhmm.DBN(
        {"a": table(2, 2, 2), "b": table(2), "c": table(2, 2), "d": table(2, 2, 2)},
        {"x": unit(0, 4), "y": emissions.Poisson([1, 5, 12, 25])},
        parents={"a": ["b"], "c": ["a"], "d": ["c", "b"], "x": "c", "y": ["d", "a"]},
        previous={"a": ["a"]},
        initials={"a": table(2, 2)},
    )
    cases = {
        "covariates": (
            jhmm.HMM(jhmm.Softmax(*softmax(2)), transitions.Logistic(*softmax(2, 2)), emissions.Independent(channels)),
            covariate_weight,
        ),
        "order 2": (jhmm.HMM(table(2), transitions.HigherOrder(table(2, 2, 2)), unit(0, 4)), second_order_weight),
        "emission order 3": (
            jhmm.HMM(
                table(2), transitions.HigherOrder(table(2, 2, 2), emission_order=3), unit(0, 9, 3, 12, -3, 15, -6, 18)
            ),
            second_order_weight,
        ),
        "HSMM": (
            jhmm.HSMM(
                table(3),
                table(3, 3, allowed=others),
                table(3, 3, allowed=[[1, 1, 1], [0, 1, 1], [1, 1, 0]]),
                unit(0, 4, 8),
            ),
            semi_markov_weight,
        ),
        "HSMM by formula": (
            jhmm.HSMM(table(2), [[0, 1], [1, 0]], jhmm.durations.NegativeBinomial([1, 3], [2, 1], 8), unit(0, 4)),
            semi_markov_weight,
        ),
        "experts": (
            jhmm.Mixture(jhmm.Softmax(*softmax(2)), emissions.LinearRegression([[1], [-1]], [0, 6], [1, 1])),
            mixture_weight,
        ),
        "clusters": (jhmm.HMMMixture(table(2), table(2, 2), table(2, 2, 2), unit(0, 4, 1, 8)), clusters_weight),
        "factorial": (
            jhmm.FactorialHMM([table(2), table(3)], [table(2, 2), transitions.Switch(3, 0.3)], sums),
            factorial_weight,
        ),
        "coupled": (
            jhmm.CoupledHMM(
                [table(2), table(3)],
                [table(3, 2, 2), table(2, 3)],
                [unit(0, 4), emissions.Poisson([1, 8, 25])],
                [[1, 0], [0]],
            ),
            coupled_weight,
        ),
        "network": (network, network_weight),
        "continuous": (
            jhmm.HMM([0.6, 0.4], transitions.Continuous([[0, 0.3], [0.5, 0]], [[[0], [1]], [[-0.5], [0]]]), unit(0, 4)),
            timed_weight,
        ),
        "regressed clusters": (
            jhmm.HMMMixture(
                jhmm.Softmax([[0], [0.5]], [0, 0.2]),
                [[0.4, 0.6], [0.7, 0.3]],
                table(2, 2, 2),
                emissions.Regression(
                    unit(0, 5, 10, 15), {"means": [[1], [-1], [0.5], [0]], "scales": [[0.2], [0], [-0.3], [0.1]]}
                ),
            ),
            clusters_weight,
        ),
    }
    return {name: SimpleNamespace(model=model, weight=weight) for name, (model, weight) in cases.items()}


CASES = build()


def given(covariates):
    """Return the keywords for what a model conditions on. A second column of the covariates holds times."""
    return {"covariates": covariates[:, :1]} | ({"times": covariates[:, 1]} if covariates.shape[1] > 1 else {})


def draw(model, length, seed=0, gaps=0.0):
    """Return observations, covariates and states."""
    rng = np.random.default_rng(seed)
    covariates = rng.normal(size=(length, 1)).astype(np.float32)
    if isinstance(getattr(model, "transition", None), transitions.Continuous):
        covariates = np.column_stack([covariates, 1e5 + rng.exponential(size=length).cumsum()])
    drawn = jhmm.sample(jax.random.key(seed), model, **given(covariates))
    x = jax.tree.map(lambda values: np.where(rng.random(values.shape) < gaps, np.nan, values), drawn.observations)
    return x, covariates, jax.tree.map(np.asarray, drawn.states)


def head(tree, count):
    return jax.tree.map(lambda values: values[:count], tree)


def solve(case, x, covariates, labels=None, model=None):
    """Enumerate all paths. Return them with their log weights, the likelihood and the posterior of any function."""
    model = model or case.model
    sizes, form = jax.tree.flatten(model.view.sizes())
    joint = np.array(list(itertools.product(range(np.prod(sizes)), repeat=len(covariates))))
    paths = jax.tree.unflatten(form, np.unravel_index(joint, sizes))
    weights = case.weight(model, paths, x, f64(covariates))
    for z, known in zip(jax.tree.leaves(paths), jax.tree.leaves(labels), strict=False):
        weights = weights + log(
            (known[np.arange(len(known)), z] if known.ndim > 1 else (known < 0) | (known == z)).all(1)
        )
    total = logsumexp(weights)
    probs, hot = np.exp(weights - total), jax.tree.map(lambda z, size: np.eye(size)[z], paths, model.view.sizes())
    return SimpleNamespace(
        paths=paths,
        weights=weights,
        probs=probs,
        log_likelihood=total,
        marginals=jax.tree.map(functools.partial(np.einsum, "p,ptk->tk", probs), hot),
        pairs=jax.tree.map(lambda z: np.einsum("p,pti,ptj->tij", probs, z[:, :-1], z[:, 1:]), hot),
    )
