"""What each state emits."""

from jhmm.emissions.additive import AdditiveGaussian
from jhmm.emissions.autoregression import Autoregression
from jhmm.emissions.base import Emission
from jhmm.emissions.beta import Beta
from jhmm.emissions.binomial import Bernoulli, Binomial
from jhmm.emissions.categorical import Categorical
from jhmm.emissions.density import Density
from jhmm.emissions.diagonal import DiagonalGaussian, Normal
from jhmm.emissions.gamma import Gamma
from jhmm.emissions.gaussian import Gaussian
from jhmm.emissions.glm import LinearRegression, LogisticRegression, PoissonRegression
from jhmm.emissions.independent import Independent
from jhmm.emissions.log_normal import LogNormal
from jhmm.emissions.mixture import Mixture
from jhmm.emissions.multinomial import Multinomial
from jhmm.emissions.negative_binomial import NegativeBinomial
from jhmm.emissions.noisy_or import NoisyOr, NoisyOrRegression
from jhmm.emissions.poisson import Poisson
from jhmm.emissions.regression import Regression
from jhmm.emissions.student import StudentT
from jhmm.emissions.switching_mean import SwitchingMean
from jhmm.emissions.von_mises import VonMises
from jhmm.emissions.weibull import Weibull
from jhmm.emissions.wrapped_cauchy import WrappedCauchy
from jhmm.emissions.zero_inflated import ZeroInflated
from jhmm.parameters.fields import parameter

__all__ = [
    "AdditiveGaussian",
    "Autoregression",
    "Bernoulli",
    "Beta",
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
    "Regression",
    "StudentT",
    "SwitchingMean",
    "VonMises",
    "Weibull",
    "WrappedCauchy",
    "ZeroInflated",
    "parameter",
]
