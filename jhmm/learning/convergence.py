"""When a run has converged, failed, or fallen too far behind to win. All is read from the history of its objective."""

import jax.numpy as jnp
from jax import Array, lax

from jhmm.numerics import limits

STEPS_LEFT = 100  # the distance left may be this many times the least gain of one step
HORIZON = 30  # the steps for which a restart is credited with its present rate of improvement
SAME_OPTIMUM = 0.1  # nats


def rounding(objective: Array, size: Array) -> Array:
    """Return by how much rounding alone may change an objective over `size` observations."""
    return 2 * limits().eps * jnp.maximum(abs(objective), size)


def _gains(history: Array, step: Array, window: Array | int) -> tuple[Array, Array]:
    """Return the gain over the last `window` steps, and over as many before them or as there were."""
    steps = jnp.maximum(step - window * jnp.arange(3, dtype=step.dtype), 0)
    now, before, earlier = jnp.unstack(history.at[steps].get(mode="promise_in_bounds", wrap_negative_indices=False))
    return now - before, before - earlier


def has_converged(history: Array, step: Array, objective: Array, tol: Array, size: Array, monotone: bool) -> Array:
    """Return whether recent steps gained less than `tol` per observation each, and little is left to gain.

    Where that is below the objective's rounding, one step cannot show it, so the gain is taken over a window: long
    enough to rise above the rounding, but short while progress has been quick. Gains that shrink by a factor r from
    window to window have r / (1 - r) times the last still to come (Aitken).
    """
    least_gain, noise = tol * size, rounding(objective, size)
    window = lax.clamp(
        1 + (step >> 4), jnp.ceil(noise / abs(least_gain)).clip(max=1e6).astype(step.dtype), 3 + (step >> 2)
    )
    if monotone:
        gain, before = _gains(history, step, window)
        is_near = (gain <= noise) | (step < 2 * window) | (gain * gain < STEPS_LEFT * least_gain * (before - gain))
        return (step >= window) & (gain < window * least_gain) & is_near
    window = jnp.maximum(window, 10)
    recent = jnp.where(jnp.arange(len(history)) >= step - window, history, jnp.nan)
    return (step >= window) & (jnp.nanmax(recent) - jnp.nanmin(recent) < window * least_gain + (least_gain > 0) * noise)


def cannot_win(history: Array, step: Array, objective: Array, best: Array, size: Array) -> Array:
    """Return whether a restart is slowing down, and at its recent rate would not soon pass the best objective."""
    gain, before = _gains(history, step, 2)
    noise = 4 * rounding(objective, size)
    reach = objective + HORIZON / 2 * jnp.maximum(gain - noise / 4, 0)
    return (step >= 4) & (gain <= before + noise) & (reach < best + jnp.where(objective < best, 0.1 * SAME_OPTIMUM, 0))
