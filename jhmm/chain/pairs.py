"""The posterior of two successive states (Rabiner 1989, section III.C).

xi_t(i, j) = alpha_t(i) a_ij gamma_{t+1}(j) / predicted_{t+1}(j)
"""

from typing import Protocol, cast

import jax
import jax.numpy as jnp
from jax import Array

from jhmm import control
from jhmm.chain.definition import Chain
from jhmm.chain.semirings import LOG
from jhmm.struct import Tree


class Remembers(Protocol):
    """A view whose inner states hold the shown state before, which spares a move in log space for each of those."""

    def pairs(self, gamma: Array) -> Array:
        """Sum gamma_{t+1}, [S, n], to xi_t, [K, K, n]."""


def pair_posteriors(chain: Chain, log_alpha: Array, gamma: Array, inputs: Tree) -> Tree:
    """Return xi_t for the shown states, [K, K, n], from log alpha_t and gamma_{t+1} of the inner ones, [S, n]."""
    view = chain.view
    if view.is_plain:
        return jnp.exp(LOG.normalize(log_alpha[:, None] + chain.transition.log_matrices(inputs))[0]) * gamma[None]
    if hasattr(view, "pairs"):
        return cast(Remembers, view).pairs(gamma)
    move = chain.transition.step(LOG)
    log_predicted = move(log_alpha, inputs)

    def of_digit(axis: int) -> Array:
        digits = view.digit(jnp.arange(view.size), axis)

        def leaving(state: Array) -> Array:
            moved = move(jnp.where(digits[:, None] == state, log_alpha, -jnp.inf), inputs)
            return jax.ops.segment_sum(jnp.exp(LOG.divide(moved, log_predicted)) * gamma, digits, view.shape[axis])

        return control.map_rows(leaving, jnp.arange(view.shape[axis]))

    return view.each(of_digit)
