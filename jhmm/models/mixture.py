"""The mixture model, whose rows are independent."""

from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jhmm.chain.definition import Chain
from jhmm.chain.expectations import Expected
from jhmm.chain.operators import Redraw
from jhmm.data.containers import Steps
from jhmm.data.labels import says_anything
from jhmm.emissions.base import Emission
from jhmm.emissions.independent import require_emission
from jhmm.initials.base import as_initial, read_initial
from jhmm.initials.softmax import Softmax
from jhmm.models.base import Generative, Moves
from jhmm.models.starts import Blueprint, Draw, MakeEmission, instance_of, is_template
from jhmm.parameters.checks import same_states
from jhmm.parameters.part import Part, Problem
from jhmm.struct import Tree
from jhmm.transitions.base import InnerStates, require_covariates
from jhmm.transitions.long_run import stays_of


class Mixture(Generative):
    """A mixture model: each row comes from one of K components, independently of the other rows.

        p(x_t) = sum_k weights[k] p(x_t | component k)

    The components are its states, so `smooth(...).marginals` are the responsibilities.

    Args:
        weights: The components' probabilities, [K], or a `jhmm.Softmax` of covariates for a mixture of experts.
        emission: A family from `jhmm.emissions`. With an `Independent` one, the model is naive Bayes.

    >>> import jhmm
    >>> jhmm.viterbi(jhmm.Mixture([0.5, 0.5], jhmm.emissions.Poisson([1, 9])), [0, 12, 2]).states.tolist()
    [0, 1, 0]
    """

    weights: Array | Softmax
    emission: Emission
    options = ("weights",)

    def __init__(self, weights: ArrayLike | Softmax, emission: Emission) -> None:
        part = read_initial(weights, "weights")
        same_states(**part.sizes("weights", None), emission=require_emission(emission, "emission").num_states)
        self._assign(weights=part.as_field(), emission=emission)

    @classmethod
    def blueprint(
        cls, make_emission: MakeEmission, steps: Steps, num_states: int, weights: Any = None, **_: Any
    ) -> Blueprint:
        given = np.full(num_states, 1 / num_states) if weights is None else instance_of(weights, steps, num_states)
        return Blueprint(cls(given, make_emission(num_states)), frozenset(), weights is None or is_template(weights))

    def start(self, draw: Draw) -> Self:
        (uniforms,) = draw.uniforms(2 + 2 * self.num_states)
        return self.replace_unchecked(emission=draw.emission(self.emission, uniforms, timed=False))

    @property
    def num_states(self) -> int:
        return as_initial(self.weights).num_states

    @property
    def is_stacked(self) -> bool:
        return as_initial(self.weights).is_stacked

    def members(self) -> dict[str, Part]:
        return {"weights": as_initial(self.weights), "emission": self.emission}

    def dynamics(self) -> Chain:
        log_weights, opening = as_initial(self.weights).opening(InnerStates(self.view, self.view), None)
        return Chain(log_weights, Redraw(log_weights, opening), None, self.view, None, opening)

    def summarize_moves(self, expected: Expected) -> tuple[Any, Any]:
        # A row with nothing known would only pull the weights back to what they were.
        steps = expected.inputs
        known = self.emission.observed(self.emission.read(steps)) | (
            False if steps.labels is None else says_anything(steps.labels, steps.allowed)
        )
        marginals = expected.marginals * known[:, None]
        return as_initial(self.weights).statistics(expected._replace(marginals=marginals), self.view, None), None

    def problems_of_moves(self, starts: Tree, moves: Tree) -> dict[str, Problem]:
        return self.by_member(weights=starts)

    def dwell_times(self, covariates: Tree) -> Array:
        weights = (
            self.weights.probs_at(require_covariates(covariates)) if isinstance(self.weights, Softmax) else self.weights
        )
        return stays_of(jnp.repeat(weights[..., None, :], self.num_states, -2))

    def moves_to_show(self, covariates: Tree) -> dict[int, Moves]:
        raise ValueError("A Mixture has no probabilities of moving between states, so no matrix to draw.")

    def permute(self, order: Array) -> Self:
        return Part.permute(self, order)
