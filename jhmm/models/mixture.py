"""The mixture model, whose rows are independent."""

from typing import Any, Self

import numpy as np
from jax import Array

from jhmm.chain.definition import Chain
from jhmm.chain.expectations import Expected
from jhmm.chain.operators import Redraw
from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission
from jhmm.emissions.independent import require_emission
from jhmm.models import ends
from jhmm.models.base import Model, Statistics
from jhmm.models.starts import Blueprint, Draw, MakeEmission, instance_of, is_template
from jhmm.parameters.checks import same_states
from jhmm.parameters.part import Rules
from jhmm.transitions.logistic import Softmax


class Mixture(Model):
    """Every row draws one of K components by itself. `smooth(...).marginals` are the responsibilities.

    Args:
        weights: The components' probabilities, [K], or a `jhmm.Softmax` of covariates for a mixture of experts.
        emission: A family from `jhmm.emissions`. With an `Independent` one this is naive Bayes.

    >>> import jhmm
    >>> jhmm.viterbi(jhmm.Mixture([0.5, 0.5], jhmm.emissions.Poisson([1, 9])), [0, 12, 2]).states.tolist()
    [0, 1, 0]
    """

    weights: Array | Softmax
    emission: Emission
    learned = ("weights", "emission")

    def __init__(self, weights: Any, emission: Emission) -> None:
        weights = ends.read_initial(weights, "weights")
        same_states(weights=ends.size_of(weights), emission=require_emission(emission, "emission").num_states)
        self._assign(weights=weights, emission=emission)

    @classmethod
    def blueprint(cls, make_emission: MakeEmission, steps: Steps, num_states: int, weights: Any = None) -> Blueprint:
        given = np.full(num_states, 1 / num_states) if weights is None else instance_of(weights, steps, num_states)
        return Blueprint(cls(given, make_emission(num_states)), frozenset(), weights is None or is_template(weights))

    def start(self, draw: Draw) -> Self:
        (uniforms,) = draw.uniforms(2 + 2 * self.num_states)
        return self.replace_unchecked(emission=draw.emission(self.emission, uniforms, timed=False))

    @property
    def num_states(self) -> int:
        return ends.size_of(self.weights)

    @property
    def is_stacked(self) -> bool:
        return ends.is_stacked(self.weights)

    def dynamics(self) -> Chain:
        chain = ends.chain_from(self.weights, None, self.view)
        return chain.replace(transition=Redraw(chain.log_initial, chain.opening))

    def summarize_moves(self, expected: Expected) -> tuple[Any, Any]:
        # A row with nothing known would only pull the weights back to what they were.
        steps = expected.inputs
        known = self.emission.observed(self.emission.read(steps)) | (
            False if steps.labels is None else steps.labels >= 0
        )
        marginals = expected.marginals * known[:, None]
        return ends.initial_statistics(self.weights, expected._replace(marginals=marginals), self.view), None

    def update(self, statistics: Statistics, rules: Rules) -> Self:
        return self.update_members({"weights": statistics.initial, "emission": statistics.emission}, rules)

    def permute(self, order: Array) -> Self:
        return self.with_members({name: member.permute(order) for name, member in self.members().items()})
