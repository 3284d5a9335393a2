"""Draws from a model, and from its posterior."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jhmm.chain.definition import Chain
from jhmm.chain.paths import draw_paths
from jhmm.chain.queries import compiled
from jhmm.data.lanes import pack
from jhmm.memory import require_room
from jhmm.models.base import Model, prepare, require_model
from jhmm.numerics import in_working_precision
from jhmm.parameters.checks import read_count
from jhmm.struct import Struct


class Sample(Struct):
    """One sequence drawn from a model."""

    states: Array  # [T]
    observations: Any  # [T, ...]


def _walk(key: Array, chain: Chain, num_steps: int) -> Array:
    """Draw states forwards, [T], or -1 from weights that are not valid."""

    def step(log_probs: Array, noise: Array) -> tuple[Array, Array]:
        state = jnp.argmax(log_probs + noise).astype(jnp.int32)
        return chain.transition.rows(state[None], None)[:, 0], jnp.where(jnp.isnan(log_probs).any(), -1, state)

    return lax.scan(step, chain.log_initial, jax.random.gumbel(key, (num_steps, chain.num_states)))[1]


@functools.partial(jax.jit, static_argnums=2)
def _sample(key: Array, model: Model, num_steps: int) -> Sample:
    model = in_working_precision(model)
    state_key, emission_key = jax.random.split(key)
    chain = model.chain()
    if chain.log_final is None:
        states = _walk(state_key, chain, num_steps)
    else:  # the end bears on every step
        lanes = pack(jnp.zeros((num_steps, chain.num_states)), jnp.zeros(()), np.array([num_steps]))
        chain = chain.replace(scorer=Partial(jnp.zeros_like))
        states = draw_paths(chain, lanes, state_key[None])[:num_steps, 0]

    def spoil(values: Array) -> Array:
        valid = jnp.all(states >= 0) & ~jnp.any(jnp.array([jnp.isnan(leaf).any() for leaf in jax.tree.leaves(model)]))
        return jnp.where(valid, values, jnp.nan if jnp.issubdtype(values.dtype, jnp.floating) else -1)

    return jax.tree.map(spoil, Sample(states, model.emit(emission_key, states)))


def sample(key: Array, model: Model, num_steps: int) -> Sample:
    """Draw one sequence: `.states`, [T], and `.observations`, [T, ...]. Map over keys for many.

    With final weights, paths are drawn in proportion to their weight; if none can end, the states are -1.

    >>> import jax, jhmm
    >>> model = jhmm.HMM([1, 0], [[0, 1], [1, 0]], jhmm.emissions.Poisson([1, 9]))
    >>> jhmm.sample(jax.random.key(0), model, 4).states.tolist()
    [0, 1, 0, 1]
    """
    require_model(model)
    require_room((read_count(num_steps, "num_steps", least=0), model.num_states), "The noise for this sample")
    return _sample(key, model, int(num_steps))


_sample_posterior = compiled(draw_paths)


def sample_posterior(key: Array, model: Model, data: Any, num_samples: int | None = None) -> Any:
    """Draw a path from p(z | x), [T], or with `num_samples` that many, [T, num_samples].

    >>> import jax, jhmm
    >>> model = jhmm.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], jhmm.emissions.Normal([0, 20], [1, 1]))
    >>> jhmm.sample_posterior(jax.random.key(0), model, [0, 20, 20]).tolist()
    [0, 1, 1]
    """
    batch = prepare(model, data)
    keys = jax.random.split(key, 1 if num_samples is None else read_count(num_samples, "num_samples"))
    require_room((batch.lanes.num_slots, len(keys)), "The paths")
    paths = _sample_posterior(model, batch.lanes, keys)
    return batch.per_step(paths[:, 0] if num_samples is None else paths)
