"""Read trees and alignments from files."""

import collections
import contextlib
import gzip
import io
import os
import re
from collections.abc import Iterator
from typing import Any

from jhmm.extras import import_extra
from jhmm.phylo.alignments import Alignment, require_same_species
from jhmm.phylo.phylip import HEADER, phylip_rows
from jhmm.phylo.trees import DEFAULT_LENGTH, Tree, read_names

QUOTED = r"'[^']*'"
LENGTH = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")


@contextlib.contextmanager
def _text_of(path: str | os.PathLike[str]) -> Iterator[str]:
    """Yield a file's text, and name the file in any error that comes of it."""
    name = os.fspath(path)
    try:
        with (gzip.open if name.lower().endswith(".gz") else open)(name, "rt", encoding="utf-8-sig") as file:
            text = file.read()
        yield text.strip()
    except UnicodeDecodeError as error:
        raise ValueError(f"Cannot read {name}: it is not UTF-8 text ({error}); save it as that.") from error
    except (ValueError, OSError, EOFError) as error:
        raise ValueError(f"Cannot read {name}: {error}") from error


@contextlib.contextmanager
def _parsing(form: str) -> Iterator[None]:
    """Give one kind of error for the many that Biopython raises on damaged text."""
    try:
        yield
    except Exception as error:
        raise ValueError(f"This is not valid {form}: {str(error) or type(error).__name__}") from error


def _is_nexus(text: str) -> bool:
    return text[:6].upper() == "#NEXUS"


def _tidy_newick(text: str) -> str:
    """Rewrite what Biopython would misread without a word: names with spaces, and lengths such as `1.e-3`."""

    def tidy(match: re.Match[str]) -> str:
        token = match[0].strip()
        if token.startswith(":"):
            if not LENGTH.fullmatch(token[1:].strip()):
                place = match.string[max(match.start() - 30, 0) : match.start()]
                raise ValueError(f"The branch length after {place!r} is {token[1:]!r}, but must be a number.")
            return f":{float(token[1:])!r}"
        if token == "'":
            raise ValueError("A quote is never closed. Write a name that has one as 'Baird''s tapir'.")
        if token == ";":
            return ";\n"
        return token if not token or token.startswith("'") else f"'{' '.join(token.split())}'"

    text = re.sub(rf"({QUOTED})|\[[^\]]*\]", lambda match: match[1] or "", text)  # comments
    return re.sub(rf"{QUOTED}|[';]|:[^,();]*|[^,():;']+", tidy, text)


def _only_root(trees: list[Any]) -> Any:
    if len(trees) != 1:
        raise ValueError(f"There are {len(trees)} trees, but there must be one.")
    root = trees[0].root
    while len(root.clades) == 1:  # a stem above the first split changes no likelihood
        root = root.clades[0]
    return root


def parse_tree(text: str) -> Tree:
    """Return the tree in Newick text, or in a NEXUS trees block. A branch without a length gets 0.1.

    >>> from jhmm import phylo
    >>> phylo.parse_tree("((cat, dog):0.05, cow:0.2);").to_newick()
    '((cat:0.1,dog:0.1):0.05,cow:0.2);'
    """
    reader, nexus = import_extra("Bio.Phylo", "phylo"), _is_nexus(text.strip())
    text = text if nexus else _tidy_newick(text)
    with _parsing("NEXUS" if nexus else "Newick"):
        trees = list(reader.parse(io.StringIO(text), "nexus" if nexus else "newick"))
    backwards, waiting = [], [_only_root(trees)]
    while waiting:  # Biopython's own walks recurse, which deep trees outgrow
        backwards.append(waiting.pop())
        waiting += backwards[-1].clades
    nodes = sorted(backwards, key=lambda node: not node.clades)[::-1]  # species first, and children before parents
    parents = {id(child): number for number, node in enumerate(nodes) for child in node.clades}
    names = [_unquoted(node.name) if nexus else node.name for node in nodes if not node.clades]
    lengths = [node.branch_length for node in nodes[:-1]]
    if nexus and not any(lengths):  # that reader gives 0 for a missing length
        lengths = [None] * len(lengths)
    for node, length in zip(nodes, lengths, strict=False):
        if length is not None and length < 0:
            above = "an inner node" if node.clades else repr(node.name)
            raise ValueError(f"The branch above {above} has the length {length}, but none can be negative; use 0.")
    lengths = [DEFAULT_LENGTH if length is None else length for length in lengths]
    return Tree(names, [parents[id(node)] for node in nodes[:-1]], lengths)


def _unquoted(name: Any) -> Any:
    return name[1:-1].replace("''", "'") if name and name[0] == name[-1] == "'" else name


def read_tree(path: str | os.PathLike[str]) -> Tree:
    """Read one tree from a Newick or NEXUS file, which may end in `.gz`.

    It may be rooted or not, and a node may have any number of children. A branch without a length gets 0.1.
    """
    with _text_of(path) as text:
        return parse_tree(text)


def _require_full_rows(matrix: str, count: int, width: int) -> None:
    """Name the rows of the wrong length, which Biopython reports as other faults, if each line has its row's name."""
    sizes: collections.Counter[str] = collections.Counter()
    for name, letters in re.findall(rf"^[ \t]*({QUOTED}|\S+)(.*)", matrix, re.MULTILINE):
        sizes[_unquoted(name)] += len("".join(re.sub(r"\(.*?\)", "N", letters).split()))
    if len(sizes) == count and (odd := {name: size for name, size in sizes.items() if size != width}):
        raise ValueError(f"nchar promises {width} letters a row, but these differ in length: {odd}.")


def _nexus_rows(text: str) -> list[tuple[str, str]]:
    reader = import_extra("Bio.Nexus.Nexus", "phylo")

    class Nucleotides(reader.Nexus):  # type: ignore[name-defined]
        def _matrix(self, options: str) -> None:
            self.valid_characters += "TtUuXx*"  # whether the file says DNA or RNA
            try:
                super()._matrix(options)
            except (reader.NexusError, StopIteration):
                _require_full_rows(options, self.ntax, self.nchar)
                raise

    with _parsing("NEXUS"):
        nexus = Nucleotides(io.StringIO(text))
    if not nexus.matrix or nexus.datatype not in ("dna", "rna", "nucleotide"):
        raise ValueError("There is no NEXUS matrix whose datatype is DNA, RNA or nucleotide.")
    gaps = str.maketrans(dict.fromkeys(nexus.gap + nexus.missing, "-"))
    names = zip(nexus.unaltered_taxlabels, nexus.taxlabels, strict=True)
    return [(name, str(nexus.matrix[label]).translate(gaps)) for name, label in names]


def _rows(text: str, tree: Tree) -> list[tuple[str, str]]:
    """Return the title and the letters of each row."""
    if text.startswith(">"):
        records = import_extra("Bio.SeqIO.FastaIO", "phylo").SimpleFastaParser(io.StringIO(text))
        return [(title.strip(), "".join(letters.split())) for title, letters in records]
    if _is_nexus(text):
        return _nexus_rows(text)
    if HEADER.match(text):
        return phylip_rows(text, tree.names)
    raise ValueError(
        f"It begins with {text[:20]!r}, but FASTA begins with >, NEXUS with #NEXUS, and PHYLIP with two numbers."
    )


def _species(title: str, names: dict[str, str]) -> str:
    """Return the tree's name for a row: its whole title, or else the first word, as FASTA may add a description."""
    first = (title.split() or [""])[0]
    return names.get(title) or names.get("_".join(title.split())) or first


def read_alignment(path: str | os.PathLike[str], tree: Tree) -> Alignment:
    """Read aligned DNA or RNA from a FASTA, PHYLIP or NEXUS file, which may end in `.gz`.

    Its rows must be the tree's species, in any order, and come out in the order of `tree.names`.
    """
    if not isinstance(tree, Tree):
        raise ValueError(f"tree is a {type(tree).__name__}, but must be a phylo.Tree, as phylo.read_tree gives.")
    spellings = {"_".join(name.split()): name for name in tree.names} | {name: name for name in tree.names}
    with _text_of(path) as text:
        rows = _rows(text, tree)
        names = read_names(_species(title, spellings) for title, _ in rows)
        require_same_species(names, tree.names)
        letters = {name: row[1] for name, row in zip(names, rows, strict=True)}
        return Alignment.from_sequences({name: letters[name] for name in tree.names})
