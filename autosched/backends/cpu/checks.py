"""Checks what tuning on this CPU depends on."""

from autosched.backends.checks import Checks, library_time, our_time, trial_finals
from autosched.backends.cpu.runner import CpuRunner
from autosched.backends.cpu.template_list import TEMPLATES
from autosched.devices.host import local_machine, usable_memory_bytes


def cpu_checks() -> Checks:
    return {"device": _device, "kernel": _kernel}


def _device() -> str:
    machine = local_machine(None)
    cpu = machine.device
    return (
        f"{machine}; L1 {cpu.l1_bytes >> 10} KiB, L2 {cpu.l2_bytes >> 10} KiB; "
        f"{usable_memory_bytes() / 2**30:.1f} GiB of memory available"
    )


def _kernel() -> str:
    with CpuRunner(local_machine(None)) as runner:
        verdict = trial_finals(runner, TEMPLATES)
    return f"{our_time(verdict)}, beside {library_time(verdict)}"
