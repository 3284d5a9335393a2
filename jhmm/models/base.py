"""The interface of a model."""

import abc
import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jhmm.chain.definition import Chain
from jhmm.chain.expectations import Expected
from jhmm.chain.simulation import simulate_path
from jhmm.chain.views import View
from jhmm.data.arrays import Place
from jhmm.data.containers import Steps
from jhmm.data.labels import check_labels
from jhmm.emissions.base import Emission
from jhmm.engine import draw_paths, pack
from jhmm.models.starts import Blueprint, Draw, MakeEmission
from jhmm.parameters.composite import Composite
from jhmm.parameters.part import Rules
from jhmm.struct import Struct
from jhmm.summaries import add


class Statistics(Struct):
    """Expected sufficient statistics, from `e_step`. Those of two calls under the same model add, with `+`."""

    initial: Any  # [K], expected starts
    transition: Any  # expected moves, shaped like the structure's table
    emission: Any  # the family's own
    log_likelihood: Any = None  # the total

    def __add__(self, other: "Statistics") -> "Statistics":
        return add(self, other)

    def __radd__(self, zero: int) -> "Statistics":
        return self if zero == 0 else NotImplemented  # so that `sum` works


def _scores(emission: Emission, emitting: View, view: View, steps: Steps) -> Array:
    return view.restrict(emitting.spread(emission.scores(steps)), steps.labels)


def _no_scores(num_states: int, steps: Steps) -> Array:
    return jnp.zeros((steps.num_rows, num_states))


class Model(Composite):
    """Something that queries and trainers can run on.

    Its members are the initial distribution, the moves and the emission, in that order unless it overrides
    `update`. The emission is always the last.
    """

    @abc.abstractmethod
    def dynamics(self) -> Chain:
        """Return the chain without its scorer."""

    @abc.abstractmethod
    def summarize_moves(self, expected: Expected) -> tuple[Any, Any]:
        """Return the statistics of the initial distribution and of the moves."""

    @property
    @abc.abstractmethod
    def is_stacked(self) -> bool:
        """Whether its leaves hold several models along a leading axis, as the result of a `vmap` does."""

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
        """The emission, or several as one."""
        return self.members()[self.learned[-1]]  # type: ignore[return-value]

    @classmethod
    def blueprint(cls, make_emission: MakeEmission, steps: Steps, num_states: Any) -> Blueprint:
        """Return what `fit` is to fit, with the emission as given. Further arguments are the model's options."""
        raise ValueError(f"fit cannot build a {cls.__name__}; build one, and pass it to jhmm.refit or jhmm.fit_em.")

    def start(self, draw: Draw) -> Self:
        """Return the model with starting values for the members to be drawn."""
        raise ValueError(f"A {type(self).__name__} has no random starts.")

    def chain(self, inputs: Steps) -> Chain:
        """Return the chain for data of the kind of `inputs`."""
        return self.dynamics().replace(
            scorer=Partial(_scores, self.observer.for_data(inputs), self.emitting, self.view)
        )

    def check(self, steps: Steps, place: Place) -> None:
        super().check(steps, place)
        check_labels(self.view, steps.labels, place)

    def summarize(self, expected: Expected) -> Statistics:
        """Return the statistics of some steps."""
        emission, steps = self.observer.for_data(expected.inputs), expected.inputs
        weights = self.emitting.marginals(expected.marginals, steps)
        return Statistics(*self.summarize_moves(expected), emission.statistics(emission.read(steps), weights))

    def update(self, statistics: Statistics, rules: Rules) -> Self:
        by_member = zip(self.learned, (statistics.initial, statistics.transition, statistics.emission), strict=True)
        return self.update_members(dict(by_member), rules)

    def restate(self, statistics: Statistics, other: Self) -> Statistics:
        """Return statistics gathered under this model as they would be under `other`, with the same posteriors."""
        return statistics.replace(emission=self.observer.restate(statistics.emission, other.observer))

    def collapsed(self, statistics: Statistics, rules: Rules, steps: Steps | None) -> Array:
        """Return whether a state has shrunk onto repeated values. `steps` are some of the data, if any are at hand."""
        x = None if steps is None else self.observer.read(steps)
        return self.observer.collapsed(statistics.emission, rules.of(self.learned[-1]), x)

    def simulate(self, key: Array, num_steps: int, covariates: Any) -> tuple[Any, Any]:
        """Draw one sequence's states and observations."""
        path_key, choice_key, emission_key = jax.random.split(key, 3)
        chain, steps = self.dynamics(), Steps(None, None, covariates)
        if chain.log_final is None:
            path = simulate_path(path_key, chain, steps, num_steps)
        else:  # the end bears on every step
            unseen = steps.replace(observations=jnp.zeros(num_steps))
            chain = chain.replace(scorer=Partial(functools.partial(_no_scores, chain.num_states)))
            packed = pack(unseen, unseen.blanks(), np.array([num_steps])).on_device()
            path = draw_paths(chain, packed, path_key[None])[:num_steps, 0]
        observations = self.observer.sample(emission_key, self.emitting.states(path, steps, choice_key), covariates)
        return self.view.states(path, steps, choice_key), observations


def require_model(model: Any) -> None:
    """Refuse what is not one model."""
    if not isinstance(model, Model):
        hint = "; pass its .model" if hasattr(model, "model") else ""
        raise ValueError(f"model is a {type(model).__name__}, but must be a model such as jhmm.HMM{hint}.")
    if model.is_stacked:
        raise ValueError("model holds several models along a leading axis; map over them with jax.vmap.")
