"""The interface that models, transitions and emissions share."""

import abc
from collections.abc import Mapping
from typing import Any, Self

import jax.numpy as jnp
from jax import Array

from jhmm.parameters.constraints import Constraint
from jhmm.struct import Struct, static


class Rules(Struct):
    """What an M-step must respect."""

    prior: Any = None
    frozen: frozenset[str] = static(default=frozenset())  # trainable fields, such as "emission.means"

    def of(self, name: str) -> "Rules":
        """Return the rules for the part in the field `name`."""
        frozen = frozenset(path.removeprefix(f"{name}.") for path in self.frozen if path.startswith(f"{name}."))
        return Rules(None if self.prior is None else self.prior[name], frozen)


class Part(Struct, abc.ABC):
    """Something with K states and parameters to learn."""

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

    @abc.abstractmethod
    def permute(self, order: Array) -> "Part":
        """Return the part whose state k is this one's state `order[k]`."""

    def read_prior(self, prior: Any, name: str) -> Any:
        """Check a user's prior for this part, and return what `update` and `log_prior` take."""
        raise ValueError(f"{name} is given, but {type(self).__name__} takes no prior.")

    def log_prior(self, prior: Any) -> Array:
        """Return the log density of a prior, up to a constant."""
        return jnp.zeros(())

    def with_fields(self, values: Mapping[str, Any]) -> Self:
        """Return a copy with valid values set by their dotted paths."""
        part = self
        for path, value in values.items():
            name, _, rest = path.partition(".")
            part = part.replace_unchecked(**{name: getattr(part, name).with_fields({rest: value}) if rest else value})
        return part

    def read_frozen(self, freeze: Any) -> frozenset[str]:
        """Return the trainable fields that the names in `freeze` cover."""
        paths = list(self.constraints())
        groups = [name for name, value in vars(self).items() if isinstance(value, Struct)]
        frozen: set[str] = set()
        for name in (freeze,) if isinstance(freeze, str) else freeze or ():
            covered = [path for path in paths if path == name or path.startswith(f"{name}.")]
            if not covered and name not in vars(self):
                raise ValueError(f"freeze names {name!r}, which is no field; choose from {sorted(paths + groups)}.")
            frozen.update(covered)
        return frozenset(frozen)
