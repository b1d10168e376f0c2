"""The matrix product template: a 1x1 convolution whose pixels are the rows, read in place."""

from collections.abc import Iterable
from functools import cached_property

from autosched.backends.cpu.templates.direct.blocking import ROWS
from autosched.backends.cpu.templates.direct.space import DirectConv2d
from autosched.devices.machine import Machine
from autosched.spaces.program import Program
from autosched.spaces.schedule import Schedule
from autosched.workloads.base import Workload
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.matmul import Matmul


class TiledMatmul(DirectConv2d):
    template = "cpu.matmul.tiled"
    version = 1
    workload: Matmul

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        return isinstance(workload, Matmul)

    @cached_property
    def conv(self) -> Conv2d:
        product = self.workload
        return Conv2d(
            batch=1,
            channels=product.batch * product.depth,
            image=(1, product.rows),
            filters=product.batch * product.columns,
            kernel=(1, 1),
            groups=product.batch,
            layouts=(ROWS, ROWS),
            epilogue=product.epilogue,
        )

    def _choices(self) -> dict[str, Iterable[int]]:
        # Rows are not packed, so the innermost loop must divide them.
        depth = max(n for n in range(1, 65) if self.workload.depth % n == 0)
        unrolls = [n for n in (1, 2, 3, 4) if depth % n == 0]
        return super()._choices() | {"input_block": [depth], "unroll": unrolls}

    def program(self, schedule: Schedule) -> Program:
        from autosched.backends.cpu.templates.matmul.code import matmul_program

        return matmul_program(self.workload, self._tiling(schedule))
