"""A transition of a user's own, from public names alone."""

import jax
import jax.numpy as jnp

import jhmm


@jhmm.register_type
class Cycle(jhmm.transitions.Transition):
    """State k stays, or with the probability `chances[k]` moves on to the next, round a ring."""

    chances: jax.Array = jhmm.parameter("probability", axes="K")

    def operator(self):
        stay = jnp.eye(self.num_states)
        return jhmm.chain.Matrix.of(stay + self.chances[:, None] * (jnp.roll(stay, 1, 1) - stay))
