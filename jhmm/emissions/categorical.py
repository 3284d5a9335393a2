"""Symbols from a finite alphabet."""

from collections.abc import Iterable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jhmm.data.arrays import Place
from jhmm.data.containers import Steps
from jhmm.data.levels import Coded, Level, Levels, are_numbers
from jhmm.data.symbols import decode_symbols, encode_symbols, only_column, read_symbols, symbols_in
from jhmm.emissions.base import Emission, UndefinedError, not_whole, one_array
from jhmm.emissions.tails import Tails, exact, in_table
from jhmm.numerics import Values, einsum, float_dtype, is_traced, materialized, safe_divide
from jhmm.parameters.checks import read_count
from jhmm.parameters.fields import parameter
from jhmm.parameters.tables import ProbabilityTable, estimate_probabilities, log_probabilities
from jhmm.struct import Tree, static

MAX_SYMBOLS = 1 << 24  # float32 holds every whole number up to here


class Frequencies(ProbabilityTable, Emission):
    """A family whose parameter is a table `probs`, [K, V], and whose statistics are its counts."""

    probs: Array = parameter("distribution", axes="K V")
    is_discrete = True

    def start(self, key: Array, x: Array, weights: Array) -> Self:
        counts = self.statistics(x, weights)
        overall = counts.sum(0, keepdims=True) + 0.1
        mixed = safe_divide(counts, counts.sum(1, keepdims=True)) + overall / overall.sum(1, keepdims=True)
        return self.replace_unchecked(probs=estimate_probabilities(mixed * (self.probs > 0), self.probs))


class Symbolic(Emission):
    """A family over the symbols 0 to V - 1, which `symbols` may give other names."""

    symbols: Levels | None = static(default=None, kw_only=True)

    def encode(self, x: Tree, place: Place | None) -> Tree:
        return super().encode(x, place) if self.symbols is None else encode_symbols(x, self.symbols, place)

    def decode(self, draws: Tree) -> Tree:
        return decode_symbols(draws, self.symbols)


def outside_alphabet(x: Values, num_symbols: int) -> dict[str, Values]:
    """Return the violations of a support of the symbols 0 to `num_symbols` - 1."""
    gap = (
        "but a symbol cannot be negative. If it is the gap of pd.factorize or .cat.codes, pass the text or the "
        "categories themselves, or np.where(codes < 0, np.nan, codes)"
    )
    beyond = f"beyond the alphabet of symbols 0 to {num_symbols - 1}; declare more with num_symbols= in fit"
    return {gap: x == -1} | not_whole(x, "symbol") | {beyond: x >= np.int32(num_symbols)}


class Categorical(Symbolic, Frequencies):
    """One of V symbols at each step. They are the numbers 0 to V - 1, unless `symbols` names them.

    `fit` takes the symbols from text or categorical data, unless `symbols=` lists them. For plain numbers, V is the
    largest plus one, unless `num_symbols=` gives it.

    Args:
        probs: [K, V], where entry [k, v] is the probability of symbol v in state k.
        symbols: The V symbols as they appear in the data. Samples then hold these too.
    """

    options = ("num_symbols", "symbols")

    def __init__(self, probs: ArrayLike, symbols: Iterable[Level] | None = None) -> None:
        self._store({"probs": self.declared["probs"].read(probs, "probs")})
        self._assign(symbols=read_symbols(symbols, self.num_symbols))

    @classmethod
    def template(
        cls,
        steps: Steps,
        num_states: int,
        num_symbols: int | None = None,
        symbols: Iterable[Level] | None = None,
        **_: object,
    ) -> Self:
        symbols = read_symbols(symbols_in(steps.observations, num_symbols) if symbols is None else symbols, num_symbols)
        if symbols is not None:
            num_symbols = len(symbols)
        elif num_symbols is None and isinstance(x := only_column(steps.observations), Coded):
            num_symbols = len(x.levels)
        elif num_symbols is None:
            x = one_array(steps, cls)
            if is_traced(x):
                raise ValueError("Traced symbols do not show the size of the alphabet; pass num_symbols=.")
            num_symbols = int(np.nanmax(x, initial=0)) + 1
        num_symbols = read_count(num_symbols, "num_symbols")
        if num_symbols > MAX_SYMBOLS:
            raise ValueError(
                f"The symbol {num_symbols - 1} needs a table beyond the limit of {MAX_SYMBOLS} symbols. "
                "Number them from 0, as np.unique(x, return_inverse=True) does."
            )
        return cls(np.full((num_states, num_symbols), 1 / num_symbols), symbols)

    @property
    def num_symbols(self) -> int:
        """The number of symbols, V."""
        return self.probs.shape[-1]

    def violations(self, x: Values) -> dict[str, Values]:
        return outside_alphabet(x, self.num_symbols)

    def _codes(self, x: Array) -> Array:
        """Return symbols as integers, with V for a missing one."""
        return jnp.where(jnp.isnan(x), self.num_symbols, x).astype(jnp.int32).clip(0, self.num_symbols)

    def log_table(self) -> Array:
        """Return each symbol's score, [K, V]."""
        return log_probabilities(self.probs)

    def _look_up(self, codes: Array) -> Array:
        """Return the scores of some codes, of which V gives 0 and V + 1 gives NaN."""
        beyond = np.repeat(np.array([[0], [np.nan]], self.probs.dtype), self.num_states, 1)
        # The codes would otherwise be worked out again for each state.
        return jnp.concatenate([self.log_table().T, beyond])[materialized(codes) if len(codes) > 4096 else codes]

    def log_density(self, x: Array) -> Array:
        return self._look_up(self._codes(x))

    def scores(self, steps: Steps) -> Array:
        x = self.read(steps)
        return self._look_up(jnp.where(self.invalid(x), self.num_symbols + 1, self._codes(x)))

    def statistics(self, x: Array, weights: Array) -> Array:
        if self.num_symbols <= 32:  # a product is faster than a scatter, and sums more accurately
            return einsum("nk,vn->kv", weights, jax.nn.one_hot(self._codes(x), self.num_symbols, axis=0))
        return jax.ops.segment_sum(weights, self._codes(x), self.num_symbols).T

    def coordinates(self, key: Array, x: Array) -> Array:
        # Symbols have no order, so each gets a random position.
        positions = jax.random.normal(key, (self.num_symbols, 8))
        return positions.at[self._codes(x)].get(mode="fill", fill_value=np.nan)

    def sample(self, key: Array, states: Array, covariates: Tree = None) -> Array:
        # Bisection on each state's own row: a draw through Gumbel noise would take [n, V] memory.
        cumulative = jnp.cumsum(self.probs, 1)
        # A parallel cumsum may rise by a rounding at a zero, which would give it a chance.
        cumulative = jax.lax.cummax(jnp.where(self.probs > 0, cumulative, 0), 1)
        targets = cumulative[states, -1] * (1 - jax.random.uniform(key, states.shape))
        symbols = jnp.zeros(states.shape, jnp.int32)
        for bit in reversed(range(self.num_symbols.bit_length())):
            below = cumulative[states, jnp.minimum(symbols + (1 << bit), self.num_symbols) - 1] < targets
            symbols += jnp.where(below, 1 << bit, 0)
        return symbols

    def _values(self) -> np.ndarray:
        """Return the number that each symbol is, or for text its place among the symbols, [V]."""
        values = self.symbols if self.symbols and are_numbers(self.symbols) else np.arange(self.num_symbols)
        return np.array(values, self.probs.dtype)

    def _ordered_values(self) -> np.ndarray:
        if self.symbols and not are_numbers(self.symbols):
            raise UndefinedError(
                f"The symbols, such as {self.symbols[0]!r}, are text, which has no variance and no quantiles. For the "
                "probability of each, use the forecast's .log_prob(symbols), and for draws its .sample."
            )
        return self._values().astype(float_dtype())

    def mean(self) -> Array:
        return einsum("kv,v->k", self.probs, jnp.asarray(self._values()))

    def variance(self) -> Array:
        return (self.probs * (self._ordered_values()[None] - self.mean()[:, None]) ** 2).sum(1)

    def distribution_function(self, x: np.ndarray) -> np.ndarray:
        probs = np.asarray(self.probs)
        return (probs * (self._ordered_values() <= x[..., None])).sum(-1) / probs.sum(-1)

    def tails(self, x: np.ndarray) -> Tails:
        return in_table(exact(self.probs), np.arange(self.num_states)[None], x)
