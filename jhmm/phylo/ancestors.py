"""The posterior of the bases at the nodes of the tree."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jhmm.emissions.mixture import Mixture
from jhmm.emissions.scoring import for_data
from jhmm.engine import Packed, compiled, marginals
from jhmm.memory import require_room
from jhmm.models.base import Model, require_model
from jhmm.models.preparation import prepare
from jhmm.phylo.columns import Columns
from jhmm.phylo.pruning import prune


@functools.partial(compiled, runs=10)
def _ancestral_marginals(model: Model, packed: Packed) -> Array:
    steps = packed.rows()
    weights = marginals(model.chain(packed.inputs).replace(view=model.emitting), packed)[2]
    emission: Any = for_data(model.observer, steps)
    x = emission.read(steps)
    while isinstance(emission, Mixture):
        emission, weights = emission.components, emission.by_component(emission.responsibilities(x, weights))
    shape = (packed.num_rows, len(emission.tree.parents) + 1, 4)
    require_room(shape, "The ancestral bases")
    # A posterior is the log-likelihood's derivative by the log weight of that base at that node.
    transpose = jax.vjp(lambda evidence: prune(emission.process(), emission.masks(x), evidence), jnp.zeros(shape))[1]
    return transpose(weights)[0]


def ancestral_marginals(model: Model, data: Any) -> Any:
    """Return the posterior of A, C, G and T at every node and column, given the whole alignment.

    The result is [T, B + 1, 4], for T columns and a tree of B branches. Nodes are numbered as by `tree.node`, so the
    species come first, with their gaps and ambiguity codes imputed. The model's emission must be `Columns` or an
    `emissions.Mixture` of it. The hidden states are summed out.
    """
    require_model(model)
    emission = model.observer
    while isinstance(emission, Mixture):
        emission = emission.components
    if not isinstance(emission, Columns):
        raise ValueError(f"The model emits by {type(emission).__name__}, but only phylo.Columns has ancestors.")
    batch = prepare(model, data)
    return batch.per_step(_ancestral_marginals(model, batch.packed))
