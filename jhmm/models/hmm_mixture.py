"""A mixture of HMMs, from one of which each whole sequence comes."""

import operator
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.tree_util import Partial
from jax.typing import ArrayLike

from jhmm.chain.definition import Chain
from jhmm.chain.expectations import Expected
from jhmm.chain.operators import Compound, Operator, Step
from jhmm.chain.semirings import Semiring
from jhmm.chain.views import Lookup, View
from jhmm.clustering import cluster, memberships, standardize
from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission
from jhmm.emissions.independent import require_emission
from jhmm.initials.base import as_initial, entering
from jhmm.initials.softmax import Softmax
from jhmm.models.base import Generative, Moves
from jhmm.models.hmm import HMM
from jhmm.models.markovian import for_each, initial_of, moves_of, structure_of
from jhmm.models.starts import Blueprint, Draw, MakeEmission, instance_of, is_template
from jhmm.numerics import einsum, safe_divide
from jhmm.parameters.checks import read_count, read_probabilities, stored
from jhmm.parameters.part import Part, Problem, Spec
from jhmm.parameters.tables import estimate_probabilities, log_probabilities, rough_table
from jhmm.struct import Tree
from jhmm.transitions.base import InnerStates, Transition
from jhmm.transitions.dense import Dense, as_transition


class _Blocks(Operator):
    """A matrix with the blocks [C, K, K] on its diagonal."""

    @property
    def num_states(self) -> int:
        return self.log_weights[..., 0].size

    @property
    def largest_matrix(self) -> int:
        return self.log_weights.shape[-1]

    def step(self, semiring: Semiring, reverse: bool = False) -> Step:
        matrices = semiring.from_log(self.log_weights if reverse else self.log_weights.mT)
        return lambda values, inputs: jax.vmap(semiring.matvec)(
            matrices, values.reshape(*matrices.shape[:2], -1)
        ).reshape(values.shape)


class _Diagonal(Compound):
    """A matrix with any operators of one size on its diagonal."""

    @property
    def reads_inputs(self) -> bool:
        return any(block.reads_inputs for block in self.parts)

    @property
    def num_states(self) -> int:
        return sum(block.num_states for block in self.operators())

    @property
    def width(self) -> int:
        return sum(block.width for block in self.operators())

    def step(self, semiring: Semiring, reverse: bool = False) -> Step:
        steps = [block.step(semiring, reverse) for block in self.operators()]
        return lambda values, inputs: jnp.concatenate(
            [step(own, inputs) for step, own in zip(steps, jnp.split(values, len(steps)), strict=True)]
        )


def _opening(of_clusters: Callable[[Steps], Array], log_initial: Array, inputs: Steps) -> Array:
    """Give each inner state its cluster's log-probability, [S, n]."""
    log_probs = of_clusters(inputs)
    return jnp.repeat(log_probs, len(log_initial) // len(log_probs), 0)


class HMMMixture(Generative):
    """A mixture of HMMs: each whole sequence belongs to one of C clusters, and follows that cluster's HMM of K states.

    Results and labels are dicts with the keys `"cluster"` and `"state"`. `jhmm.cluster_marginals` gives the posterior
    of each sequence's cluster.

    Args:
        weights: The clusters' probabilities, [C], or a `jhmm.Softmax` of the covariates at each sequence's first
            step. To learn the latter, give `fit` that class as `weights=`.
        initials: Each cluster's distribution of the first state, [C, K].
        transitions: Each cluster's matrix, [C, K, K], or a structure from `jhmm.transitions` for each cluster.
        emission: A family with C K states, of which number c K + k is state k of cluster c. With only K states, all
            clusters share it.
    """

    weights: Array | Softmax
    initials: Array
    transitions: Array | tuple[Transition, ...]
    emission: Emission
    bare = ("weights", "initials", "transitions")
    options = ("num_clusters", "weights", "initial", "transition", "shared_emission")

    def __init__(self, weights: Any, initials: Any, transitions: Any, emission: Emission) -> None:
        if not isinstance(weights, Softmax):
            weights = stored(read_probabilities(weights, "weights", "C"))
        count, initials = as_initial(weights).num_states, read_probabilities(initials, "initials", "C, K")
        if any(isinstance(each, Transition) for each in for_each(transitions, count, "transitions", 2)):
            transitions = tuple(map(as_transition, for_each(transitions, count, "transitions", 2)))
            if len({(each.inner.shown.shape, each.inner.emitting.shape) for each in transitions}) > 1:
                raise ValueError("The transitions of all clusters must have the same number of states, and order.")
            shape = (len(transitions), *2 * [transitions[0].num_states])
        else:
            transitions = stored(read_probabilities(transitions, "transitions", "C, K, K"))
            shape = transitions.shape
        self._assign(weights=weights, initials=stored(initials), transitions=transitions, emission=emission)
        size, own = require_emission(emission, "emission").num_states, self._inner().emitting.sizes()
        if shape != (count, *2 * initials.shape[1:]) or len(initials) != count or size not in (own, count * own):
            raise ValueError(
                f"weights has shape {(count,)}, initials {initials.shape} and transitions {shape}, and emission "
                f"has {size} states, but they must be [C], [C, K] and [C, K, K], with C K states, or K to share."
            )

    def _structures(self) -> tuple[Transition, ...]:
        if isinstance(self.transitions, tuple):
            return self.transitions
        return tuple(Dense.unchecked(matrix=matrix) for matrix in self.transitions)

    def _inner(self) -> InnerStates:
        """Return the states within one cluster."""
        plain = View(self.initials.shape[-1:])
        return self.transitions[0].inner if isinstance(self.transitions, tuple) else InnerStates(plain, plain)

    @property
    def shares_emission(self) -> bool:
        """Whether all clusters emit alike."""
        return self.emission.num_states == self._inner().emitting.sizes()

    def component(self, number: int) -> HMM:
        """Return one cluster's HMM."""
        states = jnp.arange(self.emission.num_states).reshape(-1, self._inner().emitting.sizes())
        own = self.emission if self.shares_emission else self.emission.permute(states[number])
        return HMM(self.initials[number], self.transitions[number], own)

    @classmethod
    def blueprint(
        cls,
        make_emission: MakeEmission,
        steps: Steps,
        num_states: int,
        num_clusters: Any = None,
        weights: ArrayLike | type[Softmax] | Spec | Softmax | None = None,
        initial: Any = None,
        transition: Any = Dense,
        shared_emission: bool = False,
        **_: Any,
    ) -> Blueprint:
        count = read_count(num_clusters, "num_clusters")
        given = for_each(transition, count, "transition", 2)
        structures = [structure_of(each, steps, num_states) for each in given]
        initials = [
            initial_of(*pair, steps) for pair in zip(for_each(initial, count, "initial", 1), structures, strict=True)
        ]
        if any(isinstance(each, Part) for each in initials):
            raise ValueError("The initial distributions of an HMMMixture are probabilities.")
        transitions = (
            [each.as_matrix() for each in structures] if all(type(each) is Dense for each in structures) else structures
        )
        emission = make_emission(structures[0].inner.emitting.sizes() * (1 if shared_emission else count))
        # Clusters that began with the same moves and one emission would stay alike.
        is_drawn = all(map(is_template, given)) or (shared_emission and all(each is transition for each in given))
        shares = np.full(count, 1 / count) if weights is None else instance_of(weights, steps, count)
        return Blueprint(
            cls(shares, initials, transitions, emission),
            frozenset({"transitions"} if is_drawn else ()),
            False,
        )

    def start(self, draw: Draw) -> Self:
        """Return a start that clusters sequences by level, spread and pace of change, and then each cluster's steps."""
        (count, size), rows = self.initials.shape, draw.rows
        is_array = not isinstance(self.transitions, tuple)
        sizes = [count * size * size] if is_array else [each.noise_size + 1 for each in self._structures()]
        *noises, across, within = draw.uniforms(*sizes, 2 * count, 2 * count * size)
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

        by_cluster = memberships(clusters, count, rows.weights)
        if self.shares_emission:
            states = split(within[: 2 * size].reshape(size, 2), rows.weights)
            members = safe_divide(by_cluster, rows.weights[:, None])[..., None] * states[:, None]
        else:
            members = jax.vmap(split, (0, 1), 1)(within.reshape(count, size, 2), by_cluster)
        fields: dict[str, Any] = {}
        if "emission" in draw.drawn:
            own = members.sum(1, keepdims=True) if self.shares_emission else members
            own = jnp.tile(own, (1, 1, self._inner().emitting.sizes() // size))
            fields["emission"] = self.emission.start(draw.key, x, lax.collapse(own, 1, 3))
        if "transitions" in draw.drawn and isinstance(self.transitions, tuple):
            pairs = zip(self.transitions, noises, strict=True)
            fields["transitions"] = tuple(each.start(0.9 * noise[0], noise[1:]) for each, noise in pairs)
        elif "transitions" in draw.drawn and not isinstance(self.transitions, tuple):
            moves = einsum("nci,ncj->cij", jnp.roll(members, 1, 0), members * (continues > 0)[:, None, None])
            seen = (estimate_probabilities(moves, self.transitions) + 0.3 / size) * (self.transitions > 0)
            fields["transitions"] = rough_table(seen, noises[0], 0.0, False)
        return self.replace_unchecked(**fields)

    @property
    def num_states(self) -> int:
        """The number of pairs of a cluster and a state, C K."""
        return self.initials.shape[-2] * self.initials.shape[-1]

    @property
    def is_stacked(self) -> bool:
        return self.initials.ndim > 2

    @property
    def view(self) -> View:
        own = self._inner().shown
        return View((len(self.initials), *own.shape), (0, len(own.shape)), ("cluster", "state"))

    @property
    def emitting(self) -> View:
        count, own = len(self.initials), self._inner().emitting
        if self.shares_emission:
            return View((count, *own.shape), len(own.shape))
        if own.size == own.sizes():
            return View((count * own.size,))
        targets = own.sizes() * np.arange(count)[:, None] + np.arange(own.size) % own.sizes()
        return Lookup((count * own.size,), targets=tuple(targets.ravel().tolist()))

    def dynamics(self) -> Chain:
        clusters = View(self.initials.shape[:1])
        log_weights, varying = as_initial(self.weights).opening(InnerStates(clusters, clusters), None)
        by_state = log_weights[:, None] + log_probabilities(self.initials)
        log_initial = jax.vmap(lambda own: entering(own, self._inner()))(by_state).ravel()
        opening = varying and Partial(_opening, varying, log_initial)
        if not isinstance(self.transitions, tuple):
            return Chain(log_initial, _Blocks(log_probabilities(self.transitions)), None, self.view, None, opening)
        blocks = _Diagonal.of([each.operator() for each in self.transitions])
        return Chain(log_initial, blocks, None, self.view, None, opening)

    def summarize_moves(self, expected: Expected) -> tuple[Tree, Tree]:
        count, shown = len(self.initials), self._inner().shown
        starts = shown.marginals(expected.initial.reshape(count, -1), None)
        if isinstance(self.weights, Softmax):
            starts = self.weights.statistics(expected, View((count, shown.size), 0), None), starts
        if not isinstance(self.transitions, tuple):
            return starts, expected.transition
        moves = (each.statistics(expected.of_moves(operator.itemgetter(c))) for c, each in enumerate(self.transitions))
        return starts, tuple(moves)

    def problems_of_moves(self, starts: Tree, moves: Tree) -> dict[str, Problem]:
        clusters, states = starts if isinstance(self.weights, Softmax) else (starts.sum(1), starts)
        return self.by_member(weights=clusters, initials=states, transitions=moves)

    def dwell_times(self, covariates: Tree) -> Array:
        return jnp.stack([each.dwell_times(covariates) for each in self._structures()], -2)

    def moves_to_show(self, covariates: Tree) -> dict[int, Moves]:
        return {c: moves_of(each, covariates) for c, each in enumerate(self._structures())}
