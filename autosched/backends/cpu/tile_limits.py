"""Says which shapes of register tile suit a CPU. Each rule takes one shape, or arrays of them."""

from typing import Any

import numpy as np

from autosched.devices.cpu import Cpu

# Two FMA units with four cycles of latency need this many independent sums.
BUSY_SUMS = 8
_SAFE_REGISTER_SHARE = 0.75


def fits_registers(rows: Any, vectors: Any, cpu: Cpu) -> Any:
    """Tells whether the sums, the shorter side and one value of the other side all fit."""
    return rows * vectors + np.minimum(rows, vectors) + 1 <= cpu.registers


def may_spill(rows: Any, vectors: Any, cpu: Cpu) -> Any:
    """Tells whether a tile takes nearly every register. It can be fastest, but is no default."""
    return rows * vectors > _SAFE_REGISTER_SHARE * cpu.registers


def usual_unroll(cpu: Cpu) -> int:
    # For NEON, LLVM merges the loads of unrolled steps and then runs out of registers.
    return 1 if cpu.arch == "neon" else 4
