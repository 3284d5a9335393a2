"""The data as each family sees them, whatever form they came in."""

from collections.abc import Callable
from typing import Any

from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission, one_array
from jhmm.emissions.independent import Channels, naming, split_channels
from jhmm.emissions.wrapper import Wrapper
from jhmm.parameters.composite import by_name, like


def each_channel(function: Callable[[Any, Steps], Any], emission: Channels, steps: Steps) -> Any:
    """Return `function(part, its steps)` for each channel, as a dict or a tuple."""
    results = {}
    for name, own in split_channels(steps, emission.parts).items():
        with naming(name):
            results[name] = function(by_name(emission.parts)[name], own)
    return like(emission.parts, results)


def each_family(function: Callable[[Emission, Steps], Any], emission: Emission, steps: Steps) -> Any:
    """Return `function(family, its steps)` for each family that reads one array, in the form of a sample."""
    inner = emission
    while isinstance(inner, Wrapper):
        inner = inner.inner
    if isinstance(inner, Channels):
        return each_channel(lambda part, own: each_family(function, part, own), inner, steps)
    return function(emission, steps)


def values_of(family: Emission, steps: Steps) -> Any:
    """Return one family's observations, with named columns in its own order."""
    return one_array(steps, type(family), family.feature_names)
