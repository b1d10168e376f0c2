"""A GPU, as far as it shapes a schedule."""

from dataclasses import dataclass
from typing import Any, ClassVar

MOST_THREADS = 1024  # In a block.
MOST_THREAD_REGISTERS = 255
MOST_BLOCK_REGISTERS = 65536
MOST_GRID = (2**31 - 1, 65535, 65535)
MOST_BLOCK = (1024, 1024, 64)


@dataclass(frozen=True)
class Gpu:
    kind: ClassVar[str] = "cuda"

    name: str  # Exactly as the driver gives it.
    arch: str  # As in sm_80.
    sms: int
    cores_per_sm: int  # Of float32.
    clock_mhz: int
    memory_gb_per_s: int
    l2_bytes: int
    shared_bytes_per_sm: int
    threads_per_sm: int
    blocks_per_sm: int
    registers_per_sm: int = 65536
    shared_bytes_per_block: int = 49152  # For static arrays, which is all that NNFusion takes.
    lanes: int = 32  # Threads in a warp.

    @property
    def tvm_target(self) -> dict[str, Any]:
        return {
            "kind": "cuda",
            "arch": self.arch,
            "max_num_threads": MOST_THREADS,
            "max_threads_per_block": MOST_THREADS,
            "max_shared_memory_per_block": self.shared_bytes_per_block,
            "thread_warp_size": self.lanes,
        }
