"""Hamilton's (1989) autoregression around a mean that switches."""

import itertools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm import control
from jhmm.data.containers import Steps
from jhmm.emissions.autoregression import Autoregression
from jhmm.emissions.base import Emission
from jhmm.emissions.by_chain import JointSize
from jhmm.emissions.diagonal import Normal
from jhmm.emissions.glm import Given
from jhmm.emissions.least_squares import Residuals
from jhmm.emissions.spread import Widths, on_floor
from jhmm.emissions.tails import Tails
from jhmm.memory import require_states
from jhmm.numerics import namespace
from jhmm.parameters.checks import read_count
from jhmm.parameters.constraints import Constraint, Real
from jhmm.parameters.fields import parameter
from jhmm.parameters.part import Terms
from jhmm.parameters.rules import Rules
from jhmm.struct import static


class SwitchingMean(Emission):
    """One real number a step, whose departure from its state's mean follows an autoregression of order p.

    x_t - m[z_t] = sum_j w[z_t, j] (x_{t-1-j} - m[z_{t-1-j}]) + s[z_t] e_t, with `means` m [K], `weights` w [K, p] and
    `scales` s [K]. Unless `tied=False`, all states have the same weights and scale. `fit` takes `order=` and `tied=`.

    It has a state for each run of p + 1 states, so its transition is `HigherOrder(matrix, emission_order=p + 1)`,
    which `fit` builds by itself. First steps and gaps are as for `Autoregression`.
    """

    means: Array = parameter("location", axes="K")
    weights: Array = parameter("real", 0, axes="K p", tied=True)
    scales: Array = parameter("scale", axes="K", tied=True)
    tied: bool = static(default=True)
    condition_after_gaps: bool = static(default=False)
    options = ("order", "tied", "condition_after_gaps")

    @classmethod
    def template(cls, steps: Steps, num_states: int, order: int = 1, **options: Any) -> Self:
        size = num_states.chains[0] if isinstance(num_states, JointSize) else num_states
        require_states(size ** (read_count(order, "order") + 1), "Lower the order.")
        return cls.of_sizes({"K": size, "p": order}, **options)

    @property
    def num_states(self) -> int:
        return self.means.shape[-1] ** self.run_length

    @property
    def run_length(self) -> int:
        """How many recent states it depends on, which tells `fit` the transition to build."""
        return self.weights.shape[-1] + 1

    def _runs(self) -> np.ndarray:
        """Return the states of each run, the latest first, [K^(p + 1), p + 1]."""
        size, order = self.weights.shape[-2:]
        return np.array(list(itertools.product(range(size), repeat=order + 1)))[:, ::-1]

    def by_run(self) -> Autoregression:
        """Return the same family as an autoregression with its own intercept for each run."""
        xp, runs = namespace(self), self._runs()
        means, weights = xp.asarray(self.means)[runs], xp.asarray(self.weights)[runs[:, 0]]
        return Autoregression.unchecked(
            weights=weights[..., None, None],
            intercepts=(means[:, 0] - (weights * means[:, 1:]).sum(1))[:, None],
            covariances=xp.asarray(self.scales)[runs[:, 0], None, None] ** 2,
            condition_after_gaps=self.condition_after_gaps,
        )

    def _for_reading(self) -> Autoregression:
        zeros = np.zeros((1, self.weights.shape[-1], 1, 1), self.weights.dtype)
        return Autoregression.unchecked(
            weights=zeros, intercepts=zeros[:, 0, 0], condition_after_gaps=self.condition_after_gaps
        )

    def as_lags(self, steps: Steps | None) -> Any:
        return self._for_reading().as_lags(steps)

    def read(self, steps: Steps) -> Given:
        return self._for_reading().read(steps)

    def invalid(self, x: Given) -> Array:
        return super().invalid(x.y)

    def observed(self, x: Given) -> Array:
        return super().observed(x.y)

    def log_density(self, x: Given) -> Array:
        return self.by_run().log_density(x)

    def statistics(self, x: Given, weights: Array) -> Residuals:
        return self.by_run().statistics(x, weights)

    def objective(self, statistics: Residuals) -> Terms:
        return Terms(*self.by_run().objective(statistics)[:2]).flat()

    def own_constraints(self, rules: Rules) -> dict[str, Constraint]:
        return super().own_constraints(rules) | {"weights": Real(self.weights, 0.3)}

    def collapsed(self, statistics: Residuals, rules: Rules, x: Given | None) -> Array:
        counts = statistics.scatter.count.reshape(-1, len(self.means)).sum(0)
        return on_floor(counts[:, None], self.means[:, None], self.scales[:, None] / 64) & rules.trains("scales")

    def state_widths(self) -> Widths:
        return Widths(np.asarray(self.means)[:, None], np.asarray(self.scales)[:, None], is_regression=True)

    def coordinates(self, key: Array, x: Given) -> Array:
        return x.y

    def start(self, key: Array, x: Given, weights: Array) -> Self:
        alone = Normal.unchecked(means=self.means, scales=self.scales).start(
            key, x.y[:, 0], weights[:, : len(self.means)]
        )
        return self.replace_unchecked(means=alone.means, weights=jnp.zeros_like(self.weights), scales=alone.scales)

    def sample(self, key: Array, states: Array, covariates: Any = None) -> Array:
        def step(departures: Array, given: tuple[Array, Array]) -> tuple[Array, Array]:
            departure = self.scales[given[0]] * given[1] + jnp.sum(self.weights[given[0]] * departures)
            return jnp.append(departure, departures[:-1]), departure

        states, shocks = states % len(self.means), jax.random.normal(key, states.shape)
        return self.means[states] + control.scan(step, jnp.zeros(self.weights.shape[1]), (states, shocks))[1]

    def expected(self, weights: Array, steps: Steps) -> Array:
        return self.by_run().expected(weights, steps)[:, 0]

    def levels(self, x: Given) -> Array:
        return self.means[self._runs()[:, :1]]

    def tails(self, x: Given) -> Tails:
        return self.by_run().tails(x)

    def permute(self, order: Array) -> Self:
        """Take the order of the runs, which must come from one of the states."""
        return super().permute(order[: len(self.means)] % len(self.means))
