"""Defines the templates that stream their data: elementwise, reduction, norm and concat."""

from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from autosched.backends.cpu.cost import CpuCost
from autosched.backends.cpu.dot_instructions import features_used
from autosched.backends.cpu.space import CpuSpace
from autosched.devices.machine import Machine
from autosched.spaces.program import OUTPUT, ChannelBlocks, Program, Stage, StageCode, one_stage
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Columns
from autosched.workloads.base import Workload
from autosched.workloads.byte_range import ByteRange
from autosched.workloads.concat import Concat
from autosched.workloads.elementwise import Elementwise
from autosched.workloads.ranges import is_fixed
from autosched.workloads.reduction import Reduction
from autosched.workloads.row_norm import RowNorm
from autosched.workloads.tensor import Tensor

# Below this many operations, waking other threads costs more than they save.
_THREADED_FLOPS = 16_000
# LLVM's time grows far faster than a function's buffers do, so a wider concat goes in groups.
_MOST_JOINED = 64
_GROUP_PARTS = 32
_MOST_INTERLEAVED = 4


def transposes_in_squares(formula: Elementwise, lanes: int) -> bool:
    """Tells whether it is a copy that swaps its last two axes, each at least a vector long."""
    if formula.steps or len(formula.shape) < 2:
        return False
    return formula.views[0].strides[-2] == 1 and min(formula.shape[-2:]) >= lanes


def transposing_code(copy: Elementwise, lanes: int, threads: int) -> StageCode:
    """Returns the code of a copy that another template makes to change a tensor's layout."""
    from autosched.backends.cpu.templates.streams import elementwise

    if transposes_in_squares(copy, lanes):
        return elementwise.TransposingCode(copy, lanes, threads)
    return elementwise.ElementwiseCode(copy, lanes, threads)


class Streamed(CpuSpace):
    """`vectors` are in flight at once, and `threaded` shares the rows among the threads."""

    version = 1

    @property
    @abstractmethod
    def _row_vectors(self) -> int:
        """Returns the most vectors that can be in flight."""

    def _choices(self) -> dict[str, Iterable[int]]:
        return {
            "vectors": [count for count in (1, 2, 4, 8) if count <= max(1, self._row_vectors)],
            "threaded": {0, int(self.machine.threads > 1)},
        }

    def _valid(self, knobs: Columns) -> np.ndarray:
        return np.array(True)

    def _heuristic(self) -> dict[str, int]:
        return {"vectors": 2, "threaded": int(self.workload.flops > _THREADED_FLOPS)}

    def _cost(self, knobs: Columns) -> CpuCost:
        work = self.workload.flops / self.lanes
        moved = self.workload.tensor_bytes
        vectors = self.workload.output.size / self.lanes
        threads = np.where(knobs["threaded"], self.machine.threads, 1)
        return CpuCost(
            lanes=self.lanes,
            tile_vectors=knobs["vectors"],
            input_step_bytes=self.itemsize,
            tile_steps=work / vectors,
            tiles=vectors / knobs["vectors"],
            fmas=work,
            loads=moved / (self.itemsize * self.lanes),
            l2_traffic_bytes=moved,
            l3_traffic_bytes=moved,
            tasks=threads,
            threads=threads,
            busiest_share=1 / threads,
        )

    def _width_and_threads(self, schedule: Schedule) -> tuple[int, int]:
        """Returns the lanes in flight, and the threads."""
        threads = self.machine.threads if schedule.knobs["threaded"] else 1
        return self.lanes * schedule.knobs["vectors"], threads


class RangedStream(Streamed):
    """Has loops that a run can count, and the same ones for fixed sizes."""

    @classmethod
    def serves_range(cls, workload: Workload) -> bool:
        return True

    def program(self, schedule: Schedule) -> Program:
        return self.ranged_program(schedule, self.workload)


class StreamedElementwise(RangedStream):
    template = "cpu.elementwise"
    workload: Elementwise

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        return isinstance(workload, Elementwise)

    @property
    def _interleaves(self) -> bool:
        """Tells whether the last axis is so short that vectors should lie along the one before."""
        *_, rows, channels = (1, *self.workload.shape)
        is_thin = channels <= _MOST_INTERLEAVED and rows >= 4 * self.lanes
        return is_thin and not self.workload.is_float32

    @property
    def _transposes(self) -> bool:
        return transposes_in_squares(self.workload, self.lanes) and not self.workload.is_float32

    @property
    def _row_vectors(self) -> int:
        if self._transposes:
            return 1
        return min(4, self.workload.shape[-2 if self._interleaves else -1] // self.lanes)

    def program(self, schedule: Schedule) -> Program:
        from autosched.backends.cpu.templates.streams import elementwise

        formula = self.workload
        width, threads = self._width_and_threads(schedule)
        if self._interleaves:
            return one_stage(elementwise.InterleavingCode(formula, width, threads), formula.inputs)
        if self._transposes:
            squares = elementwise.TransposingCode(formula, self.lanes, threads)
            return one_stage(squares, formula.inputs)
        return self.ranged_program(schedule, formula)

    def ranged_program(self, schedule: Schedule, workload: Elementwise) -> Program:
        from autosched.backends.cpu.templates.streams.elementwise import ElementwiseCode

        has_bfloat16 = "avx512_bf16" in features_used(self.cpu)
        code = ElementwiseCode(workload, *self._width_and_threads(schedule), has_bfloat16)
        return one_stage(code, workload.inputs, workload.further_outputs)


class StreamedReduction(RangedStream):
    template = "cpu.reduction"
    workload: Reduction

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        return isinstance(workload, Reduction)

    @property
    def _row_vectors(self) -> int:
        row = self.workload.inner if self.workload.inner > 1 else self.workload.length
        return row // self.lanes

    def _heuristic(self) -> dict[str, int]:
        # Each vector is a chain of dependent steps, so it takes several to keep the core busy.
        return super()._heuristic() | {"vectors": 4}

    @classmethod
    def serves_range(cls, workload: Workload) -> bool:
        return is_fixed(*workload.sizes[1:])

    def ranged_program(self, schedule: Schedule, workload: Reduction) -> Program:
        from autosched.backends.cpu.templates.streams.code import ReductionCode

        code = ReductionCode(workload, *self._width_and_threads(schedule))
        return one_stage(code, workload.inputs)


class StreamedRowNorm(RangedStream):
    template = "cpu.row_norm"
    workload: RowNorm

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        return isinstance(workload, RowNorm)

    @property
    def _row_vectors(self) -> int:
        return min(4, self.workload.length // self.lanes)

    def _heuristic(self) -> dict[str, int]:
        return {"vectors": 4, "threaded": int(self.workload.output.size > _THREADED_FLOPS)}

    def ranged_program(self, schedule: Schedule, workload: RowNorm) -> Program:
        from autosched.backends.cpu.templates.streams.row_norm import RowNormCode

        code = RowNormCode(workload, *self._width_and_threads(schedule))
        return one_stage(code, workload.inputs)


class StreamedConcat(RangedStream):
    template = "cpu.concat"
    workload: Concat

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        return isinstance(workload, Concat)

    @property
    def _row_vectors(self) -> int:
        return min(4, max(self.workload.widths) // self.lanes)

    def ranged_program(self, schedule: Schedule, concat: Concat) -> Program:
        from autosched.backends.cpu.templates.streams.code import ConcatCode

        width, threads = self._width_and_threads(schedule)
        if len(concat.widths) <= _MOST_JOINED:
            return one_stage(ConcatCode(concat, width, threads), concat.inputs)
        names = tuple(concat.inputs)
        stages: list[Stage] = []
        widths: dict[str, int] = {}
        for first in range(0, len(names), _GROUP_PARTS):
            name = f"group{len(stages)}"
            parts = slice(first, first + _GROUP_PARTS)
            group = replace(concat, widths=concat.widths[parts])
            stages.append(Stage(name, ConcatCode(group, width, threads), names[parts], (name,)))
            widths[name] = sum(group.widths)
        whole = ConcatCode(replace(concat, widths=tuple(widths.values())), width, threads)
        stages.append(Stage("core", whole, tuple(widths), (OUTPUT,)))
        workspace = {name: Tensor.flat(concat.rows * n, concat.dtype) for name, n in widths.items()}
        plain = ChannelBlocks()
        return Program(tuple(stages), dict.fromkeys(names, plain), plain, workspace)


class StreamedByteRange(RangedStream):
    template = "cpu.byte_range"
    workload: ByteRange

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        return isinstance(workload, ByteRange)

    @property
    def _row_vectors(self) -> int:
        return min(4, self.workload.size // self.lanes)

    def _heuristic(self) -> dict[str, int]:
        return super()._heuristic() | {"vectors": 4}

    def ranged_program(self, schedule: Schedule, workload: ByteRange) -> Program:
        from autosched.backends.cpu.templates.streams.byte_range import ByteRangeCode

        code = ByteRangeCode(workload.size, *self._width_and_threads(schedule))
        core = Stage("core", code, reads=("data",), writes=(OUTPUT, "extremes"))
        plain = ChannelBlocks()
        return Program((core,), {"data": plain}, plain, {"extremes": code.extremes})
