"""The mathematics of a chain, and its queries for scores from anywhere.

The modules here hold semirings, operators and one step of each recursion. `jhmm.engine` runs those steps.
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
