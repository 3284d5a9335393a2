"""Exact, fast and composable hidden Markov models in JAX."""

from jhmm import chain, emissions, priors, transitions
from jhmm.chain.results import Backward, Filtered, Path, Smoothed
from jhmm.data.builders import batch, sequence, split, stack
from jhmm.data.containers import Batch, Sequence
from jhmm.data.ragged import Ragged
from jhmm.inference.posterior import backward, forward, log_likelihood, pair_marginals, smooth, viterbi
from jhmm.inference.sampling import Sample, sample, sample_posterior
from jhmm.learning.em import e_step, em_step, fit_em, m_step
from jhmm.learning.outcome import Fit, Status
from jhmm.learning.restarts import fit
from jhmm.learning.starts import initialize
from jhmm.models.base import Statistics
from jhmm.models.hmm import HMM
from jhmm.parameters.checks import normalize
from jhmm.transitions.stationary import Stationary

__all__ = [
    "HMM",
    "Backward",
    "Batch",
    "Filtered",
    "Fit",
    "Path",
    "Ragged",
    "Sample",
    "Sequence",
    "Smoothed",
    "Stationary",
    "Statistics",
    "Status",
    "backward",
    "batch",
    "chain",
    "e_step",
    "em_step",
    "emissions",
    "fit",
    "fit_em",
    "forward",
    "initialize",
    "log_likelihood",
    "m_step",
    "normalize",
    "pair_marginals",
    "priors",
    "sample",
    "sample_posterior",
    "sequence",
    "smooth",
    "split",
    "stack",
    "transitions",
    "viterbi",
]
