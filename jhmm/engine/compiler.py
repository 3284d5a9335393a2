"""All that is said to the compiler, which is asked for no more effort than a program's work repays."""

import contextlib
import functools
import gc
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.tree_util import PyTreeDef

from jhmm import control
from jhmm.engine import layout
from jhmm.struct import Tree

R = TypeVar("R")
Options = dict[str, object]

BREAK_EVEN = 400_000  # numbers for each equation, over all runs, at which optimising saves the time that it takes
LARGE = 9_000_000  # the same for the newer code generator, which takes twice as long again
FIRST_UNTESTED = (0, 13)  # of the versions of JAX; from there on no loop is native
EXPECTED_RUNS = 300  # of a program that does not say

WIDEST: Options = {"xla_cpu_prefer_vector_width": 512}  # where the processor has them
ONE_THREAD: Options = {"xla_disable_hlo_passes": "cpu-parallel-task-assigner"}  # for kernels too short to share

_SIMPLE = {  # the operations that a native loop may hold
    *("abs", "add", "add_any", "div", "exp", "log", "max", "min", "mul", "neg", "sub"),
    *("and", "eq", "ge", "gt", "le", "lt", "ne", "not", "or", "select_n"),
    *("broadcast_in_dim", "convert_element_type", "iota", "reshape", "squeeze", "transpose"),
    *("dynamic_slice", "dynamic_update_slice", "gather", "slice", "pad", "unstack", "split", "rev"),
    *("custom_jvp_call", "jit", "scan", "stop_gradient", "xla_metadata_value", "reduce", "optimization_barrier"),
}
_REDUCTIONS = {"reduce_max", "reduce_min", "reduce_sum"}
_LIBRARY = {"eig", "eigh", "ffi_call", "fft", "geqrf", "householder_product", "lu", "qr", "schur", "svd"}
_LIBRARY |= {"debug_callback", "io_callback", "pure_callback"}
_REDUCES = "jhmm_reduces"


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """Tracing makes many objects and few cycles, so looking for those would take a quarter of its time in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _is_own(structure: PyTreeDef) -> bool:
    """Return whether a pytree holds no class from elsewhere, such as a user's family or an optimiser's state."""
    node = structure.node_data()
    is_known = node is None or node[0].__module__.partition(".")[0] in ("jhmm", "jax", "builtins")
    return is_known and all(map(_is_own, structure.children()))


@contextlib.contextmanager
def quick_tracing(args: Tree) -> Iterator[None]:
    """Trace a function of these arguments in less time. Foreign code may hold loops, so it is not traced flat."""
    with _collector_paused(), control.flat_tracing(_is_own(jax.tree.structure(args))):
        yield


def _holds_only(operations: set[str], jaxpr: Jaxpr) -> bool:
    return all(
        equation.primitive.name in operations
        and all(_holds_only(operations, inner) for inner in jaxprs_in_params(equation.params))
        for equation in jaxpr.eqns
    )


def may_wait_for_threads(jaxpr: Jaxpr) -> bool:
    """Return whether code calls a library that may hand work to XLA's threads, and wait for it."""

    def waits(equation: JaxprEqn) -> bool:
        if equation.primitive.name in ("cholesky", "triangular_solve"):  # which keep a small batch on one thread
            shapes = [getattr(each.aval, "shape", ()) for each in equation.invars]
            return math.prod(shapes[0]) * max(shapes[-1][-2:]) > 100_000
        return equation.primitive.name in _LIBRARY or any(map(may_wait_for_threads, jaxprs_in_params(equation.params)))

    return any(map(waits, jaxpr.eqns))


def apart(function: Callable[..., R]) -> Callable[..., R]:
    """Have a CPU fuse nothing across the edge of a function, which may hold anything."""
    inner = control.subroutine(function)
    return lambda *args: set_xla_metadata(inner(*args), inlineable="false") if layout.on_cpu() else function(*args)


def native(function: Callable[..., R], with_reductions: bool = False) -> Callable[..., R]:
    """Have a CPU run a whole loop as one function, not as a kernel for each operation of each step, where it can.

    XLA does not document these attributes, and fails on a scatter, a sort or a call to a library inside. It may hand
    any reduction to a library, so those are only for the engine's own programs, where `effort_for` then forbids that.
    The result must not be differentiated, which would bring reductions in.
    """
    allowed = _SIMPLE | (_REDUCTIONS if with_reductions else set())
    attributes = {"xla_cpu_small_call": "true", "inlineable": "false"} | ({_REDUCES: "true"} if with_reductions else {})

    def call(*args: Tree) -> R:
        traced, results = jax.make_jaxpr(function, return_shape=True)(*args)

        def run(*values: Array) -> list[Array]:
            count = len(traced.consts)
            return jax.core.eval_jaxpr(traced.jaxpr, values[:count], *values[count:])

        def with_spare(*values: Array) -> tuple[list[Array], Array]:
            """XLA aborts on an argument that is unused, and on a last operation that it would split between threads.

            A spare result that reads every argument rules out both.
            """
            firsts = (lax.slice(each, [0] * each.ndim, [1] * each.ndim).reshape(()) for each in values)
            return run(*values), sum((each.astype(np.float32) for each in firsts), jnp.zeros((), np.float32))

        values = [*traced.consts, *jax.tree.leaves(args)]
        if jax.__version_info__ < FIRST_UNTESTED and all(map(np.size, values)) and _holds_only(allowed, traced.jaxpr):
            both = set_xla_metadata(control.subroutine(with_spare)(*values), **attributes)
            leaves = lax.optimization_barrier(both)[0]  # which keeps the spare result from being dropped
        else:
            leaves = run(*values)
        return jax.tree.unflatten(jax.tree.structure(results), leaves)

    return call


def native_reductions_are_fast() -> bool:
    """Return whether `lax.reduce` of several arrays gets vector instructions in a native function."""
    return jax.__version_info__ < (0, 11)


def _size(jaxpr: Jaxpr) -> tuple[int, int, set[str]]:
    """Return a program's equations, the numbers that one run computes, and the attributes that it gives XLA."""
    equations, numbers, attributes = 0, 0, set[str]()
    for equation in jaxpr.eqns:
        inner = list(map(_size, jaxprs_in_params(equation.params)))
        written = equation.invars[1:2] if equation.primitive.name == "dynamic_update_slice" else equation.outvars
        own = sum(math.prod(getattr(each.aval, "shape", ())) for each in written)
        trips = equation.params["length"] if equation.primitive.name == "scan" else 1
        equations += sum(each[0] for each in inner) or 1
        is_skipped = equation.primitive.name == "cond" and control.SELDOM in str(equation.source_info.name_stack)
        numbers += own if is_skipped else trips * sum(each[1] for each in inner) or own
        attributes.update(dict(equation.params.get("xla_metadata_kvs", ())), *(each[2] for each in inner))
    return equations, numbers, attributes


class Effort(NamedTuple):
    """Two ways to compile a program. The quick one takes about a third of the time, and runs five times as slowly."""

    quick: Options
    optimised: Options
    break_even: int  # the runs after which optimising has paid

    def for_runs(self, runs: int) -> Options:
        return self.quick if runs <= self.break_even else self.optimised


def effort_for(function: Callable[..., Tree], args: Sequence[Tree], runs: int = EXPECTED_RUNS) -> Effort:
    """Trace a function, and choose the compiler's options from the size of its work."""
    if jax.default_backend() != "cpu":
        return Effort({}, {}, 0)
    equations, numbers, attributes = _size(jax.jit(function).trace(*args).jaxpr.jaxpr)
    work = max(numbers // max(equations, 1), 1)
    small: Options = {"xla_cpu_experimental_ynn_fusion_type": ""}
    if jax.__version_info__ < (0, 11):
        small["xla_cpu_use_fusion_emitters"] = False
    quick = small | {"xla_backend_optimization_level": 0, "xla_cpu_parallel_codegen_split_count": 1}
    large = WIDEST | (ONE_THREAD if "xla_cpu_small_call" in attributes else {})
    return Effort(quick, small if runs * work < LARGE or _REDUCES in attributes else large, BREAK_EVEN // work)


@functools.cache
def _compiling_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="jhmm-compiler")


def submit(threads: ThreadPoolExecutor, function: Callable[..., R], *args: Tree) -> Future[R]:
    """Start a function on one of some threads. Python closes those when the main thread ends, and it then runs here."""
    try:
        return threads.submit(function, *args)
    except RuntimeError:
        done = Future[R]()
        done.set_result(function(*args))
        return done


class Build:
    """A function with the compiler's options for it. Dropping it frees the compiled code."""

    def __init__(
        self, function: Callable[..., Tree], args: Sequence[Tree], options: Options, donated: Sequence[int] = ()
    ) -> None:
        self._jitted = jax.jit(function, donate_argnums=donated, compiler_options=options)
        with _collector_paused():
            self._lowered: jax.stages.Lowered | None = self._jitted.trace(*args).lower()
        self._results = self._lowered.out_info
        self._compiling: Future[object] | None = None

    def start_compiling(self) -> Tree:
        """Compile on another thread, and meanwhile return zeros in the shape of the results."""
        if self._lowered is not None and self._compiling is None:
            self._compiling = submit(_compiling_threads(), self._lowered.compile)
        return stand_ins(self._results)

    def __call__(self, *args: Tree) -> Tree:
        if (compiling := self._compiling) is not None:
            compiling.result()  # `jit` then finds the code in JAX's own cache
        results = self._jitted(*args)
        self._lowered = self._compiling = None
        return results


def stand_ins(results: Tree) -> Tree:
    """Return zeros of these shapes, which take no memory."""

    def zeros(result: jax.ShapeDtypeStruct) -> Array | np.ndarray:
        if jnp.issubdtype(result.dtype, jax.dtypes.prng_key):  # which NumPy cannot hold
            return jnp.zeros(result.shape, result.dtype)
        return np.broadcast_to(np.zeros((), result.dtype), result.shape)

    return jax.tree.map(zeros, results)
