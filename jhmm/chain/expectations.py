"""What the posterior expects of some steps, from which the parts of a model take their statistics."""

from collections.abc import Callable
from typing import NamedTuple

from jax import Array

from jhmm.numerics import sum_where
from jhmm.struct import Tree


class Expected(NamedTuple):
    """What the posterior expects of n steps, with each counted by its sequence's weight."""

    inputs: Tree  # [n, ...]
    marginals: Array  # [n, K]
    starts: Array  # [n], whether a step is the first of its sequence
    transition: Tree  # expected moves, shaped like the operator's `log_weights`
    pairs: Callable[[], Array] | None  # gives xi, [n, K, K], for the move into each step

    @property
    def initial(self) -> Array:
        """The expected starts, [K]."""
        return sum_where(self.starts, self.marginals)


Summarize = Callable[[Expected], Tree]
"""A `jax.tree_util.Partial` that gives statistics, to be combined over all steps."""
