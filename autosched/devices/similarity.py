"""Estimates how much one machine's results say about another's."""

import math
from statistics import fmean

from autosched.devices.gpu import Gpu
from autosched.devices.machine import Machine


def similarity(first: Machine, second: Machine) -> float:
    """Returns 1 for equal machines, 1/2 if every trait differs twofold, and 0 across kinds."""
    if first.device.kind != second.device.kind:
        return 0.0
    pairs = zip(_traits(first), _traits(second), strict=True)
    return math.exp(-fmean(abs(math.log(mine / theirs)) for mine, theirs in pairs))


def _traits(machine: Machine) -> tuple[int, ...]:
    device = machine.device
    if isinstance(device, Gpu):
        memory = device.memory_gb_per_s, device.l2_bytes, device.shared_bytes_per_sm
        return device.sms, device.cores_per_sm, device.warp_size, *memory
    return machine.threads, device.channel_block, device.registers, device.l1_bytes, device.l2_bytes
