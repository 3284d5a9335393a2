"""The interface that models, transitions and emissions share."""

import abc
import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

from jhmm.data.arrays import Place
from jhmm.data.containers import Steps
from jhmm.engine import compiled, is_outermost
from jhmm.parameters.constraints import Constraint
from jhmm.struct import Struct, static


class Rules(Struct):
    """What an M-step must respect."""

    prior: Any = None
    frozen: frozenset[str] = static(default=frozenset())  # trainable fields, such as "emission.means"

    def of(self, name: str) -> "Rules":
        """Return the rules for the member `name`."""
        frozen = frozenset(path.removeprefix(f"{name}.") for path in self.frozen if path.startswith(f"{name}."))
        return Rules(None if self.prior is None else self.prior[name], frozen)


@dataclasses.dataclass(frozen=True)
class Spec:
    """A class of parts with options, from `Family.spec(...)`."""

    family: Any
    options: Mapping[str, Any]

    def known_options(self) -> set[str]:
        """Return the names of the options that it takes, with those of any families inside it."""
        parameters = list(inspect.signature(self.family.template).parameters.values())[2:]
        own = {parameter.name for parameter in parameters if parameter.kind is not parameter.VAR_KEYWORD}
        inner = [spec for spec in jax.tree.leaves(dict(self.options)) if isinstance(spec, Spec)]
        return own.union(*(spec.known_options() for spec in inner))

    def template(self, steps: Steps, num_states: Any, **more: Any) -> Any:
        """Return a part of the right shape for the data, with placeholder values."""
        options, known = {**more, **self.options}, self.known_options()
        if unknown := sorted(options.keys() - known):
            raise ValueError(f"{self.family.__name__} has no option {unknown[0]!r}; its options are {sorted(known)}.")
        return self.family.template(steps, num_states, **options)


class Part(Struct, abc.ABC):
    """Something with K states and parameters to learn."""

    emits: ClassVar[bool] = False

    @property
    @abc.abstractmethod
    def num_states(self) -> int:
        """K."""

    @abc.abstractmethod
    def constraints(self) -> dict[str, Constraint]:
        """Return each trainable field's constraint, by its dotted path."""

    @abc.abstractmethod
    def update(self, statistics: Any, rules: Rules) -> Self:
        """Take the M-step, from statistics gathered under these very parameters.

        The caller puts frozen fields back. They matter here only where another field's optimum depends on them.
        """

    @classmethod
    def spec(cls, **options: Any) -> Spec:
        """Return the class with options, for `fit`: `Categorical.spec(num_symbols=4)`."""
        return Spec(cls, options)

    def permute(self, order: Array) -> Any:
        """Return the part whose state k is this one's state `order[k]`."""
        raise ValueError(f"The states of a {type(self).__name__} have no one order to change.")

    def check(self, steps: Steps, place: Place) -> None:
        """Refuse data that it cannot take. Whether they pass may depend on its shapes, not its values."""

    def named_after(self, steps: Steps) -> Self:
        """Return the part that remembers the names of the columns that it reads."""
        return self

    @property
    def takes_pseudo_counts(self) -> bool:
        """Whether a bare number is a prior for it."""
        return False

    def read_prior(self, prior: Any, name: str) -> Any:
        """Check a user's prior for this part, and return what `update` and `log_prior` take."""
        raise ValueError(f"{name} is given, but {type(self).__name__} takes no prior.")

    def log_prior(self, prior: Any) -> Array:
        """Return the log density of a prior, up to a constant."""
        return jnp.zeros(())

    def with_fields(self, values: Mapping[str, Any]) -> Self:
        """Return a copy with valid values set by their dotted paths."""
        return self.replace_unchecked(**values)

    def free_shapes(self) -> dict[str, tuple[int, ...]]:
        """Return the shape of each trainable field's unconstrained numbers, by its path. It computes nothing."""
        leaves, structure = jax.tree.flatten(self)
        return _free_shapes(
            structure, *(jax.ShapeDtypeStruct(np.shape(leaf), jax.typeof(leaf).dtype) for leaf in leaves)
        )

    def values_of(self, paths: frozenset[str]) -> dict[str, Array]:
        """Return some trainable fields, as `with_fields` takes them."""
        return {path: each.current for path, each in self.constraints().items() if path in paths} if paths else {}

    def as_field(self) -> Any:
        """Return what stands for it in the part that holds it."""
        return self

    def read_frozen(self, freeze: Any) -> frozenset[str]:
        """Return the trainable fields that the names in `freeze` cover."""
        frozen: set[str] = set()
        for name in (freeze,) if isinstance(freeze, str) else freeze or ():
            paths = self.free_shapes()
            prefix = f"{name}.".replace(".parts.", ".")  # a channel may be named with or without its dict
            covered = [path for path in paths if f"{path}.".startswith(prefix)]
            if not covered and name not in vars(self):
                choices = sorted({*paths, *(path.partition(".")[0] for path in paths)})
                raise ValueError(f"freeze names {name!r}, which is no field; choose from {choices}.")
            frozen.update(covered)
        return frozenset(frozen)


@functools.lru_cache(256)
def _free_shapes(structure: PyTreeDef, *leaves: jax.ShapeDtypeStruct) -> dict[str, tuple[int, ...]]:
    found: dict[str, tuple[int, ...]] = {}

    def note(part: Part) -> None:
        found.update({path: each.shape() for path, each in part.constraints().items()})

    jax.eval_shape(compiled(note), jax.tree.unflatten(structure, leaves))
    return found


@functools.partial(compiled, runs=1)
def _listed_constraints(part: Part) -> list[Constraint]:
    return list(part.constraints().values())


def constraints_of(part: Part) -> dict[str, Constraint]:
    """Return `part.constraints()` from one program, where the method would compile each of its operations."""
    if not is_outermost():
        return part.constraints()
    return dict(zip(part.free_shapes(), jax.device_get(_listed_constraints(part)), strict=True))
