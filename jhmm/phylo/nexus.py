"""Find the tree or the matrix in NEXUS text. Whatever else it holds is left unread."""

import collections
import io
import re
from collections.abc import Iterator
from typing import NamedTuple

from jhmm.extras import import_extra
from jhmm.phylo.alignments import letter_for_any
from jhmm.phylo.newick import build_tree, read_tokens
from jhmm.phylo.syntax import QUOTED, only_tree, place_in, quoted, statements, unquoted, without_comments
from jhmm.phylo.trees import Tree

HEADER = re.compile(r"\s*#NEXUS", re.IGNORECASE)
_KEYWORD = re.compile(r"\s*(\w*)")
_TREE_NAME = re.compile(rf"(?:{QUOTED}|[^=(])*+=")
_ROW = re.compile(rf"^[ \t]*({QUOTED}|\S+)(.*)", re.MULTILINE)


class Command(NamedTuple):
    """A statement in a block, whose arguments lie from `start` to `stop` in the text."""

    block: str
    keyword: str
    start: int
    stop: int


def _commands(text: str) -> Iterator[Command]:
    block = ""
    for first, stop in statements(text, text.index("#") + len("#NEXUS")):
        keyword = _KEYWORD.match(text, first)
        assert keyword
        if keyword[1].lower() == "begin":
            block = text[keyword.end() : stop].strip().lower()
        yield Command(block, keyword[1].lower(), keyword.end(), stop)


def _words(text: str, command: Command) -> list[str]:
    return re.findall(rf"{QUOTED}|,|[^\s,]+", text[command.start : command.stop])


def _translation(text: str, command: Command) -> dict[str, str]:
    """Return the names that a translate command gives to the tree's symbols."""
    words = _words(text, command)
    keys, names, commas = words[0::3], words[1::3], words[2::3]
    if len(keys) != len(names) or set(commas) - {","} or "," in keys + names or len(set(keys)) < len(keys):
        raise ValueError(
            f"The translate table at {place_in(text, command.start)} must list distinct numbers, each with one name, "
            "as in: translate 1 cat, 2 'Bos taurus';"
        )
    return dict(zip(map(unquoted, keys), map(unquoted, names), strict=True))


def nexus_tree(text: str) -> Tree:
    """Return the one tree, with the names that its translate table or the list of taxa gives."""
    text, trees = without_comments(text), []
    taxa, translation = list[str](), dict[str, str]()
    for command in _commands(text):
        if command.keyword == "taxlabels":
            taxa = list(map(unquoted, _words(text, command)))
        elif command.keyword == "translate":
            translation = _translation(text, command)
        elif command.block == "trees" and command.keyword in ("tree", "utree"):
            trees.append((command, taxa, translation))
    command, taxa, translation = only_tree(trees)
    if not (title := _TREE_NAME.match(text, command.start, command.stop)):
        raise ValueError(f"The tree at {place_in(text, command.start)} lacks its =, as in: tree best = (a,b,c);")
    tokens = read_tokens(text, title.end(), command.stop)

    # A symbol is looked up in the table, then among the names, and last taken as a taxon's number.
    names = {str(number): name for number, name in enumerate(taxa, 1)}
    names |= {name: name for name in (*taxa, *translation.values())} | translation
    if unknown := [symbol for symbol in tokens.species if symbol not in names and names and symbol.isdigit()]:
        raise ValueError(f"The tree has the species {unknown}, which no translate table or list of taxa names.")
    species = [names.get(symbol, symbol) for symbol in tokens.species]
    lost = set(names.values()) - set(species)
    if lost and lost <= set(map(names.get, tokens.labels)):
        raise ValueError(f"The species {sorted(lost)} stand as labels after a ); a comma is missing before each.")
    return build_tree(tokens._replace(species=species))


def _tidy_matrix(matrix: str, species: tuple[str, ...]) -> str:
    """Write a set of bases, {AG} or (AG), as its letter, and quote names such as HIV-1, which Biopython would cut."""

    def tidy_row(row: re.Match[str]) -> str:
        return quoted(row[1]) + row[2] if row[1] in species and re.search(r"\W", row[1]) else row[0]

    def tidy_set(match: re.Match[str]) -> str:
        return match[1] or letter_for_any(re.sub(r"[\s,]", "", match[0][1:-1]))

    return re.sub(rf"({QUOTED})|\{{[^{{}}]*\}}|\([^()]*\)", tidy_set, _ROW.sub(tidy_row, matrix))


def _require_full_rows(matrix: str, count: int, width: int) -> None:
    """Name the rows of the wrong length, which Biopython reports as other faults, if each line has its row's name."""
    sizes: collections.Counter[str] = collections.Counter()
    for name, letters in _ROW.findall(matrix):
        sizes[unquoted(name)] += len("".join(letters.split()))
    if len(sizes) == count and (odd := {name: size for name, size in sizes.items() if size != width}):
        raise ValueError(f"nchar promises {width} letters a row, but these differ in length: {odd}.")


def nexus_rows(text: str, species: tuple[str, ...]) -> list[tuple[str, str]]:
    """Return the name and the letters of each row of the one matrix."""
    text, reader = without_comments(text), import_extra("Bio.Nexus.Nexus", "phylo")
    commands = [command for command in _commands(text) if command.block in ("taxa", "data", "characters")]
    matrices = [text[command.start : command.stop] for command in commands if command.keyword == "matrix"]
    if len(matrices) != 1:
        raise ValueError(f"There are {len(matrices) or 'no'} NEXUS matrix commands, but there must be one.")
    settings = "".join(
        f"{command.keyword} {' '.join(text[command.start : command.stop].split())};"
        for command in commands
        if command.keyword in ("dimensions", "format")
    )
    if re.search(r"\btranspose\b(?! ?= ?no)", settings, re.IGNORECASE):
        raise ValueError("The NEXUS matrix is transposed; export it with a row for each species.")
    matrix = _tidy_matrix(matrices[0], species)

    class Nucleotides(reader.Nexus):  # type: ignore[name-defined]
        def _matrix(self, options: str) -> None:
            self.valid_characters += "TtUuXx*"  # whether the file says DNA or RNA
            try:
                super()._matrix(matrix)
            except (reader.NexusError, StopIteration):
                _require_full_rows(matrix, self.ntax, self.nchar)
                raise

    try:
        nexus = Nucleotides(io.StringIO(f"#NEXUS\nbegin data;{settings}matrix;end;"))
    except Exception as error:  # Biopython raises many kinds
        raise ValueError(f"This is not valid NEXUS: {str(error) or type(error).__name__}") from error
    if nexus.datatype not in ("dna", "rna", "nucleotide"):
        raise ValueError("There is no NEXUS matrix whose datatype is DNA, RNA or nucleotide.")
    gaps = str.maketrans(dict.fromkeys(nexus.gap + nexus.missing, "-"))
    names = zip(nexus.unaltered_taxlabels, nexus.taxlabels, strict=True)
    return [(name, str(nexus.matrix[label]).translate(gaps)) for name, label in names]
