"""Reads NNFusion kernel lists, however they were saved."""

import codecs
import io
import logging
from dataclasses import dataclass
from pathlib import Path

from autosched.errors import InputError
from autosched.workloads.base import Workload
from autosched.workloads.fields import quote
from autosched.workloads.lines import is_meant_as_kernel, parse_line, tidy

MAX_BYTES = 64 * 2**20
MAX_LINE_LENGTH = 10_000
MAX_TITLE_LINES = 5

_log = logging.getLogger(__name__)


@dataclass
class ListedKernel:
    workload: Workload
    count: int
    where: str  # The file and line that first names it.
    nodes: tuple[str, ...] = ()  # The names of the ONNX nodes that it serves.
    layers: int | None = None  # How many sets of weights its calls read, if not one each.


def read_kernel_list(path: Path) -> list[ListedKernel]:
    """Returns the distinct kernels, in order of first appearance. Repeats add to their counts."""
    kernels: dict[Workload, ListedKernel] = {}
    parsed: dict[str, ListedKernel] = {}
    titles: list[tuple[str, str]] = []
    for number, line in enumerate(io.StringIO(_read_text(path), newline=None), start=1):
        if line not in parsed:
            where = f"{path}, line {number}"
            if len(line.partition("#")[0]) > MAX_LINE_LENGTH:
                raise InputError(
                    f"{where}: over {MAX_LINE_LENGTH:,} characters long; put one kernel on a line"
                )
            tidied = tidy(line)
            if not tidied:
                continue
            if not kernels and len(titles) < MAX_TITLE_LINES and not is_meant_as_kernel(tidied):
                titles.append((where, line.strip()))
                continue
            try:
                workload = parse_line(line)
            except InputError as error:
                raise InputError(f"{where}: {error}") from None
            parsed[line] = kernels.setdefault(workload, ListedKernel(workload, 0, where))
        parsed[line].count += 1
    if not kernels:
        found = ""
        if titles:
            where, title = titles[0]
            found = f"{where}: {quote(title)} is not a kernel, and "
        raise InputError(
            f"{found}{path} lists no kernels; each line should read like cudnn_convolution_op_float"
            "|i+1_64_56_56|w+64_64_3_3|o+1_64_56_56|ws+1_1|wd+1_1|p+1_1"
        )
    for where, title in titles:
        _log.warning("%s: skipped the title %s", where, quote(title))
    return list(kernels.values())


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read the kernel list {path}: {error.strerror}") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES >> 20} MiB; split the list")
    encoding = guess_encoding(raw)
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError:
        # Kernels are ASCII, so a wrong guess can only garble a comment or fail its own line.
        text = raw.decode("cp1252" if encoding == "utf-8" else encoding, errors="replace")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"{path}, line {line}: binary data; save the kernel list as plain text")
    return text


def guess_encoding(raw: bytes) -> str:
    if raw.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    # With no byte order mark, UTF-16 shows as a zero in every other byte.
    head = raw[:512]
    for encoding, high_bytes in (("utf-16-le", head[1::2]), ("utf-16-be", head[::2])):
        if high_bytes.count(0) > len(head) / 4:
            return encoding
    return "utf-8"
