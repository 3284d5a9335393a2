"""The interface of an emission family."""

import abc
import dataclasses
import inspect
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.data.arrays import Columns, Place, keep_columns, refuse
from jhmm.data.containers import Steps
from jhmm.data.reading import read
from jhmm.data.table import cast
from jhmm.numerics import in_working_precision, is_traced, namespace
from jhmm.parameters.part import Part, Rules


@dataclasses.dataclass(frozen=True)
class Spec:
    """A family with options, from `Family.spec(...)`."""

    family: type["Emission"]
    options: tuple[tuple[str, Any], ...] = ()

    def template(self, steps: Steps, num_states: int, **more: Any) -> "Emission":
        """Return an emission of the right shape for the data, with placeholder values."""
        options = dict(self.options) | more
        known = list(inspect.signature(self.family.template).parameters)[2:]
        if unknown := sorted(options.keys() - set(known)):
            raise ValueError(f"{self.family.__name__} has no option {unknown[0]!r}; its options are {known}.")
        return self.family.template(_values(steps, self.family), num_states, **options)


def _values(steps: Steps, family: type, names: tuple[str, ...] | None = None) -> Any:
    """Return the observations as one array, with named columns in the order of `names`."""
    x = steps.observations
    if isinstance(x, Columns):
        return x.select(names or x.names, "data")
    if isinstance(x, dict | tuple):
        raise ValueError(
            f"data is a {type(x).__name__} of channels, but {family.__name__} takes one array. "
            "For many sequences, pass a list."
        )
    return x


class Emission(Part):
    """The distribution of an observation in each state.

    Below, `x` is n independent steps, [n, *event_shape], with NaN where a value is missing.
    """

    takes_pseudo_counts: ClassVar[bool] = False

    @property
    def event_shape(self) -> tuple[int, ...]:
        """The shape of one observation."""
        return ()

    @property
    def columns(self) -> tuple[str, ...] | None:
        """The names of the columns that it reads, for a family with the field `features`."""
        return vars(self).get("features")

    @abc.abstractmethod
    def log_density(self, x: Array) -> Array:
        """Return log p(x | state), [n, K], with missing values marginalised out before they meet any arithmetic."""

    @abc.abstractmethod
    def statistics(self, x: Array, weights: Array) -> Any:
        """Return what `update` needs, summed over rows with weights [n, K]. The statistics of two calls add."""

    @abc.abstractmethod
    def sample(self, key: Array, states: Array) -> Array:
        """Draw one observation for each of the states [n]."""

    @abc.abstractmethod
    def mean(self) -> Array:
        """Return the expected observation in each state, [K, *event_shape]."""

    @classmethod
    @abc.abstractmethod
    def template(cls, x: Any, num_states: int) -> Self:
        """Return an emission of the right shape for unchecked data. Further arguments are the family's options."""

    @abc.abstractmethod
    def start(self, x: Array, weights: Array) -> Self:
        """Return values for EM to start from, given a rough assignment [n, K]. They must rule nothing out."""

    def coordinates(self, key: Array, x: Array) -> Array:
        """Return positions [n, F] in which rows that look alike lie close, for clustering."""
        return x.reshape(len(x), -1)

    def violations(self, x: Any) -> dict[str, Any]:
        """Return, for each way to leave the support, where NumPy or JAX values do so."""
        return {}

    def collapsed(self, statistics: Any, rules: Rules, x: Array | None) -> Array:
        """Return whether a state has shrunk onto repeated values. `x` holds some of the data, if any are at hand."""
        return jnp.array(False)

    def restate(self, statistics: Any, other: Any) -> Any:
        """Return statistics as `other` would have gathered them, where they are taken about the parameters."""
        return statistics

    def permute(self, order: Array) -> Self:
        return jax.tree.map(lambda values: values[order], self)

    @classmethod
    def spec(cls, **options: Any) -> Spec:
        """Return the family with options, for `fit`: `Categorical.spec(num_symbols=4)`."""
        return Spec(cls, tuple(options.items()))

    def named_after(self, steps: Steps) -> Self:
        """Return an emission that remembers the names of the data's columns, if it has several features."""
        if isinstance(steps.observations, Columns) and vars(self).get("features", ()) is None:
            return self.replace_unchecked(features=steps.observations.names)
        return self

    def read(self, steps: Steps) -> Any:
        """Return the `x` that the other methods take."""
        x, event = _values(steps, type(self), self.columns), self.event_shape
        if x.shape[1:] == event or len(x) == 0 or {x.shape[1:], event} == {(), (1,)}:
            return x.reshape(len(x), *event)
        hint = ""
        if x.shape[2:] == event or x.shape[2:] == (1,):
            hint = " If the first axis counts sequences, pass jhmm.batch(data)."
        if x.ndim == 2 and x.shape[:1] == (event or (1,)):
            hint = " It looks transposed: time goes first." + hint
        elif x.ndim == 2 and not event:
            hint += " For several features a step, use a vector family such as DiagonalGaussian."
        expected = f"[T, {event[0]}], with {event[0]} features" if event else "[T], with one feature"
        raise ValueError(f"data has shape {x.shape}, but this {type(self).__name__} takes {expected}.{hint}")

    def check(self, steps: Steps, place: Place) -> None:
        """Refuse data of the wrong shape, and concrete values outside the support."""
        x = self.read(steps)
        if not is_traced(x):
            for cause, bad in self.violations(x).items():
                refuse(bad, x, "observations", cause, place)

    def scores(self, steps: Steps) -> Array:
        """Return `log_density`, [n, K], and NaN for rows that `check` would have refused."""
        x = self.read(steps)
        bad = jnp.isinf(x)
        for mask in self.violations(x).values():
            bad |= mask
        return (
            self.log_density(x) + jnp.where(bad.reshape(len(x), int(np.prod(x.shape[1:]))).any(1), jnp.nan, 0)[:, None]
        )

    def log_prob(self, x: Any) -> Array:
        """Return log p(x_t | state k), [T, K], for one sequence. A missing step scores 0."""
        table = read(keep_columns(x, self.columns) if self.columns else x)
        if not table.single:
            raise ValueError("log_prob takes one sequence, but x holds many.")
        self.check(table.steps, table.place)
        return _scores(self, cast(table.steps))


@jax.jit
def _scores(emission: Emission, steps: Steps) -> Array:
    return in_working_precision(emission).scores(steps)


def split_missing(x: Array) -> tuple[Array, Array]:
    """Return `x` with 0 for NaN, and where it is observed."""
    seen = ~jnp.isnan(x)
    return jnp.where(seen, x, 0), seen


def not_whole(x: Any, what: str) -> dict[str, Any]:
    """Return the violations of a support of 0, 1, 2 and so on."""
    whole = namespace(x).floor(x) if jnp.issubdtype(x.dtype, jnp.floating) else x
    return {
        f"but a {what} cannot be negative; use NaN for a missing value": x < 0,
        f"but a {what} must be a whole number, not fractional": x > whole,
    }
