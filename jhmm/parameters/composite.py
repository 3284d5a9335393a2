"""Parts that are made of other parts, and pass constraints, priors and M-steps on to them."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from jhmm.data.arrays import Place, is_number
from jhmm.data.containers import Steps
from jhmm.parameters.constraints import Constraint, Probability, Simplex
from jhmm.parameters.part import Part, Rules
from jhmm.parameters.tables import estimate_chances, estimate_probabilities, read_pseudo_counts, weighted_log
from jhmm.struct import Struct


class Probabilities(Part):
    """A field that is a bare array of distributions along its last axis. Its statistics are counts."""

    probs: Array
    takes_pseudo_counts = True

    @property
    def num_states(self) -> int:
        return self.probs.shape[-1]

    def constraints(self) -> dict[str, Constraint]:
        return {"": Simplex(self.probs)}

    def with_fields(self, values: Mapping[str, Any]) -> Self:
        return self.replace_unchecked(probs=values.get("", self.probs))

    def as_field(self) -> Array:
        return self.probs

    def permute(self, order: Array) -> Self:
        return self.replace_unchecked(probs=self.probs[order])

    def update(self, statistics: Array, rules: Rules) -> Self:
        return self.replace_unchecked(probs=estimate_probabilities(statistics, self.probs, rules.prior))

    def read_prior(self, prior: Any, name: str) -> Array:
        return read_pseudo_counts(prior, self.probs.shape, name)

    def log_prior(self, prior: Array | None) -> Array:
        return weighted_log(prior, self.probs)


class Chances(Probabilities):
    """A field that is a bare array of the chances of a success. Its statistics are failures and successes, [..., 2]."""

    def constraints(self) -> dict[str, Constraint]:
        return {"": Probability(self.probs)}

    def update(self, statistics: Array, rules: Rules) -> Self:
        return self.replace_unchecked(probs=estimate_chances(statistics, self.probs, rules.prior))

    def read_prior(self, prior: Any, name: str) -> Array:
        return read_pseudo_counts(prior, (*self.probs.shape, 2), name)

    def log_prior(self, prior: Array | None) -> Array:
        return weighted_log(prior, jnp.stack([1 - self.probs, self.probs], -1))


def as_part(field: Any) -> Part:
    """Return a field's value as a part: itself, a `Group` for a dict or tuple, or `Probabilities` for an array."""
    if isinstance(field, Part):
        return field
    return Group(field) if isinstance(field, dict | tuple) else Probabilities(field)


def by_name(container: Any) -> dict[str, Any]:
    """Return the entries of a dict, or of a tuple by their places, with strings for keys."""
    return {
        str(key): value
        for key, value in (container.items() if isinstance(container, Mapping) else enumerate(container))
    }


def like(container: Any, entries: Mapping[str, Any]) -> Any:
    """Undo `by_name`."""
    if isinstance(container, dict):
        return {key: entries[str(key)] for key in container}
    return tuple(entries[str(i)] for i in range(len(container)))


class Composite(Part):
    """A part whose parameters are those of its members. Its statistics and its prior are dicts by member."""

    learned: ClassVar[tuple[str, ...]] = ()  # the fields that are members

    def members(self) -> dict[str, Part]:
        """Return the members by name."""
        return {name: as_part(getattr(self, name)) for name in self.learned}

    def with_members(self, members: Mapping[str, Part]) -> Self:
        """Return a copy with some members changed."""
        return self.replace_unchecked(**{name: member.as_field() for name, member in members.items()})

    def constraints(self) -> dict[str, Constraint]:
        return {
            f"{name}.{path}".removesuffix("." if path == "" else ""): constraint
            for name, member in self.members().items()
            for path, constraint in member.constraints().items()
        }

    def with_fields(self, values: Mapping[str, Any]) -> Self:
        def changed(name: str, member: Part) -> Part:
            own = {path[len(name) + 1 :]: value for path, value in values.items() if f"{path}.".startswith(f"{name}.")}
            return member.with_fields(own) if own else member

        return self.with_members({name: changed(name, member) for name, member in self.members().items()})

    def update(self, statistics: Any, rules: Rules) -> Self:
        return self.update_members(by_name(statistics), rules)

    def update_members(self, statistics: Mapping[str, Any], rules: Rules) -> Self:
        """Take each member's M-step."""
        members = self.members()
        return self.with_members({name: members[name].update(statistics[name], rules.of(name)) for name in members})

    def check(self, steps: Steps, place: Place) -> None:
        for member in self.members().values():
            member.check(steps, place)

    def named_after(self, steps: Steps) -> Self:
        return self.with_members({name: member.named_after(steps) for name, member in self.members().items()})

    @property
    def takes_pseudo_counts(self) -> bool:
        return any(member.takes_pseudo_counts for member in self.members().values())

    def read_prior(self, prior: Any, name: str) -> dict[str, Any]:
        members = self.members()
        if isinstance(prior, Struct):  # a conjugate prior
            prior = {key: prior for key, member in members.items() if member.emits}
        elif is_number(prior) and self.takes_pseudo_counts:
            prior = {key: prior for key, member in members.items() if member.takes_pseudo_counts}
        if not isinstance(prior, Mapping | tuple) or not prior or by_name(prior).keys() - members.keys():
            number = "a number, or " if self.takes_pseudo_counts else ""
            raise ValueError(f"{name} is {prior!r}, but must be {number}a dict with keys among {sorted(members)}.")
        given = by_name(prior)
        return {
            key: None if given.get(key) is None else member.read_prior(given[key], f"{name}[{key!r}]")
            for key, member in members.items()
        }

    def log_prior(self, prior: dict[str, Any] | None) -> Array:
        terms = () if prior is None else (member.log_prior(prior[name]) for name, member in self.members().items())
        return sum(terms, jnp.zeros(()))


class Group(Composite):
    """A field that is a dict or a tuple of parts."""

    parts: Any

    @property
    def num_states(self) -> int:
        raise ValueError("The members of a group each have their own number of states.")

    def members(self) -> dict[str, Any]:
        return {name: as_part(part) for name, part in by_name(self.parts).items()}

    def with_members(self, members: Mapping[str, Part]) -> Self:
        fields = {name: member.as_field() for name, member in members.items()}
        return self.replace_unchecked(parts=like(self.parts, by_name(self.parts) | fields))

    def as_field(self) -> Any:
        return self.parts
