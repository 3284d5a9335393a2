"""An alignment is an argument of compiled code, and each of its distinct columns is scored once."""

import jax
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import logsumexp

import jhmm
from jhmm import phylo
from jhmm.phylo import columns
from tests.compilations import compilations
from tests.phylo import reference

NAMES = "abcdefg"  # more than fit in one word


def draw(seed, num_patterns, length=200):
    """Return a model with new lengths, and codes with gaps, partial codes and about so many distinct columns."""
    rng = np.random.default_rng(seed)
    tree = phylo.Tree(NAMES, [7, 7, 7, 8, 8, 9, 9, 9, 9], rng.random(9))
    patterns = rng.integers(0, 15, (num_patterns, len(NAMES)))
    patterns[0] = 14
    codes = np.where(patterns == 14, np.nan, patterns)[rng.permutation(length) % num_patterns]
    return jhmm.Mixture([0.5, 0.5], phylo.Columns(tree, phylo.HKY85(2, [0.1, 0.2, 0.3, 0.4]), [0.3, 1.7])), codes


def aligned(codes):
    return phylo.Alignment.from_codes(codes[:, ::-1], NAMES[::-1])


def expected(model, codes):
    return logsumexp(reference.pruned(model.emission, codes) + np.log(0.5), 1).sum()


def test_new_alignments_and_lengths_compile_nothing():
    jitted = jax.jit(jhmm.log_likelihood)

    def run(seed):
        model, codes = draw(seed, 40 + seed, 200 + seed)
        data, rows = aligned(codes), np.random.default_rng(seed).integers(0, 200, 150)
        assert_array_equal(data, codes[:, ::-1])
        assert_allclose(jhmm.log_likelihood(model, data), expected(model, codes), rtol=1e-5)
        assert_allclose(jitted(model, data[rows]), expected(model, codes[rows]), rtol=1e-5)
        phylo.observed_frequencies(data)

    with compilations() as first:
        run(0)
    with compilations() as later:
        for seed in range(1, 20):
            run(seed)
    assert first
    assert later == []


def test_only_the_patterns_are_pruned(monkeypatch):
    sizes, prune = [], columns.prune
    monkeypatch.setattr(columns, "prune", lambda process, masks: sizes.append(len(masks)) or prune(process, masks))
    model, codes = draw(0, 300, 5000)
    jax.eval_shape(jhmm.e_step, model, aligned(codes))
    assert 300 <= max(sizes) <= 1.25 * 300


def test_alignments_stack_for_vmap_but_rows_of_two_do_not_mix():
    (model, first), (_, second) = draw(0, 40), draw(1, 50)
    both = jax.tree.map(lambda *leaves: np.stack(leaves), aligned(first), aligned(second))
    totals = jax.jit(jax.vmap(jhmm.log_likelihood, (None, 0)))(model, both)
    assert_allclose(totals, [expected(model, first), expected(model, second)], rtol=1e-5)
    mixed = jax.tree.map(lambda leaves: np.concatenate(leaves[:, :100]), both)
    assert np.isnan(jhmm.log_likelihood(model, mixed))
