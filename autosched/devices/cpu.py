"""A CPU, as far as it shapes a schedule."""

from dataclasses import dataclass
from typing import Any, ClassVar


@dataclass(frozen=True)
class VectorUnit:
    lanes: int  # Of float32.
    registers: int
    llvm: dict[str, Any]


# Code is built for the instruction set and not for the model: virtual machines hide features
# that their model's name would promise.
_X86 = "x86_64-linux-gnu"
VECTOR_UNITS = {
    "avx512": VectorUnit(16, 32, {"mtriple": _X86, "mcpu": "x86-64-v4"}),
    "avx2": VectorUnit(8, 16, {"mtriple": _X86, "mcpu": "x86-64-v3"}),
    "sse2": VectorUnit(4, 16, {"mtriple": _X86, "mcpu": "x86-64"}),
    "neon": VectorUnit(4, 32, {"mtriple": "aarch64-linux-gnu", "mattr": ["+neon"]}),
}


@dataclass(frozen=True)
class Cpu:
    kind: ClassVar[str] = "cpu"

    name: str
    arch: str  # A key of VECTOR_UNITS.
    l1_bytes: int
    l2_bytes: int
    l3_bytes: int

    @property
    def lanes(self) -> int:
        return VECTOR_UNITS[self.arch].lanes

    @property
    def registers(self) -> int:
        return VECTOR_UNITS[self.arch].registers

    @property
    def tvm_target(self) -> dict[str, Any]:
        # Kernels come with their loops and vectors decided. Higher levels only build slower.
        return {"kind": "llvm", "opt-level": 1, **VECTOR_UNITS[self.arch].llvm}


def generic_cpu(arch: str) -> Cpu:
    """With cache sizes that nearly every CPU meets."""
    return Cpu(f"generic {arch}", arch, 32 * 2**10, 512 * 2**10, 8 * 2**20)
