"""Transitions that are a table of probabilities."""

from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from jhmm.chain.expectations import Expected
from jhmm.data.containers import Steps
from jhmm.numerics import safe_divide
from jhmm.parameters.tables import Counted, rough_table
from jhmm.struct import Tree
from jhmm.transitions.base import Transition


class Table(Counted, Transition):
    """Rows that are distributions over the allowed moves. The operator's weights have the table's shape."""

    reads_covariates = False

    @classmethod
    def template(cls, steps: Steps, num_states: int, **options: Any) -> Self:
        raise ValueError(f"transition={cls.__name__} does not say which moves are allowed; pass an instance.")

    def table(self) -> Array:
        """Return the probabilities, in two axes."""
        return self._table_field()[2]

    def with_table(self, table: Array) -> Self:
        """Return the same structure with other probabilities."""
        name, _, before = self._table_field()
        return self.replace_unchecked(**{name: table.reshape(before.shape)})

    def moves(self) -> Array:
        """Return by how many states each entry of the table moves."""
        return jnp.arange(self.num_states)[None] - jnp.arange(self.num_states)[:, None]

    def as_matrix(self, covariates: Tree = None) -> Array:
        return self.matrix  # type: ignore[attr-defined]

    def statistics(self, expected: Expected) -> Array:
        return expected.transition

    def flows(self) -> tuple[Array, Array, Array]:
        table, moves = self.table(), self.moves()
        shape = (max(self.num_states, len(table)),)
        back, stay, on = (
            jnp.broadcast_to(jnp.where(where, table, 0).sum(1), shape) for where in (moves < 0, moves == 0, moves > 0)
        )
        return back, stay, on

    def without_stays(self) -> Self:
        """Return the moves conditional on a change of state. A state that is never left still stays."""
        away = jnp.where(self.moves() == 0, 0, self.table())
        totals = away.sum(1, keepdims=True)
        return self.with_table(jnp.where(totals > 0, safe_divide(away, totals), self.table()))

    @property
    def noise_size(self) -> int:
        return self._table_field()[2].size

    def start(self, stay: Array, noise: Array) -> Self:
        return self.with_table(rough_table(self.table(), noise, stay, self.moves() == 0))
