"""The data as each family sees them, whatever form they came in."""

from collections.abc import Callable

from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission, one_array
from jhmm.emissions.independent import Channels, naming, split_channels
from jhmm.emissions.wrapper import Wrapper
from jhmm.parameters.part import by_name, like
from jhmm.parameters.rules import joined
from jhmm.struct import Tree


def each_channel(function: Callable[[Tree, Tree], Tree], emission: Channels, steps: Steps | None) -> Tree:
    """Return `function(part, its steps)` for each channel, as a dict or a tuple."""
    results = {}
    channels = dict.fromkeys(by_name(emission.parts)) if steps is None else split_channels(steps, emission.parts)
    for name, own in channels.items():
        with naming(name):
            results[name] = function(by_name(emission.parts)[name], own)
    return like(emission.parts, results)


def innermost(emission: Emission) -> Emission:
    """Return what lies inside any wrappers."""
    return innermost(emission.inner) if isinstance(emission, Wrapper) else emission


def each_family(function: Callable[[Emission, Tree], Tree], emission: Emission, steps: Steps | None) -> Tree:
    """Return `function(family, its steps)` for each family that reads one array, in the form of a sample."""
    if isinstance(inner := innermost(emission), Channels):
        return each_channel(lambda part, own: each_family(function, part, own), inner, steps)
    return function(emission, steps)


def map_families(function: Callable[[Emission, Steps], Emission], emission: Emission, steps: Steps) -> Emission:
    """Return the emission with `function(family, its steps)` in place of each innermost family."""
    if isinstance(emission, Wrapper):
        return emission.with_members({emission.wrapped: map_families(function, emission.inner, steps)})
    if isinstance(emission, Channels):
        parts = each_channel(lambda part, own: map_families(function, part, own), emission, steps)
        return emission.replace_unchecked(parts=parts)
    return function(emission, steps)


def rows_by_path(emission: Emission, x: Tree, prefix: str = "") -> dict[str, Tree]:
    """Return what each innermost family reads, by its path, given what the whole emission reads."""
    if isinstance(emission, Wrapper):
        return rows_by_path(emission.inner, emission.inner_rows(x), joined(prefix, emission.wrapped))
    if not isinstance(emission, Channels):
        return {prefix: x}
    each = (
        rows_by_path(part, by_name(x)[name], joined(prefix, name)) for name, part in by_name(emission.parts).items()
    )
    return {path: rows for found in each for path, rows in found.items()}


def values_of(family: Emission, steps: Steps) -> Tree:
    """Return one family's observations, with named columns in its own order."""
    return one_array(steps, type(family), family.feature_names)
