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
from jhmm.data.builders import sequence
from jhmm.data.containers import Steps
from jhmm.data.factors import encode_covariates
from jhmm.data.frames import keep_columns
from jhmm.data.lags import require_lags, with_lags
from jhmm.data.levels import Coded, MixedColumns
from jhmm.data.reading import read
from jhmm.engine import Packed, compiled
from jhmm.numerics import einsum, namespace
from jhmm.parameters.linear import OnCovariates, covariate_readers
from jhmm.parameters.part import Part, Rules


def one_array(steps: Steps, family: type, names: tuple[str, ...] | None = None) -> Any:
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
    """The distribution of an observation in each state.

    Below, `x` is what `read` gives for n steps. Most often that is an array [n, *event_shape], with NaN where a
    value is missing.
    """

    emits = True
    is_discrete: ClassVar[bool] = False

    @property
    def event_shape(self) -> tuple[int, ...]:
        """The shape of one observation."""
        return ()

    @property
    def feature_names(self) -> tuple[str, ...] | None:
        """The columns of the observations that it reads, if it knows them by name."""
        return vars(self).get("features")

    @abc.abstractmethod
    def log_density(self, x: Any) -> Array:
        """Return log p(x | state), [n, K], with missing values marginalised out before they meet any arithmetic."""

    @abc.abstractmethod
    def statistics(self, x: Any, weights: Array) -> Any:
        """Return what `update` needs of rows with weights [n, K]: sums, or else `summaries.Pieces`."""

    @abc.abstractmethod
    def sample(self, key: Array, states: Array, covariates: Any = None) -> Any:
        """Draw one observation for each of the states [n]."""

    @classmethod
    def template(cls, steps: Steps, num_states: int) -> Self:
        """Return an emission of the right shape for unchecked data. Further arguments are the family's options."""
        raise ValueError(f"The data do not tell the shape of a {cls.__name__}; pass an instance to start from.")

    def start(self, key: Array, x: Any, weights: Array) -> Self:
        """Return values for EM to start from, given a rough assignment [n, K]. They must rule nothing out."""
        return self

    def mean(self) -> Any:
        """Return the expected observation in each state, [K, *event_shape]."""
        raise ValueError(f"{type(self).__name__} has no mean of its own.")

    def expected(self, weights: Array, steps: Steps) -> Any:
        """Return the expected observation, [n, ...], given the states' probabilities. An angle is a complex number."""
        return einsum("nk,k...->n...", weights, self.mean())

    def levels(self, x: Any) -> Array:
        """Return what to order states by, [K, F], for some rows of the data."""
        return self.mean().reshape(self.num_states, -1)

    def coordinates(self, key: Array, x: Any) -> Array:
        """Return positions [n, F] in which rows that look alike lie close, for clustering."""
        return x.reshape(len(x), -1)

    def violations(self, x: Any) -> dict[str, Any]:
        """Return, for each way to leave the support, where NumPy or JAX values do so."""
        return {}

    def invalid(self, x: Any) -> Array:
        """Return the rows, [n], that `check` would have refused."""
        return any_by_row(jnp.isinf(x), *self.violations(x).values())

    def observed(self, x: Any) -> Array:
        """Return the rows, [n], that have anything to score."""
        return any_by_row(~jnp.isnan(x))

    def collapsed(self, statistics: Any, rules: Rules, x: Any) -> Array:
        """Return whether a state has shrunk onto repeated values. `x` holds some of the data, or is None."""
        return jnp.array(False)

    def restate(self, statistics: Any, other: Any) -> Any:
        """Return statistics as `other` would have gathered them, where they are taken about the parameters."""
        return statistics

    def as_lags(self, steps: Steps | None) -> Any:
        """For a family that looks p steps back, return each observation p times, [n, p, D], or a first step's lags."""
        return None

    def for_data(self, steps: Steps) -> Self:
        """Return an emission that scores data of this kind as it does, with any work done that all rows share."""
        return self

    def permute(self, order: Array) -> Self:
        return jax.tree.map(lambda values: values[order], self)

    def named_after(self, steps: Steps) -> Self:
        if isinstance(steps.observations, Columns) and vars(self).get("features", ()) is None:
            return self.replace_unchecked(features=steps.observations.names)
        return self

    def encode(self, x: Any, place: Place | None) -> Any:
        """Return observations as plain numbers in just the columns that it reads, or `x` itself if they are so.

        Without a `place` to name in an error, a symbol that it does not know becomes inf.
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

    def decode(self, draws: Any) -> Any:
        """Return the result of `sample` as a user would give it: with symbols for their numbers."""
        return draws

    def read(self, steps: Steps) -> Any:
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

    def scores(self, steps: Steps) -> Any:
        """Return `log_density`, [n, K], and NaN for rows that `check` would have refused."""
        x = self.read(steps)
        flaws = jnp.where(self.invalid(x), jnp.nan, 0)[:, None]
        return jax.tree.map(lambda scores: scores + flaws, self.log_density(x))

    def log_prob(self, x: Any, covariates: Any = None) -> Array:
        """Return log p(x_t | state k), [T, K], for one sequence. A missing step scores 0."""
        x = keep_columns(x, self.feature_names)
        table = read(x if covariates is None else sequence(x, covariates=covariates))
        if not table.single:
            raise ValueError("log_prob takes one sequence, but x holds many.")
        table = table.encoded(functools.partial(encode_steps, self, covariate_readers(self)))
        table.check_with(self.check)
        batch = table.pack()
        batch = require_lags(batch.replace(packed=remember(self, batch.packed)), self.is_discrete)
        return batch.per_step(_scores(self, batch.packed))


def encode_steps(emission: Emission, readers: list[OnCovariates], steps: Steps, place: Place | None) -> Steps:
    """Return rows with the observations as an emission reads them, and the covariates as some parts do."""
    x = None if steps.observations is None else emission.encode(steps.observations, place)
    covariates = encode_covariates(steps.covariates, [part.design for part in readers], place)
    same = x is steps.observations and covariates is steps.covariates
    return steps if same else steps.replace(observations=x, covariates=covariates)


@compiled
def _scores(emission: Emission, packed: Packed) -> Array:
    steps = packed.rows()
    return emission.for_data(steps).scores(steps)


@compiled
def _remember(emission: Emission, packed: Packed, earlier: Any) -> Packed:
    if earlier is None:
        earlier = jax.tree.map(lambda lags: jnp.asarray(lags[0], float), emission.as_lags(None))
    packed = with_lags(packed, emission.as_lags(packed.rows()), earlier)
    x = emission.read(packed.rows())
    scored = jnp.where(emission.invalid(x), jnp.nan, emission.observed(x).astype(float))
    return packed.replace(inputs=packed.inputs.replace(scored=packed.as_inputs(scored)))


def looks_back(emission: Emission) -> bool:
    """Return whether an observation depends on earlier ones."""
    return bool(jax.tree.leaves(emission.as_lags(None)))


def remember(emission: Emission, packed: Packed, earlier: Any = None) -> Packed:
    """Return data with the lags that the emission reads, if any. For `earlier`, see `with_lags`."""
    return _remember(emission, packed, earlier) if looks_back(emission) else packed


def as_observations(expected: Any) -> Any:
    """Return the result of `Emission.expected` with angles as angles."""
    return jax.tree.map(lambda values: jnp.angle(values) if jnp.iscomplexobj(values) else values, expected)


def any_by_row(*masks: Array) -> Array:
    """Return the rows, [n], in which any of the masks [n, ...] has a mark."""
    return functools.reduce(jnp.logical_or, (mask.any(tuple(range(1, mask.ndim))) for mask in masks))


def split_missing(x: Array, filler: Any = 0) -> tuple[Array, Array]:
    """Return `x` with `filler` for NaN, and where it is observed."""
    seen = ~jnp.isnan(x)
    return jnp.where(seen, x, filler), seen


def not_whole(x: Any, what: str) -> dict[str, Any]:
    """Return the violations of a support of 0, 1, 2 and so on."""
    whole = namespace(x).floor(x) if jnp.issubdtype(x.dtype, jnp.floating) else x
    return {
        f"but a {what} cannot be negative; use NaN for a missing value": x < 0,
        f"but a {what} must be a whole number, not fractional": x > whole,
    }


def count_features(steps: Steps, family: type) -> int:
    """Return D for data to be fitted, refusing shapes that are more likely mistakes."""
    x = one_array(steps, family)
    if x.ndim > 2:
        raise ValueError(f"data has shape {x.shape}, but must be [T, D]. For many sequences, pass jhmm.batch(data).")
    return x.shape[1] if x.ndim == 2 else 1


def parameter_shape(steps: Steps, num_states: int, family: type) -> tuple[int, ...]:
    """Return [K] for data of one feature, and otherwise [K, D]."""
    size = count_features(steps, family)
    return (num_states,) if size == 1 else (num_states, size)
