"""The gamma distribution, from which the Dirichlet and the Wishart are made, for shapes from 1e-30 to 1e30.

Above `LARGE`, Stirling's series gives each difference directly, where its terms would cancel in float32.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import digamma, gammaln

from jhmm import control
from jhmm.numerics import any_mapped

LARGE = 16
FEWEST_DRAWS = 2  # on a loop over a single number, XLA's compiler for CPUs can abort


def log_shortfall(shapes: Array) -> Array:
    """Return E log x - log E x, which is digamma(a) - log(a)."""
    inverse = 1 / jnp.maximum(shapes, LARGE)
    square = inverse * inverse
    series = -inverse / 2 - square * (1 / 12 - square * (1 / 120 - square * (1 / 252 - square / 240)))
    # From one step up, as the usual reflection for small shapes loses digits.
    return jnp.where(shapes < LARGE, digamma(shapes + 1) - 1 / shapes - jnp.log(shapes), series)


def _entropy_of_log(shapes: Array) -> Array:
    """Return the entropy of log x, which is log Gamma(a) - a digamma(a) + a."""
    inverse = 1 / jnp.maximum(shapes, LARGE)
    square = inverse * inverse
    series = inverse * (1 / 6 - square * (1 / 90 - square * (1 / 210 - square / 210)))
    direct = gammaln(shapes + 1) - jnp.log(shapes) - shapes * digamma(shapes + 1) + 1 + shapes
    return jnp.where(shapes < LARGE, direct, 0.5 * jnp.log(2 * math.pi * math.e * inverse) + series)


def shape_divergence(shapes: Array, priors: Array) -> Array:
    """Return KL(Gamma(a, 1) || Gamma(b, 1)) - (a - b). What is taken off cancels wherever this is used."""
    both = jnp.stack(jnp.broadcast_arrays(shapes, priors))
    entropies, shortfalls = _entropy_of_log(both), log_shortfall(both)
    gap = jnp.log(both[1]) - jnp.log(both[0]) + (shortfalls[1] - shortfalls[0])
    return entropies[1] - entropies[0] + priors * gap


def draw_log_gamma(key: Array, shapes: Array) -> Array:
    """Draw log x for x ~ Gamma(a, 1), which stays finite where x would underflow.

    It is Marsaglia and Tsang's rejection sampler for a + 1, times u^(1 / a). All entries go at once, where
    `jax.random.loggamma` takes them one by one on a CPU.
    """
    wanted, shapes = shapes, jnp.pad(shapes.ravel(), (0, max(FEWEST_DRAWS - shapes.size, 0)), constant_values=LARGE)
    mode = shapes + 2 / 3

    def attempt(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        number, logs, waiting = state
        uniforms = jax.random.uniform(jax.random.fold_in(key, number), (3, *shapes.shape))
        for_normal, for_test, for_power = jnp.unstack(jnp.maximum(uniforms, jnp.finfo(uniforms.dtype).epsneg))
        normal = math.sqrt(2) * jax.lax.erf_inv(2 * for_normal - 1)
        y = normal / jnp.sqrt(9 * mode)
        # log(1 + y) beyond its first three terms.
        rest = jnp.where(abs(y) < 0.02, y**4 * (y * (1 / 5 - y / 6) - 1 / 4), jnp.log1p(y) - y + y * y / 2 - y**3 / 3)
        rejected = (y <= -1) | (jnp.log(for_test) > 3 * mode * rest)
        drawn = jnp.log(mode) + 3 * jnp.log1p(y) + jnp.log(for_power) / shapes
        return number + 1, jnp.where(waiting, drawn, logs), waiting & rejected

    first = (jnp.zeros((), jnp.int32), jnp.zeros_like(shapes), jnp.ones(shapes.shape, bool))
    logs = control.while_loop(lambda state: any_mapped(state[2].any()), attempt, first)[1]
    return logs[: wanted.size].reshape(wanted.shape)
