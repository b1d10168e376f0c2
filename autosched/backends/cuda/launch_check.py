"""Tells whether a kernel with no launch bound leaves enough registers for its block."""

import logging
from functools import cached_property

from autosched.backends.cuda.cubins import kernels_of
from autosched.backends.cuda.nvrtc import compile_cubin, expect_buildable
from autosched.backends.cuda.source import CudaKernel
from autosched.devices.gpu import MOST_BLOCK_REGISTERS, MOST_THREAD_REGISTERS, Gpu
from autosched.errors import AutoschedError
from autosched.spaces.program import Program
from autosched.workloads.sizes import round_up

_WARPS_AT_ONCE = 4  # Registers are handed out for so many warps at a time.
_REGISTER_STEP = 8

_log = logging.getLogger(__name__)


class LaunchCheck:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def __call__(self, program: Program) -> bool:
        return all(map(self._registers_fit, kernels_of(program)))

    def _registers_fit(self, kernel: CudaKernel) -> bool:
        slots = round_up(kernel.threads, _WARPS_AT_ONCE * self._gpu.warp_size)
        at_risk = kernel.portable and slots * MOST_THREAD_REGISTERS > MOST_BLOCK_REGISTERS
        if not (at_risk and self._can_build):
            return True
        registers = compile_cubin(kernel.source(), self._gpu.arch).registers
        return bool(slots * round_up(registers, _REGISTER_STEP) <= MOST_BLOCK_REGISTERS)

    @cached_property
    def _can_build(self) -> bool:
        try:
            expect_buildable(self._gpu.arch)
        except AutoschedError as error:
            _log.warning("some large blocks may not launch, and could not be checked: %s", error)
            return False
        return True
