"""Lists the instructions that the microkernel multiplies with. A new one is a row of the table."""

from dataclasses import dataclass

from autosched.devices.cpu import VECTOR_UNITS, Cpu
from autosched.workloads.tensor import FLOAT32, DType


@dataclass(frozen=True, kw_only=True)
class DotInstruction:
    """Adds to each lane of a vector of sums the products of `depth` pairs of values.

    One factor of each pair is broadcast to every lane, and the other is that lane's own.
    """

    arch: str  # A key of VECTOR_UNITS.
    feature: str | None = None  # The key of FEATURES that it needs, if any.
    broadcast: DType
    vector: DType
    sums: DType
    depth: int = 1
    # With no intrinsic it is a multiplication and an addition, which LLVM fuses where it can.
    intrinsic: str | None = None
    # The intrinsic's arguments. The result of one that takes no sums is added to them.
    arguments: tuple[str, ...] = ("sums", "broadcast", "vector")

    @property
    def lanes(self) -> int:
        return VECTOR_UNITS[self.arch].vector_bytes // self.sums.itemsize

    def runs_on(self, cpu: Cpu) -> bool:
        return self.arch == cpu.arch and self.feature in (None, *cpu.features)


# Of the rows that a CPU can run for the same types, the last one is used.
DOT_INSTRUCTIONS = [
    DotInstruction(arch="sse2", broadcast=FLOAT32, vector=FLOAT32, sums=FLOAT32),
    DotInstruction(arch="avx2", broadcast=FLOAT32, vector=FLOAT32, sums=FLOAT32),
    DotInstruction(arch="avx512", broadcast=FLOAT32, vector=FLOAT32, sums=FLOAT32),
    DotInstruction(arch="neon", broadcast=FLOAT32, vector=FLOAT32, sums=FLOAT32),
]


def dot_instruction(cpu: Cpu, broadcast: DType, vector: DType) -> DotInstruction:
    return next(
        row
        for row in reversed(DOT_INSTRUCTIONS)
        if row.runs_on(cpu) and (row.broadcast, row.vector) == (broadcast, vector)
    )


def features_used(cpu: Cpu) -> list[str]:
    """Returns the CPU's features that some row needs. Code is built for these and no others."""
    return sorted({row.feature for row in DOT_INSTRUCTIONS if row.feature and row.runs_on(cpu)})
