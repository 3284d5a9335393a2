"""The immutable pytree that models, data and results are made of."""

import dataclasses
import operator
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeAlias, dataclass_transform

import jax
import numpy as np

Tree: TypeAlias = Any
"""A pytree of arrays whose structure is the caller's own."""


def static(**options: Any) -> Any:
    """Declare a hashable field that belongs to the pytree's structure, not to its leaves."""
    return dataclasses.field(metadata={"static": True}, **options)


def _getter(names: list[str]) -> Callable[[Any], tuple[Any, ...]]:
    """Return a quick way to read some fields of a node, as every call flattens several."""
    if len(names) > 1:
        return operator.attrgetter(*names)
    return (lambda node: (getattr(node, names[0]),)) if names else lambda node: ()


class Node:
    """A frozen dataclass that is a pytree. Subclassing is all it takes."""

    _defaults: ClassVar[dict[str, object]]  # of every field

    if TYPE_CHECKING:  # a constructor converts what it is given, such as a list to an array

        def __init__(self, *values: Any, **fields: Any) -> None: ...

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False, repr=False)(cls)
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        cls._defaults = {field.name: field.default for field in fields}
        fixed = [field.name for field in fields if field.metadata.get("static")]
        traced = [field.name for field in fields if field.name not in fixed]
        children_of, structure_of = _getter(traced), _getter(fixed)
        names = fixed + traced

        def flatten(node: Node) -> tuple[Iterable[Any], tuple[Any, ...]]:
            return children_of(node), structure_of(node)

        def flatten_with_keys(node: Node) -> tuple[Iterable[Any], tuple[Any, ...]]:
            children, structure = flatten(node)
            return list(zip(map(jax.tree_util.GetAttrKey, traced), children, strict=True)), structure

        def unflatten(structure: tuple[Any, ...], children: Iterable[Any]) -> Node:
            # JAX passes placeholders and batched leaves, which a constructor would refuse.
            node = object.__new__(cls)
            node.__dict__.update(zip(names, (*structure, *children), strict=True))
            return node

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)

    def _assign(self, **fields: Any) -> None:
        vars(self).update(fields)

    @classmethod
    def unchecked(cls, **fields: Any) -> Self:
        """Return an instance of values that are valid by construction."""
        node = object.__new__(cls)
        node.__dict__.update({name: fields.get(name, default) for name, default in cls._defaults.items()})
        return node

    def replace(self, **fields: Any) -> Self:
        """Return a copy with some fields changed, checked as the constructor checks them."""
        if unknown := fields.keys() - vars(self).keys():
            raise ValueError(f"{type(self).__name__} has no field {min(unknown)!r}; it has {list(vars(self))}.")
        return type(self)(**(vars(self) | fields))

    def replace_unchecked(self, **fields: Any) -> Self:
        """Return a copy with some fields changed, for values that are valid by construction."""
        return self.unchecked(**(vars(self) | fields))

    def __repr__(self) -> str:
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        shown = [field.name for field in fields if getattr(self, field.name) is not field.default]
        return describe(type(self).__name__, {name: getattr(self, name) for name in shown})


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static, dataclasses.field))
class Struct(Node):
    """A `Node` whose constructor takes its fields as they are, which type checkers can then hold callers to."""


def describe(title: str, fields: dict[str, Any]) -> str:
    """Lay out `title(name=value, ...)` with one field a line and arrays abridged."""
    lines = []
    for name, value in fields.items():
        if type(value) is np.ndarray or (isinstance(value, jax.Array) and not isinstance(value, jax.core.Tracer)):
            text = np.array2string(np.asarray(value), precision=4, separator=", ", threshold=100)
            text = text.replace("\n", "\n" + " " * (len(name) + 1))
        else:
            text = repr(value)
        lines.append(f"\n{name}={text},".replace("\n", "\n    "))
    return f"{title}({''.join(lines)}\n)" if lines else f"{title}()"
