"""Describes a GPU, as far as it shapes a schedule."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Self

from autosched.devices.limits import Limits

MOST_THREADS = 1024  # The limit for one block.
MOST_THREAD_REGISTERS = 255
MOST_BLOCK_REGISTERS = 65536
MOST_GRID = (2**31 - 1, 65535, 65535)
MOST_BLOCK = (1024, 1024, 64)

_L2_BYTES_A_CYCLE = 64  # The most that one SM reads.
# The compute capability that each optional instruction set came with.
# `mma` stands for 16-row products of each type, with asynchronous copies to feed them.
_FEATURES = {"tf32": 80, "mma": 80}
# How many times the float32 rate the tensor cores reach in TF32, by compute capability.
_TF32_GAINS = {80: 8, 90: 8, 100: 16, 103: 16}


@dataclass(frozen=True)
class Gpu:
    kind: ClassVar[str] = "cuda"
    noun: ClassVar[str] = "GPU"
    channel_block: ClassVar[int] = 1  # It has no blocked layout.
    reserved_shared_bytes: ClassVar[int] = 1024  # From sm_80 on, each block takes so many more.

    name: str  # Exactly as the driver gives it.
    arch: str  # As in sm_80.
    sms: int
    cores_per_sm: int  # It counts the float32 cores.
    clock_mhz: int
    memory_gb_per_s: int
    l2_bytes: int
    shared_bytes_per_sm: int
    threads_per_sm: int
    blocks_per_sm: int
    registers_per_sm: int = 65536
    shared_bytes_per_block: int = 49152  # The limit for static arrays.
    warp_size: int = 32

    @classmethod
    def from_description(cls, description: Mapping[str, Any]) -> Self:
        fields = dict(description)
        if "lanes" in fields:
            fields["warp_size"] = fields.pop("lanes")
        return cls(**fields)

    @property
    def description(self) -> dict[str, Any]:
        """Returns it as the JSON object that the DB and description files hold."""
        description = asdict(self)
        description["lanes"] = description.pop("warp_size")
        return description

    @property
    def key(self) -> tuple[str, str]:
        """Returns what its records are filed under."""
        return self.name, self.arch

    @property
    def features(self) -> frozenset[str]:
        """Returns the optional instruction sets that its architecture has."""
        return frozenset(name for name, first in _FEATURES.items() if self.capability >= first)

    @property
    def capability(self) -> int:
        """Returns the compute capability, such as 80 for sm_80, or 0 for another maker's card."""
        return int(self.arch[3:].rstrip("af")) if self.arch.startswith("sm_") else 0

    @property
    def gflops(self) -> float:
        """Returns the peak in float32."""
        return 2 * self.cores_per_sm * self.sms * self.clock_mhz / 1e3

    @property
    def halves_float_sums(self) -> bool:
        """Tells whether its tensor cores run at half speed when they sum in float32."""
        return "GeForce" in self.name

    @property
    def tf32_gain(self) -> int:
        """Returns the tensor cores' peak in TF32, over the peak in float32."""
        return _TF32_GAINS.get(self.capability, 1 if self.halves_float_sums else 2)

    @property
    def tf32_gflops(self) -> float | None:
        """Returns the tensor cores' peak in TF32, or None for a card that has no TF32."""
        return self.gflops * self.tf32_gain if "tf32" in self.features else None

    @property
    def dynamic_shared_bytes_per_block(self) -> int:
        return self.shared_bytes_per_sm - self.reserved_shared_bytes

    @property
    def last_cache_bytes(self) -> int:
        return self.l2_bytes

    @property
    def stated_limits(self) -> Limits:
        """Returns the limits that follow from its description."""
        cycles = self.sms * self.clock_mhz / 1e3
        return Limits(self.gflops, self.memory_gb_per_s, _L2_BYTES_A_CYCLE * cycles)

    @property
    def tvm_target(self) -> dict[str, Any]:
        return {
            "kind": "cuda",
            "arch": self.arch,
            "max_num_threads": MOST_THREADS,
            "max_threads_per_block": MOST_THREADS,
            "max_shared_memory_per_block": self.shared_bytes_per_block,
            "thread_warp_size": self.warp_size,
        }
