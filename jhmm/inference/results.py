"""What queries return. Shapes are for one sequence; for many, scalars become [N] and per-step arrays `Ragged`.

With several chains, an array over states becomes a tuple of them, or for named variables a dict.
"""

from typing import Any

import jax
import numpy as np
from jax import Array

from jhmm.struct import Struct, describe


class Filtered(Struct):
    """The forward pass. log alpha_t is `log_filtered[t] + log_normalizers[: t + 1].sum()`."""

    filtered: Any  # [T, K], p(z_t | x up to t)
    log_filtered: Any  # [T, K]
    predicted: Any  # [T, K], p(z_t | x before t)
    log_normalizers: Any  # [T], log p(x_t | x before t)
    log_likelihood: Array


class Backward(Struct):
    """The backward pass. log beta_t is `log_beta[t] + log_normalizers[t:].sum()`."""

    log_beta: Any  # [T, K], with exponentials that sum to 1 at each step
    log_normalizers: Any  # [T]


class Deferred(Struct):
    """An array that is computed when it is asked for."""

    compute: jax.tree_util.Partial
    mapped: Array | np.ndarray  # a scalar, which gains an axis from each vmap that returns it

    def value(self) -> Any:
        return jax.vmap(Deferred.value)(self) if self.mapped.ndim else self.compute()


class Smoothed(Struct):
    """The posterior given a whole sequence. It is all zero for a sequence that the model cannot produce."""

    marginals: Any  # [T, K], gamma_t = p(z_t | x)
    log_likelihood: Array
    counts: Any

    @property
    def transition_counts(self) -> Any:
        """Expected moves, [K, K], summed over steps and sequences. A structure builds them only on request."""
        return self.counts.value() if isinstance(self.counts, Deferred) else self.counts

    def __repr__(self) -> str:
        counts = ... if isinstance(self.counts, Deferred) else self.counts
        fields = {"marginals": self.marginals, "transition_counts": counts, "log_likelihood": self.log_likelihood}
        return describe("Smoothed", fields)


class Path(Struct):
    """A path of states, which is -1 throughout where there is none."""

    states: Any  # [T]
    log_prob: Array  # log p(states, x)
