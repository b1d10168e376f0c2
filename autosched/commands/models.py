"""Carries out `autosched profile` and `autosched extract`."""

from collections.abc import Callable
from pathlib import Path

from autosched.commands.inputs import Shapes
from autosched.compile.compilation import ModelProfile
from autosched.compile.profile import profile_onnx
from autosched.devices.machine import Machine
from autosched.graph.extract import extract_kernels
from autosched.lookup.machines import MachineFlags, resolve_target
from autosched.workloads.kernel_list import ListedKernel


def profile_model(
    model: Path, *, shapes: Shapes, flags: MachineFlags, db: Path, say: Callable[[str], None]
) -> tuple[Machine, ModelProfile]:
    target = resolve_target(flags, db, say)
    say(f"Profiling {model} on {target.machine}")
    return target.machine, profile_onnx(model, target, db, shapes)


def extract_model(
    model: Path, *, shapes: Shapes, flags: MachineFlags, db: Path, say: Callable[[str], None]
) -> list[ListedKernel]:
    return extract_kernels(model, shapes, resolve_target(flags, db, say).machine)
