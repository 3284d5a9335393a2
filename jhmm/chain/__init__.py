"""The queries for log weights that you supply yourself, and the classes for writing a transition or a model.

The modules of this package hold the mathematics: semirings, operators and one step of each recursion.
"""

from jhmm.chain.band import Band
from jhmm.chain.definition import Chain
from jhmm.chain.operators import Matrix, Operator
from jhmm.chain.views import View
from jhmm.inference.scores import backward, forward, log_partition, pair_marginals, smooth, viterbi

__all__ = [
    "Band",
    "Chain",
    "Matrix",
    "Operator",
    "View",
    "backward",
    "forward",
    "log_partition",
    "pair_marginals",
    "smooth",
    "viterbi",
]
