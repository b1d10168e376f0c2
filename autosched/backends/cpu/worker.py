"""Runs as the process that builds and times a CPU's candidates."""

import sys

from autosched.devices.machine import Machine
from autosched.measure.measurer import Measurer
from autosched.measure.worker import serve


def _open_measurer(machine: Machine, cold_bytes: int) -> Measurer:
    # TVM imports PyTorch wherever it is installed, which costs seconds at every start.
    sys.modules["torch"] = None  # type: ignore[assignment]
    from autosched.backends.cpu.measurer import CpuMeasurer

    return CpuMeasurer(machine, cold_bytes)


def main() -> None:
    serve(_open_measurer)


if __name__ == "__main__":
    main()
