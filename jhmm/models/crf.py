"""The linear-chain conditional random field."""

from collections.abc import Iterable
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jhmm.chain.definition import Chain
from jhmm.chain.operators import Matrix
from jhmm.chain.views import View
from jhmm.data.containers import Steps
from jhmm.emissions.categorical import Categorical
from jhmm.models.base import Model, require_model
from jhmm.models.features import Features, SparseFeatures
from jhmm.models.hmm import HMM
from jhmm.numerics import finite_max, is_traced, namespace, safe_log
from jhmm.parameters.checks import read_count, read_log_weights, same_states, stored
from jhmm.parameters.fields import parameter
from jhmm.struct import static
from jhmm.transitions.base import as_log_weights

Move = tuple[int | None, int | None]
"""From one state to the next. None stands for the outside of the sequence."""

_PLACES: dict[str, Any] = {"initial": np.s_[-1, :-1], "transition": np.s_[:-1, :-1], "final": np.s_[:-1, -1]}
"""Where each field lies in a table of moves, [K + 1, K + 1], whose last row and column are the outside."""


def _table_of(moves: Iterable[Move], size: int) -> np.ndarray:
    table = np.zeros((size + 1, size + 1), bool)
    for move in moves:
        table[tuple(size if state is None else state for state in move)] = True
    return table


def _read_moves(moves: Any, size: int) -> list[Move]:
    checked: list[Any] = []
    for move in moves:
        states = tuple(move) if isinstance(move, Iterable) else ()
        states = tuple(None if state is None else read_count(state, "A state in forbidden", 0) for state in states)
        if len(states) != 2 or states == (None, None) or any(state is not None and state >= size for state in states):
            raise ValueError(
                f"forbidden holds {move!r}, but a move is a pair of states from 0 to {size - 1}, or (None, state) "
                "for a start, or (state, None) for an end."
            )
        checked.append(states)
    return checked


def _scores(features: Features, steps: Steps) -> Array:
    scores = features.scores(steps)
    # The shift cancels, and leaves the two log-partitions, whose difference is wanted, less to round.
    return View((features.num_states,)).restrict(scores - finite_max(scores, 1), steps.labels, steps.allowed)


class CRF(Model):
    """A linear-chain conditional random field: a model of the labels y given the features x.

        p(y | x) = exp(initial[y_1] + sum_t score(x_t, y_t) + sum_{t > 1} transition[y_{t-1}, y_t] + final[y_T]) / Z(x)

    `log_likelihood` gives log p(labels | x), summed over any labels that are unknown. A path's `.log_prob` is
    conditional on x too. Train it with `fit_gradient`.

    Args:
        initial: The weight of each first state, [K]. Weights are any real numbers.
        transition: The weight of each move, [K, K], from the row's state to the column's. A structure from
            `jhmm.transitions` stands for the logarithm of its matrix.
        features: What scores each step: `jhmm.SparseFeatures(weights)`, `jhmm.DenseFeatures(weights)` or
            `jhmm.GivenScores(K)`.
        final: The weight of each last state, [K], if there are to be any.
        forbidden: Moves `(from, to)` that no path makes. `(None, k)` forbids starting in state k, and `(k, None)`
            ending there. A weight of -inf forbids its move too: it joins this list and is stored as 0, so that any
            optimiser can work on the CRF itself.

    >>> import jhmm
    >>> model = jhmm.CRF([0, 0], [[0, 0], [0, 0]], jhmm.GivenScores(2), forbidden=[(0, 1)])
    >>> jhmm.viterbi(model, jhmm.sequence([[1, 0], [0, 3]])).states.tolist()
    [1, 1]
    """

    initial: Array = parameter("log weight", axes="K")
    transition: Array = parameter("log weight", axes="K K")
    features: Features
    final: Array | None = parameter("log weight", axes="K", default=None)
    forbidden: tuple[Move, ...] = static(default=())
    observed = "features"

    def __init__(
        self, initial: Any, transition: Any, features: Features, final: Any = None, forbidden: Iterable[Move] = ()
    ) -> None:
        if not isinstance(features, Features):
            raise ValueError(
                f"features is a {type(features).__name__}, but must be jhmm.SparseFeatures(weights), "
                "jhmm.DenseFeatures(weights) or jhmm.GivenScores(num_states)."
            )
        weights = {"initial": read_log_weights(initial, "initial", "K")}
        weights["transition"] = read_log_weights(as_log_weights(transition), "transition", "K, K")
        if final is not None:
            weights["final"] = read_log_weights(final, "final", "K")
        size = features.num_states
        same_states(features=size, **{name: len(values) for name, values in weights.items()})
        if weights["transition"].shape != (size, size):
            raise ValueError(f"transition has shape {weights['transition'].shape}, but must be square, [K, K].")

        table = _table_of(_read_moves(forbidden, size), size)
        for name, values in weights.items():
            if not is_traced(values):  # a traced -inf stays where it is, and forbids all the same
                table[_PLACES[name]] |= values == -np.inf
            weights[name] = stored(namespace(values).where(table[_PLACES[name]], 0, values))
        moves = tuple(tuple(None if state == size else state for state in move) for move in np.argwhere(table).tolist())
        self._assign(**{"final": None} | weights, features=features, forbidden=moves)

    @classmethod
    def zeros(cls, features: Features, forbidden: Iterable[Move] = ()) -> Self:
        """Return a CRF to train from, with initial, transition and final weights of 0."""
        size = getattr(features, "num_states", 1)  # the constructor refuses what has none
        return cls(np.zeros(size), np.zeros((size, size)), features, np.zeros(size), forbidden)

    @classmethod
    def from_hmm(cls, model: HMM) -> Self:
        """Return the CRF with the p(y | x) of an HMM with `Categorical` emissions. It takes the same symbols."""
        require_model(model)
        if not (isinstance(model, HMM) and isinstance(model.emission, Categorical) and model.transition.is_simple):
            raise ValueError("from_hmm takes an HMM with Categorical emissions and one constant transition matrix.")
        if model.emission.symbols is not None:
            raise ValueError("A CRF takes symbols by their numbers; drop the emission's with .replace(symbols=None).")
        features = SparseFeatures(safe_log(model.emission.probs).T)
        final = None if model.final is None else safe_log(model.final)
        return cls(safe_log(model.initial_probs), model.transition, features, final)

    @property
    def num_states(self) -> int:
        return self.initial.shape[-1]

    @property
    def is_stacked(self) -> bool:
        return self.initial.ndim > 1

    def _own(self) -> dict[str, tuple[Any, np.ndarray]]:
        """Return the chain's fields, each with where it is forbidden."""
        table = _table_of(self.forbidden, self.num_states)
        return {name: (getattr(self, name), table[place]) for name, place in _PLACES.items()}

    def log_weights(self) -> tuple[Array, Array, Array]:
        """Return the initial, transition and final weights with -inf where forbidden, as `jhmm.chain` takes them."""
        initial, transition, final = (
            jnp.where(barred, -jnp.inf, 0.0 if values is None else values) for values, barred in self._own().values()
        )
        return initial, transition, final

    def dynamics(self) -> Chain:
        # The recursions take weights of at most 0. Every path gains a shift alike, so it cancels.
        initial, transition, final = (values - finite_max(values) for values in self.log_weights())
        return Chain(initial, Matrix(transition), None, self.view, final, conditional=True)

    def chain(self, inputs: Steps) -> Chain:
        return self.dynamics().replace(scorer=Partial(_scores, self.features))

    def fixed_entries(self) -> dict[str, np.ndarray]:
        return {name: barred for name, (values, barred) in self._own().items() if values is not None}

    def permute(self, order: Array) -> Self:
        initial, transition, final = (values[order] for values in self.log_weights())
        if self.final is not None or is_traced(order):
            return type(self)(initial, transition[:, order], self.features.permute(order), final)
        ends = [(new, None) for new, old in enumerate(order.tolist()) if (old, None) in self.forbidden]
        return type(self)(initial, transition[:, order], self.features.permute(order), None, ends)
