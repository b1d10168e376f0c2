"""Says which shapes of register tile suit a CPU. Each rule takes one shape, or arrays of them."""

from typing import Any

import numpy as np

from autosched.backends.cpu.dot_instructions import MATRIX_ROWS, DotInstruction, Form
from autosched.devices.cpu import Cpu
from autosched.workloads.sizes import ceil_div

# Two FMA units with four cycles of latency need this many independent sums.
BUSY_SUMS = 8
_SAFE_REGISTER_SHARE = 0.75


def fits_registers(rows: Any, vectors: Any, cpu: Cpu) -> Any:
    """Tells whether the sums, the shorter side and one value of the other side all fit."""
    return rows * vectors + np.minimum(rows, vectors) + 1 <= cpu.registers


def fits_registers_with(dot: DotInstruction, rows: Any, vectors: Any, cpu: Cpu) -> Any:
    """Tells whether a tile fits, beside what this form of instruction keeps in registers."""
    if dot.form is Form.MATRIX:
        return (rows <= 2 * MATRIX_ROWS) & (vectors <= 2)
    if dot.form is Form.ROW_PAIRS:
        return fits_registers(ceil_div(rows, 2), 2 * vectors, cpu)
    if dot.form is Form.CROSSED:
        # It holds two steps of the weights, two of a row, and their two sums.
        return (rows + 2) * vectors + 4 <= cpu.registers
    if dot.form is Form.MAGNITUDES:
        # It holds magnitudes, masks, a row, a product, and the ones that widen it.
        return (rows + 2) * vectors + 3 <= cpu.registers
    needs_product = "sums" not in dot.arguments
    return rows * vectors + np.minimum(rows, vectors) + 1 + needs_product <= cpu.registers


def may_spill(rows: Any, vectors: Any, cpu: Cpu) -> Any:
    """Tells whether a tile takes nearly every register. It can be fastest, but is no default."""
    return rows * vectors > _SAFE_REGISTER_SHARE * cpu.registers


def usual_unroll(cpu: Cpu) -> int:
    # For NEON, LLVM merges the loads of unrolled steps and then runs out of registers.
    return 1 if cpu.arch == "neon" else 4
