"""Works out what `--device` means, given the devices that a DB already holds."""

from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from autosched.db.connection import Connection
from autosched.db.store import Store
from autosched.devices.described import find_device
from autosched.devices.machine import Device, Machine
from autosched.errors import InputError


def machines_in(db: Path) -> list[Machine]:
    if not db.exists():
        return []
    with closing(Connection(db, create=False)) as connection:
        return Store(connection).machines()


def named_device(name: str, known: Sequence[Device], say: Callable[[str], None]) -> Device:
    device = find_device(name, known)
    if name != device.name:
        say(f"{name} means {device.name} ({device.arch})")
    return device


def machines_named(name: str, store: Store) -> list[Machine]:
    """Returns the device with each thread count that the DB holds. It must have records."""
    machines = store.machines()
    device = find_device(name, [machine.device for machine in machines])
    named = [machine for machine in machines if machine.device.key == device.key]
    if named:
        return named
    held = "; ".join(map(str, machines)) or "none"
    raise InputError(
        f"{store.connection.path} has no records of {device.name}: tune on it, or import its logs. "
        f"Its machines: {held}"
    )
