"""A mixture in each state."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jhmm.chain.semirings import LOG
from jhmm.clustering import cluster, memberships, standardize
from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission
from jhmm.emissions.independent import as_spec, require_emission
from jhmm.emissions.predictive import map_components
from jhmm.emissions.tails import Tails, exact, map_tails, tails_of
from jhmm.emissions.wrapper import Wrapper
from jhmm.numerics import einsum, safe_log
from jhmm.parameters.checks import read_count, read_probabilities, stored
from jhmm.parameters.composite import as_part
from jhmm.parameters.part import Part, Spec
from jhmm.parameters.tables import estimate_probabilities, log_probabilities
from jhmm.struct import Tree


class Mixture(Wrapper):
    """A mixture of M components in each state.

    In `fit`, pass `Mixture.spec(Gaussian, num_components=3)`, and add `shared=True` for components that all states
    share.

    Args:
        weights: [K, M], where entry [k, m] is the probability that state k draws from its component m.
        components: One family with K M states, of which number k M + m is component m of state k. Or one with M states,
            which all K states then share.
    """

    weights: Array
    components: Emission
    options = ("family", "num_components", "shared")
    wrapped = "components"

    def __init__(self, weights: ArrayLike, components: Emission) -> None:
        weights, size = (
            read_probabilities(weights, "weights", "K, M"),
            require_emission(components, "components").num_states,
        )
        if size not in (weights.size, weights.shape[1]):
            raise ValueError(
                f"components has {size} states, but weights of shape {weights.shape} need {weights.size}, "
                f"or {weights.shape[1]} for all states to share."
            )
        self._assign(weights=stored(weights), components=components)

    @classmethod
    def spec(cls, family: object = None, num_components: int | None = None, **options: object) -> Spec:
        """Return the family for `fit`. Options other than `shared` go to the components' family."""
        options |= {} if num_components is None else {"num_components": num_components}
        return Spec(cls, {"family": as_spec(family), **options})

    @classmethod
    def template(
        cls,
        steps: Steps,
        num_states: int,
        family: Tree = None,
        num_components: int = 2,
        shared: bool = False,
        **options: Any,
    ) -> Self:
        size = read_count(num_components, "num_components")
        components = family.template(steps, size if shared else num_states * size, **options)
        return cls(np.full((num_states, size), 1 / size), components)

    @property
    def num_states(self) -> int:
        return self.weights.shape[-2]

    @property
    def is_shared(self) -> bool:
        """Whether all states draw from the same components."""
        return self.components.num_states != self.weights.size

    def members(self) -> dict[str, Part]:
        return {"weights": as_part(self.weights), "components": self.components}

    def _joint(self, x: Tree) -> Array:
        """Return log p(component, x | state), [M, K, n]."""
        scores = self.components.log_density(x).T
        scores = scores.reshape(len(scores) // self.weights.shape[1], self.weights.shape[1], scores.shape[1])
        return (log_probabilities(self.weights)[..., None] + scores).swapaxes(0, 1)

    def by_component(self, weights: Array) -> Array:
        """Return weights [M, K, n] as the components take them."""
        return weights.sum(1).T if self.is_shared else lax.collapse(weights.swapaxes(0, 1), 0, 2).T

    def log_density(self, x: Tree) -> Array:
        return jnp.where(self.observed(x)[None], LOG.sum(self._joint(x)), 0).T

    def responsibilities(self, x: Tree, weights: Array) -> Array:
        """Return the joint posterior of component and state, [M, K, n], from that of the states, [n, K]."""
        joint = self._joint(x)
        return jnp.exp(LOG.divide(joint, LOG.sum(joint)[None])) * weights.T[None]

    def statistics(self, x: Tree, weights: Array) -> dict[str, Tree]:
        return self.statistics_of(x, self.responsibilities(x, weights))

    def statistics_of(self, x: Tree, shares: Array) -> dict[str, Tree]:
        """Return the statistics, given the joint weights of component and state, [M, K, n]."""
        shares *= self.observed(x)[None, None]
        return {"weights": shares.sum(2).T, "components": self.components.statistics(x, self.by_component(shares))}

    def start(self, key: Array, x: Tree, weights: Array) -> Self:
        size, points = self.weights.shape[1], self.coordinates(key, x)
        pools = (weights.sum(1, keepdims=True) if self.is_shared else weights) * self.observed(x)[:, None]

        def split(draws: Array, pool: Array) -> Array:
            return memberships(cluster(draws, standardize(points, pool), pool, None, 4), size, pool)

        members = jax.vmap(split, (0, 1))(jax.random.uniform(key, (pools.shape[1], size, 2)), pools)  # [K, n, M]
        shares = einsum("nm,nk->km", members[0], weights) if self.is_shared else members.sum(1)
        shares = estimate_probabilities(shares, self.weights) + 0.5 / size
        components = self.components.start(key, x, lax.collapse(members.swapaxes(0, 1), 1, 3))
        weights = estimate_probabilities(shares * (self.weights > 0), self.weights)
        return self.replace_unchecked(weights=weights, components=components)

    def sample(self, key: Array, states: Array, covariates: Tree = None) -> Tree:
        choice_key, value_key = jax.random.split(key)
        choices = jax.random.categorical(choice_key, safe_log(self.weights)[states])
        chosen = choices if self.is_shared else states * self.weights.shape[1] + choices
        return self.components.sample(value_key, chosen, covariates)

    def at_step(self, covariates: Tree) -> Tree:
        table = self.by_component(self.weights.T[..., None] * jnp.eye(self.num_states)[None])
        return map_components(lambda own: own.mixed(table, self.weights.shape[1]), super().at_step(covariates))

    def levels(self, x: Tree) -> Array:
        levels = self.components.levels(x)
        return (self.weights[..., None] * levels.reshape(-1, self.weights.shape[1], levels.shape[1])).sum(1)

    def tails(self, x: Tree) -> Tree:
        log_weights = np.log(exact(self.weights))[None]

        def mix(own: Tails) -> Tails:
            by_state = (each.reshape(len(each), -1, log_weights.shape[2], *each.shape[2:]) for each in own)
            return Tails(*by_state).mixed(log_weights)

        return map_tails(mix, tails_of(self.components, x))

    def permute(self, order: Array) -> Self:
        size = self.weights.shape[1]
        places = (order[:, None] * size + jnp.arange(size)[None]).ravel()
        components = self.components if self.is_shared else self.components.permute(places)
        return self.replace_unchecked(weights=self.weights[order], components=components)
