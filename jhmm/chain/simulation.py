"""Draw a path of states from a chain, without data."""

import jax
import jax.numpy as jnp
from jax import Array

from jhmm import control
from jhmm.chain.definition import Chain
from jhmm.struct import Tree


def simulate_path(key: Array, chain: Chain, inputs: Tree, num_steps: int) -> Array:
    """Draw a path, [T], from a chain of probabilities that scores nothing. Weights that are not valid give -1."""

    def step(state: Array, given: tuple[Array, Array, Tree]) -> tuple[Array, Array]:
        is_first, uniform, inputs = jax.tree.map(lambda values: values[..., None], given)
        log_probs = jnp.where(is_first[None], chain.log_start(inputs), chain.transition.rows(state[None], inputs))
        probs = jnp.exp(log_probs[:, 0])
        cumulative = jnp.where(probs > 0, jnp.cumsum(probs), 0)  # so that rounding gives a zero no chance
        state = jnp.argmax(cumulative > uniform * cumulative.max()).astype(jnp.int32)
        return state, jnp.where(jnp.isnan(probs).any(), -1, state)

    return control.scan(
        step, jnp.int32(0), (jnp.arange(num_steps) == 0, jax.random.uniform(key, (num_steps,)), inputs)
    )[1]
