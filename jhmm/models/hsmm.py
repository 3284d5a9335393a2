"""The hidden semi-Markov model, whose stays have a distribution of their own."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.chain.definition import Chain
from jhmm.chain.expectations import Expected
from jhmm.chain.operators import Operator, Step
from jhmm.chain.semirings import Semiring
from jhmm.chain.views import View
from jhmm.data.containers import Steps
from jhmm.durations import Durations, Table
from jhmm.emissions.base import Emission
from jhmm.emissions.independent import require_emission
from jhmm.models import ends
from jhmm.models.base import Model, Statistics
from jhmm.models.starts import Blueprint, Draw, MakeEmission, instance_of, is_template
from jhmm.numerics import is_traced, nan_unless
from jhmm.parameters.checks import read_probabilities, require, same_states, stored
from jhmm.parameters.constraints import Constraint, Simplex
from jhmm.parameters.part import Part, Rules
from jhmm.transitions.base import Transition
from jhmm.transitions.dense import as_transition
from jhmm.transitions.logistic import Softmax
from jhmm.transitions.stationary import Stationary


class _Stays(Operator):
    """An inner state is a state and how long it has lasted, so a last stay is cut short with no more ado.

    `log_weights` are those of the operator `jumps` between states, and the hazards, [2, K, longest].
    """

    jumps: Operator

    @property
    def num_states(self) -> int:
        return self.log_weights[1][0].size

    def step(self, semiring: Semiring, reverse: bool = False) -> Step:
        jump = self.jumps.replace(log_weights=self.log_weights[0]).step(semiring, reverse)
        ending, going_on = semiring.from_log(self.log_weights[1])[..., None]

        def move(values: Array, inputs: Any) -> Array:
            stays = values.reshape(*ending.shape[:2], -1)
            entered = jump(semiring.sum(semiring.times(ending, stays).swapaxes(0, 1)), inputs)
            return jnp.concatenate([entered[:, None], semiring.times(going_on, stays)[:, :-1]], 1).reshape(values.shape)

        def pull(values: Array, inputs: Any) -> Array:
            stays = values.reshape(*ending.shape[:2], -1)
            later = jnp.pad(stays[:, 1:], ((0, 0), (0, 1), (0, 0)), constant_values=semiring.zero)
            left = semiring.times(ending, jump(stays[:, 0], inputs)[:, None])
            return semiring.add(semiring.times(going_on, later), left).reshape(values.shape)

        return pull if reverse else move

    def expand(self, counts: Any) -> Array | None:
        jumps = counts[0] if self.jumps.is_dense else self.jumps.expand(counts[0])
        return None if jumps is None else jumps + jnp.diag(counts[1][1].sum(1))


class HSMM(Model):
    """A hidden semi-Markov model: each state lasts for a number of steps that it draws, and then changes.

    A step costs K (K + longest). The first stay begins with the sequence, and the last may run past its end.

    Args:
        initial: The distribution of the first state: [K], or a `jhmm.Softmax` of covariates.
        transition: A matrix [K, K] or a constant structure, with a diagonal of zeros.
        durations: A table [K, longest] whose column d is a stay of d + 1 steps, or one of `jhmm.durations`.
        emission: A family from `jhmm.emissions`.
        final: A fixed weight on the last state, [K].

    >>> import jax, jhmm
    >>> model = jhmm.HSMM([1, 0], [[0, 1], [1, 0]], [[0, 1], [1, 0]], jhmm.emissions.Poisson([1, 9]))
    >>> jhmm.sample(jax.random.key(0), model, 5).states.tolist()
    [0, 0, 1, 0, 0]
    """

    initial: Array | Softmax
    transition: Transition
    durations: Array | Durations
    emission: Emission
    final: Array | None = None
    learned = ("initial", "transition", "durations", "emission")

    def __init__(self, initial: Any, transition: Any, durations: Any, emission: Emission, final: Any = None) -> None:
        transition, final = as_transition(transition), ends.read_final(final)
        if initial is Stationary or isinstance(initial, Stationary) or not transition.is_simple:
            raise ValueError("An HSMM takes constant transitions of the first order, and no Stationary() start.")
        with jax.ensure_compile_time_eval():
            stays = jnp.where(transition.moves() == 0, transition.table(), 0).sum(1)
        stays = require(
            stays, stays == 0, "The diagonal of transition", "but must be 0, as durations say how long a state stays"
        )
        transition = (
            transition.with_table(nan_unless(stays[:, None] == 0, transition.table()))
            if is_traced(stays)
            else transition
        )
        if not isinstance(durations, Durations):
            durations = Table(stored(read_probabilities(durations, "durations", "K, longest")))
        initial = ends.read_initial(initial)
        same_states(
            initial=ends.size_of(initial),
            transition=transition.num_states,
            durations=durations.num_states,
            emission=require_emission(emission, "emission").num_states,
            **({} if final is None else {"final": len(final)}),
        )
        self._assign(
            initial=initial, transition=transition, durations=durations.as_field(), emission=emission, final=final
        )

    @classmethod
    def blueprint(
        cls,
        make_emission: MakeEmission,
        steps: Steps,
        num_states: int,
        initial: Any = None,
        transition: Any = None,
        final: Any = None,
        durations: Any = Table,
        longest: int | None = None,
    ) -> Blueprint:
        if num_states < 2:
            raise ValueError("An HSMM changes state after every stay, so it needs at least 2 states.")
        drawn = {"transition": transition is None, "durations": is_template(durations)}
        exchangeable = all(drawn.values()) and final is None and (initial is None or is_template(initial))
        model = cls(
            np.full(num_states, 1 / num_states) if initial is None else instance_of(initial, steps, num_states),
            (1 - np.eye(num_states)) / (num_states - 1) if transition is None else transition,
            instance_of(durations, steps, num_states, **({} if longest is None else {"longest": longest})),
            make_emission(num_states),
            final,
        )
        return Blueprint(model, frozenset(name for name in drawn if drawn[name]), exchangeable)

    def start(self, draw: Draw) -> Self:
        length, noise, uniforms = draw.uniforms(1, self.transition.table().size, 2 + 2 * self.num_states)
        members: dict[str, Part] = {"emission": draw.emission(self.emission, uniforms)}
        if "transition" in draw.drawn:
            members["transition"] = self.transition.start(jnp.zeros(()), noise)
        if "durations" in draw.drawn:
            members["durations"] = self._stays().start(jnp.repeat(max(self.longest / 2, 1) ** length, self.num_states))
        return self.with_members(members)

    def _stays(self) -> Durations:
        return self.durations if isinstance(self.durations, Durations) else Table(self.durations)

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
        return ends.is_stacked(self.initial)

    @property
    def view(self) -> View:
        return View((self.num_states, self.longest))

    def members(self) -> dict[str, Part]:
        return super().members() | {"durations": self._stays()}

    def constraints(self) -> dict[str, Constraint]:
        constraints = super().constraints()
        if "transition.matrix" in constraints:  # the diagonal is no parameter
            constraints["transition.matrix"] = Simplex(self.transition.table(), ~np.eye(self.num_states, dtype=bool))
        return constraints

    def dynamics(self) -> Chain:
        jumps = self.transition.operator()
        operator = _Stays((jumps.log_weights, self._stays().log_hazards()), jumps.replace(log_weights=None))
        return ends.chain_from(self.initial, operator, self.view, np.arange(self.num_states) * self.longest, self.final)

    def summarize_moves(self, expected: Expected) -> tuple[Any, Any]:
        return ends.initial_statistics(self.initial, expected, self.view), expected.transition

    def update(self, statistics: Statistics, rules: Rules) -> Self:
        by_member = zip(self.learned, (statistics.initial, *statistics.transition, statistics.emission), strict=True)
        return self.update_members(dict(by_member), rules)

    def permute(self, order: Array) -> Self:
        permuted = self.with_members({name: member.permute(order) for name, member in self.members().items()})
        return permuted.replace_unchecked(final=None if self.final is None else self.final[order])
