"""Measures what this CPU can do at most, with kernels that do nothing else."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from autosched.backends.cpu.build import LlvmBuilder
from autosched.backends.cpu.emitter import Emitter, load
from autosched.backends.cpu.executable import CpuExecutable, aligned_empty
from autosched.devices.limits import Limits
from autosched.devices.machine import Machine
from autosched.measure.timing import Timer, interleave
from autosched.spaces.program import OUTPUT, one_stage
from autosched.workloads.tensor import FLOAT32, Tensor

_SUMS = 12  # Enough to hide the latency of two FMA units.
_ROUNDS = 200_000
_MOST_STREAMED_BYTES = 512 * 2**20


@dataclass(frozen=True)
class _Probe:
    """Each thread multiplies in its registers or, given `streamed` vectors, adds them up."""

    lanes: int
    threads: int
    streamed: int = 0

    def lower(self) -> Any:
        code = Emitter(FLOAT32)
        lanes = self.lanes
        each = self.streamed or _SUMS  # The vectors that a thread reads.
        data = code.parameter("data", self.threads * each * lanes)
        output = code.parameter("output", self.threads * _SUMS * lanes)
        with code.loop(self.threads, parallel=True) as thread:
            sums = code.registers(_SUMS, lanes)
            origin = thread * each * lanes
            for i in range(_SUMS):
                sums[i] = load(data, origin + i * lanes, lanes)
            factor = code.let(sums[0])
            with code.loop(self.streamed // _SUMS or _ROUNDS) as turn:
                for i in range(_SUMS):
                    if self.streamed:
                        # One core gets the most out of memory by reading several streams at once.
                        at = i // 2 * (each // (_SUMS // 2)) + turn * 2 + i % 2
                        sums[i] = sums[i] + load(data, origin + at * lanes, lanes)
                    else:
                        sums[i] = sums[i] * factor + factor
            for i in range(_SUMS):
                code.store(output, (thread * _SUMS + i) * lanes, sums[i], lanes)
        return code.function()


def limit_timers(machine: Machine) -> dict[str, tuple[Timer, float]]:
    """Returns, for each field of `Limits`, a timer and the operations or bytes of one run."""
    cpu, threads = machine.device, machine.threads
    lanes = cpu.lanes(FLOAT32)
    sizes = {
        "gflops": 0,
        "memory_gb_per_s": min(_MOST_STREAMED_BYTES, 6 * cpu.l3_bytes),
        "cache_gb_per_s": max(cpu.l3_bytes // 8, threads * 2**16),
    }
    timers: dict[str, tuple[Timer, float]] = {}
    for name, size in sizes.items():
        streamed = size // (FLOAT32.itemsize * lanes * threads * _SUMS) * _SUMS
        program = one_stage(_Probe(lanes, threads, streamed), ["data"])
        probe = CpuExecutable(LlvmBuilder(cpu).build(program))
        data = aligned_empty(Tensor((threads, streamed or _SUMS, lanes), FLOAT32))
        data.fill(0.5)
        probe.bind({"data": data, OUTPUT: aligned_empty(Tensor((threads, _SUMS, lanes), FLOAT32))})
        work = data.nbytes if size else 2 * data.size * _ROUNDS
        timers[name] = probe.time_stages, work
    return timers


def measure_limits(machine: Machine, seconds: float = 0.4) -> Limits:
    timers = limit_timers(machine)
    rounds = interleave({name: timer for name, (timer, _) in timers.items()}, seconds)
    return Limits(
        **{name: float(work / np.min(rounds[name]) / 1e6) for name, (_, work) in timers.items()}
    )
