"""What an emission gives at one step, as a mixture of the states of one plain family. Forecasts are built on it.

A plain family wraps no other and reads no covariates. It has `mean` and `variance`, [K, ...], or for angles
`resultant`. Where a `Density` lacks them, they are found by quadrature.
"""

from collections.abc import Callable
from typing import Protocol, Self, cast

import jax
import jax.numpy as jnp
from jax import Array

from jhmm.emissions.base import Emission, UndefinedError
from jhmm.emissions.quadrature import tabulate
from jhmm.numerics import einsum
from jhmm.struct import Struct, Tree, static


class VariesByStep(Protocol):
    """An emission that is not a plain family."""

    def at_step(self, covariates: Tree) -> Tree:
        """Return its `Components`, or those of each channel, at one row of covariates, [1, P]."""


def defines(family: object, method: str) -> bool:
    """Return whether a family has a method, other than the base class's refusal."""
    own = getattr(type(family), method, None)
    return callable(own) and own is not getattr(Emission, method, None)


def _ask(family: Tree, method: str) -> Tree:
    """Return a statistic of each state, from the family's own formula if it has one."""
    if not defines(family, method) and defines(family, "logpdf"):
        family = tabulate(family)
    if not callable(getattr(family, method, None)):
        raise UndefinedError(f"{type(family).__name__} has no {method}, as it does not define {method}(self).")
    return getattr(family, method)()


class Components(Struct):
    """State k draws from state c of `family` with the probability `weights[k, c]`, and gives 0 with `zeros[k]`."""

    family: Tree
    weights: Array | None  # [K, C], or None for the identity
    zeros: Array | None  # [K]
    shape: tuple[int, ...] = static()  # of one observation
    width: int = static(default=1)  # the most components that one state has

    @classmethod
    def of(cls, family: Tree, shape: tuple[int, ...] | None = None) -> Self:
        """Return those of a plain family."""
        return cls(family, None, None, family.event_shape if shape is None else shape)

    @property
    def is_angle(self) -> bool:
        return getattr(self.family, "support", None) == "angle"

    def mixed(self, table: Array, width: int = 1, zeros: Array | None = None) -> Self:
        """Return those of J new states, each of which chooses among `width` of these by a row of `table`, [J, K]."""
        if self.zeros is not None:
            zeros = einsum("jk,k->j", table, self.zeros) + (0 if zeros is None else zeros)
        weights = table if self.weights is None else einsum("jk,kc->jc", table, self.weights)
        return self.replace(weights=weights, zeros=zeros, width=width * self.width)

    def _average(self, values: Array) -> Array:
        return values if self.weights is None else einsum("kc,c...->k...", self.weights, values)

    def _resultant(self) -> tuple[Array, Array]:
        """Return the mean cosine and sine of angles."""
        cosines, sines = map(self._average, _ask(self.family, "resultant"))
        return cosines if self.zeros is None else cosines + self.zeros, sines

    def mean(self) -> Array:
        """Return [K, ...]. For an angle, it is the mean direction."""
        return jnp.arctan2(*self._resultant()[::-1]) if self.is_angle else self._average(_ask(self.family, "mean"))

    def variance(self) -> Array:
        """Return [K, ...]. For an angle, it is the circular variance, from 0 to 1."""
        if self.is_angle:
            return jnp.maximum(1 - jnp.hypot(*self._resultant()), 0)
        within = _ask(self.family, "variance")
        if self.weights is None:
            return within
        means = _ask(self.family, "mean")
        centres, weights = self._average(means), self.weights.reshape(self.weights.shape + (1,) * len(self.shape))
        # Squares are taken about the mean, as E[x²] - E[x]² would cancel. An infinite one counts only if it can occur.
        squares = within[None] + (means[None] - centres[:, None]) ** 2
        total = (weights * jnp.where(weights == 0, 0, squares)).sum(1)
        return total if self.zeros is None else total + self.zeros * centres**2


def components_of(emission: Emission, covariates: Tree) -> Tree:
    """Return the `Components` of an emission, or a dict or a tuple of them, at one row of covariates."""
    if hasattr(emission, "at_step"):
        return cast(VariesByStep, emission).at_step(covariates)
    return Components.of(emission)


def map_components(function: Callable[..., Tree], components: Tree, *others: Tree) -> Tree:
    """Apply a function to the `Components` of every channel, with that channel's entry of other trees."""
    return jax.tree.map(function, components, *others, is_leaf=lambda node: isinstance(node, Components))
