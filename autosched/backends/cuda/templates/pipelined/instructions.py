"""Lists the tensor cores' instructions, and writes the PTX that feeds them.

Each multiplies 16 rows by 8 columns, over 32 bytes of depth. Counted in words of 4 bytes, all
types lie alike. Lane 4g + t holds the words t + 4j of left's rows g + 8i and of right's column g,
and the sums [g + 8i][2t + j], for i and j in 0 and 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from autosched.backends.cuda.text import Text
from autosched.devices.gpu import Gpu
from autosched.workloads.tensor import BFLOAT16, FLOAT16, FLOAT32, INT8, INT32, UINT8, DType

MMA_ROWS = 16
MMA_COLUMNS = 8
MMA_DEPTH_BYTES = 32
LANE_SUMS = 4
WARP = 32
QUAD = 4  # So many lanes share a row.
CHUNK_BYTES = 16  # This is what `cp.async` copies, and one row of an `ldmatrix`.


@dataclass(frozen=True, kw_only=True)
class Mma:
    left: DType
    right: DType
    sums: DType
    ptx_types: str
    rate: int  # Its multiplications in a cycle, over TF32's.
    rounds_factors: bool = False  # Else the tensor cores would cut off the bits that they lack.

    @property
    def depth(self) -> int:
        return MMA_DEPTH_BYTES // self.right.itemsize

    @property
    def chunk(self) -> int:
        return CHUNK_BYTES // self.right.itemsize

    @property
    def is_integer(self) -> bool:
        return self.sums == INT32

    def gain_on(self, gpu: Gpu) -> int:
        """Returns its peak over the card's peak in float32."""
        is_exempt = self.is_integer and gpu.halves_float_sums
        return gpu.tf32_gain * self.rate * (2 if is_exempt else 1)

    def multiply(self, text: Text, sums: str, left: str, right: str) -> None:
        """Takes pointers to a lane's four sums, four words of left and two words of right."""
        kind = "r" if self.is_integer else "f"
        outputs = ", ".join(f'"+{kind}"(d[{number}])' for number in range(LANE_SUMS))
        words = [*(f"a[{number}]" for number in range(4)), "b[0]", "b[1]"]
        # It is volatile, so that no compiler moves it into a branch that only some lanes take.
        text.define(
            f"auto mma = []({self.sums.c_name}* d, const unsigned* a, const unsigned* b) {{ "
            f'asm volatile("mma.sync.aligned.m16n8k{self.depth}.row.col.{self.ptx_types} '
            '{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" '
            f": {outputs} : {_registers('r', words)}); }};"
        )
        text.add(f"mma({sums}, {left}, {right});")


# The key is a workload's own type.
MMA_INSTRUCTIONS = {
    mma.right: mma
    for mma in (
        Mma(
            left=FLOAT32,
            right=FLOAT32,
            sums=FLOAT32,
            ptx_types="f32.tf32.tf32.f32",
            rate=1,
            rounds_factors=True,
        ),
        Mma(left=FLOAT16, right=FLOAT16, sums=FLOAT32, ptx_types="f32.f16.f16.f32", rate=2),
        Mma(left=BFLOAT16, right=BFLOAT16, sums=FLOAT32, ptx_types="f32.bf16.bf16.f32", rate=2),
        Mma(left=UINT8, right=INT8, sums=INT32, ptx_types="s32.u8.s8.s32", rate=4),
    )
}


def round_to_tf32(text: Text, word: str) -> None:
    text.define(
        "auto to_tf32 = [](float value) { unsigned bits; "
        'asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value)); return bits; };'
    )
    text.add(f"{word} = to_tf32(__uint_as_float({word}));")


def load_matrices(text: Text, words: str, address: str, *, transposed: bool) -> None:
    """Loads four matrices of 8 chunks. Lane 8i + j gives the address of row j of matrix i."""
    name, mode = ("ldmatrix_trans", ".trans") if transposed else ("ldmatrix", "")
    outputs = _registers("=r", [f"words[{number}]" for number in range(4)])
    text.define(
        f"auto {name} = [](unsigned* words, unsigned address) {{ "
        f'asm volatile("ldmatrix.sync.aligned.m8n8.x4{mode}.shared.b16 {{%0,%1,%2,%3}}, [%4];" '
        f': {outputs} : "r"(address) : "memory"); }};'
    )
    text.add(f"{name}({words}, {address});")


def copy_chunk(text: Text, address: str, source: str, conditions: Sequence[str]) -> None:
    """Starts a copy to shared memory. Unless the conditions hold, it writes zeros instead."""
    text.define(
        "auto copy = [](unsigned address, const void* source, bool exists) { "
        'asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" '
        ': : "r"(address), "l"(source), "r"(exists ? 16 : 0) : "memory"); };'
    )
    text.add(f"copy({address}, {source}, {' && '.join(conditions) or 'true'});")


def fill_chunk(text: Text, address: str, word: str) -> None:
    text.define(
        "auto fill = [](unsigned address, unsigned word) { "
        'asm volatile("st.shared.v4.b32 [%0], {%1,%1,%1,%1};" '
        ': : "r"(address), "r"(word) : "memory"); };'
    )
    text.add(f"fill({address}, {word});")


def commit_copies(text: Text) -> None:
    text.add('asm volatile("cp.async.commit_group;" : : : "memory");')


def wait_for_copies(text: Text, pending: int) -> None:
    """Waits until the whole block sees all but its last `pending` groups of copies."""
    text.add(f'asm volatile("cp.async.wait_group {pending};" : : : "memory");')
    text.add("__syncthreads();")


def _registers(constraint: str, values: Sequence[str]) -> str:
    return ", ".join(f'"{constraint}"({value})' for value in values)
