"""Independent chains with one joint observation."""

import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from jhmm.chain.definition import Chain
from jhmm.chain.expectations import Expected
from jhmm.chain.operators import Compound, Step
from jhmm.chain.semirings import Linear, Semiring
from jhmm.chain.views import View
from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission
from jhmm.emissions.by_chain import TOO_MANY_CHAINS, ByChain, JointSize
from jhmm.emissions.independent import require_emission
from jhmm.engine import simulate_path
from jhmm.initials.base import as_initial
from jhmm.memory import require_states
from jhmm.models.base import Moves
from jhmm.models.markovian import Markov, for_each, initial_of, moves_of, structure_of
from jhmm.models.several_chains import SeveralChains
from jhmm.models.starts import Blueprint, Draw, MakeEmission, is_template
from jhmm.parameters.checks import same_states
from jhmm.parameters.part import Problem
from jhmm.struct import Tree
from jhmm.transitions.base import Transition
from jhmm.transitions.dense import Dense, as_transition

MOST_MERGED = 32  # states of neighbouring chains that move as one, since tiny matrix products are slow


class _Product(Compound):
    """One operator for each digit of the inner state, applied in turn."""

    @property
    def num_states(self) -> int:
        return math.prod(chain.num_states for chain in self.operators())

    @property
    def largest_matrix(self) -> int:
        return max(super().largest_matrix, min(self.num_states, MOST_MERGED))

    def step(self, semiring: Semiring, reverse: bool = False) -> Step:
        stages: list[tuple[int, Step]] = []
        for chain in self.operators():
            size, move = chain.num_states, chain.step(semiring, reverse)
            if isinstance(semiring, Linear) and stages and stages[-1][0] * size <= MOST_MERGED:
                matrix = jnp.kron(*(apply(jnp.eye(count), None) for count, apply in (stages.pop(), (size, move))))
                size, move = len(matrix), functools.partial(_times, semiring, matrix)
            stages.append((size, move))

        def move_all(values: Array, inputs: Tree) -> Array:
            for size, apply in stages:  # move the leading digit, and rotate it to the end
                moved = apply(values.reshape(size, -1), None)
                values = moved.reshape(size, -1, values.shape[1]).swapaxes(0, 1).reshape(values.shape)
            return values

        return move_all

    def expand(self, counts: tuple[Array, ...]) -> tuple[Array, ...] | None:
        matrices = tuple(
            own if chain.is_dense else chain.expand(own) for chain, own in zip(self.parts, counts, strict=True)
        )
        return None if any(matrix is None for matrix in matrices) else matrices


def _times(semiring: Semiring, matrix: Array, values: Array, inputs: Tree) -> Array:
    return semiring.matvec(matrix, values)


def _joint_opening(view: View, openings: tuple[Any, ...], inputs: Steps) -> Array:
    scores = [None if each is None else each(inputs).T for each in openings]
    count = next(len(each) for each in scores if each is not None)
    return view.spread(
        tuple(jnp.zeros((count, size)) if each is None else each for each, size in zip(scores, view.shape, strict=True))
    ).T


class FactorialHMM(SeveralChains):
    """A factorial HMM: M hidden chains move independently, and each observation depends on all their states.

    Results and labels are tuples with one entry for each chain. For chains of K states, an exact step costs
    O(M K^(M+1)). For more chains than that allows, see `jhmm.mean_field`.

    Args:
        initials: For each chain m, its distribution of the first state: probabilities [K_m], `jhmm.Stationary()` or a
            `jhmm.Softmax`.
        transitions: For each chain, a matrix [K_m, K_m], or a structure that reads no covariates.
        emission: `AdditiveGaussian`, `NoisyOr`, or any family with a state for each joint state. Joint states are
            numbered as by `np.ravel_multi_index`, so the last chain's state varies fastest.

    >>> import jhmm
    >>> sums = jhmm.emissions.AdditiveGaussian([[[0], [1]], [[0], [10]]], [[0.01]])
    >>> model = jhmm.FactorialHMM([[0.5, 0.5]] * 2, [[[0.9, 0.1], [0.1, 0.9]]] * 2, sums)
    >>> [states.tolist() for states in jhmm.viterbi(model, [1, 11, 10]).states]
    [[1, 1, 0], [0, 1, 1]]
    """

    transitions: tuple[Transition, ...]
    emission: Emission
    bare = ("initials", "transitions")
    options = ("initial", "transition")

    def __init__(self, initials: Any, transitions: Any, emission: Emission) -> None:
        self._read_initials(initials, transitions=transitions)
        transitions = tuple(map(as_transition, transitions))
        self._assign(transitions=transitions)
        for m, (initial, transition) in enumerate(self._chains()):
            if not transition.is_simple:
                raise ValueError(f"transitions[{m}] is a {type(transition).__name__}, but must be one constant matrix.")
            same_states(**initial.sizes(f"initials[{m}]", transition), **{f"transitions[{m}]": transition.num_states})
        same_states(**{"the joint state": self.num_states}, emission=require_emission(emission, "emission").num_states)
        if isinstance(emission, ByChain) and emission.chain_sizes != self.chain_sizes:
            raise ValueError(f"The chains have the sizes {self.chain_sizes}, but emission has {emission.chain_sizes}.")
        self._assign(emission=emission)

    @classmethod
    def blueprint(
        cls,
        make_emission: MakeEmission,
        steps: Steps,
        num_states: Any,
        initial: Any = None,
        transition: Any = Dense,
        **_: Any,
    ) -> Blueprint:
        sizes = num_states if isinstance(num_states, tuple) else (num_states,)
        given = for_each(transition, len(sizes), "transition", 2)
        transitions = [structure_of(each, steps, size) for each, size in zip(given, sizes, strict=True)]
        initials = [
            initial_of(*pair, steps)
            for pair in zip(for_each(initial, len(sizes), "initial", 1), transitions, strict=True)
        ]
        model = cls(initials, transitions, make_emission(JointSize(sizes)))
        return Blueprint(model, frozenset({"transitions"} if all(map(is_template, given)) else ()), False)

    def _chains(self) -> list[Markov]:
        return [
            Markov(as_initial(initial), moves) for initial, moves in zip(self.initials, self.transitions, strict=True)
        ]

    @property
    def chain_sizes(self) -> tuple[int, ...]:
        return tuple(each.num_states for each in self.transitions)

    @property
    def is_stacked(self) -> bool:
        return self.transitions[0].is_stacked

    def start(self, draw: Draw) -> Self:
        by_chain = isinstance(self.emission, ByChain)
        sizes = (each.noise_size for each in self.transitions)
        uniforms, stays, *noises = draw.uniforms(
            0 if by_chain else 2 + 2 * self.num_states, len(self.transitions), *sizes
        )
        transitions, emission, steps = self.transitions, self.emission, draw.rows.steps
        if "transitions" in draw.drawn:
            transitions = tuple(
                each.start(0.9 * stay, noise) for each, stay, noise in zip(transitions, stays, noises, strict=True)
            )
        if isinstance(emission, ByChain) and "emission" in draw.drawn:
            emission = emission.start_given(draw.key, emission.read(steps), draw.rows.weights, steps.labels)
        elif not by_chain:
            labels = None if steps.labels is None else self._joint(steps.labels)
            emission = draw._replace(rows=draw.rows._replace(steps=steps.replace(labels=labels))).emission(
                emission, uniforms
            )
        return self.replace_unchecked(transitions=transitions, emission=emission)

    def _joint(self, states: tuple[Array, ...]) -> Array:
        """Return the joint states, or -1 where any chain's is."""
        return jnp.where(jnp.stack(states).min(0) < 0, -1, jnp.ravel_multi_index(states, self.chain_sizes, mode="clip"))

    @property
    def emitting(self) -> View:
        return View((self.num_states,))

    def dynamics(self) -> Chain:
        require_states(self.num_states, TOO_MANY_CHAINS)
        chains = [each.chain() for each in self._chains()]
        operator = _Product.of([each.transition for each in chains])
        log_initial = self.view.spread(tuple(each.log_initial[None] for each in chains))[0]
        openings = tuple(each.opening for each in chains)
        opening = Partial(_joint_opening, self.view, openings) if any(openings) else None
        return Chain(log_initial, operator, None, self.view, None, opening)

    def summarize_moves(self, expected: Expected) -> tuple[Tree, Tree]:
        starts = (
            initial.statistics(expected._replace(marginals=own), moves.inner.shown, moves)
            for (initial, moves), own in zip(self._chains(), self.view.marginals(expected.marginals, None), strict=True)
        )
        return tuple(starts), expected.transition

    def problems_of_moves(self, starts: Tree, moves: Tree) -> dict[str, Problem]:
        each = (
            chain.problems(starts[m], moves[m], (f"initials.{m}", f"transitions.{m}"))
            for m, chain in enumerate(self._chains())
        )
        return {path: problem for problems in each for path, problem in problems.items()}

    def dwell_times(self, covariates: Tree) -> tuple[Array, ...]:
        return tuple(each.dwell_times(covariates) for each in self.transitions)

    def moves_to_show(self, covariates: Tree) -> dict[int, Moves]:
        return {m: moves_of(each, covariates) for m, each in enumerate(self.transitions)}

    def simulate(self, key: Array, num_steps: int, steps: Steps) -> tuple[Any, Any]:
        """Draw each chain by itself, so that there may be any number."""
        emission_key, *keys = jax.random.split(key, 1 + len(self.initials))
        states = tuple(
            simulate_path(key, each.chain(), steps, num_steps) for key, each in zip(keys, self._chains(), strict=True)
        )
        if isinstance(self.emission, ByChain):
            return states, self.emission.sample_given(emission_key, states)
        return states, self.emission.sample(emission_key, self._joint(states), steps.covariates)
