"""Transitions to nearby states only."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm.chain.operators import Operator, Step
from jhmm.chain.semirings import Semiring
from jhmm.parameters.checks import read_count, read_probabilities, require, stored
from jhmm.parameters.fields import parameter
from jhmm.parameters.tables import ProbabilityTable, log_probabilities
from jhmm.struct import static
from jhmm.transitions.sparse import Sparse, scatter_rows
from jhmm.transitions.table import Table


def _targets(shape: tuple[int, ...], offset: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the state that each entry of a band [K, width] leads to, clipped, and whether that state exists."""
    targets = np.arange(shape[-2])[:, None] + offset + np.arange(shape[-1])
    return targets.clip(0, shape[-2] - 1), (targets >= 0) & (targets < shape[-2])


class _Band(Operator):
    offset: int = static()

    @property
    def num_states(self) -> int:
        return len(self.log_weights)

    def step(self, semiring: Semiring, reverse: bool = False) -> Step:
        def shift(values: Array, by: int) -> Array:
            by = max(-len(values), min(len(values), by))
            return lax.pad(values, jnp.array(semiring.zero, values.dtype), [(by, -by, 0), (0, 0, 0)])

        diagonals = {
            self.offset + c: weights[:, None] for c, weights in enumerate(semiring.from_log(self.log_weights).T)
        }
        if reverse:
            diagonals = {-move: weights for move, weights in diagonals.items()}
        else:
            diagonals = {move: shift(weights, move) for move, weights in diagonals.items()}
        return lambda values, inputs: semiring.add(
            *(semiring.times(shift(values, move), w) for move, w in diagonals.items())
        )

    def expand(self, counts: Array) -> Array:
        return scatter_rows(jnp.asarray(_targets(counts.shape, self.offset)[0]), counts)


class Banded(ProbabilityTable, Table):
    """State i moves to `i + offset + c` with probability `probs[i, c]`, [K, width]. A step costs O(K width).

    Entries that would lead past the first or last state must be 0.
    """

    probs: Array = parameter("distribution", axes="K width")
    offset: int = static(default=0)

    def __init__(self, probs: Any, offset: int = 0) -> None:
        probs = read_probabilities(probs, "probs", "K, width")
        offset = read_count(offset, "offset", least=-len(probs) - probs.shape[1])
        inside = _targets(probs.shape, offset)[1]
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
        inside = _targets((read_count(num_states, "num_states"), read_count(max_jump, "max_jump", 0) + 1), 0)[1]
        return cls(inside / inside.sum(1, keepdims=True))

    @property
    def matrix(self) -> Array:
        """The dense form, [K, K]."""
        return jnp.vectorize(_Band(None, self.offset).expand, signature="(k,c)->(k,k)")(self.probs)

    def operator(self) -> Operator:
        return _Band(log_probabilities(self.probs), self.offset)

    def moves(self) -> Array:
        return self.offset + jnp.arange(self.probs.shape[1])[None]

    def fixed_entries(self) -> dict[str, np.ndarray]:
        inside = _targets(self.probs.shape, self.offset)[1]
        return {"probs": ~inside | (inside.sum(1, keepdims=True) == 1)}

    def first_state(self) -> int | None:
        """Return the state that `fit` begins every path in, unless told otherwise."""
        return 0 if self.offset >= 0 else None

    def permute(self, order: Array) -> Sparse:
        """Return a `Sparse`, as other numbers leave no band."""
        return Sparse(_targets(self.probs.shape, self.offset)[0], self.probs).permute(order)
