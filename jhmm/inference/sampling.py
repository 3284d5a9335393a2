"""Draws from a model, and from its posterior."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jhmm.data.containers import Steps
from jhmm.data.frames import Native
from jhmm.data.levels import Numbers
from jhmm.data.times import whole
from jhmm.engine import Packed, compiled, draw_paths
from jhmm.inference.entries import at_entries
from jhmm.memory import require_room
from jhmm.models.base import NO_DRAWS, Generative, Model, as_generative
from jhmm.models.preparation import prepare, read_given
from jhmm.parameters.checks import read_count
from jhmm.struct import Struct, Tree
from jhmm.transitions.continuous import without_exact


class Sample(Struct):
    """One sequence drawn from a model."""

    states: Any  # [T]
    observations: Any  # [T, ...]
    times: Numbers | None = None  # [T], where any were given


def simulate(key: Array, model: Generative, num_steps: int, given: Steps) -> tuple[Tree, Steps]:
    """Draw one sequence's states, and its steps. One that enters an exactly timed state moves to that moment."""
    states, observations = without_exact(model).simulate(key, num_steps, given)
    return states, at_entries(key, model, states, given).replace(observations=observations)


@compiled
def _sample(key: Array, model: Generative, given: Steps, *, num_steps: int) -> Sample:
    states, steps = simulate(key, model, num_steps, given)
    drawn = Sample(states, steps.observations, steps.times)
    flaws = [jnp.isnan(leaf).any() for leaf in jax.tree.leaves((model, given.covariates))]
    valid = ~jnp.array(flaws + [jnp.any(states < 0) for states in jax.tree.leaves(drawn.states)]).any()

    def spoil(values: Array) -> Array:
        return jnp.where(valid, values, jnp.nan if jnp.issubdtype(values.dtype, jnp.floating) else -1)

    return jax.tree.map(spoil, drawn)


def sample(
    key: Array, model: Model, num_steps: int | None = None, *, covariates: Any = None, times: Native = None
) -> Sample:
    """Draw one sequence: `.states`, [T], and `.observations`, [T, ...]. Map over keys for many.

    `covariates`, [T, P], or `times`, [T], make `num_steps` optional. With final weights, paths are drawn in proportion
    to their weight; if none can end, the states are -1. Symbols come back as the model knows them, except that under a
    transform text stays as numbers into `.symbols`. `.times` are those given, but a step that enters an `exact` state
    of a `Continuous` is brought forward to the moment of entry.

    >>> import jax, jhmm
    >>> model = jhmm.HMM([1, 0], [[0, 1], [1, 0]], jhmm.emissions.Poisson([1, 9]))
    >>> jhmm.sample(jax.random.key(0), model, 4).states.tolist()
    [0, 1, 0, 1]
    """
    model = as_generative(model, NO_DRAWS)
    given = read_given(model, covariates, times)
    lengths = {len(values) for values in jax.tree.leaves(given)}
    num_steps = read_count(max(lengths, default=None) if num_steps is None else num_steps, "num_steps", least=0)
    if lengths - {num_steps}:
        name = "covariates" if times is None else "times"
        raise ValueError(f"{name} has {min(lengths - {num_steps})} rows, but there are {num_steps} steps to draw.")
    require_room((num_steps, 4), "This sample")
    drawn = _sample(key, model, given, num_steps=num_steps)
    times = None if drawn.times is None else whole(drawn.times)
    return drawn.replace(observations=model.observer.decode(drawn.observations), times=times)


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
