"""Draws from a model, and from its posterior."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jhmm.data.arrays import to_float
from jhmm.engine import Packed, compiled, draw_paths
from jhmm.memory import require_room
from jhmm.models.base import NO_DRAWS, Generative, Model, as_generative
from jhmm.models.preparation import prepare, read_covariates
from jhmm.parameters.checks import read_count
from jhmm.struct import Struct


class Sample(Struct):
    """One sequence drawn from a model."""

    states: Any  # [T]
    observations: Any  # [T, ...]


@compiled
def _sample(key: Array, model: Generative, covariates: Any, *, num_steps: int) -> Sample:
    drawn = Sample(*model.simulate(key, num_steps, covariates))
    flaws = [jnp.isnan(leaf).any() for leaf in jax.tree.leaves((model, covariates))]
    valid = ~jnp.array(flaws + [jnp.any(states < 0) for states in jax.tree.leaves(drawn.states)]).any()

    def spoil(values: Array) -> Array:
        return jnp.where(valid, values, jnp.nan if jnp.issubdtype(values.dtype, jnp.floating) else -1)

    return jax.tree.map(spoil, drawn)


def sample(key: Array, model: Model, num_steps: int | None = None, *, covariates: Any = None) -> Sample:
    """Draw one sequence: `.states`, [T], and `.observations`, [T, ...]. Map over keys for many.

    `covariates`, [T, P], make `num_steps` optional. With final weights, paths are drawn in proportion to their
    weight; if none can end, the states are -1. Symbols come back as the model knows them, except that under a
    transform text stays as numbers into `.symbols`.

    >>> import jax, jhmm
    >>> model = jhmm.HMM([1, 0], [[0, 1], [1, 0]], jhmm.emissions.Poisson([1, 9]))
    >>> jhmm.sample(jax.random.key(0), model, 4).states.tolist()
    [0, 1, 0, 1]
    """
    model = as_generative(model, NO_DRAWS)
    covariates = jax.tree.map(to_float, read_covariates(model, covariates))
    lengths = {len(values) for values in jax.tree.leaves(covariates)}
    num_steps = read_count(max(lengths, default=None) if num_steps is None else num_steps, "num_steps", least=0)
    if lengths - {num_steps}:
        raise ValueError(f"covariates has {min(lengths - {num_steps})} rows, but there are {num_steps} steps to draw.")
    require_room((num_steps, 4), "This sample")
    drawn = _sample(key, model, covariates, num_steps=num_steps)
    return drawn.replace(observations=model.observer.decode(drawn.observations))


@compiled
def _sample_posterior(key: Array, model: Model, packed: Packed, *, num_samples: int | None) -> Any:
    chain, inputs, keys = model.chain(packed.inputs), packed.rows(), jax.random.split(key, num_samples or 1)

    def shown(path: Array, key: Array) -> Any:
        return chain.view.states(path, inputs, jax.random.split(key)[0])

    paths = jax.vmap(shown, (1, 0), 1)(draw_paths(chain, packed, keys), keys)
    return jax.tree.map(lambda states: states[:, 0], paths) if num_samples is None else paths


def sample_posterior(key: Array, model: Model, data: Any, num_samples: int | None = None) -> Any:
    """Draw a path from p(z | x), [T], or with `num_samples` that many, [T, num_samples].

    >>> import jax, jhmm
    >>> model = jhmm.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], jhmm.emissions.Normal([0, 20], [1, 1]))
    >>> jhmm.sample_posterior(jax.random.key(0), model, [0, 20, 20]).tolist()
    [0, 1, 1]
    """
    batch = prepare(model, data)
    num_samples = None if num_samples is None else read_count(num_samples, "num_samples")
    require_room((batch.packed.num_rows, num_samples or 1), "The paths")
    return batch.per_step(_sample_posterior(key, model, batch.packed, num_samples=num_samples))
