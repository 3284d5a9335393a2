"""The figures of PAML and PHAST."""

import re
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

import jhmm
from examples import conserved_elements
from jhmm import phylo

NEWICK = "(((Human:{},Chimpanzee:{}):{},Gorilla:{}):{},Orangutan:{},Gibbon:{});"
PAML = {  # the log-likelihood, kappa, the shape, and the lengths
    "JC69": (-2914.115120, None, None, [0.040258, 0.052302, 0.016414, 0.058552, 0.047393, 0.090490, 0.125015]),
    "HKY85": (-2665.422858, 9.38955, None, [0.041369, 0.053761, 0.017471, 0.057580, 0.053057, 0.100160, 0.138990]),
    "gamma": (-2621.045752, 24.48255, 0.20626, [0.059031, 0.074057, 0.035160, 0.074959, 0.121653, 0.319674, 0.491862]),
}
FROZEN = ("weights", "emission.substitution.frequencies")


@pytest.fixture
def primates(data_dir):
    tree = phylo.read_tree(data_dir / "primate_mtdna" / "brown.nwk")
    return tree, phylo.read_alignment(data_dir / "primate_mtdna" / "brown.fasta", tree)


def model_of(tree, alignment, kappa, shape):
    substitution = phylo.HKY85(kappa, phylo.observed_frequencies(alignment)) if kappa else phylo.JC69()
    if not shape:
        return jhmm.Mixture([1], phylo.Columns(tree, substitution, [1.0]))
    gamma = phylo.GammaRates(shape, 4)
    return jhmm.Mixture(gamma.weights, phylo.Columns(tree, substitution, gamma))


@pytest.mark.parametrize("name", PAML)
def test_paml_at_its_estimates(primates, name):
    total, kappa, shape, lengths = PAML[name]
    model = model_of(phylo.parse_tree(NEWICK.format(*lengths)), primates[1], kappa, shape)
    assert jhmm.log_likelihood(model, primates[1]) == pytest.approx(total, abs=0.002)


@pytest.mark.parametrize(("name", "trainer"), [*((name, jhmm.fit_em) for name in PAML), ("JC69", jhmm.fit_gradient)])
def test_paml_from_the_bare_topology(primates, name, trainer):
    total, kappa, shape, lengths = PAML[name]
    fit = trainer(model_of(*primates, kappa and 2, shape and 1), primates[1], freeze=FROZEN)
    found = fit.model.emission
    assert fit.converged
    assert fit.log_likelihood == pytest.approx(total, abs=0.01)
    assert_allclose(found.tree.lengths, phylo.parse_tree(NEWICK.format(*lengths)).lengths, rtol=0.01)
    assert not kappa or found.substitution.kappa == pytest.approx(kappa, rel=0.01)
    assert found.rates.shape == pytest.approx(shape, rel=0.01) if shape else found.rates.tolist() == [1]


def phast_jc69(data_dir):
    tree = phylo.parse_tree("((human:.102146,(mouse:.074106,rat:.077740):.252291):.094247,cow:.094247);")
    alignment = phylo.read_alignment(data_dir / "phast_alignments" / "hmrc.fasta.gz", tree)
    return float(jhmm.log_likelihood(jhmm.Mixture([1], phylo.Columns(tree, phylo.JC69(), [1.0])), alignment))


def test_phast_jc69(data_dir):
    assert phast_jc69(data_dir) == pytest.approx(-200605.703636, abs=0.05)


def test_phast_jc69_in_float64(data_dir, float64):
    assert phast_jc69(data_dir) == pytest.approx(-200605.703636, abs=1e-4)


def test_phastcons_scores(data_dir):
    folder = data_dir / "phast_alignments"
    tree = phylo.read_tree(folder / "hpmrc.nwk")
    alignment = phylo.read_alignment(folder / "hpmrc.fasta", tree)
    substitution = conserved_elements.read_substitution(folder / "rate_matrices.csv", "hpmrc")
    marginals = np.asarray(jhmm.smooth(conserved_elements.conservation_model(tree, substitution), alignment).marginals)
    scores = marginals[~np.isnan(np.asarray(alignment)[:, tree.node("hg16")]), 0]
    positions, expected = np.loadtxt(folder / "hpmrc_phastcons_scores.tsv", skiprows=1).T
    assert len(expected) == 18_005
    assert_allclose(scores[positions.astype(int) - conserved_elements.FIRST_POSITION], expected, rtol=0, atol=0.001)


def test_the_example_finds_the_elements_of_phastcons(data_dir, monkeypatch, capsys):
    folder = data_dir / "phast_alignments"
    monkeypatch.setattr(sys, "argv", ["conserved_elements", str(folder)])
    conserved_elements.main()
    found = np.array(re.findall(r"chr22:(\d+)-(\d+)", capsys.readouterr().out), int)
    expected = np.loadtxt(folder / "hpmrc_phastcons_elements.tsv", int, skiprows=1, usecols=(1, 2))
    assert (found - [1, 0]).tolist() == expected.tolist()  # BED counts its starts from 0
