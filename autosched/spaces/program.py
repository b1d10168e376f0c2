"""What a schedule stands for: stages that run in order over named, flat float32 buffers."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

OUTPUT = "output"


class StageCode(Hashable, Protocol):
    """A frozen description of one function. Equal ones share a build."""

    def lower(self) -> Any:
        """The TVM PrimFunc. Its parameters are the stage's reads and then its writes."""


class Arrangement(Hashable, Protocol):
    """How a tensor of the workload lies in its flat buffer."""

    def arrange(self, tensor: np.ndarray) -> np.ndarray: ...


@dataclass(frozen=True)
class ChannelBlocks:
    """An NCHW tensor as [N][C / block][H][W][block]. A block of 1 is NCHW itself."""

    block: int = 1

    def arrange(self, tensor: np.ndarray) -> np.ndarray:
        if self.block > 1:
            batch, channels = tensor.shape[:2]
            tensor = tensor.reshape(batch, channels // self.block, self.block, -1).swapaxes(2, 3)
        return tensor.reshape(-1)

    def restore(self, flat: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        if self.block > 1:
            flat = flat.reshape(shape[0], shape[1] // self.block, -1, self.block).swapaxes(2, 3)
        return flat.reshape(shape)


@dataclass(frozen=True)
class Stage:
    name: str
    code: StageCode
    reads: tuple[str, ...]
    writes: tuple[str, ...]


@dataclass(frozen=True)
class Program:
    stages: tuple[Stage, ...]
    arrangements: Mapping[str, Arrangement]  # For each input and constant of the workload.
    output: ChannelBlocks
    workspace: Mapping[str, int]  # Elements of each buffer between stages.

    @property
    def workspace_bytes(self) -> int:
        return 4 * sum(self.workspace.values())
