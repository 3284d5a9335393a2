"""A Gaussian of which only some features are seen. All is in units of its standard deviations."""

import math
from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.linalg import solve_triangular

from jhmm.emissions.spread import outer
from jhmm.numerics import cholesky, diagonal, einsum


def all_patterns(seen: Array) -> tuple[Array, Array]:
    """Return the M ways to see some of D features, [M, D], and a 1 for that of each column of `seen`, [M, n]."""
    bits, numbers = 1 << np.arange(len(seen), dtype=np.int32), np.arange(1, 1 << len(seen), dtype=np.int32)[:, None]
    own = jnp.where(seen, bits[:, None], 0).sum(0, keepdims=True, dtype=np.int32)
    return jnp.asarray(numbers & bits > 0), (own == numbers).astype(float)


class Marginal(NamedTuple):
    """Correlations [..., D, D], with the features that are seen, [..., D]. Their leading axes broadcast together."""

    correlations: Array
    seen: Array
    factors: Array  # of the correlations of the features seen, and the identity elsewhere

    @classmethod
    def of(cls, correlations: Array, seen: Array) -> Self:
        """Factorise the part that is seen."""
        identity = jnp.eye(seen.shape[-1]).reshape((1,) * (seen.ndim - 1) + correlations.shape[-2:])
        return cls(correlations, seen, cholesky(jnp.where(outer(seen, seen), correlations, identity)))

    def whiten(self, z: Array) -> Array:
        """Return independent standard values for columns z, [..., D, n], that are 0 at the gaps."""
        return solve_triangular(self.factors, z, lower=True)

    def whitener(self) -> Array:
        """Return the matrices that whiten z, whatever it holds at the gaps."""
        identity = jnp.broadcast_to(jnp.eye(self.seen.shape[-1]), self.factors.shape)
        return self.whiten(identity * self.seen[..., None, :])

    def log_normalizer(self, scales: Array) -> Array:
        """Return minus the log density at the mean, given the standard deviations [..., D]."""
        terms = jnp.log(diagonal(self.factors)) + jnp.log(scales) + 0.5 * math.log(2 * math.pi)
        return jnp.where(self.seen, terms, 0).sum(-1)

    def completion(self, whitener: Array | None = None) -> tuple[Array, Array]:
        """Return the matrices that fill z's gaps with their expected values, and the covariance that is left."""
        whitener = self.whitener() if whitener is None else whitener
        correlations = jnp.broadcast_to(self.correlations, whitener.shape)
        slopes = einsum("...ik,...kl->...il", einsum("...ij,...kj->...ik", correlations, whitener), whitener)
        fillers = jnp.where(self.seen[..., None], jnp.broadcast_to(jnp.eye(whitener.shape[-1]), slopes.shape), slopes)
        left = correlations - einsum("...ij,...jl->...il", fillers, correlations)
        return fillers, outer(~self.seen, ~self.seen) * left
