"""The types that a file may hold, and their names in it."""

import importlib
import inspect
from collections.abc import Iterator
from typing import TypeVar

from jhmm.analysis.classification import Classifier
from jhmm.learning.outcome import Fit
from jhmm.learning.selection import Selection
from jhmm.parameters.part import Part
from jhmm.priors import Conjugate
from jhmm.struct import Struct
from jhmm.transitions.stationary import Stationary

_KINDS = (Part, Conjugate, Stationary, Fit, Selection, Classifier)
_PACKAGES = ("tagging", "phylo")  # all of whose types count, and which may not have been imported yet
_USER = "user."

_user_types: dict[str, type[Struct]] = {}
_user_names: dict[type, str] = {}

S = TypeVar("S", bound=type[Struct])


def register_type(cls: S, name: str | None = None) -> S:
    """Let `save` and `load` handle a class of your own, such as a `Density`. It also serves as a decorator.

    Args:
        name: What files call it; by default the class's name. Register it under that name before loading.
    """
    if not isinstance(cls, type) or not issubclass(cls, Struct):
        raise ValueError(f"cls is {cls!r}, but must be a subclass of one of jhmm's types, such as emissions.Density.")
    full = f"{_USER}{cls.__name__ if name is None else name}"
    holder = _user_types.get(full, cls)
    # A notebook may define the same class again.
    if (holder.__module__, holder.__qualname__) != (cls.__module__, cls.__qualname__):
        raise ValueError(
            f"The name {full.removeprefix(_USER)!r} belongs to {holder.__module__}.{holder.__qualname__}; "
            "choose another with name=."
        )
    _user_types[full], _user_names[cls] = cls, full
    return cls


def _own_name(cls: type) -> str | None:
    """Return the name of one of jhmm's types, such as "emissions.Poisson". It does not depend on the class's file."""
    root, package, *_ = f"{cls.__module__}.".split(".")
    if root != "jhmm" or inspect.isabstract(cls) or not (issubclass(cls, _KINDS) or package in _PACKAGES):
        return None
    return f"{package}.{cls.__name__}"


def _descendants(cls: type[Struct]) -> Iterator[type[Struct]]:
    for child in cls.__subclasses__():
        yield child
        yield from _descendants(child)


def name_of(cls: type) -> str:
    """Return a registered type's name."""
    if (name := _user_names.get(cls) or _own_name(cls)) is not None:
        return name
    if cls.__module__.startswith("jhmm."):
        raise ValueError(f"a {cls.__name__} is no model, fit, classifier or tagger; keep arrays with np.savez.")
    raise ValueError(f"its type {cls.__name__} is not registered; call jhmm.register_type({cls.__name__}) first.")


def type_named(name: str) -> type[Struct]:
    """Return the registered type of a name."""
    if name.startswith(_USER):
        if name not in _user_types:
            raise ValueError(
                f"it holds the type {name.removeprefix(_USER)!r}, which is not registered; define that class and "
                "call jhmm.register_type on it first."
            )
        return _user_types[name]
    if (package := name.partition(".")[0]) in _PACKAGES:
        importlib.import_module(f"jhmm.{package}")
    for cls in _descendants(Struct):
        if _own_name(cls) == name:
            return cls
    raise ValueError(f"it holds the type {name!r}, which this version of jhmm does not have.")
