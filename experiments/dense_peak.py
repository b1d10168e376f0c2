"""Tunes transformers' large dense layers, and times each winner beside the FMA peak."""

import time
from pathlib import Path
from typing import Any

from autosched.backends.cpu.harness import CpuHarness
from autosched.backends.cpu.roofline import limit_timers
from autosched.backends.cpu.threads import use_threads
from autosched.devices.host import local_machine
from autosched.devices.machine import Machine
from autosched.spaces.schedule import Schedule
from autosched.workloads.matmul import Dense
from experiments.common import arguments, publish, quiet_times, tune_alone

_LAYERS = [Dense(1, 128, 384, 1536), Dense(1, 512, 768, 3072), Dense(1, 1500, 1536, 384)]
_WAYS = {"plain": ["--no-winograd"], "strassen": []}
_TIMING_S = 3


def shares_of_peak(dense: Dense, machine: Machine, folder: Path) -> dict[str, Any]:
    peak_timer, peak_operations = limit_timers(machine)["gflops"]
    timers = {"peak": peak_timer}
    for way, flags in _WAYS.items():
        run = tune_alone(dense, folder, "--threads", machine.threads, *flags)
        winner = Schedule.of(**run.result["kernels"][0]["schedule"])
        timers[way] = CpuHarness(dense, machine).executable(winner).time_stages
    ms = quiet_times(timers, _TIMING_S)
    return {
        "kernel": dense.name,
        "peak_gflops": peak_operations / ms["peak"] / 1e6,
        "gflops": {way: dense.flops / ms[way] / 1e6 for way in _WAYS},
    }


def main() -> None:
    parser = arguments(__doc__)
    parser.set_defaults(threads=1)
    options = parser.parse_args()
    started = time.time()
    use_threads(options.threads)
    folder = options.work.resolve() / "dense-peak"
    rows = [shares_of_peak(dense, local_machine(options.threads), folder) for dense in _LAYERS]
    publish("dense-peak", started, {"threads": options.threads, "rows": rows}, {})


if __name__ == "__main__":
    main()
