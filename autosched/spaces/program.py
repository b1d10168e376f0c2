"""Describes what a schedule stands for: stages that run in order over named, flat buffers."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol, Self

import numpy as np

from autosched.devices.machine import Device
from autosched.workloads.elements import HALF_STEPS, TYPE_WORDS, as_elements
from autosched.workloads.tensor import BLOCKED, CHANNELS_LAST, DType, Tensor

OUTPUT = "output"
LOWERED = "autosched.stage"  # The attribute that marks a stage inside a model.
SKETCHED = "autosched.sketch"  # The one that marks a function which has one of TVM's sketches.


class StageCode(Hashable, Protocol):
    """Describes one function, as a frozen value. Equal ones share a build."""

    def lower(self) -> Any:
        """Returns the TVM PrimFunc. Its parameters are the stage's reads and then its writes."""


# `pad` takes the zeros to append to each axis, `reshape` a shape, `transpose` an order, `matmul`
# the rows of the matrix to multiply by, and `cast` the word for the type to round to.
PackingStep = tuple[Literal["pad", "reshape", "transpose", "matmul", "cast"], tuple[Any, ...]]

_TYPES = {word: dtype for dtype, word in TYPE_WORDS.items()}


def rounding_to(dtype: DType) -> list[PackingStep]:
    """Returns the steps that give weights their type. Only 16-bit floats are given in another."""
    return [("cast", (TYPE_WORDS[dtype],))] if dtype in HALF_STEPS else []


class Packing(ABC):
    """Says how a tensor of the workload lies in its flat buffer."""

    @abstractmethod
    def steps(self, shape: tuple[int, ...]) -> list[PackingStep]:
        """Returns the packing steps.

        They are data, so that they can also run inside a model whose weights are arguments.
        """

    def pack(self, tensor: np.ndarray) -> np.ndarray:
        for step, values in self.steps(tensor.shape):
            if step == "pad":
                tensor = np.pad(tensor, [(0, count) for count in values])
            elif step == "matmul":
                tensor = tensor @ np.array(values, tensor.dtype)
            elif step == "cast":
                tensor = as_elements(tensor, _TYPES[values[0]])
            else:
                tensor = getattr(tensor, step)(values)
        return tensor.reshape(-1)


@dataclass(frozen=True)
class ChannelBlocks(Packing):
    """Packs NCHW as [N][C / block][H][W][block]. A block of 1 leaves any tensor as it is."""

    block: int = 1

    @classmethod
    def of(cls, tensor: Tensor, device: Device) -> Self:
        if tensor.layout == CHANNELS_LAST:
            return cls(tensor.shape[1])
        return cls(device.channel_block if tensor.layout == BLOCKED else 1)

    def steps(self, shape: tuple[int, ...]) -> list[PackingStep]:
        if self.block == 1:
            return []
        return [("reshape", (-1, self.block, shape[2] * shape[3])), ("transpose", (0, 2, 1))]

    def unpack(self, flat: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        if self.block > 1:
            flat = flat.reshape(-1, shape[2] * shape[3], self.block).swapaxes(1, 2)
        return flat.reshape(shape)


def packings_of(tensors: Mapping[str, Tensor], device: Device) -> dict[str, Packing]:
    """Returns the packing that gives each tensor the layout that it names."""
    return {name: ChannelBlocks.of(tensor, device) for name, tensor in tensors.items()}


@dataclass(frozen=True)
class Stage:
    name: str
    code: StageCode
    reads: tuple[str, ...]
    writes: tuple[str, ...]


@dataclass(frozen=True)
class Program:
    stages: tuple[Stage, ...]
    packings: Mapping[str, Packing]  # Each input and constant of the workload has one.
    output: ChannelBlocks
    workspace: Mapping[str, Tensor]  # The buffers between stages.
    # These must hold zeros before the first run, and each run leaves them so.
    counters: Mapping[str, Tensor] = field(default_factory=dict)

    @property
    def workspace_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.workspace.values())


def one_stage(
    code: StageCode, inputs: Iterable[str], further_outputs: Mapping[str, Tensor] | None = None
) -> Program:
    """Returns the program of a kernel that takes its tensors as they are."""
    plain = dict.fromkeys(inputs, ChannelBlocks())
    further = further_outputs or {}
    core = Stage("core", code, reads=tuple(plain), writes=(OUTPUT, *further))
    return Program(stages=(core,), packings=plain, output=ChannelBlocks(), workspace=further)
