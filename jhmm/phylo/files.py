"""Read trees and alignments from files."""

import io
import os

from jhmm.data.text_files import text_of
from jhmm.extras import import_extra
from jhmm.phylo import maf, nexus, phylip
from jhmm.phylo.alignments import Alignment, require_same_species
from jhmm.phylo.newick import newick_tree
from jhmm.phylo.trees import Tree, read_species, require_tree


def parse_tree(text: str) -> Tree:
    """Parse a tree from Newick text or a NEXUS trees block. A missing branch length is set to 0.1.

    >>> from jhmm import phylo
    >>> phylo.parse_tree("((cat, dog):0.05, cow:0.2);").to_newick()
    '((cat:0.1,dog:0.1):0.05,cow:0.2);'
    """
    return nexus.nexus_tree(text) if nexus.HEADER.match(text) else newick_tree(text)


def read_tree(path: str | os.PathLike[str]) -> Tree:
    """Read one tree from a Newick or NEXUS file, which may be gzipped (`.gz`).

    The tree may be rooted or unrooted, and a node may have any number of children. A missing branch length is set
    to 0.1.
    """
    with text_of(path) as text:
        return parse_tree(text)


def _rows(text: str, tree: Tree, spellings: dict[str, str]) -> list[tuple[str, str]]:
    """Return the title and the letters of each row."""
    if text.startswith(">"):
        records = import_extra("Bio.SeqIO.FastaIO", "phylo").SimpleFastaParser(io.StringIO(text))
        return [(title.strip(), "".join(letters.split())) for title, letters in records]
    if nexus.HEADER.match(text):
        return nexus.nexus_rows(text, tuple(spellings))
    if phylip.HEADER.match(text):
        return phylip.phylip_rows(text, tree.names)
    if maf.HEADER.match(text):
        rows = maf.maf_rows(text, spellings)
        found = {spellings.get(name) for name, _ in rows}
        # A file lists only the species that align to its region. A misspelt one is still refused, as unknown.
        return rows if None in found else rows + [(n, "-" * len(rows[0][1])) for n in tree.names if n not in found]
    raise ValueError(
        f"It begins with {text[:20]!r}, but FASTA begins with >, NEXUS with #NEXUS, MAF with ##maf, and PHYLIP with "
        "two numbers."
    )


def _species(title: str, names: dict[str, str]) -> str:
    """Return the tree's name for a row: its whole title, or else the first word, as FASTA may add a description."""
    first = (title.split() or [""])[0]
    return names.get(title) or names.get("_".join(title.split())) or names.get(first, first)


def read_alignment(path: str | os.PathLike[str], tree: Tree) -> Alignment:
    """Read aligned DNA or RNA from a FASTA, PHYLIP, NEXUS or MAF file, which may be gzipped (`.gz`).

    The file must hold the tree's species, in any order. They are returned in the order of `tree.names`. The blocks of
    a MAF file are concatenated, and a species that is absent from a block gets gaps there.
    """
    require_tree(tree)
    spellings = {"_".join(name.split()): name for name in tree.names} | {name: name for name in tree.names}
    with text_of(path) as text:
        rows = _rows(text.strip(), tree, spellings)
        names = read_species(_species(title, spellings) for title, _ in rows)
        require_same_species(names, tree.names)
        letters = {name: row[1] for name, row in zip(names, rows, strict=True)}
        return Alignment.from_sequences({name: letters[name] for name in tree.names})
