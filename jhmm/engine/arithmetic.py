"""The semirings again, in the forms that a CPU runs fastest. They give the same values."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jhmm import control
from jhmm.chain.semirings import LINEAR, LOG, MAX, Linear, Log, Max, Semiring
from jhmm.engine import layout
from jhmm.engine.compiler import apart, native, native_reductions_are_fast
from jhmm.numerics import finite_max, safe_divide, with_derivatives_of
from jhmm.struct import Tree

MOST_WRITTEN_OUT = 32  # terms of a sum


def _written_out(semiring: Semiring, matrix: Array, values: Array) -> Array:
    """Return `matvec` term by term. A CPU fuses that into one loop, and a reduction it does not."""
    return semiring.add(*map(semiring.times, jnp.unstack(matrix.T[..., None]), jnp.unstack(values[:, None])))


def _in_groups(semiring: Semiring, product: Callable[[Array, Array], Array], matrix: Array, values: Array) -> Array:
    """Add up a product over some columns at a time, so that no [K, K] array is formed for each lane."""
    count = -(-len(values) // MOST_WRITTEN_OUT)
    if count == 1:
        return product(matrix, values)
    size, zero = -(-len(values) // count), semiring.zero
    padding = -len(values) % size
    columns = jnp.pad(matrix.T, ((0, padding), (0, 0)), constant_values=zero).reshape(-1, size, len(matrix))
    parts = jnp.pad(values, ((0, padding), (0, 0)), constant_values=zero).reshape(len(columns), size, -1)

    def add(total: Array, group: tuple[Array, Array]) -> tuple[Array, None]:
        return semiring.add(total, product(group[0].T, group[1])), None

    return control.scan(jax.checkpoint(add, prevent_cse=False), jnp.full_like(values, zero), (columns, parts))[0]


class _WideLinear(Linear):
    def matvec(self, matrix: Array, values: Array) -> Array:
        if len(values) > 4 or values.size > 4096:
            return super().matvec(matrix, values)
        # So small a product costs less than a call to a library.
        return with_derivatives_of(super().matvec, functools.partial(_written_out, self))(matrix, values)


@jax.custom_jvp
def _log_total(*terms: Array) -> Array:
    return LOG.add(*terms)


@_log_total.defjvp
def _log_total_slope(terms: tuple[Array, ...], changes: tuple[Array, ...]) -> tuple[Array, Array]:
    """Each term's share is stored. Fused into the shifts of a band, its `exp` would get no vector instructions."""

    def shares(*terms: Array) -> list[Array]:
        top = finite_max(MAX.add(*terms)[None], 0)[0]
        weights = [jnp.exp(term - top) for term in terms]
        return [safe_divide(weight, LINEAR.add(*weights)) for weight in weights]

    return _log_total(*terms), LINEAR.add(*map(jnp.multiply, apart(shares)(*terms), changes))


class _WideLog(Log):
    def add(self, *terms: Array) -> Array:
        return _log_total(*jnp.broadcast_arrays(*terms))

    def matvec(self, matrix: Array, values: Array) -> Array:
        return _in_groups(self, super().matvec, matrix, values)


def _larger(best: Array, term: Array) -> Array:
    """It takes one instruction, where `maximum` takes three to keep every NaN. Sums over the states still do that."""
    return jnp.where(best > term, best, term)


class _WideMax(Max):
    def add(self, *terms: Array) -> Array:
        return functools.reduce(_larger, terms)

    def matvec(self, matrix: Array, values: Array) -> Array:
        return _in_groups(self, functools.partial(_written_out, self), matrix, values)

    def normalize(self, values: Array) -> tuple[Array, Array]:
        return apart(super().normalize)(values)


class _Narrow(Linear):
    def matvec(self, matrix: Array, values: Array) -> Array:
        return Semiring.matvec(self, matrix, values)


class _WrittenOut(Semiring):
    """It holds no reduction and no product, which XLA might hand to a library, and so can run in any native loop."""

    kind: Semiring

    def sum(self, values: Array) -> Array:
        """It is a function of its own, so that the values are not computed again for whatever else reads them."""
        if len(values) <= MOST_WRITTEN_OUT:
            return native(lambda values: self.kind.add(*jnp.unstack(values)))(values)
        size = 16 if len(values) > 64 else 8
        padded = jnp.pad(values, [(0, -len(values) % size)] + [(0, 0)] * (values.ndim - 1), constant_values=self.zero)
        return self.sum(self.sum(padded.reshape(size, -1, *values.shape[1:])))

    def matvec(self, matrix: Array, values: Array) -> Array:
        return _written_out(self, matrix, values)


class _WrittenOutLinear(_WrittenOut, Linear):
    kind = LINEAR


class _WrittenOutMax(_WrittenOut, Max):
    kind = MAX

    def add(self, *terms: Array) -> Array:
        return functools.reduce(_larger, terms)


WIDE: dict[Semiring, Semiring] = {LINEAR: _WideLinear(), LOG: _WideLog(), MAX: _WideMax()}
NARROW: dict[Semiring, Semiring] = {LINEAR: _Narrow(), LOG: LOG, MAX: MAX}
WRITTEN_OUT: dict[Semiring, Semiring] = {LINEAR: _WrittenOutLinear(), MAX: _WrittenOutMax()}


def sums_over_rows(terms: Callable[..., tuple[Array, ...]], rows: Tree, *shared: Tree) -> tuple[Array, ...]:
    """Return the sums of `terms(rows, *shared)`, two or more arrays of one shape, [..., n], without storing those.

    The arrays of `rows` have their n rows on the last axis too.
    """

    def plainly(*args: Tree) -> tuple[Array, ...]:
        return tuple(each.sum(-1) for each in terms(*args))

    def in_one_loop(*args: Tree) -> tuple[Array, ...]:
        values = terms(*args)
        zeros = tuple(each.dtype.type(0) for each in values)
        return jax.lax.reduce(values, zeros, lambda a, b: jax.tree.map(jnp.add, a, b), [values[0].ndim - 1])

    def folded(rows: Tree, *shared: Tree) -> tuple[Array, ...]:
        parts = [terms(jax.tree.map(lambda v, i=i: jnp.split(v, 8, -1)[i], rows), *shared) for i in range(8)]
        return tuple(LINEAR.add(*each) for each in zip(*parts, strict=True))

    def quickly(*args: Tree) -> tuple[Array, ...]:
        if native_reductions_are_fast():
            return native(in_one_loop)(*args)
        return tuple(each.sum(-1) for each in apart(folded)(*args))

    count = jax.tree.leaves(rows)[0].shape[-1]
    is_wide = layout.on_cpu() and 256 <= count <= 1 << 15 and count % 8 == 0  # a longer loop would round badly
    return (with_derivatives_of(plainly, quickly) if is_wide else plainly)(rows, *shared)
