"""Line up the states of two models, or of two labellings."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm import control
from jhmm.analysis.segments import holds_many, read_path
from jhmm.data.arrays import Columns, to_array
from jhmm.data.indexes import align, index_of_rows
from jhmm.data.levels import Numbers
from jhmm.engine import Packed, compiled, marginals
from jhmm.models.base import Model, require_model
from jhmm.models.preparation import prepare_as_trained
from jhmm.numerics import einsum, is_traced, namespace
from jhmm.parameters.linear import covariate_readers

M = TypeVar("M", bound=Model)
Costs = Callable[[Model], Numbers]
"""Gives the cost of taking each state of another model for each state of a reference, [K, K]."""

NUM_DRAWS = 256  # from each state


def _by_emission(reference: Model) -> Costs:
    """Return how much each pair of states disagree, in log density, on draws from the reference's state."""
    size, emission = reference.num_states, reference.observer
    if covariate_readers(emission):
        raise ValueError("The emission of reference depends on covariates, so compare the models on some, with data=.")
    x: Any = emission.decode(emission.sample(jax.random.key(0), jnp.repeat(jnp.arange(size), NUM_DRAWS)))
    x = x if emission.feature_names is None or isinstance(x, dict) else Columns(x, emission.feature_names)
    own = np.asarray(emission.log_prob(x)).reshape(size, NUM_DRAWS, size)[np.arange(size), :, np.arange(size), None]

    def costs(other: Model) -> Numbers:
        scores = other.observer.log_prob(x)
        xp = namespace(scores)
        gaps = abs(xp.asarray(scores).reshape(size, NUM_DRAWS, size) - own)
        return xp.where(xp.isfinite(gaps), gaps, 30).mean(1)  # a zero counts as a very small probability

    return costs


@compiled
def _posteriors(model: Model, packed: Packed) -> Array:
    return marginals(model.chain(packed.inputs), packed)[2]


def _by_posterior(reference: Model, data: Any) -> Costs:
    """Return minus the expected number of steps that each pair of states share."""
    packed = prepare_as_trained(reference, data).packed
    own = _posteriors(reference, packed) * packed.marks().spread(packed.weights)[:, None]
    return lambda other: -einsum("ni,nj->ij", own, _posteriors(other, packed))


def _first_of(models: M) -> tuple[M, tuple[int, ...]]:
    """Return the first of some stacked models, or the only one, and the shape of the stack."""
    if not isinstance(models, Model) or not models.is_stacked:
        return models, ()
    first, shape = _first_of(jax.tree.map(lambda leaf: leaf[0], models))
    return first, (len(jax.tree.leaves(models)[0]), *shape)


def _model_costs(reference: Model, others: Model, data: Any) -> np.ndarray:
    """Return the costs of each pair of states, [..., K, K], for a model or a stack of them."""
    require_model(reference)
    size, (other, shape) = reference.num_states, _first_of(others)
    if other.num_states != size:
        raise ValueError(f"reference has {size} states and other has {other.num_states}; they must agree.")
    if not all(isinstance(model.view.shown, int) and model.observer.num_states == size for model in (reference, other)):
        raise ValueError("match_states compares models with one chain and one emission a state; match their paths.")
    costs = _by_emission(reference) if data is None else _by_posterior(reference, data)
    if not shape:
        return np.asarray(costs(other))
    in_a_row = jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[len(shape) :]), others)
    return np.asarray(control.map_rows(costs, in_a_row)).reshape(*shape, size, size)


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


def match_states(reference: Any, other: Any, data: Any = None) -> np.ndarray:
    """Return `order`, [K], such that state `order[k]` of `other` best matches state k of `reference`.

    Both are models, or both are paths or lists of paths over the same steps. `permute(other, order)` then lines a
    model up, and `np.argsort(order)[other]` a path. Models are compared by their emissions, or with `data` by the
    steps that they give to each state. For stacked models, as from `sample_parameters`, `order` is [..., K].

    >>> import jhmm
    >>> jhmm.match_states([0, 0, 1, 2], [2, 2, 0, 1]).tolist()
    [2, 0, 1]
    """
    from scipy.optimize import linear_sum_assignment  # slow to import

    if isinstance(reference, Model) != isinstance(other, Model):
        raise ValueError("match_states takes two models or two labellings, not one of each.")
    if data is not None and not isinstance(reference, Model):
        raise ValueError("match_states takes data only with two models; labellings are compared step by step.")
    costs = _model_costs(reference, other, data) if isinstance(reference, Model) else _labelling_costs(reference, other)
    return np.vectorize(lambda own: linear_sum_assignment(own)[1], signature="(k,k)->(k)")(costs)


def permute(model: M, order: Any) -> M:
    """Return the same model with its states renumbered: new state k is old state `order[k]`.

    Stacked models take one order for all, [K], or one each, [..., K].
    """
    first, shape = _first_of(model)
    require_model(first)
    order, states = to_array(order, "order"), np.arange(first.num_states)
    if order.shape not in (states.shape, shape + states.shape) or not (
        is_traced(order) or np.all(np.sort(order) == states)
    ):
        each = f", in the shape {states.shape} or {shape + states.shape}" if shape else ""
        raise ValueError(f"order is {order}, but must list each state from 0 to {states[-1]} once{each}.")
    if shape:
        return jax.vmap(permute)(model, jnp.broadcast_to(order, shape + states.shape))
    permuted: Any = model.permute(jnp.asarray(order, np.int32))
    if not is_traced(order):
        return permuted
    valid = jnp.array_equal(jnp.sort(order), states)
    return jax.tree.map(lambda leaf: jnp.where(valid, leaf, jnp.nan).astype(leaf.dtype), permuted)
