"""The types that a file may hold, and their names in it."""

from typing import TypeVar

import jhmm.durations as durations
import jhmm.emissions as emissions
import jhmm.phylo as phylo
import jhmm.priors as priors
import jhmm.tagging as tagging
import jhmm.transitions as transitions
from jhmm.analysis.classification import Classifier
from jhmm.emissions.grams import Grams
from jhmm.initials.softmax import Softmax
from jhmm.initials.stationary import Stationary
from jhmm.learning.groups import RandomEffectsFit
from jhmm.learning.outcome import Fit
from jhmm.learning.selection import Selection
from jhmm.learning.variational import VariationalFit
from jhmm.models.coupled import CoupledHMM
from jhmm.models.crf import CRF
from jhmm.models.dbn import DBN
from jhmm.models.factorial import FactorialHMM
from jhmm.models.features import DenseFeatures, GivenScores, SparseFeatures
from jhmm.models.hmm import HMM
from jhmm.models.hmm_mixture import HMMMixture
from jhmm.models.hsmm import HSMM
from jhmm.models.markov import MarkovChain
from jhmm.models.mixture import Mixture
from jhmm.parameters.priors import PseudoCounts
from jhmm.struct import Node

# Users' files hold these names, so they stay as they are when a class is moved or renamed.
TYPES: dict[str, type[Node]] = {
    "analysis.Classifier": Classifier,
    "durations.NegativeBinomial": durations.NegativeBinomial,
    "durations.Poisson": durations.Poisson,
    "emissions.AdditiveGaussian": emissions.AdditiveGaussian,
    "emissions.Autoregression": emissions.Autoregression,
    "emissions.Bernoulli": emissions.Bernoulli,
    "emissions.Beta": emissions.Beta,
    "emissions.Binomial": emissions.Binomial,
    "emissions.Categorical": emissions.Categorical,
    "emissions.DiagonalGaussian": emissions.DiagonalGaussian,
    "emissions.Gamma": emissions.Gamma,
    "emissions.Gaussian": emissions.Gaussian,
    "emissions.Grams": Grams,
    "emissions.Independent": emissions.Independent,
    "emissions.LinearRegression": emissions.LinearRegression,
    "emissions.LogNormal": emissions.LogNormal,
    "emissions.LogisticRegression": emissions.LogisticRegression,
    "emissions.Mixture": emissions.Mixture,
    "emissions.Multinomial": emissions.Multinomial,
    "emissions.NegativeBinomial": emissions.NegativeBinomial,
    "emissions.NoisyOr": emissions.NoisyOr,
    "emissions.NoisyOrRegression": emissions.NoisyOrRegression,
    "emissions.Normal": emissions.Normal,
    "emissions.Poisson": emissions.Poisson,
    "emissions.PoissonRegression": emissions.PoissonRegression,
    "emissions.Regression": emissions.Regression,
    "emissions.StudentT": emissions.StudentT,
    "emissions.SwitchingMean": emissions.SwitchingMean,
    "emissions.VonMises": emissions.VonMises,
    "emissions.Weibull": emissions.Weibull,
    "emissions.WrappedCauchy": emissions.WrappedCauchy,
    "emissions.ZeroInflated": emissions.ZeroInflated,
    "learning.Fit": Fit,
    "learning.RandomEffectsFit": RandomEffectsFit,
    "learning.Selection": Selection,
    "learning.VariationalFit": VariationalFit,
    "models.CRF": CRF,
    "models.CoupledHMM": CoupledHMM,
    "models.DBN": DBN,
    "models.DenseFeatures": DenseFeatures,
    "models.FactorialHMM": FactorialHMM,
    "models.GivenScores": GivenScores,
    "models.HMM": HMM,
    "models.HMMMixture": HMMMixture,
    "models.HSMM": HSMM,
    "models.MarkovChain": MarkovChain,
    "models.Mixture": Mixture,
    "models.SparseFeatures": SparseFeatures,
    "phylo.Alignment": phylo.Alignment,
    "phylo.Columns": phylo.Columns,
    "phylo.GTR": phylo.GTR,
    "phylo.GammaRates": phylo.GammaRates,
    "phylo.HKY85": phylo.HKY85,
    "phylo.JC69": phylo.JC69,
    "phylo.Tree": phylo.Tree,
    "priors.Dirichlet": priors.Dirichlet,
    "priors.Gamma": priors.Gamma,
    "priors.Normal": priors.Normal,
    "priors.NormalInverseGamma": priors.NormalInverseGamma,
    "priors.NormalInverseWishart": priors.NormalInverseWishart,
    "priors.PseudoCounts": PseudoCounts,
    "tagging.CRFTagger": tagging.CRFTagger,
    "tagging.HMMTagger": tagging.HMMTagger,
    "tagging.UnsupervisedTagger": tagging.UnsupervisedTagger,
    "tagging.Vocabulary": tagging.Vocabulary,
    "transitions.Banded": transitions.Banded,
    "transitions.Continuous": transitions.Continuous,
    "transitions.Dense": transitions.Dense,
    "transitions.HigherOrder": transitions.HigherOrder,
    "transitions.Logistic": transitions.Logistic,
    "transitions.Softmax": Softmax,
    "transitions.Sparse": transitions.Sparse,
    "transitions.Stationary": Stationary,
    "transitions.Switch": transitions.Switch,
}
_NAMES: dict[type, str] = {cls: name for name, cls in TYPES.items()}
_USER = "user."

_user_types: dict[str, type[Node]] = {}
_user_names: dict[type, str] = {}

S = TypeVar("S", bound=type[Node])


def register_type(cls: S, name: str | None = None) -> S:
    """Let `save` and `load` handle a class of your own, such as a `Density`. It also serves as a decorator.

    Args:
        name: The class's name in files; by default its own. It must be registered under that name before `load`.
    """
    if not isinstance(cls, type) or not issubclass(cls, Node):
        raise ValueError(f"cls is {cls!r}, but must be a subclass of one of jhmm's types, such as emissions.Density.")
    full = f"{_USER}{cls.__name__ if name is None else name}"
    holder = _user_types.get(full, cls)
    # A notebook may define the same class again.
    if (holder.__module__, holder.__qualname__) != (cls.__module__, cls.__qualname__):
        raise ValueError(
            f"The name {full.removeprefix(_USER)!r} belongs to {holder.__module__}.{holder.__qualname__}; "
            "choose another with name=."
        )
    _user_types[full], _user_names[cls] = cls, full
    return cls


def name_of(cls: type) -> str:
    """Return a registered type's name."""
    if (name := _user_names.get(cls) or _NAMES.get(cls)) is not None:
        return name
    if cls.__module__.startswith("jhmm."):
        raise ValueError(f"a {cls.__name__} is no model, fit, classifier or tagger; keep arrays with np.savez.")
    raise ValueError(f"its type {cls.__name__} is not registered; call jhmm.register_type({cls.__name__}) first.")


def type_named(name: str) -> type[Node]:
    """Return the registered type of a name."""
    if name.startswith(_USER):
        if name not in _user_types:
            raise ValueError(
                f"it holds the type {name.removeprefix(_USER)!r}, which is not registered; define that class and "
                "call jhmm.register_type on it first."
            )
        return _user_types[name]
    if name not in TYPES:
        raise ValueError(f"it holds the type {name!r}, which this version of jhmm does not have.")
    return TYPES[name]
