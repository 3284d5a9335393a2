"""Markov chains over symbols that are observed."""

import collections
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.chain.definition import Chain
from jhmm.chain.expectations import Expected
from jhmm.chain.operators import Redraw
from jhmm.data.arrays import name_step
from jhmm.data.containers import Steps
from jhmm.data.levels import Levels, numbers_of, to_column
from jhmm.emissions.categorical import Categorical
from jhmm.emissions.grams import BEFORE_START, Grams
from jhmm.memory import TooLargeError, require_room
from jhmm.models.base import Generative, Moves
from jhmm.models.hmm import HMM
from jhmm.models.starts import Blueprint, Draw, MakeEmission
from jhmm.parameters.checks import read_nonnegative, read_probabilities, rounded_inward, same_states, stored
from jhmm.parameters.part import Problem
from jhmm.struct import Tree
from jhmm.transitions.dense import read_matrix
from jhmm.transitions.long_run import long_run_stays, stays_of
from jhmm.transitions.sparse import Sparse

MAX_MOVES = 1 << 22  # between contexts, where they must all be listed


class _Automaton(NamedTuple):
    """A first-order chain over as much of the recent past as can still matter. State 0 is before the start."""

    symbols: np.ndarray  # [S], the last of each state
    moves: Any  # a SciPy sparse matrix, [S, S]


class MarkovChain(Generative):
    """A Markov chain of order k over V observed symbols, from `jhmm.fit_markov_chain` or `from_matrix`.

    A symbol's context is the k symbols before it. The chain stores only the contexts that were seen; after any other,
    all symbols are equally likely. The first k symbols of a sequence have shorter contexts of their own.

    It has no hidden states. To sum over gaps, decode them, or forecast more than one step, use `to_hmm()`.
    """

    emission: Grams

    @classmethod
    def from_counts(
        cls,
        grams: np.ndarray,
        counts: np.ndarray,
        num_symbols: int,
        pseudo_count: float = 0,
        symbols: Levels | None = None,
    ) -> Self:
        """Return the chain with the given counts of n-grams.

        Args:
            grams: Each row is a context, oldest symbol first, and the symbol that followed, [n, k + 1]. A -1 stands
                for a step before the start.
            counts: How often each row occurred, [n].
            num_symbols: The size of the alphabet, V.
            pseudo_count: Added for every symbol after every context that occurs.
            symbols: The names of the V symbols.
        """
        pseudo_count = read_nonnegative(pseudo_count, "pseudo_count", "")
        others = np.concatenate([grams[:, :-1], np.full((len(grams), 1), num_symbols)], 1)
        rows, places = np.unique(np.concatenate([grams, others]), axis=0, return_inverse=True)
        is_last = rows[:, -1] == num_symbols
        contexts = np.cumsum(is_last) - is_last
        unlisted = num_symbols + 1 - np.bincount(contexts)[contexts]
        counts = np.bincount(places[: len(grams)], counts, len(rows)) + pseudo_count * np.where(is_last, unlisted, 1)
        probs = counts / np.bincount(contexts, counts)[contexts]
        return cls(Grams(stored(rows, np.int32), stored(rounded_inward(probs)), num_symbols, symbols=symbols))

    @classmethod
    def from_matrix(cls, initial: Any, matrix: Any) -> Self:
        """Return the chain of order 1 with a concrete `initial` [V] and `matrix` [V, V].

        >>> import jhmm
        >>> chain = jhmm.MarkovChain.from_matrix([1, 0], [[0.5, 0.5], [1, 0]])
        >>> print(f"{jhmm.log_likelihood(chain, [0, 1, 0]):.3f} {chain.stationary()[0]:.3f}")
        -0.693 0.667
        """
        initial, matrix = read_probabilities(initial, "initial", "V"), read_matrix(matrix)
        same_states(initial=len(initial), matrix=len(matrix))
        table = np.vstack([initial, matrix])
        return cls.from_counts(np.argwhere(table > 0) + np.array([BEFORE_START, 0]), table[table > 0], len(initial))

    @property
    def order(self) -> int:
        """The number of symbols in a context, k."""
        return self.emission.order

    @property
    def num_symbols(self) -> int:
        """The size of the alphabet, V."""
        return self.emission.num_symbols

    @property
    def symbols(self) -> Levels | None:
        """The names of the V symbols, where it was fitted to text or categories."""
        return self.emission.symbols

    @property
    def num_states(self) -> int:
        return 1

    @property
    def is_stacked(self) -> bool:
        return self.emission.probs.ndim > 1

    def probs_after(self, symbols: Any) -> Array:
        """Return the distribution of the next symbol, [V], after a sequence of symbols. Only its last k matter."""
        past = self.emission.encode(to_column(symbols, "symbols"), name_step)
        return self.emission.following(jnp.asarray(numbers_of(past, "symbols")))

    def dynamics(self) -> Chain:
        return Chain(jnp.zeros(1), Redraw(jnp.zeros(1)), None, self.view)

    def summarize_moves(self, expected: Expected) -> tuple[Any, Any]:
        return None, None

    def problems_of_moves(self, starts: Tree, moves: Tree) -> dict[str, Problem]:
        return {}

    @classmethod
    def blueprint(cls, make_emission: MakeEmission, steps: Steps, num_states: Any, **options: Any) -> Blueprint:
        raise ValueError("fit cannot build a MarkovChain; use jhmm.fit_markov_chain.")

    def start(self, draw: Draw) -> Self:
        raise ValueError("A MarkovChain has no random starts.")

    def dwell_times(self, covariates: Tree) -> Array:
        if self.order <= 1:
            return stays_of(self.moves_to_show(None)[0].table)
        contexts = self.to_hmm()
        return long_run_stays(contexts.transition.operator(), vars(contexts.emission)["probs"])

    def moves_to_show(self, covariates: Tree) -> dict[int, Moves]:
        shape = (self.num_symbols,) * max(self.order, 1)
        require_room((*shape, self.num_symbols, self.order + 1), "The table of all contexts")
        return {0: Moves(jax.vmap(self.emission.following)(np.array(list(np.ndindex(shape)))).reshape(*shape, -1))}

    def _automaton(self) -> _Automaton:
        from scipy.sparse import csr_array  # slow to import

        order, size = self.order, self.num_symbols
        listed: dict[tuple[int, ...], dict[int, float]] = collections.defaultdict(dict)
        for (*context, symbol), prob in zip(self.emission.grams.tolist(), self.emission.probs.tolist(), strict=True):
            listed[tuple(context)][symbol] = prob
        beginnings = {context[:length] for context in listed for length in range(1, order + 1)}
        states, edges = [(BEFORE_START,) * max(order, 1)], []
        numbers = {states[0]: 0}
        for number, state in enumerate(states):  # which grows as more are reached
            probs = listed.get(state if order else (), {size: 1.0})
            rest = probs[size] / max(size + 1 - len(probs), 1)
            for symbol in range(size) if rest else probs.keys() - {size}:
                recent = (*state, symbol)[-max(order, 1) :]
                while len(recent) > 1 and recent not in beginnings:
                    recent = recent[1:]
                if (prob := probs.get(symbol, rest)) > 0:
                    if numbers.setdefault(recent, len(states)) == len(states):
                        states.append(recent)
                    edges.append((prob, number, numbers[recent]))
            if len(edges) > MAX_MOVES:
                raise TooLargeError(
                    f"The chain has over {MAX_MOVES:,} moves between contexts; lower its order or its prior."
                )
        weights, *ends = zip(*edges, strict=True)
        moves = csr_array((weights, tuple(ends)), (len(states), len(states)))
        return _Automaton(np.array([state[-1] for state in states]), csr_array(moves / moves.sum(1)[:, None]))

    def to_hmm(self) -> HMM:
        """Return the HMM with the same likelihood. Each state is a context, and emits its own last symbol."""
        symbols, moves = self._automaton()
        require_room((len(symbols), self.num_symbols), "The emission's table")
        inner = moves[1:, 1:]
        counts = np.diff(inner.indptr)
        used = np.arange(counts.max()) < counts[:, None]
        successors, probs = np.zeros(used.shape, int), np.zeros(used.shape)
        successors[used], probs[used] = inner.indices, inner.data
        emission = Categorical(symbols[1:, None] == np.arange(self.num_symbols), self.symbols)
        return HMM(moves[[0], 1:].toarray()[0], Sparse(successors, probs), emission)

    def stationary(self) -> Array:
        """Return each symbol's share in the long run, [V]."""
        from scipy.sparse import csgraph, eye_array, linalg  # slow to import

        symbols, moves = self._automaton()
        count, classes = csgraph.connected_components(moves, connection="strong")
        left, entered = (classes[ends] for ends in moves.nonzero())
        closed = np.setdiff1d(np.arange(count), left[left != entered])
        if len(closed) > 1:
            raise ValueError(
                "The chain has no unique stationary distribution, as it can end up in separate sets of contexts."
            )
        kept = np.flatnonzero(classes == closed[0])
        moves, probs = moves[kept][:, kept], np.full(len(kept), 1 / len(kept))
        # A chain that mixes well settles quickly. One that does not has few moves, and suits elimination.
        for _ in range(1000 * (len(kept) > 1000)):
            probs = (probs + probs @ moves) / 2
        if len(kept) > 1 and (len(kept) <= 1000 or abs(probs @ moves - probs).sum() > 1e-12):
            probs = np.append(
                1, linalg.spsolve((eye_array(len(kept)) - moves.T).tocsc()[1:, 1:], moves[[0], 1:].toarray()[0])
            )
        return stored(np.bincount(symbols[kept], probs / probs.sum(), self.num_symbols))
