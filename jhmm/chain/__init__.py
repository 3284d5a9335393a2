"""The recursions. They know no model, and take scores from anywhere through the functions here."""

from jhmm.chain.scores import backward, forward, log_partition, pair_marginals, smooth, viterbi

__all__ = ["backward", "forward", "log_partition", "pair_marginals", "smooth", "viterbi"]
