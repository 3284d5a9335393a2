"""Array arithmetic that stays right, derivatives included, at zero and at minus infinity."""

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import default_registry

from jhmm import control

Tree = TypeVar("Tree")
Values = TypeVar("Values", Array, np.ndarray)

Mask = Array | np.ndarray

MOST_ON_ONE_THREAD = 190_000  # operations; jaxlib shares a batch out from 200,000 on

USE_FLOAT64 = "enable float64 with jax.config.update('jax_enable_x64', True)"
_FLOAT32, _FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)


def float_dtype() -> np.dtype:
    """Return float32, or float64 where JAX's settings enable it."""
    return _FLOAT64 if jax.config.jax_enable_x64 else _FLOAT32  # type: ignore[attr-defined]


def limits() -> Any:
    """Return the `finfo` of the working precision."""
    return np.finfo(float_dtype())


@functools.cache
def _is_tracer(kind: type) -> bool:
    return issubclass(kind, jax.core.Tracer)


def is_traced(*trees: Any) -> bool:
    """Return whether any leaf is hidden by a JAX transform."""
    return any(map(_is_tracer, map(type, default_registry.flatten(trees)[0])))


def namespace(*trees: Any) -> Any:
    """Return NumPy for concrete values, where it compiles nothing, and jax.numpy for traced ones."""
    return jnp if is_traced(*trees) else np


def replicated(values: Array) -> Array:
    """Return an array whole on each device, if its type says that it is spread over some, as a gather would refuse."""
    sharding = jax.typeof(values).sharding
    return jax.reshard(values, sharding.update(spec=jax.P())) if any(sharding.spec) else values


def to_device(values: Any) -> Array:
    """Return a JAX array. Concrete values stay concrete inside `jit`, and so can still be checked."""
    with jax.ensure_compile_time_eval():
        return values if is_traced(values) else jax.device_put(values)


def ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Return the numbers of each range from a start on, one range after another."""
    return np.repeat(starts - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def positions_in(lengths: np.ndarray) -> np.ndarray:
    """Return 0 to length - 1 for each length, one range after another."""
    return ranges(np.zeros_like(lengths), lengths)


def einsum(subscripts: str, *operands: Array) -> Array:
    """Contract at full precision, which GPUs and TPUs do not do unasked."""
    return jnp.einsum(subscripts, *operands, precision=lax.Precision.HIGHEST)


@jax.custom_jvp
def reciprocal(x: Array) -> Array:
    return 1 / x


@jax.custom_jvp
def _log(x: Array) -> Array:
    return jnp.log(x)


# JAX's own second derivative forms 1 / x**2 first. Below 1e-19 that is infinite, and a zero tangent makes it NaN.
reciprocal.defjvps(lambda tangent, result, x: -(tangent * result) * result)
_log.defjvps(lambda tangent, _, x: tangent * reciprocal(x))


@jax.custom_jvp
def _safe_log(x: Array) -> Array:
    """A CPU's arithmetic takes a subnormal number for zero, so its logarithm is read from its bits."""
    info = np.finfo(x.dtype)
    units = lax.bitcast_convert_type(x, np.dtype(f"int{info.bits}")) & ((1 << info.nmant) - 1)  # of the smallest one
    small = abs(x) < info.tiny
    logs = lax.log(lax.select(small, units.astype(x.dtype), x))
    # JAX may drop the rule below when it lifts work out of a loop, so second derivatives must be safe here too.
    return lax.select(small, lax.stop_gradient(logs) + math.log(info.smallest_subnormal), logs)


@_safe_log.defjvp
def _safe_log_slope(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    (x,), (tangent,) = primals, tangents
    small = abs(x) < np.finfo(x.dtype).tiny
    return _safe_log(x), jnp.where(small, 0, tangent) * reciprocal(jnp.where(small, 1, x))


def safe_log(x: Array) -> Array:
    """Return log(x), with a derivative of zero where x is zero or subnormal, as 1 / x would overflow there."""
    return _safe_log(jnp.asarray(x, jnp.result_type(x, float)))


def nan_unless(ok: Array, values: Array) -> Array:
    """Return NaN, with derivatives that show it, where `ok` is false. Elsewhere even a subnormal value is kept."""
    return jnp.where(ok, values, values + jnp.nan)


def carrying_nan(values: Values, source: Values) -> Values:
    """Return `values`, or NaN where `source` is not finite, so that a flaw in that still shows."""
    return values + 0 * source


def diagonal(matrices: Array) -> Array:
    """Return the diagonals of [..., D, D], as a slice, which is far less to compile than `jnp.diagonal`."""
    size = matrices.shape[-1]
    return lax.slice_in_dim(matrices.reshape(*matrices.shape[:-2], size * size), 0, None, size + 1, -1)


def _on_one_thread(function: Callable[[Array], Tree], cost: int) -> Callable[[Array], Tree]:
    """Return a LAPACK function of matrices [..., D, D], at `cost` D**3 operations each, that takes a few at a time.

    jaxlib hands a larger batch to XLA's threads and waits. Where each thread waits so, the program hangs.
    """

    @jax.custom_batching.custom_vmap
    def in_turns(matrices: Array) -> Tree:
        *batch, size, _ = matrices.shape
        most = max(1, MOST_ON_ONE_THREAD // (cost * max(size, 1) ** 3))
        if math.prod(batch) <= most or jax.default_backend() != "cpu":
            return function(matrices)
        results = control.map_rows(function, matrices.reshape(-1, size, size), most)
        return jax.tree.map(lambda values: values.reshape(*batch, *values.shape[1:]), results)

    @in_turns.def_vmap
    def mapped(axis_size: int, batched: list[bool], matrices: Array) -> tuple[Tree, Tree]:
        results = in_turns(matrices)
        return results, jax.tree.map(lambda _: batched[0], results)

    return lambda matrices: with_derivatives_of(function, in_turns)(matrices)


def _invert_lower(factors: Array) -> Array:
    identity = jnp.broadcast_to(jnp.eye(factors.shape[-1], dtype=factors.dtype), factors.shape)
    return lax.linalg.triangular_solve(factors, identity, left_side=True, lower=True)


_eigh = _on_one_thread(lambda matrices: tuple(jnp.linalg.eigh(matrices)), 20)
_cholesky, _inverse_of_lower = _on_one_thread(jnp.linalg.cholesky, 1), _on_one_thread(_invert_lower, 1)


def eigh(matrices: Array) -> tuple[Array, Array]:
    """As `jnp.linalg.eigh`, but a matrix of one number, which is common, calls no library."""
    return (matrices[..., 0], jnp.ones_like(matrices)) if matrices.shape[-1] == 1 else _eigh(matrices)


def inverse_of_lower(factors: Array) -> Array:
    """Invert lower triangular matrices, [..., D, D]."""
    return 1 / factors if factors.shape[-1] == 1 else _inverse_of_lower(factors)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def pseudo_inverse(matrices: Array, least: float) -> Array:
    """Invert symmetric matrices on their eigenvalues above `least`. Equal eigenvalues do its derivative no harm."""
    values, vectors = eigh(matrices)
    inverses = jnp.where(values > least, safe_divide(jnp.ones(()), values), 0)
    return einsum("...iv,...jv->...ij", vectors * inverses[..., None, :], vectors)


@pseudo_inverse.defjvp
def _pseudo_inverse_slope(least: float, primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    """Golub and Pereyra's derivative, whose second term is the turning of the null space."""
    (matrices,), inverse = primals, pseudo_inverse(*primals, least)
    change = einsum("...ij,...jk->...ik", inverse, *tangents)
    in_null_space = change - einsum("...ij,...jk,...kl->...il", change, matrices, inverse)
    turning = einsum("...ij,...jk->...ik", inverse, in_null_space)
    return inverse, turning + turning.mT - einsum("...ij,...jk->...ik", change, inverse)


def cholesky(matrices: Array) -> Array:
    """As `jnp.linalg.cholesky`, but a matrix of one number calls no library."""
    if matrices.shape[-1] == 1:
        return jnp.sqrt(jnp.where(matrices == 0, jnp.nan, matrices))
    return _cholesky(matrices)


def at_largest(values: Array, weights: Array, axis: int) -> Array:
    """Return the value at the first largest weight along an axis, which is kept. The two broadcast together."""
    places = lax.broadcasted_iota(np.int32, weights.shape, axis)
    chosen = places == lax.expand_dims(lax.argmax(weights, axis, np.int32), [axis])
    return jnp.where(chosen, values, 0).sum(axis, keepdims=True)


def safe_sqrt(x: Array) -> Array:
    """Return sqrt(x), with a derivative of zero where x is zero."""
    zero = x == 0
    return jnp.where(zero, 0, jnp.sqrt(jnp.where(zero, 1, x)))


def safe_divide(numerator: Array, denominator: Array) -> Array:
    """Divide, for a numerator that is zero wherever the denominator is: 0 / 0 gives 0."""
    return numerator / jnp.where(denominator == 0, 1, denominator)


@jax.custom_jvp
def safe_ratio(numerator: Array, denominator: Array) -> Array:
    """As `safe_divide`, with derivatives that stay in range wherever the ratio does."""
    return safe_divide(numerator, denominator)


safe_ratio.defjvp(lambda x, change: (ratio := safe_ratio(*x), safe_ratio(change[0] - ratio * change[1], x[1])))


def finite_max(values: Array, axis: int | tuple[int, ...] | None = None) -> Array:
    """Return the maximum to subtract before `exp`, with its axis kept: constant, and 0 in place of -inf."""
    top = jnp.max(lax.stop_gradient(values), axis, keepdims=True)
    return jnp.where(top == -jnp.inf, 0, top)


def _log_of_total(total: Array) -> Array:
    """Return the logarithm of what is 0, or at least 1."""
    return jnp.where(total == 0, -jnp.inf, _log(jnp.where(total == 0, 1, total)))


def logsumexp(values: Array, axis: int = 0) -> Array:
    """Return log(sum(exp(values))), with finite derivatives even where every value is -inf."""
    shift = finite_max(values, axis)
    return _log_of_total(jnp.exp(values - shift).sum(axis)) + shift.squeeze(axis)


def logaddexp(*terms: Array) -> Array:
    """As `logsumexp`, over a few arrays, which a CPU adds in one loop."""
    top = lax.stop_gradient(functools.reduce(jnp.maximum, terms))
    shift = jnp.where(top == -jnp.inf, 0, top)
    return _log_of_total(functools.reduce(jnp.add, (jnp.exp(term - shift) for term in terms))) + shift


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
        return control.cond(lax.optimization_barrier(True), lambda: tree, lambda: jax.tree.map(jnp.zeros_like, tree))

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
    return control.cond(
        any_mapped(marked.any()), lambda: (columns * marked[None]).sum(1), lambda: jnp.zeros(len(columns))
    )
