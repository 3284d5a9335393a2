"""Moves to nearby states only."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm.chain.operators import Operator, Step, scatter_rows
from jhmm.chain.semirings import Semiring
from jhmm.struct import static


def band_targets(shape: tuple[int, ...], offset: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the state that each entry of a band [K, width] leads to, clipped, and whether that state exists."""
    targets = np.arange(shape[-2])[:, None] + offset + np.arange(shape[-1])
    return targets.clip(0, shape[-2] - 1), (targets >= 0) & (targets < shape[-2])


class Band(Operator):
    """Log weights of the moves to nearby states, which the functions of `jhmm.chain` take as `log_transition`.

    A step costs O(K width).

    Attributes:
        log_weights: `log_weights[i, c]` is that of the move from state i to `i + offset + c`, [K, width]. The weights
            need not be normalised, and -inf forbids a move. Entries that would lead past the first or the last state
            are ignored.
        offset: The move that the first column stands for. With 0 it is staying.

    >>> import jhmm, numpy as np
    >>> stay_or_advance = jhmm.chain.Band(np.zeros((3, 2)), 0)
    >>> scores = np.log([[0.8, 0.1, 0.1], [0.1, 0.1, 0.8], [0.1, 0.1, 0.8]])
    >>> jhmm.chain.viterbi([0, -np.inf, -np.inf], stay_or_advance, scores).states.tolist()
    [0, 1, 2]
    """

    offset: int = static(default=0)

    @property
    def num_states(self) -> int:
        return len(self.log_weights)

    def step(self, semiring: Semiring, reverse: bool = False) -> Step:
        def shift(values: Array, by: int) -> Array:
            by = max(-len(values), min(len(values), by))
            return lax.pad(values, jnp.array(semiring.zero, values.dtype), [(by, -by, 0), (0, 0, 0)])

        columns = jnp.unstack(semiring.from_log(self.log_weights), axis=1)
        diagonals = {self.offset + c: weights.reshape(self.num_states, -1) for c, weights in enumerate(columns)}
        if reverse:
            diagonals = {-move: weights for move, weights in diagonals.items()}
        else:
            diagonals = {move: shift(weights, move) for move, weights in diagonals.items()}
        return lambda values, inputs: semiring.add(
            *(semiring.times(shift(values, move), w) for move, w in diagonals.items())
        )

    def expand(self, counts: Array) -> Array:
        return scatter_rows(jnp.asarray(band_targets(counts.shape, self.offset)[0]), counts)
