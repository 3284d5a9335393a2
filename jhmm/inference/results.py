"""What queries return. Shapes are for one sequence; for many, scalars become [N] and per-step arrays `Ragged`.

With several chains, an array over states becomes a tuple of them, or for named variables a dict.
"""

import jax
import numpy as np
from jax import Array

from jhmm.struct import Struct, Tree, describe


class Filtered(Struct):
    """The result of `forward`. The forward message log alpha_t is `log_filtered[t] + log_normalizers[: t + 1].sum()`.

    Attributes:
        filtered: p(z_t | x up to t), [T, K].
        log_filtered: Its logarithm, which stays accurate where `filtered` rounds to 0.
        predicted: p(z_t | x before t), [T, K].
        log_normalizers: log p(x_t | x before t), [T].
        log_likelihood: Their sum.
    """

    filtered: Tree
    log_filtered: Tree
    predicted: Tree
    log_normalizers: Tree
    log_likelihood: Array


class Backward(Struct):
    """The result of `backward`. The backward message log beta_t is `log_beta[t] + log_normalizers[t:].sum()`.

    Attributes:
        log_beta: [T, K], normalised so that its exponentials sum to 1 at each step.
        log_normalizers: [T].
    """

    log_beta: Tree
    log_normalizers: Tree


class Deferred(Struct):
    """An array that is computed when it is asked for."""

    compute: jax.tree_util.Partial
    mapped: Array | np.ndarray  # a scalar, which gains an axis from each vmap that returns it

    def value(self) -> Tree:
        return jax.vmap(Deferred.value)(self) if self.mapped.ndim else self.compute()


class Smoothed(Struct):
    """The result of `smooth`. Its probabilities are all 0 for a sequence that the model cannot produce.

    Attributes:
        marginals: p(z_t | x), [T, K], which is often called gamma.
        log_likelihood: log p(x).
    """

    marginals: Tree
    log_likelihood: Array
    counts: Tree

    @property
    def transition_counts(self) -> Tree:
        """The expected number of moves from each state to each, [K, K], summed over all steps and sequences."""
        return self.counts.value() if isinstance(self.counts, Deferred) else self.counts

    def __repr__(self) -> str:
        counts = ... if isinstance(self.counts, Deferred) else self.counts
        fields = {"marginals": self.marginals, "transition_counts": counts, "log_likelihood": self.log_likelihood}
        return describe("Smoothed", fields)


class Path(Struct):
    """The result of `viterbi` or `best_paths`.

    Attributes:
        states: The state at each step, [T]. It is -1 throughout if no path is possible.
        log_prob: log p(states, x).
    """

    states: Tree
    log_prob: Array
