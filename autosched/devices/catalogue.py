"""Well-known GPUs. docs/devices.md gives the sources of the figures."""

from dataclasses import replace

from autosched.devices.gpu import Gpu

_KIB, _MIB = 2**10, 2**20

_V100 = Gpu("Tesla V100-PCIE-16GB", "sm_70", 80, 64, 1380, 900, 6 * _MIB, 96 * _KIB, 2048, 32)
_A100 = Gpu("NVIDIA A100-SXM4-40GB", "sm_80", 108, 64, 1410, 1555, 40 * _MIB, 164 * _KIB, 2048, 32)
_H100 = Gpu("NVIDIA H100 80GB HBM3", "sm_90", 132, 128, 1980, 3352, 50 * _MIB, 228 * _KIB, 2048, 32)
_T4 = Gpu("Tesla T4", "sm_75", 40, 64, 1590, 320, 4 * _MIB, 64 * _KIB, 1024, 16)
# One of the board's two chips, which is what a program sees.
_K80 = Gpu("Tesla K80", "sm_37", 13, 192, 875, 240, 1536 * _KIB, 112 * _KIB, 2048, 16, 131072)
_MI50 = Gpu("AMD Radeon Instinct MI50", "gfx906", 60, 64, 1725, 1024, 4 * _MIB, 64 * _KIB, 2560, 40)
_RTX3080 = Gpu(
    "NVIDIA GeForce RTX 3080", "sm_86", 68, 128, 1710, 760, 5 * _MIB, 100 * _KIB, 1536, 16
)
_A10 = Gpu("NVIDIA A10", "sm_86", 72, 128, 1695, 600, 6 * _MIB, 100 * _KIB, 1536, 16)
_L4 = Gpu("NVIDIA L4", "sm_89", 58, 128, 2040, 300, 48 * _MIB, 100 * _KIB, 1536, 24)
_RTX4090 = Gpu(
    "NVIDIA GeForce RTX 4090", "sm_89", 128, 128, 2520, 1008, 72 * _MIB, 100 * _KIB, 1536, 24
)
_B200 = Gpu("NVIDIA B200", "sm_100", 148, 128, 1965, 7672, 129536 * _KIB, 228 * _KIB, 2048, 32)
_RTX5090 = Gpu(
    "NVIDIA GeForce RTX 5090", "sm_120", 170, 128, 2407, 1792, 96 * _MIB, 100 * _KIB, 1536, 24
)

# By alias. The first of each is the usual card, as is the first of each architecture.
CATALOGUE: dict[str, list[Gpu]] = {
    "v100": [
        _V100,
        replace(_V100, name="Tesla V100-PCIE-32GB"),
        replace(_V100, name="Tesla V100-SXM2-16GB", clock_mhz=1530),
        replace(_V100, name="Tesla V100-SXM2-32GB", clock_mhz=1530),
    ],
    "a100": [
        _A100,
        replace(_A100, name="NVIDIA A100-PCIE-40GB"),
        replace(_A100, name="NVIDIA A100-SXM4-80GB", memory_gb_per_s=2039),
        replace(_A100, name="NVIDIA A100 80GB PCIe", memory_gb_per_s=1935),
    ],
    "h100": [
        _H100,
        replace(_H100, name="NVIDIA H100 PCIe", sms=114, clock_mhz=1755, memory_gb_per_s=2039),
    ],
    "t4": [_T4],
    "k80": [_K80],
    "mi50": [replace(_MI50, shared_bytes_per_block=64 * _KIB, warp_size=64)],
    "rtx3080": [_RTX3080],
    "a10": [_A10],
    "l4": [_L4],
    "rtx4090": [_RTX4090],
    "h200": [replace(_H100, name="NVIDIA H200", memory_gb_per_s=4814, l2_bytes=60 * _MIB)],
    "b200": [_B200],
    "rtx5090": [_RTX5090],
}
CARDS = [card for cards in CATALOGUE.values() for card in cards]
