"""Carries out `autosched suggest`."""

from collections.abc import Callable
from pathlib import Path

from autosched.commands.inputs import Shapes, read_input
from autosched.commands.planning import open_sources
from autosched.devices.machine import Machine
from autosched.lookup.machines import MachineFlags, resolve_target
from autosched.search.settings import Settings
from autosched.search.suggest import suggest_schedules
from autosched.search.suggestion import Suggestion


def suggest(
    source: Path,
    *,
    shapes: Shapes,
    flags: MachineFlags,
    db: Path,
    settings: Settings,
    prior: str,
    transfer_from: str,
    say: Callable[[str], None],
) -> tuple[Machine, list[Suggestion]]:
    """Predicts and stores a schedule for each kernel, and returns them with their machine."""
    machine = resolve_target(flags, db, say).machine
    given = read_input(source, shapes, machine, nnfusion=settings.nnfusion)
    with open_sources(given, machine, db, prior, transfer_from, settings.seed, say) as opened:
        return machine, suggest_schedules(
            given.listed, machine, opened.store, opened.sources, settings
        )
