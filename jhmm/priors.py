"""Priors. Each number in one is the same for all states, or broadcasts to the parameter's shape.

`Normal` goes on any field. The others are conjugate, so they keep an M-step in closed form, and serve the Bayesian
trainers. A table of probabilities also takes a bare number or array, as pseudo-counts.
"""

from jhmm.parameters.normal_priors import NormalInverseGamma, NormalInverseWishart
from jhmm.parameters.priors import Dirichlet, Gamma, Normal

__all__ = ["Dirichlet", "Gamma", "Normal", "NormalInverseGamma", "NormalInverseWishart"]
