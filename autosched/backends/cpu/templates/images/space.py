"""Defines the templates of the kernels between an image model's convolutions."""

from collections.abc import Sequence
from typing import ClassVar

from autosched.backends.cpu.templates.streams.space import Streamed
from autosched.devices.machine import Machine
from autosched.spaces.program import OUTPUT, ChannelBlocks, Program, Stage, packings_of
from autosched.spaces.schedule import Schedule
from autosched.workloads.base import Workload
from autosched.workloads.depth_to_space import DepthToSpace
from autosched.workloads.group_norm import GroupNorm
from autosched.workloads.images import ImageWorkload
from autosched.workloads.resize import Resize
from autosched.workloads.tensor import BLOCKED, Tensor


class StreamedImages(Streamed):
    """Its vectors hold neighbouring pixels in the plain layout, and channels in the others."""

    kind: ClassVar[type[ImageWorkload]]
    workload: ImageWorkload

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        if not isinstance(workload, cls.kind):
            return False
        has_whole_vectors = workload.output_shape[1] % machine.device.channel_block == 0
        return workload.layout != BLOCKED or has_whole_vectors

    @property
    def _block(self) -> int:
        """Returns how many of the output's channels lie side by side."""
        return ChannelBlocks.of(self.workload.output, self.cpu).block

    @property
    def _row_vectors(self) -> int:
        return min(4, self.workload.output_shape[3] * self._block // self.lanes)

    def _program(self, stages: Sequence[Stage], **workspace: Tensor) -> Program:
        packings = packings_of(self.workload.operands, self.cpu)
        return Program(tuple(stages), packings, ChannelBlocks(self._block), workspace)


class StreamedGroupNorm(StreamedImages):
    template = "cpu.group_norm"
    kind = GroupNorm
    workload: GroupNorm

    def program(self, schedule: Schedule) -> Program:
        from autosched.backends.cpu.templates.images import group_norm

        norm = self.workload
        width, threads = self._width_and_threads(schedule)
        planes = group_norm.Planes.of(norm, block=self._block, lanes=self.lanes, threads=threads)
        moments = group_norm.MomentsCode(planes)
        factors = group_norm.FactorsCode(planes, norm.groups, norm.epsilon)
        core = group_norm.NormalizingCode(planes, width, norm.epilogue)
        stages = [
            Stage("moments", moments, reads=("data",), writes=("moments",)),
            Stage("factors", factors, reads=("moments", "gain", "shift"), writes=("factors",)),
            Stage("core", core, ("data", "factors", *norm.epilogue.operands), writes=(OUTPUT,)),
        ]
        return self._program(stages, moments=planes.moments, factors=planes.factors)


class StreamedResize(StreamedImages):
    template = "cpu.resize"
    kind = Resize
    workload: Resize

    def program(self, schedule: Schedule) -> Program:
        from autosched.backends.cpu.templates.images.resize import ResizeCode

        width, threads = self._width_and_threads(schedule)
        code = ResizeCode(self.workload, self._block, self.lanes, width, threads)
        core = Stage("core", code, reads=tuple(self.workload.operands), writes=(OUTPUT, "scratch"))
        return self._program([core], scratch=code.scratch)


class StreamedDepthToSpace(StreamedImages):
    template = "cpu.depth_to_space"
    kind = DepthToSpace
    workload: DepthToSpace

    @property
    def _row_vectors(self) -> int:
        return min(4, self._block // self.lanes)

    def program(self, schedule: Schedule) -> Program:
        from autosched.backends.cpu.templates.images.depth_to_space import DepthToSpaceCode

        spread = self.workload
        width, threads = self._width_and_threads(schedule)
        source_block = ChannelBlocks.of(spread.data, self.cpu).block
        code = DepthToSpaceCode(spread, source_block, self._block, width, threads)
        reads = ("data", "gain", "shift", *spread.epilogue.operands)
        return self._program([Stage("core", code, reads, writes=(OUTPUT,))])
