"""The matrix exponential of a generator Q, by uniformisation and squaring.

    exp(Q h) = exp(-c h) sum_m (c h)^m / m! R^m        for R = I + Q / c, where c is the fastest rate of leaving
    exp(Q t) = exp(Q h)^(2^s)                          for h = t / 2^s

No term is negative, so nothing cancels, and the smallest entry is as accurate as the largest. With no eigenvectors,
all derivatives are finite. Matrices are [K, K, n], for n intervals side by side, or [K, K, 1] where all share one.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm import control
from jhmm.chain.semirings import LINEAR, LOG, Semiring
from jhmm.numerics import any_mapped, einsum, limits, logsumexp, safe_log, with_derivatives_of

ROUNDS, TURNS = 10, 4  # of squaring, which together cover 2e11 of the shortest mean stay
MOST_WRITTEN_OUT = 8  # states
SHARED_REACH, OWN_REACH = 8.0, 0.25  # the largest c h. A term costs a product of matrices, unless all share R


class Generator(NamedTuple):
    """Q, as the `rates` off its diagonal, [K, K, n or 1], and the rates of `leaving` each state, [K, n or 1]."""

    rates: Array
    leaving: Array | None = None  # the rates' sums, where they are to have derivatives of their own

    def outflows(self) -> Array:
        """Return the rates of leaving."""
        return self.rates.sum(1) if self.leaving is None else self.leaving

    def with_diagonal(self, values: Array) -> Array:
        """Return the rates with `values`, [K, n or 1], on their diagonal."""
        return jnp.where(np.eye(len(values), dtype=bool)[..., None], values[:, None], self.rates)

    def normalized(self, semiring: Semiring, matrices: Array, totals: Array) -> Array:
        """Divide rows by their sums. Without that in one factor, the rounding of those doubles with each squaring."""
        return semiring.divide(matrices, (totals if self.leaving is None else lax.stop_gradient(totals))[:, None])


def product(semiring: Semiring, left: Array, right: Array) -> Array:
    """Return the products of matrices [I, K, n] and [K, J, n]. A CPU fuses terms that are written out into one loop."""
    columns, rows = left.swapaxes(0, 1)[:, :, None], right[:, None]
    if len(right) > MOST_WRITTEN_OUT:
        return semiring.sum(semiring.times(columns, rows))
    return semiring.add(*map(semiring.times, jnp.unstack(columns), jnp.unstack(rows)))


def reachable(edges: Array) -> Array:
    """Return which states each state can get to, itself included, from the single moves that are possible, [K, K]."""
    reaches = edges | np.eye(len(edges), dtype=bool)
    for _ in range(max(len(edges) - 2, 0).bit_length()):
        reaches = einsum("ij,jk->ik", *2 * [reaches.astype(float)]) > 0
    return reaches


def _num_terms(num_states: int, reach: float) -> int:
    """An entry may need K - 1 jumps. The series goes on from there until Poisson weights fall below rounding."""
    weights = ((m, math.exp(-reach) * reach**m / math.factorial(m)) for m in itertools.count(math.ceil(reach)))
    return num_states - 1 + next(m for m, weight in weights if weight < limits().eps)


def _polynomial(coefficients: Sequence[Array], x: Array) -> Array:
    return functools.reduce(lambda total, coefficient: total * x + coefficient, reversed(coefficients))


def _shared_series(jumps: Array, lengths: Array) -> Array:
    """Return the sum over m of (c h)^m / m! R^m for one R. Each entry is then a polynomial in c h."""
    count, jumps = _num_terms(len(jumps), SHARED_REACH), jumps[..., 0]

    def next_term(term: Array, number: Array) -> tuple[Array, Array]:
        return einsum("ik,kj->ij", term, jumps) * (SHARED_REACH / number), term

    def by_horner(terms: Array, x: Array) -> Array:
        """Four polynomials in x^4 do not wait for each other."""
        coefficients, x = jnp.unstack(terms[..., None]), x[None, None]
        return _polynomial([_polynomial(coefficients[first::4], x**4) for first in range(4)], x)

    def by_product(terms: Array, x: Array) -> Array:
        powers = control.scan(lambda power, _: (power * x, power), jnp.ones_like(x), length=count)[1]
        return einsum("mij,mn->ijn", terms, powers)

    terms = control.scan(next_term, jnp.eye(len(jumps), dtype=jumps.dtype), jnp.arange(1.0, count + 1))[1]
    return with_derivatives_of(by_product, by_horner)(terms, lengths / SHARED_REACH)


def _own_series(jumps: Array, lengths: Array) -> Array:
    """As `_shared_series`, for an R each."""
    identity = jnp.eye(len(jumps), dtype=jumps.dtype)[..., None]

    def add_term(total: Array, number: Array) -> tuple[Array, None]:
        return identity + product(LINEAR, jumps, total) * (lengths / number)[None, None], None

    numbers = jnp.arange(_num_terms(len(jumps), OWN_REACH) - 1.0, 0, -1)
    return control.scan(add_term, jnp.broadcast_to(identity, jumps.shape), numbers)[0]


def _repeated(step: Callable[[Array], Array], count: Array, values: Array) -> Array:
    """Apply a step `count` times. Derivatives in reverse need loops of fixed length, so those skip the spare rounds."""

    def quickly(count: Array, values: Array) -> Array:
        return control.fori_loop(0, count, lambda _, values: step(values), values)

    def turn(values: Array, is_due: Array) -> tuple[Array, None]:
        return jnp.where(is_due, step(values), values), None

    def one_round(values: Array, due: Array) -> tuple[Array, None]:
        return control.seldom(any_mapped(due[0]), lambda: control.scan(turn, values, due)[0], lambda: values), None

    def plainly(count: Array, values: Array) -> Array:
        return control.scan(one_round, values, jnp.arange(ROUNDS * TURNS).reshape(ROUNDS, TURNS) < count)[0]

    return with_derivatives_of(plainly, quickly)(count, values)


def exponential(generator: Generator, elapsed: Array) -> Array:
    """Return exp(Q t), [K, K, n], for the times `elapsed`, [n]. An interval beyond all squarings gives NaN."""
    leaving = generator.outflows()
    series, reach = (_shared_series, SHARED_REACH) if leaving.shape[-1] == 1 else (_own_series, OWN_REACH)
    pace = lax.stop_gradient(jnp.maximum(leaving.max(0), limits().tiny ** 0.25))
    jumps = generator.with_diagonal(pace[None] - leaving) / pace[None, None]
    lengths = pace * elapsed
    lengths = jnp.where(lengths < OWN_REACH * 2.0 ** (ROUNDS * TURNS), lengths, jnp.nan)
    longest = jnp.where(lengths > reach, lax.stop_gradient(lengths), reach).max(initial=reach)
    count = jnp.ceil(jnp.log2(longest / reach)).astype(np.int32)
    lengths /= (1 << count // 2).astype(lengths.dtype) * (1 << (count + 1) // 2).astype(lengths.dtype)  # within int32

    def square(matrices: Array) -> Array:
        totals = LINEAR.add(*jnp.unstack(matrices, axis=1))
        return product(LINEAR, generator.normalized(LINEAR, matrices, totals), matrices)

    return _repeated(square, count, series(jumps, lengths) * jnp.exp(-lengths)[None, None])


def _in_logs(generator: Generator, elapsed: Array) -> Array:
    """Return `log_exponential` by squaring I + Q h, for an h so short that it needs no series, in log space."""
    count = ROUNDS * TURNS + limits().nmant - np.finfo(np.float32).nmant
    step = elapsed * 2.0**-count
    stays = jnp.log1p(-generator.outflows() * step[None])
    moves = generator._replace(rates=safe_log(generator.rates) + safe_log(step)[None, None])

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def square(logs: Array, _: None) -> tuple[Array, None]:
        left = generator.normalized(LOG, logs, logsumexp(logs, 1))
        return logsumexp(left[:, :, None] + logs[None], 1), None

    return control.scan(square, moves.with_diagonal(stays), length=count)[0]


def log_exponential(generator: Generator, elapsed: Array) -> Array:
    """Return the logarithm of each entry of `exponential`, also of those that underflow there."""
    probs = exponential(generator, elapsed)
    possible = reachable((generator.rates > 0).any(-1))[..., None] & (elapsed > 0)[None, None]
    faint = possible & (probs < limits().tiny ** 0.5)  # below which second derivatives overflow
    logs = control.seldom(any_mapped(faint.any()), lambda: _in_logs(generator, elapsed), lambda: jnp.zeros_like(probs))
    return jnp.where(faint, logs, safe_log(jnp.where(faint, 1, probs)))
