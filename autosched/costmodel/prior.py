"""Holds a model that was trained on other machines, and reads and writes its file.

The file is the speed model in LightGBM's text format, a line of JSON, and then any validity
model. LightGBM itself reads it as the first of these. Feature sets only gain columns, and a model
uses those that it names, so a file of an older set keeps loading.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np

from autosched.costmodel.examples import estimates
from autosched.costmodel.feature_sets import TYPE_FEATURE, FeatureSet, feature_set, shipped_folder
from autosched.errors import InputError
from autosched.workloads.tensor import FLOAT32

_MARK = "\nautosched="
_FORMAT = 1
_MOST_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Prior:
    speed: lightgbm.Booster
    validity: lightgbm.Booster | None  # None if its data held too few failures.
    card: Mapping[str, Any] = field(default_factory=dict)  # What it was trained on, and how.
    columns: Sequence[int] | None = None  # Where its features are in today's rows, if not all.
    type_column: int | None = None  # Where a row has its workload's type, if rows do.

    def scores(self, features: np.ndarray) -> np.ndarray:
        """Returns log speeds up to a constant, less a penalty where a failure is the likelier."""
        known = features if self.columns is None else features[:, self.columns]
        corrections = np.asarray(self.speed.predict(known, num_threads=1))
        if self.validity is not None:
            odds = np.asarray(self.validity.predict(known, num_threads=1))
            corrections += np.log(np.clip(2 * odds, 1e-3, 1))
        if self.type_column is not None:
            # What it learned in one type says nothing of the instructions of another.
            trained_on = self.card.get(TYPE_FEATURE, [FLOAT32.itemsize])
            corrections *= np.isin(features[:, self.type_column], trained_on)
        return estimates(features) + corrections

    def text(self, kind: str) -> str:
        speed = self.speed.model_to_string()
        validity = self.validity.model_to_string() if self.validity else ""
        header = {
            "format": _FORMAT,
            "kind": kind,
            "feature_version": feature_set(kind).version,
            "sha256": _digest(speed, validity),
            "card": self.card,
        }
        return f"{speed}{_MARK}{json.dumps(header)}\n{validity}"


def shipped_prior_path(kind: str) -> Path:
    return shipped_folder("models") / f"{kind}.txt"


def load_prior(path: Path, kind: str) -> Prior:
    retrain = f"retrain it with: autosched model train -o {path}"
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            speed, _, rest = file.read(_MOST_BYTES).partition(_MARK)
    except OSError as error:
        raise InputError(f"cannot read the model {path}: {error.strerror}") from None
    line, _, validity = rest.partition("\n")
    try:
        header = json.loads(line)
        file_format, file_kind = header["format"], header["kind"]
        version = int(header["feature_version"])
        # LightGBM's own parser can crash on a damaged file.
        is_sound = header["sha256"] == _digest(speed, validity)
        card = dict(header["card"])
    except (ValueError, TypeError, LookupError, OverflowError):
        raise InputError(f"{path} is cut short, or is not an autosched model; {retrain}") from None
    if file_format != _FORMAT:
        raise InputError(
            f"{path} has the newer format {file_format}; upgrade autosched, or {retrain}"
        )
    if file_kind != kind:
        raise InputError(
            f"{path} is a model for {file_kind}, and this needs one for {kind}; name another"
        )
    features = feature_set(kind)
    if version > features.version:
        raise InputError(
            f"{path} has feature version {version}, and this autosched has {features.version}; "
            f"upgrade autosched, or {retrain}"
        )
    if not is_sound:
        raise InputError(f"{path} is damaged: its checksum does not match; {retrain}")
    booster = _booster(speed)
    try:
        columns = _columns_of(booster, features)
    except KeyError as unknown:
        raise InputError(f"{path} uses the unknown feature {unknown}; {retrain}") from None
    failures = _booster(validity) if validity.strip() else None
    return Prior(booster, failures, card, columns, features.type_column)


def _columns_of(booster: lightgbm.Booster, features: FeatureSet) -> list[int] | None:
    """Returns where the model's features are in the set, or None if they are the whole set."""
    places = {name: place for place, name in enumerate(features.names)}
    # LightGBM numbers the columns of a model that was given no names.
    places |= {f"Column_{place}": place for place in range(len(features.names))}
    columns = [places[name] for name in booster.feature_name()]
    return None if columns == list(range(len(features.names))) else columns


def _booster(text: str) -> lightgbm.Booster:
    return lightgbm.Booster(model_str=text)


def _digest(*parts: str) -> str:
    return hashlib.sha256("".join(part.strip() for part in parts).encode()).hexdigest()
