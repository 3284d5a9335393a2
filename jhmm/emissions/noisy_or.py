"""Binary outcomes that any of several causes can set off, each by its own chance."""

from collections.abc import Mapping
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import scipy
from jax import Array

from jhmm import control
from jhmm.data.arrays import Place, refuse
from jhmm.data.containers import Steps
from jhmm.data.factors import GivenFactors
from jhmm.emissions.base import Emission, any_by_row, blurred, count_features, split_missing
from jhmm.emissions.binomial import Successes, binary_log_density, outcomes
from jhmm.emissions.by_chain import ByChain
from jhmm.emissions.glm import Given, Response
from jhmm.emissions.predictive import Components
from jhmm.emissions.tails import Distribution, Tails, exact, under
from jhmm.numerics import einsum, is_traced, safe_divide, safe_log
from jhmm.parameters.composite import Chances
from jhmm.parameters.fields import parameter
from jhmm.parameters.part import Terms
from jhmm.parameters.rules import Rules, any_entries
from jhmm.parameters.tables import both_outcomes
from jhmm.struct import Tree, static

F = TypeVar("F", bound=Emission)

ROUNDS = 8  # of EM through the hidden causes in one M-step, which cost little beside the E-step


def _log_probs(causes: Array, weights: Array, leak: Array) -> Array:
    """Return the log-probabilities of 0 and 1, [2, n, D], for causes [n, P], weights [P, D] and a leak [D]."""
    chances = jnp.concatenate([weights, leak[None]]).T
    log_fails = jnp.where(chances == 1, -jnp.inf, jnp.log1p(-jnp.where(chances == 1, 0, chances)))
    causes = jnp.pad(causes, ((0, 0), (0, 1)), constant_values=1)
    log_off = binary_log_density(causes, jnp.stack([jnp.zeros_like(log_fails), log_fails]))
    return jnp.stack([log_off, safe_log(-jnp.expm1(log_off))])


def _firings(causes: Array, weights: Array, leak: Array, counts: Array) -> tuple[Array, Array]:
    """Return how often each cause, and the leak, is expected to have failed and fired, given 0s and 1s [2, n, D]."""
    ratios = safe_divide(counts[1], jnp.exp(_log_probs(causes, weights, leak)[1]))
    causes = jnp.pad(causes, ((0, 0), (0, 1)), constant_values=1)
    chances = jnp.concatenate([weights, leak[None]])
    fired = chances * einsum("np,nd->pd", causes, ratios)
    failed = jnp.where(chances < 1, jnp.maximum(einsum("np,nd->pd", causes, counts.sum(0)) - fired, 1e-7 * fired), 0)
    both = jnp.stack([failed, fired], -1)
    return both[:-1], both[-1]


def _from_firings(family: F, firings: Mapping[str, Array], rules: Rules) -> F:
    """Return the family with the best chances, given how often each cause failed and fired."""
    fields = {}
    for name, counts in firings.items():
        chances = Chances.unchecked(probs=getattr(family, name))
        fields[name] = jnp.where(rules.movable(name), chances.update(counts, rules.of(name)).probs, chances.probs)
    return family.replace_unchecked(**fields)


class NoisyOr(ByChain):
    """For a `FactorialHMM` of M binary chains: D binary features, each of which any chain in state 1 can turn on.

    Args:
        weights: [M, D], where entry [m, d] is the probability that chain m, while in state 1, turns feature d on.
        leak: The probability that each feature turns on without a cause, [D].
        features: The names of the columns to take from a table. Trainers fill it in.
    """

    weights: Array = parameter("probability", axes="M D")
    leak: Array = parameter("probability", axes="D")
    features: tuple[str, ...] | None = static(default=None)
    support = "binary"
    closed_form = {"weights": any_entries, "leak": any_entries}

    @classmethod
    def template(cls, steps: Steps, num_states: int, **options: Any) -> Self:
        chains, size = getattr(num_states, "chains", (num_states,)), count_features(steps, cls)
        if set(chains) != {2}:
            raise ValueError(f"NoisyOr takes chains of 2 states each, but num_states is {chains}.")
        return cls.of_sizes({"M": len(chains), "D": size})

    @property
    def chain_sizes(self) -> tuple[int, ...]:
        return (2,) * self.weights.shape[-2]

    def _log_probs(self, states: tuple[Array, ...]) -> Array:
        return _log_probs(jnp.stack(states, 1).astype(float), self.weights, self.leak)

    def log_density(self, x: Array) -> Array:
        return binary_log_density(x, self._log_probs(self.chain_states()))

    def statistics(self, x: Array, weights: Array) -> Array:
        """Return the 0s and 1s in each joint state, [2, S, D]."""
        return einsum("ond,ns->osd", outcomes(x), weights)

    def objective(self, statistics: Array) -> Terms:
        return Terms(statistics, self._log_probs(self.chain_states())).flat()

    def update(self, statistics: Array, rules: Rules) -> Self:
        causes = jnp.stack(self.chain_states(), 1).astype(float)

        def round_(_: Array, emission: Self) -> Self:
            weights, leak = _firings(causes, emission.weights, emission.leak, statistics)
            return _from_firings(emission, {"weights": weights, "leak": leak}, rules)

        return control.fori_loop(0, ROUNDS, round_, self)

    def at_step(self, covariates: Tree) -> Components:
        return Successes.components(self.mean())

    def to_scipy(self) -> Distribution:
        return scipy.stats.bernoulli(exact(self.mean()))

    def start_given(self, key: Array, x: Array, weights: Array, labels: tuple[Array, ...] | None) -> Self:
        """Let each cause stand for the features of a row drawn at random, or of those where it is known to be on."""
        count, (x, seen) = len(self.weights), split_missing(x)
        overall = (einsum("n,nd->d", weights, x) + 0.5) / (einsum("n,nd->d", weights, 1.0 * seen) + 1)
        patterns = x[jax.random.categorical(key, safe_log(weights * x.any(1)), shape=(count,))]
        if labels is not None:
            on = (jnp.stack(labels) == 1) * weights[None]
            patterns = jnp.where(
                on.any(1, keepdims=True), safe_divide(einsum("mn,nd->md", on, x), on.sum(1, keepdims=True)), patterns
            )
        chances = 0.5 * patterns + 0.4 * overall[None] / count
        fields = {"weights": (self.weights, chances), "leak": (self.leak, 0.3 * overall)}
        return self.with_fields(
            {name: jnp.where((old == 0) | (old == 1), old, new) for name, (old, new) in fields.items()}
        )

    def sample_given(self, key: Array, states: tuple[Array, ...]) -> Array:
        return jax.random.bernoulli(key, jnp.exp(self._log_probs(states)[1])).astype(jnp.int32)

    def mean(self) -> Array:
        return jnp.exp(self._log_probs(self.chain_states())[1])


class NoisyOrRegression(Response):
    """A response of 0 or 1, which any of P binary covariates can turn on. See also `jhmm.fit_noisy_or`.

    `columns` and `factors` are as for `LinearRegression`.

    Args:
        weights: [K, P], where entry [k, p] is the probability that covariate p, if it is 1, turns the response on.
        leak: The probability that the response turns on without a cause, [K].
    """

    weights: Array = parameter("probability", axes="K P")
    leak: Array = parameter("probability", 0.2, axes="K")
    columns: tuple[str, ...] | None = static(default=None)
    factors: GivenFactors = static(default=None)
    support = "binary"
    closed_form = {"weights": any_entries, "leak": any_entries}

    def check_covariates(self, steps: Steps, place: Place) -> None:
        super().check_covariates(steps, place)
        if not is_traced(causes := self.select(steps.covariates)):
            refuse((causes != 0) & (causes != 1), causes, "covariates", "but a cause is 0 or 1", place)

    def invalid(self, x: Given) -> Array:
        return super().invalid(x) | any_by_row((x.inputs != 0) & (x.inputs != 1))

    def means(self, covariates: Array) -> Array:
        return jnp.exp(_log_probs(covariates, self.weights.T, self.leak)[1]).T

    def log_density(self, x: Given) -> Array:
        off, on = _log_probs(x.inputs, self.weights.T, self.leak)
        return jnp.where((x.y == 1)[:, None], on, jnp.where((x.y == 0)[:, None], off, 0))

    def statistics(self, x: Given, weights: Array) -> dict[str, Array]:
        causes, leak = _firings(x.inputs, self.weights.T, self.leak, outcomes(x.y[:, None]) * weights[None])
        return {"weights": causes.swapaxes(0, 1), "leak": leak}

    def objective(self, statistics: dict[str, Array]) -> Terms:
        counts = jnp.concatenate([statistics["weights"], statistics["leak"][:, None]], 1)
        logs = safe_log(both_outcomes(jnp.concatenate([self.weights, self.leak[:, None]], 1)))
        return Terms(counts, logs).reshaped(self.num_states, -1)

    def update(self, statistics: dict[str, Array], rules: Rules) -> Self:
        return _from_firings(self, statistics, rules)

    def start(self, key: Array, x: Given, weights: Array) -> Self:
        return self.update(self.statistics(x, blurred(weights, 0.1)), Rules())

    def at_step(self, covariates: Tree) -> Components:
        return Successes.components(self._means_at(covariates))

    def tails(self, x: Given) -> Tails:
        return under(scipy.stats.bernoulli(exact(self.means(x.inputs)).T), x.y, True)

    def sample(self, key: Array, states: Array, covariates: Tree = None) -> Array:
        chances = jnp.take_along_axis(self.means(self.select(covariates)), states[None], 0)[0]
        return jax.random.bernoulli(key, chances).astype(jnp.int32)
