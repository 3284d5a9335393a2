"""Tables of probabilities under a Dirichlet prior, and Poisson rates under a gamma prior."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jhmm import control
from jhmm.emissions.base import split_missing
from jhmm.emissions.least_squares import Scatter
from jhmm.emissions.multinomial import Multinomial
from jhmm.emissions.poisson import Poisson
from jhmm.emissions.special import draw_poisson
from jhmm.learning.conjugate.base import Conjugacy, PerCount
from jhmm.learning.conjugate.gammas import draw_log_gamma, log_shortfall, shape_divergence
from jhmm.numerics import any_mapped, limits, logsumexp, safe_divide, safe_log
from jhmm.parameters.part import Part
from jhmm.parameters.priors import Dirichlet, Gamma
from jhmm.parameters.rules import Rules
from jhmm.parameters.tables import both_outcomes


def _positive(logs: Array) -> Array:
    """Return exp(logs), but no new zero, which would stay one."""
    return jnp.maximum(jnp.exp(logs), 2 * limits().tiny)


class Tables(Conjugacy[Part, Dirichlet]):
    """Distributions along the last axis. A row's free entries are Dirichlet, times what the others leave."""

    def __init__(self, part: Part, rules: Rules) -> None:
        super().__init__(part, rules)
        ((self.path, field),) = part.fields()
        self.table, movable = self._as_table(field.value, jnp.asarray(rules.movable(self.path)))
        self.free = (safe_log(self.table) > -jnp.inf) & movable
        self.left = jnp.maximum(1 - jnp.where(self.free, 0, self.table).sum(-1, keepdims=True), limits().tiny)

    def _as_table(self, value: Array, movable: Array) -> tuple[Array, Array]:
        return value, movable

    def _with_table(self, table: Array) -> tuple[Part, Array]:
        """Return the part with another table, and that table as the part then has it."""
        return self.part.with_fields({self.path: table}), table

    def _sharing(self, log_weights: Array) -> Part:
        """Return the part whose free entries are in proportion to some weights."""
        shares = jax.nn.log_softmax(jnp.where(self.free, log_weights, -limits().max))
        return self._with_table(jnp.where(self.free, _positive(jnp.log(self.left) + shares), self.table))[0]

    def _shapes(self, distribution: Dirichlet) -> tuple[Array, Array]:
        """Return the concentrations of the free entries and each row's total, with 1 where there are none."""
        own = distribution.concentrations
        totals = jnp.where(self.free, own, 0).sum(-1, keepdims=True)
        return jnp.where(self.free, own, 1), jnp.where(totals == 0, 1, totals)

    def default(self, moments: Callable[[], Scatter]) -> Dirichlet:
        sizes = jnp.maximum(self.free.sum(-1, keepdims=True), 1)
        return Dirichlet.unchecked(concentrations=1 / sizes)

    def written_out(self, prior: Dirichlet) -> Dirichlet:
        return Dirichlet.unchecked(concentrations=jnp.broadcast_to(prior.concentrations, self.table.shape))

    def posterior(self, prior: Dirichlet, statistics: Array) -> Dirichlet:
        return Dirichlet.unchecked(concentrations=prior.concentrations + statistics.reshape(self.table.shape))

    def draw(self, key: Array, distribution: Dirichlet) -> Part:
        return self._sharing(draw_log_gamma(key, distribution.concentrations))

    def mean(self, distribution: Dirichlet) -> Part:
        return self._sharing(jnp.log(distribution.concentrations))

    def expected_log_density(self, distribution: Dirichlet) -> tuple[Part, PerCount]:
        own, totals = self._shapes(distribution)
        logs = jnp.log(self.left) + safe_log(own / totals) + (log_shortfall(own) - log_shortfall(totals))
        logs = jnp.where(self.free, jnp.maximum(logs, -(limits().max ** 0.5)), safe_log(self.table))
        possible, shares = logs > -jnp.inf, logs - logsumexp(logs, -1)[..., None]
        anchor, table = self._with_table(jnp.where(possible, _positive(shares), 0))
        return anchor, PerCount(jnp.where(possible, logs - safe_log(table), 0))

    def divergence(self, posterior: Dirichlet, prior: Dirichlet) -> Array:
        entries, rows = map(shape_divergence, self._shapes(posterior), self._shapes(prior))
        return entries.sum() - rows.sum()


class Chances(Tables):
    """The chances of a success, as a table of failures and successes."""

    def _as_table(self, value: Array, movable: Array) -> tuple[Array, Array]:
        return both_outcomes(value), jnp.broadcast_to(movable, value.shape)[..., None]

    def _with_table(self, table: Array) -> tuple[Part, Array]:
        chances = jnp.where(self.table[..., 0] == 0, 1, jnp.minimum(table[..., 1], 1 - limits().epsneg))
        return self.part.with_fields({self.path: chances}), both_outcomes(chances)


class Multinomials(Tables):
    """A `Multinomial`, some of whose counts may be missing."""

    part: Multinomial

    def completed(self, key: Array, x: Array, weights: Array) -> Array:
        known, seen = split_missing(x)
        probs, totals = self.table[weights.argmax(1)], known.sum(1)
        gaps, unseen = seen.any(1, keepdims=True) & ~seen, jnp.where(seen, 0, probs)

        def drawn() -> Array:
            if self.part.num_trials is not None:
                shares = safe_divide(unseen, unseen.sum(1, keepdims=True))
                return jax.random.multinomial(key, self.part.num_trials - totals, shares)
            # Trials go on until the categories that are seen have their total, which takes a gamma's time.
            time_key, count_key = jax.random.split(key)
            times = jnp.where(totals > 0, jnp.exp(draw_log_gamma(time_key, jnp.maximum(totals, 1))), 0)
            return draw_poisson(count_key, safe_divide(times, jnp.where(seen, probs, 0).sum(1))[:, None] * unseen)

        return control.cond(any_mapped(gaps.any()), lambda: jnp.where(gaps, drawn().astype(x.dtype), x), lambda: x)


class Rates(Conjugacy[Poisson, Gamma]):
    """The rates of a `Poisson`."""

    def __init__(self, part: Poisson, rules: Rules) -> None:
        super().__init__(part, rules)
        self.free = (safe_log(part.rates) > -jnp.inf) & rules.movable("rates")

    def _with_logs(self, logs: Array) -> Poisson:
        return self.part.replace_unchecked(rates=jnp.where(self.free, _positive(logs), self.part.rates))

    def default(self, moments: Callable[[], Scatter]) -> Gamma:
        columns = moments()
        rates = jnp.maximum(columns.mean[..., 0], 1 / jnp.maximum(columns.count, 1))  # as if there were one event
        return Gamma.unchecked(shape=jnp.ones(()), rate=1 / rates.reshape(1, *self.free.shape[1:]))

    def written_out(self, prior: Gamma) -> Gamma:
        return jax.tree.map(lambda values: jnp.broadcast_to(values, self.free.shape), prior)

    def posterior(self, prior: Gamma, statistics: Array) -> Gamma:
        steps, events = statistics
        return Gamma.unchecked(shape=prior.shape + events, rate=prior.rate + steps)

    def draw(self, key: Array, distribution: Gamma) -> Poisson:
        return self._with_logs(draw_log_gamma(key, distribution.shape) - jnp.log(distribution.rate))

    def mean(self, distribution: Gamma) -> Poisson:
        rates = jnp.maximum(distribution.shape / distribution.rate, 2 * limits().tiny)
        return self.part.replace_unchecked(rates=jnp.where(self.free, rates, self.part.rates))

    def expected_log_density(self, distribution: Gamma) -> tuple[Poisson, PerCount]:
        per_event = jnp.where(self.free, jnp.maximum(log_shortfall(distribution.shape), -(limits().max ** 0.5)), 0)
        return self.mean(distribution), PerCount(jnp.stack([jnp.zeros_like(per_event), per_event]))

    def divergence(self, posterior: Gamma, prior: Gamma) -> Array:
        ratio = prior.rate / posterior.rate
        of_rates = posterior.shape * ratio - prior.shape * (1 + jnp.log(ratio))
        return jnp.where(self.free, shape_divergence(posterior.shape, prior.shape) + of_rates, 0).sum()
