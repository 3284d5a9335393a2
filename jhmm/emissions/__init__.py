"""What each state emits."""

from jhmm.emissions.additive import AdditiveGaussian
from jhmm.emissions.autoregression import Autoregression
from jhmm.emissions.base import Emission
from jhmm.emissions.binomial import Bernoulli, Binomial
from jhmm.emissions.categorical import Categorical
from jhmm.emissions.density import Density, parameter
from jhmm.emissions.diagonal import DiagonalGaussian, Normal
from jhmm.emissions.gamma import Gamma
from jhmm.emissions.gaussian import Gaussian
from jhmm.emissions.independent import Independent
from jhmm.emissions.log_normal import LogNormal
from jhmm.emissions.mixture import Mixture
from jhmm.emissions.multinomial import Multinomial
from jhmm.emissions.negative_binomial import NegativeBinomial
from jhmm.emissions.noisy_or import NoisyOr, NoisyOrRegression
from jhmm.emissions.poisson import Poisson
from jhmm.emissions.regression import LinearRegression, LogisticRegression, PoissonRegression
from jhmm.emissions.student import StudentT
from jhmm.emissions.von_mises import VonMises
from jhmm.emissions.zero_inflated import ZeroInflated

__all__ = [
    "AdditiveGaussian",
    "Autoregression",
    "Bernoulli",
    "Binomial",
    "Categorical",
    "Density",
    "DiagonalGaussian",
    "Emission",
    "Gamma",
    "Gaussian",
    "Independent",
    "LinearRegression",
    "LogNormal",
    "LogisticRegression",
    "Mixture",
    "Multinomial",
    "NegativeBinomial",
    "NoisyOr",
    "NoisyOrRegression",
    "Normal",
    "Poisson",
    "PoissonRegression",
    "StudentT",
    "VonMises",
    "ZeroInflated",
    "parameter",
]
