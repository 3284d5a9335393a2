"""A Gaussian of which only some features are seen, in units of its standard deviations, and the rows that need one."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm import control
from jhmm.emissions.spread import outer
from jhmm.numerics import any_mapped, diagonal, einsum
from jhmm.struct import Tree


def all_patterns(seen: Array) -> tuple[Array, Array]:
    """Return the M ways to see some of D features, [M, D], and a 1 for that of each column of `seen`, [M, n]."""
    bits, numbers = 1 << np.arange(len(seen), dtype=np.int32), np.arange(1, 1 << len(seen), dtype=np.int32)[:, None]
    own = jnp.where(seen, bits[:, None], 0).sum(0, keepdims=True, dtype=np.int32)
    return jnp.asarray(numbers & bits > 0), (own == numbers).astype(float)


def _has_gaps(x: Array) -> Array:
    """Return the rows that miss some features but not all."""
    missing = jnp.isnan(x.T)
    return missing.any(0) & ~missing.all(0)


def if_gaps(x: Array, with_gaps: Callable[[], Tree], without: Callable[[], Tree]) -> Tree:
    """Take the first way, which must be right without gaps too, only if some row has one."""
    return control.cond(any_mapped(_has_gaps(x).any()), with_gaps, without) if len(x) and x.shape[1] > 1 else without()


def has_few_patterns(x: Array) -> bool:
    """Return whether it is cheaper to factorise for every pattern of gaps than for every row that has one."""
    return x.shape[1] <= 4


def times_by_pattern(matrices: Array, rows: Array, z: Array) -> Array:
    """Multiply each column of z, [K, D, n], by the one of the matrices [M, K, D, D] that `rows` [M, n] mark."""
    table = matrices.transpose(3, 1, 2, 0).reshape(-1, len(rows))
    columns = einsum("em,mn->en", table, rows).reshape(z.shape[1], *z.shape)
    return functools.reduce(jnp.add, map(jnp.multiply, jnp.unstack(columns), jnp.split(z, z.shape[1], 1)))


def fold_gaps(add: Callable[[Tree, Array, Array], Tree], total: Tree, x: Array) -> Tree:
    """Fold `add(total, rows, flags)` over tiles of the rows that miss some features but not all.

    Such a row costs a factorisation for each state, so they are gathered together and the others skipped.
    `flags` says which of a tile's row numbers are in use.
    """
    size = min(len(x), 64)

    def tile(total: Tree, rows: Array) -> tuple[Tree, None]:
        flags = rows < len(x)
        return control.cond(
            any_mapped(flags[0]), lambda: add(total, jnp.where(flags, rows, 0), flags), lambda: total
        ), None

    rows = jnp.nonzero(_has_gaps(x), size=len(x) + -len(x) % size, fill_value=len(x))[0]
    return control.scan(jax.checkpoint(tile, prevent_cse=False), total, rows.reshape(-1, size))[0]


def _inverse_factors(matrices: Array) -> Array:
    """Return the inverses of the Cholesky factors of [..., D, D], by elimination on the matrix beside an identity.

    LAPACK would spread so large a batch over threads and wait for them, which can hang when several callers do.
    """
    size = matrices.shape[-1]
    rows = lax.broadcasted_iota(np.int32, (1,) * (matrices.ndim - 2) + (size, 1), matrices.ndim - 2)

    def eliminate(j: Array, both: Array) -> Array:
        row, column = (lax.dynamic_index_in_dim(both, j, axis) for axis in (both.ndim - 2, both.ndim - 1))
        scale = lax.rsqrt(lax.dynamic_index_in_dim(row, j, both.ndim - 1))
        return jnp.where(rows == j, row * scale, both - jnp.where(rows > j, column * scale, 0) * (row * scale))

    beside = jnp.concatenate([matrices, jnp.broadcast_to(jnp.eye(size), matrices.shape)], -1)
    return control.fori_loop(0, size, eliminate, beside)[..., size:]


class Marginal(NamedTuple):
    """Correlations [..., D, D], with the features that are seen, [..., D]. Their leading axes broadcast together."""

    correlations: Array
    seen: Array
    inverses: Array  # of the factors of the correlations of the features seen, and the identity elsewhere

    @classmethod
    def of(cls, correlations: Array, seen: Array) -> Self:
        """Factorise the part that is seen."""
        identity = jnp.eye(seen.shape[-1]).reshape((1,) * (seen.ndim - 1) + correlations.shape[-2:])
        return cls(correlations, seen, _inverse_factors(jnp.where(outer(seen, seen), correlations, identity)))

    def whiten(self, z: Array) -> Array:
        """Return independent standard values for columns z, [..., D, n], that are 0 at the gaps."""
        return einsum("...ij,...jn->...in", self.inverses, z)

    def whitener(self) -> Array:
        """Return the matrices that whiten z, whatever it holds at the gaps."""
        return self.inverses * self.seen[..., None, :]

    def log_normalizer(self, scales: Array) -> Array:
        """Return minus the log density at the mean, given the standard deviations [..., D]."""
        terms = jnp.log(scales) - jnp.log(diagonal(self.inverses)) + 0.5 * math.log(2 * math.pi)
        return jnp.where(self.seen, terms, 0).sum(-1)

    def completion(self, whitener: Array | None = None) -> tuple[Array, Array]:
        """Return the matrices that fill z's gaps with their expected values, and the covariance that is left."""
        whitener = self.whitener() if whitener is None else whitener
        correlations = jnp.broadcast_to(self.correlations, whitener.shape)
        slopes = einsum("...ik,...kl->...il", einsum("...ij,...kj->...ik", correlations, whitener), whitener)
        fillers = jnp.where(self.seen[..., None], jnp.broadcast_to(jnp.eye(whitener.shape[-1]), slopes.shape), slopes)
        left = correlations - einsum("...ij,...jl->...il", fillers, correlations)
        return fillers, outer(~self.seen, ~self.seen) * left
