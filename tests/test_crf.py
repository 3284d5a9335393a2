"""The CRF against enumeration in float64, and its training against peers."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import logsumexp

import jhmm
from jhmm import CRF, DenseFeatures, GivenScores, SparseFeatures

K, F, T = 3, 5, 4
FORBIDDEN = ((0, 2), (1, None), (None, 2))
PATHS = np.array(list(itertools.product(range(K), repeat=T)))
KEY = jax.random.key(0)


def make(seed=0, scale=1.0, kind=DenseFeatures):
    rng = np.random.default_rng(seed)
    initial, transition, weights, final = (scale * rng.normal(size=shape) for shape in (K, (K, K), (F, K), K))
    return CRF(initial, transition, kind(weights), final, FORBIDDEN)


def counts_of(path, x):
    """Return what each weight is multiplied by, in the order of the model's leaves."""
    states = np.eye(K)[path]
    return [states[0], states[:-1].T @ states[1:], x.T @ states, states[-1]]


def enumerate_paths(model, x):
    """Return every path, and its log-probability."""
    paths = list(itertools.product(range(K), repeat=len(x)))
    leaves = [np.asarray(leaf, float) for leaf in jax.tree.leaves(model)]

    def log_weight(path):
        if set(itertools.pairwise((None, *path, None))) & set(FORBIDDEN):
            return -np.inf
        return sum(np.sum(leaf * count) for leaf, count in zip(leaves, counts_of(list(path), x), strict=True))

    log_weights = np.array([log_weight(path) for path in paths])
    return np.array(paths), log_weights - logsumexp(log_weights)


def reference(model, x, labels):
    """Return log p(labels | x), and observed minus expected counts."""
    paths, log_probs = enumerate_paths(model, x)
    agreeing = np.where(((paths == labels) | (np.asarray(labels) < 0)).all(1), log_probs, -np.inf)
    excess = np.exp(agreeing - logsumexp(agreeing)) - np.exp(log_probs)
    counts = zip(*(counts_of(path, x) for path in paths), strict=True)
    return logsumexp(agreeing), [np.tensordot(excess, np.array(each), 1) for each in counts]


X = np.random.default_rng(1).normal(size=(T, F)).astype(np.float32).astype(float)
value_and_grad = jax.jit(jax.value_and_grad(jhmm.log_likelihood))


@pytest.mark.parametrize("scale", [1, 1000])
@pytest.mark.parametrize("labels", [[1, 2, 1, 0], [-1, 2, -1, 0]])
def test_the_gradient_is_observed_minus_expected_counts(scale, labels):
    model = make(scale=scale)
    value, gradient = value_and_grad(model, jhmm.sequence(X, labels=labels))
    expected, counts = reference(model, X, labels)
    assert value == pytest.approx(expected, rel=1e-5)
    for found, wanted in zip(jax.tree.leaves(gradient), counts, strict=True):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def test_a_forbidden_path_is_impossible():
    for labels in ([0, 2, 0, 0], [2, 0, 0, 0], [0, 0, 0, 1]):
        assert value_and_grad(make(), jhmm.sequence(X, labels=labels))[0] == -np.inf


@pytest.mark.parametrize("scale", [1, 1000])
def test_queries_agree_with_enumeration(scale):
    model = make(scale=scale)
    log_probs = enumerate_paths(model, X)[1]
    order, states = np.argsort(-log_probs), np.eye(K)[PATHS]
    np.testing.assert_allclose(jhmm.smooth(model, X).marginals, np.tensordot(np.exp(log_probs), states, 1), atol=1e-5)
    pairs = np.einsum("p,pti,ptj->tij", np.exp(log_probs), states[:, :-1], states[:, 1:])
    np.testing.assert_allclose(jhmm.pair_marginals(model, X), pairs, atol=1e-5)
    best = jhmm.best_paths(model, X, 4)
    np.testing.assert_array_equal(best.states.T, PATHS[order[:4]])
    np.testing.assert_allclose(best.log_prob, log_probs[order[:4]], rtol=1e-5, atol=1e-6 * scale)
    np.testing.assert_array_equal(jhmm.viterbi(model, X).states, PATHS[order[0]])
    assert jhmm.path_log_prob(model, X, PATHS[order[5]]) == pytest.approx(log_probs[order[5]], rel=1e-5)


def test_draws_follow_the_distribution():
    model, count = make(scale=0.3), 20_000
    draws = np.asarray(jhmm.sample_posterior(KEY, model, X, count))
    shares = np.bincount(np.ravel_multi_index(draws, (K,) * T), minlength=K**T) / count
    probs = np.exp(enumerate_paths(model, X)[1])
    assert np.all(abs(shares - probs) <= 5 * np.sqrt(probs / count))


def test_sparse_features_are_dense_ones_written_out():
    indices = np.array([[0, 3, 3], [4, -1, -1], [np.nan, 1, 2], [-1, -1, -1]])
    values = np.where(indices >= 0, np.arange(12).reshape(4, 3) / 4 - 1, np.nan)
    x = np.einsum("ta,taf->tf", np.nan_to_num(values), indices[..., None] == np.arange(F))
    model, labels = make(kind=SparseFeatures), [1, 2, -1, 0]
    value, gradient = value_and_grad(model, jhmm.sequence({"indices": indices, "values": values}, labels=labels))
    expected, counts = reference(model, x, labels)
    assert value == pytest.approx(expected, rel=1e-5)
    np.testing.assert_allclose(gradient.features.weights, counts[2], atol=1e-5)


def test_derivatives_reach_given_scores_in_a_padded_batch():
    model, lengths = make(), np.array([4, 2, 0])
    labels = np.array([[1, 2, 1, 0], [0, 0, 9, 9], [9, 9, 9, 9]])

    @jax.jit
    @jax.value_and_grad
    def total(weights, lengths):
        data = jhmm.batch(jnp.stack([X @ weights] * 3), lengths, labels=labels)
        return jhmm.log_likelihood(model.replace(features=GivenScores(K)), data).sum()

    value, gradient = total(model.features.weights, lengths)
    parts = [reference(model, X[:length], own[:length]) for length, own in zip(lengths[:2], labels, strict=False)]
    assert value == pytest.approx(sum(part[0] for part in parts), rel=1e-5)
    np.testing.assert_allclose(gradient, sum(part[1][2] for part in parts), atol=1e-5)
    assert np.isnan(total(model.features.weights.at[0, 0].set(np.nan), lengths)[0])


def test_an_hmm_converts_with_its_zeros():
    initial, matrix = np.array([0.7, 0.3, 0]), np.array([[0.5, 0.5, 0], [0.1, 0.6, 0.3], [0.3, 0.3, 0.4]])
    probs, final, x = np.array([[0.5, 0.5, 0], [0.1, 0.2, 0.7], [0, 0.6, 0.4]]), np.array([1, 0.5, 0]), [0, 2, 1, 1]
    model = CRF.from_hmm(jhmm.HMM(initial, matrix, jhmm.emissions.Categorical(probs), final))
    joint = initial[PATHS[:, 0]] * matrix[PATHS[:, :-1], PATHS[:, 1:]].prod(1) * probs[PATHS, x].prod(1)
    joint *= final[PATHS[:, -1]]
    best = jhmm.best_paths(model, x, 16)
    np.testing.assert_allclose(np.exp(best.log_prob), np.sort(joint / joint.sum())[:-17:-1], rtol=1e-5)
    assert set(model.forbidden) == {(0, 2), (2, None), (None, 2)}


def training_set(partial=False):
    rng, xs, labels = np.random.default_rng(2), [], []
    for length in [3, 1, 2, 3, 3, 2] * 2:
        xs.append(rng.normal(size=(length, F)) * [1, 1, 10, 0.1, 1])
        paths, log_probs = enumerate_paths(make(scale=0.3), xs[-1])
        labels.append(np.where(partial & (rng.random(length) < 0.3), -1, rng.choice(paths, p=np.exp(log_probs))))
    weights = [1, 2, 0, 0.5] * 3
    return xs, labels, weights, jhmm.batch(xs, labels=labels, weights=weights)


@pytest.mark.parametrize("partial", [False, True])
def test_training_reaches_one_optimum_from_different_starts(partial):
    xs, labels, weights, data = training_set(partial)
    fits = [jhmm.fit_gradient(make(seed, scale), data, l2=0.5) for seed, scale in ((0, 0), (1, 1), (2, 30))]
    for fit in fits:
        assert fit.converged
        for found, wanted in zip(jax.tree.leaves(fit.model), jax.tree.leaves(fits[0].model), strict=True):
            np.testing.assert_allclose(found, wanted, atol=2e-3)

    fit, leaves = fits[0], jax.tree.leaves(fits[0].model)
    values, counts = zip(*(reference(fit.model, *pair) for pair in zip(xs, labels, strict=True)), strict=True)
    assert fit.log_likelihood == pytest.approx(np.dot(weights, values), rel=1e-5)
    penalty = 0.5 * sum(np.sum(np.square(leaf)) for leaf in leaves)
    assert fit.history[fit.num_steps] == pytest.approx(np.dot(weights, values) - penalty, rel=1e-5)
    for leaf, each in zip(leaves, zip(*counts, strict=True), strict=True):
        np.testing.assert_allclose(np.tensordot(weights, np.array(each), 1), leaf, atol=5e-3)


def test_separable_labels_without_a_penalty_end_in_time():
    fit = jhmm.fit_gradient(make(), training_set()[-1])
    assert fit.converged
    assert abs(fit.log_likelihood) < 1e-4


def test_minibatches_come_near_the_optimum_and_keep_frozen_fields():
    data, start = training_set()[-1], make(scale=0)
    best = jhmm.fit_gradient(start, data, l2=0.5, freeze="final")
    optimizer = optax.adam(optax.cosine_decay_schedule(0.05, 3000))
    fit = jhmm.fit_gradient(start, data, optimizer, l2=0.5, batch_size=6, key=KEY, max_steps=3000, freeze="final")
    np.testing.assert_array_equal(fit.model.final, 0)
    assert fit.model.transition[0, 2] == 0
    penalty = 0.5 * sum(np.sum(np.square(leaf)) for leaf in jax.tree.leaves(fit.model))
    assert fit.log_likelihood - penalty == pytest.approx(float(best.history[best.num_steps]), rel=1e-3)
    for found, expected in zip(jax.tree.leaves(fit.model), jax.tree.leaves(best.model), strict=True):
        np.testing.assert_allclose(found, expected, atol=0.02)


def test_one_step_is_logistic_regression():
    from sklearn.linear_model import LogisticRegression

    rng = np.random.default_rng(0)
    x = rng.normal(size=(200, F))
    y = np.argmax(x[:, :K] + [1, 0, 0] + rng.gumbel(size=(200, K)), 1)
    start, data = CRF.zeros(DenseFeatures(np.zeros((F, K)))), jhmm.batch(x[:, None], labels=y[:, None])
    # The initial weights are an intercept, with a penalty like any other. Under `vmap` the labels stay concrete.
    fits = jax.vmap(lambda l2: jhmm.fit_gradient(start, data, l2=l2, freeze="final"))(jnp.array([0.01, 2.0]))
    for i, l2 in enumerate([0.01, 2.0]):
        weight = 1 / (2 * l2)  # in place of the penalty's option, whose name depends on the version
        peer = LogisticRegression(fit_intercept=False, tol=1e-10).fit(np.c_[x, np.ones(200)], y, sample_weight=weight)
        np.testing.assert_allclose(fits.model.features.weights[i], peer.coef_.T[:-1], atol=1e-3)
        np.testing.assert_allclose(fits.model.initial[i], peer.coef_.T[-1], atol=1e-3)


def test_forbidden_moves_are_no_parameters_and_follow_a_permutation():
    model = make()
    assert jhmm.num_parameters(model) == K + K * K + F * K + K - len(FORBIDDEN)
    free, rebuild = jhmm.unconstrain(model)
    moved = rebuild(jax.tree.map(jnp.ones_like, free))
    assert moved.transition[0, 2] == 0
    np.testing.assert_allclose(moved.features.weights, model.features.weights + 1)
    assert CRF(*model.log_weights()[:2], model.features, model.log_weights()[2]).forbidden == FORBIDDEN
    for each in (model, model.replace(final=None)):
        assert set(jhmm.permute(each, [2, 0, 1]).forbidden) == {(1, 0), (2, None), (None, 0)}
    np.testing.assert_allclose(
        jhmm.smooth(jhmm.permute(model, [2, 0, 1]), X).marginals,
        jhmm.smooth(model, X).marginals[:, [2, 0, 1]],
        atol=1e-6,
    )


def impossible():
    xs, labels, weights, _ = training_set()
    return jhmm.batch(xs, labels=[*labels[:3], [0, 0, 2], *labels[4:]], weights=weights)


SPARSE = make(kind=SparseFeatures)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jhmm.fit_em(make(), X), "EM has no meaning"),
        (lambda: jhmm.e_step(make(), X), "EM has no meaning"),
        (lambda: jhmm.online_em_start(make()), "EM has no meaning"),
        (lambda: jhmm.refit(KEY, make(), X), "EM has no meaning"),
        (lambda: jhmm.fit_gradient(make(), X, prior=1), "l2="),
        (lambda: jhmm.fit_gradient(make(), X), "learns from labels"),
        (lambda: jhmm.fit_gradient(make(), X, l2=-1), "l2 is -1"),
        (lambda: jhmm.fit_gradient(make(), impossible()), "sequence 3, step 2"),
        (lambda: jhmm.fit_gradient(jhmm.HMM([1], [[1]], jhmm.emissions.Poisson([1])), [1], l2=1), "use prior="),
        (lambda: jhmm.sample(KEY, make(), 3), "sample_posterior"),
        (lambda: jhmm.forecast(make(), X), "conditional on whole sequences"),
        (lambda: jhmm.forward(make(), X), "conditional on whole sequences"),
        (lambda: make().replace(forbidden=[(0, 3)]), r"forbidden holds \(0, 3\)"),
        (lambda: make().replace(initial=[0, np.inf, 0]), "initial at index 1 is inf"),
        (lambda: make().replace(final=[0, 0]), "final has 2"),
        (lambda: make().replace(features=np.zeros((F, K))), "must be jhmm.SparseFeatures"),
        (lambda: jhmm.smooth(SPARSE, [0, 5]), "step 1, feature 0 is 5"),
        (lambda: jhmm.smooth(SPARSE, [0, 0.5]), "whole number"),
        (lambda: jhmm.smooth(SPARSE, {"indices": [0], "values": [np.nan]}), "value of that feature"),
        (lambda: jhmm.smooth(SPARSE, {"index": [0]}), "takes 'indices' and 'values'"),
        (lambda: jhmm.smooth(CRF.zeros(GivenScores(1)), [0, np.nan]), "step 1, feature 0 is nan"),
        (lambda: CRF.from_hmm(jhmm.HMM([1], [[1]], jhmm.emissions.Poisson([1]))), "Categorical"),
    ],
)
def test_errors_say_why(call, message):
    with pytest.raises(ValueError, match=message):
        call()
