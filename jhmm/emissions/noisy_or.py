"""Binary outcomes that any of several causes can set off, each by its own chance."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm import control
from jhmm.data.arrays import Place, refuse
from jhmm.data.containers import Steps
from jhmm.data.factors import GivenFactors
from jhmm.emissions.base import any_by_row, count_features, split_missing
from jhmm.emissions.binomial import binary_log_density, not_binary, outcomes
from jhmm.emissions.by_chain import ByChain
from jhmm.emissions.regression import Given, Regression
from jhmm.emissions.spread import read_features
from jhmm.numerics import einsum, is_traced, safe_divide, safe_log
from jhmm.parameters.checks import read_chances, stored
from jhmm.parameters.composite import Chances, Composite
from jhmm.parameters.part import Part, Rules
from jhmm.struct import static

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


class _Causes(Composite):
    """The parameters of both families: `weights` and `leak`, which are chances."""

    learned = ("weights", "leak")

    def members(self) -> dict[str, Part]:
        return {name: Chances(getattr(self, name)) for name in self.learned}

    def violations(self, x: Any) -> dict[str, Any]:
        return not_binary(x)


class NoisyOr(ByChain, _Causes):
    """D binary features, given M binary chains. Chain m, while in state 1, sets feature d with the chance
    `weights[m, d]`, [M, D], and `leak[d]`, [D], is the chance that it is set with no cause.
    """

    weights: Array
    leak: Array
    features: tuple[str, ...] | None = static(default=None)
    is_discrete = True
    violations = _Causes.violations

    def __init__(self, weights: Any, leak: Any, features: Any = None) -> None:
        weights, leak = read_chances(weights, "weights", "M, D"), read_chances(leak, "leak", "D")
        if weights.shape[1:] != leak.shape:
            raise ValueError(f"weights has shape {weights.shape} and leak {leak.shape}; D must agree.")
        self._assign(weights=stored(weights), leak=stored(leak), features=read_features(features, len(leak)))

    @classmethod
    def template(cls, steps: Steps, num_states: int) -> Self:
        chains, size = getattr(num_states, "chains", (num_states,)), count_features(steps, cls)
        if set(chains) != {2}:
            raise ValueError(f"NoisyOr takes chains of 2 states each, but num_states is {chains}.")
        return cls(np.full((len(chains), size), 0.5), np.full(size, 0.5))

    @property
    def chain_sizes(self) -> tuple[int, ...]:
        return (2,) * self.weights.shape[-2]

    @property
    def event_shape(self) -> tuple[int, ...]:
        return self.leak.shape[-1:]

    def _log_probs(self, states: tuple[Array, ...]) -> Array:
        return _log_probs(jnp.stack(states, 1).astype(float), self.weights, self.leak)

    def log_density(self, x: Array) -> Array:
        return binary_log_density(x, self._log_probs(self.chain_states()))

    def statistics(self, x: Array, weights: Array) -> Array:
        """Return the 0s and 1s in each joint state, [2, S, D]."""
        return einsum("ond,ns->osd", outcomes(x), weights)

    def update(self, statistics: Array, rules: Rules) -> Self:
        causes, frozen = jnp.stack(self.chain_states(), 1).astype(float), self.values_of(rules.frozen)

        def round_(_: Array, emission: Self) -> Self:
            firings = _firings(causes, emission.weights, emission.leak, statistics)
            return emission.update_members(dict(zip(self.learned, firings, strict=True)), rules).with_fields(frozen)

        return control.fori_loop(0, ROUNDS, round_, self)

    def start_given(self, key: Array, x: Array, weights: Array, labels: Any) -> Self:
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


class NoisyOrRegression(Regression, _Causes):
    """A binary outcome, given P binary covariates. In state k, covariate p sets it with the chance `weights[k, p]`,
    [K, P], and `leak[k]`, [K], is the chance that it is set with no cause. See `jhmm.fit_noisy_or`.
    """

    leak: Array
    is_discrete = True
    violations = _Causes.violations

    def __init__(self, weights: Any, leak: Any, columns: Any = None, factors: GivenFactors = None) -> None:
        weights, leak = read_chances(weights, "weights", "K, P"), read_chances(leak, "leak", "K")
        if weights.shape[:1] != leak.shape:
            raise ValueError(f"weights has shape {weights.shape} and leak {leak.shape}; K must agree.")
        self._assign(weights=stored(weights), leak=stored(leak))
        self.assign_design(columns, factors)

    @classmethod
    def template(cls, steps: Steps, num_states: int, columns: Any = None) -> Self:
        design, size = cls.choose_columns(steps, columns)
        return cls(np.full((num_states, size), 0.5), np.full(num_states, 0.2), *design)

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

    def start(self, key: Array, x: Given, weights: Array) -> Self:
        return self.update(self.statistics(x, weights + 0.1 / self.num_states * weights.sum(1, keepdims=True)), Rules())

    def sample(self, key: Array, states: Array, covariates: Any = None) -> Array:
        chances = jnp.take_along_axis(self.means(self.select(covariates)), states[None], 0)[0]
        return jax.random.bernoulli(key, chances).astype(jnp.int32)
