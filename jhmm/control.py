"""JAX's loops and branches, in the form that all of jhmm uses. They differ from those of `jax.lax` in two ways.

Inside a user's `jax.shard_map`, a value's type says along which axes of the mesh it varies, and a carry or a branch
may not change that type. So these mark all values as varying along every axis.

Under `flat_tracing` they stay loops, where those of `jax.lax` would be unrolled.
"""

import contextlib
import contextvars
import functools
from collections.abc import Callable, Iterator
from typing import TypeVar

import jax
from jax import Array, lax

from jhmm.struct import Tree

T = TypeVar("T")

SELDOM = "jhmm_seldom"

_is_flat = contextvars.ContextVar("is_flat", default=False)


@contextlib.contextmanager
def flat_tracing(flat: bool) -> Iterator[None]:
    """Trace the functions of `jax.numpy` in place. Each is otherwise a `jit` of its own, which doubles the time."""
    if flat == _is_flat.get():
        yield
        return
    token = _is_flat.set(flat)
    try:
        with jax.disable_jit(flat):
            yield
    finally:
        _is_flat.reset(token)


def _as_now(body: Callable[..., T]) -> Callable[..., T]:
    """Return a function that is traced as flat as the present code, wherever it is called."""
    return flat_tracing(_is_flat.get())(body)


def varying(tree: T) -> T:
    """Return the same values, typed as varying along every axis of an enclosing `shard_map`."""
    axes = jax.sharding.get_abstract_mesh().manual_axes
    if not axes:
        return tree

    def cast(leaf: Array) -> Array:
        own = jax.typeof(leaf).manual_axis_type.varying
        return lax.pcast(leaf, tuple(axis for axis in axes if axis not in own), to="varying")

    return jax.tree.map(cast, tree)


def subroutine(function: Callable[..., T]) -> Callable[..., T]:
    """Return a function that is traced once for each set of shapes, however often a program calls it."""

    def traced(flat: bool, *args: Tree) -> T:
        with flat_tracing(flat):
            return function(*args)

    traced.__name__ = getattr(function, "__name__", "subroutine")
    jitted = jax.jit(traced, static_argnums=0)

    @functools.wraps(function)
    def call(*args: Tree) -> T:
        flat = _is_flat.get()
        with flat_tracing(False):
            return jitted(flat, *args)

    return call


def scan(step: Callable[..., Tree], carry: Tree, values: Tree = None, **options: Tree) -> tuple[Tree, Tree]:
    @_as_now
    def typed(carry: Tree, value: Tree) -> tuple[Tree, Tree]:
        carry, output = step(carry, value)
        return varying(carry), output

    with flat_tracing(False):
        return lax.scan(typed, varying(carry), values, **options)


def map_rows(function: Callable[[Tree], T], values: Tree, batch_size: int | None = None) -> T:
    """As `lax.map`."""
    function = _as_now(function)
    with flat_tracing(False):
        return lax.map(function, values, batch_size=batch_size)


def while_loop(going: Callable[[T], Array], step: Callable[[T], T], carry: T) -> T:
    going, typed = _as_now(going), _as_now(lambda carry: varying(step(carry)))
    with flat_tracing(False):
        return lax.while_loop(going, typed, varying(carry))


def fori_loop(start: Array | int, stop: Array | int, step: Callable[[Array, T], T], carry: T) -> T:
    if not (isinstance(start, int) and isinstance(stop, int)):  # the counter is then part of the carry
        start, stop = varying((start, stop))
    typed = _as_now(lambda number, carry: varying(step(number, carry)))
    with flat_tracing(False):
        return lax.fori_loop(start, stop, typed, varying(carry))


def seldom(flag: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    """As `cond`, for costly work that is mostly skipped. It then stores nothing for derivatives.

    Nor does it count when the engine judges whether a program is worth optimising.
    """
    with jax.named_scope(SELDOM):
        return cond(flag, jax.checkpoint(if_true), if_false)


def cond(flag: Array, if_true: Callable[[], T], if_false: Callable[[], T]) -> T:
    return lax.cond(flag, lambda: varying(if_true()), lambda: varying(if_false()))
