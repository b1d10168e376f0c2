"""Templates for kernels that pass over their data once: elementwise, reduction and concat."""

import math
from abc import abstractmethod
from collections.abc import Iterable

import numpy as np

from autosched.devices.machine import Machine
from autosched.spaces.profile import Profile
from autosched.spaces.program import Program, StageCode, one_stage
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Columns, Space
from autosched.workloads.base import Workload
from autosched.workloads.concat import Concat
from autosched.workloads.elementwise import Elementwise
from autosched.workloads.reduction import Reduction

# Below this many operations, waking other threads costs more than they save.
_THREADED_FLOPS = 16_000


class Streamed(Space):
    """`vectors` are in flight at once, and `threaded` shares the rows among the threads."""

    version = 1

    @property
    @abstractmethod
    def _row_vectors(self) -> int:
        """The most vectors that can be in flight."""

    def _choices(self) -> dict[str, Iterable[int]]:
        return {
            "vectors": [count for count in (1, 2, 4, 8) if count <= max(1, self._row_vectors)],
            "threaded": {0, int(self.machine.threads > 1)},
        }

    def _valid(self, knobs: Columns) -> np.ndarray:
        return np.array(True)

    def _rule_of_thumb(self) -> dict[str, int]:
        return {"vectors": 2, "threaded": int(self.workload.flops > _THREADED_FLOPS)}

    def _profile(self, knobs: Columns) -> Profile:
        work, moved = self.workload.flops / self.machine.device.lanes, self.workload.tensor_bytes
        vectors = math.prod(self.workload.output_shape) / self.machine.device.lanes
        threads = np.where(knobs["threaded"], self.machine.threads, 1)
        return Profile(
            tile_vectors=knobs["vectors"],
            tile_steps=work / vectors,
            tiles=vectors / knobs["vectors"],
            fmas=work,
            loads=moved / (4 * self.machine.device.lanes),
            l2_traffic_bytes=moved,
            l3_traffic_bytes=moved,
            tasks=threads,
            threads=threads,
            busiest_share=1 / threads,
        )


class _OneStage(Streamed):
    @abstractmethod
    def _code(self, lanes: int, vectors: int, threads: int) -> StageCode: ...

    def program(self, schedule: Schedule) -> Program:
        threads = self.machine.threads if schedule.knobs["threaded"] else 1
        code = self._code(self.machine.device.lanes, schedule.knobs["vectors"], threads)
        return one_stage(code, self.workload.inputs)


class StreamedElementwise(_OneStage):
    template = "cpu.elementwise"
    workload: Elementwise

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        return isinstance(workload, Elementwise)

    @property
    def _row_vectors(self) -> int:
        return min(4, self.workload.shape[-1] // self.machine.device.lanes)

    def _code(self, lanes: int, vectors: int, threads: int) -> StageCode:
        from autosched.spaces.cpu.stream_code import ElementwiseCode

        return ElementwiseCode(self.workload, lanes * vectors, threads)


class StreamedReduction(_OneStage):
    template = "cpu.reduction"
    workload: Reduction

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        return isinstance(workload, Reduction)

    @property
    def _row_vectors(self) -> int:
        row = self.workload.inner if self.workload.inner > 1 else self.workload.length
        return row // self.machine.device.lanes

    def _rule_of_thumb(self) -> dict[str, int]:
        # Each vector is a chain of dependent steps, so it takes several to keep the core busy.
        return super()._rule_of_thumb() | {"vectors": 4}

    def _code(self, lanes: int, vectors: int, threads: int) -> StageCode:
        from autosched.spaces.cpu.stream_code import ReductionCode

        return ReductionCode(self.workload, lanes * vectors, threads)


class StreamedConcat(_OneStage):
    template = "cpu.concat"
    workload: Concat

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        return isinstance(workload, Concat)

    @property
    def _row_vectors(self) -> int:
        return min(4, max(self.workload.widths) // self.machine.device.lanes)

    def _code(self, lanes: int, vectors: int, threads: int) -> StageCode:
        from autosched.spaces.cpu.stream_code import ConcatCode

        return ConcatCode(self.workload, lanes * vectors, threads)
