"""Lists the instructions that the microkernel multiplies with. A new one is a row of the table."""

import math
from dataclasses import dataclass, replace
from enum import Enum, auto

from autosched.devices.cpu import VECTOR_UNITS, Cpu
from autosched.workloads.tensor import BFLOAT16, FLOAT32, INT8, INT16, INT32, UINT8, DType

MATRIX_ROWS = 16  # A matrix register of AMX holds so many vectors.
_MATRIX_GAIN = 8  # At its peak, AMX does the work of so many vector instructions in one slot.


class Form(Enum):
    """Says how an instruction takes its operands. `tile_products.py` has the code for each."""

    VECTOR = auto()  # It multiplies one row's values by a vector of columns.
    CROSSED = auto()  # It does too, but by Winograd's inner product, which halves the products.
    MAGNITUDES = auto()  # It does too, but takes each weight's sign apart from its magnitude.
    ROW_PAIRS = auto()  # It multiplies two rows by two columns.
    MATRIX = auto()  # It multiplies whole matrix registers.


@dataclass(frozen=True, kw_only=True)
class DotInstruction:
    """Adds to each lane of a vector of sums the products of `depth` pairs of values.

    One factor of each pair is broadcast to every lane, and the other is that lane's own.
    """

    name: str = "fma"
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
    then: str | None = None  # This multiply-add widens the 16-bit pairs that the intrinsic gives.
    form: Form = Form.VECTOR
    widened: DType | None = None  # Operands become this type once they are in registers.
    slots: float = 1.0  # It takes about as long as so many FMAs, for each vector of sums.
    has_run: bool = True  # One that has not is used only where it passes `instruction_check.py`.

    @property
    def lanes(self) -> int:
        return VECTOR_UNITS[self.arch].vector_bytes // self.sums.itemsize

    @property
    def step(self) -> int:
        """Returns how many values of the depth one step of the innermost loop takes."""
        return self.depth * {Form.CROSSED: 2, Form.MATRIX: MATRIX_ROWS}.get(self.form, 1)

    @property
    def weight_parts(self) -> int:
        """Returns how many elements stand for each weight."""
        return 2 if self.form is Form.MAGNITUDES else 1

    @property
    def rows_at_once(self) -> int:
        return {Form.ROW_PAIRS: 2, Form.MATRIX: MATRIX_ROWS}.get(self.form, 1)

    @property
    def has_surplus(self) -> bool:
        """Tells whether it adds to each column's sums something that the caller must take off."""
        return self.form in (Form.CROSSED, Form.MAGNITUDES)

    @property
    def peak_gain(self) -> float:
        """Returns the most products that it can make in the time of one float32 product."""
        if self.form is Form.MATRIX:
            return self.depth * _MATRIX_GAIN
        return self.depth / math.floor(self.slots)

    @property
    def is_integer(self) -> bool:
        return self.sums == INT32

    @property
    def features(self) -> frozenset[str]:
        """Returns the keys of FEATURES that a kernel with it needs."""
        # AMX's results are rounded with AVX-512 BF16, which a virtual machine can hide alone.
        rounding = "avx512_bf16" if self.feature == "amx_bf16" else None
        return frozenset(filter(None, (self.feature, rounding)))

    def runs_on(self, cpu: Cpu) -> bool:
        return self.arch == cpu.arch and self.features <= cpu.features


def _pmaddwd(arch: str, intrinsic: str) -> list[DotInstruction]:
    """Returns the ways to multiply bytes as 16-bit integers."""
    plain = DotInstruction(
        name="pmaddwd",
        arch=arch,
        broadcast=INT16,
        vector=INT16,
        sums=INT32,
        depth=2,
        intrinsic=intrinsic,
        arguments=("broadcast", "vector"),
        slots=1.35,
    )
    return [
        plain,
        replace(plain, name="pmaddwd on byte weights", vector=INT8, widened=INT16, slots=1.42),
        replace(plain, name="pmaddwd crossed", form=Form.CROSSED, slots=1.1),
    ]


def _pmaddubsw(arch: str, intrinsic: str, then: str) -> DotInstruction:
    """Returns the instruction that saturates on whole bytes, but cannot on magnitudes up to 128."""
    return DotInstruction(
        name="pmaddubsw",
        arch=arch,
        broadcast=UINT8,
        vector=INT8,
        sums=INT32,
        depth=4,
        intrinsic=intrinsic,
        then=then,
        form=Form.MAGNITUDES,
        slots=2.3,
    )


def _vnni(arch: str, feature: str, bits: int) -> list[DotInstruction]:
    on_bytes = DotInstruction(
        name="vpdpbusd",
        arch=arch,
        feature=feature,
        broadcast=UINT8,
        vector=INT8,
        sums=INT32,
        depth=4,
        intrinsic=f"llvm.x86.avx512.vpdpbusd.{bits}",
    )
    on_words = replace(
        on_bytes,
        name="vpdpwssd",
        broadcast=INT16,
        vector=INT16,
        depth=2,
        intrinsic=f"llvm.x86.avx512.vpdpwssd.{bits}",
    )
    return [on_bytes, on_words]


def _plain_integers(arch: str) -> DotInstruction:
    """Returns the row that needs no particular instruction, for when no other can be used."""
    return DotInstruction(
        name="integer multiply",
        arch=arch,
        broadcast=INT16,
        vector=INT16,
        sums=INT32,
        widened=INT32,
        slots=1.0 if arch == "neon" else 3.0,
    )


_VDPBF16PS = DotInstruction(
    name="vdpbf16ps",
    arch="avx512",
    feature="avx512_bf16",
    broadcast=BFLOAT16,
    vector=BFLOAT16,
    sums=FLOAT32,
    depth=2,
    intrinsic="llvm.x86.avx512bf16.dpbf16ps.512",
)
_TDPBUSD = DotInstruction(
    name="tdpbusd",
    arch="avx512",
    feature="amx_int8",
    broadcast=UINT8,
    vector=INT8,
    sums=INT32,
    depth=4,
    intrinsic="llvm.x86.tdpbusd",
    form=Form.MATRIX,
    slots=0.2,
    has_run=False,
)
_TDPBF16PS = replace(
    _VDPBF16PS,
    name="tdpbf16ps",
    feature="amx_bf16",
    intrinsic="llvm.x86.tdpbf16ps",
    form=Form.MATRIX,
    slots=_TDPBUSD.slots,
    has_run=False,
)
_SDOT = DotInstruction(
    name="sdot",
    arch="neon",
    feature="asimddp",
    broadcast=INT8,
    vector=INT8,
    sums=INT32,
    depth=4,
    intrinsic="llvm.aarch64.neon.sdot",
)
_USMMLA = replace(
    _SDOT,
    name="usmmla",
    feature="i8mm",
    broadcast=UINT8,
    depth=8,
    intrinsic="llvm.aarch64.neon.usmmla",
    form=Form.ROW_PAIRS,
)

# The knob `instruction` is a place in this list, so a new row goes at its end.
DOT_INSTRUCTIONS = [
    DotInstruction(arch="sse2", broadcast=FLOAT32, vector=FLOAT32, sums=FLOAT32),
    DotInstruction(arch="avx2", broadcast=FLOAT32, vector=FLOAT32, sums=FLOAT32),
    DotInstruction(arch="avx512", broadcast=FLOAT32, vector=FLOAT32, sums=FLOAT32),
    DotInstruction(arch="neon", broadcast=FLOAT32, vector=FLOAT32, sums=FLOAT32),
    *_pmaddwd("sse2", "llvm.x86.sse2.pmadd.wd"),
    *_pmaddwd("avx2", "llvm.x86.avx2.pmadd.wd"),
    _pmaddubsw("avx2", "llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"),
    *_vnni("avx2", "avx_vnni", 256),
    _plain_integers("avx512"),
    *_pmaddwd("avx512", "llvm.x86.avx512.pmaddw.d.512"),
    _pmaddubsw("avx512", "llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"),
    *_vnni("avx512", "avx512_vnni", 512),
    _VDPBF16PS,
    _TDPBUSD,
    _TDPBF16PS,
    _plain_integers("neon"),
    _SDOT,
    _USMMLA,
]


def dot_instruction(cpu: Cpu, broadcast: DType, vector: DType) -> DotInstruction:
    """Returns the last row that the CPU can run for these types."""
    return next(
        row
        for row in reversed(DOT_INSTRUCTIONS)
        if row.runs_on(cpu) and (row.broadcast, row.vector) == (broadcast, vector)
    )


def instructions_of(cpu: Cpu) -> dict[int, DotInstruction]:
    """Returns the rows that the CPU says it can run, by their places in the table."""
    return {number: row for number, row in enumerate(DOT_INSTRUCTIONS) if row.runs_on(cpu)}


def features_used(cpu: Cpu) -> list[str]:
    """Returns the CPU's features that some row needs. Code is built for these and no others."""
    return sorted({row.feature for row in instructions_of(cpu).values() if row.feature})
