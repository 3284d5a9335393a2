"""A model of a user's own, from public names alone."""

import jax
import jax.numpy as jnp

import jhmm


@jhmm.register_type
class Restless(jhmm.Generative):
    """The state is drawn from `shares` at the start, and then again at each step with the probability `rate`."""

    shares: jax.Array = jhmm.parameter("distribution", axes="K")
    rate: jax.Array = jhmm.parameter("probability", axes="")
    emission: jhmm.emissions.Emission

    def dynamics(self):
        matrix = (1 - self.rate) * jnp.eye(self.num_states) + self.rate * self.shares[None]
        return jhmm.chain.Chain.of(jnp.log(self.shares), jhmm.chain.Matrix.of(matrix))
