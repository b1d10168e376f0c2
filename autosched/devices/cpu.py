"""Describes a CPU, as far as it shapes a schedule."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Self

from autosched.workloads.sizes import ceil_div
from autosched.workloads.tensor import FLOAT32, DType


@dataclass(frozen=True)
class VectorUnit:
    vector_bytes: int
    registers: int
    llvm: dict[str, Any]


# Code is built for the instruction set and not for the model: virtual machines hide features
# that their model's name would promise.
_X86 = "x86_64-linux-gnu"
VECTOR_UNITS = {
    "avx512": VectorUnit(64, 32, {"mtriple": _X86, "mcpu": "x86-64-v4"}),
    "avx2": VectorUnit(32, 16, {"mtriple": _X86, "mcpu": "x86-64-v3"}),
    "sse2": VectorUnit(16, 16, {"mtriple": _X86, "mcpu": "x86-64"}),
    "neon": VectorUnit(16, 32, {"mtriple": "aarch64-linux-gnu", "mattr": ["+neon"]}),
}

# The optional instruction sets that matter to kernels: Linux's name for each, and LLVM's.
FEATURES = {
    "avx_vnni": "avxvnni",
    "avx512_vnni": "avx512vnni",
    "avx512_bf16": "avx512bf16",
    "avx512_fp16": "avx512fp16",
    "amx_int8": "amx-int8",
    "amx_bf16": "amx-bf16",
    "asimddp": "dotprod",
    "asimdhp": "fullfp16",
    "i8mm": "i8mm",
    "bf16": "bf16",
}
CACHE_LINE_BYTES = 64


@dataclass(frozen=True)
class Cpu:
    kind: ClassVar[str] = "cpu"
    noun: ClassVar[str] = "CPU"
    stated_limits: ClassVar[None] = None  # A CPU's limits are measured.
    tf32_gflops: ClassVar[None] = None

    name: str
    arch: str  # A key of VECTOR_UNITS.
    l1_bytes: int
    l2_bytes: int
    l3_bytes: int
    features: frozenset[str] = frozenset()  # Keys of FEATURES. They are no part of `key`.

    @classmethod
    def from_description(cls, description: Mapping[str, Any]) -> Self:
        features = frozenset(description.get("features", ()))
        return cls(**{**description, "features": features})

    @property
    def description(self) -> dict[str, Any]:
        """Returns it as the JSON object that the DB and description files hold."""
        description = asdict(self) | {"features": sorted(self.features)}
        if not self.features:
            del description["features"]
        return description

    @property
    def key(self) -> tuple[str, str]:
        """Returns what its records are filed under."""
        return self.name, self.arch

    def lanes(self, dtype: DType) -> int:
        return VECTOR_UNITS[self.arch].vector_bytes // dtype.itemsize

    @property
    def channel_block(self) -> int:
        """Returns how many channels lie side by side in a blocked layout."""
        return self.lanes(FLOAT32)

    @property
    def registers(self) -> int:
        return VECTOR_UNITS[self.arch].registers

    @property
    def last_cache_bytes(self) -> int:
        return self.l3_bytes

    @property
    def tvm_target(self) -> dict[str, Any]:
        # Kernels come with their loops and vectors decided. Higher levels only build slower.
        return {"kind": "llvm", "opt-level": 1, **VECTOR_UNITS[self.arch].llvm}


def generic_cpu(arch: str) -> Cpu:
    """Returns a CPU of this architecture, with cache sizes that nearly every real one meets."""
    return Cpu(
        f"generic {arch}", arch, l1_bytes=32 * 2**10, l2_bytes=512 * 2**10, l3_bytes=8 * 2**20
    )


def line_elements(dtype: DType) -> int:
    """Returns how many elements fill a cache line."""
    return CACHE_LINE_BYTES // dtype.itemsize


def staggered(elements: int, dtype: DType) -> int:
    """Rounds up to an odd number of cache lines, so that neighbouring stretches use other sets."""
    line = line_elements(dtype)
    return (ceil_div(elements, line) | 1) * line
