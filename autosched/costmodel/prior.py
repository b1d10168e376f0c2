"""A model trained on other machines, and its file.

The file is the speed model in LightGBM's text format, a line of JSON, and then any validity
model. LightGBM itself reads it as the first of these.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np

from autosched.costmodel.examples import estimates
from autosched.costmodel.feature_sets import feature_set, shipped_folder
from autosched.errors import InputError

_MARK = "\nautosched="
_FORMAT = 1
_MOST_BYTES = 256 * 2**20


@dataclass(frozen=True)
class Prior:
    speed: lightgbm.Booster
    validity: lightgbm.Booster | None  # None if its data held too few failures.
    card: Mapping[str, Any] = field(default_factory=dict)  # What it was trained on, and how.

    def scores(self, features: np.ndarray) -> np.ndarray:
        """Log speeds up to a constant, less a penalty where a failure is likelier than not."""
        scores = estimates(features) + self.speed.predict(features, num_threads=1)
        if self.validity is not None:
            odds = np.asarray(self.validity.predict(features, num_threads=1))
            scores += np.log(np.clip(2 * odds, 1e-3, 1))
        return scores

    def text(self, kind: str) -> str:
        speed, validity = (
            self.speed.model_to_string(),
            self.validity.model_to_string() if self.validity else "",
        )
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
        found = header["format"], header["kind"], header["feature_version"]
        # LightGBM's own parser can crash on a damaged file.
        sound, card = header["sha256"] == _digest(speed, validity), dict(header["card"])
    except (ValueError, TypeError, LookupError):
        raise InputError(f"{path} is cut short, or is not an autosched model; {retrain}") from None
    if found[0] != _FORMAT:
        raise InputError(f"{path} has the newer format {found[0]}; upgrade autosched, or {retrain}")
    if found[1] != kind:
        raise InputError(
            f"{path} is a model for {found[1]}, and this needs one for {kind}; name another"
        )
    if found[2] != (version := feature_set(kind).version):
        raise InputError(
            f"{path} has feature version {found[2]}, and this autosched has {version}; {retrain}"
        )
    if not sound:
        raise InputError(f"{path} is damaged: its checksum does not match; {retrain}")
    return Prior(_booster(speed), _booster(validity) if validity.strip() else None, card)


def _booster(text: str) -> lightgbm.Booster:
    return lightgbm.Booster(model_str=text)


def _digest(*parts: str) -> str:
    return hashlib.sha256("".join(part.strip() for part in parts).encode()).hexdigest()
