"""Reads a MetaSchedule database's records as points of TVM's sketches, for any operator."""

import json
import logging
from pathlib import Path
from typing import Any

from autosched.backends.registry import is_served, spaces_for
from autosched.db.store import fingerprint
from autosched.devices.machine import Machine
from autosched.errors import InputError
from autosched.formats.logs.files import read_rows
from autosched.formats.logs.metaschedule import read_timing, workload_file_of
from autosched.formats.logs.record import SkippedError
from autosched.measure.records import Outcome, Trial
from autosched.sketches.outline import Outline, outline_of
from autosched.sketches.reading import Reading
from autosched.sketches.space import SKETCH, SketchSpace

_OTHER_SKETCH = "a sketch that we do not search, such as one with tensor intrinsics"

_log = logging.getLogger(__name__)


def read_functions(path: Path) -> dict[int, Reading | str]:
    """Returns the functions of a file of records by number, or for each why it cannot be tuned.

    Those that this TVM cannot load are left out.
    """
    beside = workload_file_of(path)
    if not beside:
        return {}
    from tvm.s_tir.meta_schedule.database import Workload

    from autosched.sketches.reader import read_function

    functions: dict[int, Reading | str] = {}
    unloaded = []
    for number, (line, row) in enumerate(read_rows(beside)):
        try:
            functions[number] = read_function(Workload.from_json(row).mod["main"])
        except InputError as error:
            functions[number] = f"a function that cannot be tuned: {error}"
        except (RuntimeError, ValueError, TypeError, LookupError):
            unloaded.append(line)
    if unloaded:
        _log.warning(
            "%s, line %d: this and %d more are damaged or from another TVM, so of their records "
            "only a GPU's products can be read",
            beside,
            unloaded[0],
            len(unloaded) - 1,
        )
    return functions


def read_trial(row: list[Any], reading: Reading, machine: Machine) -> tuple[Trial, int]:
    """Returns a record as a trial of the nearest point of its sketch, and its fingerprint."""
    expression = reading.expression
    if not is_served(expression, machine):
        raise SkippedError("a type that we do not tune on this device")
    space = spaces_for(expression, machine)[0]
    assert isinstance(space, SketchSpace)
    instructions, decisions = row[1][0]
    outline = outline_of(expression, reading.stage_names, instructions, decisions)
    knobs = {SKETCH: _sketch_number(space, outline)}
    for place, decision in decisions:
        if place in outline.decisions:
            knobs |= outline.decisions[place].knobs_of(decision)
    timing = read_timing(row)
    trial = Trial(
        space.refit(knobs),
        timing.outcome,
        samples_ms=tuple(timing.samples_ms) if timing.outcome is Outcome.OK else (),
        cache_mode="unknown",
        tvm_version=timing.toolchain,
    )
    return trial, fingerprint(json.dumps([decisions, row[1][1]]))


def _sketch_number(space: SketchSpace, outline: Outline) -> int:
    for number, sketch in enumerate(space.design_space.sketches):
        if not sketch.packing and sketch.outline.structure == outline.structure:
            return number
    raise SkippedError(_OTHER_SKETCH)
