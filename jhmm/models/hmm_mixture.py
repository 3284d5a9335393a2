"""A mixture of HMMs, from one of which each whole sequence comes."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jhmm.chain.definition import Chain
from jhmm.chain.expectations import Expected
from jhmm.chain.operators import Operator, Step
from jhmm.chain.semirings import Semiring
from jhmm.chain.views import View
from jhmm.clustering import cluster, memberships, standardize
from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission
from jhmm.emissions.independent import require_emission
from jhmm.models.base import Model, Statistics
from jhmm.models.hmm import HMM
from jhmm.models.starts import Blueprint, Draw, MakeEmission
from jhmm.numerics import einsum, safe_divide
from jhmm.parameters.checks import read_count, read_probabilities, stored
from jhmm.parameters.part import Rules
from jhmm.parameters.tables import estimate_probabilities, log_probabilities


class _Blocks(Operator):
    """A matrix with the blocks [C, K, K] on its diagonal."""

    @property
    def num_states(self) -> int:
        return self.log_weights[..., 0].size

    def step(self, semiring: Semiring, reverse: bool = False) -> Step:
        matrices = semiring.from_log(self.log_weights if reverse else self.log_weights.mT)
        return lambda values, inputs: jax.vmap(semiring.matvec)(
            matrices, values.reshape(*matrices.shape[:2], -1)
        ).reshape(values.shape)


class HMMMixture(Model):
    """Each sequence draws one of C clusters, and then follows that cluster's HMM of K states.

    Results and labels are dicts with the keys `"cluster"` and `"state"`. See `jhmm.cluster_marginals`.

    Args:
        weights: The clusters' probabilities, [C].
        initials: [C, K].
        transitions: [C, K, K].
        emission: One emission with C K states, in which cluster c's come at c K to c K + K - 1.
    """

    weights: Array
    initials: Array
    transitions: Array
    emission: Emission
    learned = ("weights", "initials", "transitions", "emission")

    def __init__(self, weights: Any, initials: Any, transitions: Any, emission: Emission) -> None:
        weights, initials = (
            read_probabilities(weights, "weights", "C"),
            read_probabilities(initials, "initials", "C, K"),
        )
        transitions, size = (
            read_probabilities(transitions, "transitions", "C, K, K"),
            require_emission(emission, "emission").num_states,
        )
        if (
            transitions.shape != weights.shape + 2 * initials.shape[1:]
            or len(initials) != len(weights)
            or size != initials.size
        ):
            raise ValueError(
                f"weights has shape {weights.shape}, initials {initials.shape} and transitions {transitions.shape}, "
                f"and emission has {size} states, but they must be [C], [C, K] and [C, K, K], with C K states."
            )
        self._assign(
            weights=stored(weights), initials=stored(initials), transitions=stored(transitions), emission=emission
        )

    def component(self, number: int) -> HMM:
        """Return one cluster's HMM."""
        own = self.emission.permute(jnp.arange(self.num_states).reshape(self.initials.shape)[number])
        return HMM(self.initials[number], self.transitions[number], own)

    @classmethod
    def blueprint(
        cls, make_emission: MakeEmission, steps: Steps, num_states: int, num_clusters: Any = None
    ) -> Blueprint:
        count = read_count(num_clusters, "num_clusters")
        initials, transitions = (np.full((count, *[num_states] * axes), 1 / num_states) for axes in (1, 2))
        model = cls(np.full(count, 1 / count), initials, transitions, make_emission(count * num_states))
        return Blueprint(model, frozenset({"transitions"}), False)

    def start(self, draw: Draw) -> Self:
        """Cluster sequences by their level, spread and pace of change, and then each cluster's steps."""
        (count, size), rows = self.initials.shape, draw.rows
        noise, across, within = draw.uniforms(self.transitions.size, 2 * count, 2 * count * size)
        x = self.emission.read(rows.steps)
        points = draw.points(self.emission, x)
        continues = (jnp.diff(rows.owners, prepend=-1) == 0) * rows.weights
        runs = jnp.cumsum(continues == 0) - 1

        def by_run(values: Array, weights: Array) -> Array:
            sums, totals = (jax.ops.segment_sum(each, runs, len(runs)) for each in (values * weights[:, None], weights))
            return safe_divide(sums, totals[:, None])[runs]

        paces = by_run(abs(points - jnp.roll(points, 1, 0)), continues)
        traits = jnp.concatenate([by_run(jnp.concatenate([points, abs(points)], 1), rows.weights), paces], 1)
        known = rows.steps.labels or {}
        clusters = cluster(
            across.reshape(count, 2),
            standardize(traits, rows.weights),
            rows.weights,
            known.get("cluster"),
            8 * (draw.attempt % 2),
        )

        def split(uniforms: Array, weights: Array) -> Array:
            return memberships(cluster(uniforms, points, weights, known.get("state"), 4), size, weights)

        members = jax.vmap(split, (0, 1), 1)(within.reshape(count, size, 2), memberships(clusters, count, rows.weights))
        fields: dict[str, Any] = {}
        if "emission" in draw.drawn:
            fields["emission"] = self.emission.start(draw.key, x, lax.collapse(members, 1, 3))
        if "transitions" in draw.drawn:
            moves = einsum("nci,ncj->cij", jnp.roll(members, 1, 0), members * (continues > 0)[:, None, None])
            rough = estimate_probabilities(moves, self.transitions) + 0.2 * (1 + noise.reshape(moves.shape)) / size
            fields["transitions"] = estimate_probabilities(rough * (self.transitions > 0), self.transitions)
        return self.replace_unchecked(**fields)

    @property
    def num_states(self) -> int:
        """C K."""
        return self.initials.shape[-2] * self.initials.shape[-1]

    @property
    def is_stacked(self) -> bool:
        return self.weights.ndim > 1

    @property
    def view(self) -> View:
        return View(self.initials.shape, (0, 1), ("cluster", "state"))

    @property
    def emitting(self) -> View:
        return View((self.num_states,))

    def dynamics(self) -> Chain:
        log_initial = log_probabilities(self.weights)[:, None] + log_probabilities(self.initials)
        return Chain(log_initial.ravel(), _Blocks(log_probabilities(self.transitions)), None, self.view)

    def summarize_moves(self, expected: Expected) -> tuple[Any, Any]:
        return expected.initial.reshape(self.initials.shape), expected.transition

    def update(self, statistics: Statistics, rules: Rules) -> Self:
        counts = statistics.initial.sum(1), statistics.initial, statistics.transition, statistics.emission
        return self.update_members(dict(zip(self.learned, counts, strict=True)), rules)
