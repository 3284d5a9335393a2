"""Alignments of DNA on a tree: the plain tree model, rates that vary by site, and phylo-HMMs."""

from jhmm.phylo.alignments import CODES, Alignment, observed_frequencies
from jhmm.phylo.ancestors import ancestral_marginals
from jhmm.phylo.columns import Columns
from jhmm.phylo.files import parse_tree, read_alignment, read_tree
from jhmm.phylo.rates import GammaRates, gamma_rates
from jhmm.phylo.substitution import GTR, HKY85, JC69
from jhmm.phylo.trees import Tree

__all__ = [
    "CODES",
    "GTR",
    "HKY85",
    "JC69",
    "Alignment",
    "Columns",
    "GammaRates",
    "Tree",
    "ancestral_marginals",
    "gamma_rates",
    "observed_frequencies",
    "parse_tree",
    "read_alignment",
    "read_tree",
]
