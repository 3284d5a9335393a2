"""Draw sequences from a model: new ones, continuations of the data, and replicates with the data's design."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm.chain.definition import Chain
from jhmm.chain.views import View
from jhmm.data.containers import Steps
from jhmm.data.levels import Numbers
from jhmm.emissions.base import Emission
from jhmm.emissions.continuing import continuing
from jhmm.emissions.recurrence import Restart
from jhmm.emissions.walking import each_family, values_of
from jhmm.inference.entries import at_entries
from jhmm.models.base import Generative, Model
from jhmm.numerics import is_traced
from jhmm.struct import Struct, Tree
from jhmm.transitions.continuous import without_exact


def simulate(key: Array, model: Generative, num_steps: int, given: Steps) -> tuple[Tree, Steps]:
    """Draw one sequence's states, and its steps. One that enters an exactly timed state moves to that moment."""
    states, observations = without_exact(model).simulate(key, num_steps, given)
    return states, at_entries(key, model, states, given).replace(observations=observations)


def unless_flawed(drawn: Tree, states: Tree, sources: Tree) -> Tree:
    """Return one sequence's draws, or NaN and -1 if it has no path or was drawn from values that hold a NaN."""
    flaws = [jnp.isnan(leaf).any() for leaf in jax.tree.leaves(sources)]
    valid = ~jnp.array(flaws + [jnp.any(own < 0) for own in jax.tree.leaves(states)]).any()
    return jax.tree.map(
        lambda values: jnp.where(valid, values, jnp.nan if jnp.issubdtype(values.dtype, jnp.floating) else -1), drawn
    )


class _Continuation(Generative):
    """A model whose first state has another distribution, and whose sequences need not end."""

    model: Model
    emission: Emission
    log_initial: Array

    @property
    def view(self) -> View:
        return self.model.view

    @property
    def emitting(self) -> View:
        return self.model.emitting

    def dynamics(self) -> Chain:
        return self.model.dynamics().replace(log_initial=self.log_initial, opening=None, log_final=None)


def continue_sequence(key: Array, model: Model, log_initial: Array, lags: Tree, given: Steps, num_steps: int) -> Tree:
    """Draw observations, given the distribution of the first inner state, [S], and that step's lags."""
    emission = continuing(model.observer, jax.tree.map(lambda own: Restart(own, 0), lags))
    onward = _Continuation.unchecked(model=model, emission=emission, log_initial=log_initial)
    states, observations = onward.simulate(key, num_steps, given)
    gaps = jax.tree.map(lambda own: jnp.where(jnp.isfinite(own), 0, jnp.nan), lags)
    return unless_flawed(observations, states, (model, given.covariates, gaps))


class Grouping(Struct):
    """Sequences of like length in groups, each of which is drawn at one width."""

    groups: list[Numbers]  # the rows of each group, [M, width], with the last repeated as padding
    firsts: Numbers  # [N], where each sequence begins among the draws of all groups

    @classmethod
    def of(cls, model: Generative, offsets: Tree, lengths: Tree, longest: int) -> "Grouping":
        """Group sequences that have `lengths` rows from `offsets` on. Traced ones are all drawn at the `longest`."""
        must_end = jax.eval_shape(type(model).dynamics, model).log_final is not None
        if is_traced(offsets, lengths):
            if must_end:
                raise ValueError("A model with final weights is drawn at each length, so the lengths cannot be traced.")
            steps = jnp.minimum(jnp.arange(longest)[None], lengths[:, None] - 1)
            return cls([offsets[:, None] + steps], longest * np.arange(len(lengths)))
        offsets, sizes = np.asarray(offsets), np.asarray(lengths).clip(1)
        kinds = sizes if must_end else np.log2(sizes.max() / sizes).astype(int) // 3
        firsts, groups = np.empty(len(sizes), int), list[Numbers]()
        for kind in np.unique(kinds):
            members = np.flatnonzero(kinds == kind)
            width = sizes[members].max()
            firsts[members] = sum(group.size for group in groups) + width * np.arange(len(members))
            groups.append(offsets[members, None] + np.minimum(np.arange(width)[None], sizes[members, None] - 1))
        return cls(groups, firsts)


def _restart(lags: Array) -> Restart:
    """Return the first step that is scored, of those with lags [T, p, D]. The likelihood conditions on the earlier."""
    step = (jnp.cumsum(jnp.isfinite(lags).all((1, 2))) == 0).sum()
    return Restart(lags[jnp.minimum(step, len(lags) - 1)], step)


def _side_of(states: Array, sets: Array | None) -> Array | None:
    """Return each set, [n, K], if it holds the state drawn, and otherwise the other states."""
    return None if sets is None else sets == jnp.take_along_axis(sets, states[:, None], 1)


def _replicate_one(key: Array, model: Generative, rows: Steps) -> tuple[Tree, Steps]:
    values = each_family(values_of, model.observer, rows)
    restarts = jax.tree.map(_restart, rows.lags)
    started = model.with_members({model.observed: continuing(model.observer, restarts)}) if restarts else model
    states, steps = simulate(key, started, rows.num_rows, rows.given())

    def like(old: Array, new: Array, restart: Restart | None) -> Array:
        positions = lax.broadcasted_iota(np.int32, old.shape, 0)
        return jnp.where(jnp.isnan(old) | (positions < (restart.step if restart else 0)), old, new.reshape(old.shape))

    seen = jax.tree.map(like, values, steps.observations, restarts or jax.tree.map(lambda _: None, values))
    states, seen = unless_flawed((states, seen), states, model)
    if rows.labels is None:
        return states, steps.replace(observations=seen)
    labelled = {name: states[name] for name in rows.labels} if isinstance(states, dict) else states
    labels = jax.tree.map(lambda new, old: jnp.where(old < 0, -1, new), labelled, rows.labels)
    allowed = rows.allowed if rows.allowed is None else jax.tree.map(_side_of, labelled, rows.allowed)
    return states, steps.replace(observations=seen, labels=labels, allowed=allowed)


def replicate(key: Array, model: Generative, rows: Steps, grouping: Grouping, places: Array) -> tuple[Tree, Steps]:
    """Draw states and steps with the covariates, times and gaps of some rows, and labels where those have some.

    Args:
        rows: The data, as `prepare_as_trained` gives them.
        places: The draws to return, [n], counted as `grouping.firsts` is.
    """

    def draw(key: Array, members: Numbers) -> tuple[Tree, Steps]:
        return _replicate_one(key, model, jax.tree.map(lambda values: values[members], rows))

    pairs = zip(jax.random.split(key, len(grouping.groups)), grouping.groups, strict=True)
    drawn = [jax.vmap(draw)(jax.random.split(own, len(group)), group) for own, group in pairs]
    return jax.tree.map(lambda *parts: jnp.concatenate([lax.collapse(part, 0, 2) for part in parts])[places], *drawn)
