import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, special, stats

import jhmm
from jhmm import phylo
from jhmm.testing import check_family
from tests.phylo import reference

FREQUENCIES = [0.1, 0.2, 0.3, 0.4]
GTR = phylo.GTR([1, 4, 0.5, 2, 6, 1], FREQUENCIES)
TREE = phylo.Tree("abcd", [4, 4, 5, 5, 5], [0.1, 0.3, 0.05, 0.4, 0.2])
COLUMNS = phylo.Columns(TREE, GTR, [0.3, 1.7])
MODEL = jhmm.HMM([0.4, 0.6], [[0.9, 0.1], [0.2, 0.8]], COLUMNS)

_rng = np.random.default_rng(0)
_distinct = np.concatenate([np.arange(16.0).reshape(4, 4), _rng.integers(0, 4, (7, 4)), np.full((1, 4), 14)])
CODES = np.where(_distinct >= 14, np.nan, _distinct)[_rng.permutation(36) % 12]
ALIGNMENT = phylo.Alignment.from_codes(CODES[:, ::-1], "dcba")
JOINT = reference.enumerated(COLUMNS, CODES)
SCORES = np.log(JOINT[:, :, 0].sum(-1))


def chain_of(scores):
    return jhmm.chain.smooth(np.log(MODEL.initial), np.log(MODEL.transition.matrix), scores)


@pytest.mark.parametrize("data", [CODES, ALIGNMENT], ids=["codes", "alignment"])
def test_scores_agree_with_enumeration(data):
    scores = np.asarray(COLUMNS.log_prob(data))
    assert_allclose(scores, SCORES, rtol=1e-5, atol=1e-6)
    assert_array_equal(scores[np.isnan(CODES).all(1)], np.zeros((3, 2)))


def test_every_form_of_data_gives_one_likelihood():
    whole, first, second = (float(chain_of(part).log_likelihood) for part in (SCORES, SCORES[:18], SCORES[18:]))
    other = phylo.Alignment.from_codes(CODES[18:], "abcd")
    assert_allclose(jhmm.log_likelihood(MODEL, [ALIGNMENT[:18], other]), [first, second], rtol=1e-5)
    assert_allclose(jhmm.log_likelihood(MODEL, jhmm.split(ALIGNMENT, [18, 18])), [first, second], rtol=1e-5)
    assert_allclose(jax.jit(jhmm.log_likelihood)(MODEL, ALIGNMENT), whole, rtol=1e-5)


def test_ancestors_agree_with_enumeration():
    weights = np.array([[1, 0], [0.3, 0.7]])
    model = MODEL.replace(emission=jhmm.emissions.Mixture(weights, COLUMNS))
    by_state = np.einsum("sk,tknb->tsnb", weights, JOINT)
    totals = by_state[:, :, 0].sum(-1)
    expected = np.einsum("ts,tsnb->tnb", np.asarray(chain_of(np.log(totals)).marginals) / totals, by_state)
    assert_allclose(phylo.ancestral_marginals(model, ALIGNMENT), expected, atol=2e-6)


def big_tree(kind, size=1000):
    rng = np.random.default_rng(1)
    if kind == "ladder":
        parents = [size, *range(size, 2 * size - 1), *range(size + 1, 2 * size - 1)]
    elif kind == "two stars":
        parents = [size] * (size // 2) + [size + 1] * (size // 2) + [size + 2] * 2
    else:
        parents, waiting = [0] * (2 * size - 2), list(range(size))
        for node in range(size, 2 * size - 1):
            for _ in range(2):
                parents[waiting.pop(rng.integers(len(waiting)))] = node
            waiting.append(node)
    lengths = rng.exponential(0.1, len(parents)) * (np.arange(len(parents)) < len(parents) - 2)
    return phylo.Tree(map(str, range(size)), parents, lengths)


@pytest.mark.parametrize("kind", ["ladder", "two stars", "random"])
def test_a_thousand_leaves_do_not_underflow(kind):
    """Two stars that disagree, joined by branches of length 0, defeat pruning that only rescales."""
    codes = np.zeros((4, 1000))
    codes[0], codes[1, 500:], codes[2, 1:] = np.random.default_rng(0).integers(0, 4, 1000), 1, np.nan
    columns = COLUMNS.replace(tree=big_tree(kind))
    expected = reference.pruned(columns, codes)
    assert expected[0].max() < -1000
    assert_allclose(columns.log_prob(codes), expected, rtol=1e-5)


def test_statistics_add_over_chunks_and_agree_with_those_of_patterns():
    repeats, statistics = np.tile(np.arange(36), 61), jax.jit(phylo.Columns.statistics)
    weights = np.random.default_rng(0).random((36, 2)).astype(np.float32)
    roots, moves = statistics(COLUMNS, CODES[repeats], weights[repeats])
    seen = ~np.isnan(CODES).all(1)
    expected = np.einsum("tk,tkb->b", (weights / np.exp(SCORES))[seen], JOINT[seen, :, -1])
    assert_allclose(roots, 61 * expected, rtol=1e-5)
    assert_allclose(statistics(COLUMNS, ALIGNMENT[repeats], weights[repeats])[1], moves, rtol=2e-5)


def test_it_conforms():
    check_family(COLUMNS)


def test_em_climbs_and_recovers_a_phylo_hmm():
    truth = MODEL.replace(transition=[[0.98, 0.02], [0.03, 0.97]])
    codes = jax.jit(jhmm.sample, static_argnums=2)(jax.random.key(0), truth, 40_000).observations
    columns = phylo.Columns(TREE.replace(lengths=None), phylo.GTR(np.ones(6), [0.25] * 4), [0.8, 1.2])
    data = phylo.Alignment.from_codes(codes, "abcd")
    fit = jhmm.fit_em(MODEL.replace(emission=columns), data)
    found, history = fit.model.emission, np.asarray(fit.history)[: int(fit.num_steps) + 1]
    assert fit.converged
    assert np.diff(history).min() > 1e-6 * history[-1]
    assert_allclose(found.rates, COLUMNS.rates, rtol=0.06)
    assert_allclose(found.tree.lengths, TREE.lengths, rtol=0.08)
    assert_allclose(found.substitution.matrix, GTR.matrix, rtol=0.02, atol=0.03)  # three standard errors
    gain = fit.log_likelihood - jhmm.log_likelihood(truth, data)
    assert stats.chi2.ppf(0.001, 17) < 2 * gain < stats.chi2.ppf(0.999, 17)
    assert_allclose(fit.model.transition.matrix, truth.transition.matrix, atol=0.005)


def test_derivatives_are_right_where_eigenvalues_coincide(float64):
    """These values make GTR the same as JC69. A branch of length 0 must do no harm either."""
    columns = phylo.Columns(
        TREE.replace(lengths=[0.1, 0.3, 0.05, 0.4, 0]), phylo.GTR(np.ones(6), [0.25] * 4), np.array([0.3, 1.7])
    )
    free, rebuild = jhmm.unconstrain(jhmm.Mixture([0.5, 0.5], columns), freeze="weights")
    flat, unravel = ravel_pytree(free)
    model_at = jax.jit(lambda flat: rebuild(unravel(flat)))

    def expected(flat):
        return special.logsumexp(reference.pruned(model_at(flat).emission, CODES), 1).sum()

    slopes = jax.jit(jax.grad(lambda flat: jhmm.log_likelihood(model_at(flat), ALIGNMENT)))(flat)
    differences = [(expected(step) - expected(-step)) / 2e-5 for step in 1e-5 * np.eye(len(flat))]
    assert_allclose(slopes, differences, atol=1e-6)


def test_traced_values_that_are_wrong_give_nan():
    def total(length, code):
        tree = TREE.replace(lengths=TREE.lengths.at[0].set(length))
        return COLUMNS.replace(tree=tree).log_prob(jax.numpy.array([[code, 1, 2, 3]]))[0, 0]

    totals = jax.jit(jax.vmap(total))(np.array([0.1, -0.1, 0.1, 0.1, 0.1]), np.array([0, 0, 14, -1, 0.5]))
    assert_allclose(totals[0], reference.pruned(COLUMNS, [[0, 1, 2, 3]])[0, 0], rtol=1e-5)
    assert np.isnan(totals[1:]).all()


def test_transition_matrices_are_accurate_in_every_entry():
    lengths = np.array([0, 1e-20, 1e-6, 0.1, 5, 1e4, 1e30])
    for model in (GTR, phylo.GTR([1, 0, 0, 1e3, 0, 1], [1e-6, 0.2, 0.3, 0.499999])):
        matrix = reference.rate_matrix(model.exchangeabilities, model.frequencies)
        expected = linalg.expm(lengths.clip(max=1e6)[:, None, None] * matrix)
        assert_allclose(model.transition_matrix(lengths), expected, rtol=1e-5, atol=1e-30)


def exact_rates(shape, num_classes):
    edges = special.gammaincinv(shape, np.arange(num_classes + 1) / num_classes)
    return num_classes * np.diff(special.gammainc(shape + 1, edges))


@pytest.mark.parametrize("num_classes", [1, 4, 20])
def test_gamma_rates(num_classes):
    for shape in (1e-8, 0.02, 0.2, 1, 4.4, 6, 6.1, 20, 1e3, 1e7):
        assert_allclose(phylo.gamma_rates(shape, num_classes), exact_rates(shape, num_classes), rtol=3e-5, atol=1e-30)


def test_gamma_rates_have_second_derivatives(float64):
    curvature = jax.jit(jax.hessian(lambda shape: phylo.gamma_rates(shape, 4)))
    for shape in (0.2, 3.0, 19.0, 50.0):
        below, at, above = (exact_rates(shape * factor, 4) for factor in (0.999, 1, 1.001))
        assert_allclose(curvature(shape), (below - 2 * at + above) / (0.001 * shape) ** 2, rtol=1e-3)


def test_only_what_data_can_tell_counts_as_a_parameter():
    rooted = phylo.Tree("abcd", [4, 4, 5, 6, 7, 6, 7])  # with a node of one child, too
    hky, gamma = phylo.HKY85(2, FREQUENCIES), phylo.GammaRates(1, 2)
    assert jhmm.num_parameters(jhmm.Mixture([1], phylo.Columns(rooted, phylo.JC69()))) == 5
    assert jhmm.num_parameters(jhmm.Mixture(gamma.weights, phylo.Columns(TREE, hky, gamma)), "weights") == 5 + 4 + 1
    assert jhmm.num_parameters(MODEL) == 3 + 5 + 8 + 1


def test_with_the_tree_frozen_the_rates_take_the_scale():
    """Two species that differ at a share p of sites are -3/4 log(1 - 4p/3) apart."""
    model = jhmm.Mixture([1], phylo.Columns(phylo.Tree("ab", [2, 2]), phylo.JC69()))
    data = phylo.Alignment.from_sequences({"a": "AAAAAAAAAA", "b": "AAAAAAACGT"})
    found = jhmm.fit_em(model, data, freeze=("emission.tree", "emission.substitution")).model.emission
    assert_array_equal(found.tree.lengths, model.emission.tree.lengths)
    assert_allclose(0.2 * found.rates, -0.75 * np.log(0.6), rtol=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: phylo.Columns("(a,b);", GTR), "must be a phylo.Tree"),
        (lambda: phylo.Columns(TREE, phylo.JC69), "must be an instance"),
        (lambda: phylo.Columns(TREE, GTR, [1, -1]), "rates at index 1 is -1"),
        (lambda: phylo.HKY85(0, FREQUENCIES), "kappa is 0"),
        (lambda: phylo.HKY85(2, [0.5, 0.5]), "must have four"),
        (lambda: phylo.HKY85(2, [1, 0, 0, 0]), "no other base"),
        (lambda: phylo.GTR(np.zeros(6), FREQUENCIES), "rate of substitution is 0"),
        (lambda: phylo.GTR.from_matrix(GTR.matrix.T, FREQUENCIES), "rows the base left"),
        (lambda: phylo.gamma_rates(-1, 4), "shape is -1"),
        (lambda: phylo.gamma_rates(1, 10**6), "limit of 1000"),
        (lambda: phylo.Tree("ab", [1, 2]), r"parents\[0\] is 1"),
        (lambda: phylo.Tree("ab", [3, 3, 3]), "every inner node a child"),
        (lambda: TREE.replace(lengths=[1]), "has 5 branches"),
        (lambda: TREE.node("a", "z"), r"no species \['z'\]"),
        (lambda: COLUMNS.log_prob(CODES.T), r"codes \[T, 4\]"),
        (lambda: COLUMNS.log_prob(np.array([[0, 1, 14, 0]])), "step 0, feature 2 is 14"),
        (lambda: COLUMNS.log_prob(phylo.Alignment.from_codes(CODES, "abcx")), r"\['x'\].*\['d'\]"),
        (lambda: ALIGNMENT[3], "takes a slice"),
        (lambda: phylo.observed_frequencies(ALIGNMENT[np.isnan(CODES).all(1)]), "known bases is 0"),
        (lambda: phylo.ancestral_marginals(jhmm.Mixture([1], jhmm.emissions.Poisson([1])), [1]), "Poisson"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call()
