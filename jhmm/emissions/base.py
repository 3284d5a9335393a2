"""The interface of an emission family."""

import abc
import functools
import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.data.arrays import INFINITE, Channel, Columns, Place, refuse
from jhmm.data.containers import Steps
from jhmm.data.covariates import read_names
from jhmm.data.factors import encode_covariates
from jhmm.data.frames import Native
from jhmm.data.levels import Coded, MixedColumns
from jhmm.numerics import Values, namespace
from jhmm.parameters.linear import ReadsCovariates
from jhmm.parameters.maximizing import maximized
from jhmm.parameters.part import Part, Terms
from jhmm.parameters.rules import Rules
from jhmm.struct import Tree
from jhmm.summaries import Rows


class UndefinedError(ValueError):
    """The values of a family have no such statistic."""


def one_array(steps: Steps, family: type, names: tuple[str, ...] | None = None) -> Tree:
    """Return the observations as one array, with named columns in the order of `names`."""
    x = steps.observations
    if isinstance(x, Columns):
        return x.select(names or x.names, "data")
    if isinstance(x, Coded):
        return x.numbers("data")
    if isinstance(x, dict | tuple | Channel):
        raise ValueError(
            f"data is a {type(x).__name__}, but {family.__name__} takes one array. For many sequences, pass a list, "
            "such as list(data.values()) for a dict by id; for several channels, use a dict of families."
        )
    return x


class Emission(Part):
    """The base class of all families. A family is the distribution of an observation in each of K states.

    To write your own, declare its parameters with `jhmm.parameter` and define `log_density`. EM then trains it by
    Newton's method on all rows of the data. For an M-step in closed form, also define `statistics` and `update`. For a
    family of single numbers, `Density` is less work.

    In the methods below, `x` is what `read` returns for n steps. That is usually an array [n, *event_shape], with NaN
    where a value is missing.
    """

    support: ClassVar[str] = "real"  # or "positive", "unit", "count", "binary" or "angle"; other values are refused
    is_discrete: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "support" in vars(cls):
            cls.is_discrete = cls.support in ("count", "binary")

    def __post_init__(self) -> None:
        super().__post_init__()
        if "features" in vars(self):
            self._assign(features=read_names(self.feature_names, math.prod(self.event_shape), "features"))

    @property
    def event_shape(self) -> tuple[int, ...]:
        """The shape of one observation."""
        return () if (size := self.size_of("D")) is None else (size,)

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        """The columns of the observations that it reads, if it knows them by name."""
        return vars(self).get("features")

    @abc.abstractmethod
    def log_density(self, x: Tree) -> Array:
        """Return log p(x | state), [n, K]. A missing value adds 0; replace its NaN first, or gradients will be NaN."""

    def statistics(self, x: Tree, weights: Array) -> Tree:
        """Return the sufficient statistics of rows with weights [n, K]. They must add, or be `summaries.Pieces`."""
        return Rows(x, weights)

    def objective(self, statistics: Tree) -> Terms:
        if not isinstance(statistics, Rows):
            return super().objective(statistics)
        return terms_by_row(self, statistics.weights, self.log_density(statistics.x))

    def sample(self, key: Array, states: Array, covariates: Tree = None) -> Tree:
        """Draw one observation for each of the states [n]."""
        raise ValueError(f"{type(self).__name__} cannot be sampled, as it does not define sample(self, key, states).")

    @classmethod
    def template(cls, steps: Steps, num_states: int, **options: Any) -> Self:
        has_features = any({"D", "D?"} & set(each.axes or ()) for each in cls.declared.values())
        return cls.of_sizes({"K": num_states} | ({"D": count_features(steps, cls)} if has_features else {}), **options)

    def start(self, key: Array, x: Tree, weights: Array) -> Self:
        """Return a start for EM from a rough assignment of rows to states, [n, K]. Every row must stay possible."""
        return maximized(self, self.statistics(x, blurred(weights, 0.02)), Rules())

    def mean(self) -> Tree:
        """Return the expected observation in each state, [K, *event_shape]."""
        raise ValueError(f"{type(self).__name__} has no mean of its own.")

    def levels(self, x: Tree) -> Array:
        """Return the values that `fit` sorts the states by, [K, F]: by default the mean or the first parameter."""
        values = next(self.fields())[1].value if type(self).mean is Emission.mean else self.mean()
        return values.reshape(self.num_states, -1)

    def coordinates(self, key: Array, x: Tree) -> Array:
        """Return coordinates, [n, F], in which similar rows lie close together. `fit` clusters them for its starts."""
        return x.reshape(len(x), -1)

    def violations(self, x: Values) -> dict[str, Values]:
        """Return a mask of the values outside the support for each error message. `x` may be NumPy's or JAX's."""
        return outside(self.support, x, type(self).__name__)

    def invalid(self, x: Tree) -> Array:
        """Return which rows, [n], hold a value outside the support. Under a transform, they make the result NaN."""
        return any_by_row(jnp.isinf(x), *self.violations(x).values())

    def observed(self, x: Tree) -> Array:
        """Return which rows, [n], are not wholly missing."""
        return any_by_row(~jnp.isnan(x))

    def named_after(self, steps: Steps) -> Self:
        if isinstance(steps.observations, Columns) and vars(self).get("features", ()) is None and self.event_shape:
            return self.replace_unchecked(features=steps.observations.names)
        return super().named_after(steps)

    def encode(self, x: Tree, place: Place | None) -> Tree:
        """Return the columns that the family reads, as plain numbers. If `x` is that already, return `x` itself.

        An unknown symbol is an error that names its `place`. Without a `place`, it becomes inf.
        """
        if isinstance(x, Coded):
            return x.numbers("data")
        names = self.feature_names
        if isinstance(x, dict) and names and set(names) == x.keys():
            columns = [one_array(Steps(x[name]), type(self)) for name in names]
            return Columns(namespace(columns).column_stack(columns), names)
        if type(x) not in (Columns, MixedColumns):
            return x
        if names is None and isinstance(x, MixedColumns) and len(x.numeric_names) == math.prod(self.event_shape):
            names = x.numeric_names  # so it has no use for the text
        names = names or x.names
        return x if type(x) is Columns and names == x.names else Columns(x.select(names, "data"), names)

    def decode(self, draws: Tree) -> Tree:
        """Return the result of `sample` with each symbol's number replaced by the symbol."""
        return draws

    def read(self, steps: Steps) -> Tree:
        """Return the `x` that the other methods take."""
        x, event = one_array(steps, type(self), self.feature_names), self.event_shape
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
        x = Emission.read(self, steps)
        if not isinstance(x, jax.core.Tracer):
            for cause, bad in ({INFINITE: x == -np.inf} | self.violations(x)).items():
                refuse(bad, x, "observations", cause, place)

    def scores(self, steps: Steps) -> Tree:
        """Return `log_density`, [n, K], with NaN for the rows that are `invalid`."""
        x = self.read(steps)
        flaws = jnp.where(self.invalid(x), jnp.nan, 0)[:, None]
        return jax.tree.map(lambda scores: scores + flaws, self.log_density(x))

    def log_prob(self, x: Native, covariates: Native = None) -> Array:
        """Return log p(x_t | state k), [T, K], for one sequence. It is 0 at a missing step."""
        from jhmm.emissions.scoring import score_sequence  # which builds on this file

        return score_sequence(self, x, covariates)


def is_by_state(family: Part) -> bool:
    """Return whether every field begins with an axis of states, so that no two states share a parameter."""
    return all(field.axes[:1] == ("K",) for _, field in family.fields())


def terms_by_row(family: Emission, weights: Array, log_densities: Array) -> Terms:
    """Return the objective of an M-step from arrays [n, K], as a separate problem for each state if it can be."""
    terms = Terms(weights.T, log_densities.T)
    return terms if is_by_state(family) else terms.flat()


def encode_steps(emission: Emission, readers: list[ReadsCovariates], steps: Steps, place: Place | None) -> Steps:
    """Return rows with the observations as an emission reads them, and the covariates as some parts do."""
    x = None if steps.observations is None else emission.encode(steps.observations, place)
    covariates = encode_covariates(steps.covariates, [part.design for part in readers if part.design], place)
    same = x is steps.observations and covariates is steps.covariates
    return steps if same else steps.replace(observations=x, covariates=covariates)


def any_by_row(*masks: Array) -> Array:
    """Return the rows, [n], in which any of the masks [n, ...] has a mark."""
    by_shape = ([mask for mask in masks if mask.shape == shape] for shape in dict.fromkeys(m.shape for m in masks))
    joined = (functools.reduce(jnp.logical_or, alike).T for alike in by_shape)  # in memory, the rows lie last
    return functools.reduce(jnp.logical_or, (mask.any(tuple(range(mask.ndim - 1))) for mask in joined))


def split_missing(x: Array, filler: Array | float = 0) -> tuple[Array, Array]:
    """Return `x` with `filler` for NaN, and where it is observed."""
    seen = ~jnp.isnan(x)
    return jnp.where(seen, x, filler), seen


def not_whole(x: Values, what: str) -> dict[str, Values]:
    """Return the violations of a support of 0, 1, 2 and so on."""
    whole = namespace(x).floor(x) if jnp.issubdtype(x.dtype, jnp.floating) else x
    return {
        f"but a {what} cannot be negative; use NaN for a missing value": x < 0,
        f"but a {what} must be a whole number, not fractional": x > whole,
    }


def outside(support: str, x: Values, family: str) -> dict[str, Values]:
    """Return the violations of one of the usual supports."""
    if support == "count":
        return not_whole(x, "count")
    if support == "binary":
        return {"but must be 0 or 1; use NaN for a missing value": (x != 0) & (x != 1) & (x == x)}
    if support == "positive":
        return {f"but {family} takes positive values; for zeros, use ZeroInflated": x <= 0}
    if support == "unit":
        return {f"but {family} takes values strictly between 0 and 1": (x <= 0) | (x >= 1)}
    if support == "angle":
        return {"but an angle lies from -2 pi to 2 pi; convert degrees with np.radians": namespace(x).abs(x) > 6.2832}
    return {}


def blurred(weights: Array, share: float) -> Array:
    """Let every row count a little in every state, [n, K], so that no start fits a small cluster exactly."""
    return weights + share / weights.shape[1] * weights.sum(1, keepdims=True)


def count_features(steps: Steps, family: type) -> int:
    """Return D for data to be fitted, refusing shapes that are more likely mistakes."""
    x = one_array(steps, family)
    if x.ndim > 2:
        raise ValueError(f"data has shape {x.shape}, but must be [T, D]. For many sequences, pass jhmm.batch(data).")
    return x.shape[1] if x.ndim == 2 else 1
