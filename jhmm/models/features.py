"""What scores the steps of a CRF: weights on sparse or dense features, or nothing but the caller's own scores."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm import control
from jhmm.data.arrays import Place, refuse
from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission, any_by_row, one_array, split_missing
from jhmm.numerics import einsum, is_traced, namespace
from jhmm.parameters.checks import read_count, read_log_weights, read_real, stored
from jhmm.parameters.fields import parameter
from jhmm.struct import static

MAX_FEATURES = 1 << 24  # indices travel as floats, and float32 holds every whole number up to here


class Features(Emission):
    """Scores that are linear in any weights, and need not be log-probabilities.

    `statistics` is the transpose of `log_density`: the sum of each feature over rows with weights [n, K].
    """

    def squares(self, x: Any) -> Any:
        """Return the rows with the value of every feature squared."""
        return x**2


class _Weighted(Features):
    weights: Array = parameter("log weight", axes="F K")

    @property
    def num_features(self) -> int:
        """The number of features, F."""
        return self.weights.shape[-2]


class DenseFeatures(_Weighted):
    """The features of a `CRF` as real vectors: observations x, [T, F], have the scores `x @ weights`, [T, K].

    Args:
        weights: The weight of each of F features in each state, [F, K].
        features: The names of the F columns to read from a table. A NaN in any of them counts as 0.

    >>> import jhmm
    >>> jhmm.DenseFeatures([[1, 0], [0, 2]]).log_prob(jhmm.sequence([[3, 4]])).tolist()
    [[3.0, 8.0]]
    """

    features: tuple[str, ...] | None = static(default=None)  # the columns that it reads, if they have names

    def __init__(self, weights: Any, features: Any = None) -> None:
        weights = read_real(weights, "weights", "F, K")
        if features is not None and len(features := tuple(features)) != len(weights):
            raise ValueError(f"features has {len(features)} names, but weights has {len(weights)} rows.")
        self._assign(weights=stored(weights), features=features)

    @property
    def event_shape(self) -> tuple[int, ...]:
        return (self.num_features,)

    def log_density(self, x: Array) -> Array:
        return einsum("nf,fk->nk", split_missing(x)[0], self.weights)

    def statistics(self, x: Array, weights: Array) -> dict[str, Array]:
        return {"weights": einsum("nf,nk->fk", split_missing(x)[0], weights)}


class SparseFeatures(_Weighted):
    """The features of a `CRF` as lists of indices: a step's scores are the sum of its features' rows of `weights`.

    Observations are indices, [T] or [T, A] for up to A features a step, with -1 or NaN in unused places. If features
    have values other than 1, pass `{"indices": indices, "values": values}`, with two arrays of one shape.

    Args:
        weights: The weight of each of F features in each state, [F, K]. With -inf, a feature rules a state out.

    >>> import jhmm
    >>> jhmm.SparseFeatures([[1, 0], [0, 2], [5, 5]]).log_prob(jhmm.sequence([[0, 1], [2, -1]])).tolist()
    [[1.0, 2.0], [5.0, 5.0]]
    """

    def __init__(self, weights: Any) -> None:
        weights = read_log_weights(weights, "weights", "F, K")
        if len(weights) > MAX_FEATURES:
            raise ValueError(f"weights has {len(weights):,} rows, beyond the limit of {MAX_FEATURES:,} features.")
        self._assign(weights=stored(weights))

    def read(self, steps: Steps) -> tuple[Any, Any]:
        """Return the indices, [n, A], and their values or None."""
        x = steps.observations
        channels = x if isinstance(x, dict) else {"indices": x}
        if channels.keys() - {"values"} != {"indices"}:
            raise ValueError(f"data has the channels {list(x)}, but SparseFeatures takes 'indices' and 'values'.")
        arrays = {name: one_array(Steps(channel), type(self)) for name, channel in channels.items()}
        shapes = {name: array.shape for name, array in arrays.items()}
        if len(set(shapes.values())) > 1 or arrays["indices"].ndim > 2:
            raise ValueError(
                f"data has the shapes {shapes}, but SparseFeatures takes [T] or [T, A], the same for indices and "
                "values. If the first axis counts sequences, pass jhmm.batch(data)."
            )
        arrays = {name: array[:, None] if array.ndim == 1 else array for name, array in arrays.items()}
        return arrays["indices"], arrays.get("values")

    def violations(self, x: Any) -> dict[str, Any]:
        indices, values = x
        xp = namespace(x)
        cause = f"but a feature is a whole number from 0 to {self.num_features - 1}, or -1 for none"
        found = {cause: (indices < -1) | (indices >= np.int32(self.num_features)) | (indices > xp.floor(indices))}
        if values is not None:
            found["but the value of that feature is not finite"] = (indices >= 0) & ~xp.isfinite(values)
        return found

    def check(self, steps: Steps, place: Place) -> None:
        if not is_traced(x := self.read(steps)):
            for cause, bad in self.violations(x).items():
                refuse(bad, x[0], "The index", cause, place)

    def invalid(self, x: Any) -> Array:
        return any_by_row(*self.violations(x).values())

    def observed(self, x: Any) -> Array:
        return super().observed(x[0])

    def squares(self, x: Any) -> Any:
        return x[0], None if x[1] is None else x[1] ** 2

    def _columns(self, x: Any) -> tuple[Array, Array | None]:
        """Return indices, [A, n], with F for an absent feature, and values."""
        indices, values = x
        present = indices >= 0
        codes = jnp.where(present, indices, self.num_features).astype(jnp.int32)
        return codes.T, None if values is None else jnp.where(present, values, 0).T

    # Both directions take a column at a time, so that no array [n, A, K] is formed.
    def log_density(self, x: Any) -> Array:
        def add_column(scores: Array, column: tuple[Array, Array | None]) -> tuple[Array, None]:
            codes, values = column
            rows = self.weights.at[codes].get(mode="clip", wrap_negative_indices=False)
            rows = jnp.where(codes[:, None] < self.num_features, rows, 0)
            if values is not None:  # 0 times -inf is to be 0
                rows = jnp.where((values[:, None] == 0) & jnp.isinf(rows), 0, rows) * values[:, None]
            return scores + rows, None

        zeros = jnp.zeros((len(x[0]), self.num_states), self.weights.dtype)
        return control.scan(add_column, zeros, self._columns(x), unroll=32)[0]  # unrolled columns fuse into one pass

    def statistics(self, x: Any, weights: Array) -> dict[str, Array]:
        def add_column(sums: Array, column: tuple[Array, Array | None]) -> tuple[Array, None]:
            codes, values = column
            rows = weights if values is None else weights * values[:, None]
            return sums.at[codes].add(rows, mode="drop", wrap_negative_indices=False), None

        return {"weights": control.scan(add_column, jnp.zeros_like(self.weights), self._columns(x))[0]}


class GivenScores(Features):
    """The features of a `CRF` whose observations are the scores themselves, [T, K], such as a neural network's outputs.

    Derivatives flow back into the scores. A score of -inf rules a state out. A NaN does not mark a gap here: it is
    refused, or under a JAX transform it gives NaN.

    Args:
        size: The number of states, K.
    """

    size: int = static()

    def __init__(self, size: int) -> None:
        self._assign(size=read_count(size, "The number of states"))

    @property
    def num_states(self) -> int:
        return self.size

    @property
    def event_shape(self) -> tuple[int, ...]:
        return (self.size,)

    def check(self, steps: Steps, place: Place) -> None:
        if not is_traced(x := self.read(steps)):
            refuse(np.isnan(x), x, "observations", "but a score must be a number; use 0 for no evidence", place)

    def invalid(self, x: Array) -> Array:
        return ~(x < jnp.inf).all(1)

    def log_density(self, x: Array) -> Array:
        return split_missing(x)[0]

    def statistics(self, x: Array, weights: Array) -> dict[str, Array]:
        return {}

    def permute(self, order: Array) -> Self:
        raise ValueError("The states of GivenScores are the columns of the data, which a model cannot reorder.")
