"""More zeros than a family would give."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jhmm.chain.semirings import LOG
from jhmm.data.arrays import Place
from jhmm.data.containers import Steps
from jhmm.data.levels import Numbers
from jhmm.emissions.base import Emission
from jhmm.emissions.independent import Channels, as_spec, require_emission
from jhmm.emissions.predictive import Components
from jhmm.emissions.tails import Tails, exact, tails_of
from jhmm.emissions.wrapper import Wrapper
from jhmm.numerics import namespace, safe_log
from jhmm.parameters.checks import read_chances, same_states, stored
from jhmm.parameters.composite import Chances
from jhmm.parameters.part import Part, Spec
from jhmm.parameters.tables import estimate_chances
from jhmm.struct import Tree


class _Zeros(NamedTuple):
    is_zero: Array  # [n]
    x: Array
    whole: Tree  # as the base family would read it with the zeros
    rest: Tree  # as the base family reads it; one without a mass at zero finds a gap there


class ZeroInflated(Wrapper):
    """A family with extra zeros. In `fit`, pass `ZeroInflated.spec(Gamma)`.

    Args:
        zero_probs: The probability that each state gives an extra 0, [K].
        base: The family of single numbers that the other observations come from.
    """

    zero_probs: Array
    base: Emission
    wrapped = "base"
    options = ("family",)

    def __init__(self, zero_probs: ArrayLike, base: Emission) -> None:
        zero_probs = read_chances(zero_probs, "zero_probs", "K")
        same_states(zero_probs=len(zero_probs), base=require_emission(base, "base").num_states)
        if base.event_shape or isinstance(base, Channels):
            raise ValueError("base must have one number a step. For several, inflate each channel of an Independent.")
        self._assign(zero_probs=stored(zero_probs), base=base)

    @classmethod
    def spec(cls, family: object = None, **options: object) -> Spec:
        """Return the family for `fit`. Options go to the base family."""
        return Spec(cls, {"family": as_spec(family), **options})

    @classmethod
    def template(cls, steps: Steps, num_states: int, family: Tree = None, **options: Any) -> Self:
        return cls(np.full(num_states, 0.5), family.template(steps, num_states, **options))

    @property
    def num_states(self) -> int:
        return self.zero_probs.shape[-1]

    def members(self) -> dict[str, Part]:
        return {"zero_probs": Chances.unchecked(probs=self.zero_probs), "base": self.base}

    def _for_base(self, steps: Steps) -> Steps:
        def hide(x: Numbers) -> Numbers:
            return x if self.base.is_discrete else namespace(x).where(x == 0, np.nan, x)

        return steps.replace(observations=jax.tree.map(hide, steps.observations))

    def read(self, steps: Steps) -> _Zeros:
        return _Zeros(
            (x := Emission.read(self, steps)) == 0, x, self.base.read(steps), self.base.read(self._for_base(steps))
        )

    def check(self, steps: Steps, place: Place) -> None:
        self.base.check(self._for_base(steps), place)

    def invalid(self, x: _Zeros) -> Array:
        return self.base.invalid(x.rest)

    def observed(self, x: _Zeros) -> Array:
        return x.is_zero | self.base.observed(x.rest)

    def _joint(self, x: _Zeros) -> Array:
        """Return the log-probabilities of x as a draw from the base and as an extra zero, [2, n, K]."""
        drawn = safe_log(1 - self.zero_probs)[None] + self.base.log_density(x.rest)
        drawn = jnp.where(self.base.observed(x.rest)[:, None], drawn, -jnp.inf)
        return jnp.stack([drawn, jnp.where(x.is_zero[:, None], safe_log(self.zero_probs)[None], -jnp.inf)])

    def log_density(self, x: _Zeros) -> Array:
        return jnp.where(self.observed(x)[:, None], LOG.sum(self._joint(x)), 0)

    def responsibilities(self, x: _Zeros, weights: Array) -> Array:
        """Return the joint posterior of the base or an extra zero, and of the state, [2, K, n]."""
        joint = self._joint(x)
        return (jnp.exp(LOG.divide(joint, LOG.sum(joint)[None])) * weights[None]).mT

    def statistics(self, x: _Zeros, weights: Array) -> dict[str, Tree]:
        return self.statistics_of(x, self.responsibilities(x, weights))

    def statistics_of(self, x: _Zeros, shares: Array) -> dict[str, Tree]:
        """Return the statistics, given weights in the form of `responsibilities`."""
        return {"zero_probs": shares.sum(2).T, "base": self.base.statistics(x.rest, shares[0].T)}

    def inner_rows(self, x: _Zeros) -> Tree:
        return x.rest

    def coordinates(self, key: Array, x: _Zeros) -> Array:
        # Zeros lie at the low end. A feature of their own would always make them a state.
        positions = self.base.coordinates(key, x.rest)
        return jnp.where(x.is_zero[:, None] & jnp.isnan(positions), jnp.nanmin(positions, 0, keepdims=True), positions)

    def start(self, key: Array, x: _Zeros, weights: Array) -> Self:
        others = (self.observed(x) & ~x.is_zero)[:, None] * weights
        zeros = (x.is_zero[:, None] * weights).sum(0) * (0.5 if self.base.is_discrete else 1)
        zero_probs = estimate_chances(jnp.stack([others.sum(0), zeros], 1), self.zero_probs).clip(0.02, 0.9)
        others = jnp.where(others.any(0, keepdims=True), others, others.sum(1, keepdims=True))
        return self.replace_unchecked(zero_probs=zero_probs, base=self.base.start(key, x.rest, others))

    def sample(self, key: Array, states: Array, covariates: Tree = None) -> Array:
        zero_key, value_key = jax.random.split(key)
        draws = self.base.sample(value_key, states, covariates)
        return jnp.where(jax.random.bernoulli(zero_key, self.zero_probs[states]), 0, draws)

    def at_step(self, covariates: Tree) -> Components:
        return super().at_step(covariates).mixed(jnp.diag(1 - self.zero_probs), zeros=self.zero_probs)

    def levels(self, x: _Zeros) -> Array:
        return (1 - self.zero_probs)[:, None] * self.base.levels(x.rest)

    def tails(self, x: _Zeros) -> Tails:
        zeros, values = exact(self.zero_probs), np.asarray(x.x)[:, None]
        drawn = (each.reshape(len(values), -1) for each in tails_of(self.base, x.whole))
        pairs = zip(drawn, (values > 0, values == 0, values < 0), strict=True)
        return Tails(*(np.logaddexp(np.log1p(-zeros) + own, np.log(zeros * holds)) for own, holds in pairs))
