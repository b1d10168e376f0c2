"""How much one machine's results say about another's."""

import math
from statistics import fmean

from autosched.devices.gpu import Gpu
from autosched.devices.machine import Machine


def similarity(first: Machine, second: Machine) -> float:
    """1 for equal machines, 1/2 if every trait differs by a factor of two, 0 for other kinds."""
    if first.device.kind != second.device.kind:
        return 0.0
    pairs = zip(_traits(first), _traits(second), strict=True)
    return math.exp(-fmean(abs(math.log(mine / theirs)) for mine, theirs in pairs))


def _traits(machine: Machine) -> tuple[int, ...]:
    d = machine.device
    if isinstance(d, Gpu):
        memory = d.memory_gb_per_s, d.l2_bytes, d.shared_bytes_per_sm
        return d.sms, d.cores_per_sm, d.warp_size, *memory
    return machine.threads, d.channel_block, d.registers, d.l1_bytes, d.l2_bytes
