"""Reads what a command is to work on: a kernel list, or a model."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from autosched.devices.machine import Machine
from autosched.errors import InputError
from autosched.spaces.registry import spaces_for
from autosched.workloads.kernel_list import ListedKernel, read_kernel_list

Shapes = Mapping[str, int | Sequence[int]]


def is_model(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def read_kernels(path: Path, shapes: Shapes, machine: Machine) -> list[ListedKernel]:
    """A template serves each of them."""
    if is_model(path):
        from autosched.graph.extract import extract_kernels

        if not (listed := extract_kernels(path, shapes, machine)):
            raise InputError(f"{path} has no float32 operator that a template serves")
        return listed
    if shapes:
        raise InputError(f"--shape is for an ONNX model, and {path} does not end in .onnx")
    for kernel in (listed := read_kernel_list(path)):
        try:
            spaces_for(kernel.workload, machine)
        except InputError as error:
            raise InputError(f"{kernel.where}: {error}") from None
    return listed


def refuse_impossible(listed: Sequence[ListedKernel], most_tensor_bytes: int) -> None:
    for kernel in listed:
        if kernel.workload.tensor_bytes > most_tensor_bytes:
            raise InputError(
                f"{kernel.where}: this kernel cannot fit in memory: its tensors take "
                f"{kernel.workload.tensor_bytes / 2**30:,.1f} GiB, and there is room to tune "
                f"{most_tensor_bytes / 2**30:.1f} GiB of them; "
                "make it smaller, or use a larger machine"
            )
