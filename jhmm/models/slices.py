"""Inference inside one time slice of a dynamic Bayesian network.

The chain's state holds the *linking* variables: those at either end of an edge between slices, and their
ancestors. The other hidden ones are *local*. They are summed out of each step's scores, and found again from those.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jhmm.chain.network import ROWS, Scope, choose, contract
from jhmm.chain.semirings import LINEAR, LOG, MAX, Semiring
from jhmm.chain.views import View, label_scores
from jhmm.data.containers import Steps
from jhmm.emissions.independent import Channels
from jhmm.numerics import safe_log
from jhmm.struct import Struct, Tree, static

Factors = dict[str, dict[str, Array]]
"""Log weights by kind and name: local "tables", the "leaves" with their scores, and "labels" of hidden variables."""


class Slice(Struct):
    """The local tables and the observed leaves."""

    log_tables: dict[str, Array]
    emission: Channels
    parents: tuple[tuple[str, tuple[str, ...]], ...] = static()
    sizes: tuple[tuple[str, int], ...] = static()  # of all hidden variables
    linking: tuple[str, ...] = static()

    def scopes(self, labelled: Any) -> dict[str, dict[str, Scope]]:
        """Return the scope of each of the `Factors`."""
        parents = dict(self.parents)
        return {
            "tables": {name: (*parents[name], name) for name in self.log_tables},
            "leaves": {name: (*parents[name], ROWS) for name in self.emission.parts},
            "labels": {name: (name, ROWS) for name in labelled},
        }

    def _factors(self, steps: Steps | None, count: int) -> Factors:
        sizes, parents = dict(self.sizes), dict(self.parents)
        scores = {name: jnp.zeros((count, part.num_states)) for name, part in self.emission.parts.items()}
        labels = {name: jnp.zeros((sizes[name], count)) for name in self.log_tables}
        if steps is not None and steps.observations is not None:
            scores = self.emission.scores(steps)
            known, allowed = steps.labels or {}, steps.allowed or {}
            labels |= {name: label_scores(own, sizes[name], allowed.get(name)).T for name, own in known.items()}
        leaves = {name: own.T.reshape(*map(sizes.__getitem__, parents[name]), count) for name, own in scores.items()}
        return {"tables": self.log_tables, "leaves": leaves, "labels": labels}

    def flat(self, by_factor: dict[str, dict[str, Any]]) -> list[Any]:
        """Return factors, or their scopes, in one order."""
        return [by_factor[kind][name] for kind in sorted(by_factor) for name in sorted(by_factor[kind])]

    def _total(self, semiring: Semiring, factors: Factors) -> Array:
        scopes = self.flat(self.scopes(factors["labels"]))
        total = contract(semiring, self.flat(factors), scopes, (*self.linking, ROWS), dict(self.sizes))
        return jax.lax.collapse(total, 0, -1).T

    def scores(self, steps: Steps) -> Array:
        """Return the log-probability of what is seen, given each state of the chain, [n, S]."""
        return self._total(LOG, self._factors(steps, steps.num_rows))

    def best_scores(self, steps: Steps) -> Array:
        """As `scores`, with the local variables at their best."""
        return self._total(MAX, self._factors(steps, steps.num_rows))

    def posterior(self, weights: Array, steps: Steps | None) -> Factors:
        """Return each factor's expected counts, in its shape, from weights on the chain's states, [n, S]."""
        return jax.vjp(lambda factors: self._total(LOG, factors), self._factors(steps, len(weights)))[1](weights)[0]

    def complete(self, linking: dict[str, Array], steps: Steps | None, key: Array | None) -> dict[str, Array]:
        """Return all hidden variables, [n], given the linking ones: at their best, or with a key drawn."""
        first = linking[self.linking[0]]
        factors = self._factors(steps, len(first))
        values = choose(self.flat(factors), self.flat(self.scopes(factors["labels"])), linking, dict(self.sizes), key)
        return {name: jnp.where(first < 0, -1, states) for name, states in values.items()}


class Hidden(View):
    """Shows the local variables beside the linking ones."""

    inside: Slice = None  # type: ignore[assignment]

    def sizes(self) -> dict[str, int]:
        return dict(self.inside.sizes)

    def states(self, path: Array, inputs: Tree, key: Array | None = None) -> Any:
        linking = super().states(path, inputs)
        return self.inside.complete(linking, inputs, key) if self.inside.log_tables else linking

    def marginals(self, values: Array, inputs: Tree, semiring: Semiring = LINEAR) -> Any:
        linking = super().marginals(values, inputs, semiring)
        if not self.inside.log_tables:
            return linking
        local = self.inside.posterior(values if semiring is LINEAR else jnp.exp(values), inputs)["labels"]
        return linking | {
            name: local[name].T if semiring is LINEAR else safe_log(local[name].T) for name in self.inside.log_tables
        }


class Parents(Hidden):
    """Shows each observed leaf the joint state of its parents."""

    def sizes(self) -> dict[str, int]:
        return {name: part.num_states for name, part in self.inside.emission.parts.items()}

    def states(self, path: Array, inputs: Tree, key: Array | None = None) -> Any:
        hidden, sizes, parents = super().states(path, inputs, key), dict(self.inside.sizes), dict(self.inside.parents)
        joint = {name: jnp.zeros_like(path) for name in self.inside.emission.parts}
        for name in joint:
            for parent in parents[name]:
                joint[name] = joint[name] * sizes[parent] + hidden[parent]
        return joint

    def marginals(self, values: Array, inputs: Tree, semiring: Semiring = LINEAR) -> Any:
        weights = leaf_weights(self.inside.posterior(values if semiring is LINEAR else jnp.exp(values), inputs))
        return weights if semiring is LINEAR else jax.tree.map(safe_log, weights)


def leaf_weights(posterior: Factors) -> dict[str, Array]:
    """Return each leaf's weights on its own states, [n, K]."""
    return {name: own.reshape(math.prod(own.shape[:-1]), -1).T for name, own in posterior["leaves"].items()}
