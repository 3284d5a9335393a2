"""Dynamic Bayesian networks of discrete hidden variables."""

import graphlib
import math
from collections.abc import Mapping
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial

from jhmm.chain.definition import Chain
from jhmm.chain.expectations import Expected
from jhmm.chain.network import ROWS, Network, largest_table
from jhmm.chain.semirings import aligned
from jhmm.chain.views import View
from jhmm.data.arrays import to_array
from jhmm.data.containers import Steps
from jhmm.emissions.base import Emission
from jhmm.emissions.independent import Channels, require_emission
from jhmm.emissions.scoring import for_data
from jhmm.memory import require_states
from jhmm.models.base import Generative, Moves, Statistics
from jhmm.models.slices import Hidden, Parents, Slice, leaf_weights
from jhmm.models.starts import Draw, rough_conditional
from jhmm.parameters.checks import read_probabilities, stored
from jhmm.parameters.composite import as_part
from jhmm.parameters.part import Part, Problem
from jhmm.parameters.tables import log_probabilities
from jhmm.struct import Tree, static

Edges = tuple[tuple[str, tuple[str, ...]], ...]
_FEWER = "Link fewer variables across slices, or for independent chains use FactorialHMM with jhmm.mean_field."


def _read_edges(edges: Any, children: list[str], hidden: list[str], argument: str) -> dict[str, tuple[str, ...]]:
    """Return the parents of each of the children."""
    edges = {child: (own,) if isinstance(own, str) else tuple(own) for child, own in dict(edges or {}).items()}
    for child, own in edges.items():
        if child not in children:
            raise ValueError(f"{argument} has an entry for {child!r}, but only {children} can have one.")
        if unknown := [parent for parent in own if parent not in hidden]:
            raise ValueError(f"{child!r} has the unknown parent {unknown[0]!r}; the hidden variables are {hidden}.")
        if len(set(own)) < len(own):
            raise ValueError(f"{child!r} lists a parent twice in {argument}: {own}.")
    return {child: edges.get(child, ()) for child in children}


class DBN(Generative):
    """A dynamic Bayesian network of named variables. The hidden ones are discrete, and the observed ones are leaves.

    A slice is the set of all variables at one step. An observation is a dict or a table of the leaves. Results and
    labels are dicts of the hidden variables. The cost of a step grows with the number of joint states of the variables
    that link two slices, and each other variable adds only the size of its own table.

    Args:
        tables: For each hidden variable, its distribution given its parents. The table has an axis for each parent in
            `previous`, then one for each parent in `parents`, and last one for the variable itself.
        emissions: For each leaf, a family with a state for each joint state of its parents. The last parent's state
            varies fastest.
        parents: For a hidden variable or a leaf, the hidden variables in the same slice that it depends on.
        previous: For a hidden variable, the hidden variables in the previous slice that it depends on.
        initials: For each key of `previous`, its table in the first slice, which lacks the axes for the previous slice.

    >>> import jhmm
    >>> model = jhmm.DBN(
    ...     {"rain": [[0.7, 0.3], [0.3, 0.7]]},
    ...     {"umbrella": jhmm.emissions.Bernoulli([0.2, 0.9])},
    ...     parents={"umbrella": ["rain"]},
    ...     previous={"rain": ["rain"]},
    ...     initials={"rain": [0.5, 0.5]},
    ... )
    >>> jhmm.viterbi(model, {"umbrella": [1, 1, 0, 1, 1]}).states["rain"].tolist()
    [1, 1, 0, 1, 1]
    """

    tables: dict[str, Array]
    emissions: dict[str, Emission]
    initials: dict[str, Array]
    parents: Edges = static()
    previous: Edges = static()
    observed = "emissions"

    def __init__(
        self,
        tables: Mapping[str, Any],
        emissions: Mapping[str, Emission],
        parents: Any = None,
        previous: Any = None,
        initials: Any = None,
    ) -> None:
        hidden, leaves, initials = sorted(tables), sorted(emissions), dict(initials or {})
        if not leaves or set(hidden) & set(leaves):
            raise ValueError(f"emissions names {leaves}, but must name at least one leaf, and no hidden variable.")
        parents = _read_edges(parents, hidden + leaves, hidden, "parents")
        previous = _read_edges(previous, hidden, hidden, "previous")
        try:
            graphlib.TopologicalSorter(parents).prepare()
        except graphlib.CycleError as error:
            raise ValueError(
                f"parents has a cycle within one slice: {' -> '.join(map(repr, error.args[1]))}."
            ) from None
        moving = {name for name in hidden if previous[name]}
        if not moving:
            raise ValueError("previous links no variable to the slice before; for independent rows, use jhmm.Mixture.")
        if odd := sorted(moving ^ initials.keys()):
            raise ValueError(f"{odd[0]!r} needs a table in initials if, and only if, it has parents in previous.")
        tables = {name: to_array(table, f"tables[{name!r}]") for name, table in tables.items()}
        initials = {name: to_array(table, f"initials[{name!r}]") for name, table in initials.items()}
        sizes = {name: (np.shape(tables[name]) or (0,))[-1] for name in hidden}

        def read(table: Any, name: str, argument: str, given: tuple[str, ...]) -> Array:
            shape = tuple(sizes[variable] for variable in (*given, name))
            if np.shape(table) != shape:
                raise ValueError(
                    f"{argument}[{name!r}] has shape {np.shape(table)}, but the parents {given} need {shape}."
                )
            return stored(read_probabilities(table, f"{argument}[{name!r}]", None))

        for name in leaves:
            size = require_emission(emissions[name], f"emissions[{name!r}]").num_states
            needed = math.prod(map(sizes.__getitem__, parents[name]))
            if size != needed:
                raise ValueError(
                    f"emissions[{name!r}] has {size} states, but its parents {parents[name]} have {needed}."
                )
        self._assign(
            tables={name: read(tables[name], name, "tables", previous[name] + parents[name]) for name in hidden},
            emissions=dict(emissions),
            initials={name: read(table, name, "initials", parents[name]) for name, table in initials.items()},
            parents=tuple(parents.items()),
            previous=tuple(previous.items()),
        )
        inside = self._inside(lambda table: table)
        require_states(self.num_states, _FEWER)
        require_states(self._operator(lambda table: table).width, _FEWER)
        require_states(largest_table(inside.flat(inside.scopes(hidden)), (*inside.linking, ROWS), sizes), _FEWER)

    @property
    def linking(self) -> tuple[str, ...]:
        """The variables that the chain runs over: those with an edge between slices, and their ancestors."""
        parents, found = dict(self.parents), {name for child, own in self.previous if own for name in (child, *own)}
        while more := {parent for name in found for parent in parents[name]} - found:
            found |= more
        return tuple(sorted(found))

    def _shape(self) -> tuple[int, ...]:
        return tuple(self.tables[name].shape[-1] for name in self.linking)

    @property
    def num_states(self) -> int:
        """The number of joint states of the linking variables."""
        return math.prod(self._shape())

    @property
    def is_stacked(self) -> bool:
        return any(table.ndim > len(dict(self.parents)[name]) + 1 for name, table in self.initials.items())

    def _inside(self, log: Any = log_probabilities) -> Slice:
        linking, sizes = self.linking, tuple((name, self.tables[name].shape[-1]) for name in sorted(self.tables))
        local = {name: log(table) for name, table in self.tables.items() if name not in linking}
        return Slice(local, self.observer, self.parents, sizes, linking)

    def _operator(self, log: Any = log_probabilities) -> Network:
        linking, parents, previous = self.linking, dict(self.parents), dict(self.previous)
        scopes = tuple(
            (
                *map(linking.index, previous[name]),
                *(len(linking) + linking.index(now) for now in (*parents[name], name)),
            )
            for name in linking
        )
        return Network(tuple(log(self.tables[name]) for name in linking), self._shape(), scopes)

    @property
    def view(self) -> View:
        return Hidden(self._shape(), tuple(range(len(self.linking))), self.linking, self._inside())

    @property
    def emitting(self) -> View:
        return Parents(**vars(self.view))

    @property
    def observer(self) -> Channels:
        return Channels.unchecked(parts=self.emissions)

    def members(self) -> dict[str, Part]:
        return {"initials": as_part(self.initials), "tables": as_part(self.tables), "emissions": self.observer}

    def _first_scope(self, name: str) -> tuple[str, ...]:
        return (*dict(self.parents)[name], name)

    def dynamics(self) -> Chain:
        first = self.tables | self.initials
        terms = (
            aligned(log_probabilities(first[name]), self._first_scope(name), self.linking) for name in self.linking
        )
        return Chain(jnp.ravel(sum(terms)), self._operator(), None, self.view)

    def chain(self, inputs: Steps) -> Chain:
        self.view.label_sizes(inputs.labels or {})
        inside = self._inside().replace(emission=for_data(self.observer, inputs))
        best = Partial(Slice.best_scores, inside) if inside.log_tables else None
        return self.dynamics().replace(scorer=Partial(Slice.scores, inside), best_scorer=best)

    def summarize_moves(self, expected: Expected) -> tuple[Any, Any]:
        linking, starts = self.linking, expected.initial.reshape(self._shape())
        first = {
            name: jnp.einsum(starts, range(len(linking)), list(map(linking.index, self._first_scope(name))))
            for name in linking
        }
        moves = {
            name: counts + (0 if name in self.initials else first[name])
            for name, counts in zip(linking, expected.transition, strict=True)
        }
        return {name: first[name] for name in self.initials}, moves

    def summarize(self, expected: Expected) -> Statistics:
        inside = self._inside().replace(emission=for_data(self.observer, expected.inputs))
        posterior = inside.posterior(expected.marginals, expected.inputs)
        starts, moves = self.summarize_moves(expected)
        leaves = inside.emission.statistics(inside.emission.read(expected.inputs), leaf_weights(posterior))
        return Statistics(starts, moves | posterior["tables"], leaves)

    def problems_of_moves(self, starts: Tree, moves: Tree) -> dict[str, Problem]:
        return self.by_member(initials=starts, tables=moves)

    def moves_to_show(self, covariates: Tree) -> dict[str, Moves]:
        previous, parents = dict(self.previous), dict(self.parents)
        given = {name: [*(f"previous {each}" for each in previous[name]), *parents[name]] for name in self.initials}
        return {name: Moves(self.tables[name], ", ".join(own)) for name, own in given.items()}

    def start(self, draw: Draw) -> Self:
        names, previous = sorted(self.tables), dict(self.previous)
        stays, *noises = draw.uniforms(len(names), *(self.tables[name].size for name in names))
        tables = {
            name: rough_conditional(
                self.tables[name], noise, stay, previous[name].index(name) if name in previous[name] else None
            )
            for name, noise, stay in zip(names, noises, stays, strict=True)
        }
        known, parents = draw.rows.steps.labels or {}, dict(self.parents)
        labels = {name: known.get(parents[name][0]) if len(parents[name]) == 1 else None for name in self.emissions}
        return self.replace_unchecked(tables=tables, emissions=draw.channels(self.observer, labels))
