"""The likelihood, and what the data say about the states.

`data` is one sequence or many. Shapes are for one; for many, a scalar becomes [N] and a per-step result `Ragged`.
"""

from jax import Array

from jhmm.data.frames import Native
from jhmm.inference import queries
from jhmm.inference.results import Backward, Filtered, Path, Smoothed
from jhmm.models.base import Model
from jhmm.models.preparation import prepare
from jhmm.struct import Tree


def log_likelihood(model: Model, data: Native) -> Array:
    """Return log p(x): one number, or [N] for many sequences. For data with labels, it is log p(x, labels).

    It is -inf for a sequence that the model cannot produce. Its derivatives of every order are exact. The derivative
    with respect to a probability that is exactly 0 is given as 0.

    >>> import jhmm
    >>> model = jhmm.HMM([1, 0], [[0.5, 0.5], [0, 1]], jhmm.emissions.Normal([0, 21], [1, 1]))
    >>> print(f"{jhmm.log_likelihood(model, [21, 21, 21]):.2f}")
    -223.95
    """
    return queries.log_partition(model, prepare(model, data))


def forward(model: Model, data: Native) -> Filtered:
    """Return the probability of each state at each step, given only the data so far. This is filtering.

    The result has `.filtered`, `.log_filtered` and `.predicted`, each [T, K], `.log_normalizers` and `.log_likelihood`.
    A model's final weights are ignored, since the sequence may go on.
    """
    return queries.forward(model, prepare(model, data))


def backward(model: Model, data: Native) -> Backward:
    """Return the backward messages: `.log_beta`, [T, K], and `.log_normalizers`, [T].

    `log_beta[t]` is log p(x after t | z_t), normalised at each step. With durations or several chains, the future
    depends on more than one visible state. The second axis then runs over all their combinations, in the order of
    `model.view.shape` flattened.
    """
    return queries.backward(model, prepare(model, data))


def smooth(model: Model, data: Native) -> Smoothed:
    """Return the probability of each state at each step, given all the data. This is the forward-backward algorithm.

    The result has those `.marginals`, [T, K], the expected `.transition_counts`, [K, K], and `.log_likelihood`.

    >>> import jhmm
    >>> model = jhmm.HMM([0.6, 0.4], [[0.9, 0.1], [0.2, 0.8]], jhmm.emissions.Normal([0, 3], [1, 1]))
    >>> print(f"{jhmm.smooth(model, [0, float('nan'), 3]).marginals[1, 0]:.4f}")
    0.5385
    """
    return queries.smooth(model, prepare(model, data))


def pair_marginals(model: Model, data: Native) -> Tree:
    """Return the posterior of each two consecutive states, [T - 1, K, K].

    Entry [t, i, j] is p(z_t = i, z_{t+1} = j | x). If you need only the sum over t, `smooth` gives it for less.
    """
    return queries.pair_marginals(model, prepare(model, data))


def viterbi(model: Model, data: Native) -> Path:
    """Return the most probable path of states: `.states`, [T], and `.log_prob`, which is log p(states, x).

    >>> import jhmm
    >>> model = jhmm.HMM([0.6, 0.4], [[0.9, 0.1], [0.2, 0.8]], jhmm.emissions.Normal([0, 3], [1, 1]))
    >>> jhmm.viterbi(model, [0, 1, 3, 3]).states.tolist()
    [0, 0, 1, 1]
    """
    return queries.viterbi(model, prepare(model, data))
