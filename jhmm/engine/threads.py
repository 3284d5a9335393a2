"""Run the tiles of a large call on all cores.

XLA gives a loop one core, however independent its turns are. So in the engine's own programs `on_threads` leaves a
mark, `Stages` cuts the program at each mark, and host threads run what the mark stands for. The work is divided and
combined in the same way on any number of cores, so they all give the same bits.
"""

import functools
import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, Var, jaxpr_as_fun
from jax.interpreters import batching
from jax.sharding import NamedSharding

from jhmm import control
from jhmm.engine.compiler import Build, effort_for, may_wait_for_threads, stand_ins, submit
from jhmm.engine.program import own_program, with_proof
from jhmm.engine.transforms import ignoring_padding, isolated
from jhmm.struct import Tree

R = TypeVar("R")
Flat = Callable[..., list[Array]]

_mark = Primitive("on_threads")
_mark.multiple_results = True
_mark.def_abstract_eval(lambda *args, fast, exact, count: _results(fast, args) * count)


class InLoopError(Exception):
    """A program cannot be cut inside a loop, so the host must run that loop."""


def _shapes(kinds: Iterable[Tree]) -> list[Tree]:
    """Return the arguments of a tile's function: its number, and then those that all tiles share."""
    return [jax.ShapeDtypeStruct((), np.int32), *map(_shape, kinds)]


def _shape(kind: Tree) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, weak_type=kind.weak_type)


def _results(fast: Flat, kinds: Iterable[Tree]) -> list[Tree]:
    return list(jax.make_jaxpr(fast)(*_shapes(kinds)).out_avals[1:])


def _mapped_mark(_: object, args: Tree, axes: Tree, *, fast: Flat, exact: Flat, count: int) -> tuple[Tree, list[int]]:
    fast, exact = (jax.vmap(each, (None, *axes)) for each in (fast, exact))
    results = _mark.bind(*args, fast=fast, exact=exact, count=count)
    return results, [0] * len(results)


batching.fancy_primitive_batchers[_mark] = _mapped_mark


def on_mesh(shardings: Iterable[object]) -> bool:
    """Return whether a mesh is set, or any array lies on one."""
    is_spread = any(type(each) is NamedSharding and not each.mesh.empty for each in shardings)
    return is_spread or not jax.sharding.get_abstract_mesh().empty


def can_use_threads(args: Tree) -> bool:
    """Return whether the engine owns the program, and its arrays lie on no mesh."""
    return own_program() is not None and not on_mesh(jax.typeof(leaf).sharding for leaf in jax.tree.leaves(args))


def on_threads(function: Callable[..., R], fallback: Callable[..., R], count: int, *args: Tree) -> list[R]:
    """Return `function(number, *args)` for `count` numbers, or where a proof in it fails, `fallback` of the same."""
    program, (leaves, structure) = own_program(), jax.tree.flatten(args)
    assert program is not None
    if program.is_loop:
        raise InLoopError

    def proved_by(function: Callable[..., R], optimistic: bool, number: Array, *leaves: Array) -> tuple[Tree, R]:
        arguments = (number, *jax.tree.unflatten(structure, leaves))
        result, proved = isolated(with_proof(function, optimistic, program.copies), arguments)
        return np.True_ if proved is None else proved, result

    def exact(*flat: Array) -> list[Array]:
        return jax.tree.leaves(proved_by(fallback, False, *flat))

    trace = jax.make_jaxpr(functools.partial(proved_by, function, True), return_shape=True)
    traced, (_, result) = trace(*_shapes(map(jax.typeof, leaves)))
    flat, form = _mark.bind(*leaves, fast=jaxpr_as_fun(traced), exact=exact, count=count), jax.tree.structure(result)
    size = len(flat) // count
    return [jax.tree.unflatten(form, flat[i * size : (i + 1) * size]) for i in range(count)]


@functools.lru_cache(4)
def _workers(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, thread_name_prefix="jhmm")


def _num_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _with_settings(function: Callable[..., R]) -> Callable[..., R]:
    """Return a function for any thread, with those of this thread's settings that bear on a compiled program."""
    is_double, device = jax.enable_x64.value, jax.default_device.value

    def call(*args: Tree) -> R:
        with jax.enable_x64(is_double), jax.default_device(device), ignoring_padding():
            return function(*args)

    return call


class _Tile:
    """A tile's function, compiled for the workers."""

    def __init__(self, function: Flat, shapes: Sequence[Tree], runs: int) -> None:
        with control.flat_tracing(False):  # here, as a user's code may count on this thread's settings
            traced = jax.make_jaxpr(function)(*shapes)
        # XLA has a thread for each core. If all of those waited for a library's work, none would be left to do it.
        self._spare = int(may_wait_for_threads(traced.jaxpr))
        self._build = submit(self._workers(), _with_settings(_build), jaxpr_as_fun(traced), shapes, runs).result()

    def _workers(self) -> ThreadPoolExecutor:
        return _workers(max(1, _num_cores() - self._spare))

    def run(self, numbers: Sequence[int], args: Sequence[Array]) -> dict[int, list[Array] | None]:
        """Return each tile's results, or None if its proof failed. On Ctrl-C, those not yet begun are dropped."""

        def one(number: int) -> list[Array] | None:
            proved, *results = self._build(np.int32(number), *args)
            return results if np.asarray(proved).all() else None

        running = {number: submit(self._workers(), _with_settings(one), number) for number in numbers}
        try:
            return {number: future.result() for number, future in running.items()}
        finally:
            for future in running.values():
                future.cancel()


class _Tiles:
    """What one mark stands for. Its fallback is traced when it is first needed."""

    def __init__(self, mark: JaxprEqn, runs: int) -> None:
        self._count, shapes = mark.params["count"], _shapes(each.aval for each in mark.invars)
        self._fast = _Tile(mark.params["fast"], shapes, runs * self._count)
        self._exact = functools.cache(functools.partial(_Tile, mark.params["exact"], shapes, runs * self._count))

    def __call__(self, *args: Tree) -> list[Array]:
        args = tuple(each if isinstance(each, Array) else jax.device_put(each) for each in args)  # one copy for all
        results = self._fast.run(range(self._count), args)
        if failed := [number for number, result in results.items() if result is None]:
            results |= self._exact().run(failed, args)
        return [leaf for result in results.values() for leaf in result or ()]


def _build(function: Callable[..., Tree], shapes: Sequence[Tree], runs: int) -> Build:
    build = Build(function, shapes, effort_for(function, shapes, runs).for_runs(runs))
    build.start_compiling()
    return build


def _variables(atoms: Iterable[object]) -> list[Var]:
    return [atom for atom in atoms if isinstance(atom, Var)]


def _slice(jaxpr: Jaxpr, known: set[Var], wanted: Sequence[Tree], with_effects: bool) -> Jaxpr:
    """Return the part of a program that leads from known values to the wanted ones."""
    needed, equations = dict.fromkeys(_variables(wanted)), []
    for equation in reversed(jaxpr.eqns):
        if (with_effects and equation.effects) or any(
            each in needed and each not in known for each in equation.outvars
        ):
            equations.append(equation)
            needed |= dict.fromkeys(_variables(equation.invars))
    inputs = [each for each in needed if each in known]
    return jaxpr.replace(constvars=[], invars=inputs, outvars=list(wanted), eqns=equations[::-1])


def has_marks(jaxpr: Jaxpr) -> bool:
    return any(equation.primitive is _mark for equation in jaxpr.eqns)


class Stages:
    """A program with marks, as a `Build` of what leads up to each, its tiles, and a last build of the rest."""

    def __init__(self, traced: jax.stages.Traced, runs: int) -> None:
        jaxpr, self._results = traced.jaxpr.jaxpr, traced.out_info
        self._constants = dict(zip(jaxpr.constvars, traced.jaxpr.consts, strict=True))
        self._inputs, self._outputs = jaxpr.invars, jaxpr.outvars
        self._stages: list[tuple[Callable[..., Tree], Sequence[Tree], Sequence[Var]]] = []
        known = {*jaxpr.constvars, *jaxpr.invars}

        def lead_up_to(atoms: Sequence[Tree], with_effects: bool = False) -> None:
            wanted = [each for each in dict.fromkeys(_variables(atoms)) if each not in known]
            part = _slice(jaxpr, known, wanted, with_effects)
            if part.eqns:
                function = functools.partial(jax.core.eval_jaxpr, part, ())
                self._stages.append(
                    (_build(function, [_shape(v.aval) for v in part.invars], runs), part.invars, wanted)
                )
            known.update(wanted)

        for mark in (equation for equation in jaxpr.eqns if equation.primitive is _mark):
            lead_up_to(mark.invars)
            self._stages.append((_Tiles(mark, runs), mark.invars, mark.outvars))
            known.update(mark.outvars)
        lead_up_to(jaxpr.outvars, with_effects=True)

    def start_compiling(self) -> Tree:
        """As `Build.start_compiling`. The stages are compiling already."""
        return stand_ins(self._results)

    def __call__(self, *args: Tree) -> Tree:
        values = self._constants | dict(zip(self._inputs, args, strict=True))

        def read(atoms: Sequence[Tree]) -> list[Tree]:
            return [values[atom] if isinstance(atom, Var) else np.asarray(atom.val, atom.aval.dtype) for atom in atoms]

        for stage, inputs, outputs in self._stages:
            values.update(zip(outputs, stage(*read(inputs)), strict=True))
        results = [each if isinstance(each, Array) else jax.device_put(each) for each in read(self._outputs)]
        return jax.tree.unflatten(jax.tree.structure(self._results), results)
