"""The log-partition function, with derivatives of every order in both modes."""

import functools
from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import SymbolicZero
from jax.flatten_util import ravel_pytree

from jhmm.chain.definition import Chain
from jhmm.chain.operators import Redraw
from jhmm.chain.semirings import LINEAR, LOG
from jhmm.engine.exact import differentiable, exactly_at_once, guarded, if_proved, in_logs
from jhmm.engine.filtering import Filter, run_filter
from jhmm.engine.mapping import Members, as_lanes_if_mapped
from jhmm.engine.memoryless import independent_expectations
from jhmm.engine.packing import Packed
from jhmm.engine.program import own_program
from jhmm.engine.smoothing import Collect, Posterior, sweep
from jhmm.engine.strategy import arranged, to_columns
from jhmm.engine.tiles import Results, by_tile
from jhmm.engine.transforms import usual_promotion
from jhmm.numerics import with_derivatives_of
from jhmm.struct import Tree

Values = tuple[list[Array], list[Array]]
"""Leaves of a chain, and leaves of the inputs."""


def log_partitions(chain: Chain, data: Packed) -> Array:
    """Return the log of the total weight of all paths, for each sequence, [N]."""
    if isinstance(chain.transition, Redraw):
        return independent_expectations(chain, data, None)[0]
    if own_program() is None:  # in tiles that run in turn, the gradient would take a quarter longer
        return _of_tile(chain, data).by_sequence
    return by_tile(_of_tile, chain, data).by_sequence


def _of_tile(chain: Chain, data: Packed) -> Results:
    if data.is_differentiated or own_program() is not None:
        return Results(exactly_at_once(_totals, "nothing", chain, data))
    return Results((_of_one_sequence if len(data.lengths) == 1 else _of_many_sequences)(chain, arranged(chain, data)))


def _totals(filter_: Filter, chain: Chain, data: Packed) -> Array:
    return filter_.log_partitions


@as_lanes_if_mapped
def _only_totals(chain: Chain, data: Packed) -> Array:
    return guarded(_totals, "nothing", chain, data)


class _Varied(NamedTuple):
    """The places of the leaves that are being differentiated, in a chain and in the inputs."""

    in_chain: list[int]
    in_inputs: list[int]

    @classmethod
    def of(cls, chain: Chain, data: Packed) -> Self:
        """Return those of some tangents."""
        return cls(
            *([i for i, leaf in enumerate(jax.tree.leaves(tree)) if _varies(leaf)] for tree in (chain, data.inputs))
        )

    def get(self, chain: Chain, inputs: Tree) -> Values:
        of_chain, of_inputs = jax.tree.leaves(chain), jax.tree.leaves(inputs)
        return [of_chain[i] for i in self.in_chain], [of_inputs[i] for i in self.in_inputs]

    def put(self, chain: Chain, inputs: Tree, values: Values) -> tuple[Chain, Tree]:
        def put(tree: Tree, places: list[int], new: list[Array]) -> Tree:
            (leaves, structure), changed = jax.tree.flatten(tree), dict(zip(places, new, strict=True))
            return jax.tree.unflatten(structure, [changed.get(i, leaf) for i, leaf in enumerate(leaves)])

        return put(chain, self.in_chain, values[0]), put(inputs, self.in_inputs, values[1])

    def totals(self, run: Callable[..., Array], chain: Chain, data: Packed, values: Values) -> Array:
        """Return the log-partitions at some values, by `in_logs` or `differentiable`."""
        chain, inputs = self.put(chain, data.inputs, values)
        return run(_totals, "nothing", chain, data.replace_unchecked(inputs=inputs))

    def scores(self, chain: Chain, posterior: Posterior, merge: Callable[[Chain], Chain] = lambda each: each) -> Values:
        """Fisher's identity: the gradient is the posterior mean of a path's gradient. Return one block's share."""
        marks = posterior.block.marks

        def at(marked: Array, log_weights: Array) -> Array:
            counts = jnp.where(marked[None], posterior.marginals * posterior.weights, 0).sum(1)
            return jnp.sum(counts * log_weights.reshape(len(counts), -1))

        def expected_score(values: Values) -> Array:
            varied, inputs = self.put(chain, posterior.block.inputs, values)
            varied, (rows, marginals) = merge(varied), posterior.rows(inputs)
            total = posterior.moves(varied.transition, inputs) + jnp.sum(marginals.T * varied.scorer(rows).T)
            total += at(marks.starts, varied.log_initial)
            if varied.opening is not None:
                total += jnp.sum(marginals.T * to_columns(marks.starts)[None] * varied.opening(to_columns(inputs)))
            return total if varied.log_final is None else total + at(marks.ends, varied.log_final)

        return jax.grad(expected_score)(self.get(chain, posterior.block.inputs))


def _varies(tangent: Tree) -> bool:
    return any(not isinstance(leaf, SymbolicZero) for leaf in jax.tree.leaves(tangent))


@jax.custom_jvp
def _of_one_sequence(chain: Chain, data: Packed) -> Array:
    return _only_totals(chain, data)


@functools.partial(_of_one_sequence.defjvp, symbolic_zeros=True)
@usual_promotion()
def _derivative_of_one(primals: tuple[Chain, Packed], tangents: tuple[Chain, Packed]) -> tuple[Array, Array]:
    """One sequence has one gradient, which is found along with the value."""
    varied = _Varied.of(*tangents)

    def swept(chain: Chain, data: Packed, collect: Collect) -> tuple[Array, list[Array], list[Array]]:
        def finish(filter_: Filter, chain: Chain, data: Packed) -> tuple[Array, list[Array], list[Array]]:
            return filter_.log_partitions, *sweep(filter_, chain, data, None, collect)

        return guarded(finish, "previous", chain, data)

    def alone(chain: Chain, data: Packed) -> tuple[Array, Values]:
        total, parameters, inputs = swept(chain, data, functools.partial(varied.scores, chain))
        return total, (parameters, data.as_inputs(inputs))

    def merged(members: Members) -> tuple[Array, Values]:
        collect = functools.partial(
            varied.scores, members.chains, merge=lambda own: members._replace(chains=own).chain()
        )
        totals, parameters, inputs = swept(members.chain(), members.data, collect)
        return members.split(totals), (parameters, [each[..., None] for each in members.split(inputs)])

    def plainly(chain: Chain, data: Packed) -> tuple[Array, Values]:
        function = functools.partial(varied.totals, differentiable, chain, data)
        total, pull_back = jax.vjp(function, varied.get(chain, data.inputs))
        return total, pull_back(jnp.ones_like(total))[0]

    fast = as_lanes_if_mapped(alone, merged, _varies(tangents[0].transition), _varies(tangents[0].scorer))
    total, gradient = with_derivatives_of(plainly, fast)(*primals)
    terms = jax.tree.map(
        lambda slope, change: jnp.sum(slope * change), gradient, varied.get(tangents[0], tangents[1].inputs)
    )
    return total, sum(jax.tree.leaves(terms), jnp.zeros_like(total))


@jax.custom_jvp
def _of_many_sequences(chain: Chain, data: Packed) -> Array:
    return _only_totals(chain, data)


@jax.custom_jvp
def _with_filter(chain: Chain, data: Packed) -> tuple[Array, Filter]:
    attempt = run_filter(LOG if data.in_logs else LINEAR, chain, data, "previous")
    return if_proved(attempt, _totals, "nothing", chain, data), attempt


@functools.partial(_with_filter.defjvp, symbolic_zeros=True)
@usual_promotion()
def _derivative_of_many(primals: tuple[Chain, Packed], tangents: tuple[Chain, Packed]) -> tuple[Tree, Tree]:
    """The sequences' gradients are summed, by weights that only reverse mode brings."""
    (chain, data), varied = primals, _Varied.of(*tangents)
    totals, attempt = _with_filter(chain, data)

    def directional(direction: Values) -> Array:
        function = functools.partial(varied.totals, in_logs, chain, data)
        return jax.jvp(function, (varied.get(chain, data.inputs),), (direction,))[1]

    def gradient(weights: Array) -> Values:
        collect = functools.partial(varied.scores, chain)
        parameters, inputs = if_proved(attempt, sweep, "previous", chain, data, weights, collect)
        return parameters, data.as_inputs(inputs)

    change = _with_transpose(directional, gradient, varied.get(tangents[0], tangents[1].inputs), totals)
    return (totals, attempt), (change, jax.custom_derivatives.zero_from_primal(attempt, symbolic_zeros=True))


_of_many_sequences.defjvp(lambda *both: tuple(each[0] for each in _derivative_of_many(*both)), symbolic_zeros=True)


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
