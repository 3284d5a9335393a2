"""The chain's queries for scores from anywhere, such as a neural network."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jhmm.chain.band import Band, band_targets
from jhmm.chain.definition import Chain
from jhmm.chain.operators import Matrix, Varying
from jhmm.chain.views import View
from jhmm.data.arrays import name_step, to_array
from jhmm.data.containers import Batch
from jhmm.data.labels import check_labels, refuse_empty_sets, split_sets
from jhmm.data.reading import read_lengths
from jhmm.data.table import cast_labels
from jhmm.engine import compiled, in_log_space, pack
from jhmm.inference import queries
from jhmm.inference.results import Backward, Filtered, Path, Smoothed
from jhmm.numerics import finite_max, float_dtype
from jhmm.parameters.checks import read_count
from jhmm.struct import Tree
from jhmm.transitions.base import Transition, as_log_weights

Moves = ArrayLike | Band | Transition


class _Inputs(NamedTuple):
    scores: Array
    labels: Array | None
    allowed: Array | None
    log_transition: Tree  # into this step, where it varies


def _score(inputs: _Inputs) -> Array:
    return View(inputs.scores.shape[1:]).restrict(inputs.scores, inputs.labels, inputs.allowed)


def _transition(inputs: _Inputs) -> Array:
    return inputs.log_transition


@compiled
def _run(weights: list[Tree], length: Tree, labels: Tree, *, query: Callable[..., Tree], offset: int | None) -> Tree:
    """With an `offset`, the transitions are a band."""
    log_initial, log_transition, scores, log_final = jax.tree.map(lambda x: x.astype(float_dtype()), weights)
    num_steps, num_states = scores.shape
    if offset is not None:
        log_transition = jnp.where(band_targets(log_transition.shape, offset)[1], log_transition, -jnp.inf)

    # The recursions take weights of at most 1, so any excess moves into the scores.
    initial_shift, transition_shift = finite_max(log_initial), finite_max(log_transition, (-2, -1))
    log_initial, log_transition = log_initial - initial_shift, log_transition - transition_shift
    shifts = jnp.concatenate([initial_shift, jnp.broadcast_to(transition_shift.ravel(), max(num_steps - 1, 0))])
    scores += shifts[:num_steps, None]

    if length is not None:
        valid = (length >= 0) & (length <= num_steps) & (length == jnp.floor(length))
        scores, length = jnp.where(valid, scores, jnp.nan), jnp.where(valid, length, num_steps)[None]
    labels, allowed = split_sets(labels)
    inputs = _Inputs(scores, cast_labels(labels), allowed, None)
    operator = Matrix(log_transition) if offset is None else Band(log_transition, offset)
    chain = Chain(log_initial, operator, Partial(_score), View((num_states,)), log_final)
    if log_transition.ndim == 3:
        inputs = inputs._replace(log_transition=jnp.pad(log_transition, ((1, 0), (0, 0), (0, 0)))[:num_steps])
        chain = chain.replace(transition=Varying(jnp.zeros((num_states, num_states)), Partial(_transition)))
    blanks = jax.tree.map(lambda values: values.dtype.type(values.dtype == bool), inputs)
    packed = pack(inputs, blanks, np.array([num_steps]), length)
    if offset is not None and log_final is not None:  # in an alignment, the best paths often lie far from the filter
        packed = in_log_space(packed)
    return query(chain, Batch(packed, None, jnp.array(False), num_steps, single=True))


def _ask(query: Callable[..., Tree], log_initial: Tree, moves: Tree, *arguments: Tree) -> Tree:
    """Check shapes, and concrete labels and lengths, then run a query."""

    def convert(value: Tree, name: str) -> Tree:
        return value if value is None or isinstance(value, jax.Array) else to_array(value, name)

    offset = read_count(moves.offset, "offset", least=-(1 << 24)) if isinstance(moves, Band) else None
    arguments = (log_initial, as_log_weights(moves) if offset is None else moves.log_weights, *arguments)
    names = ("log_initial", "log_transition", "scores", "log_final", "length", "labels")
    arrays = {name: convert(value, name) for name, value in zip(names, arguments, strict=True)}
    *weights, length, labels = arrays.values()
    if arrays["scores"].ndim != 2 or arrays["scores"].shape[1] == 0:
        raise ValueError(f"scores has shape {arrays['scores'].shape}, but must be [T, K]; use jax.vmap for a batch.")
    steps, states = arrays["scores"].shape
    shapes: dict[str, list[tuple[int, ...]]] = {
        "log_initial": [(states,)],
        "log_transition": [(states, states), (max(steps - 1, 0), states, states)],
        "log_final": [(states,)],
        "labels": [(steps, states)] if split_sets(labels)[1] is not None else [(steps,)],
        "length": [()],
    }
    if offset is not None:
        shapes["log_transition"] = [(states, max(1, *arrays["log_transition"].shape[-1:], 1))]
    for name, allowed in shapes.items():
        if arrays[name] is not None and arrays[name].shape not in allowed:
            raise ValueError(
                f"{name} has shape {arrays[name].shape}, but scores of shape {(steps, states)} "
                f"need {' or '.join(map(str, allowed))}."
            )
    real = steps if length is None else read_lengths([length], 1, steps)[0]
    if labels is not None and not isinstance(real, jax.core.Tracer):
        known, allowed = split_sets(to_array(labels, "labels")[:real])
        check_labels(View((states,)), known, name_step)
        refuse_empty_sets(allowed, name_step)
    return _run(weights, length, labels, query=query, offset=offset)


def log_partition(
    log_initial: ArrayLike,
    log_transition: Moves,
    scores: ArrayLike,
    *,
    length: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    log_final: ArrayLike | None = None,
) -> Array:
    """Return the logarithm of the total weight of all paths, given arrays of log weights.

    A path's log weight is the sum of its initial weight, its transition weights and its scores. They need not be
    normalised. A -inf forbids a state or a move, and a NaN makes the result NaN. The gradient with respect to `scores`
    is the marginals, and that with respect to `log_transition` is the expected counts. For a batch, use `jax.vmap`.

    Args:
        log_initial: The log weight of starting in each state, [K].
        log_transition: [K, K], where entry [i, j] is for the move from i to j, or [T - 1, K, K] if it varies. A `Band`
            allows only nearby moves. A structure from `jhmm.transitions` stands for the logarithm of its matrix.
        scores: The log weight of each state at each step, [T, K].
        length: The number of real steps, if the rest are padding. It may be traced.
        labels: Known states, [T], with -1 where unknown, or booleans [T, K] for the states that each step allows.
            Only paths that agree with them count.
        log_final: The log weight of ending in each state, [K].

    >>> import jhmm, numpy as np
    >>> total = jhmm.chain.log_partition(np.zeros(2), np.zeros((2, 2)), np.zeros((3, 2)))
    >>> round(float(np.exp(total)))
    8
    """
    return _ask(queries.log_partition, log_initial, log_transition, scores, log_final, length, labels)


def forward(
    log_initial: ArrayLike,
    log_transition: Moves,
    scores: ArrayLike,
    *,
    length: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    log_final: ArrayLike | None = None,
) -> Filtered:
    """As `jhmm.forward`, for the arguments of `log_partition`. It ignores `log_final`."""
    return _ask(queries.forward, log_initial, log_transition, scores, log_final, length, labels)


def backward(
    log_initial: ArrayLike,
    log_transition: Moves,
    scores: ArrayLike,
    *,
    length: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    log_final: ArrayLike | None = None,
) -> Backward:
    """As `jhmm.backward`, for the arguments of `log_partition`."""
    return _ask(queries.backward, log_initial, log_transition, scores, log_final, length, labels)


def smooth(
    log_initial: ArrayLike,
    log_transition: Moves,
    scores: ArrayLike,
    *,
    length: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    log_final: ArrayLike | None = None,
) -> Smoothed:
    """As `jhmm.smooth`, for the arguments of `log_partition`, whose value is the result's `.log_likelihood`."""
    return _ask(queries.smooth, log_initial, log_transition, scores, log_final, length, labels)


def pair_marginals(
    log_initial: ArrayLike,
    log_transition: Moves,
    scores: ArrayLike,
    *,
    length: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    log_final: ArrayLike | None = None,
) -> Array:
    """As `jhmm.pair_marginals`, [T - 1, K, K], for the arguments of `log_partition`."""
    return _ask(queries.pair_marginals, log_initial, log_transition, scores, log_final, length, labels)


def viterbi(
    log_initial: ArrayLike,
    log_transition: Moves,
    scores: ArrayLike,
    *,
    length: ArrayLike | None = None,
    labels: ArrayLike | None = None,
    log_final: ArrayLike | None = None,
) -> Path:
    """As `jhmm.viterbi`, for the arguments of `log_partition`. `.log_prob` is the path's unnormalised log weight."""
    return _ask(queries.viterbi, log_initial, log_transition, scores, log_final, length, labels)
