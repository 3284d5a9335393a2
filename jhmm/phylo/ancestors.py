"""The posterior of the bases at the nodes of the tree."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jhmm.chain.smoothing import marginals
from jhmm.data.lanes import Lanes, to_slots
from jhmm.emissions.mixture import Mixture
from jhmm.memory import require_room
from jhmm.models.base import Model, require_model
from jhmm.models.preparation import prepare
from jhmm.numerics import in_working_precision
from jhmm.phylo.columns import Columns
from jhmm.phylo.pruning import prune


@jax.jit
def _ancestral_marginals(model: Model, lanes: Lanes) -> Array:
    model, lanes = in_working_precision((model, lanes))
    steps = jax.tree.map(to_slots, lanes.inputs)
    weights = marginals(model.chain(lanes.inputs).replace(view=model.emitting), lanes)[2]
    emission: Any = model.observer.for_data(steps)
    x = emission.read(steps)
    while isinstance(emission, Mixture):
        emission, weights = emission.components, emission.by_component(emission.responsibilities(x, weights))
    shape = (lanes.num_slots, len(emission.tree.parents) + 1, 4)
    require_room(shape, "The ancestral bases")
    # A posterior is the log-likelihood's derivative by the log weight of that base at that node.
    transpose = jax.vjp(lambda evidence: prune(emission.process(), emission.masks(x), evidence), jnp.zeros(shape))[1]
    return transpose(weights)[0]


def ancestral_marginals(model: Model, data: Any) -> Any:
    """Return the posterior of A, C, G and T at every node, [T, B + 1, 4], given the whole alignment.

    The model's emission is `Columns`, or an `emissions.Mixture` of it, and its states are summed out. Nodes are
    numbered as by `tree.node`. The species come first, with their gaps and partial codes filled in.
    """
    require_model(model)
    emission = model.observer
    while isinstance(emission, Mixture):
        emission = emission.components
    if not isinstance(emission, Columns):
        raise ValueError(f"The model emits by {type(emission).__name__}, but only phylo.Columns has ancestors.")
    batch = prepare(model, data)
    return batch.per_step(_ancestral_marginals(model, batch.lanes))
