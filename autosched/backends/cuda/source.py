"""Holds one CUDA kernel as text, with its launch sizes."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from autosched.backends.cuda.elements import c_type
from autosched.backends.cuda.text import Text
from autosched.workloads.tensor import DType, Tensor

Dim3 = tuple[int, int, int]

NAME = "autosched_kernel"
DYNAMIC_SHARED = "tiles"  # The name of the bytes of shared memory that a launch asks for.


@dataclass(frozen=True)
class CudaKernel:
    """Describes a kernel that needs no header and no helper.

    Its parameters are `input0` and on, then `output0` and on.
    """

    sizes: tuple[int, ...]  # Elements of each parameter.
    shared: tuple[tuple[str, int], ...]  # The name and the elements of each shared array.
    statements: str
    grid: Dim3
    block: Dim3
    dtype: DType  # The type of the shared arrays, and of the parameters unless `mixed` is given.
    barriers: int = 0  # How many each thread passes.
    # A portable kernel has no launch bound and no aligned shared arrays: NNFusion keeps neither.
    portable: bool = True
    outputs: int = 1
    mixed: tuple[DType, ...] = ()  # The type of each parameter.
    dynamic_shared_bytes: int = 0  # Only these can go past the limit for static arrays.
    # Without this, the compiler may spill registers so that an SM can hold one more block.
    keeps_registers: bool = False

    @property
    def threads(self) -> int:
        return math.prod(self.block)

    @property
    def types(self) -> tuple[DType, ...]:
        return self.mixed or (self.dtype,) * len(self.sizes)

    @property
    def output(self) -> Tensor:
        return Tensor.flat(self.sizes[-1], self.types[-1])

    @property
    def parameters(self) -> list[str]:
        inputs = (f"input{number}" for number in range(len(self.sizes) - self.outputs))
        return [*inputs, *(f"output{number}" for number in range(self.outputs))]

    @property
    def body(self) -> str:
        aligned = "" if self.portable else "__align__(16) "
        kind = f"__shared__ {aligned}{self.dtype.c_name}"
        arrays = "".join(f"  {kind} {name}[{size}];\n" for name, size in self.shared)
        if self.dynamic_shared_bytes:
            arrays += f"  extern __shared__ __align__(16) unsigned char {DYNAMIC_SHARED}[];\n"
        return f"{{\n{arrays}{self.statements}}}\n"

    def source(self, name: str = NAME, order: Sequence[str] = ()) -> str:
        least_blocks = ", 1" if self.keeps_registers else ""
        bound = "" if self.portable else f"__launch_bounds__({self.threads}{least_blocks}) "
        return self._function(f'extern "C" __global__ void {bound}{name}', order or self.parameters)

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.source().encode()).hexdigest()[:24]

    def _function(self, head: str, parameters: Sequence[str]) -> str:
        types = dict(zip(self.parameters, map(c_type, self.types), strict=True))
        declared = ", ".join(f"{types[name]}* __restrict__ {name}" for name in parameters)
        return f"{head}({declared}) {self.body}"

    def lower(self) -> Any:
        """Returns a PrimFunc that launches the same text, as a function that is inlined."""
        from autosched.backends.cuda.launcher import launcher

        name = f"kernel_{self.digest}"
        source = self._function(f"__forceinline__ __device__ void {name}", self.parameters)
        return launcher(self, name, source)


def typed_kernel(text: Text, tensors: Sequence[Tensor], blocks: int, threads: int) -> CudaKernel:
    """Returns a kernel with no shared memory, whose parameters each have their tensor's type."""
    return CudaKernel(
        sizes=tuple(tensor.size for tensor in tensors),
        mixed=tuple(tensor.dtype for tensor in tensors),
        shared=(),
        statements=str(text),
        grid=(blocks, 1, 1),
        block=(threads, 1, 1),
        dtype=tensors[-1].dtype,
        portable=False,
    )
