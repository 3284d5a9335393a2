"""Hamilton's (1989) autoregression around a mean that switches."""

import itertools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jhmm import control
from jhmm.data.containers import Steps
from jhmm.data.levels import Numbers
from jhmm.emissions.autoregression import Autoregression
from jhmm.emissions.base import Emission
from jhmm.emissions.by_chain import JointSize
from jhmm.emissions.diagonal import Normal
from jhmm.emissions.glm import Given
from jhmm.emissions.least_squares import Residuals
from jhmm.emissions.predictive import Components
from jhmm.emissions.recurrence import Restart
from jhmm.emissions.spread import Widths, on_floor
from jhmm.emissions.tails import Tails
from jhmm.memory import require_states
from jhmm.numerics import namespace
from jhmm.parameters.checks import read_count
from jhmm.parameters.constraints import Constraint, Real
from jhmm.parameters.fields import parameter
from jhmm.parameters.part import Terms
from jhmm.parameters.rules import Rules
from jhmm.struct import Tree, static


class SwitchingMean(Emission):
    """Hamilton's model: one real number at each step, whose deviation from its state's mean is an autoregression.

        x_t - means[z_t] = sum_j weights[z_t, j] (x_{t-1-j} - means[z_{t-1-j}]) + scales[z_t] e_t

    The noise e_t is standard normal. With order p, an observation depends on the last p + 1 states, so the model's
    transition must be `HigherOrder(matrix, emission_order=p + 1)`. `fit` builds that for you, and takes `order=`,
    `tied=` and `condition_after_gaps=`. First steps and gaps are treated as in an `Autoregression`.

    Args:
        means: [K].
        weights: [K, p], with the latest lag first.
        scales: The standard deviations of the noise, [K].
        tied: Whether all states share their weights and their scale, as they do by default.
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
        """The number of recent states that an observation depends on, p + 1."""
        return self.weights.shape[-1] + 1

    def _runs(self) -> np.ndarray:
        """Return the states of each run, the latest first, [K^(p + 1), p + 1]."""
        size, order = self.weights.shape[-2:]
        return np.array(list(itertools.product(range(size), repeat=order + 1)))[:, ::-1]

    def by_run(self) -> Autoregression:
        """Return the equivalent `Autoregression`, which has a state for each run of p + 1 states."""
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

    def as_lags(self, steps: Steps | None) -> Numbers:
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

    def sample(self, key: Array, states: Array, covariates: Tree = None, restart: Restart | None = None) -> Array:
        if restart is not None:
            return self.by_run().sample(key, states, restart=restart)[:, 0]

        def step(departures: Array, given: tuple[Array, Array]) -> tuple[Array, Array]:
            departure = self.scales[given[0]] * given[1] + jnp.sum(self.weights[given[0]] * departures)
            return jnp.append(departure, departures[:-1]), departure

        states, shocks = states % len(self.means), jax.random.normal(key, states.shape)
        return self.means[states] + control.scan(step, jnp.zeros(self.weights.shape[1]), (states, shocks))[1]

    def at_step(self, covariates: Tree) -> Components:
        return Components.of(self.by_run(), ())

    def levels(self, x: Given) -> Array:
        return self.means[self._runs()[:, :1]]

    def tails(self, x: Given) -> Tails:
        return self.by_run().tails(x)

    def permute(self, order: Array) -> Self:
        """Return the family with its states reordered, given the new order of the runs of states."""
        return super().permute(order[: len(self.means)] % len(self.means))
