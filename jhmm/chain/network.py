"""Sum a product of small tables over many variables, two tables at a time, in any semiring.

opt_einsum orders the contractions. Their tree is a junction tree, whose way back is their derivative.
"""

import functools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import opt_einsum
from jax import Array

from jhmm.chain.operators import Operator, Step
from jhmm.chain.semirings import LOG, MAX, Semiring, aligned
from jhmm.struct import Tree, static

Scope = tuple[Hashable, ...]
"""The variable on each axis of a table."""

ROWS = ()
"""Stands in a scope for the rows, which come last."""

Sizes = Mapping[Any, int]


class _Step(NamedTuple):
    taken: tuple[int, ...]  # places in the list of tables left, from the last
    scopes: tuple[Scope, ...]
    summed: Scope
    kept: Scope


def _subscripts(scopes: Sequence[Scope], result: Scope) -> str:
    symbols = {name: opt_einsum.get_symbol(i) for i, name in enumerate(dict.fromkeys(sum(scopes, ())))}
    return (
        ",".join("".join(map(symbols.__getitem__, scope)) for scope in scopes)
        + "->"
        + "".join(map(symbols.__getitem__, result))
    )


@functools.cache
def _plan(scopes: tuple[Scope, ...], result: Scope, sizes: tuple[tuple[Hashable, int], ...]) -> tuple[_Step, ...]:
    nominal, left, steps = dict(sizes) | {ROWS: 4}, list(scopes), []
    result = tuple(name for name in result if name in sum(scopes, ()))
    shapes = [tuple(nominal[name] for name in scope) for scope in scopes]
    for places in opt_einsum.contract_path(_subscripts(scopes, result), *shapes, shapes=True)[0]:
        taken = tuple(sorted(places, reverse=True))
        own = tuple(left.pop(place) for place in taken)
        names, needed = sorted(dict.fromkeys(sum(own, ())), key=lambda name: name == ROWS), sum(left, result)
        left.append(tuple(name for name in names if name in needed))
        steps.append(_Step(taken, own, tuple(name for name in names if name not in needed), left[-1]))
    return tuple(steps)


def largest_table(scopes: Sequence[Scope], result: Scope, sizes: Sizes) -> int:
    """Return the most numbers that `contract` forms for one row."""
    steps = _plan(tuple(scopes), result, tuple(sizes.items()))
    return max(
        math.prod(sizes.get(name, 1) for name in names) for names in (result, *(s.summed + s.kept for s in steps))
    )


def _run(semiring: Semiring, tables: Sequence[Array], steps: tuple[_Step, ...]) -> Iterator[tuple[list[Array], Array]]:
    """Yield the tables that each step takes, and the one that it gives."""
    left = list(tables)
    for step in steps:
        own = [left.pop(place) for place in step.taken]
        left.append(semiring.einsum(_subscripts(step.scopes, step.kept), *own))
        yield own, left[-1]


def contract(
    semiring: Semiring, tables: Sequence[Array], scopes: Sequence[Scope], result: Scope, sizes: Sizes
) -> Array:
    """Return the product of the tables, summed over the variables that `result`, which ends in `ROWS`, lacks."""
    steps = _plan(tuple(scopes), result, tuple(sizes.items()))
    total = aligned(list(_run(semiring, tables, steps))[-1][1], steps[-1].kept, result)
    return jnp.broadcast_to(total, (*(sizes[name] for name in result[:-1]), total.shape[-1]))


def choose(
    log_tables: Sequence[Array], scopes: Sequence[Scope], known: Mapping[Any, Array], sizes: Sizes, key: Array | None
) -> dict[Any, Array]:
    """Return all variables' values, [n], given some: the most probable ones, or with a key a draw."""
    steps = _plan(tuple(scopes), (*known, ROWS), tuple(sizes.items()))
    values = dict(known) | {ROWS: jnp.arange(len(next(iter(known.values()))))}
    trail = list(zip(steps, _run(MAX if key is None else LOG, log_tables, steps), strict=True))
    for number, (step, (own, _)) in reversed(list(enumerate(trail))):
        if step.summed:
            shape = [sizes[name] for name in step.summed]
            options = dict(zip(step.summed, jnp.indices(shape).reshape(len(shape), -1, 1), strict=True))
            index = {name: value[None] for name, value in values.items()} | options
            weights = sum(
                table[tuple(map(index.__getitem__, scope))] for table, scope in zip(own, step.scopes, strict=True)
            )
            weights = jnp.broadcast_to(weights, (math.prod(shape), len(values[ROWS])))
            chosen = (
                weights.argmax(0)
                if key is None
                else jax.random.categorical(jax.random.fold_in(key, number), weights, 0)
            )
            values |= {name: option[chosen, 0].astype(jnp.int32) for name, option in options.items()}
    del values[ROWS]
    return values


class Network(Operator):
    """Moves of M variables, as a product of the tables in the tuple `log_weights`.

    In their `scopes`, m is variable m before the move, and M + m the same after it.
    """

    shape: tuple[int, ...] = static()
    scopes: tuple[tuple[int, ...], ...] = static()

    @property
    def num_states(self) -> int:
        return math.prod(self.shape)

    def _problem(self, reverse: bool) -> tuple[list[Scope], Scope, Sizes]:
        count = len(self.shape)
        before, after = ((*range(first, first + count), ROWS) for first in (0, count))
        return (
            [after if reverse else before, *self.scopes],
            before if reverse else after,
            dict(enumerate(2 * self.shape)),
        )

    @property
    def width(self) -> int:
        return largest_table(*self._problem(False))

    def step(self, semiring: Semiring, reverse: bool = False) -> Step:
        tables = [semiring.from_log(table) for table in self.log_weights]

        def move(values: Array, inputs: Tree) -> Array:
            return contract(semiring, [values.reshape(*self.shape, -1), *tables], *self._problem(reverse)).reshape(
                values.shape
            )

        return move
