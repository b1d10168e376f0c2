"""Lists well-known GPUs. docs/devices.md gives the sources of the figures."""

from dataclasses import replace

from autosched.devices.gpu import Gpu

_KIB = 2**10
_MIB = 2**20

_V100 = Gpu(
    name="Tesla V100-PCIE-16GB",
    arch="sm_70",
    sms=80,
    cores_per_sm=64,
    clock_mhz=1380,
    memory_gb_per_s=900,
    l2_bytes=6 * _MIB,
    shared_bytes_per_sm=96 * _KIB,
    threads_per_sm=2048,
    blocks_per_sm=32,
)
_A100 = Gpu(
    name="NVIDIA A100-SXM4-40GB",
    arch="sm_80",
    sms=108,
    cores_per_sm=64,
    clock_mhz=1410,
    memory_gb_per_s=1555,
    l2_bytes=40 * _MIB,
    shared_bytes_per_sm=164 * _KIB,
    threads_per_sm=2048,
    blocks_per_sm=32,
)
_H100 = Gpu(
    name="NVIDIA H100 80GB HBM3",
    arch="sm_90",
    sms=132,
    cores_per_sm=128,
    clock_mhz=1980,
    memory_gb_per_s=3352,
    l2_bytes=50 * _MIB,
    shared_bytes_per_sm=228 * _KIB,
    threads_per_sm=2048,
    blocks_per_sm=32,
)
_T4 = Gpu(
    name="Tesla T4",
    arch="sm_75",
    sms=40,
    cores_per_sm=64,
    clock_mhz=1590,
    memory_gb_per_s=320,
    l2_bytes=4 * _MIB,
    shared_bytes_per_sm=64 * _KIB,
    threads_per_sm=1024,
    blocks_per_sm=16,
)
# One of the board's two chips, which is what a program sees.
_K80 = Gpu(
    name="Tesla K80",
    arch="sm_37",
    sms=13,
    cores_per_sm=192,
    clock_mhz=875,
    memory_gb_per_s=240,
    l2_bytes=1536 * _KIB,
    shared_bytes_per_sm=112 * _KIB,
    threads_per_sm=2048,
    blocks_per_sm=16,
    registers_per_sm=131072,
)
_MI50 = Gpu(
    name="AMD Radeon Instinct MI50",
    arch="gfx906",
    sms=60,
    cores_per_sm=64,
    clock_mhz=1725,
    memory_gb_per_s=1024,
    l2_bytes=4 * _MIB,
    shared_bytes_per_sm=64 * _KIB,
    threads_per_sm=2560,
    blocks_per_sm=40,
)
_RTX3080 = Gpu(
    name="NVIDIA GeForce RTX 3080",
    arch="sm_86",
    sms=68,
    cores_per_sm=128,
    clock_mhz=1710,
    memory_gb_per_s=760,
    l2_bytes=5 * _MIB,
    shared_bytes_per_sm=100 * _KIB,
    threads_per_sm=1536,
    blocks_per_sm=16,
)
_A10 = Gpu(
    name="NVIDIA A10",
    arch="sm_86",
    sms=72,
    cores_per_sm=128,
    clock_mhz=1695,
    memory_gb_per_s=600,
    l2_bytes=6 * _MIB,
    shared_bytes_per_sm=100 * _KIB,
    threads_per_sm=1536,
    blocks_per_sm=16,
)
_L4 = Gpu(
    name="NVIDIA L4",
    arch="sm_89",
    sms=58,
    cores_per_sm=128,
    clock_mhz=2040,
    memory_gb_per_s=300,
    l2_bytes=48 * _MIB,
    shared_bytes_per_sm=100 * _KIB,
    threads_per_sm=1536,
    blocks_per_sm=24,
)
_RTX4090 = Gpu(
    name="NVIDIA GeForce RTX 4090",
    arch="sm_89",
    sms=128,
    cores_per_sm=128,
    clock_mhz=2520,
    memory_gb_per_s=1008,
    l2_bytes=72 * _MIB,
    shared_bytes_per_sm=100 * _KIB,
    threads_per_sm=1536,
    blocks_per_sm=24,
)
_B200 = Gpu(
    name="NVIDIA B200",
    arch="sm_100",
    sms=148,
    cores_per_sm=128,
    clock_mhz=1965,
    memory_gb_per_s=7672,
    l2_bytes=129536 * _KIB,
    shared_bytes_per_sm=228 * _KIB,
    threads_per_sm=2048,
    blocks_per_sm=32,
)
_RTX5090 = Gpu(
    name="NVIDIA GeForce RTX 5090",
    arch="sm_120",
    sms=170,
    cores_per_sm=128,
    clock_mhz=2407,
    memory_gb_per_s=1792,
    l2_bytes=96 * _MIB,
    shared_bytes_per_sm=100 * _KIB,
    threads_per_sm=1536,
    blocks_per_sm=24,
)

# The keys are aliases. The first card of each is the usual one, as is each architecture's first.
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
