"""The search's split-and-merge move: merge one state into another, and use it to split a third."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jhmm.clustering import moving_average, scrambled
from jhmm.numerics import einsum, safe_divide


class Guide(NamedTuple):
    """How the best model so far explains n rows."""

    is_wanted: Array  # whether to move from it, rather than start anew
    members: Array  # [n, K], the probability of each state times the row's weight
    scores: Array  # [n, K], log densities


def _drawn(merits: Array, uniforms: Array, temperature: Array) -> Array:
    """Return an index with a chance proportional to exp(merit / temperature), by the Gumbel trick."""
    return jnp.argmax(merits - temperature * jnp.log(-jnp.log(uniforms)))


def _merge(guide: Guide, by_moves: Array | bool, uniforms: Array, temperature: Array) -> tuple[Array, Array]:
    """Return a state that is small, or whose rows another explains about as well, and that other.

    `by_moves` also counts how often they follow each other, as two halves of one lasting regime do.
    """
    members, sizes = guide.members, guide.members.sum(0)
    following = safe_divide(members, members.sum(1, keepdims=True))
    rivals = jax.nn.softmax(guide.scores) + by_moves * jnp.roll(following, -1, 0)
    overlaps = jnp.where(jnp.eye(len(uniforms), dtype=bool), 0, einsum("ni,nj->ij", members, rivals) + 1e-6)
    costs = 3 - sizes * jnp.log(jnp.minimum(2 * overlaps.max(1) / (sizes + 1e-6), 1))
    freed = _drawn(-jnp.log(costs), uniforms, temperature)
    return freed, overlaps[freed].argmax()


def _residuals(members: Array, features: Array) -> Array:
    """Return features [n, F] in units of the mean and the spread of each row's likeliest state."""
    own = jax.nn.one_hot(members.argmax(1), members.shape[1])
    shares = own * members.sum(1, keepdims=True)
    shares = safe_divide(shares, shares.sum(0, keepdims=True))

    def state_means(values: Array) -> Array:
        return einsum("nk,kf->nf", own, einsum("nk,nf->kf", shares, values))

    centred = features - state_means(features)
    return centred * jax.lax.rsqrt(state_means(centred**2) + 1e-12)


def _evidence_of_two(members: Array, residuals: Array, timed: bool) -> Array:
    """Return a z-score, [K, F], of a state's rows being of two kinds: two modes, or alike in successive steps."""
    sizes = members.sum(0)[:, None] + 1
    skewness, kurtosis = (einsum("nk,nf->kf", members, residuals**power) / sizes for power in (3, 4))
    two_modes = 2 * jnp.sqrt(sizes / 24) * (3 + skewness**2 - kurtosis).clip(-1, 2) / 2
    if not timed:
        return two_modes
    pairs = jnp.minimum(members[1:], members[:-1])
    alike = einsum("nk,nf->kf", pairs, residuals[1:] * residuals[:-1]) * jax.lax.rsqrt(pairs.sum(0)[:, None] + 1)
    return jnp.maximum(alike, two_modes)


def moved(seed: Array, guide: Guide, points: Array, timed: bool) -> Array:
    """Return new memberships, [n, K], for rows at `points` [n, F], from one uniform number.

    Some draws take the moves that the rows speak for most, and others choose more freely.
    """
    members, num_states = guide.members, guide.members.shape[1]
    weights, uniforms = members.sum(1), scrambled(seed, 2, max(num_states, points.shape[1] + 2, 5))
    extra = scrambled(uniforms[0, 0], 5 + num_states)
    temperature = 2 * extra[0] ** 2 * min(1, (5 / num_states) ** 0.5)  # more states give more chances to go wrong
    freed, absorber = _merge(guide, timed & (extra[3] < 0.7), uniforms[0, :num_states], temperature)

    misfit = jnp.where(members > 0, members * guide.scores, 0).sum(1) / jnp.where(weights > 0, weights, 1)
    features = jnp.concatenate([points, misfit[:, None], jnp.arange(len(points), dtype=points.dtype)[:, None]], 1)
    residuals = _residuals(members, features)
    signs = jnp.log(jnp.maximum(_evidence_of_two(members, residuals, timed), 1)).at[:, -1].set(0.7)
    split = _drawn(jnp.where(jnp.arange(num_states) == freed, -jnp.inf, signs.max(1)), extra[5:], temperature / 2)
    side = residuals[:, _drawn(signs[split], uniforms[1, : features.shape[1]], temperature / 2)]
    own = members[:, split] + jnp.where(split == absorber, members[:, freed], 0)
    if timed:
        reach = jnp.where(extra[1] < 0.5, 0, 16 ** (2 * extra[1] - 1)).astype(jnp.int32)
        side = moving_average((side * safe_divide(own, weights))[:, None], weights, reach)[:, 0]
    side *= jax.lax.rsqrt(jnp.sum(own * side**2) / (own.sum() + 1e-12) + 1e-12)
    offset = 2 * extra[2] - 1
    taken = jnp.where((side - 2 * offset**3) * offset > 0, own, 0)

    is_freed, is_absorber, is_split = (jax.nn.one_hot(state, num_states)[None] for state in (freed, absorber, split))
    members = members + members[:, freed, None] * (is_absorber - is_freed)
    members = jnp.maximum(members + taken[:, None] * (is_freed - is_split), 0)
    return jnp.where(members.sum(0, keepdims=True) > 1e-3 * weights.max(), members, weights[:, None])
