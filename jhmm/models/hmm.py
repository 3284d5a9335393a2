"""The hidden Markov model."""

import math
from typing import Any, Protocol, Self, runtime_checkable

import jax
from jax import Array
from numpy.typing import ArrayLike

from jhmm.chain.definition import Chain
from jhmm.chain.expectations import Expected
from jhmm.chain.views import View
from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission
from jhmm.emissions.by_chain import JointSize
from jhmm.emissions.independent import require_emission
from jhmm.initials.base import Initial, as_initial, read_initial
from jhmm.initials.stationary import stationary_probs
from jhmm.models.base import Generative, Moves
from jhmm.models.markovian import Markov, initial_of, is_left_to_right, moves_of, read_final, structure_of
from jhmm.models.starts import Blueprint, Draw, MakeEmission, is_template
from jhmm.parameters.checks import same_states
from jhmm.parameters.part import Part, Problem
from jhmm.parameters.tables import estimate_probabilities, rough_table
from jhmm.struct import Tree
from jhmm.transitions.base import Transition
from jhmm.transitions.dense import Dense, as_transition
from jhmm.transitions.higher_order import HigherOrder


@runtime_checkable
class ReadsRuns(Protocol):
    """A family that depends on several recent states, as `SwitchingMean` does."""

    @property
    def run_length(self) -> int:
        """How many."""


class HMM(Generative):
    """A hidden Markov model with K states.

        p(x, z) = initial[z_1] p(x_1 | z_1) prod_{t > 1} transition[z_{t-1}, z_t] p(x_t | z_t)

    Args:
        initial: The distribution of the first state: probabilities [K], `jhmm.Stationary()`, or a `jhmm.Softmax` of
            covariates.
        transition: A matrix [K, K], whose entry [i, j] is the probability of moving from state i to j, or a structure
            from `jhmm.transitions`.
        emission: The distribution of an observation in each state: a family from `jhmm.emissions`.
        final: Fixed weights on the last state, [K], which multiply p(x, z). A 0 forbids ending in that state. Filtering
            ignores them.

    >>> import jhmm
    >>> model = jhmm.HMM([0.6, 0.4], [[0.9, 0.1], [0.2, 0.8]], jhmm.emissions.Normal([0.0, 3.0], [1.0, 1.0]))
    >>> model.num_states
    2
    """

    initial: Array | Initial
    transition: Transition
    emission: Emission
    final: Array | None = None
    options = ("initial", "transition", "final")

    def __init__(
        self,
        initial: ArrayLike | Initial | type[Initial],
        transition: ArrayLike | Transition,
        emission: Emission,
        final: ArrayLike | None = None,
    ) -> None:
        initial, transition, final = read_initial(initial), as_transition(transition), read_final(final)
        sizes = {"transition": transition.num_states, "emission": require_emission(emission, "emission").num_states}
        if isinstance(emission, ReadsRuns) and transition.inner.shown.is_plain and emission.num_states > 1:
            raise ValueError(
                f"A {type(emission).__name__} depends on the last {emission.run_length} states, so its transition must "
                f"be transitions.HigherOrder(matrix, emission_order={emission.run_length})."
            )
        if (runs := transition.inner.emitting.sizes()) != transition.num_states:
            same_states(
                **{f"a run of {round(math.log(runs, transition.num_states))} states": runs},
                emission=sizes.pop("emission"),
            )
        same_states(**sizes, **initial.sizes("initial", transition), **({} if final is None else {"final": len(final)}))
        self._assign(initial=initial.as_field(), transition=transition, emission=emission, final=final)

    @classmethod
    def blueprint(
        cls,
        make_emission: MakeEmission,
        steps: Steps,
        num_states: int,
        initial: Any = None,
        transition: Any = Dense,
        final: Any = None,
        **_: Any,
    ) -> Blueprint:
        structure, is_drawn = structure_of(transition, steps, num_states), is_template(transition)
        anonymous = initial is None or is_template(initial) or (isinstance(initial, Initial) and not initial.declared)
        by_state = any("K" in field.axes or field.declared.axes is None for _, field in structure.fields())
        runs = structure.inner.emitting.sizes()
        emission = make_emission(JointSize.of_runs(num_states, runs))
        if type(structure) is Dense and emission.num_states > runs and isinstance(emission, ReadsRuns):
            structure = HigherOrder(structure.matrix, emission_order=emission.run_length)
        model = cls(initial_of(initial, structure, steps), structure, emission, final)
        exchangeable = anonymous and final is None and structure.exchangeable and (is_drawn or not by_state)
        return Blueprint(model, frozenset({"transition"} if is_drawn else ()), exchangeable)

    def start(self, draw: Draw) -> Self:
        stay, noise, uniforms = draw.uniforms(1, self.transition.noise_size, 2 + 2 * self.num_states)
        transition = self.transition.start(0.9 * stay[0], noise) if "transition" in draw.drawn else self.transition
        left_to_right = not draw.exchangeable and is_left_to_right(transition)  # a plain False is less to compile
        emission, moves = draw.emission_and_moves(self.emission, uniforms, left_to_right=left_to_right)
        if moves is not None and "transition" in draw.drawn and isinstance(transition, Dense):
            # With few states, some optima need very uneven moves. With many, those lead to poor ones.
            table = rough_table(transition.table(), noise, 0.0, False, power=5 * (self.num_states <= 6))
            transition = transition.with_table(estimate_probabilities(moves * (table > 0) + table, table))
        return self.replace_unchecked(transition=transition, emission=emission)

    @property
    def _parts(self) -> Markov:
        return Markov(as_initial(self.initial), self.transition)

    @property
    def num_states(self) -> int:
        return self.transition.num_states

    @property
    def initial_probs(self) -> Array:
        """The distribution of the first state, [K], also where `initial` is `Stationary()`."""
        if not isinstance(self.initial, Initial):
            return self.initial
        if jax.eval_shape(HMM.dynamics, self).opening is not None:
            raise ValueError("The first state depends on covariates; for a Softmax, use initial.probs_at(covariates).")
        return self.view.marginals(stationary_probs(self.transition)[None], None)[0]

    @property
    def is_stacked(self) -> bool:
        return self.transition.is_stacked if isinstance(self.initial, Initial) else self.initial.ndim > 1

    @property
    def view(self) -> View:
        return self.transition.inner.shown

    @property
    def emitting(self) -> View:
        return self.transition.inner.emitting

    def members(self) -> dict[str, Part]:
        return {"initial": as_initial(self.initial), "transition": self.transition, "emission": self.emission}

    def dynamics(self) -> Chain:
        return self._parts.chain(self.final)

    def summarize_moves(self, expected: Expected) -> tuple[Tree, Tree]:
        return self._parts.statistics(expected)

    def problems_of_moves(self, starts: Tree, moves: Tree) -> dict[str, Problem]:
        return self._parts.problems(starts, moves)

    def dwell_times(self, covariates: Tree) -> Array:
        return self.transition.dwell_times(covariates)

    def moves_to_show(self, covariates: Tree) -> dict[int, Moves]:
        return {0: moves_of(self.transition, covariates)}

    def permute(self, order: Array) -> Self:
        runs = order
        while len(runs) < self.emitting.sizes():
            runs = (runs[:, None] * self.num_states + order[None]).ravel()
        return self.replace_unchecked(
            initial=as_initial(self.initial).permute(order).as_field(),
            transition=self.transition.permute(order),
            emission=self.emission.permute(runs),
            final=None if self.final is None else self.final[order],
        )
