"""Writes a user's file whole or not at all."""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from autosched.errors import AutoschedError, InputError
from autosched.system.storage import cannot_write


def printable(text: str) -> str:
    """Returns the text with U+FFFD for each byte of a file's name that is not UTF-8."""
    return re.sub("[\ud800-\udfff]", "\ufffd", text)


@contextmanager
def staged_file(output: Path) -> Iterator[Path]:
    """Yields a path that takes the place of `output` only if all goes well."""
    if output.is_dir():
        raise InputError(f"the output {output} is a folder; name a file")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(prefix=".autosched-", dir=output.parent)
    except OSError as error:
        raise InputError(cannot_write(output, error)) from None
    with folder:
        staged = Path(folder.name, f"staged{printable(output.suffix)}")
        yield staged
        staged.replace(output)


def write_whole(output: Path, text: str) -> None:
    try:
        with staged_file(output) as staged:
            staged.write_text(printable(text), encoding="utf-8")
    except OSError as error:
        raise AutoschedError(cannot_write(output, error)) from None
