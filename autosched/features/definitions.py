"""Loads the versioned feature sets, which fix the cost model's columns and their order."""

import json
from dataclasses import dataclass
from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class FeatureSet:
    version: int
    names: tuple[str, ...]


@cache
def feature_set(name: str) -> FeatureSet:
    # A wheel carries the folder inside the package; a checkout keeps it at its root.
    shipped = _PACKAGE / "_data" / "features"
    folder = shipped if shipped.is_dir() else _PACKAGE.parent / "features"
    definition = json.loads((folder / f"{name}.json").read_text())
    return FeatureSet(definition["version"], tuple(row["name"] for row in definition["features"]))
