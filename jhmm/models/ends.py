"""How a chain of K states begins and ends, whatever its inner states."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jhmm.chain.definition import Chain
from jhmm.chain.expectations import Expected
from jhmm.chain.views import View
from jhmm.data.containers import Steps
from jhmm.numerics import is_traced, nan_unless, safe_log
from jhmm.parameters.checks import read_nonnegative, read_probabilities, require, stored
from jhmm.parameters.composite import Probabilities
from jhmm.parameters.tables import log_probabilities
from jhmm.summaries import Rows
from jhmm.transitions.logistic import Softmax


def read_initial(initial: Any, name: str = "initial") -> Array | Softmax:
    """Check the distribution of a first state."""
    return initial if type(initial) is Softmax else stored(read_probabilities(initial, name, "K"))


def size_of(initial: Array | Softmax) -> int:
    """Return K."""
    return (initial if isinstance(initial, Softmax) else Probabilities(initial)).num_states


def is_stacked(initial: Array | Softmax) -> bool:
    """Return whether it has an axis of several models."""
    return (initial.intercepts if isinstance(initial, Softmax) else initial).ndim > 1


def read_final(final: Any) -> Array | None:
    """Check the weights on a last state."""
    if final is None:
        return None
    final = read_nonnegative(final, "final", "K")
    largest = require(final.max(), final.max() > 0, "The largest of final", "so no path can end")
    return stored(nan_unless(largest > 0, final) if is_traced(final) else final)


def _opening(view: View, initial: Softmax, inputs: Steps) -> Array:
    return view.spread(initial.log_probs(inputs).T).T


def chain_from(
    initial: Array | Softmax, operator: Any, view: View, entry: np.ndarray | None = None, final: Array | None = None
) -> Chain:
    """Return a chain without a scorer. `entry`, [K], lists the inner states to begin in, if not all."""
    varies = isinstance(initial, Softmax)
    log_initial = jnp.zeros(initial.num_states) if isinstance(initial, Softmax) else log_probabilities(initial)
    if entry is not None:
        log_initial = jnp.full(view.size, -jnp.inf).at[entry].set(log_initial)
    log_final = None if final is None else view.spread(safe_log(final)[None])[0]
    return Chain(log_initial, operator, None, view, log_final, Partial(_opening, view, initial) if varies else None)


def initial_statistics(initial: Any, expected: Expected, view: View) -> Array | Rows:
    """Return what the M-step of the initial distribution takes."""
    if not isinstance(initial, Softmax):
        return view.marginals(expected.initial[None], None)[0]
    firsts = view.marginals(expected.marginals, None) * expected.starts[:, None]
    return Rows(initial.select(expected.inputs.covariates), firsts)
