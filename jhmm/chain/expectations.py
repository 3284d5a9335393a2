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
    by_step: Callable[[], Tree] | None  # gives those of the move into each step, with a leading axis [n]

    @property
    def initial(self) -> Array:
        """The expected starts, [K]."""
        return sum_where(self.starts, self.marginals)

    def of_moves(self, select: Callable[[Tree], Tree]) -> "Expected":
        """Return what it expects of a part of the operator, which `select` picks from the log weights."""
        by_step = self.by_step
        return self._replace(transition=select(self.transition), by_step=by_step and (lambda: select(by_step())))


Summarize = Callable[[Expected], Tree]
"""A `jax.tree_util.Partial` that gives statistics, to be combined over all steps."""
