"""The log-partition function, with derivatives of every order in both modes."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero

from jhmm.chain.blocks import block_scores
from jhmm.chain.definition import Chain
from jhmm.chain.exact import settle
from jhmm.chain.filtering import Filter, Keep, run_filter
from jhmm.chain.rings import LINEAR, LOG
from jhmm.chain.smoothing import Posterior, sweep
from jhmm.data.lanes import Lanes


def log_partitions(chain: Chain, lanes: Lanes) -> Array:
    """Return the log of the total weight of all paths, for each sequence, [N]."""
    return _log_partitions("nothing", chain, lanes)[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _log_partitions(keep: Keep, chain: Chain, lanes: Lanes) -> tuple[Array, Filter | None]:
    attempt = run_filter(LINEAR, chain, lanes, keep)
    totals = settle(lambda filter_: lanes.totals(filter_.log_normalizers), attempt, chain, lanes, "nothing")
    return totals, None if keep == "nothing" else attempt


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

    def in_logs(parameters: list[Array], inputs: list[Array]) -> Array:
        varied = lanes.replace(inputs=put_inputs(lanes.inputs, inputs))
        return lanes.totals(run_filter(LOG, put_parameters(chain, parameters), varied, "nothing").log_normalizers)

    def directional(direction: Any) -> Array:
        return jax.jvp(in_logs, (get_parameters(chain), get_inputs(lanes.inputs)), direction)[1]

    def visit(posterior: Posterior) -> tuple[Any, Any]:
        """Fisher's identity: the gradient is the posterior mean of a path's gradient."""

        def expected_score(parameters: list[Array], inputs: list[Array]) -> Array:
            varied = put_parameters(chain, parameters)
            block = posterior.block._replace(inputs=put_inputs(posterior.block.inputs, inputs))
            scores = posterior.marginals * posterior.weights * block_scores(varied, block)
            return posterior.moves(varied, block.inputs) + scores.sum()

        return jax.grad(expected_score, (0, 1))(get_parameters(chain), get_inputs(posterior.block.inputs))

    def gradient(weights: Array) -> Any:
        return settle(lambda filter_: sweep(filter_, chain, lanes, weights, visit), attempt, chain, lanes, "previous")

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
    return lax.custom_linear_solve(
        lambda pair: (pair[0], pair[1] - linear(pair[0])),
        (x, jnp.zeros_like(like)),
        solve=lambda _, pair: (pair[0], pair[1] + linear(pair[0])),
        transpose_solve=lambda _, pair: (jax.tree.map(jnp.add, pair[0], transpose(pair[1])), pair[1]),
    )[1]
