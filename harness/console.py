"""Progress on standard error, and Markdown that also reads well in a terminal."""

import re
import sys
from collections.abc import Sequence

Row = list[str | bool]


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def escaped(text: str) -> str:
    """Puts text on one line, and escapes what Markdown would take for markup, a link or HTML."""
    return re.sub(r"[\\`*\[\]<>|&~]|\b_|_\b", r"\\\g<0>", " ".join(text.split()))


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    cells = [[escaped(cell) for cell in row] for row in (header, *rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def print_targets(header: Sequence[str], rows: Sequence[Row], caption: str) -> bool:
    """Prints a table in which each bool says if a target was met. Returns whether all were."""
    cells = [[c if isinstance(c, str) else "yes" if c else "NO" for c in row] for row in rows]
    print(f"{markdown_table(header, cells)}\n\n{caption}")
    return all(row[-1] != "NO" for row in cells)
