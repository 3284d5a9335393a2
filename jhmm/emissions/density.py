"""Families that are given by a log density alone."""

import abc
from collections.abc import Callable, Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jhmm.data.containers import Steps
from jhmm.emissions import spread
from jhmm.emissions.base import Emission, blurred, split_missing
from jhmm.emissions.diagonal import DiagonalGaussian
from jhmm.emissions.spread import Widths
from jhmm.numerics import at_largest, einsum
from jhmm.parameters.maximizing import maximized, numerically
from jhmm.parameters.part import Terms
from jhmm.parameters.rules import Rules, by_newton
from jhmm.parameters.tables import significant
from jhmm.struct import Tree, static
from jhmm.summaries import Rows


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
    """The base class for a family of your own over single numbers. Declare its parameters and define `logpdf`.

    Each parameter is [K], or [K, D] for D features that are independent given the state. Missing values are handled for
    you, and EM trains the family by Newton's method. The rest is optional:

    - `support`, set to `"positive"`, `"unit"` (between 0 and 1), `"count"` or `"angle"`, makes other values an error.
    - `draw` allows sampling.
    - `mean` and `variance`, which return arrays of the parameters' shape, and `to_scipy`, which returns a frozen SciPy
      distribution, make forecasts exact. Without them, forecasts integrate `logpdf` numerically. Pseudo-residuals need
      `to_scipy`.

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

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.update is Density.update:
            cls.closed_form = dict.fromkeys(cls.declared, by_newton)

    @abc.abstractmethod
    def logpdf(self, x: Array) -> Array:
        """Return the log density of values [n] in one state. Inside this method, each parameter is a single number."""

    def draw(self, key: Array) -> Array:
        """Draw one value for each entry of the parameters. Inside this method, they are [n] or [n, D]."""
        raise ValueError(f"{type(self).__name__} cannot be sampled, as it does not define draw(self, key).")

    def _named(self, kind: str) -> list[str]:
        return [name for name, declared in self.declared.items() if declared.name == kind]

    def by_feature(self) -> Self:
        """Return a copy in which every parameter has the shape [K, D]."""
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

    def _counts(self, statistics: Rows) -> Array:
        return einsum("nk,dn->kd", statistics.weights, self.filled(statistics.x)[1].astype(float))

    def objective(self, statistics: Tree) -> Terms:
        x, seen = self.filled(statistics.x)
        weights = statistics.weights.T[:, None] * seen[None]
        near = significant(weights)  # far rows may overflow, so a near one stands in for them
        largest = lax.stop_gradient(jnp.where(near, x[None], x.min(1, keepdims=True)[None]).max(2, keepdims=True))
        x = jnp.where(near, x[None], largest)
        return self.by_entry(weights, jax.vmap(jax.vmap(_logpdf))(self.by_feature(), x))

    def _terms_by_row(self, logpdf: Callable[[Self, Array], Array], x: Array, fields: Mapping[str, Array]) -> Array:
        """Return [K, D, n] for values of that shape, where some parameters are of that shape too."""

        def at_row(one: Self, own: Mapping[str, Array], value: Array) -> Array:
            return logpdf(one.replace_unchecked(**own), value[None])[0]

        return jax.vmap(jax.vmap(jax.vmap(at_row, (None, 0, 0))))(self.by_feature(), fields, x)

    def log_density_by_row(self, x: Array, fields: Mapping[str, Array]) -> Array:
        """As `log_density`, where some parameters differ from row to row, [K, D, n]."""
        x, seen = self.filled(x)
        terms = self._terms_by_row(_safe_logpdf, jnp.broadcast_to(x, (self.num_states, *x.shape)), fields)
        return jnp.where(seen[None], terms, 0).sum(1).T

    def objective_by_row(self, statistics: Rows, fields: Mapping[str, Array]) -> Terms:
        """As `objective`, where some parameters differ from row to row, [K, D, n]."""
        x, seen = self.filled(statistics.x)
        weights = statistics.weights.T[:, None] * seen[None]
        near = significant(weights)  # far rows may overflow, so the weightiest stands in for them
        x, fields = jax.tree.map(
            lambda each: jnp.where(near, each, lax.stop_gradient(at_largest(each, weights, 2))), (x[None], fields)
        )
        return self.by_entry(weights, self._terms_by_row(_logpdf, x, fields))

    def by_entry(self, weights: Array, values: Array) -> Terms:
        """Return the terms, [K, D, ...], of an objective in which each state and feature stands alone."""
        return Terms(weights, values).reshaped(self.num_states, *self.event_shape, -1)

    def update(self, statistics: Tree, rules: Rules) -> Self:
        """Take Newton steps, and keep each scale above its floor."""
        after = numerically(self, statistics, rules)
        one, before = after.by_feature(), self.by_feature()
        scales = {
            name: spread.floored(self._counts(statistics), one._centres(), getattr(one, name), getattr(before, name))
            for name in self._named("scale")
        }
        return after.with_columns(**{name: rules.pooled(name, values) for name, values in scales.items()})

    def _centres(self) -> Array:
        locations = self._named("location")
        return getattr(self, locations[0]) if locations else jnp.zeros_like(jax.tree.leaves(self)[0])

    def state_widths(self) -> Widths | None:
        locations, scales = self._named("location"), self._named("scale")
        return Widths(self._on_host(locations[0]), self._on_host(scales[0])) if locations and scales else None

    def _on_host(self, name: str) -> np.ndarray:
        """Return a concrete parameter as [K, D], in float64."""
        return np.asarray(getattr(self, name), float).reshape(self.num_states, -1)

    def collapsed(self, statistics: Tree, rules: Rules, x: Array | None) -> Array:
        one, flags = self.by_feature(), [jnp.array(False)]
        for name in filter(rules.trains, self._named("scale")):
            centres, scales = one._centres(), getattr(one, name)
            flags += [
                spread.on_floor(self._counts(statistics), centres, scales),
                spread.on_one_value(None if rules.holds_apart(name) else x, centres, scales),
            ]
        return jnp.stack(flags).any()

    def moments(self, key: Array, x: Array, weights: Array) -> tuple[Array, Array]:
        """Return the mean and the standard deviation, [K, D], of each cluster of rows. No deviation is near 0."""
        rows = x.reshape(len(x), -1)
        gaussian = DiagonalGaussian.template(Steps(rows), self.num_states).start(key, rows, weights)
        return gaussian.means, gaussian.scales

    def start(self, key: Array, x: Array, weights: Array) -> Self:
        found = dict(zip(("location", "scale"), self.moments(key, x, weights), strict=True))
        placed = {name: found[each.name] for name, each in self.declared.items() if each.name in found}
        return maximized(
            self.with_columns(**placed), self.statistics(x, blurred(weights, 0.02)), Rules({}, frozenset(placed))
        )

    def sample(self, key: Array, states: Array, covariates: Tree = None) -> Array:
        return self.permute(states).draw(key)

    def levels(self, x: Array) -> Array:
        return self.by_feature()._centres() if self._named("location") else super().levels(x)
