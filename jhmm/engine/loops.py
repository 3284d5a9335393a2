"""Repeat a step until it is done, in stretches between which Python can hear Ctrl-C and show progress."""

import functools
import time
from collections.abc import Callable, Hashable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

from jhmm import control
from jhmm.engine.calls import compiled, kept, rehearsing, shapes_of
from jhmm.engine.compiler import Build, Effort, effort_for
from jhmm.engine.program import is_outermost, with_proof
from jhmm.engine.threads import InLoopError
from jhmm.engine.transforms import ignoring_padding, isolated
from jhmm.numerics import float_dtype
from jhmm.struct import Tree

S = TypeVar("S")
Step = Callable[..., tuple[S, Array]]
"""Maps (problem, state, static keyword arguments) to the next state, and whether any step is left to take."""

STRETCH = 0.25  # seconds
FEWEST_QUICK_STEPS = 60  # most fits take more, so a quick build that serves fewer is not made


def _run(problem: Tree, state: S, most: Array, *, step: Callable[..., Tree]) -> tuple[S, Array, Array]:
    """Take at most so many steps. Return the state, whether any are left, and whether all were exact."""

    def turn(carry: tuple[Array, S, Array, Array]) -> tuple[Array, S, Array, Array]:
        (state, going), proved = step(problem, carry[1])
        return carry[0] - 1, state, going, carry[3] if proved is None else proved

    first: Tree = (most, state, np.True_, np.True_)
    return control.while_loop(lambda carry: (carry[0] > 0) & carry[2] & carry[3], turn, first)[1:]


def _run_all(problem: Tree, state: S, *, step: Step[S], fixed: tuple[tuple[str, Hashable], ...]) -> S:
    return _run(problem, state, jnp.int32(2**31 - 1), step=lambda *args: (step(*args, **dict(fixed)), None))[0]


_run_traced = compiled(_run_all)


class _Loop:
    """A loop for one structure and set of shapes: a quick build for the first steps, then an optimised one."""

    def __init__(self, step: Step[S], fixed: Tree, structure: PyTreeDef, shapes: Hashable, optimistic: bool) -> None:
        def one(problem: Tree, state: S) -> tuple[S, Array]:
            return step(problem, state, **dict(fixed))

        def loop(problem: list[Tree], state: list[Tree], most: Array) -> tuple[Tree, ...]:
            run = functools.partial(
                _run, step=with_proof(one, is_loop=True) if optimistic else lambda *args: (one(*args), None)
            )
            last, *flags = isolated(run, (*jax.tree.unflatten(structure, problem + state), most))
            return [jnp.asarray(leaf, leaf.dtype) for leaf in jax.tree.leaves(last)], *flags

        self._loop, self._builds = loop, dict[bool, Build]()
        self._effort: Effort | None = None
        self._uses_threads = False
        self.stride = 1  # the steps that are known to fit in a stretch

    def stretch(self, problem: list[Tree], state: list[Tree], done: int, most: int) -> tuple[Build, int]:
        """Return the build for the next steps, and how many of the next `most` it is to take.

        Which build takes a step depends on its number, never on the clock.
        """
        args = (problem, state, np.int32(0))
        if self._uses_threads:
            raise InLoopError
        try:
            self._effort = self._effort or effort_for(self._loop, args)
        except InLoopError:
            self._uses_threads = True
            raise
        quick, optimised, break_even = self._effort
        is_quick = break_even >= FEWEST_QUICK_STEPS and done < break_even
        if is_quick not in self._builds:
            self._builds[is_quick] = Build(self._loop, args, quick if is_quick else optimised)
        return self._builds[is_quick], min(most, break_even - done) if is_quick else most


def _as_it_returns(leaf: Tree) -> Tree:
    """Give a first state the types of all later ones, so that they share one build."""
    kind = jax.typeof(leaf)
    dtype = float_dtype() if jnp.issubdtype(kind.dtype, jnp.floating) else kind.dtype
    return np.asarray(leaf, dtype) if kind.weak_type or kind.dtype != dtype else leaf


def repeat(
    step: Step[S], problem: Tree, state: S, report: Callable[[S], None] | None = None, taken: int = 0, **fixed: Hashable
) -> S:
    """Return the state after the last `step(problem, state, **fixed)`. The result does not depend on the clock.

    Args:
        report: Is shown the state now and then, outside a transform.
        taken: The steps of earlier loops of the same job, which count towards an optimised build.
    """
    if not is_outermost():
        return _run_traced(problem, state, step=step, fixed=tuple(fixed.items()))
    state = jax.tree.map(_as_it_returns, state)
    try:
        return _in_stretches(step, problem, state, report, taken, fixed)
    except InLoopError:
        pass
    # A step is then so long that Python's share is small.
    going = True
    while going:
        state, more = _one_step(problem, state, step=step, fixed=tuple(fixed.items()))
        going = bool(np.asarray(more))
        if report is not None:
            report(state)
    return state


@compiled
def _one_step(problem: Tree, state: S, *, step: Step[S], fixed: tuple[tuple[str, Hashable], ...]) -> tuple[S, Array]:
    state, going = step(problem, state, **dict(fixed))
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, leaf.dtype), state), going


def _in_stretches(
    step: Step[S], problem: Tree, state: S, report: Callable[[S], None] | None, taken: int, fixed: dict[str, Hashable]
) -> S:
    leaves, structure = jax.tree.flatten((problem, state))
    start, form = jax.tree.flatten(state)
    given = leaves[: len(leaves) - len(start)]
    for optimistic in (True, False):
        loop = kept(_Loop, step, tuple(fixed.items()), structure, shapes_of(leaves), optimistic)
        current, done, going, proved = start, taken, True, True
        while going and proved:
            with ignoring_padding():
                build, count = loop.stretch(given, current, done, loop.stride)
                if rehearsing.get():
                    return jax.tree.unflatten(form, build.start_compiling()[0])
                began = time.perf_counter()
                current, *flags = build(given, current, np.int32(count))
            going, proved = (bool(np.asarray(flag)) for flag in flags)
            if report is not None and proved:
                report(jax.tree.unflatten(form, current))
            done += count
            # A stretch that ended early shows no pace, and several processes must all take the same stretches.
            if going and proved and jax.process_count() == 1:
                fitting = int(count * STRETCH / (time.perf_counter() - began))
                loop.stride = max(1, min(8 * loop.stride, 1 << 24, fitting))
        if proved:
            break
    return jax.tree.unflatten(form, current)
