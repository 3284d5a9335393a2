"""Parse a tree in Newick text, alone or within NEXUS.

Biopython builds the tree. It skips what it does not know and takes tokens in any order, so they are checked first.
"""

import io
import re
from typing import NamedTuple

from jhmm.extras import import_extra
from jhmm.phylo.syntax import QUOTED, only_tree, place_in, statements, unquoted, without_comments
from jhmm.phylo.trees import DEFAULT_LENGTH, Tree

_WORD = r"""[^\s(),:;'"][^\s(),:;]*"""
# A name may hold spaces. A length may be cut by a line's end, as programs that wrap at a fixed width leave it.
_TOKEN = re.compile(
    rf"(?P<name>{QUOTED}|{_WORD}(?:[^\S\r\n]+{_WORD})*)|:\s*(?P<length>(?:[^\s(),:;]+(?:\r?\n)?)*)|\S",
)
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_COUNTS = re.compile(r"\s*\d+(\s+\d+)?\s+(?=\()")  # of species and trees, with which PAML and PHYLIP begin a file
_MAY_FOLLOW = {
    "(": ("(", "species"),
    ",": ("(", "species"),
    ")": ("label", "length", ",", ")"),
    "species": ("length", ",", ")"),
    "label": ("length", ",", ")"),
    "length": (",", ")"),
}


class Tokens(NamedTuple):
    """A tree whose syntax is sound."""

    skeleton: str  # Newick text without labels, in which each species is its number
    species: list[str]
    labels: list[str]  # of inner nodes, such as support values


def _fault(before: str, kind: str, depth: int) -> str | None:
    """Return why a token of some kind cannot follow the one before, within `depth` parentheses."""
    if kind in "'\"":
        return "a quote is never closed, or a comma is missing. Write a name that has a quote as 'Baird''s tapir'"
    if kind not in _MAY_FOLLOW[before]:
        if before in "(,":
            return "every species needs a name; give one, or remove the extra comma"
        if kind == "length":
            return "a branch has a second length; remove one"
        return "a comma is missing" if depth else "this lies outside the tree; a tree is in one pair of parentheses"
    if kind in ",)" and not depth:
        return f"this {kind!r} lies outside all parentheses; a ( is missing"
    return None


def _read_length(text: str, match: re.Match[str]) -> float:
    number = "".join(match["length"].split())
    if not _NUMBER.fullmatch(number):
        place = place_in(text, match.start())
        raise ValueError(f"The branch length at {place} is {number!r}, but must be a number, and then , or ).")
    return float(number)


def read_tokens(text: str, start: int, stop: int) -> Tokens:
    """Check the one tree between two places in a text that has no comments."""
    pieces, species, labels = list[str](), list[str](), list[str]()
    before, depth = ",", 0
    for match in _TOKEN.finditer(text, start, stop):
        kind = match.lastgroup or match[0]
        if kind == "name":
            kind = "label" if before == ")" else "species"
        if fault := _fault(before, kind, depth):
            raise ValueError(f"This is not valid Newick: at {place_in(text, match.start())}, {fault}.")
        if kind == "species":
            pieces.append(str(len(species)))
            species.append(unquoted(match[0] if match[0][0] in "'\"" else " ".join(match[0].split())))
        elif kind == "label":
            labels.append(unquoted(match[0]))
        else:
            pieces.append(f":{_read_length(text, match)!r}" if kind == "length" else kind)
        before, depth = kind, depth + (kind == "(") - (kind == ")")
    if depth or not species:
        fault = f"with {depth} ( still open; add the missing )" if depth else "with no species"
        raise ValueError(f"This is not valid Newick: the tree ends at {place_in(text, stop)}, {fault}.")
    return Tokens("".join(pieces), species, labels)


def build_tree(tokens: Tokens) -> Tree:
    """Return the tree, without any stem above its first split, which changes no likelihood."""
    root = import_extra("Bio.Phylo", "phylo").read(io.StringIO(tokens.skeleton), "newick").root
    while len(root.clades) == 1:
        root = root.clades[0]
    backwards, waiting = [], [root]
    while waiting:  # Biopython's own walks recurse, which deep trees outgrow
        backwards.append(waiting.pop())
        waiting += backwards[-1].clades
    nodes = sorted(backwards, key=lambda node: not node.clades)[::-1]  # species first, and children before parents
    parents = {id(child): number for number, node in enumerate(nodes) for child in node.clades}
    lengths = [DEFAULT_LENGTH if node.branch_length is None else node.branch_length for node in nodes[:-1]]
    for number, length in enumerate(lengths):
        if length < 0:
            above = repr(tokens.species[number]) if number < len(tokens.species) else "an inner node"
            raise ValueError(f"The branch above {above} has the length {length}, but none can be negative; use 0.")
    return Tree(tokens.species, [parents[id(node)] for node in nodes[:-1]], lengths)


def newick_tree(text: str) -> Tree:
    """Return the one tree of a Newick text."""
    text = without_comments(text)
    counts = _COUNTS.match(text)
    return build_tree(read_tokens(text, *only_tree(statements(text, counts.end() if counts else 0))))
