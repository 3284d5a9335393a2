"""A tree: its shape and names are static, and its branch lengths are parameters."""

import collections
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jax import Array

from jhmm.parameters.checks import read_count, read_nonnegative, stored
from jhmm.parameters.constraints import Constraint, Positive
from jhmm.parameters.fields import parameter
from jhmm.parameters.part import Part
from jhmm.parameters.rules import Rules
from jhmm.phylo.syntax import quoted
from jhmm.struct import static

DEFAULT_LENGTH = 0.1


def read_species(names: Iterable[str]) -> tuple[str, ...]:
    """Check the names of species."""
    names = tuple(names)
    for place, name in enumerate(names):
        if not isinstance(name, str) or not name:
            raise ValueError(f"The name of species {place} is {name!r}, but every species needs a name, as text.")
    if repeated := [name for name, count in collections.Counter(names).items() if count > 1]:
        raise ValueError(f"The names {repeated} occur more than once; give every species a name of its own.")
    return tuple(map(str, names))


def children_of(parents: Sequence[int]) -> list[list[int]]:
    """Return the children of every node."""
    children: list[list[int]] = [[] for _ in range(len(parents) + 1)]
    for node, parent in enumerate(parents):
        children[parent].append(node)
    return children


class Branches(Positive):
    """Lengths, each of which keeps its ratio to that of its leader."""

    leaders: tuple[int, ...] = static(default=())

    def value(self, free: Array) -> Array:
        return super().value(free[np.array(self.leaders)])

    def _leads(self) -> np.ndarray:
        return np.array(self.leaders) == np.arange(len(self.leaders))

    def count(self, shares: Array) -> Array:
        return (shares * self._leads()).sum()

    def independent(self) -> Array:
        return super().independent() & self._leads()


class Tree(Part):
    """A tree of N species with B branches, usually from `read_tree`. A node may have any number of children.

    Args:
        names: The species, which are nodes 0 to N - 1. The internal nodes follow, and the root is node B.
        parents: The parent of each node except the root, [B]. A parent must have a higher number than its children.
        lengths: The length of the branch above each of those nodes, [B], in substitutions per site. The default is 0.1.

    >>> from jhmm import phylo
    >>> phylo.Tree(["human", "mouse", "rat"], [4, 3, 3, 4], [0.2, 0.07, 0.08, 0.15]).to_newick()
    '(human:0.2,(mouse:0.07,rat:0.08):0.15);'
    """

    names: tuple[str, ...] = static()
    parents: tuple[int, ...] = static()
    lengths: Array = parameter("nonnegative", axes="B")

    def __init__(self, names: Iterable[str], parents: Iterable[int], lengths: Any = None) -> None:
        names = read_species(names)
        parents = tuple(read_count(parent, f"parents[{node}]", least=0) for node, parent in enumerate(parents))
        if len(names) < 2:
            raise ValueError(f"The tree has only the species {list(names)}, but needs at least two.")
        for node, parent in enumerate(parents):
            if not max(node + 1, len(names)) <= parent <= len(parents):
                raise ValueError(
                    f"parents[{node}] is {parent}, but must be an inner node, from {len(names)} to {len(parents)}, "
                    "with a higher number than its child."
                )
        if len(set(parents)) != len(parents) + 1 - len(names) or parents.count(len(parents)) < 2:
            raise ValueError("parents must give every inner node a child, and the root at least two.")
        lengths = np.full(len(parents), DEFAULT_LENGTH) if lengths is None else lengths
        lengths = read_nonnegative(lengths, "lengths", "B")
        if len(lengths) != len(parents):
            raise ValueError(f"lengths has {len(lengths)} entries, but the tree has {len(parents)} branches.")
        self._assign(names=names, parents=parents, lengths=stored(lengths))

    def node(self, name: str, *others: str) -> int:
        """Return the node number of a species, or of the most recent common ancestor of several."""
        if unknown := [each for each in (name, *others) if each not in self.names]:
            raise ValueError(f"The tree has no species {unknown}; it has {list(self.names)}.")
        nodes = set(map(self.names.index, (name, *others)))
        while len(nodes) > 1:
            lowest = min(nodes)
            nodes = nodes - {lowest} | {self.parents[lowest]}
        return nodes.pop()

    def own_constraints(self, rules: Rules) -> dict[str, Constraint]:
        """Where only two branches meet, the data identify only their sum, so without a prior they keep their ratio."""
        children, groups = children_of(self.parents), np.arange(len(self.parents))
        if len(children[-1]) == 2:
            groups[children[-1][0]] = children[-1][1]
        for node in reversed(range(len(self.parents))):
            if len(children[node]) == 1:
                groups[children[node][0]] = groups[node]
        own = np.arange(len(groups))
        if "lengths" in rules.priors:
            groups = own
        elif (pattern := rules.pattern("lengths")) is not None:  # one that is frozen or tied tells the other apart
            groups = np.where(np.isin(groups, groups[pattern.frozen | pattern.tied]), own, groups)
        return {"lengths": Branches(self.lengths, tuple(groups.tolist()))}

    def to_newick(self) -> str:
        """Return the tree as Newick text."""
        lengths = np.asarray(self.lengths)
        subtrees = {node: (node, _label(name)) for node, name in enumerate(self.names)}  # the first species, the text
        for node, children in list(enumerate(children_of(self.parents)))[len(self.names) :]:
            parts = sorted((*subtrees.pop(child), lengths[child]) for child in children)
            subtrees[node] = parts[0][0], "(" + ",".join(f"{text}:{length!s}" for _, text, length in parts) + ")"
        return subtrees[len(self.parents)][1] + ";"


def require_tree(tree: object) -> None:
    """Refuse what is not a `Tree`."""
    if not isinstance(tree, Tree):
        raise ValueError(f"tree is a {type(tree).__name__}, but must be a phylo.Tree, as phylo.read_tree gives.")


def _label(name: str) -> str:
    return quoted(name) if re.search(r"[\s()\[\]'\":;,=]", name) else name
