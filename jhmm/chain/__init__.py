"""The mathematics of a chain, and its queries for scores from anywhere.

The modules here hold semirings, operators and one step of each recursion. `jhmm.engine` runs those steps.
"""

from jhmm.inference.scores import backward, forward, log_partition, pair_marginals, smooth, viterbi

__all__ = ["backward", "forward", "log_partition", "pair_marginals", "smooth", "viterbi"]
