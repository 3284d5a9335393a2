"""Sequences in groups, each of which has parameters of its own."""

import dataclasses
import operator
from collections.abc import Hashable
from typing import NamedTuple, Self

import jax
import numpy as np
from jax import Array

from jhmm.data.containers import Batch
from jhmm.engine import Packed
from jhmm.learning.outcome import Fit
from jhmm.models.base import Model
from jhmm.struct import describe, static

MOST_AT_ONCE = 256  # sequences; a wider pass falls out of a CPU's cache
MOST_PADDING = 3  # times the data, beyond which sequences of unlike lengths are mapped apart


class RandomEffectsFit(Fit):
    """The `Fit` of a population of G groups, from `fit_random_effects`.

    Attributes:
        model: The population's model, which is that of a group with no deviations.
        log_likelihood: The marginal log-likelihood, with the deviations integrated out by Laplace's method.
        scales: By path, each entry's standard deviation between groups. It is 0 for an entry that does not vary.
        deviations: By path, each group's most probable deviations, with a leading axis [G].
        models: Each group's model with those deviations, stacked along a leading axis [G].
        groups: The names of the groups, in order of first appearance.
        memberships: The number of each sequence's group, [N], or None if each sequence is a group by itself.
    """

    scales: dict[str, Array] = dataclasses.field(kw_only=True)
    deviations: dict[str, Array] = dataclasses.field(kw_only=True)
    models: Model = dataclasses.field(kw_only=True)
    groups: tuple[Hashable, ...] = static(kw_only=True)
    memberships: Array | None = dataclasses.field(kw_only=True)

    def model_of(self, group: Hashable) -> Model:
        """Return the model of one group, given its name in `groups`."""
        if group not in self.groups:
            raise ValueError(f"There is no group {group!r}; the groups begin {list(self.groups[:5])}.")
        return jax.tree.map(lambda leaf: leaf[self.groups.index(group)], self.models)

    def one_model(self) -> Model:
        """Refuse to stand for one model."""
        raise ValueError(
            "The fit has random effects, so each group has a model of its own. Pass fit.model_of(group) with that "
            "group's data, or fit.model for the population's."
        )

    def __repr__(self) -> str:
        fields = {"log_likelihood": self.log_likelihood, "num_steps": self.num_steps, "model": self.model}
        scales = {f"scales[{path!r}]": values for path, values in self.scales.items()}
        return describe("RandomEffectsFit", {"status": self.status} | fields | scales)


class Groups(NamedTuple):
    """N sequences in G groups, packed one by one along a leading axis, so that each can have a model of its own."""

    stacks: list[Packed]
    owners: np.ndarray  # the group of each sequence of the stacks, one stack after another
    sequence_weights: np.ndarray  # likewise
    weights: np.ndarray  # [G]

    @classmethod
    def of(cls, batch: Batch, memberships: np.ndarray | None) -> Self:
        """A sequence of weight 2 counts twice within its group, or without `memberships` as two groups."""
        lengths, packed = np.maximum(np.asarray(batch.lengths), 1), batch.packed.replace(weights=None)
        weights = np.ones(len(batch)) if batch.weights is None else np.asarray(batch.weights, float)
        is_even = lengths.max() * len(lengths) <= MOST_PADDING * lengths.sum()
        kinds = np.zeros(len(lengths), int) if is_even else np.log2(lengths.max() / lengths).astype(int) // 2
        stacks, numbers = list[Packed](), []
        for kind in np.unique(kinds):
            chosen = np.flatnonzero(kinds == kind)
            count = -(-len(chosen) // MOST_AT_ONCE)
            chosen = np.pad(chosen, (0, -len(chosen) % count), "edge")  # so that all stacks share one program
            whole = packed.in_groups(packed.inputs.blanks(), list(chosen[:, None])).on_host()
            for places in np.split(np.arange(len(chosen)), count):
                stacks.append(jax.tree.map(operator.itemgetter(places), whole).on_device())
            numbers.append(chosen)
        order = np.concatenate(numbers)
        counted = weights[order] * (np.diff(order, prepend=-1) != 0)
        if memberships is None:
            return cls(stacks, order, 1.0 * (counted > 0), weights)
        return cls(stacks, memberships[order], counted, np.ones(memberships.max() + 1))

    def by_stack(self, values: np.ndarray) -> list[np.ndarray]:
        """Give each sequence its group's row of values [G, ...]."""
        return np.split(values[self.owners], np.cumsum([len(each.lengths) for each in self.stacks])[:-1])

    def totals(self, by_stack: list[Array]) -> np.ndarray:
        """Sum rows of values, one for each sequence, over each group, [G, ...]."""
        values, weights = np.concatenate(by_stack), self.sequence_weights[:, None]
        totals = np.zeros((len(self.weights), values.shape[1]))
        np.add.at(totals, self.owners, weights * np.where(weights > 0, values, 0))
        return totals
