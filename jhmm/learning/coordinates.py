"""A model as a function of unconstrained numbers, for optimisers and for the Hessian."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree
from jax.tree_util import Partial

from jhmm.data.arrays import to_float
from jhmm.learning.setup import read_plan, with_ties_met
from jhmm.models.base import Model, require_model
from jhmm.models.preparation import read_covariates
from jhmm.parameters.constraints import Scaling
from jhmm.parameters.reading import PathsLike, TiesLike
from jhmm.parameters.rules import Rules
from jhmm.parameters.space import Free, Space
from jhmm.struct import Tree


def _in_working_precision(leaf: Array) -> Array:
    return leaf.astype(float) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf


def rebuilt(model: Model, space: Space, free: Free) -> Model:
    """Return the model at some unconstrained numbers."""
    return model.with_fields(space.values(free))


def space_of(model: Model, rules: Rules, covariates: Tree) -> Space:
    """Return the values that a model may take, in units that suit any rows of covariates."""
    space = Space.of(model, rules)
    if covariates is None:
        return space
    covariates = jax.tree.map(to_float, read_covariates(model, covariates))
    return space.scaled(lambda _, slopes: slopes.select and Scaling.of(slopes.select(covariates)))


class Coordinates(NamedTuple):
    """The unconstrained numbers that have any effect, as one vector."""

    space: Space
    places: np.ndarray  # among all

    @classmethod
    def of(cls, model: Model, rules: Rules, covariates: Tree) -> Self:
        """Return those about a model, as `space_of` does."""
        space = space_of(model, rules, covariates)
        masks = [each.ravel() for each in jax.tree.leaves(space.effective())]
        return cls(space, np.flatnonzero(np.concatenate([[], *masks])))

    def values(self, point: Array) -> dict[str, Array]:
        """Return the fields at a point."""
        zeros, unravel = ravel_pytree(self.space.origin())
        return self.space.values(unravel(point if len(point) == len(zeros) else zeros.at[self.places].set(point)))

    def usable(self) -> Array:
        """Return the coordinates that are enough to reach every value."""
        return ravel_pytree(self.space.independent())[0][self.places].astype(bool)


def unconstrain(
    model: Model, freeze: PathsLike = (), covariates: Any = None, *, tie: TiesLike = ()
) -> tuple[Free, Callable[[Free], Any]]:
    """Turn a model into unconstrained arrays, for an optimiser or a sampler of your own.

    Args:
        model: The model to start from.
        freeze: The fields or entries to leave out, as for `fit_em`.
        covariates: Some rows of covariates. If given, weights move in units that suit their scale.
        tie: The entries that share a value, as for `fit_em`.

    Returns:
        `(free, rebuild)`. `free` is a dict of arrays by path, and `rebuild(free)` is a valid model for any values of
            them. They measure the change from `model`, so they start at zero, and belong only with their own `rebuild`.
            Their units do not depend on the scale of the observations. `rebuild` keeps zeros, ties and frozen entries,
            so some entries of `free` have no effect.

    >>> import jax, jhmm
    >>> free, rebuild = jhmm.unconstrain(jhmm.HMM([1], [[1]], jhmm.emissions.Poisson([2])))
    >>> slope = jax.grad(lambda free: jhmm.log_likelihood(rebuild(free), [5]))(free)
    >>> print(f"{slope['emission.rates'][0]:.3f}")
    3.000
    """
    require_model(model)
    plan = read_plan(model, freeze=freeze, tie=tie)
    model = with_ties_met(jax.tree.map(_in_working_precision, model), plan)
    space = space_of(model, plan.rules, covariates)
    return space.origin(), Partial(rebuilt, model, space)
