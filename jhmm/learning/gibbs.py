"""Blocked Gibbs sampling: whole paths given the parameters, and then the parameters given the paths.

    z     ~ p(z | x, theta)        by filtering forwards and drawing backwards
    theta ~ p(theta | x, z)        the conjugate update with the statistics of that path

Whatever else is hidden, such as a mixture's component or a gap in a vector, is drawn along with the path.
"""

import functools
from typing import Any, NamedTuple, Protocol, TypeVar, cast, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial

from jhmm.chain.expectations import Expected
from jhmm.chain.simulation import draw_state
from jhmm.data.containers import Batch
from jhmm.data.subsets import subset
from jhmm.emissions.base import Emission
from jhmm.emissions.wrapper import StandIn
from jhmm.engine import Packed, Shards, compiled, drawn_statistics, is_outermost, repeat
from jhmm.learning.conjugate.model import (
    Conjugates,
    Priors,
    conjugacy_of,
    read_proper_priors,
    with_parts,
)
from jhmm.learning.em_steps import as_successor, with_stand_ins
from jhmm.learning.setup import read_plan, require_possible, require_unbroken_runs, with_ties_met
from jhmm.memory import require_room
from jhmm.models.base import Generative, Statistics, as_generative
from jhmm.models.preparation import prepare_as_trained
from jhmm.numerics import float_dtype, is_traced, nan_unless, to_device
from jhmm.parameters.checks import read_count, require
from jhmm.parameters.prior_reading import PriorLike
from jhmm.parameters.reading import PathsLike, TiesLike
from jhmm.parameters.rules import Rules
from jhmm.struct import Tree

M = TypeVar("M", bound=Generative)

MOST_CARRIED = 1 << 20  # numbers of draws in one stretch of the loop, whose state a step on threads copies


@runtime_checkable
class Chooses(Protocol):
    """A family that draws each observation from one of M sources."""

    def responsibilities(self, x: Tree, weights: Array) -> Array:
        """Return the joint posterior of source and state, [M, K, n], from that of the states, [n, K]."""

    def statistics_of(self, x: Tree, shares: Array) -> Tree:
        """Return the statistics, given weights in that form."""


class _Drawing(StandIn):
    """Takes the statistics of a draw of what is hidden, and not their expectation."""

    key: Array
    rules: Rules | None  # of a family that has fields of its own

    def statistics(self, x: Tree, weights: Array) -> Tree:
        if self.rules is not None:
            return self.family.statistics(
                conjugacy_of(self.family, self.rules).completed(self.key, x, weights), weights
            )
        assert isinstance(self.family, Chooses)
        shares = self.family.responsibilities(x, weights).sum(1)
        chosen = jax.nn.one_hot(draw_state(shares, jax.random.uniform(self.key, shares.shape[1:])), len(shares), axis=0)
        return self.family.statistics_of(x, jnp.where(shares > 0, chosen, 0)[:, None] * weights.T[None])


def _summarize(model: Generative, rules: Rules, key: Array, expected: Expected) -> Statistics:
    paths, trained = [path for path, _ in model.walk()], Conjugates.of(model, rules).parts

    def drawing(path: str, family: Emission) -> Emission:
        if path not in trained and not isinstance(family, Chooses):
            return family
        own = rules.of(path) if path in trained else None
        return _Drawing.unchecked(family=family, key=jax.random.fold_in(key, paths.index(path)), rules=own)

    return with_stand_ins(model, drawing).summarize(expected)


def _sweep(key: Array, model: M, packed: Packed, rules: Rules, prior: Priors) -> tuple[M, Array]:
    conjugates = Conjugates.of(model, rules)
    path_key, *keys = jax.random.split(key, 1 + len(conjugates.parts))
    summarize = Partial(_summarize, model, rules)
    totals, statistics = drawn_statistics(path_key, model.chain(packed.inputs), packed, summarize)
    posterior, total = conjugates.posterior(prior, statistics), packed.weighted_total(totals)
    if packed.weights is not None:  # which, if they are traced, have not been checked
        total = nan_unless(jnp.all((packed.weights == 0) | (packed.weights == 1)), total)
    drawn = {
        path: each.draw(own, posterior[path]) for own, (path, each) in zip(keys, conjugates.parts.items(), strict=True)
    }
    is_sound = jnp.array([jnp.isfinite(each).all() for each in jax.tree.leaves((total, posterior))]).all()
    return with_parts(model, jax.tree.map(lambda leaf: _unless_failed(is_sound, leaf), drawn)), total


def _unless_failed(is_sound: Array, leaf: Array) -> Array:
    return nan_unless(is_sound, leaf) if jnp.issubdtype(leaf.dtype, jnp.floating) else leaf


@compiled
def _gibbs_step(key: Array, model: M, packed: Packed, rules: Rules, given: Priors) -> tuple[M, Array]:
    return _sweep(key, model, packed, rules, Conjugates.of(model, rules).prior(given, packed))


def _one_by_one(data: object) -> object:
    """Return data in which a sequence of weight w stands w times, as each copy needs a path of its own."""
    if isinstance(data, Shards):
        raise ValueError("data is sharded, which Gibbs sampling does not take; pass the batch, and shard the chains.")
    if not isinstance(data, Batch) or data.packed.weights is None or is_traced(data):
        return data
    weights = np.asarray(data.packed.weights)
    cause = "but Gibbs sampling draws a path for each copy of a sequence, so it must be whole; use fit_variational"
    copies = require(weights, weights == weights.round(), "weights", cause).astype(int)
    if copies.max() <= 1:
        return data
    repeated = subset(data, np.repeat(np.arange(len(copies)), copies))
    assert isinstance(repeated, Batch)
    return repeated.replace(packed=repeated.packed.replace(weights=None))


def _read(model: M, data: object, prior: PriorLike, freeze: PathsLike, tie: TiesLike) -> tuple[M, Batch, Rules, Priors]:
    # A draw for a state without steps may be as narrow as the prior allows, which says nothing about the data.
    batch = prepare_as_trained(as_generative(model), _one_by_one(data), is_start=True)
    require_unbroken_runs(batch)
    plan = read_plan(model, freeze=freeze, tie=tie)
    return with_ties_met(model, plan), batch, plan.rules, read_proper_priors(model, prior)


def gibbs_step(
    key: Array, model: M, data: Any, *, prior: PriorLike = None, freeze: PathsLike = (), tie: TiesLike = ()
) -> tuple[M, Array]:
    """Take one sweep of Gibbs sampling: draw the paths z given the model, and then a new model given those paths.

    The options are as for `sample_parameters`.

    Returns:
        The new model, and the total log-likelihood of the data under the old one.

    >>> import jax, jhmm
    >>> model = jhmm.HMM([1], [[1]], jhmm.emissions.Poisson([1]))
    >>> model, _ = jhmm.gibbs_step(jax.random.key(0), model, [5] * 1000)
    >>> print(f"{model.emission.rates[0]:.0f}")
    5
    """
    model, batch, rules, given = _read(model, data, prior, freeze, tie)
    new_model, total = _gibbs_step(key, model, batch.packed, rules, given)
    require_possible(total, model, batch)
    return as_successor(new_model, model, batch.packed.inputs), total


class _Chain(NamedTuple):
    number: Array  # of the next draw, which is negative during the warm-up
    model: Generative
    draws: Generative  # stacked, with room for one stretch
    total: Array  # the start's log-likelihood


def _advance(problem: tuple[Array, Array, Array, Packed, Rules, Priors], chain: _Chain) -> tuple[_Chain, Array]:
    key, num_warmup, stop, packed, rules, prior = problem
    model, total = _sweep(jax.random.fold_in(key, chain.number + num_warmup), chain.model, packed, rules, prior)
    place = jnp.maximum(chain.number, 0) % len(jax.tree.leaves(chain.draws)[0])
    draws = jax.tree.map(lambda old, new: lax.dynamic_update_index_in_dim(old, new, place, 0), chain.draws, model)
    first = jnp.where(chain.number == -num_warmup, total, chain.total)
    return _Chain(chain.number + 1, model, draws, first), chain.number + 1 < stop


@functools.partial(compiled, runs=1)
def _begin(model: M, packed: Packed, rules: Rules, given: Priors, *, size: int) -> tuple[Priors, M, M]:
    """Return the prior, the model in the working precision, and room for so many draws."""
    room = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (size, *leaf.shape)), model)
    return Conjugates.of(model, rules).prior(given, packed), model, room


def sample_parameters(
    key: Array,
    model: M,
    data: Any,
    *,
    prior: PriorLike = None,
    num_samples: int = 1000,
    num_warmup: int = 200,
    freeze: PathsLike = (),
    tie: TiesLike = (),
) -> M:
    """Draw models from the posterior p(parameters | data) by Gibbs sampling.

    Each part that is not frozen must have a conjugate prior. A probability or a rate that starts at zero stays zero.
    `freeze` and `tie` are as for `fit_em`.

    Args:
        key: A JAX random key. For several chains, map over keys with `jax.vmap`.
        model: The model to start from.
        data: One sequence or many.
        prior: Conjugate priors, in the forms that `fit_em` takes. A part without one gets a weak prior that is scaled
            to the data.
        num_samples: The number of sweeps to keep.
        num_warmup: The number of sweeps to take and discard before those.

    Returns:
        A stack of models, in which every field has a leading axis [num_samples]. States may swap their numbers between
            draws; `match_states` and `permute` undo that.

    >>> import jax, jhmm
    >>> start = jhmm.HMM([1], [[1]], jhmm.emissions.Poisson([1]))
    >>> draws = jhmm.sample_parameters(jax.random.key(0), start, [2, 3], prior=jhmm.priors.Gamma(1, 1))
    >>> print(draws.emission.rates.shape, f"{draws.emission.rates.mean():.0f}")
    (1000, 1) 2
    """
    size, num_warmup = read_count(num_samples, "num_samples"), read_count(num_warmup, "num_warmup", least=0)
    model, batch, rules, given = _read(model, data, prior, freeze, tie)
    numbers = sum(leaf.size for leaf in jax.tree.leaves(model))
    require_room((size, numbers), "The draws")
    stretch = min(size, max(1, MOST_CARRIED // numbers)) if is_outermost() else size
    prior, start, room = _begin(model, batch.packed, rules, given, size=stretch)
    chain, kept = _Chain._make((np.int32(-num_warmup), start, room, np.zeros((), float_dtype()))), []
    for first in range(0, size, stretch):
        problem = (key, np.int32(num_warmup), np.int32(min(first + stretch, size)), batch.packed, rules, prior)
        chain = repeat(_advance, problem, chain, taken=first and num_warmup + first)
        require_possible(chain.total, model, batch)
        kept.append(chain.draws)
    draws = kept[0] if len(kept) == 1 else jax.tree.map(lambda *each: to_device(np.concatenate(each)[:size]), *kept)
    return cast(M, draws.named_after(batch.packed.inputs))
