"""Rates that vary by site as a gamma distribution does, in equally likely classes."""

from statistics import NormalDist
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm import control
from jhmm.engine import compiled
from jhmm.numerics import einsum, limits
from jhmm.parameters.checks import read_count, read_positive, stored
from jhmm.parameters.fields import parameter
from jhmm.parameters.part import Part
from jhmm.struct import static

MAX_CLASSES = 1000
SMALL_SHAPE = 1e-6  # below it, the last class has all of the rate
LARGE_SHAPE = {32: 6.0, 64: 20.0}  # by the float's bits: above it, the expansion takes over from the series
NUM_TERMS = 96
NUM_NEWTON_STEPS = 20

# The Cornish-Fisher expansion of a quantile. Entry [i, j] multiplies shape^(-i / 2) z^j, for the normal quantile z.
EXPANSION = np.array(
    [
        [1, 0, 0, 0, 0, 0, 0, 0],
        [0, 1, 0, 0, 0, 0, 0, 0],
        [-1, 0, 1, 0, 0, 0, 0, 0],
        [0, -7, 0, 1, 0, 0, 0, 0],
        [16, 0, -7, 0, -3, 0, 0, 0],
        [0, -433, 0, 256, 0, 9, 0, 0],
        [1472, 0, -923, 0, -243, 0, 12, 0],
        [0, 289717, 0, 289517, 0, -4353, 0, -3753],
    ]
) / np.array([1, 1, 3, 36, 810, 38880, 204120, 146966400]).reshape(-1, 1)


def _by_series(shape: Array, num_classes: int) -> Array:
    """Return the classes' means from a series, as JAX's `gammainc` has no second derivative by the shape a.

    The distribution function is P(a, x) = x^a exp(-x) (1 + s) / a!, where s sums x^n / ((a + 1) ... (a + n)) over
    n from 1. The share of the mean that lies below x is P(a + 1, x), which is P(a, x) s / (1 + s).
    """
    levels, orders = np.arange(1, num_classes) / num_classes, jnp.arange(1.0, NUM_TERMS + 1)[:, None]
    log_products = jnp.cumsum(jnp.log1p((orders - 1) / (shape + 1)), 0)
    target = np.log(levels) + lax.lgamma(shape + 1)

    def newton(log_x: Array, _: None) -> tuple[Array, Array]:
        rest = jnp.exp(orders * (log_x[None] - jnp.log1p(shape)) - log_products).sum(0)
        return log_x - (shape * log_x - jnp.exp(log_x) + jnp.log1p(rest) - target) * (1 + rest) / shape, rest

    # log P is concave in log x, and the start lies below the root, so the steps rise to it. Derivatives follow.
    rest = control.scan(newton, target / shape, length=NUM_NEWTON_STEPS)[1][-1]
    return num_classes * jnp.diff(levels * rest / (1 + rest), prepend=0.0, append=1.0)


def _by_expansion(shape: Array, num_classes: int) -> Array:
    """Return the classes' means for a large shape, from the moments of z in each class."""
    edges = np.array([NormalDist().inv_cdf(k / num_classes) for k in range(1, num_classes)])
    heights = num_classes * np.exp(-(edges**2) / 2) / np.sqrt(2 * np.pi)
    moments = [np.ones(num_classes)]
    for power in range(1, len(EXPANSION)):
        lower = (power - 1) * moments[power - 2] if power > 1 else 0
        moments.append(lower - np.diff(edges ** (power - 1) * heights, prepend=0, append=0))
    powers = jnp.exp(-0.5 * jnp.log(shape) * jnp.arange(len(EXPANSION)))
    return einsum("i,ik->k", powers, jnp.asarray(EXPANSION @ np.array(moments)))


@compiled
def _class_means(rates: "GammaRates") -> Array:
    shape, threshold = rates.shape, LARGE_SHAPE[limits().bits]
    large = shape > threshold
    by_series = _by_series(jnp.where(large, 1, jnp.maximum(shape, SMALL_SHAPE)), rates.num_classes)
    by_expansion = _by_expansion(jnp.where(large, shape, threshold), rates.num_classes)
    return jnp.where(shape >= 0, jnp.where(large, by_expansion, by_series), jnp.nan)


class GammaRates(Part):
    """Discrete gamma rate variation with a trainable `shape`. Pass it to `Columns` in place of an array of rates.

    The rates are those of `gamma_rates`. The classes are equally likely, so a mixture over them should use `.weights`
    as its weights and be trained with `freeze="weights"`.
    """

    shape: Array = parameter("positive", axes="")
    num_classes: int = static()

    def __init__(self, shape: Any, num_classes: int) -> None:
        if read_count(num_classes, "num_classes") > MAX_CLASSES:
            raise ValueError(f"num_classes is {num_classes}, beyond the limit of {MAX_CLASSES}; 4 to 20 are usual.")
        self._assign(shape=stored(read_positive(shape, "shape", "")), num_classes=int(num_classes))

    @property
    def values(self) -> Array:
        """The rate of each class, [K]."""
        return _class_means(self)

    @property
    def weights(self) -> np.ndarray:
        """The probability of each class, [K]."""
        return np.full(self.num_classes, 1 / self.num_classes)


def gamma_rates(shape: Any, num_classes: int) -> Array:
    """Return the mean rates, [K], in increasing order, of K equally likely classes of a gamma distribution of mean 1.

    >>> from jhmm import phylo
    >>> [round(rate, 4) for rate in phylo.gamma_rates(0.5, 4).tolist()]
    [0.0334, 0.2519, 0.8203, 2.8944]
    """
    return GammaRates(shape, num_classes).values
