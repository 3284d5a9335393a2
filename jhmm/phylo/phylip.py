"""PHYLIP alignments, whose four layouts a file does not tell apart.

Biopython reads three, if told which, and does not say what row is too short. The tree's names settle the layout.
"""

import re
from collections.abc import Callable

HEADER = re.compile(r"(\d+)[ \t]+(\d+)\b.*\n?")
Rows = list[tuple[str, str]]
Split = Callable[[str], tuple[str, str]]


def _relaxed(line: str) -> tuple[str, str]:
    name, *letters = line.split()
    return name, "".join(letters)


def _strict(line: str) -> tuple[str, str]:
    return line[:10].strip(), "".join(line[10:].split())


def _interleaved(lines: list[str], count: int, split: Split) -> Rows:
    rows = map(split, lines[:count])
    return [
        (name, "".join([first, *"".join(lines[count + i :: count]).split()])) for i, (name, first) in enumerate(rows)
    ]


def _sequential(lines: list[str], width: int, split: Split, names: set[str]) -> Rows:
    """Begin a row after a full one, or else at a species' name, so that one short row does not spoil the rest."""
    rows: list[tuple[str, list[str]]] = []
    size = width
    for line in lines:
        name, letters = split(line)
        if size >= width or (name in names and name.upper().strip("ACGTUN")):
            rows.append((name, []))
            size = 0
        else:
            letters = "".join(line.split())
        rows[-1][1].append(letters)
        size += len(letters)
    return [(name, "".join(parts)) for name, parts in rows]


def phylip_rows(text: str, species: tuple[str, ...]) -> Rows:
    """Return the name and the letters of each row, in the layout that agrees best with the header and the species."""
    count, width = map(int, text.split(maxsplit=2)[:2])
    lines = [line for line in text.splitlines()[1:] if line.strip()]
    names = {*species, *(name.replace(" ", "_") for name in species), *(name.replace("_", " ") for name in species)}
    layouts = [_interleaved(lines, count, split) for split in (_relaxed, _strict)]
    layouts += [_sequential(lines, width, split, names) for split in (_relaxed, _strict)]
    rows = max(layouts, key=lambda rows: sum((name in names) + (len(row) == width) - 1 for name, row in rows))
    if len(rows) != count or not rows:
        raise ValueError(f"The PHYLIP header promises {count} rows, but there are {[name for name, _ in rows]}.")
    if odd := {name: len(row) for name, row in rows if len(row) != width}:
        raise ValueError(f"The PHYLIP header promises {width} letters a row, but these differ in length: {odd}.")
    first = rows[0][1]  # a dot repeats the first row's letter
    return [(name, re.sub(r"\.", lambda dot: first[dot.start()], row)) for name, row in rows]
