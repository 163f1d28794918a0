"""Text for a terminal. Whatever came from EC2, a file or a user is shown, never obeyed."""

import enum
import os
import sys
from collections.abc import Sequence


class Style(enum.Enum):
    PLAIN = ""
    BOLD = "1"
    DIM = "2"
    BAD = "31"
    GOOD = "32"
    NOTE = "33"


def has_colour() -> bool:
    wanted = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    return wanted and sys.stdout.isatty()


def paint(text: str, style: Style = Style.PLAIN) -> str:
    """One line's worth of harmless text, in colour where that is welcome."""
    if not text.isprintable():
        text = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
    return f"\x1b[{style.value}m{text}\x1b[0m" if style.value and has_colour() else text


def table(header: Sequence[str], rows: Sequence[Sequence[str | None]]) -> list[str]:
    """Painted lines, without the columns that are empty in every row."""
    kept = [n for n in range(len(header)) if any(row[n] for row in rows)]
    cells = [[header[n].upper() for n in kept], *([paint(r[n] or "-") for n in kept] for r in rows)]
    first, *rest = columns(cells)
    return [paint(first, Style.BOLD), *rest] if rows else []


def columns(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:.0f} {unit}"
    return f"{seconds:.0f} s"
