"""The likelihood, and what the data say about the states.

`data` is one sequence or many. Shapes are for one; for many, a scalar becomes [N] and a per-step result `Ragged`.
"""

from typing import Any

from jax import Array

from jhmm.inference import queries
from jhmm.inference.results import Backward, Filtered, Path, Smoothed
from jhmm.models.base import Model
from jhmm.models.preparation import prepare


def log_likelihood(model: Model, data: Any) -> Array:
    """Return log p(x), or log p(x, labels) where there are labels: a scalar, or [N] for many sequences.

    It is -inf for a sequence that the model cannot produce. Derivatives of every order are exact, and are 0
    for a probability that is 0.

    >>> import jhmm
    >>> model = jhmm.HMM([1, 0], [[0.5, 0.5], [0, 1]], jhmm.emissions.Normal([0, 21], [1, 1]))
    >>> print(f"{jhmm.log_likelihood(model, [21, 21, 21]):.2f}")
    -223.95
    """
    return queries.log_partition(model, prepare(model, data))


def forward(model: Model, data: Any) -> Filtered:
    """Filter: return `.filtered`, `.log_filtered` and `.predicted`, [T, K], `.log_normalizers` and `.log_likelihood`.

    Final weights are ignored, as the sequence may yet go on.
    """
    return queries.forward(model, prepare(model, data))


def backward(model: Model, data: Any) -> Backward:
    """Return `.log_beta`, [T, K], which is log p(x after t | z_t) normalised at each step, and `.log_normalizers`.

    Where the future depends on more than the shown state, as with durations or several chains, its second axis
    runs over the joint inner states, `model.view.shape` flattened.
    """
    return queries.backward(model, prepare(model, data))


def smooth(model: Model, data: Any) -> Smoothed:
    """Return `.marginals` (gamma), [T, K], `.transition_counts`, [K, K], and `.log_likelihood`.

    >>> import jhmm
    >>> model = jhmm.HMM([0.6, 0.4], [[0.9, 0.1], [0.2, 0.8]], jhmm.emissions.Normal([0, 3], [1, 1]))
    >>> print(f"{jhmm.smooth(model, [0, float('nan'), 3]).marginals[1, 0]:.4f}")
    0.5385
    """
    return queries.smooth(model, prepare(model, data))


def pair_marginals(model: Model, data: Any) -> Any:
    """Return xi, [T - 1, K, K]: entry [t, i, j] is p(z_t = i, z_{t+1} = j | x). For their sum, use `smooth`."""
    return queries.pair_marginals(model, prepare(model, data))


def viterbi(model: Model, data: Any) -> Path:
    """Return the most probable path: `.states`, [T], and `.log_prob`, its joint log-probability with x.

    >>> import jhmm
    >>> model = jhmm.HMM([0.6, 0.4], [[0.9, 0.1], [0.2, 0.8]], jhmm.emissions.Normal([0, 3], [1, 1]))
    >>> jhmm.viterbi(model, [0, 1, 3, 3]).states.tolist()
    [0, 0, 1, 1]
    """
    return queries.viterbi(model, prepare(model, data))
