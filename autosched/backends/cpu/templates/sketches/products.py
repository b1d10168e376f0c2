"""Lets TVM's sketches compete with the templates, on the products where they are often faster."""

from functools import cached_property
from typing import Any

from autosched.backends.cpu.templates.sketches.space import CpuSketches
from autosched.devices.machine import Machine
from autosched.spaces.schedule import Schedule
from autosched.workloads.base import Workload
from autosched.workloads.conv2d import Conv2d
from autosched.workloads.expression.products import as_expression
from autosched.workloads.expression.workload import Expression
from autosched.workloads.matmul import BatchMatmul

_FEW_ROWS = 64
_SHALLOW = 32
_WIDE = 48
_LEAST_VECTOR = 4  # A sketch's vectors must divide a row of the result.


class ProductSketches(CpuSketches):
    """Reads tensors where they lie, and so wins where a template's copies do not repay."""

    template = "cpu.product.sketch"
    version = 1
    packs = False
    data_alignment = 4  # NumPy arrays are passed without a copy, and promise no more than this.
    workload: BatchMatmul | Conv2d

    @classmethod
    def serves(cls, workload: Workload, machine: Machine) -> bool:
        if isinstance(workload, BatchMatmul):
            pays = workload.rows <= _FEW_ROWS or workload.depth <= _SHALLOW
        elif isinstance(workload, Conv2d) and workload.depthwise and workload.is_plain:
            pays = workload.stride[1] == 1 and workload.out_image[1] >= _WIDE
        else:
            return False
        return pays and workload.output_shape[-1] % _LEAST_VECTOR == 0

    @cached_property
    def expression(self) -> Expression:
        return as_expression(self.workload)

    def scheduled(self, schedule: Schedule) -> Any:
        from autosched.spaces.nans import with_nans_kept

        return with_nans_kept(super().scheduled(schedule), in_reductions=True)
