"""The time of each step, and the intervals between steps.

A time is held as three short numbers that add up to it exactly. Subtracting part by part then gives the difference
that float64 would, whatever the working precision, so days near 1e5 or seconds since 1970 keep their gaps.
"""

from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jhmm.data.arrays import Columns, Place, to_array, to_float
from jhmm.data.levels import Numbers
from jhmm.numerics import is_traced, limits, namespace
from jhmm.struct import Struct

BITS = 18  # of each part, which leaves float32 room to subtract two of them without rounding


def to_times(times: object, name: str) -> Numbers:
    """Convert times [...] to their parts, [..., 3]. Traced ones have been cast already, and keep the digits left."""
    values = to_array(times, name)
    if is_traced(values):
        low = values % 4096 if values.dtype.kind in "iu" else jnp.zeros_like(values)
        return to_float(jnp.stack([values - low, low, jnp.zeros_like(low)], -1))
    rest, parts = values.astype(float), []
    with np.errstate(over="ignore", invalid="ignore"):  # `check_times` refuses what is not finite
        for _ in range(2):
            fractions, exponents = np.frexp(rest)
            parts.append(np.ldexp(np.round(np.ldexp(fractions, BITS)), exponents - BITS))
            rest = np.where(np.isfinite(rest), rest - parts[-1], 0)
        return np.stack([*parts, rest], -1).astype(np.float32)


def whole(times: Numbers) -> Numbers:
    """Undo `to_times`. Concrete times come back in float64."""
    return times.sum(-1) if is_traced(times) else np.asarray(times, float).sum(-1)


def between(earlier: Numbers, later: Numbers) -> Numbers:
    """Return the time that passes, [...], and NaN unless some does."""
    xp = namespace(earlier, later)
    gaps = xp.asarray(later) - xp.asarray(earlier)
    elapsed = (gaps[..., 0] + gaps[..., 1]) + gaps[..., 2]
    return xp.where((elapsed > 0) & (elapsed <= limits().max), elapsed, np.nan)


def check_times(times: Numbers, starts: np.ndarray, place: Place) -> None:
    """Refuse concrete times [n, 3] that are not finite, or that do not increase from the `starts` [n] on."""
    if is_traced(times):
        return
    if (unknown := ~np.isfinite(times[:, 0])).any():
        row = int(unknown.argmax())
        raise ValueError(
            f"times at {place((row,))} is {whole(times[row])}, but every step needs a finite time; fill it in, or "
            "leave the step out."
        )
    if (stalled := np.isnan(between(times[:-1], times[1:])) & ~starts[1:]).any():
        row = int(stalled.argmax()) + 1
        raise not_later(times[row], times[row - 1], place((row,)))


def not_later(time: Numbers, before: Numbers, where: str) -> ValueError:
    """Return the error for a time that does not follow the one before it."""
    return ValueError(
        f"times at {where} is {whole(time):.16g}, but must be later than that of the step before, "
        f"{whole(before):.16g}. Sort each sequence by time, and merge or drop steps that share one."
    )


class Moment(Struct):
    """Where a sequence has got to: its last time, [3], and the covariates in force from then on, [P]."""

    time: Numbers
    covariates: Numbers | None


class Intervals(Struct):
    """The interval that ends at each of n steps. A first step has a stand-in: one unit, at its own covariates."""

    elapsed: Numbers  # [n]
    covariates: Numbers | Columns | None = None  # [n, P], at its start
    following: Numbers | None = None  # [n, P], at its end, with any gaps that only a later step would meet

    @classmethod
    def of(cls, times: Numbers, starts: Numbers, covariates: Numbers | Columns | None) -> Self:
        """Return those of rows that lie in sequence, given their times, [n, 3], and which begin one, [n]."""
        xp = namespace(times, starts, covariates)
        starts = starts | (np.arange(len(times)) == 0)
        elapsed = xp.where(starts, 1, between(xp.roll(times, 1, 0), times))

        def before(values: Numbers) -> Numbers:
            return xp.where(starts[:, None], xp.where(xp.isnan(values), 0, values), xp.roll(values, 1, 0))

        return cls(elapsed, jax.tree.map(before, covariates), next(iter(jax.tree.leaves(covariates)), None))

    def after(self, last: Moment, first_time: Numbers, has_begun: Numbers) -> Self:
        """Return the intervals of steps that continue a sequence, if it has begun."""

        def with_first(values: Numbers, first: Numbers | None) -> Numbers:
            return jnp.asarray(values).at[:1].set(jnp.where(has_begun, first, values[:1].sum(0)))  # type: ignore[arg-type]

        return self.replace_unchecked(
            elapsed=with_first(self.elapsed, between(last.time, first_time)),
            covariates=jax.tree.map(lambda values: with_first(values, last.covariates), self.covariates),
        )
