"""The hidden semi-Markov model, whose stays have a distribution of their own."""

import operator
from typing import Any, Protocol, Self, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from jhmm.chain.definition import Chain
from jhmm.chain.expectations import Expected
from jhmm.chain.operators import Operator, Step
from jhmm.chain.semirings import Semiring
from jhmm.chain.views import View
from jhmm.data.containers import Steps
from jhmm.durations import Durations, Table
from jhmm.emissions.base import Emission
from jhmm.emissions.independent import require_emission
from jhmm.initials.base import Initial, as_initial, read_initial
from jhmm.models.base import Generative, Moves
from jhmm.models.markovian import Markov, initial_of, is_left_to_right, moves_of, read_final, structure_of
from jhmm.models.starts import Blueprint, Draw, MakeEmission, instance_of, is_template
from jhmm.numerics import einsum, is_traced, nan_unless
from jhmm.parameters.checks import read_probabilities, require, same_states, stored
from jhmm.parameters.constraints import Constraint
from jhmm.parameters.part import Part, Problem
from jhmm.parameters.rules import Rules, within
from jhmm.struct import Tree
from jhmm.transitions.base import InnerStates, Transition
from jhmm.transitions.continuous import Continuous
from jhmm.transitions.dense import Dense, as_transition
from jhmm.transitions.table import Table as MoveTable


@runtime_checkable
class CanDropStays(Protocol):
    """A structure that can give its moves conditional on a change of state."""

    def without_stays(self) -> Transition:
        """Return those moves. A state that is never left still stays."""


class _Stays(Operator):
    """An inner state is a state and how long it has lasted, so the censored last stay needs no special case.

    `log_weights` are those of the operator `jumps` between states, and the hazards, [2, K, longest].
    """

    jumps: Operator

    @property
    def num_states(self) -> int:
        return self.log_weights[1][0].size

    @property
    def reads_inputs(self) -> bool:
        return self.jumps.reads_inputs

    @property
    def largest_matrix(self) -> int:
        return self.jumps.replace(log_weights=self.log_weights[0]).largest_matrix

    def step(self, semiring: Semiring, reverse: bool = False) -> Step:
        jump = self.jumps.replace(log_weights=self.log_weights[0]).step(semiring, reverse)
        ending, going_on = semiring.from_log(self.log_weights[1])[..., None]
        is_new = np.arange(ending.shape[1])[None, :, None] == 0

        def move(values: Array, inputs: Tree) -> Array:
            stays = values.reshape(*ending.shape[:2], -1)
            entered = jump(semiring.sum(semiring.times(ending, stays).swapaxes(0, 1)), inputs)
            older = jnp.pad(semiring.times(going_on, stays)[:, :-1], ((0, 0), (1, 0), (0, 0)))
            # A CPU runs a concatenation far more slowly, and under a broadcast it repeats the jump for every age.
            new = jnp.pad(entered[:, None], ((0, 0), (0, stays.shape[1] - 1), (0, 0)))
            return jnp.where(is_new, new, older).reshape(values.shape)

        def move_back(values: Array, inputs: Tree) -> Array:
            stays = values.reshape(*ending.shape[:2], -1)
            later = jnp.pad(stays[:, 1:], ((0, 0), (0, 1), (0, 0)), constant_values=semiring.zero)
            left = semiring.times(ending, jump(stays[:, 0], inputs)[:, None])
            return semiring.add(semiring.times(going_on, later), left).reshape(values.shape)

        return move_back if reverse else move

    def expand(self, counts: Any) -> Array | None:
        jumps = counts[0] if self.jumps.is_dense else self.jumps.expand(counts[0])
        return None if jumps is None else jumps + jnp.diag(counts[1][1].sum(1))


class HSMM(Generative):
    """A hidden semi-Markov model, in which the length of a stay in each state has a distribution of its own.

    The first stay begins with the sequence, and the last may run past its end. A step costs O(K (K + longest)), where
    `longest` is the most steps that a stay can have.

    Args:
        initial: The distribution of the first state: probabilities [K], or a `jhmm.Softmax` of covariates.
        transition: The state that follows when a stay ends: a matrix [K, K], or a structure from `jhmm.transitions`.
            Its diagonal must be 0, or 1 for a state that is never left. A `Logistic` is conditioned on a change of
            state.
        durations: A table [K, longest], whose column d is the probability of a stay of d + 1 steps, or a distribution
            from `jhmm.durations`.
        emission: A family from `jhmm.emissions`.
        final: Fixed weights on the last state, [K], as in an `HMM`.

    >>> import jax, jhmm
    >>> model = jhmm.HSMM([1, 0], [[0, 1], [1, 0]], [[0, 1], [1, 0]], jhmm.emissions.Poisson([1, 9]))
    >>> jhmm.sample(jax.random.key(0), model, 5).states.tolist()
    [0, 0, 1, 0, 0]
    """

    initial: Array | Initial
    transition: Transition
    durations: Array | Durations
    emission: Emission
    final: Array | None = None
    options = ("initial", "transition", "final", "durations", "longest")

    def __init__(
        self,
        initial: ArrayLike | Initial,
        transition: ArrayLike | Transition,
        durations: ArrayLike | Durations,
        emission: Emission,
        final: ArrayLike | None = None,
    ) -> None:
        initial, transition, final = read_initial(initial), as_transition(transition), read_final(final)
        sizes = initial.sizes("initial", None)
        if not transition.inner.shown.is_plain:
            raise ValueError("An HSMM takes transitions of the first order.")
        if isinstance(transition, Continuous):
            raise ValueError("An HSMM counts its stays in steps, so its transition cannot be Continuous; use an HMM.")
        if transition.reads_covariates and isinstance(transition, CanDropStays):
            transition = transition.without_stays()
        else:
            with jax.ensure_compile_time_eval():
                back, stay, on = transition.flows()
                cause = "but must be 0, as durations say how long a state stays, or 1 for a state that is never left"
                stay = require(stay, (stay == 0) | (back + on == 0), "The diagonal of transition", cause)
            if is_traced(stay):
                spoilt = {path: nan_unless(~jnp.isnan(stay).any(), field.value) for path, field in transition.fields()}
                transition = transition.with_fields(spoilt)
        durations = (
            durations
            if isinstance(durations, Durations)
            else Table.unchecked(probs=stored(read_probabilities(durations, "durations", "K, longest")))
        )
        same_states(
            **sizes,
            transition=transition.num_states,
            durations=durations.num_states,
            emission=require_emission(emission, "emission").num_states,
            **({} if final is None else {"final": len(final)}),
        )
        self._assign(
            initial=initial.as_field(),
            transition=transition,
            durations=durations.as_field(),
            emission=emission,
            final=final,
        )

    @classmethod
    def blueprint(
        cls,
        make_emission: MakeEmission,
        steps: Steps,
        num_states: int,
        initial: Any = None,
        transition: Any = Dense,
        final: Any = None,
        durations: Any = Table,
        longest: int | None = None,
        **_: Any,
    ) -> Blueprint:
        if num_states < 2:
            raise ValueError("An HSMM changes state after every stay, so it needs at least 2 states.")
        drawn = {"transition": is_template(transition), "durations": is_template(durations)}
        exchangeable = all(drawn.values()) and final is None and (initial is None or is_template(initial))
        structure = structure_of(
            (1 - np.eye(num_states)) / (num_states - 1) if transition is Dense else transition, steps, num_states
        )
        if transition is not Dense and isinstance(structure, CanDropStays):
            with jax.ensure_compile_time_eval():
                structure = structure.without_stays()
        model = cls(
            initial_of(initial, structure, steps),
            structure,
            instance_of(durations, steps, num_states, **({} if longest is None else {"longest": longest})),
            make_emission(num_states),
            final,
        )
        return Blueprint(
            model, frozenset(name for name in drawn if drawn[name]), exchangeable and structure.exchangeable
        )

    def start(self, draw: Draw) -> Self:
        length, noise, uniforms = draw.uniforms(1, self.transition.noise_size, 2 + 2 * self.num_states)
        left_to_right = not draw.exchangeable and is_left_to_right(self.transition)
        members: dict[str, Part] = {"emission": draw.emission(self.emission, uniforms, left_to_right=left_to_right)}
        if "transition" in draw.drawn:
            members["transition"] = self.transition.start(jnp.zeros(()), noise)
        if "durations" in draw.drawn:
            members["durations"] = self._stays().start(jnp.repeat(max(self.longest / 2, 1) ** length, self.num_states))
        return self.with_members(members)

    def _stays(self) -> Durations:
        return self.durations if isinstance(self.durations, Durations) else Table.unchecked(probs=self.durations)

    def _is_absorbing(self) -> Array:
        """Return the states that are never left, [K]. Their durations play no part."""
        back, _, on = self.transition.flows()
        return back + on == 0

    @property
    def num_states(self) -> int:
        return self.transition.num_states

    @property
    def longest(self) -> int:
        """The most steps that a stay can have."""
        return self.durations.longest if isinstance(self.durations, Durations) else self.durations.shape[-1]  # type: ignore[attr-defined]

    @property
    def duration_probs(self) -> Array:
        """The table of durations, [K, longest], also where they follow a formula."""
        return jax.nn.softmax(self.durations.log_weights()) if isinstance(self.durations, Durations) else self.durations

    @property
    def is_stacked(self) -> bool:
        return as_initial(self.initial).is_stacked

    @property
    def view(self) -> View:
        return View((self.num_states, self.longest))

    def members(self) -> dict[str, Part]:
        return {
            "initial": as_initial(self.initial),
            "transition": self.transition,
            "durations": self._stays(),
            "emission": self.emission,
        }

    def fixed_entries(self) -> dict[str, np.ndarray]:
        return {"transition.matrix": np.eye(self.num_states, dtype=bool)} if type(self.transition) is Dense else {}

    def constraints(self, rules: Rules) -> dict[str, Constraint]:
        """Staying is no parameter, and neither is anything of a state that is never left."""
        found, absorbing = super().constraints(rules), self._is_absorbing()
        for path, each in found.items():
            if within(path, "durations") is not None or (
                path.startswith("transition.") and isinstance(self.transition, MoveTable)
            ):
                idle = absorbing.reshape(-1, *[1] * (each.current.ndim - 1)) if each.current.ndim else np.True_
                if isinstance(self.transition, MoveTable) and path.startswith("transition.") and each.current.ndim:
                    idle |= self.transition.moves() == 0
                found[path] = each.replace_unchecked(idle=idle if each.idle is None else idle | each.idle)
        return found

    def dynamics(self) -> Chain:
        # A state that is never left jumps to itself at every step, so that a path through it has one set of ages.
        at_once = jnp.array([0, -jnp.inf])[:, None, None]
        hazards = jnp.where(self._is_absorbing()[None, :, None], at_once, self._stays().log_hazards())
        jumps = self.transition.operator()
        stays = _Stays((jumps.log_weights, hazards), jumps.replace(log_weights=None))
        inner = InnerStates(self.view, self.view, np.arange(self.num_states) * self.longest)
        return Markov(as_initial(self.initial), self.transition).chain(self.final, stays, inner)

    def summarize_moves(self, expected: Expected) -> tuple[Tree, Tree]:
        jumps = self.transition.statistics(expected.of_moves(operator.itemgetter(0)))
        choices = jnp.where(self._is_absorbing()[None, :, None], 0, expected.transition[1])
        return as_initial(self.initial).statistics(expected, self.view, self.transition), (jumps, choices)

    def problems_of_moves(self, starts: Tree, moves: Tree) -> dict[str, Problem]:
        return self.by_member(initial=starts, transition=moves[0], durations=moves[1])

    def dwell_times(self, covariates: Tree) -> Array:
        lengths = einsum("kd,d->k", self.duration_probs, jnp.arange(1.0, self.longest + 1))
        return jnp.where(self._is_absorbing(), jnp.inf, lengths)

    def moves_to_show(self, covariates: Tree) -> dict[int, Moves]:
        return {0: moves_of(self.transition, covariates)}

    def permute(self, order: Array) -> Self:
        return Part.permute(self, order).replace_unchecked(final=None if self.final is None else self.final[order])
