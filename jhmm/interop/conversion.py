"""The same model in hmmlearn's terms."""

import copy
from typing import Any

import numpy as np

import jhmm.emissions as emissions
from jhmm.emissions.base import Emission
from jhmm.extras import import_extra
from jhmm.initials.softmax import Softmax
from jhmm.models.base import Model, require_model
from jhmm.models.hmm import HMM
from jhmm.models.mixture import Mixture
from jhmm.parameters.checks import rounded_inward
from jhmm.parameters.part import by_name

COVARIANCE_TYPES = ("spherical", "diag", "full", "tied")


def _full(covariances: np.ndarray, kind: str, shape: tuple[int, ...]) -> np.ndarray:
    """Return whole matrices, [..., D, D], from hmmlearn's form of them, for means of this shape."""
    if kind in ("spherical", "diag"):
        return covariances.reshape(*shape[:-1], -1, 1) * np.eye(shape[-1])
    return np.broadcast_to(covariances[..., None, :, :] if kind == "tied" else covariances, (*shape, shape[-1]))


def _compact(matrices: np.ndarray, kind: str) -> np.ndarray:
    """Undo `_full`, if the matrices have that form."""
    variances = np.diagonal(matrices, axis1=-2, axis2=-1)
    forms = {"spherical": variances[..., 0], "diag": variances, "full": matrices, "tied": matrices[..., 0, :, :]}
    if not np.array_equal(_full(forms[kind], kind, variances.shape), matrices):
        raise ValueError(f"covariance_type is {kind!r}, but the model's covariances are not of that form; use 'full'.")
    return forms[kind].copy()


def _gaussian(means: np.ndarray, matrices: np.ndarray, kind: str, tied: bool) -> Emission:
    means, matrices = means.reshape(-1, means.shape[-1]), matrices.reshape(-1, *matrices.shape[-2:])
    if kind in ("spherical", "diag"):
        return emissions.DiagonalGaussian(means, np.sqrt(np.diagonal(matrices, axis1=1, axis2=2)))
    return emissions.Gaussian(means, matrices, tied)


def _fitted(model: Any, name: str) -> np.ndarray:
    if not hasattr(model, name):
        raise ValueError(f"The {type(model).__name__} has no {name}; fit it, or set its parameters, first.")
    return np.asarray(getattr(model, name), float)


def _probabilities(model: Any, name: str) -> np.ndarray:
    """Return probabilities or rates. EM drives those that the data never use far below what float32 holds."""
    values = _fitted(model, name)
    return rounded_inward(values) if model.monitor_.iter else values


def _emission_from(model: Any, hmm: Any, variational: Any) -> Emission:
    if isinstance(model, hmm.CategoricalHMM | variational.VariationalCategoricalHMM):
        return emissions.Categorical(_probabilities(model, "emissionprob_"))
    if isinstance(model, hmm.MultinomialHMM):  # a total that varies by step is taken as given
        totals = np.unique(model.n_trials).tolist()
        return emissions.Multinomial(_probabilities(model, "emissionprob_"), totals[0] if len(totals) == 1 else None)
    if isinstance(model, hmm.PoissonHMM):
        parts = {
            str(number): emissions.Poisson(rates) for number, rates in enumerate(_probabilities(model, "lambdas_").T)
        }
        return parts["0"] if len(parts) == 1 else emissions.Independent(parts)
    means, kind = _fitted(model, "means_"), model.covariance_type
    if isinstance(model, hmm.GMMHMM):
        components = _gaussian(means, _full(_fitted(model, "covars_"), kind, means.shape), kind, False)
        return emissions.Mixture(_probabilities(model, "weights_"), components)
    model = copy.copy(model)
    model.n_features = size = means.shape[1]  # which `covars_` needs, and a model set by hand lacks
    # After a fit, hmmlearn repeats each spherical matrix D times.
    matrices = _fitted(model, "covars_").reshape(len(means), -1, size, size)[:, 0]
    return _gaussian(means, matrices, kind, kind == "tied")


def from_hmmlearn(model: Any) -> HMM:
    """Convert a Gaussian, GMM, categorical, multinomial or Poisson hmmlearn model to an `HMM` of the same likelihood.

    - A Poisson model with several features gets an `Independent` emission. Pass its data as `tuple(X.T)`.
    - A variational model gives the point estimate that its own `score` and `predict` use.
    - hmmlearn's probabilities can be too small for float32. In a trained model, those below 1e-45 are raised to that
      value. In a model whose parameters were set by hand, one below 1e-38 raises a `ValueError`.
    """
    hmm, variational = (import_extra(f"hmmlearn.{name}", "hmmlearn") for name in ("hmm", "vhmm"))
    kinds = (
        *(hmm.GaussianHMM, hmm.GMMHMM, hmm.CategoricalHMM, hmm.MultinomialHMM, hmm.PoissonHMM),
        *(variational.VariationalGaussianHMM, variational.VariationalCategoricalHMM),
    )
    if not isinstance(model, kinds):
        raise ValueError(f"model is a {type(model).__name__}, but must be one of {[kind.__name__ for kind in kinds]}.")
    moves = _probabilities(model, "startprob_"), _probabilities(model, "transmat_")
    return HMM(*moves, _emission_from(model, hmm, variational))


def _distributions(probs: Any) -> np.ndarray:
    """Return float64 rows that sum to 1 in that precision too."""
    probs = np.array(probs, float)
    return probs / probs.sum(-1, keepdims=True)


def _moments(emission: Emission) -> tuple[np.ndarray, np.ndarray, str]:
    """Return the means, [K, D], the covariances, [K, D, D], and hmmlearn's name for their form."""
    if isinstance(emission, emissions.Gaussian):
        kind = "tied" if emission.tied else "full"
        matrices = np.array(emission.covariances, float)
        return np.array(emission.means, float), (matrices + matrices.swapaxes(1, 2)) / 2, kind
    if not isinstance(emission, emissions.Normal | emissions.DiagonalGaussian):
        raise ValueError(
            f"hmmlearn has no model that emits by this {type(emission).__name__}. It has Gaussians, mixtures of "
            "Gaussians, and categorical, multinomial and Poisson emissions."
        )
    means = np.array(emission.means, float).reshape(emission.num_states, -1)
    return means, _full(np.array(emission.scales, float) ** 2, "diag", means.shape), "diag"


def _emission_to(emission: Emission, kind: str | None, hmm: Any) -> tuple[Any, dict[str, Any], dict[str, Any]]:
    """Return hmmlearn's class, its arguments and its fitted attributes."""
    if isinstance(emission, emissions.Categorical):
        probs = _distributions(emission.probs)
        return hmm.CategoricalHMM, {"n_features": probs.shape[1]}, {"emissionprob_": probs}
    if isinstance(emission, emissions.Multinomial):
        # hmmlearn scores each row by its own total, but only once n_trials is set. It takes a list of any length.
        probs, totals = _distributions(emission.probs), emission.num_trials or list[int]()
        return (
            hmm.MultinomialHMM,
            {"n_trials": totals},
            {"n_features": probs.shape[1], "emissionprob_": probs},
        )
    parts = by_name(emission.parts) if isinstance(emission, emissions.Independent) else {"0": emission}
    if all(isinstance(part, emissions.Poisson) for part in parts.values()):
        # JAX sorts a dict, so that order is the only lasting one. Names that are numbers go by their value.
        names = sorted(parts, key=int if all(map(str.isdecimal, parts)) else str)
        rates = np.column_stack([np.asarray(parts[name].mean(), float) for name in names])
        return hmm.PoissonHMM, {}, {"n_features": rates.shape[1], "lambdas_": rates}

    cls, arguments, fitted = hmm.GaussianHMM, {}, {}
    means, matrices, own_kind = _moments(emission.components if isinstance(emission, emissions.Mixture) else emission)
    if isinstance(emission, emissions.Mixture):
        weights = _distributions(emission.weights)
        cls, arguments, fitted = hmm.GMMHMM, {"n_mix": weights.shape[1]}, {"weights_": weights}
        places = np.arange(weights.size).reshape(weights.shape) % len(means)  # shared components are repeated
        means, matrices = means[places], matrices[places]
    fitted |= {"n_features": means.shape[-1], "means_": means, "covars_": _compact(matrices, kind or own_kind)}
    return cls, arguments | {"covariance_type": kind or own_kind}, fitted


def to_hmmlearn(model: Model, covariance_type: str | None = None) -> Any:
    """Convert a model to the hmmlearn model of the same likelihood, whose `fit` starts from these parameters.

    A converted `Multinomial` without `num_trials` can be scored as it is. To fit it in hmmlearn, first set
    `n_trials = None`.

    Args:
        model: An `HMM` with one constant transition matrix, or a `Mixture`.
        covariance_type: For Gaussians, the `covariance_type` of the result. The covariances must already have that
            form. The default is `"diag"`, `"full"` or `"tied"`, according to the family.
    """
    hmm = import_extra("hmmlearn.hmm", "hmmlearn")
    require_model(model)
    if covariance_type not in (None, *COVARIANCE_TYPES):
        raise ValueError(f"covariance_type is {covariance_type!r}, but must be one of {list(COVARIANCE_TYPES)}.")
    if isinstance(model, Mixture) and not isinstance(model.weights, Softmax):
        model = HMM(model.weights, np.tile(model.weights, (model.num_states, 1)), model.emission)
    if not isinstance(model, HMM) or not model.transition.is_simple or isinstance(model.initial, Softmax):
        raise ValueError(
            f"hmmlearn has one chain with constant probabilities of the first order, and this {type(model).__name__} "
            "has more: covariates, durations, a longer memory or several chains."
        )
    if model.final is not None:
        raise ValueError("hmmlearn has no weights on the last state; to drop them, pass model.replace(final=None).")
    cls, arguments, fitted = _emission_to(model.emission, covariance_type, hmm)
    result = cls(n_components=model.num_states, init_params="", **arguments)
    fitted |= {"startprob_": _distributions(model.initial_probs), "transmat_": _distributions(model.transition)}
    for name, value in fitted.items():
        setattr(result, name, value)
    return result
