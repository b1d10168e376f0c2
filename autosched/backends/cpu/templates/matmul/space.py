"""Defines the matrix product template, which reads its left-hand rows in place."""

from collections.abc import Iterable
from functools import cached_property

from autosched.backends.cpu.templates.gemm.blocking import Blocking, Gemm
from autosched.backends.cpu.templates.gemm.space import GemmSpace
from autosched.devices.machine import Machine
from autosched.spaces.program import Program
from autosched.spaces.schedule import Schedule
from autosched.spaces.space import Columns, columns_of
from autosched.workloads.base import Workload
from autosched.workloads.matmul import Matmul
from autosched.workloads.sizes import largest_divisor

_MOST_DEPTH_BLOCK = 64


class TiledMatmul(GemmSpace):
    template = "cpu.matmul.tiled"
    version = 1
    workload: Matmul

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        return isinstance(workload, Matmul)

    @cached_property
    def gemm(self) -> Gemm:
        product = self.workload
        return Gemm(
            count=product.batch,
            weight_sets=product.batch,
            rows=product.rows,
            depth=product.depth,
            columns=product.columns,
        )

    def _own_choices(self) -> dict[str, Iterable[int]]:
        # Rows are not packed, so the innermost loop must divide them.
        block = largest_divisor(self.workload.depth, _MOST_DEPTH_BLOCK)
        return {
            "input_block": [block],
            "unroll": [steps for steps in (1, 2, 3, 4) if block % steps == 0],
            "fuse_unpack": [0],
        }

    def _blocking(self, knobs: Columns) -> Blocking:
        gemm = self.gemm
        return Blocking(
            gemm, self.dot, self.machine, knobs, strip=gemm.rows, depth_block=knobs["input_block"]
        )

    def program(self, schedule: Schedule) -> Program:
        from autosched.backends.cpu.templates.matmul.code import matmul_program

        return matmul_program(self.workload, self.cpu, self._blocking(columns_of(schedule)).loops())
