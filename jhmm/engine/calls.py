"""Call functions as compiled programs, of which a bounded number are kept."""

import contextvars
import functools
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

import jax
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

from jhmm import control
from jhmm.engine.compiler import EXPECTED_RUNS, Build, effort_for
from jhmm.engine.program import is_outermost, own_program, with_proof
from jhmm.engine.threads import Stages, has_marks, on_mesh
from jhmm.engine.transforms import ignoring_padding, isolated
from jhmm.numerics import float_dtype
from jhmm.struct import Tree

R = TypeVar("R")

MOST_PROGRAMS = 128  # kept at a time; each holds memory maps, of which Linux allows about 65,000

rehearsing = contextvars.ContextVar("rehearsing", default=False)


def rehearse(function: Callable[..., object], *args: Tree) -> None:
    """Start compiling all the programs that `function(*args)` runs, so that they compile while the next is traced.

    Nothing runs: each program gives zeros, so the function must have no effects, and must not depend on values.
    """
    if is_outermost():
        token = rehearsing.set(True)
        try:
            function(*args)
        finally:
            rehearsing.reset(token)


def shapes_of(leaves: list[Tree]) -> tuple[Hashable, ...]:
    """Return what tells one program from another, beside the structure of its arguments."""
    return tuple([getattr(leaf, "shape", None) for leaf in leaves])


@functools.lru_cache(MOST_PROGRAMS)
def kept(make: Callable[..., R], *key: Hashable) -> R:
    """Return `make(*key)`, which holds compiled code. Only the most recently used are kept."""
    return make(*key)


class _Function(NamedTuple):
    function: Callable[..., Tree]
    runs: int
    consumes: bool


class _Call:
    """One function for one structure and set of shapes. `optimistic` is None inside a transform."""

    def __init__(
        self, spec: _Function, fixed: Tree, structure: PyTreeDef, shapes: Hashable, optimistic: bool | None
    ) -> None:
        function = functools.partial(spec.function, **dict(fixed))

        def flat(*leaves: Tree) -> tuple[Tree, Array | None]:
            if optimistic is None:
                return isolated(function, jax.tree.unflatten(structure, leaves)), None
            return isolated(with_proof(function, optimistic), jax.tree.unflatten(structure, leaves))

        flat.__name__ = spec.function.__name__
        self._flat, self._runs = flat, spec.runs
        self._donated = range(structure.children()[0].num_leaves if spec.consumes else 0)
        self._builds, self._stages = dict[bool, Build](), dict[Hashable, Stages]()
        self.inside_transform = control.subroutine(flat)

    def build(self, leaves: list[Tree]) -> Build | Stages:
        """A build notices other types by itself, but stages do not. On a mesh there are no stages."""
        is_on_mesh = on_mesh([getattr(leaf, "sharding", None) for leaf in leaves])
        if is_on_mesh in self._builds:
            return self._builds[is_on_mesh]
        types = (float_dtype(), is_on_mesh, *map(jax.typeof, leaves))
        if types not in self._stages:
            traced = jax.jit(self._flat).trace(*leaves)
            if not has_marks(traced.jaxpr.jaxpr):
                options = effort_for(self._flat, leaves, self._runs).for_runs(self._runs)
                return self._builds.setdefault(is_on_mesh, Build(self._flat, leaves, options, self._donated))
            self._stages[types] = Stages(traced, self._runs)
        return self._stages[types]


def compiled(function: Callable[..., R], runs: int = EXPECTED_RUNS, consumes: bool = False) -> Callable[..., R]:
    """Compile a function, as `jax.jit` does, in the working precision. Keyword arguments are static.

    Args:
        runs: How often the program is expected to run, which decides whether optimising it pays.
        consumes: Let it overwrite its first argument. It cannot then be run again, so it may hold no proof.
    """
    spec = _Function(function, runs, consumes)

    @functools.wraps(function)
    def call(*args: Tree, **fixed: Hashable) -> R:
        if own_program() is not None:
            return function(*args, **fixed)
        leaves, structure = jax.tree.flatten(args)
        key = (_Call, spec, tuple(fixed.items()), structure, shapes_of(leaves))
        with ignoring_padding():
            if not is_outermost():
                return kept(*key, None).inside_transform(*leaves)[0]
            build = kept(*key, True).build(leaves)
            if rehearsing.get():
                return build.start_compiling()[0]
            result, proved = build(*leaves)
            if proved is None or np.asarray(proved):
                return result
            return kept(*key, False).build(leaves)(*leaves)[0]

    return call
