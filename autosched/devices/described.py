"""Resolves `--device`: a device in the DB or the catalogue, a vector unit, or a description."""

import json
import re
from collections.abc import Sequence
from dataclasses import MISSING, fields
from pathlib import Path

from autosched.devices.catalogue import CARDS, CATALOGUE
from autosched.devices.cpu import FEATURES, VECTOR_UNITS, Cpu, generic_cpu
from autosched.devices.gpu import Gpu
from autosched.devices.machine import Device
from autosched.errors import InputError

_EXAMPLES: dict[type, Device] = {
    Cpu: Cpu("My CPU", "avx2", l1_bytes=2**15, l2_bytes=2**20, l3_bytes=2**25),
    Gpu: CATALOGUE["t4"][0],
}
_GPU_ARCH = re.compile(r"sm_[0-9]{2,3}[af]?|gfx[0-9a-f]{3,4}")
_MOST_DESCRIPTION_BYTES = 2**16
_FIGURE_LIMIT = 2**40


def find_device(name_or_file: str, known: Sequence[Device]) -> Device:
    """Returns the device that a name or file means. `known` ones come before the catalogue's."""
    if _is_file(name_or_file):
        return _read_description(Path(name_or_file))
    # The DB's description of a card may be older than the one that is detected now.
    first_of_each: dict[str, Device] = {}
    for device in known:
        first_of_each.setdefault(_label(device), device)
    known = list(first_of_each.values())
    wanted = _words(name_or_file)
    alias = "".join(wanted)
    for matches in (
        [device for device in known if wanted in (_words(device.name), _words(_label(device)))],
        [card for card in CARDS if wanted == _words(card.name)],
        [device for device in known if isinstance(device, Cpu) and alias == device.arch],
        [generic_cpu(alias)] if alias in VECTOR_UNITS else [],
        [device for device in known if _mentions(device, alias)],
        CATALOGUE.get(alias, [])[:1],
        [card for card in CARDS if _mentions(card, alias)],
    ):
        if len(matches) == 1:
            return matches[0]
        if matches:
            choices = ", ".join(repr(_label(device)) for device in matches)
            raise InputError(f"--device {name_or_file!r} matches several; choose one of {choices}")
    choices = ", ".join([*(repr(_label(device)) for device in known), *CATALOGUE, *VECTOR_UNITS])
    raise InputError(
        f"--device {name_or_file!r} is neither a description file nor one of {choices}"
    )


def _is_file(text: str) -> bool:
    try:
        return Path(text).is_file()
    except OSError:
        return False


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.casefold())


def _mentions(device: Device, alias: str) -> bool:
    """Tells whether its name has the alias in whole words: a100 is no A1000, nor t4 a T400."""
    words = _words(device.name)
    ends = range(len(words) + 1)
    return any("".join(words[start:end]) == alias for end in ends for start in range(end))


def _label(device: Device) -> str:
    return f"{device.name} ({device.arch})"


def _read_description(path: Path) -> Device:
    try:
        with path.open("rb") as file:
            given = json.loads(file.read(_MOST_DESCRIPTION_BYTES))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}, line {error.lineno}: {error.msg}; write it as JSON") from None
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"cannot read the device description {path}: {error}") from None
    return checked_device(given, str(path))


def checked_device(given: object, where: str) -> Device:
    """Returns the device in JSON that a user may have written, after checking each field."""
    values = given if isinstance(given, dict) else {}
    on_gpu = "sms" in values or str(values.get("arch")).startswith(("sm", "gfx"))
    kind: type[Device] = Gpu if on_gpu else Cpu
    required = {field.name for field in fields(kind) if field.default is MISSING}
    example = _EXAMPLES[kind].description
    known = example.keys() if on_gpu else {*example, "features"}
    if not required <= values.keys() <= known:
        raise InputError(f"{where} needs exactly the fields of {json.dumps(example)}")
    name = values["name"]
    arch = str(values["arch"])
    is_one_line = isinstance(name, str) and name.strip() and name.isprintable()
    # NNFusion's profiles use these two as separators.
    if not is_one_line or (on_gpu and {":", ";"} & set(name)):
        raise InputError(f"{where}: name must be one line of text, on a GPU with no ':' or ';'")
    if not (_GPU_ARCH.fullmatch(arch) if on_gpu else arch in VECTOR_UNITS):
        raise InputError(f"{where}: arch must be as in sm_80, or one of {', '.join(VECTOR_UNITS)}")
    features = values.get("features", [])
    if not isinstance(features, list) or not all(str(name) in FEATURES for name in features):
        raise InputError(f"{where}: features must be a list of any of {', '.join(FEATURES)}")
    for key in sorted(values.keys() - {"name", "arch", "features"}):
        least = _least_figure(key)
        if type(values[key]) is not int or not least <= values[key] < _FIGURE_LIMIT:
            raise InputError(f"{where}: {key} must be a whole number, from {least}")
    return kind.from_description(values)


def _least_figure(key: str) -> int:
    if "bytes" in key or "registers" in key:
        return 1024
    return 32 if "threads" in key else 1
