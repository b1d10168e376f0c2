"""Loads the versioned feature sets, which fix the cost model's columns and their order."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

_PACKAGE = Path(__file__).resolve().parents[1]

# The column, in every set, that the cost model starts from.
ESTIMATED_GAIN = 1
# This one tells float32, BF16 and INT8 apart, in a set whose device has more than one of them.
TYPE_FEATURE = "element_bytes"


@dataclass(frozen=True)
class FeatureSet:
    version: int
    names: tuple[str, ...]

    @property
    def type_column(self) -> int | None:
        return self.names.index(TYPE_FEATURE) if TYPE_FEATURE in self.names else None

    def table(self, values: Mapping[str, Any], rows: int) -> np.ndarray:
        table = np.empty((rows, len(self.names)), dtype=np.float32)
        for column, name in enumerate(self.names):
            table[:, column] = values[name]
        return table


def shipped_folder(name: str) -> Path:
    """Returns the folder, which a wheel has inside the package, and a checkout at its root."""
    inside = _PACKAGE / "_data" / name
    return inside if inside.is_dir() else _PACKAGE.parent / name


@cache
def feature_set(name: str) -> FeatureSet:
    definition = json.loads((shipped_folder("features") / f"{name}.json").read_text())
    return FeatureSet(definition["version"], tuple(row["name"] for row in definition["features"]))


def nest_set_name(kind: str) -> str:
    """Returns the set that describes TVM's sketches on that kind of device."""
    return f"{kind}_nest"
