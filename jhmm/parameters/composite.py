"""Let bare arrays, dicts and tuples stand in a part as its members."""

from collections.abc import Mapping
from typing import Self

from jax import Array

from jhmm.parameters.fields import parameter
from jhmm.parameters.part import Part, by_name, like
from jhmm.parameters.tables import ChanceTable, ProbabilityTable
from jhmm.struct import Tree


class Bare(Part):
    """A part that its holder stores as the array `probs`, and whose path is that field's."""

    def own_fields(self) -> dict[str, str]:
        return {"probs": ""}

    def as_field(self) -> Array:
        return vars(self)["probs"]

    def permute(self, order: Array) -> Self:
        return self.replace_unchecked(probs=self.as_field()[order])


class Probabilities(Bare, ProbabilityTable):
    """Distributions along the last axis."""

    probs: Array = parameter("distribution", axes=None)

    @property
    def num_states(self) -> int:
        return self.probs.shape[-1]


class Chances(Bare, ChanceTable):
    """The chances of a success."""

    probs: Array = parameter("probability", axes=None)


class Group(Part):
    """A dict or a tuple of parts."""

    parts: Tree

    def members(self) -> dict[str, Part]:
        return {name: as_part(part) for name, part in by_name(self.parts).items()}

    def with_members(self, members: Mapping[str, Part]) -> Self:
        fields = {name: member.as_field() for name, member in members.items()}
        return self.replace_unchecked(parts=like(self.parts, by_name(self.parts) | fields))

    def as_field(self) -> Tree:
        return self.parts


class Kept(Group):
    """A tuple of parts that stay parts, even those that their holders store as bare arrays."""

    def with_members(self, members: Mapping[str, Part]) -> Self:
        return self.replace_unchecked(parts=tuple((self.members() | dict(members)).values()))


def as_part(field: Tree) -> Part:
    """Return a field's value as a part: itself, a `Group` for a dict or tuple, or `Probabilities` for an array."""
    if isinstance(field, Part):
        return field
    return Group.unchecked(parts=field) if isinstance(field, dict | tuple) else Probabilities.unchecked(probs=field)
