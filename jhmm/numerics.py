"""Array arithmetic that stays right, derivatives included, at zero and at minus infinity."""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Tree = TypeVar("Tree")


def float_dtype() -> np.dtype:
    """Return float32, or float64 where JAX's settings enable it."""
    return jax.dtypes.canonicalize_dtype(float)


def limits() -> Any:
    """Return the `finfo` of the working precision."""
    return np.finfo(float_dtype())


def in_working_precision(tree: Tree) -> Tree:
    """Cast the floating leaves of something that was built under another precision setting."""

    def cast(leaf: Any) -> Any:
        return jnp.asarray(leaf, float_dtype()) if jnp.issubdtype(jnp.result_type(leaf), jnp.floating) else leaf

    return jax.tree.map(cast, tree)


def is_traced(*trees: Any) -> bool:
    """Return whether any leaf is hidden by a JAX transform."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def namespace(*trees: Any) -> Any:
    """Return NumPy for concrete values, where it compiles nothing, and jax.numpy for traced ones."""
    return jnp if is_traced(*trees) else np


def to_device(values: Any) -> Array:
    """Return a JAX array. Concrete values stay concrete inside `jit`, and so can still be checked."""
    with jax.ensure_compile_time_eval():
        return values if is_traced(values) else jax.device_put(values)


def einsum(subscripts: str, *operands: Array) -> Array:
    """Contract at full precision, which GPUs and TPUs do not do unasked."""
    return jnp.einsum(subscripts, *operands, precision=lax.Precision.HIGHEST)


@jax.custom_jvp
def _reciprocal(x: Array) -> Array:
    return 1 / x


@jax.custom_jvp
def _log(x: Array) -> Array:
    return jnp.log(x)


# JAX's own second derivative forms 1 / x**2 first. Below 1e-19 that is infinite, and a zero tangent makes it NaN.
_reciprocal.defjvps(lambda tangent, reciprocal, x: -(tangent * reciprocal) * reciprocal)
_log.defjvps(lambda tangent, _, x: tangent * _reciprocal(x))


def safe_log(x: Array) -> Array:
    """Return log(x), with a derivative of zero where x is zero or subnormal, as 1 / x would overflow there.

    A CPU's arithmetic takes a subnormal number for zero, so its logarithm is read from its bits.
    """
    x = jnp.asarray(x, jnp.result_type(x, float))
    info = np.finfo(x.dtype)
    bits = lax.bitcast_convert_type(lax.stop_gradient(x), np.dtype(f"int{info.bits}"))
    small, units = abs(x) < info.tiny, bits & ((1 << info.nmant) - 1)  # of the smallest subnormal number
    log_unit = jnp.where(units == 0, -jnp.inf, math.log(info.smallest_subnormal))
    return _log(jnp.where(small, jnp.maximum(units, 1).astype(x.dtype), x)) + jnp.where(small, log_unit, 0.0)


def nan_unless(ok: Array, values: Array) -> Array:
    """Return NaN, with derivatives that show it, where `ok` is false. Elsewhere even a subnormal value is kept."""
    return jnp.where(ok, values, values + jnp.nan)


def safe_sqrt(x: Array) -> Array:
    """Return sqrt(x), with a derivative of zero where x is zero."""
    zero = x == 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, x)))


def safe_divide(numerator: Array, denominator: Array) -> Array:
    """Divide, for a numerator that is zero wherever the denominator is: 0 / 0 gives 0."""
    return numerator / jnp.where(denominator == 0, 1, denominator)


def finite_max(values: Array, axis: int | tuple[int, ...] | None = None) -> Array:
    """Return the maximum to subtract before `exp`, with its axis kept: constant, and 0 in place of -inf."""
    top = jnp.max(lax.stop_gradient(values), axis, keepdims=True)
    return jnp.where(top == -jnp.inf, 0, top)


def logsumexp(values: Array, axis: int = 0) -> Array:
    """Return log(sum(exp(values))), with finite derivatives even where every value is -inf."""
    shift = finite_max(values, axis)
    total = jnp.exp(values - shift).sum(axis)  # 0, or at least 1
    return jnp.where(total == 0, -jnp.inf, _log(jnp.where(total == 0, 1, total))) + shift.squeeze(axis)


def snapped(log_totals: Array) -> Array:
    """Return 0 for what is 0 but for the rounding of a row's sum, as at a step with nothing observed."""
    return log_totals - lax.stop_gradient(jnp.where(abs(log_totals) < 4 * limits().eps, log_totals, 0))


def add_compensated(total: Array, error: Array, value: Array) -> tuple[Array, Array]:
    """Take one step of Kahan summation, whose rounding does not grow with the number of terms."""
    corrected = value - error
    new_total = total + corrected
    new_error = lax.stop_gradient((new_total - total) - corrected)
    return new_total, jnp.where(jnp.isfinite(new_error), new_error, 0)


def with_derivatives_of(plain: Callable[..., Tree], fast: Callable[..., Tree]) -> Callable[..., Tree]:
    """Return `fast`, to be differentiated as `plain`, which gives the same values."""
    function = jax.custom_jvp(fast)
    function.defjvp(lambda primals, tangents: jax.jvp(plain, primals, tangents))
    return function


def materialized(tree: Tree) -> Tree:
    """Have a CPU store these arrays, not recompute them inside every loop that reads them.

    JAX 0.10 drops an optimization barrier before it fuses, but it never fuses across a branch.
    """

    def branch(tree: Tree) -> Tree:
        return lax.cond(lax.optimization_barrier(True), lambda: tree, lambda: jax.tree.map(jnp.zeros_like, tree))

    return lax.platform_dependent(tree, cpu=branch, default=lambda tree: tree)


@jax.custom_batching.custom_vmap
def any_mapped(flag: Array) -> Array:
    """Return whether a flag is set in any member of the enclosing `vmap`s.

    `lax.cond` on a mapped flag runs both branches. On this one it stays a branch, so use it where the
    true branch is right for every member and only slower.
    """
    return flag


any_mapped.def_vmap(lambda axis_size, batched, flags: (any_mapped(flags.any()), False))


def sum_where(marked: Array, rows: Array) -> Array:
    """Return the sum of the marked rows, [n, K] -> [K]. It costs nothing where there are none."""
    columns = rows.T  # as they lie in memory; a branch would be handed a transposed copy
    return lax.cond(
        any_mapped(marked.any()), lambda: einsum("kn,n->k", columns, 1.0 * marked), lambda: jnp.zeros(len(columns))
    )
