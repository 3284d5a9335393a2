"""Transitions to nearby states only."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.chain.band import Band, band_targets
from jhmm.chain.operators import Operator
from jhmm.parameters.checks import read_count, read_probabilities, require, stored
from jhmm.parameters.fields import parameter
from jhmm.parameters.tables import ProbabilityTable, log_probabilities
from jhmm.struct import static
from jhmm.transitions.sparse import Sparse
from jhmm.transitions.table import Table


class Banded(ProbabilityTable, Table):
    """Transitions to nearby states only, as in a left-to-right model. A step costs O(K width).

    Args:
        probs: `probs[i, c]` is the probability of moving from state i to `i + offset + c`, [K, width]. Entries that
            would lead past the first or the last state must be 0.
        offset: The move that the first column stands for. With 0 it is staying, and with -1 going back one state.
    """

    probs: Array = parameter("distribution", axes="K width")
    offset: int = static(default=0)

    def __init__(self, probs: Any, offset: int = 0) -> None:
        probs = read_probabilities(probs, "probs", "K, width")
        offset = read_count(offset, "offset", least=-len(probs) - probs.shape[1])
        inside = band_targets(probs.shape, offset)[1]
        probs = require(
            probs, inside | (probs == 0), "probs", "but that move leads outside the states, so it must be 0"
        )
        self._assign(probs=stored(probs), offset=offset)

    @classmethod
    def left_to_right(cls, num_states: int, max_jump: int = 1) -> Self:
        """Return the chain that stays or moves up to `max_jump` states on, each with equal probability.

        >>> import jhmm
        >>> jhmm.transitions.Banded.left_to_right(3, 1).matrix.tolist()
        [[0.5, 0.5, 0.0], [0.0, 0.5, 0.5], [0.0, 0.0, 1.0]]
        """
        inside = band_targets((read_count(num_states, "num_states"), read_count(max_jump, "max_jump", 0) + 1), 0)[1]
        return cls(inside / inside.sum(1, keepdims=True))

    @property
    def matrix(self) -> Array:
        """The dense form, [K, K]."""
        return jnp.vectorize(Band(None, self.offset).expand, signature="(k,c)->(k,k)")(self.probs)

    def operator(self) -> Operator:
        return Band(log_probabilities(self.probs), self.offset)

    def moves(self) -> Array:
        return self.offset + jnp.arange(self.probs.shape[1])[None]

    def fixed_entries(self) -> dict[str, np.ndarray]:
        inside = band_targets(self.probs.shape, self.offset)[1]
        return {"probs": ~inside | (inside.sum(1, keepdims=True) == 1)}

    def first_state(self) -> int | None:
        """Return the state that `fit` begins every path in, unless told otherwise."""
        return 0 if self.offset >= 0 else None

    def permute(self, order: Array) -> Sparse:
        """Return a `Sparse`, as other numbers leave no band."""
        return Sparse(band_targets(self.probs.shape, self.offset)[0], self.probs).permute(order)
