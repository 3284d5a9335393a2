"""Draw values that each depend on the ones before, from given earlier values."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jhmm import control
from jhmm.struct import Struct, Tree


class Restart(Struct):
    """The lags that a draw takes at one of its steps. What it draws before that step is of no use."""

    lags: Array  # [p, D], the latest first
    step: Array | int

    def run(self, draw: Callable[[Array, Tree], Array], by_step: Tree) -> Array:
        """Return `draw(lags, entry of by_step)`, [D], at each step in turn, [T, D]."""

        def step(lags: Array, given: tuple[Array, Tree]) -> tuple[Array, Array]:
            lags = jnp.where(given[0] == self.step, self.lags, lags)
            value = draw(lags, given[1])
            return jnp.concatenate([value[None], lags[:-1]]), value

        return control.scan(step, self.lags, (jnp.arange(len(jax.tree.leaves(by_step)[0])), by_step))[1]
