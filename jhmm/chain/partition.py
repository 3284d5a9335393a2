"""The log-partition function, with derivatives of every order in both modes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from jhmm.chain.blocks import to_columns
from jhmm.chain.definition import Chain
from jhmm.chain.exact import in_logs, settle
from jhmm.chain.filtering import Filter, Keep, run_filter
from jhmm.chain.mapping import as_lanes_if_mapped
from jhmm.chain.memoryless import Redraw, independent_expectations
from jhmm.chain.rings import LINEAR, LOG
from jhmm.chain.smoothing import Posterior, sweep
from jhmm.data.lanes import Lanes, from_slots
from jhmm.numerics import sum_where


def log_partitions(chain: Chain, lanes: Lanes) -> Array:
    """Return the log of the total weight of all paths, for each sequence, [N]."""
    if isinstance(chain.transition, Redraw):
        return independent_expectations(chain, lanes, None)[0]
    return _log_partitions("nothing", chain, lanes)[0]


def to_log_probs(log_weights: Array, chain: Chain, lanes: Lanes) -> Array:
    """Return the log-probabilities of paths, or of sets of them, from their log weights, [N, ...]."""
    if not chain.conditional:
        return log_weights
    totals = log_partitions(chain, lanes.replace(inputs=lanes.inputs.replace(labels=None)))
    return LOG.divide(log_weights, jnp.expand_dims(totals, tuple(range(1, log_weights.ndim))))


def log_probs(chain: Chain, lanes: Lanes) -> Array:
    """Return the log-probability of each sequence with its labels, [N]."""
    return to_log_probs(log_partitions(chain, lanes), chain, lanes)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _log_partitions(keep: Keep, chain: Chain, lanes: Lanes) -> tuple[Array, Filter | None]:
    if keep == "nothing":
        return _only_totals(chain, lanes), None
    attempt = run_filter(LINEAR, chain, lanes, keep)
    return settle(attempt, _totals, "nothing", chain, lanes), attempt


@as_lanes_if_mapped
def _only_totals(chain: Chain, lanes: Lanes) -> Array:
    return settle(run_filter(LINEAR, chain, lanes, "nothing"), _totals, "nothing", chain, lanes)


def _totals(filter_: Filter, chain: Chain, lanes: Lanes) -> Array:
    return filter_.log_partitions


def _varied(tree: Any, tangent: Any) -> tuple[Callable[[Any], list[Array]], Callable[[Any, list[Array]], Any]]:
    """Return functions that get and set the leaves that are being differentiated."""
    structure = jax.tree.structure(tree)
    active = [i for i, leaf in enumerate(jax.tree.leaves(tangent)) if not isinstance(leaf, SymbolicZero)]

    def get(tree: Any) -> list[Array]:
        return [jax.tree.leaves(tree)[i] for i in active]

    def put(tree: Any, values: list[Array]) -> Any:
        changed = dict(zip(active, values, strict=True))
        return jax.tree.unflatten(structure, [changed.get(i, leaf) for i, leaf in enumerate(jax.tree.leaves(tree))])

    return get, put


def _derivative(keep: Keep, primals: tuple[Chain, Lanes], tangents: tuple[Chain, Lanes]) -> tuple[Any, Any]:
    chain, lanes = primals
    totals, attempt = _log_partitions("previous", chain, lanes)
    assert attempt is not None
    get_parameters, put_parameters = _varied(chain, tangents[0])
    get_inputs, put_inputs = _varied(lanes.inputs, tangents[1].inputs)

    def plain(parameters: list[Array], inputs: list[Array]) -> Array:
        varied = lanes.replace(inputs=put_inputs(lanes.inputs, inputs))
        return in_logs(_totals, "nothing", put_parameters(chain, parameters), varied)

    def directional(direction: Any) -> Array:
        return jax.jvp(plain, (get_parameters(chain), get_inputs(lanes.inputs)), direction)[1]

    def visit(posterior: Posterior) -> tuple[Any, Any]:
        """Fisher's identity: the gradient is the posterior mean of a path's gradient."""

        def expected_score(parameters: list[Array], inputs: list[Array]) -> Array:
            varied = put_parameters(chain, parameters)
            inputs = put_inputs(posterior.block.inputs, inputs)
            rows, marginals = posterior.rows(inputs)
            total = posterior.moves(varied.transition, inputs) + jnp.sum(marginals.T * varied.scorer(rows).T)
            starts, ends = (to_columns(marks) for marks in (posterior.block.marks.starts, posterior.block.marks.ends))
            total += jnp.sum(sum_where(starts, marginals) * varied.log_initial)
            if varied.opening is not None:
                total += jnp.sum(marginals.T * starts[None] * varied.opening(to_columns(inputs)))
            if varied.log_final is not None:
                total += jnp.sum(sum_where(ends, marginals) * varied.log_final)
            return total

        return jax.grad(expected_score, (0, 1))(get_parameters(chain), get_inputs(posterior.block.inputs))

    def gradient(weights: Array) -> Any:
        parameters, inputs = settle(attempt, sweep, "previous", chain, lanes, weights, visit)
        return parameters, [from_slots(slots, lanes.shape) for slots in inputs]

    direction = (get_parameters(tangents[0]), get_inputs(tangents[1].inputs))
    change = _with_transpose(directional, gradient, direction, totals)
    unchanged = jax.custom_derivatives.zero_from_primal(attempt, symbolic_zeros=True)
    return ((totals, None), (change, None)) if keep == "nothing" else ((totals, attempt), (change, unchanged))


_log_partitions.defjvp(_derivative, symbolic_zeros=True)


def _with_transpose(linear: Callable[[Any], Array], transpose: Callable[[Array], Any], x: Any, like: Array) -> Array:
    """Return `linear(x)`, and have reverse mode call `transpose`. Higher derivatives go through `linear`.

    A `custom_vjp` would break forward mode. JAX's one stable way to give a linear map its own transpose is
    as the solver of a system, here (u, y - linear(u)) = (x, 0).
    """
    flat, unflatten = ravel_pytree((x, jnp.zeros_like(like)))  # JAX cannot transpose a solve with a constant leaf

    def on_flat(function: Callable[[Any, Array], Any]) -> Callable[..., Array]:
        return lambda *args: ravel_pytree(function(*unflatten(args[-1])))[0]

    solution = lax.custom_linear_solve(
        on_flat(lambda u, y: (u, y - linear(u))),
        flat,
        solve=on_flat(lambda u, y: (u, y + linear(u))),
        transpose_solve=on_flat(lambda u, y: (jax.tree.map(jnp.add, u, transpose(y)), y)),
    )
    return unflatten(solution)[1]
