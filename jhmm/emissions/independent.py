"""Several channels a step, each with a family of its own."""

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from jhmm.data.arrays import Columns, Place
from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission
from jhmm.emissions.predictive import components_of
from jhmm.emissions.tails import tails_of
from jhmm.parameters.checks import same_states
from jhmm.parameters.composite import Group
from jhmm.parameters.part import Spec, by_name, like
from jhmm.struct import Tree, static

FEWEST_MAPPED = 4  # like channels, from which one mapped copy of their code is quicker than a copy for each


def as_spec(family: object) -> Spec:
    """Return a family, in any form that `fit` takes other than an instance, as a `Spec`."""
    if isinstance(family, Spec):
        return family
    if isinstance(family, Mapping) and family:
        return Independent.spec(family)
    if isinstance(family, type) and issubclass(family, Emission):
        return family.spec()
    raise ValueError(
        f"family is {family!r}, but must be a class from jhmm.emissions such as Poisson, a Family.spec(...), or a "
        "dict of those. An instance to start from must be the whole family."
    )


def require_emission(value: object, name: str) -> Emission:
    """Refuse what is not an instance of a family."""
    if not isinstance(value, Emission):
        raise ValueError(f"{name} is {value!r}, but must be an instance such as emissions.Poisson([1, 5]).")
    return value


@contextlib.contextmanager
def naming(channel: str) -> Iterator[None]:
    """Say in an error which channel it came from."""
    try:
        yield
    except ValueError as error:
        raise ValueError(f"In channel {channel!r}: {error}") from None


def split_channels(steps: Steps, parts: Tree) -> dict[str, Steps]:
    """Return the steps as each part sees them."""
    x, names = steps.observations, by_name(parts)
    if isinstance(x, Columns) and isinstance(parts, dict):
        values = {name: x.column(name, "data") for name in names}
    elif isinstance(x, dict | tuple) and by_name(x).keys() == names.keys():
        values = by_name(x)
    else:
        found = f"has the channels {list(by_name(x))}" if isinstance(x, dict | tuple) else "is one array"
        form = "a dict or a table" if isinstance(parts, dict) else "a tuple"
        raise ValueError(f"data {found}, but must be {form} with the channels {list(names)}.")
    lags = dict.fromkeys(names) if steps.lags is None else by_name(steps.lags)
    return {name: Steps(values[name], None, steps.covariates, lags[name]) for name in names}


class Channels(Group, Emission):
    """A dict or tuple of emissions, each with states of its own. Every argument and result is one such a channel."""

    options = ("families",)

    def _each(self, function: Callable[..., Tree], *arguments: Tree) -> Tree:
        """Return `function(part, its entry of each argument)` for all parts."""
        results = {}
        for name, part in by_name(self.parts).items():
            with naming(name):
                results[name] = function(part, *(by_name(argument)[name] for argument in arguments))
        return like(self.parts, results)

    def _shared(self, value: Tree) -> Tree:
        """Return states or their weights as one entry a channel."""
        return value

    def _keys(self, key: Array) -> dict[str, Array]:
        return dict(zip(sorted(by_name(self.parts)), jax.random.split(key, len(self.parts)), strict=True))

    def _any(self, flags: Tree) -> Array:
        return functools.reduce(jnp.logical_or, by_name(flags).values())

    @classmethod
    def template(cls, steps: Steps, num_states: Tree, families: Tree = None, **options: Any) -> Self:
        parts = {}
        for name, channel in split_channels(steps, families).items():
            family, size = (
                by_name(families)[name],
                num_states if isinstance(num_states, int) else by_name(num_states)[name],
            )
            with naming(name):
                parts[name] = family.template(
                    channel, size, **{k: options[k] for k in options.keys() & family.known_options()}
                )
        return cls(like(families, parts))

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        return tuple(map(str, self.parts)) if isinstance(self.parts, dict) else None

    def encode(self, x: Tree, place: Place | None) -> Tree:
        channels = split_channels(Steps(x), self.parts)
        encoded = self._each(lambda part, own: part.encode(own.observations, place), channels)
        if any(own is not channels[name].observations for name, own in by_name(encoded).items()):
            return encoded
        return super().encode(x, place) if isinstance(x, Columns) else x

    def decode(self, draws: Tree) -> Tree:
        return self._each(lambda part, own: part.decode(own), draws)

    def read(self, steps: Steps) -> Tree:
        return self._each(lambda part, own: part.read(own), split_channels(steps, self.parts))

    def check(self, steps: Steps, place: Place) -> None:
        self._each(lambda part, own: part.check(own, place), split_channels(steps, self.parts))

    def named_after(self, steps: Steps) -> Self:
        return self.replace_unchecked(
            parts=self._each(lambda part, own: part.named_after(own), split_channels(steps, self.parts))
        )

    def invalid(self, x: Tree) -> Array:
        return self._any(self._each(lambda part, own: part.invalid(own), x))

    def observed(self, x: Tree) -> Array:
        return self._any(self._each(lambda part, own: part.observed(own), x))

    def log_density(self, x: Tree) -> Tree:
        return self._each(lambda part, own: part.log_density(own), x)

    def statistics(self, x: Tree, weights: Tree) -> Tree:
        return self._each(lambda part, *own: part.statistics(*own), x, self._shared(weights))

    def start(self, key: Array, x: Tree, weights: Tree) -> Self:
        parts = self._each(lambda part, *own: part.start(*own), self._keys(key), x, self._shared(weights))
        return self.replace_unchecked(parts=parts)

    def sample(self, key: Array, states: Tree, covariates: Tree = None) -> Tree:
        return self._each(lambda part, *own: part.sample(*own, covariates), self._keys(key), self._shared(states))

    def at_step(self, covariates: Tree) -> Tree:
        return self._each(lambda part: components_of(part, covariates))

    def coordinates(self, key: Array, x: Tree) -> Array:
        positions = self._each(lambda part, *own: part.coordinates(*own), self._keys(key), x)
        return jnp.concatenate(jax.tree.leaves(positions), 1)

    def tails(self, x: Tree) -> Tree:
        return self._each(tails_of, x)


class Independent(Channels):
    """Several channels at each step, each with its own family. They are independent given the state.

    The data are a dict with the same keys as `parts`, or a table with those columns. Each channel may have its own
    gaps. In `fit`, pass a dict of families.

    Args:
        parts: A dict with a family of K states for each channel.
        leading: The channel by whose mean `fit` orders the states. By default it is the first.

    >>> import jhmm
    >>> both = jhmm.emissions.Independent({"n": jhmm.emissions.Poisson([1, 2]), "on": jhmm.emissions.Bernoulli([0, 1])})
    >>> both.log_prob({"n": [0, 0], "on": [1, float("nan")]}).tolist()
    [[-inf, -2.0], [-1.0, -2.0]]
    """

    leading: str | None = static(default=None)

    def __init__(self, parts: Mapping[str, Emission], leading: str | None = None) -> None:
        if not isinstance(parts, Mapping) or not parts:
            raise ValueError(f"parts is {parts!r}, but must be a dict of emissions.")
        same_states(
            **{str(name): require_emission(part, f"parts[{name!r}]").num_states for name, part in parts.items()}
        )
        self._assign(parts=dict(parts), leading=leading if leading in parts else next(iter(parts)))

    @classmethod
    def spec(cls, families: Mapping[str, object], **options: object) -> Spec:  # type: ignore[override]
        """Return the family for `fit`, from a dict of families. Options go to the channels that take them."""
        return Spec(cls, {"families": {name: as_spec(family) for name, family in families.items()}, **options})

    @property
    def num_states(self) -> int:
        return self.parts[self.leading].num_states

    def as_field(self) -> Self:
        return self

    def _shared(self, value: Tree) -> Tree:
        return dict.fromkeys(self.parts, value)

    def _by_group(self, function: Callable[[Emission, Tree], Tree], x: Tree) -> Iterator[tuple[list[str], Tree]]:
        """Yield the names of channels that are alike, with `function(part, its rows)` for them along a new axis."""
        groups: dict[Hashable, list[str]] = {}
        for name, part in self.parts.items():
            leaves, structure = jax.tree.flatten((part, x[name]))
            groups.setdefault((structure, *map(jax.typeof, leaves)), []).append(name)
        for alike in groups.values():
            for names in [alike] if len(alike) >= FEWEST_MAPPED else [[name] for name in alike]:
                pairs = [(self.parts[name], x[name]) for name in names]
                with naming(names[0]):
                    if len(names) == 1:
                        found = jax.tree.map(lambda leaf: leaf[None], function(*pairs[0]))
                    else:
                        found = jax.vmap(function)(*jax.tree.map(lambda *leaves: jnp.stack(leaves), *pairs))
                yield names, found

    def invalid(self, x: Tree) -> Array:
        groups = self._by_group(lambda part, own: part.invalid(own), x)
        return functools.reduce(jnp.logical_or, (flags.any(0) for _, flags in groups))

    def log_density(self, x: Tree) -> Array:
        groups = self._by_group(lambda part, own: part.log_density(own).T, x)
        return functools.reduce(jnp.add, (scores.sum(0) for _, scores in groups)).T

    def statistics(self, x: Tree, weights: Array) -> dict[str, Tree]:
        return {
            name: jax.tree.map(operator.itemgetter(place), found)
            for names, found in self._by_group(lambda part, own: part.statistics(own, weights), x)
            for place, name in enumerate(names)
        }

    def mean(self) -> dict[str, Tree]:
        return self._each(lambda part: part.mean())

    def levels(self, x: Tree) -> Array:
        levels = self._each(lambda part, own: part.levels(own), x)
        return jnp.concatenate([levels.pop(self.leading), *jax.tree.leaves(levels)], 1)
