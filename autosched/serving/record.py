"""Writes and reads what a library says about itself, as JSON in an ELF section."""

import json
import zlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

from autosched.errors import InputError
from autosched.serving.elf import MAGIC, Elf
from autosched.serving.signature import Signature

FORMAT = 1  # It rises when an earlier release would misread a record.
SECTION = ".autosched"
WEIGHTS_SYMBOL = "__tvm_ffi__library_bin"  # TVM keeps a model's weights and bytecode here.


@dataclass(frozen=True)
class Record:
    signature: Signature
    autosched: str  # This and the next are versions.
    tvm: str
    device: str  # The kind: `cpu` or `cuda`.
    device_name: str
    threads: int
    instruction_set: str  # For a GPU, that of the CPU which launches the kernels.
    features: list[str]  # The optional instructions that the kernels use, by Linux's names.
    functions: list[str]  # Those that the model calls, and that TVM writes in Python.
    constant_outputs: list[str]  # These may be the model's own weights.
    is_planned: bool  # Whether every block of memory has the same size in each call.
    checksum: int = 0  # Of the library's loaded bytes.
    format: int = FORMAT


def write_record(library: Path, record: Record) -> Record:
    """Adds the record to a linked library, and returns it with the library's checksum."""
    with library.open("r+b") as file:
        elf = Elf(file)
        record = replace(record, checksum=elf.checksum())
        fields = asdict(record)
        elf.add_section(SECTION, json.dumps(fields | {"seal": _seal(fields)}).encode())
    return record


def read_record(file: BinaryIO, path: Path) -> Record:
    """Returns the record of an open library, once the library is seen to be whole."""
    if file.read(len(MAGIC)) != MAGIC:
        raise _no_library(path)
    try:
        elf = Elf(file)
        text = elf.section(SECTION)
        if text is None:
            raise _no_record(path) if elf.exports(WEIGHTS_SYMBOL) else _no_library(path)
        fields = _unsealed(text)
        if fields["format"] != FORMAT:
            raise InputError(
                f"{path} was compiled by autosched {fields['autosched']}, in a format that this "
                "release cannot read; install that version, or compile the model again"
            )
        if fields["checksum"] != elf.checksum():
            raise ValueError("its code or its weights have changed")
    except InputError:
        raise
    except ValueError as error:
        raise InputError(
            f"{path} is damaged: {error}; copy it again, or compile the model again"
        ) from None
    known = {name: fields[name] for name in Record.__dataclass_fields__}
    known["signature"] = Signature.from_dict(fields["signature"])
    return Record(**known)


def _unsealed(text: bytes) -> dict[str, Any]:
    try:
        fields = json.loads(text)
    except ValueError:
        fields = None
    if not isinstance(fields, dict) or fields.pop("seal", None) != _seal(fields):
        raise ValueError("its record has changed")
    return fields


def _seal(fields: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(fields).encode())


def _no_library(path: Path) -> InputError:
    return InputError(
        f"{path} is not a library from `autosched compile`; "
        "make one with `autosched compile MODEL.onnx -o model.so`"
    )


def _no_record(path: Path) -> InputError:
    return InputError(
        f"{path} has no record of its inputs, so TVM itself or an earlier release of autosched "
        "wrote it; run `autosched compile` on its model again, or load it with "
        "tvm.runtime.load_module"
    )
