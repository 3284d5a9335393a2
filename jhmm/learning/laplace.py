"""The likelihood with each group's deviations integrated out, by Laplace's method.

With l the log-likelihood of a group, u its most probable deviations, and s their scales, that group's term is

    l(u) - sum(u^2 / 2 s^2 + log s) - log det(diag(1 / s^2) - l''(u)) / 2.

Its gradient needs third derivatives of l. Those that JAX takes through the recursions are slow to compile and to run,
but the gradient of l is one smoothing pass. So that is differenced, in float64, along the Q axes of each group's
posterior: 2 Q + 1 passes give both l'' and the slope of its determinant. A pass is a `vmap` over sequences, and
the small matrices stay in NumPy. Everything here is to be called with float64 enabled.
"""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.data.containers import Batch
from jhmm.engine import Packed, compiled
from jhmm.inference.queries import log_probs
from jhmm.learning.coordinates import Coordinates
from jhmm.learning.groups import Groups, RandomEffectsFit
from jhmm.models.base import Model
from jhmm.parameters.deviations import Deviations
from jhmm.parameters.rules import Rules
from jhmm.parameters.space import log_prior
from jhmm.struct import Struct, Tree

SPACING = 3e-3  # of the differences, in standard deviations of a posterior
MAX_STEPS, MAX_RETREATS = 50, 12  # in the search for the modes
REACH = 4.0  # the longest first step of that search, in scales
FLAT, LEAST_PRECISION = 0.5, 1e-3  # of a posterior, as shares of the prior's precision


class Population(Struct):
    """The population's model as a function of P unconstrained numbers, and a group's as one of Q more."""

    start: Model
    rules: Rules
    covariates: Tree  # some rows, which tell the units of slopes
    deviations: Deviations

    def at(self, point: Array) -> Model:
        """Return the population's model."""
        return self.start.with_fields(Coordinates.of(self.start, self.rules, self.covariates).values(point))


@functools.partial(compiled, runs=200)
def _passes(population: Population, point: Array, deviations: Array, sequences: Packed) -> Array:
    """Return each sequence's log-likelihood, and then its gradient by the point and its deviations, [N, 1 + P + Q]."""

    def log_likelihood(point: Array, deviations: Array, packed: Packed) -> Array:
        return log_probs(population.deviations.applied(population.at(point), deviations), packed)[0]

    values, slopes = jax.vmap(jax.value_and_grad(log_likelihood, (0, 1)), (None, 0, 0))(point, deviations, sequences)
    return jnp.concatenate([values[:, None], *slopes], 1)


@functools.partial(compiled, runs=1)
def _log_prior(population: Population, point: Array) -> tuple[Array, Array]:
    return jax.value_and_grad(lambda point: log_prior(population.at(point), population.rules))(point)


@functools.partial(compiled, runs=1)
def _usable(population: Population) -> Array:
    return Coordinates.of(population.start, population.rules, population.covariates).usable()


class _Posteriors(NamedTuple):
    """The normal approximations of G posteriors, by their principal axes.

    Where a mode is about to vanish it turns flat, and Laplace's formula would reward that without bound. So below
    `FLAT`, the logarithm of a precision goes on as a parabola.
    """

    directions: np.ndarray  # [G, Q, Q], as columns, times the scales
    precisions: np.ndarray  # [G, Q], as shares of the prior's

    @classmethod
    def of(cls, curvatures: np.ndarray, scales: np.ndarray) -> Self:
        """Away from a mode the surface may bend upwards. The curvature's size then serves, as in `newton`."""
        precisions, directions = np.linalg.eigh(np.eye(len(scales)) + scales[:, None] * curvatures * scales)
        return cls(scales[:, None] * directions, np.maximum(abs(precisions), LEAST_PRECISION))

    def log_determinants(self) -> np.ndarray:
        """Return those of the precisions, [G]."""
        return (np.log(np.maximum(self.precisions, FLAT)) + np.minimum((self.precisions / FLAT) ** 2 - 1, 0) / 2).sum(1)

    def variances(self) -> np.ndarray:
        """Return the derivative of that by each precision, [G, Q]: its inverse, unless it is flat."""
        return self.precisions / np.maximum(self.precisions, FLAT) ** 2

    def axes(self) -> np.ndarray:
        """Return columns of one standard deviation by those variances, [G, Q, Q]."""
        return self.directions * np.sqrt(self.variances())[:, None]

    def solve(self, slopes: np.ndarray) -> np.ndarray:
        """Return Newton's steps for slopes [G, Q]."""
        return _times(self.directions, _times(self.directions.mT, slopes) / self.precisions)


def _times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.einsum("gij,gj->gi", matrices, vectors)


class Estimate(NamedTuple):
    """Laplace's approximation at a point: the P coordinates of the population, and the logarithms of Q scales."""

    point: np.ndarray
    log_likelihood: float
    objective: float  # with the log prior
    gradient: np.ndarray
    modes: np.ndarray  # [G, Q]
    curvatures: np.ndarray  # [G, Q, Q], -l''
    mixed: np.ndarray  # [G, Q, P], the derivatives of l by a deviation and a coordinate


class Laplace:
    """The marginal likelihood of some groups."""

    def __init__(self, population: Population, groups: Groups) -> None:
        self.population, self.groups, usable = population, groups, np.asarray(_usable(population))
        self.size = len(usable)  # P
        self.usable = np.concatenate([usable, np.ones(population.deviations.size, bool)])
        self._on_device = jax.device_put(population)

    @classmethod
    def of(cls, model: Model, batch: Batch, rules: Rules, deviations: Deviations, groups: np.ndarray | None) -> Self:
        """Return it for coordinates about a model, given the number of each sequence's group."""
        covariates = batch.packed.on_host().some_rows().covariates
        return cls(Population(model, rules, covariates, deviations), Groups.of(batch, groups))

    def _pass(self, point: np.ndarray, deviations: np.ndarray) -> np.ndarray:
        """As `_passes`, by group."""
        own = zip(self.groups.by_stack(deviations), self.groups.stacks, strict=True)
        return self.groups.totals([_passes(self._on_device, point[: self.size], *each) for each in own])

    def _prior(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        if not self.population.rules.priors:
            return 0.0, np.zeros(self.size)
        value, slope = _log_prior(self._on_device, point[: self.size])
        return float(value), np.asarray(slope)

    def _line_search(
        self, point: np.ndarray, deviations: np.ndarray, here: np.ndarray, steps: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Take each group's step, or so much of it as loses nothing. Return the deviations, and the pass at them."""
        scales = np.exp(point[self.size :])

        def heights(found: np.ndarray, deviations: np.ndarray) -> np.ndarray:
            return found[:, 0] - ((deviations / scales) ** 2).sum(1) / 2

        least = heights(here, deviations) - 1e-10 * (1 + abs(here[:, 0]))
        lengths, reach = (abs(each / scales).max(1, keepdims=True) for each in (steps, deviations))
        steps = steps / np.maximum(1, lengths / (REACH + reach))
        for _ in range(MAX_RETREATS):
            there = self._pass(point, deviations + steps)
            if (holds := (heights(there, deviations + steps) >= least)[:, None]).all():
                break
            steps = np.where(holds, steps, steps / 4)
        return np.where(holds, deviations + steps, deviations), np.where(holds, there, here)

    def at(self, point: np.ndarray, modes: np.ndarray, curvatures: np.ndarray, tol: float) -> Estimate | None:
        """Find the modes by Newton's method, from a guess of them and of -l''. Return None if that fails.

        It stops within `tol` standard deviations, and corrects the result for the step that is left.
        """
        size, scales = self.size, np.exp(point[self.size :])
        here, axes = self._pass(point, modes), _Posteriors.of(curvatures, scales).axes()
        for _ in range(MAX_STEPS):
            up, down = (
                np.stack([self._pass(point, modes + side * axis)[:, 1:] for axis in np.moveaxis(axes, 2, 0)], 1)
                for side in (SPACING, -SPACING)
            )
            if not all(np.isfinite(each).all() for each in (here, up, down)):
                return None
            second = np.linalg.solve(axes.mT, (up - down) / (2 * SPACING))  # [G, Q, P + Q]
            curvatures, before = -(second[..., size:] + second[..., size:].mT) / 2, axes
            posteriors, slopes = _Posteriors.of(curvatures, scales), here[:, 1 + size :] - modes / scales**2
            axes, steps = posteriors.axes(), posteriors.solve(slopes)
            turn = np.linalg.solve(axes, before)
            if (steps * slopes).sum(1).max() < tol**2 and abs(turn @ turn.mT - np.eye(len(scales))).max() < tol:
                third = (up + down - 2 * here[:, None, 1:]).sum(1) / (2 * SPACING**2)
                return self._estimate(point, modes, here, second[..., :size], curvatures, third)
            modes, here = self._line_search(point, modes, here, steps)
        return None

    def _estimate(
        self,
        point: np.ndarray,
        near: np.ndarray,
        here: np.ndarray,
        mixed: np.ndarray,
        curvatures: np.ndarray,
        third: np.ndarray,
    ) -> Estimate:
        """Put the terms together, from a pass `near` the modes. `third` is the gradient of -log det / 2 through l''."""
        size, scales = self.size, np.exp(point[self.size :])
        posteriors, slopes = _Posteriors.of(curvatures, scales), here[:, 1 + size :] - near / scales**2
        steps, pulls = posteriors.solve(slopes), posteriors.solve(third[:, size:])
        values = here[:, 0] - (((near / scales) ** 2).sum(1) + posteriors.log_determinants()) / 2
        values += ((slopes / 2 + third[:, size:]) * steps).sum(1)

        # The modes move with the point, by the implicit function theorem, and the determinant moves with them.
        modes = near + steps
        by_coordinate = here[:, 1 : 1 + size] + third[:, :size] + _times(mixed.mT, steps + pulls)
        by_scale = (modes * (modes + 2 * pulls) + _times(posteriors.axes() ** 2, 1 - posteriors.precisions)) / scales**2
        (prior, prior_slope), weights = self._prior(point), self.groups.weights
        gradient = np.concatenate([weights @ by_coordinate + prior_slope, weights @ by_scale])
        total = float(weights @ values)
        return Estimate(point, total, total + prior, np.where(self.usable, gradient, 0), modes, curvatures, mixed)

    def begin(self, scales: np.ndarray, modes: np.ndarray | None = None, tol: float = 1e-2) -> Estimate | None:
        """Return the estimate at the population's start."""
        shape, point = (len(self.groups.weights), len(scales)), np.concatenate([np.zeros(self.size), np.log(scales)])
        return self.at(point, np.zeros(shape) if modes is None else modes, np.zeros((*shape, len(scales))), tol)

    def moved(self, before: Estimate, change: np.ndarray, tol: float = 1e-2) -> Estimate | None:
        """Return the estimate at a point nearby. The search begins where the modes would be if l were quadratic."""
        point, size = before.point + change, self.size
        old, new = np.exp(before.point[size:]), np.exp(point[size:])
        axes = _Posteriors.of(before.curvatures, new).axes()
        slopes = before.mixed @ change[:size] + before.modes * (old**-2 - new**-2)
        return self.at(point, before.modes + _times(axes @ axes.mT, slopes), before.curvatures, tol)

    def rough_information(self, at: Estimate) -> np.ndarray:
        """Return minus the Hessian as it would be if l were quadratic. It takes a pass for each coordinate."""
        size, weights, spacing = self.size, self.groups.weights, 1e-6
        scales = np.exp(at.point[size:])

        def slope(point: np.ndarray) -> np.ndarray:
            return weights @ self._pass(point, at.modes)[:, 1 : 1 + size] + self._prior(point)[1]

        joint, here = np.zeros((size, size)), slope(at.point)
        for place in np.flatnonzero(self.usable[:size]):
            joint[place] = (here - slope(at.point + spacing * (np.arange(len(at.point)) == place))) / spacing
        axes, z = _Posteriors.of(at.curvatures, scales).axes(), at.modes / scales
        shares = (axes @ axes.mT) / scales[:, None] / scales  # of the prior's variance that is left
        forces = np.concatenate([at.mixed, 2 * (z / scales)[..., None] * np.eye(len(scales))], 2)  # on the modes
        information = -np.einsum("g,gqi,gqj->ij", weights, *2 * [axes.mT @ forces], optimize=True)
        information[:size, :size] += (joint + joint.T) / 2
        information[size:, size:] += 2 * np.diag(weights @ (z**2 + shares.diagonal(0, 1, 2)))
        information[size:, size:] -= 2 * np.einsum("g,gij->ij", weights, shares**2)
        return np.where(self.usable[:, None] & self.usable, information, 0)

    def information(self, at: Estimate) -> np.ndarray:
        """Return minus the Hessian, from differences of the gradient. It is NaN if a mode is lost."""
        spacings = 1e-3 / np.sqrt(np.maximum(abs(self.rough_information(at).diagonal()), 1))
        rows = np.zeros(2 * at.point.shape)
        for place in np.flatnonzero(self.usable):
            there = self.moved(at, spacings * (np.arange(len(rows)) == place), 1e-6)
            rows[place] = np.nan if there is None else (at.gradient - there.gradient) / spacings[place]
        return (rows + rows.T) / 2


NO_MODES = (
    "The most probable deviations of some group could not be found, as its likelihood is not smooth or not finite "
    "near the population's model. Start from a fit of all groups together, or give smaller scales=."
)


def deviations_of(fit: RandomEffectsFit, rules: Rules) -> Deviations:
    """Return the deviations that a fit has."""
    return Deviations.of(fit.model, {path: np.asarray(each) > 0 for path, each in fit.scales.items()}, rules)


def approximate(fit: RandomEffectsFit, batch: Batch, rules: Rules) -> tuple[Laplace, Estimate]:
    """Return the approximation at a fit, for data in the same groups, or with each sequence a group if they were."""
    groups, deviations = None if fit.memberships is None else np.asarray(fit.memberships), deviations_of(fit, rules)
    if groups is not None and len(groups) != len(batch):
        raise ValueError(
            f"data has {len(batch)} sequences, but the fit has groups for {len(groups)}. For other data, call "
            "fit_random_effects(fit, data, vary, groups, scales=fit.scales, max_steps=0)."
        )
    laplace = Laplace.of(fit.model, batch, rules, deviations, groups)
    modes = deviations.flat(fit.deviations) if len(fit.groups) == len(laplace.groups.weights) else None
    if (found := laplace.begin(deviations.flat(fit.scales), modes, 1e-6)) is None:
        raise ValueError(NO_MODES)
    return laplace, found
