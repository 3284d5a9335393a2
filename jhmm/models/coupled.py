"""Chains that each have their own observations, and move by each other's states."""

import math
from typing import Any, Self

import numpy as np
from jax import Array

from jhmm.chain.definition import Chain
from jhmm.chain.expectations import Expected
from jhmm.chain.network import Network
from jhmm.data.arrays import to_array
from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission
from jhmm.emissions.independent import Channels, require_emission
from jhmm.memory import require_states
from jhmm.models.base import Moves
from jhmm.models.markovian import for_each
from jhmm.models.several_chains import SeveralChains
from jhmm.models.starts import Blueprint, Draw, MakeEmission, rough_conditional
from jhmm.parameters.checks import read_probabilities, same_states, stored
from jhmm.parameters.part import Part, Problem
from jhmm.parameters.tables import log_probabilities
from jhmm.struct import Tree, static

_FEWER = "Give each chain fewer parents=, or fit groups of chains apart."


def _read_parents(parents: Any, count: int) -> tuple[tuple[int, ...], ...]:
    parents = [range(count)] * count if parents is None else parents
    if len(parents) != count:
        raise ValueError(f"parents has {len(parents)} entries, but there are {count} chains.")
    for m, own in enumerate(parents):
        if np.ndim(own) != 1 or len(set(own)) != len(own) or set(own) - set(range(count)):
            raise ValueError(f"parents[{m}] is {own!r}, but must list different chains from 0 to {count - 1}.")
    return tuple(tuple(map(int, own)) for own in parents)


class CoupledHMM(SeveralChains):
    """Coupled HMMs: M chains, each with its own observations, whose next states depend on each other's present states.

    An observation is a tuple with one part for each chain, and so are results and labels.

    Args:
        initials: For each chain m, its distribution of the first state, [K_m].
        transitions: For each chain m, a table [K_1, ..., K_M, K_m] of its next state given the states of all chains.
            With `parents`, it has a leading axis for each of the chain's parents only.
        emissions: For each chain, a family with K_m states.
        parents: For each chain, the numbers of the chains that it depends on, in the order of its table's axes. By
            default each depends on all.
    """

    transitions: tuple[Array, ...]
    emissions: tuple[Emission, ...]
    parents: tuple[tuple[int, ...], ...] = static(default=())
    observed = "emissions"
    bare = ("initials", "transitions")
    options = ("initial", "parents")

    def __init__(self, initials: Any, transitions: Any, emissions: Any, parents: Any = None) -> None:
        self._read_initials(initials, transitions=transitions, emissions=emissions)
        if any(isinstance(each, Part) for each in self.initials):
            raise ValueError("The initials of a CoupledHMM are probabilities, one array for each chain.")
        sizes, parents, tables = self.chain_sizes, _read_parents(parents, len(initials)), []
        for m, (table, emission) in enumerate(zip(transitions, emissions, strict=True)):
            size = require_emission(emission, f"emissions[{m}]").num_states
            same_states(**{f"initials[{m}]": sizes[m], f"emissions[{m}]": size})
            table = to_array(table, f"transitions[{m}]")
            shape = tuple(sizes[chain] for chain in (*parents[m], m))
            if np.shape(table) != shape:
                raise ValueError(
                    f"transitions[{m}] has shape {np.shape(table)}, but the parents {parents[m]} need {shape}."
                )
            tables.append(stored(read_probabilities(table, f"transitions[{m}]", None)))
        self._assign(transitions=tuple(tables), emissions=tuple(emissions), parents=parents)

    @classmethod
    def blueprint(
        cls,
        make_emission: MakeEmission,
        steps: Steps,
        num_states: Any,
        initial: Any = None,
        parents: Any = None,
        **_: Any,
    ) -> Blueprint:
        count = len(steps.observations) if isinstance(steps.observations, tuple) else 1
        sizes = num_states if isinstance(num_states, tuple) else (num_states,) * count
        if len(sizes) != count:
            raise ValueError(f"num_states is for {len(sizes)} chains, so data must be a tuple of as many parts.")
        parents = _read_parents(parents, count)
        require_states(math.prod(sizes), _FEWER)
        tables = [np.full([sizes[chain] for chain in (*own, m)], 1 / sizes[m]) for m, own in enumerate(parents)]
        given = zip(for_each(initial, count, "initial", 1), sizes, strict=True)
        model = cls(
            [np.full(size, 1 / size) if each is None else each for each, size in given],
            tables,
            make_emission(sizes),
            parents,
        )
        return Blueprint(model, frozenset({"transitions"}), False)

    def start(self, draw: Draw) -> Self:
        transitions = self.transitions
        if "transitions" in draw.drawn:
            stays, *noises = draw.uniforms(len(transitions), *(table.size for table in transitions))
            transitions = tuple(
                rough_conditional(table, noise, stay, own.index(m) if m in own else None)
                for m, (table, noise, stay, own) in enumerate(
                    zip(transitions, noises, stays, self.parents, strict=True)
                )
            )
        return self.replace_unchecked(
            transitions=transitions, emissions=draw.channels(self.observer, draw.rows.steps.labels)
        )

    @property
    def chain_sizes(self) -> tuple[int, ...]:
        return tuple(probs.shape[-1] for probs in self.initials)

    @property
    def is_stacked(self) -> bool:
        return self.initials[0].ndim > 1

    @property
    def observer(self) -> Channels:
        return Channels.unchecked(parts=self.emissions)

    def members(self) -> dict[str, Part]:
        return super().members() | {"emissions": self.observer}

    def dynamics(self) -> Chain:
        scopes = tuple((*own, len(self.parents) + m) for m, own in enumerate(self.parents))
        operator = Network(tuple(map(log_probabilities, self.transitions)), self.chain_sizes, scopes)
        require_states(operator.width, _FEWER)
        log_initial = self.view.spread(tuple(log_probabilities(probs)[None] for probs in self.initials))[0]
        return Chain(log_initial, operator, None, self.view)

    def summarize_moves(self, expected: Expected) -> tuple[Tree, Tree]:
        return tuple(counts[0] for counts in self.view.marginals(expected.initial[None], None)), expected.transition

    def problems_of_moves(self, starts: Tree, moves: Tree) -> dict[str, Problem]:
        return self.by_member(initials=starts, transitions=moves)

    def moves_to_show(self, covariates: Tree) -> dict[int, Moves]:
        names = (", ".join(f"chain {parent}" for parent in own) for own in self.parents)
        return dict(enumerate(map(Moves, self.transitions, names)))
