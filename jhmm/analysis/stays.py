"""How long a state lasts."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jhmm.chain.operators import Operator
from jhmm.engine import compiled
from jhmm.models.base import Model, require_model
from jhmm.models.coupled import CoupledHMM
from jhmm.models.dbn import DBN
from jhmm.models.factorial import FactorialHMM
from jhmm.models.hmm import HMM
from jhmm.models.hmm_mixture import HMMMixture
from jhmm.models.hsmm import HSMM
from jhmm.models.markov import MarkovChain
from jhmm.models.mixture import Mixture
from jhmm.numerics import einsum
from jhmm.transitions.base import Transition
from jhmm.transitions.logistic import Logistic, Softmax
from jhmm.transitions.stationary import MAX_STATES, stationary_distribution


def _of_matrices(matrices: Array) -> Array:
    """Return 1 / (1 - diagonal), for [..., K, K]. Summing the moves away keeps a long stay accurate."""
    stays = jnp.broadcast_to(jnp.eye(matrices.shape[-1], dtype=bool), matrices.shape)
    return 1 / jnp.where(stays, 0, matrices).sum(-1)


def _of_structure(transition: Transition) -> Array:
    leaving = jnp.where(transition.moves() == 0, 0, transition.table()).sum(1)
    return jnp.broadcast_to(1 / leaving, (transition.num_states,))


@compiled
def _long_run(operator: Operator, shown: Any) -> Any:
    """Return each state's share of the time over its rate of being left, given what inner states show, [S, K]."""
    if operator.num_states > MAX_STATES:
        raise ValueError(
            f"These dwell times come from the stationary distribution, which is limited to {MAX_STATES} joint states, "
            f"not {operator.num_states}. Measure the runs of a long jhmm.sample with jhmm.to_segments."
        )
    shares = stationary_distribution(operator)
    flows = shares[:, None] * jnp.exp(operator.log_matrices(None)[..., 0])
    return jax.tree.map(lambda own: einsum("s,sk->k", shares, own) / einsum("sk,st,tk->k", own, flows, 1 - own), shown)


def _of_symbols(model: MarkovChain) -> Array:
    if model.order <= 1:
        return _of_matrices(jax.vmap(model.emission.following)(jnp.arange(model.num_symbols)[:, None]))
    contexts = model.to_hmm()
    return _long_run(contexts.transition.operator(), contexts.emission.probs)  # type: ignore[attr-defined]


def dwell_times(model: Model, covariates: Any = None) -> Any:
    """Return the expected number of steps that a stay in each state lasts, [K]. It is inf for a state never left.

    Several chains give a tuple, a `DBN` a dict of its linking variables, an `HMMMixture` [C, K], and a `MarkovChain`
    the runs of each symbol. Where a move depends on more than the state left, it is the mean over the long run,
    and NaN for a state that has no part in that.

    Args:
        covariates: Where moves depend on some: one row [P] at which they are held, or rows [T, P] for [T, K].

    >>> import jhmm
    >>> jhmm.dwell_times(jhmm.HMM([1, 0], [[0.75, 0.25], [0, 1]], jhmm.emissions.Poisson([1, 5]))).tolist()
    [4.0, inf]
    """
    require_model(model)
    if isinstance(model, HSMM):
        return einsum("kd,d->k", model.duration_probs, jnp.arange(1.0, model.longest + 1))
    if isinstance(model, HMM) and isinstance(model.transition, Logistic):
        return _of_matrices(model.transition.matrix_at(require_covariates(covariates)))
    if isinstance(model, HMM) and model.transition.is_simple:
        return _of_structure(model.transition)
    if isinstance(model, Mixture):
        weights = model.weights
        weights = weights.probs_at(require_covariates(covariates)) if isinstance(weights, Softmax) else weights
        return _of_matrices(jnp.repeat(weights[..., None, :], model.num_states, -2))
    if isinstance(model, HMMMixture):
        return _of_matrices(model.transitions)
    if isinstance(model, FactorialHMM):
        return tuple(map(_of_structure, model.transitions))
    if isinstance(model, MarkovChain):
        return _of_symbols(model)
    if not isinstance(model, HMM | CoupledHMM | DBN):
        raise ValueError(f"A {type(model).__name__} has no probabilities of moving, so it has no dwell times.")
    view = model.view
    shown = view.each(lambda axis: jax.nn.one_hot(view.digit(jnp.arange(view.size), axis), view.shape[axis]))
    return _long_run(model.dynamics().transition, shown)


def require_covariates(covariates: Any) -> Any:
    """Return covariates, for a model whose moves cannot be told without."""
    if covariates is None:
        raise ValueError("This model's moves depend on covariates, so pass the values to hold them at as covariates=.")
    return covariates
