"""A first state that depends on covariates."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jhmm.chain.expectations import Expected
from jhmm.chain.views import View
from jhmm.data.containers import Steps
from jhmm.data.factors import GivenFactors
from jhmm.initials.base import Initial, Opening, entering
from jhmm.parameters.fields import parameter
from jhmm.parameters.logits import Logits
from jhmm.struct import Tree, static
from jhmm.summaries import Rows
from jhmm.transitions.base import InnerStates


def _log_probs(view: View, initial: "Softmax", inputs: Steps) -> Array:
    return view.spread(initial.log_probs(inputs).T).T


class Softmax(Logits, Initial):
    """Probabilities of K states that depend on covariates x, by multinomial logistic regression.

        p(state k | x) = softmax(intercepts + weights @ x)[k]

    As a model's `initial`, it reads the covariates of the first step. It can also be the `weights` of a `jhmm.Mixture`
    or an `HMMMixture`. Training holds the logit of state 0 at zero, so that state is the reference.

    Attributes:
        weights: The effects of P covariates, [K, P].
        intercepts: The logits where the covariates are 0, [K].
        columns: The names of those covariates in a dict or a table. By default all are read, by position.
        factors: The levels of each text or categorical covariate, by name. The first level is the reference.
    """

    weights: Array = parameter("real", 0, axes="K P")
    intercepts: Array = parameter("real", 0, axes="K")
    columns: tuple[str, ...] | None = static(default=None)
    factors: GivenFactors = static(default=None)

    def probs_at(self, covariates: Any) -> Array:
        """Return the probabilities at covariates [T, P], as [T, K], or at one row [P], as [K]."""
        return self.at(covariates)

    def usual_reference(self) -> np.ndarray:
        return np.arange(self.num_states) == 0

    def opening(self, inner: InnerStates, transition: Tree) -> Opening:
        return Opening(entering(jnp.zeros(self.num_states), inner), Partial(_log_probs, inner.shown, self))

    def statistics(self, expected: Expected, view: View, transition: Tree) -> Rows:
        firsts = view.marginals(expected.marginals, None) * expected.starts[:, None]
        return Rows(self.select(expected.inputs.covariates), firsts)
