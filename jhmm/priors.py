"""Priors, for the `prior=` of any trainer. Each argument is a number, or an array that broadcasts to the parameter.

`Normal` goes on any field. The others are conjugate: they keep the M-step in closed form, and `sample_parameters` and
`fit_variational` need them. A table of probabilities also takes a bare number or array, as pseudo-counts.
"""

from jhmm.parameters.normal_priors import NormalInverseGamma, NormalInverseWishart
from jhmm.parameters.priors import Dirichlet, Gamma, Normal

__all__ = ["Dirichlet", "Gamma", "Normal", "NormalInverseGamma", "NormalInverseWishart"]
