"""Tests for your own families, transitions and models. The built-in ones pass the same tests."""

import contextlib
import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from jhmm.chain.semirings import LINEAR, LOG, MAX
from jhmm.data.builders import sequence
from jhmm.data.containers import Sequence, Steps
from jhmm.data.frames import Native
from jhmm.emissions.base import Emission
from jhmm.emissions.by_chain import ByChain
from jhmm.emissions.density import Density
from jhmm.emissions.diagonal import Normal
from jhmm.engine import compiled
from jhmm.inference.posterior import log_likelihood
from jhmm.inference.sampling import sample
from jhmm.learning.coordinates import unconstrain
from jhmm.learning.em import fit_em
from jhmm.models.base import Generative, as_generative
from jhmm.models.hmm import HMM
from jhmm.models.mixture import Mixture
from jhmm.models.preparation import prepare_as_trained, read_given
from jhmm.numerics import safe_log
from jhmm.parameters.maximizing import maximized
from jhmm.parameters.reading import read_rules
from jhmm.summaries import add
from jhmm.transitions.base import Transition, by_column
from jhmm.transitions.continuous import without_exact

__all__ = ["check_family", "check_model", "check_transition"]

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
    return maximized(emission, add(*parts), read_rules(emission))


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
    """Test an emission family, and raise an `AssertionError` that describes the first fault found.

    The checks are that:

    - the density sums or integrates to 1, and samples follow it;
    - missing observations score 0, and derivatives are finite;
    - the statistics of two sets of rows add up to those of their union;
    - the M-step raises its objective, converges to a zero gradient, and leaves unvisited states unchanged;
    - `permute` reorders the states, and `vmap` gives the same scores.

    Args:
        emission: An instance with at least two states that differ.
        x: A few hundred observations that every state could emit. By default they are sampled from `emission`.
        covariates: The covariates of those observations, for a regression.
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
        kink = (
            2 * abs(slopes).max(0)
            if turn == 499 and getattr(type(emission), "update", Density.update) is Density.update
            else 0
        )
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


@compiled
def _as_matrices(model: Generative, given: Steps) -> tuple[Array, list[Array]]:
    """Return a first step's probabilities, [S], and the matrix [S, S] as each way of applying the operator gives it."""
    chain = model.dynamics()
    inputs = by_column(jax.tree.map(lambda values: jnp.repeat(values[:1], chain.num_states, 0), given))
    matrices = []
    for semiring, reverse in itertools.product((LINEAR, LOG, MAX), (False, True)):
        moved = chain.transition.step(semiring, reverse)(semiring.from_log(safe_log(jnp.eye(chain.num_states))), inputs)
        matrices.append(jnp.exp(semiring.to_log(moved if reverse else moved.T)))
    return jnp.exp(chain.log_start(inputs)[:, 0]), matrices


def _draw(seed: int, model: Generative, covariates: Native, times: Native) -> Sequence:
    count = NUM_DRAWS if covariates is None and times is None else None
    drawn = sample(jax.random.key(seed), model, count, covariates=covariates, times=times)
    return sequence(drawn.observations, covariates=covariates, times=drawn.times)


def check_model(model: Generative, *, covariates: Any = None, times: Native = None) -> None:
    """Test a generative model, and raise an `AssertionError` that describes the first fault found.

    The checks are that:

    - the initial and transition probabilities sum to 1;
    - the transition operator applies the same matrix in every semiring, forwards and backwards;
    - derivatives are finite, and `vmap` gives the same likelihoods;
    - EM never lowers the likelihood, and converges only where the gradient is 0.

    Args:
        model: An instance that can be sampled, and whose chain has at most a few hundred states.
        covariates: A few hundred rows of covariates, if the model uses any.
        times: A few hundred times, for a model in continuous time.
    """
    given = read_given(as_generative(model), covariates, times)
    first, (matrix, *others) = _as_matrices(without_exact(model), given)
    _require(abs(first.sum() - 1) < 1e-4, f"The initial probabilities must add up to 1, but they give {first.sum()}.")
    totals = np.asarray(matrix).sum(1)
    is_reached = (np.asarray(matrix).sum(0) > 0) | (np.asarray(first) > 0)
    _require(abs(totals - 1)[is_reached] < 1e-4, f"Each row of moves must add up to 1, but they give {totals}.")
    for other in others:
        _require(np.allclose(other, matrix, atol=1e-5), "The operator's step differs between semirings or directions.")

    data = _draw(0, model, covariates, times)

    def slopes_at(model: Generative) -> Array:
        free, rebuild = unconstrain(model)
        return ravel_pytree(jax.jit(jax.grad(lambda free: log_likelihood(rebuild(free), data)))(free))[0]

    _require(np.isfinite(slopes_at(model)), "A derivative is NaN or infinite; take logarithms with Matrix.of.")
    fit = fit_em(model, data)
    history = np.asarray(fit.history)[: int(fit.num_steps) + 1]
    _require(np.diff(history) > -1e-5 * abs(history[1:]) - 1e-4, "An EM step lowers the likelihood.")
    fit.model.replace()  # the constructor must accept the result
    if fit.converged:
        _require(
            abs(slopes_at(fit.model)) < 2e-3 * float(fit.num_observations), "EM stops where the gradient is not 0."
        )
    both = jax.tree.map(lambda *leaves: jnp.stack(leaves), model.named_after(data.steps), fit.model)
    totals = jax.jit(jax.vmap(log_likelihood, (0, None)))(both, data)
    _require(np.allclose(totals, history[[0, -1]], rtol=1e-4), "Likelihoods under vmap differ from those without.")


def check_transition(transition: Transition, *, covariates: Any = None, times: Native = None) -> None:
    """Run `check_model` on an HMM with this transition structure, and test its `permute`."""
    size, runs = transition.num_states, transition.inner.emitting.sizes()
    model = HMM(np.full(size, 1 / size), transition, Normal(3.0 * np.arange(runs), np.ones(runs)))
    check_model(model, covariates=covariates, times=times)
    try:
        permuted = model.permute(jnp.array([1, 0, *range(2, size)]))
    except ValueError:  # its states have an order of their own
        return
    data = _draw(1, model, covariates, times)
    totals = [log_likelihood(each, data) for each in (model, permuted)]
    _require(
        np.isclose(totals[0], totals[1], rtol=1e-4),
        "permute does not renumber the states; define it, or have it raise.",
    )
