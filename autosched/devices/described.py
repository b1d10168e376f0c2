"""A CPU that is not this one: from the DB, from a description file, or by its vector unit."""

import json
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from autosched.devices.cpu import VECTOR_UNITS, Cpu, generic_cpu
from autosched.errors import InputError

_FORM = (
    '{"name": "My CPU", "arch": "avx2", '
    '"l1_bytes": 32768, "l2_bytes": 1048576, "l3_bytes": 33554432}'
)


def find_device(name_or_file: str, known: Sequence[Cpu]) -> Cpu:
    if Path(name_or_file).is_file():
        return _read_description(Path(name_or_file))
    wanted = name_or_file.casefold().strip()
    for matches in (
        [cpu for cpu in known if wanted in (cpu.name.casefold(), _label(cpu).casefold())],
        [cpu for cpu in known if wanted == cpu.arch],
        [generic_cpu(wanted)] if wanted in VECTOR_UNITS else [],
        [cpu for cpu in known if wanted and wanted in cpu.name.casefold()],
    ):
        if len(matches) == 1:
            return matches[0]
        if matches:
            choices = ", ".join(repr(_label(cpu)) for cpu in matches)
            raise InputError(f"--device {name_or_file!r} matches several; choose one of {choices}")
    choices = ", ".join([*(repr(_label(cpu)) for cpu in known), *VECTOR_UNITS])
    raise InputError(f"--device {name_or_file!r} is neither a file nor one of {choices}")


def _label(cpu: Cpu) -> str:
    return f"{cpu.name} ({cpu.arch})"


def _read_description(path: Path) -> Cpu:
    try:
        with path.open("rb") as file:
            given = json.loads(file.read(2**16))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: {error.msg}; write it as {_FORM}") from None
    except (OSError, UnicodeError, RecursionError) as error:
        raise InputError(f"cannot read the device description {path}: {error}") from None
    if not isinstance(given, dict) or given.keys() != {field.name for field in fields(Cpu)}:
        raise InputError(f"{path} needs exactly the fields of {_FORM}")
    cpu = Cpu(**given)
    if not isinstance(cpu.name, str) or cpu.arch not in list(VECTOR_UNITS):
        raise InputError(f"{path}: name must be text, and arch one of {', '.join(VECTOR_UNITS)}")
    if not all(
        type(n) is int and 2**10 <= n < 2**40 for n in (cpu.l1_bytes, cpu.l2_bytes, cpu.l3_bytes)
    ):
        raise InputError(f"{path}: cache sizes must be whole numbers of bytes, from 1024")
    return cpu
