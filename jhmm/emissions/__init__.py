"""What each state emits."""

from jhmm.emissions.base import Emission
from jhmm.emissions.categorical import Categorical
from jhmm.emissions.diagonal import DiagonalGaussian, Normal
from jhmm.emissions.gaussian import Gaussian
from jhmm.emissions.poisson import Poisson

__all__ = ["Categorical", "DiagonalGaussian", "Emission", "Gaussian", "Normal", "Poisson"]
