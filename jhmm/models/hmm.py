"""The hidden Markov model."""

from typing import Any, Self

import numpy as np
from jax import Array

from jhmm.chain.definition import Chain
from jhmm.chain.expectations import Expected
from jhmm.chain.views import View
from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission
from jhmm.emissions.independent import require_emission
from jhmm.engine import compiled
from jhmm.models import ends
from jhmm.models.base import Model, Statistics
from jhmm.models.starts import Blueprint, Draw, MakeEmission, instance_of, is_template
from jhmm.numerics import is_traced
from jhmm.parameters.checks import same_states
from jhmm.parameters.composite import as_part
from jhmm.parameters.part import Part, Rules
from jhmm.parameters.tables import with_pseudo_counts
from jhmm.transitions.base import Transition
from jhmm.transitions.dense import Dense, as_transition
from jhmm.transitions.logistic import Softmax
from jhmm.transitions.stationary import MAX_STATES, Stationary, estimate_stationary


@compiled
def _stationary(transition: Transition) -> Array:
    return transition.stationary()


def _has_every_move(transition: Transition) -> bool:
    """Return whether it plainly has a stationary distribution, which spares `fit` a program."""
    is_small_matrix = type(transition) is Dense and transition.num_states <= MAX_STATES
    return is_small_matrix and not is_traced(transition) and bool(np.all(np.asarray(transition.table()) > 0))


class HMM(Model):
    """A hidden Markov model with K states.

    Args:
        initial: The distribution of the first state: [K], `jhmm.Stationary()`, or a `jhmm.Softmax` of covariates.
        transition: A structure from `jhmm.transitions`, or a matrix [K, K] whose rows are the state left.
        emission: A family from `jhmm.emissions`.
        final: A fixed weight on the last state, [K]; a 0 forbids ending there. Filtering ignores it.

    >>> import jhmm
    >>> model = jhmm.HMM([0.6, 0.4], [[0.9, 0.1], [0.2, 0.8]], jhmm.emissions.Normal([0.0, 3.0], [1.0, 1.0]))
    >>> model.num_states
    2
    """

    initial: Array | Stationary | Softmax
    transition: Transition
    emission: Emission
    final: Array | None = None
    learned = ("initial", "transition", "emission")

    def __init__(self, initial: Any, transition: Any, emission: Emission, final: Any = None) -> None:
        transition, final = as_transition(transition), ends.read_final(final)
        sizes = {"transition": transition.num_states, "emission": require_emission(emission, "emission").num_states}
        if transition.emission_order > 1:
            runs = {f"a run of {transition.emission_order} states": transition.num_states**transition.emission_order}
            same_states(**runs, emission=sizes.pop("emission"))
        initial = Stationary() if initial is Stationary else initial
        if not isinstance(initial, Stationary):
            initial = ends.read_initial(initial)
            sizes["initial"] = ends.size_of(initial)
        elif (
            not _has_every_move(transition)
            and not is_traced(probs := _stationary(transition))
            and np.isnan(probs).any()
        ):
            raise ValueError(
                "initial is Stationary(), but the transitions have no unique stationary distribution: no state "
                "can be reached from all the others. Give initial as probabilities."
            )
        same_states(**sizes, **({} if final is None else {"final": len(final)}))
        self._assign(initial=initial, transition=transition, emission=emission, final=final)

    @classmethod
    def blueprint(
        cls,
        make_emission: MakeEmission,
        steps: Steps,
        num_states: int,
        initial: Any = None,
        transition: Any = Dense,
        final: Any = None,
    ) -> Blueprint:
        structure = as_transition(instance_of(transition, steps, num_states))
        if structure.num_states != num_states:
            raise ValueError(f"num_states is {num_states}, but transition has {structure.num_states} states.")
        anonymous = initial is None or initial is Stationary or isinstance(initial, Stationary) or is_template(initial)
        exchangeable = anonymous and final is None and (is_template(transition) or structure.exchangeable)
        if initial is None:
            at_first = structure.starts_at_first_state and steps.labels is None
            initial = np.arange(num_states) == 0 if at_first else np.full(num_states, 1 / num_states)
        emission = make_emission(num_states**structure.emission_order)
        model = cls(instance_of(initial, steps, num_states), structure, emission, final)
        return Blueprint(model, frozenset({"transition"} if is_template(transition) else ()), exchangeable)

    def start(self, draw: Draw) -> Self:
        stay, noise, uniforms = draw.uniforms(1, self.transition.table().size, 2 + 2 * self.num_states)
        transition = self.transition.start(0.9 * stay[0], noise) if "transition" in draw.drawn else self.transition
        left_to_right = not draw.exchangeable and transition.is_left_to_right()  # a plain False is less to compile
        emission = draw.emission(self.emission, uniforms, left_to_right=left_to_right)
        return self.replace_unchecked(transition=transition, emission=emission)

    @property
    def num_states(self) -> int:
        return self.transition.num_states

    @property
    def initial_probs(self) -> Array:
        """The distribution of the first state, [K], also where `initial` is `Stationary()`."""
        if isinstance(self.initial, Softmax):
            raise ValueError("The first state depends on covariates; use initial.probs_at(covariates).")
        if isinstance(self.initial, Stationary):
            return self.view.marginals(_stationary(self.transition)[None], None)[0]
        return self.initial

    @property
    def is_stacked(self) -> bool:
        return (
            self.transition.table().ndim > 2 if isinstance(self.initial, Stationary) else ends.is_stacked(self.initial)
        )

    @property
    def view(self) -> View:
        return self.transition.recent(1)

    @property
    def emitting(self) -> View:
        return self.transition.recent(self.transition.emission_order)

    @property
    def observer(self) -> Emission:
        return self.emission

    def members(self) -> dict[str, Part]:
        return {name: as_part(getattr(self, name)) for name in self.learned[isinstance(self.initial, Stationary) :]}

    def dynamics(self) -> Chain:
        operator = self.transition.operator()
        if isinstance(self.initial, Stationary):
            return ends.chain_from(_stationary(self.transition), operator, self.view, None, self.final)
        return ends.chain_from(self.initial, operator, self.view, self.transition.entry(), self.final)

    def summarize_moves(self, expected: Expected) -> tuple[Any, Any]:
        moves = self.transition.statistics(expected)
        if isinstance(self.initial, Stationary):
            return expected.initial, moves
        return ends.initial_statistics(self.initial, expected, self.view), moves

    def update(self, statistics: Statistics, rules: Rules) -> Self:
        if not isinstance(self.initial, Stationary):
            return super().update(statistics, rules)
        table = self.transition.table()
        counts = with_pseudo_counts(statistics.transition, table, rules.of("transition").prior)
        table = estimate_stationary(
            table, counts, statistics.initial, lambda new: self.transition.with_table(new).stationary()
        )
        emission = self.emission.update(statistics.emission, rules.of("emission"))
        return self.replace_unchecked(transition=self.transition.with_table(table), emission=emission)

    def permute(self, order: Array) -> Self:
        runs = order
        for _ in range(1, self.transition.emission_order):
            runs = (runs[:, None] * self.num_states + order[None]).ravel()
        return self.replace_unchecked(
            initial=self.initial
            if isinstance(self.initial, Stationary)
            else as_part(self.initial).permute(order).as_field(),
            transition=self.transition.permute(order),
            emission=self.emission.permute(runs),
            final=None if self.final is None else self.final[order],
        )
