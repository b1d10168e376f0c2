"""Holds `autosched.load_kernel`, which gives one tuned kernel as a Python function."""

import logging
import os
from pathlib import Path
from typing import Protocol

import numpy as np

from autosched.backends.registry import CPU
from autosched.db.connection import db_path
from autosched.devices.machine import Machine
from autosched.devices.precision import Precision, Products
from autosched.errors import InputError
from autosched.lookup.choose import Source, open_lookup
from autosched.lookup.machines import MachineFlags, resolve_target
from autosched.measure.builder import Binary
from autosched.measure.records import WARM
from autosched.spaces.space import Space
from autosched.workloads.antares.call import is_antares
from autosched.workloads.antares.translation import translate
from autosched.workloads.base import Workload
from autosched.workloads.expression.workload import Expression
from autosched.workloads.half_precision import in_precision
from autosched.workloads.lines import parse_line, visible
from autosched.workloads.tensor import checked_array

_log = logging.getLogger(__name__)


class KernelFunction(Protocol):
    source: str  # It says where the schedule came from.

    def __call__(self, *inputs: np.ndarray, out: np.ndarray | None = None) -> np.ndarray: ...


def load_kernel(
    line: str,
    weights: np.ndarray | None = None,
    *,
    bias: np.ndarray | None = None,
    db: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    winograd: bool = True,
    precision: str = "float32",
    **constants: np.ndarray,
) -> KernelFunction:
    """Builds the best known schedule for a kernel list line, and packs its OIHW weights.

    An INT8 kernel takes its scales and zero points as further `constants`. An Antares expression
    takes all of its inputs in each call. With no record for this device and thread count, it
    warns, and borrows or uses the default.
    """
    path = db_path(db)
    allowed = Precision(winograd=winograd, products=Products.named(precision))
    flags = MachineFlags(threads=threads, precision=allowed)
    named = {"weights": weights, "bias": bias, **constants}
    given = {name: array for name, array in named.items() if array is not None}
    if is_antares(line):
        translation = translate(visible(line))
        if given or allowed.products is not Products.FLOAT32:
            raise InputError("an Antares expression takes its weights in each call, in their types")
        machine = resolve_target(flags, path, _log.info).machine
        return CPU.load_expression(translation, *_built(translation.workload, machine, path))
    workload = parse_line(line)
    if isinstance(workload, Expression):
        raise InputError(
            "an expression is built by your own TVM pipeline; use ApplyTunedKernels, "
            "or `autosched export --format metaschedule`"
        )
    if workload.further_outputs:
        raise InputError("load_kernel returns one result; remove the line's field 'y'")
    machine = resolve_target(flags, path, _log.info).machine
    workload = in_precision(workload, machine.precision.products, keeps_tensors=True)
    if given.keys() != workload.constants.keys():
        raise InputError(
            f"{workload.name} takes {' and '.join(workload.constants) or 'no weights'}"
        )
    checked = {name: checked_array(name, given[name], t) for name, t in workload.constants.items()}
    workload.check_constants(checked)
    return CPU.load_function(*_built(workload, machine, path), checked)


def _built(workload: Workload, machine: Machine, path: Path) -> tuple[Space, Binary, str]:
    """Returns the space and the build of the best known schedule, and where that came from."""
    with open_lookup(path, machine, cache_mode=WARM) as lookup:
        choice = lookup.choose(workload)
    if choice.source is not Source.TUNED:
        _log.warning(
            "%s has no current record of %s for %s (source: %s); "
            "run `autosched tune` on it with --threads %d",
            path,
            workload.name,
            machine,
            choice.source,
            machine.threads,
        )
    with CPU.open_builder(machine) as builder:
        binary = builder.build(choice.space.program(choice.schedule))
    return choice.space, binary, choice.source.value
