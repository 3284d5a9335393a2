"""Symbols whose distribution depends on the symbols before, held only for the contexts that were seen."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm import control
from jhmm.data.containers import Steps
from jhmm.data.lags import GAP
from jhmm.data.levels import Numbers
from jhmm.emissions.categorical import Symbolic, outside_alphabet
from jhmm.emissions.recurrence import Restart
from jhmm.emissions.tails import Tails, exact, in_table
from jhmm.numerics import Values, safe_divide, safe_log
from jhmm.parameters.constraints import Constraint, Simplex
from jhmm.parameters.fields import parameter
from jhmm.parameters.part import Terms
from jhmm.parameters.rules import Rules, frozen_entries
from jhmm.parameters.tables import visited, with_pseudo_counts
from jhmm.struct import Tree, static

BEFORE_START = -1  # in a context


def _totals(values: Array, contexts: Array) -> Array:
    """Give each entry the sum over its context."""
    return jax.ops.segment_sum(values, contexts, len(values), indices_are_sorted=True)[contexts]


class _Simplexes(Simplex):
    """One distribution for each context. An entry may stand for several symbols, or for none."""

    contexts: Array = dataclasses.field(kw_only=True)
    multiplicities: Array = dataclasses.field(kw_only=True)

    def totals(self, values: Array) -> Array:
        return _totals(values, self.contexts)

    def softmax(self, logits: Array) -> Array:
        weights = jnp.exp(logits - jax.ops.segment_max(logits, self.contexts, len(logits))[self.contexts])
        return weights / self.totals(weights)

    def count(self, shares: Array) -> Array:
        symbols = (shares > 0) * self.multiplicities
        return symbols.sum() - jnp.sum(jax.ops.segment_sum(symbols, self.contexts, len(shares)) > 0)

    def independent(self) -> Array:
        return self.estimated()


class Grams(Symbolic):
    """The table of a `MarkovChain` of order k, as an emission with one state.

    The rows of `grams`, [G, k + 1], are sorted, and each is a context, oldest first, and a symbol with the
    probability `probs`, [G]. A context's last row has the symbol V, which stands for all that it does not list,
    in equal shares. After a context that is not listed, all symbols are equally likely.
    """

    grams: Array
    probs: Array = parameter("distribution", axes="G", constraint=_Simplexes)
    num_symbols: int = static()
    is_discrete = True
    closed_form = {"probs": frozen_entries}

    def __post_init__(self) -> None:
        """Its values are valid by construction."""

    @property
    def num_states(self) -> int:
        return 1

    @property
    def order(self) -> int:
        """The number of symbols in a context, k."""
        return self.grams.shape[-1] - 1

    def _contexts(self) -> Array:
        """Number each row's context, [G]."""
        is_last = self.grams[:, -1] == self.num_symbols
        return jnp.cumsum(is_last) - is_last

    def multiplicities(self) -> Array:
        """Return how many symbols each row stands for, [G]."""
        is_last = self.grams[:, -1] == self.num_symbols
        return jnp.where(is_last, self.num_symbols - _totals(1 - is_last, self._contexts()), 1)

    def _find(self, wanted: Array) -> Array:
        """Return the row of each gram [n, k + 1], or G if there is none, by bisection."""
        size, places = len(self.grams), jnp.zeros(len(wanted), jnp.int32)

        def halve(turn: Array, places: Array) -> Array:
            further = places + (1 << (size.bit_length() - 1 - turn)).astype(jnp.int32)
            differences = self.grams[jnp.minimum(further, size - 1)] - wanted
            first = jnp.take_along_axis(differences, (differences != 0).argmax(1)[:, None], 1)[:, 0]
            return jnp.where((further < size) & (first <= 0), further, places)

        places = control.fori_loop(0, size.bit_length(), lambda turn, places: halve(jnp.int32(turn), places), places)
        return jnp.where((self.grams[places] == wanted).all(1), places, size)

    def _rows(self, grams: Array) -> Array:
        """Return the row that gives each gram's probability, or G."""
        own, other = jnp.split(self._find(jnp.concatenate([grams, grams.at[:, -1].set(self.num_symbols)])), 2)
        return jnp.minimum(own, other)

    def _shares(self) -> Array:
        """Return the probability of one symbol by its row, [G + 1]."""
        counts = self.multiplicities()  # dividing by 1 would turn a subnormal number to zero
        return jnp.append(jnp.where(counts > 1, safe_divide(self.probs, counts), self.probs), 1 / self.num_symbols)

    def after(self, context: Array, shares: Array | None = None) -> Array:
        """Return the distribution of the symbol after a context [k], [V]."""
        symbols = jnp.arange(self.num_symbols, dtype=jnp.int32)[:, None]
        grams = jnp.concatenate([jnp.broadcast_to(context, (len(symbols), self.order)), symbols], 1)
        return (self._shares() if shares is None else shares)[self._rows(grams)]

    def following(self, past: Numbers) -> Array:
        """Return the distribution of the next symbol, [V], after the numbers of a sequence's symbols so far."""
        padded = jnp.concatenate([jnp.full(self.order, BEFORE_START, jnp.int32), past.astype(jnp.int32)])
        return self.after(padded[len(padded) - self.order :])

    def as_lags(self, steps: Steps | None) -> Numbers:
        shape = (max(self.order, 1), 1)
        if steps is None:
            return np.full((1, *shape), BEFORE_START, np.float32)
        symbols = super().read(steps)
        symbols = jnp.where(jnp.isnan(symbols), GAP if self.order else BEFORE_START, symbols)  # order 0 reads no lag
        return jnp.tile(symbols[:, None, None], (1, *shape))

    def read(self, steps: Steps) -> Array:
        """Return each step's context and symbol, [n, k + 1]."""
        contexts = jnp.nan_to_num(steps.lags[:, : self.order, 0][:, ::-1], nan=BEFORE_START, neginf=GAP)
        return jnp.concatenate([contexts, super().read(steps)[:, None]], 1)

    def violations(self, x: Values) -> dict[str, Values]:
        return outside_alphabet(x, self.num_symbols)

    def invalid(self, x: Array) -> Array:
        return super().invalid(x[:, -1]) | (self.observed(x) & (x[:, :-1] == GAP).any(1))

    def observed(self, x: Array) -> Array:
        return ~jnp.isnan(x[:, -1])

    def log_density(self, x: Array) -> Array:
        return jnp.where(self.observed(x), safe_log(self._shares())[self._rows(x.astype(jnp.int32))], 0)[:, None]

    def statistics(self, x: Array, weights: Array) -> Array:
        return jax.ops.segment_sum(weights[:, 0] * self.observed(x), self._rows(x.astype(jnp.int32)), len(self.probs))

    def objective(self, statistics: Array) -> Terms:
        return Terms(statistics, safe_log(self.probs))

    def update(self, statistics: Array, rules: Rules) -> Self:
        movable, contexts = rules.movable("probs"), self._contexts()
        extra = with_pseudo_counts(jnp.zeros_like(statistics), self.probs, rules, "probs") * self.multiplicities()
        counts = jnp.where(movable, statistics + extra, 0)
        totals, left = _totals(counts, contexts), 1 if movable is True else _totals(movable * self.probs, contexts)
        return self.replace_unchecked(probs=jnp.where(visited(totals), left * safe_divide(counts, totals), self.probs))

    def own_constraints(self, rules: Rules) -> dict[str, Constraint]:
        sizes = self.multiplicities()
        return {"probs": _Simplexes(self.probs, contexts=self._contexts(), multiplicities=sizes, idle=sizes == 0)}

    def tails(self, x: np.ndarray) -> Tails:
        contexts, rows = np.unique(x[:, :-1].astype(np.int32), axis=0, return_inverse=True)
        return in_table(exact(jax.vmap(self.after)(jax.device_put(contexts))), rows.reshape(-1, 1), x[:, -1])

    def sample(self, key: Array, states: Array, covariates: Tree = None, restart: Restart | None = None) -> Array:
        shares, restart = self._shares(), restart or Restart(self.as_lags(None)[0], 0)

        def draw(lags: Array, key: Array) -> Array:
            probs = self.after(lags[: self.order, 0][::-1], shares)
            return jax.random.categorical(key, safe_log(probs)).astype(jnp.int32)[None]

        whole = restart.replace(lags=restart.lags.astype(jnp.int32))
        return whole.run(draw, jax.random.split(key, len(states)))[:, 0]

    def at_step(self, covariates: Tree) -> Tree:
        raise ValueError("For the mean, the variance or quantiles under a MarkovChain, forecast from its .to_hmm().")
