"""The log-partition function, with derivatives of every order in both modes."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from jhmm.chain.definition import Chain
from jhmm.chain.operators import Redraw
from jhmm.chain.semirings import LINEAR, LOG
from jhmm.engine.exact import exactly_at_once, guarded, if_proved, in_logs
from jhmm.engine.filtering import Filter, Keep, run_filter
from jhmm.engine.mapping import as_lanes_if_mapped
from jhmm.engine.memoryless import independent_expectations
from jhmm.engine.packing import Packed
from jhmm.engine.program import own_program
from jhmm.engine.smoothing import Posterior, sweep
from jhmm.engine.strategy import arranged, to_columns
from jhmm.engine.tiles import Results, by_tile
from jhmm.engine.transforms import usual_promotion
from jhmm.numerics import sum_where
from jhmm.struct import Tree


def log_partitions(chain: Chain, data: Packed) -> Array:
    """Return the log of the total weight of all paths, for each sequence, [N]."""
    if isinstance(chain.transition, Redraw):
        return independent_expectations(chain, data, None)[0]
    return by_tile(_of_tile, chain, data).by_sequence


def _of_tile(chain: Chain, data: Packed) -> Results:
    if data.in_logs or data.is_differentiated or own_program() is not None:
        return Results(exactly_at_once(_totals, "nothing", chain, data))
    return Results(_log_partitions("nothing", chain, arranged(chain, data))[0])


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _log_partitions(keep: Keep, chain: Chain, data: Packed) -> tuple[Array, Filter | None]:
    if keep == "nothing":
        return _only_totals(chain, data), None
    attempt = run_filter(LOG if data.in_logs else LINEAR, chain, data, keep)
    return if_proved(attempt, _totals, "nothing", chain, data), attempt


@as_lanes_if_mapped
def _only_totals(chain: Chain, data: Packed) -> Array:
    return guarded(_totals, "nothing", chain, data)


def _totals(filter_: Filter, chain: Chain, data: Packed) -> Array:
    return filter_.log_partitions


def _varied(tree: Tree, tangent: Tree) -> tuple[Callable[[Tree], list[Array]], Callable[[Tree, list[Array]], Tree]]:
    """Return functions that get and set the leaves that are being differentiated."""
    structure = jax.tree.structure(tree)
    active = [i for i, leaf in enumerate(jax.tree.leaves(tangent)) if not isinstance(leaf, SymbolicZero)]

    def get(tree: Tree) -> list[Array]:
        return [jax.tree.leaves(tree)[i] for i in active]

    def put(tree: Tree, values: list[Array]) -> Tree:
        changed = dict(zip(active, values, strict=True))
        return jax.tree.unflatten(structure, [changed.get(i, leaf) for i, leaf in enumerate(jax.tree.leaves(tree))])

    return get, put


@usual_promotion()
def _derivative(keep: Keep, primals: tuple[Chain, Packed], tangents: tuple[Chain, Packed]) -> tuple[Tree, Tree]:
    chain, data = primals
    totals, attempt = _log_partitions("previous", chain, data)
    assert attempt is not None
    get_parameters, put_parameters = _varied(chain, tangents[0])
    get_inputs, put_inputs = _varied(data.inputs, tangents[1].inputs)

    def plain(parameters: list[Array], inputs: list[Array]) -> Array:
        varied = data.replace(inputs=put_inputs(data.inputs, inputs))
        return in_logs(_totals, "nothing", put_parameters(chain, parameters), varied)

    def directional(direction: Tree) -> Array:
        return jax.jvp(plain, (get_parameters(chain), get_inputs(data.inputs)), direction)[1]

    def collect(posterior: Posterior) -> tuple[Tree, Tree]:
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

    def gradient(weights: Array) -> Tree:
        parameters, inputs = if_proved(attempt, sweep, "previous", chain, data, weights, collect)
        return parameters, data.as_inputs(inputs)

    direction = (get_parameters(tangents[0]), get_inputs(tangents[1].inputs))
    change = _with_transpose(directional, gradient, direction, totals)
    unchanged = jax.custom_derivatives.zero_from_primal(attempt, symbolic_zeros=True)
    return ((totals, None), (change, None)) if keep == "nothing" else ((totals, attempt), (change, unchanged))


_log_partitions.defjvp(_derivative, symbolic_zeros=True)


def _with_transpose(linear: Callable[[Tree], Array], transpose: Callable[[Array], Tree], x: Tree, like: Array) -> Array:
    """Return `linear(x)`, and have reverse mode call `transpose`. Higher derivatives go through `linear`.

    A `custom_vjp` would break forward mode. JAX's one stable way to give a linear map its own transpose is
    as the solver of a system, here (u, y - linear(u)) = (x, 0).
    """
    flat, unflatten = ravel_pytree((x, jnp.zeros_like(like)))  # JAX cannot transpose a solve with a constant leaf

    def on_flat(function: Callable[[Tree, Array], Tree]) -> Callable[..., Array]:
        return lambda *args: ravel_pytree(function(*unflatten(args[-1])))[0]

    solution = lax.custom_linear_solve(
        on_flat(lambda u, y: (u, y - linear(u))),
        flat,
        solve=on_flat(lambda u, y: (u, y + linear(u))),
        transpose_solve=on_flat(lambda u, y: (jax.tree.map(jnp.add, u, transpose(y)), y)),
    )
    return unflatten(solution)[1]
