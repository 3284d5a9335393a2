"""Exact, fast and composable hidden Markov models in JAX."""

import importlib
from typing import TYPE_CHECKING

from jhmm import chain, durations, emissions, priors, transitions
from jhmm.analysis.annotation import annotate
from jhmm.analysis.anomalies import anomaly_score, anomaly_threshold
from jhmm.analysis.calibration import pseudo_residuals
from jhmm.analysis.classification import Classification, Classifier, classify, fit_classifier
from jhmm.analysis.estimates import Estimate, estimate
from jhmm.analysis.matching import match_states, permute
from jhmm.analysis.report import summary
from jhmm.analysis.resampling import bootstrap
from jhmm.analysis.segments import Segment, from_begin_inside, from_segments, to_begin_inside, to_segments
from jhmm.analysis.stays import dwell_times
from jhmm.analysis.tables import parameter_table
from jhmm.analysis.uncertainty import Intervals, confidence_intervals, scale_intervals, standard_errors
from jhmm.data.builders import batch, sequence, split, stack
from jhmm.data.containers import Batch, Sequence
from jhmm.data.ragged import Ragged
from jhmm.data.shards import shard
from jhmm.emissions.autoregression import condition_after_gaps
from jhmm.engine import Shards
from jhmm.inference.components import cluster_marginals, component_marginals
from jhmm.inference.decoding import best_paths, path_log_prob
from jhmm.inference.forecasting import Forecast, forecast
from jhmm.inference.posterior import backward, forward, log_likelihood, pair_marginals, smooth, viterbi
from jhmm.inference.prediction import surprise
from jhmm.inference.results import Backward, Filtered, Path, Smoothed
from jhmm.inference.sampling import Sample, sample, sample_posterior
from jhmm.inference.streaming import FilterState, filter_start, filter_step, filter_update, fixed_lag_marginals
from jhmm.initials.softmax import Softmax
from jhmm.initials.stationary import Stationary
from jhmm.learning.coordinates import unconstrain
from jhmm.learning.counting import fit_markov_chain, fit_noisy_or
from jhmm.learning.criteria import aic, bic, num_parameters
from jhmm.learning.em import fit_em
from jhmm.learning.em_steps import e_step, em_step, m_step
from jhmm.learning.fitting import fit, fit_mixture, refit
from jhmm.learning.gibbs import gibbs_step, sample_parameters
from jhmm.learning.gradients import fit_gradient
from jhmm.learning.groups import RandomEffectsFit
from jhmm.learning.outcome import Fit, Status
from jhmm.learning.random_effects import fit_random_effects
from jhmm.learning.selection import Selection, select
from jhmm.learning.starts import initialize
from jhmm.learning.streams import OnlineEM, fit_em_batches, online_em_start, online_em_step
from jhmm.learning.structured_mean_field import MeanField, fit_mean_field, mean_field
from jhmm.learning.supervised import fit_supervised
from jhmm.learning.variational import VariationalFit, fit_variational
from jhmm.models.base import Generative, Model, Statistics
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
from jhmm.models.mother import mother_model
from jhmm.parameters.checks import normalize
from jhmm.parameters.fields import parameter

if TYPE_CHECKING:
    from jhmm import interop, phylo, plot, tagging, testing
    from jhmm.storage.files import load, save
    from jhmm.storage.registry import register_type

__version__ = "0.1.0"

# Most programs use none of these, so each is imported on first use.
_PACKAGES = ("interop", "phylo", "plot", "tagging", "testing")
_HOMES = {"load": "storage.files", "save": "storage.files", "register_type": "storage.registry"}

__all__ = [
    "CRF",
    "DBN",
    "HMM",
    "HSMM",
    "Backward",
    "Batch",
    "Classification",
    "Classifier",
    "CoupledHMM",
    "DenseFeatures",
    "Estimate",
    "FactorialHMM",
    "FilterState",
    "Filtered",
    "Fit",
    "Forecast",
    "Generative",
    "GivenScores",
    "HMMMixture",
    "Intervals",
    "MarkovChain",
    "MeanField",
    "Mixture",
    "Model",
    "OnlineEM",
    "Path",
    "Ragged",
    "RandomEffectsFit",
    "Sample",
    "Segment",
    "Selection",
    "Sequence",
    "Shards",
    "Smoothed",
    "Softmax",
    "SparseFeatures",
    "Stationary",
    "Statistics",
    "Status",
    "VariationalFit",
    "aic",
    "annotate",
    "anomaly_score",
    "anomaly_threshold",
    "backward",
    "batch",
    "best_paths",
    "bic",
    "bootstrap",
    "chain",
    "classify",
    "cluster_marginals",
    "component_marginals",
    "condition_after_gaps",
    "confidence_intervals",
    "durations",
    "dwell_times",
    "e_step",
    "em_step",
    "emissions",
    "estimate",
    "filter_start",
    "filter_step",
    "filter_update",
    "fit",
    "fit_classifier",
    "fit_em",
    "fit_em_batches",
    "fit_gradient",
    "fit_markov_chain",
    "fit_mean_field",
    "fit_mixture",
    "fit_noisy_or",
    "fit_random_effects",
    "fit_supervised",
    "fit_variational",
    "fixed_lag_marginals",
    "forecast",
    "forward",
    "from_begin_inside",
    "from_segments",
    "gibbs_step",
    "initialize",
    "interop",
    "load",
    "log_likelihood",
    "m_step",
    "match_states",
    "mean_field",
    "mother_model",
    "normalize",
    "num_parameters",
    "online_em_start",
    "online_em_step",
    "pair_marginals",
    "parameter",
    "parameter_table",
    "path_log_prob",
    "permute",
    "phylo",
    "plot",
    "priors",
    "pseudo_residuals",
    "refit",
    "register_type",
    "sample",
    "sample_parameters",
    "sample_posterior",
    "save",
    "scale_intervals",
    "select",
    "sequence",
    "shard",
    "smooth",
    "split",
    "stack",
    "standard_errors",
    "summary",
    "surprise",
    "tagging",
    "testing",
    "to_begin_inside",
    "to_segments",
    "transitions",
    "unconstrain",
    "viterbi",
]


def __getattr__(name: str) -> object:
    if name in _PACKAGES:
        return importlib.import_module(f"jhmm.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"jhmm.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'jhmm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
