"""Stores what compile's guard has settled by timing, so that it cannot flip with the noise."""

import hashlib
import json
import time
from collections.abc import Mapping
from typing import Any

from autosched.db.store import Store
from autosched.devices.machine import Machine


def decision_key(question: str, *facts: Any) -> str:
    """Returns a key that changes with any of the `facts`, on which alone the answer depends."""
    return f"{question} {hashlib.sha256(json.dumps(facts).encode()).hexdigest()}"


def recall_decision(store: Store | None, machine: Machine, key: str) -> bool | None:
    if store is None:
        return None
    rows = store.connection.query(
        """SELECT answer FROM decisions JOIN devices ON devices.id = device_id
        WHERE name = ? AND arch = ? AND threads = ? AND key = ?""",
        (*machine.key, key),
    )
    return bool(rows[0][0]) if rows else None


def record_decision(
    store: Store, machine: Machine, key: str, answer: bool, samples_ms: Mapping[str, list[float]]
) -> None:
    store.connection.query(
        """INSERT OR IGNORE INTO decisions (device_id, threads, key, answer, samples_ms, created)
        VALUES (?, ?, ?, ?, ?, ?)""",
        (
            store.add_device(machine.device),
            machine.threads,
            key,
            answer,
            json.dumps(samples_ms),
            time.time(),
        ),
    )
