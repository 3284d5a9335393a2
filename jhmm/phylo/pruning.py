"""Felsenstein's pruning, in log space, as one scan over the branches."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm import control
from jhmm.engine import compiled
from jhmm.numerics import add_compensated, finite_max, logsumexp
from jhmm.phylo.trees import children_of
from jhmm.struct import Struct, static

ANY_BASE = 15
MAX_WIDTH = 1 << 11  # columns times classes at once, which stay in cache
MAX_WORK = 1 << 19  # the same times branches, for each of which a derivative keeps a few dozen numbers


class Schedule(NamedTuple):
    """The branches, [B], children first. Unfinished nodes wait on a stack."""

    nodes: Any
    places: Any  # of each node on the stack
    parent_places: Any
    firsts: Any  # the turn at which the node's subtree begins


@functools.lru_cache(maxsize=32)
def plan_pruning(parents: tuple[int, ...]) -> Schedule:
    """Take each node's largest subtree first and in the node's own place, so that the stack grows as log N."""
    children, sizes = children_of(parents), [1] * (len(parents) + 1)
    for node, parent in enumerate(parents):
        sizes[parent] += sizes[node]
    backwards, waiting = [], [(len(parents), 0, 0)]
    while waiting:
        backwards.append(waiting.pop())
        node, place, _ = backwards[-1]
        by_size = sorted(children[node], key=sizes.__getitem__, reverse=True)
        waiting += [(child, place + (rank > 0), place) for rank, child in enumerate(by_size)]
    nodes, places, parent_places = np.array(backwards[:0:-1], np.int32).T
    return Schedule(nodes, places, parent_places, (np.arange(len(nodes)) + 1 - np.array(sizes)[nodes]).astype(np.int32))


class Process(Struct):
    """Bases on a tree, in each of K classes. The log-likelihood's derivatives by its fields are expected counts."""

    log_root: Array  # [4]
    log_moves: Array  # [4, 4, B, K], from the parent's base to the child's
    parents: tuple[int, ...] = static()


@compiled
def prune(process: Process, masks: Array, evidence: Array | None = None) -> Array:
    """Return the log-likelihood of columns in each class, [n, K].

    Args:
        masks: For each species, a bit for each base that it may have, [n, N].
        evidence: Further log weights on the bases at all nodes, [n, B + 1, 4].
    """
    size, (num_branches, num_classes) = len(masks), process.log_moves.shape[2:]
    most = max(16, min(MAX_WIDTH, MAX_WORK // num_branches) // num_classes)
    if size <= most:
        return _prune_chunk(process, masks, evidence)
    count = -(-size // most)
    width = -(-size // count)

    def cut(rows: Array) -> Array:
        padding = [(0, count * width - size)] + [(0, 0)] * (rows.ndim - 1)
        return jnp.pad(rows, padding, "edge").reshape(count, width, *rows.shape[1:])

    one_chunk = jax.checkpoint(lambda chunk: _prune_chunk(process, *chunk), prevent_cse=False)
    return lax.collapse(control.map_rows(one_chunk, jax.tree.map(cut, (masks, evidence))), 0, 2)[:size]


def _prune_chunk(process: Process, masks: Array, evidence: Array | None) -> Array:
    schedule, (size, num_leaves) = plan_pruning(process.parents), masks.shape
    by_node = jnp.pad(masks.T, ((0, 1), (0, 0)), constant_values=ANY_BASE)[schedule.nodes.clip(max=num_leaves)]
    bits = (1 << np.arange(4, dtype=np.uint8))[:, None]
    places = np.arange(schedule.places.max() + 1).reshape(-1, 1, 1, 1)
    extra = None if evidence is None else jnp.moveaxis(evidence, 0, -1)[:, :, None]

    def prune_branch(carry: Any, branch: Any) -> tuple[Any, None]:
        (stack, log_scale, error, last_seen), (turn, step, log_moves, mask, own_evidence) = carry, branch
        below = stack[step.places] + jnp.where(mask[None] & bits, 0, -jnp.inf)[:, None]  # [4, K, n]
        message = logsumexp(log_moves[..., None] + (below if extra is None else below + own_evidence)[None], 1)
        last_seen = jnp.where(mask == ANY_BASE, last_seen, turn)
        if extra is None:  # a subtree of gaps says exactly nothing, and counting moves in it would only slow EM
            message = jnp.where((last_seen >= step.firsts)[None, None], message, 0)
        above = message + jnp.where(step.places == step.parent_places, 0, stack[step.parent_places])
        shift = finite_max(above, 0)
        stack = jnp.where(places == step.places, 0, stack)
        stack = jnp.where(places == step.parent_places, (above - shift)[None], stack)
        return (stack, *add_compensated(log_scale, error, shift[0]), last_seen), None

    zeros = jnp.zeros((process.log_moves.shape[-1], size))
    first = (jnp.zeros((len(places), 4, *zeros.shape)), zeros, zeros, jnp.full(size, -1, jnp.int32))
    log_moves = jnp.moveaxis(process.log_moves, 2, 0)[schedule.nodes]
    turns = np.arange(len(schedule.nodes), dtype=np.int32)
    branches = (turns, schedule, log_moves, by_node, None if extra is None else extra[schedule.nodes])
    stack, log_scale, _, last_seen = control.scan(prune_branch, first, branches)[0]
    at_root = stack[0] + process.log_root[:, None, None]
    if extra is not None:
        return (logsumexp(at_root + extra[-1]) + log_scale).T
    return jnp.where(last_seen[None] >= 0, logsumexp(at_root) + log_scale, 0).T


def draw_bases(key: Array, process: Process, classes: Array) -> Array:
    """Draw a column in each of the classes [n], and return the bases at all nodes, [n, B + 1]."""
    root = len(process.parents)

    def descend(turn: Array, bases: Array) -> Array:
        node = root - 1 - turn
        logits = process.log_moves[bases[jnp.array(process.parents)[node]], :, node, classes]
        return bases.at[node].set(jax.random.categorical(jax.random.fold_in(key, node), logits).astype(bases.dtype))

    at_root = jax.random.categorical(jax.random.fold_in(key, root), process.log_root, shape=classes.shape)
    return control.fori_loop(
        0, root, descend, jnp.zeros((root + 1, len(classes)), jnp.int8).at[root].set(at_root.astype(jnp.int8))
    ).T
