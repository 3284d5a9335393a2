"""The conformance check that every built-in family passes, for you to run on yours."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jhmm.data.builders import sequence
from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission
from jhmm.emissions.by_chain import ByChain
from jhmm.emissions.density import Density
from jhmm.engine import compiled
from jhmm.learning.gradients import unconstrain
from jhmm.models.mixture import Mixture
from jhmm.models.preparation import prepare_as_trained
from jhmm.parameters.part import Rules
from jhmm.summaries import add

__all__ = ["check_family"]

NUM_DRAWS = 512


def _require(holds: Any, failure: str) -> None:
    if not np.all(holds):
        raise AssertionError(failure)


def _alone(emission: Emission) -> Mixture:
    return Mixture.unchecked(weights=jnp.full(emission.num_states, 1 / emission.num_states), emission=emission)


def _read(emission: Emission, x: Any, covariates: Any) -> Steps:
    batch = prepare_as_trained(_alone(emission), sequence(x, covariates=covariates))
    return jax.device_put(batch.packed.on_host().take(np.arange(batch.longest)))


@compiled
def _measure(emission: Emission, steps: Steps, weights: Array) -> tuple[Array, Array, Array]:
    """Return the scores, [n, K], and each row's weighted score, [n], with its gradient by the free parameters."""
    free, rebuild = unconstrain(_alone(emission), "weights")
    flat, unravel = ravel_pytree(free)

    def by_row(flat: Array) -> tuple[Array, tuple[Array, Array]]:
        scores = rebuild(unravel(flat)).emission.scores(steps)
        totals = (weights * jnp.where(weights > 0, scores, 0)).sum(1)
        return totals, (scores, totals)

    slopes, (scores, totals) = jax.jacfwd(by_row, has_aux=True)(flat)
    return scores, totals, slopes


@compiled
def _update(emission: Emission, steps: Steps, weights: Array, share: Array) -> Emission:
    """Take the M-step from the sum of two sets of statistics, between which `share` [n] divides each row."""
    parts = (emission.statistics(emission.read(steps), weights * part[:, None]) for part in (share, 1 - share))
    return emission.update(add(*parts), Rules())


def _check_total(emission: Density, x: np.ndarray) -> None:
    """Sum or integrate each state's density over the support."""
    x, u = x[~np.isnan(x)], np.linspace(-1, 1, 1 << 15)
    spread = x.std() or 1.0
    points = {
        "count": np.arange(len(u)),
        "angle": np.pi * u,
        "unit": 1 / (1 + np.exp(-15 * u)),
        "positive": np.median(x) * np.exp(25 * u),
        "real": np.median(x) + spread / 10 * np.sinh(12 * u),
    }[emission.support]
    if emission.is_discrete and x.max() > len(u) / 10:  # too many counts to sum
        return
    density = np.exp(np.asarray(jax.jit(type(emission).log_density)(emission, jnp.asarray(points, float)), float))
    totals = density.sum(0) if emission.is_discrete else np.trapezoid(density, points, axis=0)
    _require(abs(totals - 1) < 0.01, f"Each state's density must add up to 1 over its support, but they give {totals}.")


def check_family(emission: Emission, x: Any = None, *, covariates: Any = None) -> None:
    """Raise an `AssertionError` that says what is wrong, unless a family will serve every query and trainer.

    It checks the density's total, gaps, derivatives, that draws follow the density, that statistics add, that the
    M-step climbs to an optimum and leaves an unvisited state alone, `permute`, and `vmap`.

    Args:
        emission: An instance with at least two states that differ.
        x: Some hundred observations that all its states could emit. By default they are drawn from it.
        covariates: Theirs, for a regression.
    """
    size, rng = emission.num_states, np.random.default_rng(0)
    count = next((len(values) for values in jax.tree.leaves((x, covariates))), NUM_DRAWS)
    states, drawn = jnp.arange(count) % size, None
    with contextlib.suppress(ValueError) if x is not None else contextlib.nullcontext():  # sampling is optional
        drawn = jax.jit(lambda own, *given: own.decode(own.sample(*given)))(
            emission, jax.random.key(0), states, covariates
        )
    if drawn is not None:
        slopes = _measure(emission, _read(emission, drawn, covariates), jax.nn.one_hot(states, size))[2]
        unlikely = abs(slopes.sum(0)) > 5 * np.linalg.norm(slopes, axis=0) + 1e-2
        _require(~unlikely, "Draws do not follow the density: its mean gradient on them is not 0.")

    x = jax.tree.map(lambda values: np.array(values, float), drawn if x is None else x)
    for values in jax.tree.leaves(x):
        values[rng.random(values.shape) < 0.03], values[-1] = np.nan, np.nan
    if isinstance(emission, Density) and not emission.event_shape:
        _check_total(emission, x)
    steps, whole = _read(emission, x, covariates), jnp.ones(count)
    scores = np.asarray(_measure(emission, steps, jnp.ones((count, size)))[0])
    _require(scores.shape == (count, size), f"Scores have shape {scores.shape}, but must be {(count, size)}.")
    _require(scores < np.inf, "The density is NaN or infinite at some observation.")
    _require(scores[-1] == 0, "A missing step must score 0.")

    weights = jnp.asarray(np.where(scores > -np.inf, 0.2 * rng.random(scores.shape) + np.eye(size)[states], 0), float)
    _, before, slopes = _measure(emission, steps, weights)
    _require(np.isfinite(slopes), "A derivative is NaN or infinite; mask missing values before any arithmetic.")
    fitted, from_parts = (
        _update(emission, steps, weights, share) for share in (whole, whole * (rng.random(count) < 0.4))
    )
    fitted.replace()  # the constructor must accept the result
    expected, found = (_measure(each, steps, weights)[1] for each in (fitted, from_parts))
    _require(np.allclose(expected, found, rtol=1e-3, atol=1e-3), "The statistics of two sets of rows do not add.")
    for turn in range(500):
        _, after, slopes = _measure(fitted, steps, weights)
        _require(np.sum(after - before) > -1e-5 * np.sum(abs(before)), "The M-step lowers the objective.")
        # At a kink, such as a median, the gradient jumps by one row's share.
        kink = 2 * abs(slopes).max(0) if turn == 499 and type(emission).update is Density.update else 0
        if np.all(abs(slopes.sum(0)) < 1e-4 * count + kink):
            break
        fitted, before = _update(fitted, steps, weights, whole), after
    else:
        raise AssertionError("Repeated M-steps do not reach a point where the gradient is 0.")

    kept = _measure(_update(emission, steps, jnp.zeros_like(weights), whole), steps, weights)[0]
    _require(np.allclose(kept, scores, rtol=1e-4, atol=1e-4), "States without any weight must keep their parameters.")
    both = jax.tree.map(lambda *leaves: jnp.stack(leaves), emission, fitted)
    mapped = jax.jit(jax.vmap(type(emission).scores, (0, None)))(both, steps)
    _require(np.allclose(mapped[0], scores, rtol=1e-4, atol=1e-4), "Scores under vmap differ from those without.")
    if not isinstance(emission, ByChain):
        order = np.roll(np.arange(size), 1)
        permuted = _measure(emission.permute(jnp.asarray(order)), steps, weights)[0]
        _require(np.allclose(permuted, scores[:, order], rtol=1e-4, atol=1e-4), "permute does not reorder the states.")
