"""Tables of probabilities: their logarithm, their M-step and their Dirichlet prior."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.numerics import limits, safe_log
from jhmm.parameters.checks import read_nonnegative, stored


def visited(counts: Array) -> Array:
    """Return where expected counts are far enough from underflow to estimate from. Elsewhere parameters stay."""
    return ~(counts < limits().tiny / limits().eps)  # a NaN must show in the result


def log_probabilities(probs: Array) -> Array:
    """Return the logarithm of distributions along the last axis, and NaN for what is plainly not one.

    Constructors check more strictly, but pytree arithmetic goes around them. The slack admits finite differences.
    """
    return safe_log(probs) + jnp.where(abs(probs.sum(-1, keepdims=True) - 1) < 0.03, 0, jnp.nan)


def with_pseudo_counts(counts: Array, probs: Array, pseudo_counts: Array | None) -> Array:
    """Add a prior to the counts, except where the probability is zero and so must stay."""
    return counts if pseudo_counts is None else counts + jnp.where(safe_log(probs) > -jnp.inf, pseudo_counts, 0)


def estimate_probabilities(counts: Array, probs: Array, pseudo_counts: Array | None = None) -> Array:
    """Normalise counts along the last axis. A row without any keeps its `probs`."""
    counts = with_pseudo_counts(counts, probs, pseudo_counts)
    totals = counts.sum(-1, keepdims=True)
    return jnp.where(visited(totals), counts / jnp.where(visited(totals), totals, 1), probs)


def estimate_chances(counts: Array, probs: Array, pseudo_counts: Array | None = None) -> Array:
    """As `estimate_probabilities`, for the chances `probs` of a success, from failures and successes [..., 2]."""
    before = jnp.stack([1 - probs, probs], -1)
    failure, success = jnp.unstack(estimate_probabilities(counts, before, pseudo_counts), axis=-1)
    # Rounding must neither make a failure impossible, nor possible again.
    return jnp.where(failure == 0, 1, jnp.minimum(success, 1 - limits().epsneg))


def weighted_log(weights: Array | None, probs: Array) -> Array:
    """Return the sum of weights times log(probs) over entries that are not zero: a Dirichlet's log density."""
    if weights is None:
        return jnp.zeros(())
    logs = safe_log(probs)
    return jnp.sum(weights * jnp.where(logs > -jnp.inf, logs, 0))


def read_pseudo_counts(prior: Any, shape: tuple[int, ...], name: str) -> Array:
    """Check pseudo-counts for a table: one number, or an array that broadcasts to it."""
    counts = read_nonnegative(prior, name, None)
    try:
        np.broadcast_to(np.empty(counts.shape, bool), shape)
    except ValueError:
        raise ValueError(f"{name} has shape {counts.shape}, but must be a number or fit {shape}.") from None
    return stored(counts.reshape((1,) * (len(shape) - counts.ndim) + counts.shape))
