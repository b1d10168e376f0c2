"""Saves and loads experiments/results, from which every table and chart of the docs is made.

Each result is a JSON object. Its `about` says where, when and by which command it was made.
"""

import datetime
import json
import platform
import re
import subprocess
import sys
from collections.abc import Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from autosched.devices.host import detect_cpu, usable_cores

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / "experiments" / "results"

Result = dict[str, Any]
Rows = list[dict[str, str]]  # A table, as the text of each cell by column.

_PACKAGES = ("apache-tvm", "lightgbm", "numpy", "onnxruntime", "optuna")
_SIGNIFICANT_DIGITS = 5
_LIST_OF_NUMBERS = re.compile(r"\[\n[-+\d.e,\s]+\]")
_FOLDER_FLAGS = re.compile(r" --(work|corpus|data)[ =]\S+")


def save(name: str, result: Mapping[str, Any], packages: Sequence[str] = ()) -> Path:
    """Writes a result with its provenance, which includes the versions of any more `packages`."""
    whole = _rounded({"about": _about(packages), **result})
    text = json.dumps(whole, indent=1, allow_nan=False)
    text = _LIST_OF_NUMBERS.sub(lambda found: "".join(found[0].split()), text)
    path = FOLDER / f"{name}.json"
    path.write_text(text + "\n")
    return path


def load(pattern: str) -> dict[str, Result]:
    """Returns the results whose names match a glob pattern, by name."""
    paths = sorted(FOLDER.glob(f"{pattern}.json"))
    return {path.stem: json.loads(path.read_text()) for path in paths}


def _about(packages: Sequence[str]) -> dict[str, Any]:
    cpu = detect_cpu()
    command = " ".join([Path(sys.argv[0]).stem, *sys.argv[1:]])
    commit = subprocess.run(
        ["git", "rev-parse", "--short", "HEAD"], cwd=ROOT, capture_output=True, text=True
    )
    versions = {name: metadata.version(name) for name in sorted({*_PACKAGES, *packages})}
    return {
        "command": _FOLDER_FLAGS.sub("", command),
        "date": datetime.date.today().isoformat(),
        "commit": commit.stdout.strip() or None,
        "cpu": cpu.name,
        "arch": cpu.arch,
        "cores": usable_cores(),
        "versions": {"python": platform.python_version(), **versions},
    }


def _rounded(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_rounded(item) for item in value]
    if isinstance(value, float):
        return float(f"{value:.{_SIGNIFICANT_DIGITS}g}")
    return value
