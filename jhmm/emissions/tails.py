"""Distribution functions, in float64 on the host, and as logarithms so that both tails stay accurate.

SciPy loads a module when it is first used. `scipy.stats` takes a second, so the commonest families do without it.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol, cast

import jax
import numpy as np
import scipy

from jhmm.emissions.base import UndefinedError, is_by_state
from jhmm.numerics import carrying_nan
from jhmm.parameters.part import Part
from jhmm.struct import Tree

ROWS_AT_ONCE = 32


class Tails(NamedTuple):
    """The log-probabilities, [n, K, ...], of a value below, equal to and above each observed one. A gap has NaN."""

    below: np.ndarray
    equal: np.ndarray
    above: np.ndarray

    def mixed(self, log_weights: np.ndarray) -> "Tails":
        """Return the mixture over the last axis of `log_weights`, whose axes are the leading ones here."""
        axis, wide = log_weights.ndim - 1, log_weights.shape + (1,) * (self.below.ndim - log_weights.ndim)
        return Tails(*(scipy.special.logsumexp(log_weights.reshape(wide) + each, axis) for each in self))


class Distribution(Protocol):
    """What is used of a frozen SciPy distribution. A discrete one also has `logpmf`."""

    def cdf(self, x: np.ndarray) -> np.ndarray: ...

    def logcdf(self, x: np.ndarray) -> np.ndarray: ...

    def logsf(self, x: np.ndarray) -> np.ndarray: ...


class HasDistribution(Protocol):
    """A family that is one of SciPy's."""

    def to_scipy(self) -> Distribution:
        """Return it with parameters [K, ...]."""


class HasTails(Protocol):
    """Any other family whose values have an order."""

    def tails(self, x: Tree) -> Tree:
        """Return the `Tails` of each feature by itself, for what `read` gives."""


class HasDistributionFunction(Protocol):
    """A plain family whose quantiles follow from neither of those."""

    def distribution_function(self, x: np.ndarray) -> np.ndarray:
        """Return P(X <= x), [n, K, ...], for values [n, 1, ...]. Its own fields may have a leading axis [n]."""


def distribution_function(family: Tree, by_row: bool) -> Callable[[np.ndarray], np.ndarray]:
    """Return the map from any values [n, ...] to P(X <= x) in each state, [n, K, ...], for a concrete plain family.

    Args:
        by_row: Its fields have a leading axis [n].
    """
    family = exact(family)
    if hasattr(family, "distribution_function"):
        return lambda x: cast(HasDistributionFunction, family).distribution_function(x[:, None])
    if hasattr(family, "to_scipy"):
        frozen = cast(HasDistribution, family).to_scipy()
        return lambda x: frozen.cdf(x[:, None])

    def from_tails(x: np.ndarray) -> np.ndarray:
        x = np.floor(x) if family.is_discrete else x
        if not by_row:
            return -np.expm1(tails_of(family, x).above)
        values = {path: field.value for path, field in family.fields()}
        return -np.expm1(tails_by_row(jax.tree.map(lambda each: each[0], family), values, x).above)

    return from_tails


def tails_of(family: Tree, x: Tree) -> Tree:
    """Return the `Tails` of a concrete family, or a dict or a tuple of them for its channels."""
    if hasattr(family, "tails"):
        return cast(HasTails, family).tails(exact(x))
    if not hasattr(family, "to_scipy"):
        raise UndefinedError(
            f"{type(family).__name__} has no distribution function, which pseudo-residuals and quantiles need. If its "
            "values have an order, give it a method to_scipy(self) that returns a frozen scipy.stats distribution."
        )
    return under(cast(HasDistribution, exact(family)).to_scipy(), x, family.is_discrete)


def tails_by_row(family: Part, values: Mapping[str, np.ndarray], x: Tree) -> Tree:
    """As `tails_of`, where some fields differ from row to row, [n, *field]."""
    family, count, size = exact(family), len(jax.tree.leaves(x)[0]), family.num_states
    fields = dict(family.fields())
    values = {path: np.broadcast_to(field.value, (count, *field.value.shape)) for path, field in fields.items()} | {
        **values
    }
    if not hasattr(family, "tails"):  # SciPy broadcasts
        return tails_of(family.with_fields(values), x)
    # Any other is asked about a few rows at a time, as one family with a state for each row and state.
    is_plain = not family.members() and is_by_state(family)
    width = ROWS_AT_ONCE if is_plain else 1

    def of_rows(first: int) -> Tree:
        rows, own = jax.tree.map(lambda each: each[first : first + width], (x, values))
        merged = {path: np.concatenate(each) if is_plain else each[0] for path, each in own.items()}
        places = np.arange(min(width, count - first))
        return jax.tree.map(
            lambda each: np.reshape(each, (len(places), len(places), size, *each.shape[2:]))[places, places],
            tails_of(family.with_fields(merged), rows),
        )

    return jax.tree.map(lambda *parts: np.concatenate(parts), *map(of_rows, range(0, count, width)))


def map_tails(function: Callable[[Tails], Tree], tree: Tree) -> Tree:
    """Apply a function to the `Tails` of every channel."""
    return jax.tree.map(function, tree, is_leaf=lambda node: isinstance(node, Tails))


def exact(tree: Tree) -> Tree:
    """Return the same values in NumPy and float64."""
    return jax.tree.map(lambda values: np.asarray(values, float), tree)


def under(distribution: Tree, x: Tree, discrete: bool) -> Tails:
    """Return the tails of values [n, ...] under a distribution with parameters [K, ...] or [n, K, ...]."""
    x = np.asarray(x, float)[:, None]
    above = distribution.logsf(x)
    if discrete:
        return Tails(distribution.logcdf(x - 1), distribution.logpmf(x), above)
    return Tails(distribution.logcdf(x), np.full_like(above, -np.inf), above)


def in_table(probs: np.ndarray, rows: np.ndarray, symbols: np.ndarray) -> Tails:
    """Return the tails of symbols [n] under the `rows`, [n or 1, K], of a table [R, V]."""
    padded = np.pad(probs, ((0, 0), (1, 1)))
    tables = padded.cumsum(1)[:, :-2], probs, padded[:, ::-1].cumsum(1)[:, ::-1][:, 2:]
    columns = np.nan_to_num(symbols).astype(int)[:, None]
    return Tails(*(carrying_nan(np.log(table[rows, columns]), symbols[:, None]) for table in tables))


def on_circle(turns: Callable[[np.ndarray], np.ndarray], x: np.ndarray) -> Tails:
    """Return the tails of angles, cut at pi, from a distribution function that rises by 1 with each turn."""
    at = turns(np.angle(np.exp(1j * x))[:, None])
    below, above = at - turns(np.array(-np.pi)), turns(np.array(np.pi)) - at
    return Tails(np.log(below.clip(1e-16)), np.full_like(at, -np.inf), np.log(above.clip(1e-16)))


class Norm(NamedTuple):
    """As `scipy.stats.norm`."""

    means: Tree
    scales: Tree

    def cdf(self, x: np.ndarray) -> np.ndarray:
        return scipy.special.ndtr((x - self.means) / self.scales)

    def logcdf(self, x: np.ndarray) -> np.ndarray:
        return scipy.special.log_ndtr((x - self.means) / self.scales)

    def logsf(self, x: np.ndarray) -> np.ndarray:
        return scipy.special.log_ndtr((self.means - x) / self.scales)


class Counts(NamedTuple):
    """As `scipy.stats.poisson`."""

    rates: Tree

    def cdf(self, x: np.ndarray) -> np.ndarray:
        return np.where(x < 0, 0, scipy.special.pdtr(x, self.rates))

    def logcdf(self, x: np.ndarray) -> np.ndarray:
        return np.log(self.cdf(x))

    def logsf(self, x: np.ndarray) -> np.ndarray:
        return np.log(scipy.special.pdtrc(x, self.rates))

    def logpmf(self, x: np.ndarray) -> np.ndarray:
        return scipy.special.xlogy(x, self.rates) - scipy.special.gammaln(x + 1) - self.rates
