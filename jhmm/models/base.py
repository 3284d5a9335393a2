"""The interface of a model."""

import abc
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Protocol, Self, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jhmm.chain.definition import Chain
from jhmm.chain.expectations import Expected
from jhmm.chain.views import View
from jhmm.data.arrays import Place
from jhmm.data.containers import Steps
from jhmm.data.labels import check_labels
from jhmm.emissions.base import Emission
from jhmm.emissions.independent import require_emission
from jhmm.emissions.scoring import for_data
from jhmm.engine import draw_paths, pack, simulate_path
from jhmm.models.starts import Blueprint, Draw, MakeEmission
from jhmm.parameters.checks import same_states
from jhmm.parameters.composite import as_part
from jhmm.parameters.part import Part, Problem, Terms, under_path
from jhmm.parameters.rules import within
from jhmm.parameters.space import jittered
from jhmm.struct import Struct, Tree
from jhmm.summaries import Rows, add
from jhmm.transitions.base import by_column, move_statistics, move_terms
from jhmm.transitions.long_run import stays_in_view

NO_EM = (
    "A {} is a model of the labels given the features, and its weights are no probabilities that counts could "
    "estimate, so EM has no meaning for it. Use jhmm.fit_gradient, whose l2= is the prior."
)
NO_DRAWS = (
    "A {} is conditional on its features, so it cannot draw them. To draw labels for given features, use "
    "jhmm.sample_posterior."
)


class Statistics(Struct):
    """Expected sufficient statistics, from `e_step`. Those of two calls add with `+`.

    Attributes:
        initial: The expected number of sequences that start in each state, [K].
        transition: The expected number of each move, in the shape of the transition's table.
        emission: The family's own statistics.
        log_likelihood: The total log-likelihood of the data.
    """

    initial: Tree
    transition: Tree
    emission: Tree
    log_likelihood: Any = None

    def __add__(self, other: "Statistics") -> "Statistics":
        return add(self, other)

    def __radd__(self, zero: int) -> "Statistics":
        return self if zero == 0 else NotImplemented  # so that `sum` works


class Moves(NamedTuple):
    """Probabilities of moving, to show."""

    table: Array  # with the state entered last
    given: str | None = None  # the names of the other axes, unless they are that state's own past


def _scores(emission: Emission, emitting: View, view: View, steps: Steps) -> Array:
    return view.restrict(emitting.spread(emission.scores(steps)), steps.labels, steps.allowed)


def _no_scores(num_states: int, steps: Steps) -> Array:
    return jnp.zeros((steps.num_rows, num_states))


class Model(Part):
    """The base class of all models, which is what queries such as `log_likelihood` and `viterbi` take.

    A model gives a chain of hidden states, and holds an emission that scores each step in each state. It is an
    immutable pytree: `replace` returns a copy with some fields changed.
    """

    observed: ClassVar[str] = "emission"  # the field that holds the emission
    bare: ClassVar[tuple[str, ...]] = ()  # the fields that are members though they hold arrays, tuples or dicts

    @abc.abstractmethod
    def dynamics(self) -> Chain:
        """Return how the hidden state starts and moves, as in `jhmm.chain.Chain.of(log_initial, operator)`."""

    def members(self) -> dict[str, Part]:
        fields = ((name, vars(self)[name]) for name in self._defaults)
        return {name: as_part(value) for name, value in fields if name in self.bare or isinstance(value, Part)}

    @property
    def num_states(self) -> int:
        return self.size_of("K") or self.observer.num_states

    @property
    def view(self) -> View:
        """How the chain's inner states show in results and labels."""
        return View((self.num_states,))

    @property
    def emitting(self) -> View:
        """How the chain's inner states show to the emission."""
        return self.view

    @property
    def observer(self) -> Emission:
        """The emission. A model with several families gives them as one."""
        return getattr(self, self.observed)

    def chain(self, inputs: Steps) -> Chain:
        """Return `dynamics()` with a function that scores steps like those in `inputs`."""
        return self.dynamics().replace(
            scorer=Partial(_scores, for_data(self.observer, inputs), self.emitting, self.view)
        )

    def check(self, steps: Steps, place: Place) -> None:
        super().check(steps, place)
        check_labels(self.view, steps.labels, place, steps.allowed)

    def named_after(self, steps: Steps) -> Self:
        has_names = steps.covariates is not None or not isinstance(steps.observations, np.ndarray | Array)
        return super().named_after(steps) if has_names else self

    def permute(self, order: Array) -> Self:
        raise ValueError(f"The states of a {type(self).__name__} have no one order to change.")


def _of_dynamics(model: Model, statistics: tuple[Tree, Tree]) -> Terms:
    chain, (starts, moves) = model.dynamics(), statistics
    if isinstance(starts, Rows):
        first = Terms(starts.weights.T, chain.log_start(by_column(starts.x)))
    else:
        first = Terms(starts, chain.log_initial)
    return first.flat() if moves is None else Terms.together([first, move_terms(chain.transition, moves)])


class Generative(Model):
    """The base class of the models that can be sampled and trained by EM, which is all but the `CRF`.

    To write your own, declare its parameters with `jhmm.parameter`, hold a family in the field `emission`, and define
    `dynamics`. The M-step of those parameters is then found by Newton's method.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        emission = require_emission(self.observer, self.observed)
        same_states(**{type(self).__name__: self.emitting.sizes(), self.observed: emission.num_states})

    def summarize_moves(self, expected: Expected) -> tuple[Tree, Tree]:
        """Return the statistics of the initial distribution and of the moves."""
        chain = self.dynamics()
        starts: Array | Rows = expected.initial
        if chain.opening is not None:
            starts = Rows(expected.inputs.given(), expected.marginals * expected.starts[:, None])
        return starts, None if expected.transition is None else move_statistics(chain.transition, expected)

    def problems_of_moves(self, starts: Tree, moves: Tree) -> dict[str, Problem]:
        """Return the M-step of all but the emission, from what `summarize_moves` gave."""
        return {"": Problem(self, (starts, moves), _of_dynamics)}

    def summarize(self, expected: Expected) -> Statistics:
        """Return the statistics of some steps."""
        emission, steps = for_data(self.observer, expected.inputs), expected.inputs
        weights = self.emitting.marginals(expected.marginals, steps)
        return Statistics(*self.summarize_moves(expected), emission.statistics(emission.read(steps), weights))

    def problems(self, statistics: Statistics) -> dict[str, Problem]:
        of_emission = under_path(self.observed, self.observer.problems(statistics.emission))
        return self.problems_of_moves(statistics.initial, statistics.transition) | of_emission

    def by_member(self, **statistics: Tree) -> dict[str, Problem]:
        """Return the M-steps of some members, each from its own statistics."""
        members = self.members()
        each = (under_path(name, members[name].problems(own)) for name, own in statistics.items())
        return {path: problem for problems in each for path, problem in problems.items()}

    @classmethod
    def blueprint(cls, make_emission: MakeEmission, steps: Steps, num_states: Any, **options: Any) -> Blueprint:
        """Return what `fit` is to fit, with the emission as given. It takes the keywords listed in `options`."""
        needed = {name for name, default in cls._defaults.items() if default is dataclasses.MISSING}
        if needed - {*cls.declared, *options, cls.observed}:
            raise ValueError(f"fit cannot build a {cls.__name__}; build one, and pass it to jhmm.refit or jhmm.fit_em.")
        model = cls.of_sizes({"K": num_states}, **{cls.observed: make_emission(num_states)}, **options)
        return Blueprint(model, frozenset(cls.declared.keys() - options.keys()), False)

    def start(self, draw: Draw) -> Self:
        """Return the model with starting values for the members to be drawn."""
        sizes = {path: field.value.size for path, field in self.fields()}
        drawn = [path for path in sizes if path.partition(".")[0] in draw.drawn and within(path, self.observed) is None]
        noise, uniforms = draw.uniforms(sum(map(sizes.__getitem__, drawn)), 2 + 2 * self.observer.num_states)
        moved = jittered(self, noise, sizes.keys() - set(drawn))
        return moved.replace_unchecked(**{self.observed: draw.emission(self.observer, uniforms)})

    def simulate(self, key: Array, num_steps: int, steps: Steps) -> tuple[Any, Any]:
        """Draw one sequence's states and observations, at `steps` that hold what the model conditions on."""
        path_key, choice_key, emission_key = jax.random.split(key, 3)
        chain, covariates = self.dynamics(), steps.covariates
        if chain.log_final is None:
            path = simulate_path(path_key, chain, steps, num_steps)
        else:  # the end bears on every step
            unseen = steps.replace(observations=jnp.zeros(num_steps))
            chain = chain.replace(scorer=Partial(functools.partial(_no_scores, chain.num_states)))
            packed = pack(unseen, unseen.blanks(), np.array([num_steps])).on_device()
            path = draw_paths(chain, packed, path_key[None])[:num_steps, 0]
        observations = self.observer.sample(emission_key, self.emitting.states(path, steps, choice_key), covariates)
        return self.view.states(path, steps, choice_key), observations

    def dwell_times(self, covariates: Tree) -> Tree:
        """Return the expected length of a stay in each state, for `jhmm.dwell_times`."""
        return stays_in_view(self.dynamics().transition, self.view)

    def moves_to_show(self, covariates: Tree) -> Mapping[Any, Moves]:
        """Return the probabilities of moving, for each chain."""
        if not self.view.is_plain:
            raise ValueError(f"A {type(self).__name__} moves between inner states, so it has no matrix to draw.")
        return {0: Moves(jnp.exp(self.dynamics().transition.log_matrices(None)[..., 0]))}


@runtime_checkable
class Trained(Protocol):
    """What a trainer returns."""

    def one_model(self) -> Model:
        """Return its model, or refuse if no one model describes all of its data."""


def model_in(fit: Model | Trained) -> Model:
    """Return the model of a fit, or a bare model as it is."""
    return fit if isinstance(fit, Model) or not isinstance(fit, Trained) else fit.one_model()


def require_model(model: Any) -> None:
    """Refuse what is not one model."""
    if not isinstance(model, Model):
        hint = (
            "; pass its .model" if hasattr(model, "model") else "; pass its .fit.model" if hasattr(model, "fit") else ""
        )
        raise ValueError(f"model is a {type(model).__name__}, but must be a model such as jhmm.HMM{hint}.")
    if model.is_stacked:
        raise ValueError("model holds several models along a leading axis; map over them with jax.vmap.")


def as_generative(model: Any, refusal: str = NO_EM) -> Generative:
    """Return one model, unless it is only conditional on its observations."""
    require_model(model)
    if not isinstance(model, Generative):
        raise ValueError(refusal.format(type(model).__name__))
    return model
