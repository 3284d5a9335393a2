"""Tell whether the engine owns the whole program that is being traced, and gather that program's proofs.

Outside any transform it does. It can then leave log space out: the fast pass reports whether its proof held, and only
if not is a second program compiled. Inside a user's transform it cannot, so both passes stand in a branch, with rules
for derivatives and `vmap`.
"""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import get_opaque_trace_state

from jhmm.struct import Tree

R = TypeVar("R")

with jax.core.eval_context():
    _NO_TRANSFORM = get_opaque_trace_state()


@dataclasses.dataclass
class Program:
    """What is known of a program of the engine's own while it is traced."""

    optimistic: bool  # whether fast passes may run unguarded; if not, they have failed, and log space runs
    copies: int = 1  # the members of the `mapped` axes around this point
    is_loop: bool = False  # whether it is the body of a loop that the compiler runs
    proofs: list[Array] = dataclasses.field(default_factory=list)
    trace: object = dataclasses.field(default_factory=get_opaque_trace_state)


_program: contextvars.ContextVar[Program | None] = contextvars.ContextVar("program", default=None)


def own_program() -> Program | None:
    """Return the program being traced, if it is the engine's and no transform or loop lies in between."""
    program = _program.get()
    return program if program is not None and program.trace == get_opaque_trace_state() else None


def is_outermost() -> bool:
    """Return whether no transform is under way."""
    return bool(get_opaque_trace_state() == _NO_TRANSFORM)


@contextlib.contextmanager
def _tracing(program: Program | None) -> Iterator[None]:
    token = _program.set(program)
    try:
        yield
    finally:
        _program.reset(token)


def with_proof(
    function: Callable[..., R], optimistic: bool = True, copies: int = 1, is_loop: bool = False
) -> Callable[..., tuple[R, Tree]]:
    """Return a function that also gives whether all fast passes in it were exact, or None if there were none."""

    def run(*args: Tree) -> tuple[R, Array | None]:
        program = Program(optimistic, copies, is_loop)
        with _tracing(program):
            result = function(*args)
        return result, functools.reduce(jnp.logical_and, program.proofs) if program.proofs else None

    return run


def mapped(
    function: Callable[..., R], in_axes: int | Sequence[int | None] = 0, name: Hashable = None
) -> Callable[..., R]:
    """Return `jax.vmap(function)` along leading axes, through which the engine still owns the program."""

    def run(*args: Tree) -> R:
        program = own_program()
        if program is None:
            return jax.vmap(function, in_axes, axis_name=name)(*args)
        axes = [in_axes] * len(args) if isinstance(in_axes, int) else in_axes
        size = len(jax.tree.leaves([arg for arg, axis in zip(args, axes, strict=True) if axis is not None])[0])
        member = with_proof(function, program.optimistic, program.copies * size, program.is_loop)
        result, proved = jax.vmap(member, in_axes, axis_name=name)(*args)
        if proved is not None:
            program.proofs.append(proved.all())
        return result

    return run
