"""Find the fields and the entries that a user names, as in `"emission.means[0]"`."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from jhmm.parameters.part import Field, Part, did_you_mean
from jhmm.parameters.rules import joined, within

Fields = dict[str, Field]

_SLICE = re.compile(r"(-?\d*):(-?\d*)(?::(-?\d*))?")
_ITEM = re.compile(r"\s*(\[[^\[\]]*\]|[^,\[\]]+?)\s*(?:,|$)")


def _read_item(item: str) -> object:
    if item.startswith("["):
        return [int(number) for number in item[1:-1].split(",")]
    if found := _SLICE.fullmatch(item.replace(" ", "")):
        return slice(*(int(bound) if bound else None for bound in found.groups()))
    return ... if item == "..." else int(item)


def fields_named(model: Part, fields: Fields, name: str, argument: str) -> list[str]:
    """Return the fields at or below a path. A channel may be named with or without its dict."""
    prefix = f"{name}.".replace(".parts.", ".")[:-1]
    paths = [path for path in fields if within(path, prefix) is not None]
    if not name or not (paths or prefix in {*vars(model), *dict(model.walk()), *fixed_entries(model)}):
        choices = sorted({*fields, *(path.partition(".")[0] for path in fields)})
        nearest = did_you_mean(name, choices)
        advice = "it takes keys among" if argument == "prior" else "choose from"
        raise ValueError(f"{argument} names {name!r}, which is no field; {advice} {choices}.{nearest}")
    return paths


def entries_named(model: Part, fields: Fields, name: str, argument: str) -> Iterator[tuple[str, np.ndarray]]:
    """Yield each field that a name covers, with the flat places of the entries named, in the shape of the index."""
    whole = name in fields or not name.endswith("]")
    path, _, index = (name, "", "") if whole else name.partition("[")
    paths = fields_named(model, fields, path.strip(), argument)
    if not whole and len(paths) != 1:
        raise ValueError(f"{argument} names {name!r}, but an index goes on one field, such as one of {paths}.")
    for path in paths:
        shape = fields[path].value.shape
        try:
            if _ITEM.sub("", index[:-1]) or (not whole and not index[:-1].strip()):
                raise ValueError("it is not made of numbers, slices and lists")
            items: Any = tuple(map(_read_item, _ITEM.findall(index[:-1])))
            places = np.asarray(np.arange(np.prod(shape, dtype=int)).reshape(shape)[items])
            if not places.size:
                raise ValueError("it selects nothing")
        except (ValueError, IndexError) as error:
            raise ValueError(
                f"{argument} names {name!r}, but that is no index into the shape {shape}: {error}."
            ) from None
        yield path, places


def fixed_entries(model: Part) -> dict[str, np.ndarray]:
    """Return, by path, the entries that the structure sets."""
    found: dict[str, np.ndarray] = {}
    for prefix, part in model.walk():
        for path, fixed in part.fixed_entries().items():
            found[joined(prefix, path)] = fixed | found.get(joined(prefix, path), False)
    return found
