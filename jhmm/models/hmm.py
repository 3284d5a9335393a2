"""The hidden Markov model."""

from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jhmm.chain.definition import Chain, check_labels, restrict
from jhmm.data.arrays import Place, is_number
from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission
from jhmm.models.base import Model, Statistics
from jhmm.numerics import is_traced, safe_log
from jhmm.parameters.checks import read_nonnegative, read_probabilities, require, stored
from jhmm.parameters.constraints import Constraint, Simplex
from jhmm.parameters.part import Rules
from jhmm.parameters.tables import (
    estimate_probabilities,
    log_probabilities,
    read_pseudo_counts,
    weighted_log,
    with_pseudo_counts,
)
from jhmm.priors import Conjugate
from jhmm.transitions.base import Transition
from jhmm.transitions.dense import Dense
from jhmm.transitions.stationary import Stationary, estimate_stationary


def _scores(emission: Emission, steps: Steps) -> Array:
    return restrict(emission.scores(steps), steps.labels)


@jax.jit
def _stationary(transition: Transition) -> Array:
    return transition.stationary()


class HMM(Model):
    """A hidden Markov model with K states.

    Args:
        initial: The distribution of the first state, [K], or `jhmm.Stationary()`.
        transition: A structure from `jhmm.transitions`, or a matrix [K, K] whose rows are the state left.
        emission: A family from `jhmm.emissions`.
        final: A fixed weight on the last state, [K]; a 0 forbids ending there. Filtering ignores it.

    >>> import jhmm
    >>> model = jhmm.HMM([0.6, 0.4], [[0.9, 0.1], [0.2, 0.8]], jhmm.emissions.Normal([0.0, 3.0], [1.0, 1.0]))
    >>> model.num_states
    2
    """

    initial: Array | Stationary
    transition: Transition
    emission: Emission
    final: Array | None = None

    def __init__(self, initial: Any, transition: Any, emission: Emission, final: Any = None) -> None:
        if not isinstance(transition, Transition):
            transition = Dense(transition)
        if not isinstance(emission, Emission):
            raise ValueError(f"emission is {emission!r}, but must be an instance such as emissions.Poisson([1, 5]).")
        initial = Stationary() if initial is Stationary else initial
        sizes = {"transition": transition.num_states, "emission": emission.num_states}
        if not isinstance(initial, Stationary):
            initial = stored(read_probabilities(initial, "initial", "K"))
            sizes["initial"] = len(initial)
        elif not is_traced(probs := _stationary(transition)) and np.isnan(probs).any():
            raise ValueError(
                "initial is Stationary(), but the transitions have no unique stationary distribution: no state "
                "can be reached from all the others. Give initial as probabilities."
            )
        if final is not None:
            final = read_nonnegative(final, "final", "K")
            final = stored(
                final + 0 * require(final.max(), final.max() > 0, "The largest of final", "so no path can end")
            )
            sizes["final"] = len(final)
        if len(set(sizes.values())) > 1:
            found = ", ".join(f"{name} has {size}" for name, size in sizes.items())
            raise ValueError(f"The parts disagree on the number of states: {found}.")
        self._assign(initial=initial, transition=transition, emission=emission, final=final)

    @property
    def num_states(self) -> int:
        return self.emission.num_states

    @property
    def initial_probs(self) -> Array:
        """The distribution of the first state, [K], also where `initial` is `Stationary()`."""
        return _stationary(self.transition) if isinstance(self.initial, Stationary) else self.initial

    @property
    def columns(self) -> tuple[str, ...] | None:
        return self.emission.columns

    @property
    def is_stacked(self) -> bool:
        return self.transition.table().ndim > 2 if isinstance(self.initial, Stationary) else self.initial.ndim > 1

    def chain(self) -> Chain:
        log_final = None if self.final is None else safe_log(self.final)
        scorer = Partial(_scores, self.emission)
        return Chain(log_probabilities(self.initial_probs), self.transition.operator(), scorer, log_final)

    def check(self, steps: Steps, place: Place) -> None:
        self.emission.check(steps, place)
        check_labels(steps.labels, self.num_states, place)

    def named_after(self, steps: Steps) -> Self:
        return self.replace_unchecked(emission=self.emission.named_after(steps))

    def emit(self, key: Array, states: Array) -> Any:
        return self.emission.sample(key, states)

    def summarize(self, steps: Steps, marginals: Array) -> Any:
        return self.emission.statistics(self.emission.read(steps), marginals)

    def update(self, statistics: Statistics, rules: Rules) -> Self:
        initial, transition = self.initial, self.transition
        if isinstance(initial, Stationary):
            counts = with_pseudo_counts(statistics.transition, transition.table(), rules.of("transition").prior)
            table = estimate_stationary(
                transition.table(),
                counts,
                statistics.initial,
                lambda table: self.transition.with_table(table).stationary(),
            )
            transition = transition.with_table(table)
        else:
            initial = estimate_probabilities(statistics.initial, initial, rules.of("initial").prior)
            transition = transition.update(statistics.transition, rules.of("transition"))
        emission = self.emission.update(statistics.emission, rules.of("emission"))
        return self.replace_unchecked(initial=initial, transition=transition, emission=emission)

    def restate(self, statistics: Statistics, other: "HMM") -> Statistics:
        return statistics.replace(emission=self.emission.restate(statistics.emission, other.emission))

    def collapsed(self, statistics: Statistics, rules: Rules, steps: Steps | None) -> Array:
        x = None if steps is None else self.emission.read(steps)
        return self.emission.collapsed(statistics.emission, rules.of("emission"), x)

    def read_prior(self, prior: Any, name: str) -> dict[str, Any]:
        readers = {"transition": self.transition.read_prior, "emission": self.emission.read_prior}
        if not isinstance(self.initial, Stationary):
            readers["initial"] = lambda prior, name: read_pseudo_counts(prior, (self.num_states,), name)
        if isinstance(prior, Conjugate):
            prior = {"emission": prior}
        elif is_number(prior):
            prior = {part: prior for part in readers if part != "emission" or self.emission.takes_pseudo_counts}
        if not isinstance(prior, Mapping) or prior.keys() - readers.keys():
            raise ValueError(f"{name} is {prior!r}, but must be a number, or a dict with keys among {sorted(readers)}.")
        return {
            part: None if prior.get(part) is None else reader(prior[part], f"{name}[{part!r}]")
            for part, reader in readers.items()
        }

    def log_prior(self, prior: dict[str, Any] | None) -> Array:
        if prior is None:
            return jnp.zeros(())
        total = self.transition.log_prior(prior["transition"]) + self.emission.log_prior(prior["emission"])
        return total if isinstance(self.initial, Stationary) else total + weighted_log(prior["initial"], self.initial)

    def constraints(self) -> dict[str, Constraint]:
        own: dict[str, Constraint] = {} if isinstance(self.initial, Stationary) else {"initial": Simplex(self.initial)}
        parts = {"transition": self.transition, "emission": self.emission}
        return own | {f"{name}.{path}": c for name, part in parts.items() for path, c in part.constraints().items()}

    def permute(self, order: Array) -> Self:
        initial, final = jax.tree.map(lambda values: values[order], (self.initial, self.final))
        transition, emission = self.transition.permute(order), self.emission.permute(order)
        return self.replace_unchecked(initial=initial, transition=transition, emission=emission, final=final)
