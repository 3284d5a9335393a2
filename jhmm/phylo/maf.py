"""MAF, in which an alignment of genomes comes as blocks that each hold some of the species."""

import io
import re
from collections.abc import Container

from jhmm.extras import import_extra

HEADER = re.compile(r"\s*(track\b.*\s*)?(##maf\b|(#.*\s*)*+a\s)")


def _species(source: str, names: Container[str]) -> str:
    """Return the species of a source such as hg38.chr1. Its name may have dots of its own."""
    name = source
    while name not in names and "." in name:
        name = name.rpartition(".")[0]
    return name


def maf_rows(text: str, names: Container[str]) -> list[tuple[str, str]]:
    """Return each species' letters in all blocks, one after another, with gaps for a block that lacks it."""
    blocks: list[dict[str, str]] = []
    try:
        for records in import_extra("Bio.AlignIO.MafIO", "phylo").MafIterator(io.StringIO(text)):
            block: dict[str, str] = {}
            for record in records:
                if (name := _species(record.id, names)) in block:
                    raise ValueError(f"{name!r} has more than one row; keep only its best")
                block[name] = str(record.seq)
            blocks.append(block)
    except ValueError as error:
        raise ValueError(f"In MAF block {len(blocks)}, counted from 0: {error}.") from error
    # Biopython passes over the rows that lie outside a block.
    if stray := len(re.findall(r"^[ \t]*s\s", text, re.MULTILINE)) - sum(map(len, blocks)):
        raise ValueError(f"{stray} rows lie outside any MAF block, which begins with a line 'a' and has no blank line.")
    gaps = ["-" * max(map(len, block.values()), default=0) for block in blocks]
    if not any(gaps):
        raise ValueError("There is no MAF block with a row.")
    species = dict.fromkeys(name for block in blocks for name in block)
    return [(name, "".join(block.get(name, gap) for block, gap in zip(blocks, gaps, strict=True))) for name in species]
