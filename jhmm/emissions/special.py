"""Gamma functions in the combinations that densities need.

The textbook forms subtract logarithms that grow with a count or a shape, so in float32 they are off by 0.01 at
10,000. These follow Loader's saddle-point forms, which measure a density down from its peak.
"""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jhmm.numerics import limits, safe_log


def _series_start() -> int:
    """Return from where Stirling's series is exact."""
    return 4 if limits().bits == 32 else 16


def _stirling_series(x: Array) -> Array:
    inverse = 1 / x
    square = inverse * inverse
    return (1 / 12 - square * (1 / 360 - square * (1 / 1260 - square * (1 / 1680 - square / 1188)))) * inverse


def stirling_error(x: Array) -> Array:
    """Return log(x!) less Stirling's approximation of it, for any x > 0."""
    switch = _series_start()
    # A smaller x is moved up by Gamma's recurrence. That is far less work than `gammaln`, in derivatives most of all.
    small = jnp.where(x < switch, x, 1)
    moved = small + switch
    shares = functools.reduce(jnp.multiply, [(small + step) * (1 / moved) for step in range(1, switch)])
    rest = -(small + 0.5) * jnp.log(small / moved) - jnp.log(shares) - switch
    return _stirling_series(jnp.where(x < switch, moved, x)) + jnp.where(x < switch, rest, 0)


def log_half_step(x: Array) -> Array:
    """Return log Gamma(x + 1/2) - log Gamma(x) - log(x) / 2, which tends to 0, for any x > 0."""
    count = _series_start()
    moved, passed = x + count, x[..., None] + jnp.arange(count, dtype=x.dtype).reshape((1,) * x.ndim + (-1,))
    there = moved * jnp.log1p(0.5 / moved) - 0.5 + _stirling_series(moved + 0.5) - _stirling_series(moved)
    return there - 0.5 * jnp.log1p(0.25 / passed / (passed + 1)).sum(-1)  # by Gamma's recurrence


def log_peak(x: Array) -> Array:
    """Return x log(x) - x - log(x!), the Poisson log density of x at the rate x, for any x > 0."""
    return -0.5 * jnp.log(2 * math.pi * x) - stirling_error(x)


def _listed_if_small(x: Array, formula: Array, value: Callable[[int], float]) -> Array:
    """Return a formula from Stirling's series, or `value` of a count below its start. A table is far slower."""
    for count in reversed(range(_series_start())):
        formula = jnp.where(x < count + 1, value(count), formula)
    return formula


def log_peak_of_count(x: Array) -> Array:
    """As `log_peak`, for whole numbers from 0, and faster."""
    large = jnp.maximum(x, _series_start())
    peaks = -0.5 * jnp.log(2 * math.pi * large) - _stirling_series(large)
    return _listed_if_small(x, peaks, lambda count: count * math.log(count or 1) - count - math.lgamma(count + 1))


def log_factorial(x: Array) -> Array:
    """Return log(x!) for whole numbers from 0. A density that subtracts it is exact only for small ones."""
    large = jnp.maximum(x, _series_start())
    logs = (large + 0.5) * jnp.log(large) - large + (0.5 * math.log(2 * math.pi) + _stirling_series(large))
    return _listed_if_small(x, logs, lambda count: math.lgamma(count + 1))


def log_fall(x: Array, rate: Array, excess: Array | None = None) -> Array:
    """Return x log(rate / x) - (rate - x), by how much that density is lower at another rate.

    Give `excess`, rate - x, where it is known more accurately than the subtraction would give it.
    """
    excess, divisor = rate - x if excess is None else excess, jnp.where(x > 0, x, 1)
    near = abs(excess) < 0.5 * divisor
    log_ratio = jnp.where(near, jnp.log1p(jnp.where(near, excess, 0) / divisor), safe_log(rate) - jnp.log(divisor))
    return x * jnp.where(x > 0, log_ratio, 0) - excess


def poisson_log_density(x: Array, rate: Array) -> Array:
    """Return log p(x | rate) for counts x."""
    return log_peak_of_count(x) + log_fall(x, rate)


def draw_poisson(key: Array, rates: Array) -> Array:
    """Draw counts, or -1 where an integer cannot hold them."""
    # JAX's sampler rounds badly at large rates, where a normal draw corrected for skew is all but exact.
    if jax.random.key_impl(key) != "threefry2x32":  # the only kind that the sampler takes
        key = jax.random.wrap_key_data(jax.random.bits(key, (2,), jnp.uint32), impl="threefry2x32")
    small_key, large_key = jax.random.split(key)
    z, whole = jax.random.normal(large_key, rates.shape), jnp.floor(rates)
    large = whole.astype(int) + jnp.round(rates - whole + jnp.sqrt(rates) * z + (z * z - 1) / 6).astype(int)
    draws = jnp.where(rates < 1e4, jax.random.poisson(small_key, jnp.minimum(rates, 1e4)), large)
    return jnp.where(rates < 0.99 * jnp.iinfo(draws.dtype).max, draws, -1)
