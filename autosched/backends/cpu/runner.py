"""Measures on this machine's CPU."""

from autosched.devices.machine import Machine
from autosched.measure.local import LocalRunner, WorkerSpec
from autosched.system.versions import installed_tvm

_MOST_WORKER_BYTES = 1100 * 2**20  # LLVM does not give back all that a build takes.


class CpuRunner(LocalRunner):
    def __init__(
        self,
        machine: Machine,
        worker: str = "autosched.backends.cpu.worker",
        deadline_s: float = 20,
        cold_bytes: int = 0,
    ) -> None:
        spec = WorkerSpec(
            module=worker,
            arguments={"cold_bytes": cold_bytes},
            toolchain=installed_tvm(),
            most_bytes=_MOST_WORKER_BYTES + cold_bytes,
        )
        super().__init__(machine, spec, deadline_s)
