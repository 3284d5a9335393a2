"""Families that are given by a log density alone."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jhmm.data.containers import Steps
from jhmm.emissions import spread
from jhmm.emissions.base import Emission, not_whole, parameter_shape, split_missing
from jhmm.emissions.diagonal import DiagonalGaussian
from jhmm.emissions.spread import Widths
from jhmm.numerics import einsum, limits
from jhmm.parameters.checks import read_chances, read_positive, read_real, same_shape, stored
from jhmm.parameters.constraints import Constraint, Positive, Probability, Real
from jhmm.parameters.newton import ascend
from jhmm.parameters.part import Rules
from jhmm.struct import Tree, static
from jhmm.summaries import Rows

Kind = Literal["location", "scale", "real", "positive", "probability"]
_READERS: dict[str, Callable[..., Any]] = {
    "location": read_real,
    "scale": read_positive,
    "real": read_real,
    "positive": read_positive,
    "probability": read_chances,
}


def parameter(kind: Kind, start: float = 0.5) -> Any:
    """Declare a field of a `Density`.

    Args:
        kind: `"location"` or `"scale"` for a real or a positive number in the units of the data, which `fit`
            starts at a cluster's mean or standard deviation. Otherwise `"real"`, `"positive"` or `"probability"`.
        start: Where `fit` starts the last three kinds.
    """
    if kind not in _READERS:
        raise ValueError(f"kind is {kind!r}, but must be one of {list(_READERS)}.")
    return dataclasses.field(metadata={"kind": kind, "start": start})


def _logpdf(one: "Density", x: Array) -> Array:
    return one.logpdf(x)


_safe_logpdf = jax.custom_jvp(_logpdf)


def _without_overflow(primals: Tree, tangents: Tree) -> tuple[Array, Array]:
    """Give a row whose density overflows to 0 no slope. Its posterior is 0, and 0 times infinity would be NaN."""
    (leaves, form), values = jax.tree.flatten(primals), _safe_logpdf(*primals)
    changes = {i: change for i, change in enumerate(jax.tree.leaves(tangents)) if not isinstance(change, SymbolicZero)}

    def slope(place: int) -> Array:
        def along(leaf: Array) -> Array:
            return _logpdf(*jax.tree.unflatten(form, [*leaves[:place], leaf, *leaves[place + 1 :]]))

        slopes = jax.jvp(along, (leaves[place],), (jnp.ones_like(leaves[place]),))[1]
        return jnp.where((values < -1e30) & ~jnp.isfinite(slopes), 0, slopes)

    return values, jax.tree.reduce(jnp.add, [slope(place) * change for place, change in changes.items()])


_safe_logpdf.defjvp(_without_overflow, symbolic_zeros=True)


class Density(Emission):
    """A family of your own: declare its parameters and write `logpdf`. EM trains it by Newton steps.

    Each parameter is [K], or [K, D] for D features that are independent given the state. Set `support` to
    `"positive"`, `"unit"` (between 0 and 1), `"count"` or `"angle"` to have other values refused. Define `draw`
    for sampling, and `mean` for forecasts.

    >>> import jax.numpy as jnp, jhmm
    >>> class Laplace(jhmm.emissions.Density):
    ...     centres: jnp.ndarray = jhmm.emissions.parameter("location")
    ...     widths: jnp.ndarray = jhmm.emissions.parameter("scale")
    ...     def logpdf(self, x):
    ...         return -jnp.log(2 * self.widths) - abs(x - self.centres) / self.widths
    >>> Laplace([0, 3], [0.5, 0.5]).log_prob([1.0]).tolist()
    [[-2.0, -4.0]]
    """

    features: tuple[str, ...] | None = static(default=None, kw_only=True)
    support: ClassVar[Literal["real", "positive", "unit", "count", "angle"]] = "real"

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.is_discrete = cls.support == "count"

    def __post_init__(self) -> None:
        values = {name: _READERS[kind](getattr(self, name), name, None) for name, kind in self._kinds().items()}
        same_shape(**values)
        name, first = next(iter(values.items()))
        if first.ndim not in (1, 2) or not first.size:
            raise ValueError(f"{name} has shape {first.shape}, but must be [K] or [K, D].")
        features = spread.read_features(self.features, first[0].size)
        self._assign(features=features, **{name: stored(value) for name, value in values.items()})

    @abc.abstractmethod
    def logpdf(self, x: Array) -> Array:
        """Return the log density of values [n] under one state. Here each parameter is a single number."""

    def draw(self, key: Array) -> Array:
        """Draw values of the parameters' shape, which here is [n] or [n, D]."""
        raise ValueError(f"{type(self).__name__} cannot be sampled, as it does not define draw(self, key).")

    @classmethod
    def _declared(cls) -> dict[str, Any]:
        return {field.name: field.metadata for field in dataclasses.fields(cls) if "kind" in field.metadata}

    @classmethod
    def _kinds(cls) -> dict[str, str]:
        return {name: declared["kind"] for name, declared in cls._declared().items()}

    def _named(self, kind: str) -> list[str]:
        return [name for name, its_kind in self._kinds().items() if its_kind == kind]

    @classmethod
    def template(cls, steps: Steps, num_states: int) -> Self:
        shape = parameter_shape(steps, num_states, cls)
        starts: dict[str, Any] = {name: np.full(shape, declared["start"]) for name, declared in cls._declared().items()}
        return cls(**starts)

    @property
    def num_states(self) -> int:
        return len(jax.tree.leaves(self)[0])

    @property
    def event_shape(self) -> tuple[int, ...]:
        return jax.tree.leaves(self)[0].shape[1:]

    def named_after(self, steps: Steps) -> Self:
        return super().named_after(steps) if self.event_shape else self

    def violations(self, x: Any) -> dict[str, Any]:
        if self.support == "count":
            return not_whole(x, "count")
        if self.support == "positive":
            return {f"but {type(self).__name__} takes positive values; for zeros, use ZeroInflated": x <= 0}
        if self.support == "unit":
            return {f"but {type(self).__name__} takes values strictly between 0 and 1": (x <= 0) | (x >= 1)}
        if self.support == "angle":
            return {"but an angle lies from -2 pi to 2 pi; convert degrees with np.radians": abs(x) > 6.2832}
        return {}

    def by_feature(self) -> Self:
        """Return the family with every parameter as [K, D]."""
        return jax.tree.map(lambda values: values.reshape(len(values), -1), self)

    def with_columns(self, **fields: Array) -> Self:
        """Return a copy with some parameters set from [K, D]."""
        return self.replace_unchecked(**{name: new.reshape(getattr(self, name).shape) for name, new in fields.items()})

    def filled(self, x: Array) -> tuple[Array, Array]:
        """Return x as [D, n], with a value from the support in each gap, and where it is observed."""
        x = x.reshape(len(x), int(np.prod(self.event_shape))).T
        largest = lax.stop_gradient(jnp.where(jnp.isnan(x), -jnp.inf, x).max(1, keepdims=True, initial=-jnp.inf))
        return split_missing(x, jnp.where(largest > -jnp.inf, largest, 1 if self.is_discrete else 0.5))

    def log_density(self, x: Array) -> Array:
        x, seen = self.filled(x)
        terms = jax.vmap(jax.vmap(_safe_logpdf), (0, None))(self.by_feature(), x)
        return jnp.where(seen[None], terms, 0).sum(1).T

    def statistics(self, x: Array, weights: Array) -> Any:
        return Rows(x, weights)

    def constraints(self) -> dict[str, Constraint]:
        def constraint(name: str, kind: str) -> Constraint:
            value = getattr(self, name)
            if kind in ("scale", "positive", "probability"):
                return Probability(value) if kind == "probability" else Positive(value)
            scales = self._named("scale") if kind == "location" else []
            return Real(value, getattr(self, scales[0]) if scales else jnp.ones_like(value))

        return {name: constraint(name, kind) for name, kind in self._kinds().items()}

    def _counts(self, statistics: Rows) -> Array:
        return einsum("nk,dn->kd", statistics.weights, self.filled(statistics.x)[1].astype(float))

    def update(self, statistics: Any, rules: Rules) -> Self:
        def improve(one: Density, x: Array, seen: Array, weights: Array) -> Density:
            constraints = {name: each for name, each in one.constraints().items() if name not in rules.frozen}

            def moved(free: dict[str, Array]) -> Density:
                # A scale on repeated values would shrink until it overflowed, before it met its floor below.
                free = free | {name: free[name].clip(min=-10) for name in self._named("scale") if name in free}
                return one.with_fields({name: each.value(free[name]) for name, each in constraints.items()})

            weights *= seen
            x = jnp.where(weights > limits().eps ** 2 * weights.sum(), x, x[weights.argmax()])  # far rows may overflow
            start = dict.fromkeys(constraints, jnp.zeros(()))
            return moved(ascend(lambda free: moved(free).logpdf(x), weights, start))

        before = self.by_feature()
        by_state = jax.vmap(jax.vmap(improve, (0, 0, 0, None)), (0, None, None, 1))
        after = by_state(before, *self.filled(statistics.x), statistics.weights)
        fields = {name: getattr(after, name) for name in self._kinds()}
        for name in self._named("scale"):
            fields[name] = spread.floored(
                self._counts(statistics), after._centres(), fields[name], getattr(before, name)
            )
        return self.with_columns(**fields)

    def _centres(self) -> Array:
        locations = self._named("location")
        return getattr(self, locations[0]) if locations else jnp.zeros_like(jax.tree.leaves(self)[0])

    def state_widths(self) -> Widths | None:
        locations, scales = self._named("location"), self._named("scale")
        return Widths(self._on_host(locations[0]), self._on_host(scales[0])) if locations and scales else None

    def _on_host(self, name: str) -> np.ndarray:
        """Return a concrete parameter as [K, D], in float64."""
        return np.asarray(getattr(self, name), float).reshape(self.num_states, -1)

    def collapsed(self, statistics: Any, rules: Rules, x: Array | None) -> Array:
        one, flags = self.by_feature(), [jnp.array(False)]
        for name in set(self._named("scale")) - rules.frozen:
            centres, scales = one._centres(), getattr(one, name)
            flags += [
                spread.on_floor(self._counts(statistics), centres, scales),
                spread.on_one_value(x, centres, scales),
            ]
        return jnp.stack(flags).any()

    def moments(self, key: Array, x: Array, weights: Array) -> tuple[Array, Array]:
        """Return each cluster's mean and standard deviation, [K, D], of which none is collapsed."""
        rows = x.reshape(len(x), -1)
        gaussian = DiagonalGaussian.template(Steps(rows), self.num_states).start(key, rows, weights)
        return gaussian.means, gaussian.scales

    def start(self, key: Array, x: Array, weights: Array) -> Self:
        found = dict(zip(("location", "scale"), self.moments(key, x, weights), strict=True))
        rough = self.with_columns(**{name: found[kind] for name, kind in self._kinds().items() if kind in found})
        # A step on blurred clusters places the other parameters, and cannot shrink a state onto a few rows.
        blurred = weights + 0.02 / self.num_states * weights.sum(1, keepdims=True)
        fixed = frozenset(self._named("location") + self._named("scale"))
        return rough.update(rough.statistics(x, blurred), Rules(None, fixed))

    def sample(self, key: Array, states: Array, covariates: Any = None) -> Array:
        return self.permute(states).draw(key)

    def levels(self, x: Array) -> Array:
        one = self.by_feature()
        if self._named("location"):
            return one._centres()
        return jax.tree.leaves(one)[0] if type(self).mean is Emission.mean else super().levels(x)
