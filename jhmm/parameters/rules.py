"""What training must respect: entries that are frozen, entries that are tied, and priors."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.parameters.priors import Normal, Prior
from jhmm.struct import Struct, static

UNTIED = -1


def joined(*names: str) -> str:
    """Return a dotted path."""
    return ".".join(filter(None, names))


def within(path: str, prefix: str) -> str | None:
    """Return the rest of a path that begins with another, and otherwise None."""
    return path[len(prefix) + bool(prefix) :] if not prefix or f"{path}.".startswith(f"{prefix}.") else None


@dataclasses.dataclass(frozen=True, eq=False)
class Pattern:
    """How the entries of one field are held, in arrays of its shape. Entries with one number in `groups` are tied."""

    frozen: np.ndarray
    groups: np.ndarray
    sources: np.ndarray  # the frozen entries whose values their groups take

    @functools.cached_property
    def _key(self) -> tuple[object, ...]:
        return self.groups.shape, self.frozen.tobytes(), self.groups.tobytes(), self.sources.tobytes()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pattern) and self._key == other._key

    @functools.cached_property
    def tied(self) -> np.ndarray:
        """The entries that move together with others."""
        return (self.groups != UNTIED) & ~self.frozen

    @functools.cached_property
    def numbers(self) -> np.ndarray:
        """A number from 0 for each group, and for each other entry."""
        own = np.where(self.tied, self.groups, -1 - np.arange(self.groups.size).reshape(self.groups.shape))
        return np.unique(own, return_inverse=True)[1].reshape(own.shape)

    @functools.cached_property
    def is_shared(self) -> bool:
        """Whether all states have the same values, and nothing else is tied."""
        return bool(self.tied.all() and np.all(self.groups == self.groups[:1]) and self.is_by_state)

    @functools.cached_property
    def is_by_state(self) -> bool:
        """Whether whole states are frozen, or tied to each other entry by entry."""
        frozen, numbers = (each.reshape(len(each), -1) for each in map(np.atleast_1d, (self.frozen, self.numbers)))
        leaders = np.unique(numbers[:, 0], return_index=True, return_inverse=True)
        distinct = len(np.unique(numbers)) == len(leaders[0]) * numbers.shape[1]
        return bool(distinct and np.all(frozen == frozen[:, :1]) and np.all(numbers == numbers[leaders[1][leaders[2]]]))

    def by_state(self) -> "Pattern":
        """Return the pattern of each state's first entry, [K], which stands for the others where `is_by_state`."""
        return Pattern(*(each.reshape(len(each), -1)[:, 0] for each in (self.frozen, self.groups, self.sources)))

    @functools.cached_property
    def has_like_rows(self) -> bool:
        """Whether any two rows that share a group consist of the same groups, so that they have one sum."""
        rows = np.where(self.frozen, UNTIED, self.numbers).reshape(-1, (self.groups.shape or (1,))[-1])
        kinds = np.unique(np.sort(rows), axis=0)
        seen = np.concatenate([np.unique(kind[kind != UNTIED]) for kind in kinds])
        return len(np.unique(seen)) == len(seen)


class Rules(Struct):
    """The rules for a part, by the paths of its fields. A prior on several fields stands under the last of them."""

    priors: dict[str, Prior] = dataclasses.field(default_factory=dict)
    frozen: frozenset[str] = static(default=frozenset())  # whole fields
    patterns: tuple[tuple[str, Pattern], ...] = static(default=())  # of those with some entries frozen, or any tied
    rough: bool = static(default=False)  # whether Newton's method may stop short, as further M-steps follow

    def of(self, prefix: str) -> Self:
        """Return the rules for the part at a path."""

        def own(items: Iterable[tuple[str, object]]) -> dict:
            return {rest: value for path, value in items if (rest := within(path, prefix)) is not None}

        frozen = frozenset(own((path, None) for path in self.frozen))
        return type(self)(own(self.priors.items()), frozen, tuple(own(self.patterns).items()), self.rough)

    def holding(self, paths: Iterable[str]) -> Self:
        """Return the rules with more fields frozen."""
        return self.replace_unchecked(frozen=self.frozen.union(paths))

    def renamed(self, names: Mapping[str, str]) -> Self:
        """Return the rules for another part, whose fields stand for some of this one's."""
        return type(self)(
            {names[path]: prior for path, prior in self.priors.items() if path in names},
            frozenset(names[path] for path in self.frozen if path in names),
            tuple((names[path], pattern) for path, pattern in self.patterns if path in names),
            self.rough,
        )

    def pattern(self, path: str) -> Pattern | None:
        """Return how a field's entries are held, if some are and it is not wholly frozen."""
        return None if path in self.frozen else dict(self.patterns).get(path)

    def movable(self, path: str, like: Array | None = None) -> np.ndarray | bool:
        """Return which entries of a field are not frozen, in the shape of an array of the same size if one is given."""
        if path in self.frozen or (pattern := self.pattern(path)) is None or not pattern.frozen.any():
            return path not in self.frozen
        return ~pattern.frozen if like is None else ~pattern.frozen.reshape(like.shape)

    def unless_frozen(self, path: str, new: Array, old: Array) -> Array:
        """Return a field's new values, but its old ones at the entries that are frozen."""
        movable = self.movable(path)
        return (new if movable else old) if isinstance(movable, bool) else jnp.where(movable, new, old)

    def pooled(self, path: str, sums: Array) -> Array:
        """Give tied entries the mean of their sums. Those have one for each entry or each state, and may have more."""
        if (pattern := self.pattern(path)) is None or not pattern.tied.any():
            return sums
        if pattern.is_shared:
            return jnp.broadcast_to(sums.mean(0, keepdims=True), sums.shape)
        by_state = pattern.numbers.reshape(len(pattern.numbers), -1)[:, 0]
        numbers = by_state if pattern.is_by_state else pattern.numbers.ravel()
        totals = jax.ops.segment_sum(sums.reshape(len(numbers), -1), numbers, numbers.max() + 1)[numbers]
        return (totals / np.bincount(numbers)[numbers, None]).reshape(sums.shape)

    def prior(self, path: str) -> Prior | None:
        """Return the conjugate prior that stands under a field."""
        prior = self.priors.get(path)
        return None if isinstance(prior, Normal) else prior

    def trains(self, path: str) -> bool:
        """Return whether any entry of a field moves."""
        return path not in self.frozen

    def holds_apart(self, path: str) -> bool:
        """Return whether a prior, a tie or a frozen entry keeps a spread from following one state's rows."""
        return path in self.priors or self.pattern(path) is not None

    def linked_fields(self) -> list[set[str]]:
        """Return the sets of two or more fields that ties join."""
        sets: list[tuple[set[str], set[int]]] = []
        for path, pattern in [each for each in self.patterns if each[0] not in self.frozen]:
            paths, groups = {path}, set(np.unique(pattern.groups[pattern.tied]).tolist())
            for other in [other for other in sets if other[1] & groups]:
                paths, groups = paths | other[0], groups | other[1]
                sets.remove(other)
            sets.append((paths, groups))
        return [paths for paths, _ in sets if len(paths) > 1]


Allows = Callable[[Pattern], bool]
"""Tells whether a closed form respects a pattern. Those below name the usual cases."""


def whole_field(pattern: Pattern) -> bool:
    return False


def frozen_entries(pattern: Pattern) -> bool:
    return not pattern.tied.any()


def frozen_states(pattern: Pattern) -> bool:
    return pattern.is_by_state and frozen_entries(pattern)


def whole_states(pattern: Pattern) -> bool:
    return pattern.is_by_state


def like_rows(pattern: Pattern) -> bool:
    return pattern.has_like_rows


def any_entries(pattern: Pattern) -> bool:
    return True


def by_newton(pattern: Pattern) -> bool:
    """For an `update` that hands the field on to Newton's method, and so also serves under any prior."""
    return True
