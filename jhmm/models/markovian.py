"""What the models share that hold an initial distribution and a transition structure."""

from typing import Any, NamedTuple, Protocol, runtime_checkable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm.chain.definition import Chain
from jhmm.chain.expectations import Expected
from jhmm.chain.operators import Operator
from jhmm.data.containers import Steps
from jhmm.initials.base import Initial
from jhmm.models.base import Moves
from jhmm.models.starts import instance_of, is_template
from jhmm.numerics import is_traced, nan_unless, safe_log
from jhmm.parameters.checks import read_nonnegative, require, stored
from jhmm.parameters.part import Part, Problem, under_path
from jhmm.struct import Tree
from jhmm.transitions.base import InnerStates, Transition
from jhmm.transitions.dense import as_transition


class Markov(NamedTuple):
    """One chain's parts."""

    initial: Initial
    transition: Transition

    def chain(
        self, final: Array | None = None, operator: Operator | None = None, inner: InnerStates | None = None
    ) -> Chain:
        """Return the chain without a scorer. An `operator` and its `inner` states may take the transition's place."""
        inner = self.transition.inner if inner is None else inner
        log_initial, opening = self.initial.opening(inner, self.transition)
        log_final = None if final is None else inner.shown.spread(safe_log(final)[None])[0]
        return Chain(log_initial, operator or self.transition.operator(), None, inner.shown, log_final, opening)

    def statistics(self, expected: Expected) -> tuple[Tree, Tree]:
        """Return those of both parts."""
        starts = self.initial.statistics(expected, self.transition.inner.shown, self.transition)
        return starts, self.transition.statistics(expected)

    def problems(
        self, starts: Tree, moves: Tree, paths: tuple[str, str] = ("initial", "transition")
    ) -> dict[str, Problem]:
        """Return the M-steps of both parts."""
        of_moves = self.initial.problems_of_moves(self.transition, starts, moves)
        return under_path(paths[0], self.initial.problems(starts)) | under_path(paths[1], of_moves)


def read_final(final: Any) -> Array | None:
    """Check the weights on a last state."""
    if final is None:
        return None
    final = read_nonnegative(final, "final", "K")
    largest = require(final.max(), final.max() > 0, "The largest of final", "so no path can end")
    return stored(nan_unless(largest > 0, final) if is_traced(final) else final)


def structure_of(transition: Any, steps: Steps, num_states: int) -> Transition:
    """Return the structure that `transition=` stands for in `fit`."""
    structure = as_transition(instance_of(transition, steps, num_states))
    if structure.num_states != num_states:
        raise ValueError(f"num_states is {num_states}, but transition has {structure.num_states} states.")
    return structure


@runtime_checkable
class HasFirstState(Protocol):
    """A structure whose paths may all begin in one state, as those of a left-to-right chain do."""

    def first_state(self) -> int | None:
        """Return that state, if there is one."""


def initial_of(initial: Any, structure: Transition, steps: Steps) -> Any:
    """Return what `initial=` stands for in `fit`. By default it is uniform, unless the structure has a first state."""
    size = structure.num_states
    if initial is not None:
        return instance_of(initial, steps, size)
    first = structure.first_state() if isinstance(structure, HasFirstState) and steps.labels is None else None
    return np.full(size, 1 / size) if first is None else np.arange(size) == first


def is_left_to_right(transition: Transition) -> Array:
    """Return whether states can only be left, and only for later ones."""
    back, _, on = transition.flows()
    return jnp.all(back == 0) & jnp.any(on > 0)


def moves_of(transition: Transition, covariates: Tree) -> Moves:
    """Return a structure's probabilities, averaged over any rows of covariates."""
    if not transition.inner.shown.is_plain:  # an axis for each recent state
        return Moves(next(transition.fields())[1].value)
    matrices = transition.as_matrix(covariates)
    return Moves(np.asarray(matrices).reshape(-1, *matrices.shape[-2:]).mean(0))


def for_each(value: Any, count: int, name: str, num_axes: int) -> list[Any]:
    """Return an argument of `fit` for each of several chains, given one for all, of so many axes, or one each."""
    is_listed = isinstance(value, list | tuple | np.ndarray | Array) and len(value) > 0
    if not is_listed or not (isinstance(value[0], Part) or is_template(value[0]) or np.ndim(value[0]) == num_axes):
        return [value] * count
    if len(value) != count:
        raise ValueError(f"{name} has {len(value)} entries, but must be one for all, or have {count}.")
    return list(value)
