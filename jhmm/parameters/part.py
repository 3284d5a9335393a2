"""What models, transitions and emissions share. Nearly all of it follows from their declared fields."""

import abc
import dataclasses
import difflib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import MappingProxyType
from typing import Any, ClassVar, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.data.arrays import Place
from jhmm.data.containers import Steps
from jhmm.data.levels import Numbers
from jhmm.parameters.checks import require, same_shape, stored
from jhmm.parameters.constraints import Constraint, Real, Scaling
from jhmm.parameters.fields import Declared
from jhmm.parameters.rules import Allows, Rules, joined, within
from jhmm.struct import Node, Tree

T = TypeVar("T")


class Terms(NamedTuple):
    """The objective of an M-step, `sum(weights * values)`, in two arrays [..., n]. Only `values` depends on the part.

    Leading axes hold problems that are independent. They are also the leading axes of every field.
    """

    weights: Array
    values: Array
    scalings: Mapping[str, Scaling] = MappingProxyType({})  # of the covariates that weights act on, by path
    expansion: Callable[[], Array] | None = None  # see `expanded`

    def expanded(self) -> Array:
        """Return a number with the objective's first and second derivatives by the part. Its value means nothing."""
        return jnp.sum(self.weights * self.values) if self.expansion is None else self.expansion()

    def flat(self) -> "Terms":
        """Return the same objective as one problem."""
        return self._replace(weights=self.weights.ravel(), values=self.values.ravel())

    def reshaped(self, *shape: int) -> "Terms":
        """Return the objective with both arrays, which are of one size, in another shape."""
        return self._replace(weights=self.weights.reshape(shape), values=self.values.reshape(shape))

    @classmethod
    def together(cls, parts: Iterable["Terms"]) -> "Terms":
        """Return the sum of several objectives, as one problem."""
        flat = [each._replace(weights=jnp.broadcast_to(each.weights, each.values.shape)).flat() for each in parts]
        scalings = {path: scaling for each in flat for path, scaling in each.scalings.items()}
        weights = jnp.concatenate([each.weights for each in flat])
        values = jnp.concatenate([each.values for each in flat])
        if not any(each.expansion for each in flat):
            return cls(weights, values, scalings)
        return cls(weights, values, scalings, lambda: functools.reduce(jnp.add, map(cls.expanded, flat)))


class Problem(NamedTuple):
    """A piece of the M-step that can be solved by itself."""

    part: "Part"
    statistics: Tree
    objective: Callable[[Any, Tree], Terms] | None = None  # in place of the part's own, and of its closed form


class Field(NamedTuple):
    """One parameter of a model."""

    owner: "Part"
    name: str
    declared: Declared
    value: Array

    @property
    def axes(self) -> tuple[str, ...]:
        """The names of its axes, if they are declared."""
        return self.declared.axes_of(self.value.ndim)


def did_you_mean(name: str, choices: Iterable[str]) -> str:
    """Return a sentence to end an error with, if one of the choices is close to a name."""
    return "".join(f" Did you mean {each!r}?" for each in difflib.get_close_matches(name, list(choices), 1))


def refuse_unknown(names: Collection[str], known: Collection[str], who: str) -> None:
    """Refuse a keyword that is none of the known ones, and name the nearest."""
    for name in sorted(set(names) - set(known)):
        raise ValueError(f"{who} has no option {name!r}; its options are {sorted(known)}.{did_you_mean(name, known)}")


@dataclasses.dataclass(frozen=True)
class Spec:
    """A class of parts with options, from `Family.spec(...)`."""

    family: type["Part"]
    options: Mapping[str, Any]

    def known_options(self) -> set[str]:
        """Return the names of the options that it takes, with those of any families inside it."""
        inner = [spec for spec in jax.tree.leaves(dict(self.options)) if isinstance(spec, Spec)]
        return set(self.family.options).union(*(spec.known_options() for spec in inner))

    def template(self, steps: Steps, num_states: Any, **more: Any) -> Any:
        """Return a part of the right shape for the data, with placeholder values."""
        options = {**more, **self.options}
        refuse_unknown(options, self.known_options(), self.family.__name__)
        return self.family.template(steps, num_states, **options)


class Part(Node, abc.ABC):
    """Something with K states, whose parameters are the fields that it declares with `jhmm.parameter`.

    Its M-step maximises `objective` by Newton's method, unless it has `update(statistics, rules)`, a closed form.
    """

    declared: ClassVar[dict[str, Declared]] = {}
    options: ClassVar[tuple[str, ...]] = ()  # the keywords of `template`, which `fit` passes on

    closed_form: ClassVar[Mapping[str, Allows]] = {}
    """The fields that `update` finds the best values of while others are held, and under which frozen entries and ties.

    If it lists none, `update` serves only where nothing of the part is frozen or tied.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        cls.declared = {field.name: field.metadata["declared"] for field in fields if "declared" in field.metadata}

    def __post_init__(self) -> None:
        values = {name: each.read(getattr(self, name), name) for name, each in self.declared.items()}
        self._store(values)

    def _store(self, values: dict[str, Numbers]) -> None:
        """Assign fields that have been read, if their axes agree."""
        sizes: dict[str, tuple[str, int]] = {}
        for name, value in values.items():
            declared = self.declared[name]
            alike = {other: each for other, each in values.items() if self.declared[other].axes == declared.axes}
            same_shape(**alike if declared.axes is not None else {})
            for axis, size in zip(declared.axes_of(value.ndim), value.shape, strict=False):
                first, expected = sizes.setdefault(axis, (name, size))
                if size != expected:
                    others = "" if first == name else f"{first} has shape {values[first].shape} and "
                    raise ValueError(
                        f"{others}{name} has shape {value.shape}, but must be "
                        f"{'square, ' * (first == name)}[{', '.join(declared.axes_of(value.ndim))}]; {axis} must agree."
                    )
            if declared.tied and vars(self).get("tied"):
                values[name] = require(value, value == value[:1], name, "but with tied=True every state has the same")
        flags = {"tied": bool(vars(self)["tied"])} if "tied" in vars(self) else {}
        self._assign(**{name: stored(value) for name, value in values.items()}, **flags)

    @classmethod
    def spec(cls, **options: Any) -> Spec:
        """Return the class with options, for `fit`: `Categorical.spec(num_symbols=4)`."""
        return Spec(cls, options)

    @classmethod
    def template(cls, steps: Steps, num_states: int, **options: Any) -> Self:
        """Return a part of the right shape for unchecked data, with placeholder values."""
        return cls.of_sizes({"K": num_states}, **options)

    @classmethod
    def of_sizes(cls, sizes: Mapping[str, int], **others: Any) -> Self:
        """Return a part with placeholder values, given the size of each axis and its other fields."""
        try:
            values = {name: each.placeholder(sizes) for name, each in cls.declared.items() if name not in others}
        except KeyError:
            raise ValueError(
                f"The data do not tell the shape of a {cls.__name__}; pass an instance to start from."
            ) from None
        return cls(**values, **others)

    def size_of(self, axis: str) -> int | None:
        """Return the size of a declared axis, if any field has it."""
        for name, declared in self.declared.items():
            shape = getattr(self, name).shape
            axes = declared.axes_of(len(shape))
            if axis in axes:
                return shape[axes.index(axis) - (len(axes) if declared.has_fixed_rank else 0)]
        return None

    @property
    def num_states(self) -> int:
        """The number of states, K."""
        if (size := self.size_of("K")) is None:
            raise ValueError(f"No field of {type(self).__name__} has an axis K, so it must define num_states.")
        return size

    @property
    def is_stacked(self) -> bool:
        """Whether its leaves hold several parts along a leading axis, as the result of a `vmap` does."""
        return any(
            field.value.ndim > len(field.declared.axes) for _, field in self.fields() if field.declared.axes is not None
        )

    def members(self) -> dict[str, "Part"]:
        """Return the parts inside it, by name."""
        return {name: value for name, value in vars(self).items() if isinstance(value, Part)}

    def with_members(self, members: Mapping[str, "Part"]) -> Self:
        """Return a copy with some members changed."""
        return self.replace_unchecked(**{name: member.as_field() for name, member in members.items()})

    def as_field(self) -> Tree:
        """Return what stands for it in the part that holds it."""
        return self

    def own_fields(self) -> dict[str, str]:
        """Return the path of each field that it declares and that is no member, by its name."""
        members = self.members()
        return {name: name for name in self.declared if name not in members and getattr(self, name) is not None}

    def walk(self, prefix: str = "") -> Iterator[tuple[str, "Part"]]:
        """Yield itself and every part inside it, by their dotted paths."""
        yield prefix, self
        for name, member in self.members().items():
            yield from member.walk(joined(prefix, name))

    def fields(self) -> Iterator[tuple[str, Field]]:
        """Yield every parameter by its dotted path, in the order of the constructor."""
        members, own = self.members(), self.own_fields()
        for name in dict.fromkeys([*self._defaults, *members]):
            if name in own:
                yield own[name], Field(self, name, self.declared[name], getattr(self, name))
            elif name in members:
                yield from ((joined(name, path), field) for path, field in members[name].fields())

    def with_fields(self, values: Mapping[str, Array]) -> Self:
        """Return a copy with valid values set by their dotted paths."""
        changed = {}
        for name, member in self.members().items():
            if own := {rest: value for path, value in values.items() if (rest := within(path, name)) is not None}:
                changed[name] = member.with_fields(own)
        own = {name: values[path] for name, path in self.own_fields().items() if path in values}
        return (self.with_members(changed) if changed else self).replace_unchecked(**own)

    def own_constraints(self, rules: Rules) -> dict[str, Constraint]:
        """Return the constraint of each of its own fields. A location moves in steps of the first scale."""
        scales = [getattr(self, name) for name, each in self.declared.items() if each.name == "scale"]
        found = {name: self.declared[name].kind.constraint(getattr(self, name)) for name in self.own_fields()}
        locations = [name for name in found if self.declared[name].name == "location" and scales]
        return found | {name: Real(found[name].current, scales[0]) for name in locations}

    def constraints(self, rules: Rules) -> dict[str, Constraint]:
        """Return every field's constraint, by its dotted path."""
        own = self.own_fields()
        return {own[name]: each for name, each in self.own_constraints(rules).items()} | {
            joined(name, path): constraint
            for name, member in self.members().items()
            for path, constraint in member.constraints(rules.of(name)).items()
        }

    def fixed_entries(self) -> dict[str, np.ndarray]:
        """Return, by path, the entries that are no parameters whatever the values, such as a reference's logit."""
        return {}

    def objective(self, statistics: Tree) -> Terms:
        """Return the expected log-likelihood under its parameters, up to a constant, of any such part's statistics."""
        raise ValueError(
            f"{type(self).__name__} has an M-step only for a part that is wholly free, as it does not define "
            "objective(self, statistics). Take whole steps with em_step or fit_em, which then keep the rows."
        )

    def problems(self, statistics: Tree) -> dict[str, Problem]:
        """Split the M-step by path. The statistics of a part that has members are a dict or a tuple of theirs."""
        if self.declared and self.own_fields():
            return {"": Problem(self, statistics)}
        by_member = by_name(statistics) if self.members() else {}
        return {
            joined(name, path): problem
            for name, member in self.members().items()
            for path, problem in member.problems(by_member[name]).items()
        }

    def permute(self, order: Array) -> Any:
        """Return the part whose state k is this one's state `order[k]`."""

        def permuted(name: str) -> Array:
            value, axes = getattr(self, name), self.declared[name].axes or ()
            places = [place for place, axis in enumerate(axes) if axis == "K"]
            return functools.reduce(lambda values, place: values[(np.s_[:],) * place + (order,)], places, value)

        members = {name: member.permute(order) for name, member in self.members().items()}
        return self.with_members(members).replace_unchecked(**{name: permuted(name) for name in self.own_fields()})

    def check(self, steps: Steps, place: Place) -> None:
        """Refuse data that it cannot take. Whether they pass may depend on its shapes, not its values."""
        for member in self.members().values():
            member.check(steps, place)

    def named_after(self, steps: Steps) -> Self:
        """Return the part that remembers the names of the columns that it reads."""
        return self.with_members({name: member.named_after(steps) for name, member in self.members().items()})


def by_name(container: Tree) -> dict[str, Tree]:
    """Return the entries of a dict, or of a tuple by their places, with strings for keys."""
    return {
        str(key): value
        for key, value in (container.items() if isinstance(container, Mapping) else enumerate(container))
    }


def under_path(prefix: str, items: Mapping[str, T]) -> dict[str, T]:
    """Return a member's items by their paths in the part that holds it."""
    return {joined(prefix, path): item for path, item in items.items()}


def like(container: Tree, entries: Mapping[str, Tree]) -> Tree:
    """Undo `by_name`."""
    if isinstance(container, dict):
        return {key: entries[str(key)] for key in container}
    return tuple(entries[str(i)] for i in range(len(container)))
