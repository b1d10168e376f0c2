"""Formats plain text for the terminal. A rich table of many rows would take a second."""

from collections.abc import Sequence
from datetime import datetime


def milliseconds(time: float | None) -> str:
    if time is None:
        return "-"
    return f"{time:.3f}" if time >= 0.1 else f"{time:.4f}"


def date(timestamp: float | None) -> str:
    """Returns the minute of a Unix time, in the local time zone."""
    try:
        return f"{datetime.fromtimestamp(timestamp):%Y-%m-%d %H:%M}" if timestamp else "-"
    except (OverflowError, ValueError, OSError):  # An imported time may be any number.
        return "-"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def escaped(text: str) -> str:
    """Returns a user's text with escapes for what a terminal would obey, or could not encode."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Aligns rows under their headings. A heading that starts with `>` is of numbers."""
    headings = [column.removeprefix(">") for column in columns]
    cells = [headings, *([escaped(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    sides = [">" if column.startswith(">") else "<" for column in columns]
    form = "  ".join(f"{{:{side}{width}}}" for side, width in zip(sides, widths, strict=True))
    return "\n".join(form.format(*row).rstrip() for row in cells)
