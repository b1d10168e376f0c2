"""Finds logs, and reads them a line at a time, however they were saved."""

import gzip
import io
import json
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any

import orjson

from autosched.errors import InputError
from autosched.workloads.kernel_list import guess_encoding

_LONGEST_LINE = 2**24
_ENCODING_BYTES = 512  # The encoding is guessed from so many.
_GZIP = b"\x1f\x8b"
_BLANKS = " \t\r\n\ufeff\x1a\xa0"
_SUFFIXES = {".log", ".json", ".jsonl", ".txt", ".db"}


class Unreadable(str):
    """Stands for a line that is not JSON, and says why."""


def find_logs(paths: Iterable[Path]) -> tuple[list[Path], list[Path]]:
    """Returns the files to read, and those in a folder that are not named as a log is."""
    found: list[Path] = []
    others: list[Path] = []
    for path in paths:
        if not path.exists():
            raise InputError(f"there is no file or folder {path}")
        if not path.is_dir():
            found.append(path)
            continue
        for file in sorted(file for file in path.rglob("*") if file.is_file()):
            hidden = any(part.startswith(".") for part in file.relative_to(path).parts)
            named = _SUFFIXES.intersection(suffix.lower() for suffix in file.suffixes)
            is_chatter = "meta_schedule.logging" in file.name  # It lies beside every database.
            if not (hidden or is_chatter) and (named or _starts_as_log(file)):
                found.append(file)
            else:
                others.append(file)
    return list(dict.fromkeys(found)), others


def _starts_as_log(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(2) in (_GZIP, b'{"', b"[0")
    except OSError:
        return True  # Reading it reports the cause.


def read_rows(path: Path) -> Iterator[tuple[int, Any]]:
    return ((number, parse_row(text)) for number, text in read_lines(path))


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yields each line's number and its text. Blank lines and comments are left out."""
    number = 0
    try:
        with ExitStack() as opened:
            file = _open_text(path, opened)
            while line := file.readline(_LONGEST_LINE):
                number += 1
                if len(line) == _LONGEST_LINE:
                    while line and not line.endswith("\n"):
                        line = file.readline(_LONGEST_LINE)
                    yield number, Unreadable("a line too long to be a record")
                elif (text := line.strip(_BLANKS)) and not text.startswith("#"):
                    yield number, text
    except (EOFError, zlib.error, gzip.BadGzipFile):
        yield number + 1, Unreadable("the gzip file is cut short or damaged from here on")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None


def _open_text(path: Path, opened: ExitStack) -> IO[str]:
    file: Any = opened.enter_context(path.open("rb"))
    if file.peek(2)[:2] == _GZIP:
        file = opened.enter_context(gzip.GzipFile(fileobj=file))
    start = file.peek(_ENCODING_BYTES)[:_ENCODING_BYTES]
    return io.TextIOWrapper(file, guess_encoding(start), errors="replace")


def parse_row(text: str) -> Any:
    if isinstance(text, Unreadable):
        return text
    with suppress(ValueError):
        return orjson.loads(text)
    try:  # The slower parser also takes the NaN and Infinity that Python writes.
        return json.loads(text)
    except (ValueError, RecursionError):
        return Unreadable("a torn line, or not JSON")
