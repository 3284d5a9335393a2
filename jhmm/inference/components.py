"""Posteriors of what is hidden beside the chain: a sequence's cluster, and a step's mixture component."""

import jax.numpy as jnp
from jax import Array

from jhmm.data.frames import Native
from jhmm.emissions.independent import Independent
from jhmm.emissions.mixture import Mixture
from jhmm.emissions.scoring import for_data
from jhmm.engine import Packed, compiled, marginals
from jhmm.inference.posterior import smooth
from jhmm.initials.softmax import Softmax
from jhmm.models.base import Model, require_model
from jhmm.models.hmm_mixture import HMMMixture
from jhmm.models.preparation import prepare
from jhmm.struct import Tree


def cluster_marginals(model: HMMMixture, data: Native) -> Array:
    """Return the probability that each sequence belongs to each cluster of an `HMMMixture`, [N, C].

    For one sequence, it is [C].
    """
    if not isinstance(model, HMMMixture):
        raise ValueError(f"model is a {type(model).__name__}, but only an HMMMixture has clusters of sequences.")
    batch = prepare(model, data)
    by_step = smooth(model, batch.replace(single=False)).marginals["cluster"]
    # An empty sequence has no covariates to tell its cluster by.
    unseen = jnp.nan if isinstance(model.weights, Softmax) else model.weights[None]
    return batch.per_sequence(jnp.where(by_step.lengths[:, None] > 0, by_step.rows[by_step.offsets], unseen))


@compiled
def _component_marginals(model: Model, packed: Packed) -> Tree:
    steps = packed.rows()
    weights = marginals(model.chain(packed.inputs).replace(view=model.emitting), packed)[2]
    emission = for_data(model.observer, steps)
    x = emission.read(steps)
    if isinstance(emission, Mixture):
        return emission.responsibilities(x, weights).sum(1).T
    parts = {name: part for name, part in vars(emission)["parts"].items() if isinstance(part, Mixture)}
    return {name: part.responsibilities(x[name], weights).sum(1).T for name, part in parts.items()}


def component_marginals(model: Model, data: Native) -> Tree:
    """Return the probability that each step came from each component of an `emissions.Mixture`, [T, M].

    For an `Independent` emission, it returns a dict with an entry for each channel that is a mixture. In a
    `mother_model`, those components are the states of the child chains.
    """
    require_model(model)
    emission = model.observer
    if not any(
        isinstance(part, Mixture)
        for part in (emission.parts.values() if isinstance(emission, Independent) else [emission])
    ):
        raise ValueError("The model's emission is no emissions.Mixture, and has none among its channels.")
    batch = prepare(model, data)
    return batch.per_step(_component_marginals(model, batch.packed))
