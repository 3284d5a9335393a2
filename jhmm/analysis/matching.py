"""Line up the states of two models, or of two labellings."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jhmm.analysis.segments import holds_many, read_path
from jhmm.data.arrays import Columns, to_array
from jhmm.data.indexes import align, index_of_rows
from jhmm.models.base import Model, require_model
from jhmm.numerics import is_traced

M = TypeVar("M", bound=Model)


def _model_costs(reference: Model, other: Model) -> np.ndarray:
    """Return how much each pair of states disagree, in log density, on draws from the reference's state."""
    size = reference.num_states
    if other.num_states != size:
        raise ValueError(f"reference has {size} states and other has {other.num_states}; they must agree.")
    if not all(isinstance(model.view.shown, int) and model.observer.num_states == size for model in (reference, other)):
        raise ValueError("match_states compares models with one chain and one emission a state; match their paths.")
    costs = np.empty((size, size))
    features = reference.observer.feature_names
    for state in range(size):
        x: Any = reference.observer.decode(reference.observer.sample(jax.random.key(state), jnp.full(256, state)))
        x = x if features is None or isinstance(x, dict) else Columns(x, features)
        gaps = np.abs(np.asarray(other.observer.log_prob(x)) - np.asarray(reference.observer.log_prob(x))[:, [state]])
        costs[state] = np.where(np.isfinite(gaps), gaps, 30).mean(0)  # a zero counts as a very small probability
    return costs


def _labelling_costs(reference: Any, other: Any) -> np.ndarray:
    """Return minus the number of steps that each pair of states share."""

    def rows(states: Any, name: str) -> np.ndarray:
        return np.concatenate([read_path(path, name) for path in (states if holds_many(states) else [states])])

    other = align(other, index_of_rows(reference), "other")
    first, second = rows(reference, "reference"), rows(other, "other")
    if len(first) != len(second):
        raise ValueError(f"reference has {len(first)} steps and other has {len(second)}; they must agree.")
    size, known = max(first.max(initial=0), second.max(initial=0)) + 1, (first >= 0) & (second >= 0)
    costs = np.zeros((size, size))
    np.subtract.at(costs, (first[known], second[known]), 1)
    return costs


def match_states(reference: Any, other: Any) -> np.ndarray:
    """Return `order`, [K], such that state `order[k]` of `other` best matches state k of `reference`.

    Both are models, which are compared by their emissions, or both are paths or lists of paths over the same
    steps. `permute(other, order)` then lines a model up, and `np.argsort(order)[other]` a path.

    >>> import jhmm
    >>> jhmm.match_states([0, 0, 1, 2], [2, 2, 0, 1]).tolist()
    [2, 0, 1]
    """
    from scipy.optimize import linear_sum_assignment  # slow to import

    if isinstance(reference, Model) != isinstance(other, Model):
        raise ValueError("match_states takes two models or two labellings, not one of each.")
    return linear_sum_assignment(
        (_model_costs if isinstance(reference, Model) else _labelling_costs)(reference, other)
    )[1]


def permute(model: M, order: Any) -> M:
    """Return the same model with its states renumbered: new state k is old state `order[k]`."""
    require_model(model)
    order, states = to_array(order, "order"), np.arange(model.num_states)
    if order.shape != states.shape or not (is_traced(order) or np.array_equal(np.sort(order), states)):
        raise ValueError(f"order is {order}, but must list each state from 0 to {states[-1]} once.")
    permuted: Any = model.permute(jnp.asarray(order, np.int32))
    if not is_traced(order):
        return permuted
    valid = jnp.array_equal(jnp.sort(order), states)
    return jax.tree.map(lambda leaf: jnp.where(valid, leaf, jnp.nan).astype(leaf.dtype), permuted)
